-- Writes JSON. cjson alone would round numbers to 14 digits, which is too few for addresses and times.

local buffer = require("string.buffer")
local cjson = require("cjson")
local suggest = require("moonpool.suggest")
local text = require("moonpool.text")

local json = { null = cjson.null }

local DEEPEST = 100
local MOST_BYTES = 2 ^ 31 - 2 ^ 24 -- LuaJIT's strings end at 2 GiB.

---@param number number
---@return string
local function number_text(number)
  if number % 1 == 0 and math.abs(number) <= 2 ^ 64 then return ("%.0f"):format(number) end
  if number ~= number then return "NaN" end
  if math.abs(number) == math.huge then return number > 0 and "Infinity" or "-Infinity" end
  local short = ("%.15g"):format(number)
  return tonumber(short) == number and short or ("%.17g"):format(number)
end

---@param root any
---@param indent boolean
---@param is_list fun(container: table): any
---@param items fun(container: table): function, any, any
---@return string
local function encode(root, indent, is_list, items)
  local out, quoted, colon = buffer.new(), {}, indent and ": " or ":"

  ---@param value any
  ---@param depth integer
  local function write(value, depth)
    if type(value) == "number" then
      out:put(number_text(value))
    elseif type(value) == "string" then
      quoted[value] = quoted[value] or cjson.encode(text.valid_utf8(value))
      out:put(indent and quoted[value]:gsub("\\/", "/") or quoted[value])
    elseif type(value) ~= "table" then
      out:put(type(value) == "boolean" and tostring(value) or "null")
    else
      if depth > DEEPEST then error("the data is nested too deeply, or contains itself", 0) end
      if #out > MOST_BYTES then error("the result would pass 2 GiB; keep fewer events", 0) end
      local list, separator = is_list(value), ""
      out:put(list and "[" or "{")
      for key, item in items(value) do
        out:put(separator)
        if indent then out:put("\n", ("  "):rep(depth + 1)) end
        if not list then
          write(type(key) == "number" and number_text(key) or tostring(key), depth)
          out:put(colon)
        end
        write(item, depth + 1)
        separator = ","
      end
      if indent and separator ~= "" then out:put("\n", ("  "):rep(depth)) end
      out:put(list and "]" or "}")
    end
  end

  write(root, 0)
  return out:tostring()
end

---@param container table
---@return boolean
local function is_array(container)
  return container[1] ~= nil or next(container) == nil
end

---@param container table
---@return function, any, any
local function sorted_items(container)
  if is_array(container) then return ipairs(container) end
  local keys, at = suggest.names(container), 0
  return function()
    at = at + 1
    return keys[at], container[keys[at]]
  end
end

---As `pairs` for a dict. A list that is not stored as an array has `__ipairs`.
---@param container table
---@return function, any, any
local function stored_items(container)
  local kind = getmetatable(container)
  return (kind and (kind.__ipairs or ipairs) or pairs)(container)
end

---For a command's output: indented, with sorted keys. An empty table is a list.
---@param value any
---@return string
function json.indented(value)
  return encode(value, true, is_array, sorted_items)
end

---For files and pages: on one line. A table is a list only if it has a metatable, so either kind may be empty.
---@param value any
---@return string
function json.compact(value)
  return encode(value, false, getmetatable, stored_items)
end

return json

-- Writes moonpool/_runtime/abi.py, so that Python repeats nothing that C or Lua declares. It is run from the top.
--
--   luajit bindings/python/write_abi.lua SONAME >abi.py

local types = { void = "None", ["char *"] = "c_char_p", int64_t = "c_int64", uint64_t = "c_uint64" }
for name in ("bool int size_t double"):gmatch("%S+") do
  types[name] = "c_" .. name
end

---@param format string
---@param ... any
local function emit(format, ...)
  print(format:format(...))
end

---@param path string
---@return string code Without its comments and directives, on one line.
local function read_c(path)
  local file = assert(io.open(path))
  local text = file:read("*a")
  file:close()
  return (
    text:gsub("/%*.-%*/", ""):gsub("//[^\n]*", ""):gsub("\n#[^\n]*", ""):gsub("%f[%w_]const ", ""):gsub("%s+", " ")
  )
end

---@param base string
---@param stars string
---@return string
local function ctype(base, stars)
  local name = stars == "" and base or base .. " " .. stars
  return types[name] or stars ~= "" and "c_void_p" or error("abi.py has no type for " .. name)
end

---@param base string
---@param stars string
---@param parameters string With their brackets.
---@return string types The result's, and then those of the parameters.
local function signature(base, stars, parameters)
  local list = { ctype(base, stars) }
  for parameter in parameters:sub(2, -2):gmatch("[^,]+") do
    list[#list + 1] = parameter ~= "void" and ctype(parameter:match("([%w_]+) ?(%**)")) or nil
  end
  return table.concat(list, ", ")
end

---@param name string
---@param body string With its braces.
local function emit_struct(name, body)
  emit("\n\nclass %s(Structure):\n    _fields_ = [", name)
  for declaration in body:gsub("%(%*([%w_]+)%)%b()", "**%1"):gmatch("[^{;]+;") do -- Any pointer will do.
    local base, members = declaration:match("([%w_]+) (.*);")
    for member in members:gmatch("[^,]+") do
      local stars, member_name = member:match("^ ?(%**)([%w_]+)$")
      emit('        ("%s", %s),', assert(member_name, "abi.py cannot hold" .. declaration), ctype(base, stars))
    end
  end
  emit("    ]")
  types[name], types[name .. " *"] = name, ("POINTER(%s)"):format(name)
end

local header = read_c("core/include/moonpool.h")

emit('"""bindings/python/write_abi.lua wrote this file."""\n\nfrom ctypes import *\n')
emit('SONAME = "%s"', assert(arg[1], "usage: write_abi.lua SONAME"))
emit('SETTINGS_VARIABLES = ["%s"]', table.concat(dofile("lua/moonpool/torch_variables.lua"), '", "'))

for body in header:gmatch("enum (%b{})") do
  local value = -1
  for name, given in body:gmatch("([%w_]+) ?=? ?([^,}]*)") do
    value = given == "" and value + 1 or assert(tonumber(given), name .. " is no plain number")
    emit("%s = %d", name, value)
  end
end

for body, name in header:gmatch("typedef struct (%b{}) ([%w_]+);") do
  emit_struct(name, body)
end
emit_struct("Capture", read_c("bindings/python/moonpool/_shim/pools.hpp"):match("struct Capture (%b{})"))

emit("\n\nFUNCTIONS = {}")
for before, base, stars, name, parameters in header:gmatch("(%S+) ([%w_]+) (%**)(moonpool_[%w_]+)(%b())") do
  local format = before == "typedef" and "%s = CFUNCTYPE(%s)" or 'FUNCTIONS["%s"] = [%s]'
  emit(format, name, signature(base, stars, parameters))
end

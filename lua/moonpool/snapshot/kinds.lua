-- How Lua tables stand for Python's containers: lists, tuples and traces have these metatables, and a dict none.

local kinds = { LIST = {}, TUPLE = {}, TRACE = {}, CORE_TRACE = {} }

---@generic T: table
---@param items T
---@return T
function kinds.list(items)
  return setmetatable(items, kinds.LIST)
end

---PyTorch names a pool by two numbers.
---@param pair any
---@return integer?
function kinds.pool_number(pair)
  if type(pair) ~= "table" then return nil end
  local number = (tonumber(pair[1]) or 0) * 2 ^ 32 + (tonumber(pair[2]) or 0)
  return number >= 0 and number < 2 ^ 63 and number or nil
end

local TUPLES = { segment_pool_id = true, pool_id = true }
local DICTS = { allocator_settings = true, physical_mappings = true, roundup_power2_divisions = true }

---Marks the containers of a tree that came from JSON, where an empty one could be either and tuples are lists.
---@param value any
---@param key any What it is stored under.
function kinds.restore(value, key)
  if type(value) ~= "table" then return end
  if getmetatable(value) == kinds.TRACE then
    for name, column in pairs(value.columns) do
      for _, item in pairs(column) do
        kinds.restore(item, name)
      end
    end
  end
  if getmetatable(value) then return end
  if value[1] ~= nil or next(value) == nil and not DICTS[key] then
    setmetatable(value, TUPLES[key] and kinds.TUPLE or kinds.LIST)
  end
  for inner_key, inner in pairs(value) do
    kinds.restore(inner, inner_key)
  end
end

return kinds

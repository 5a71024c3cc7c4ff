-- Walking nested tables, for the JSON writer. A table with a metatable is a list, and any other a dict.

local containers = {}

local DEEPEST = 100
local MOST_BYTES = 2 ^ 31 - 2 ^ 24 -- LuaJIT's strings end at 2 GiB.

---Raises an error before the writer would run out of stack or of string.
---@param depth integer
---@param out string.buffer
function containers.check_bounds(depth, out)
  if depth > DEEPEST then error("the data is nested too deeply, or contains itself", 0) end
  if #out > MOST_BYTES then error("the result would pass 2 GiB; keep fewer events", 0) end
end

---As `pairs` for a dict. A list that is not stored as an array has `__ipairs`.
---@param container table
---@return function, any, any
function containers.items(container)
  local kind = getmetatable(container)
  return (kind and (kind.__ipairs or ipairs) or pairs)(container)
end

return containers

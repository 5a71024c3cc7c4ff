-- The prefixes that a dump may take: its own, and then that with a number.

local files = require("moonpool.files")

local prefixes = { PICKLE = "_snapshot.pickle" }

---@param prefix string
---@param reports string[]
---@return boolean
local function is_taken(prefix, reports)
  local taken = files.exists(prefix .. prefixes.PICKLE)
  for _, name in ipairs(reports) do
    taken = taken or files.exists(prefix .. "_" .. name)
  end
  return taken
end

---The first prefix after number `last` that no file has. Another process may take it at any time.
---@param base string
---@param reports string[]
---@param last integer 0 for none.
---@return string prefix
---@return integer number
function prefixes.next_free(base, reports, last)
  local number = last
  local prefix
  repeat
    number = number + 1
    prefix = number == 1 and base or ("%s_%d"):format(base, number)
  until not is_taken(prefix, reports)
  return prefix, number
end

return prefixes

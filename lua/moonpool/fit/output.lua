-- The end of what a job has printed, and what has to be remembered of the rest.

local terminal = require("moonpool.terminal")
local text = require("moonpool.text")

local output = {}

local KEPT_BYTES, OVERLAP_BYTES, SHOWN_LINES = 65536, 200, 60
local LACKS = "moonpool: the fake GPU lacks "

---@class moonpool.FitOutput
---@field tail string
---@field total_bytes integer
---@field lacking string[] The calls that the job made and the fake lacks.
---@field seen table<string, boolean>
local Output = {}
Output.__index = Output

---@return moonpool.FitOutput
function output.new()
  return setmetatable({ tail = "", total_bytes = 0, lacking = {}, seen = {} }, Output)
end

---@param bytes string
function Output:add(bytes)
  if bytes == "" then return end
  local recent = self.tail:sub(-OVERLAP_BYTES) .. bytes
  for name in (recent:find(LACKS, 1, true) and recent or ""):gmatch(LACKS .. "([%w_ ]+)[^%w_ ]") do
    self.lacking[#self.lacking + 1], self.seen[name] = not self.seen[name] and name or nil, true
  end
  self.tail, self.total_bytes = (self.tail .. bytes):sub(-KEPT_BYTES), self.total_bytes + #bytes
end

---@param ... string
---@return boolean
function Output:mentions(...)
  for _, words in ipairs({ ... }) do
    if self.tail:find(words, 1, true) then return true end
  end
  return false
end

---Shows the last lines on standard error.
---@param printed string
function output.show(printed)
  local lines = {}
  for line in printed:gmatch("[^\r\n]+") do
    lines[#lines + 1] = text.one_line(line)
  end
  -- A launcher's report of its workers' deaths would push out the first one's traceback.
  local first = math.max(1, #lines - SHOWN_LINES + 1)
  for at = first, 1, -1 do
    if lines[at] and lines[at]:find("^%[rank%d+%]: Traceback") then first = at end
  end
  terminal.clear()
  for at = first, math.min(#lines, first + SHOWN_LINES - 1) do
    io.stderr:write("  | ", lines[at], "\n")
  end
end

return output

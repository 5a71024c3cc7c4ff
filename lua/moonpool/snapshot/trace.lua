-- A device's trace, by column: a table for each entry would take five times the memory.

local kinds = require("moonpool.snapshot.kinds")

local trace = {}

---An entry, as the file has it. `addr`, `size` and `stream` are checked for the actions that have them.
---@class moonpool.Event
---@field action string
---@field addr integer
---@field size integer
---@field stream integer
---@field time_us integer?
---@field frames table[]?
---@field device_free integer?

---@class moonpool.Trace
---@field count integer
---@field columns table<string, any[]> By key, and then by the entry's place from 1. One that lacks it leaves a gap.
local Trace = {}
kinds.TRACE.__index = Trace

---How each action that moves memory to or from the driver changes reserved bytes.
trace.RESERVED_SIGNS = { segment_alloc = 1, segment_map = 1, segment_free = -1, segment_unmap = -1 }

---The actions after which a block's bytes can be used again.
trace.FREES = { free_completed = true, free = true }

---Every action, with the entries that it stands for. No file has `free`, but people ask for it.
---@type table<string, table<string, boolean>>
trace.ACTIONS = { free = { free = true, free_requested = true, free_completed = true } }
local NAMES = "alloc annotate free_requested free_completed oom snapshot "
  .. "segment_alloc segment_free segment_map segment_unmap"
for name in NAMES:gmatch("%S+") do
  trace.ACTIONS[name] = { [name] = true }
end

---@return moonpool.Trace
function trace.new()
  return setmetatable({ count = 0, columns = {} }, kinds.TRACE)
end

---@param key string
---@return any[]
function Trace:column(key)
  self.columns[key] = self.columns[key] or {}
  return self.columns[key]
end

---@param entry table
function Trace:add(entry)
  self.count = self.count + 1
  for key, value in pairs(entry) do
    self:column(key)[self.count] = value
  end
end

---@param index integer
---@return moonpool.Event
function Trace:entry(index)
  local entry = {}
  for key, column in pairs(self.columns) do
    entry[key] = column[index]
  end
  return entry
end

---@param self moonpool.Trace
---@param index integer
---@return integer?
---@return moonpool.Event?
local function next_entry(self, index)
  if index < self.count then return index + 1, self:entry(index + 1) end
end

---@param self moonpool.Trace
---@return function, moonpool.Trace, integer
function kinds.TRACE.__ipairs(self)
  return next_entry, self, 0
end

---@return moonpool.Event[]
function Trace:entries()
  local entries = {}
  for index = 1, self.count do
    entries[index] = self:entry(index)
  end
  return entries
end

---@param first integer
---@param last integer
---@return moonpool.Trace
function Trace:slice(first, last)
  local part = trace.new()
  part.count = last - first + 1
  for key, column in pairs(self.columns) do
    part.columns[key] = table.move(column, first, last, 1, {})
  end
  return part
end

---A trace whose entries have not left the core. It can only be cut and pickled.
---@class moonpool.CoreTrace
---@field source lightuserdata
---@field stacks table<integer, table[]>
---@field skipped integer The source's entries before its first.
---@field count integer
local CoreTrace = {}
kinds.CORE_TRACE.__index = CoreTrace

---@param source lightuserdata
---@param stacks table<integer, table[]>
---@param skipped integer
---@param count integer
---@return moonpool.CoreTrace
function trace.in_core(source, stacks, skipped, count)
  return setmetatable({ source = source, stacks = stacks, skipped = skipped, count = count }, kinds.CORE_TRACE)
end

---@param first integer
---@param last integer
---@return moonpool.CoreTrace
function CoreTrace:slice(first, last)
  return trace.in_core(self.source, self.stacks, self.skipped + first - 1, last - first + 1)
end

return trace

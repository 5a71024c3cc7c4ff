-- Plays the program's part in a replay: the calls that a moonpool trace recorded besides alloc and free.

local host = {}

---@class moonpool.ReplayHost
---@field machine moonpool.Machine
---@field device integer
---@field has_regions boolean
---@field late integer A bit for each query of the next request or step that found the GPU behind.
---@field queries integer
---@field references table<integer, integer> By pool.
local Host = {}
Host.__index = Host

---@param machine moonpool.Machine
---@param device integer
---@param has_regions boolean
---@return moonpool.ReplayHost
function host.new(machine, device, has_regions)
  local self = { machine = machine, device = device, has_regions = has_regions, references = {}, late = 0, queries = 0 }
  return setmetatable(self, Host)
end

---@param pool integer
---@param change integer
function Host:count_reference(pool, change)
  local method = change > 0 and self.machine.pool_retain or self.machine.pool_release
  if method(self.machine, self.device, pool) then self.references[pool] = (self.references[pool] or 0) + change end
end

---Makes the fake GPU as far behind as the recorded one was.
function Host:pace()
  self.machine:delay_queries(self.late)
  self.late, self.queries = 0, 0
end

---@param size integer
---@param stream integer
---@param labels {pool: integer?, tag: string?, region: string?}?
---@return integer? address
---@return string? oom
function Host:alloc(size, stream, labels)
  local machine, pool, tag = self.machine, labels and labels.pool, labels and labels.tag
  if pool and (self.references[pool] or 0) == 0 then self:count_reference(pool, 1) end -- The trace began later.
  local routed = pool and machine:route_begin(self.device, pool)
  if tag then machine:set_tag(tag) end
  local in_region = self.has_regions and labels and labels.region and machine:region_begin(labels.region)
  self:pace()
  local address, problem, kind = machine:alloc(self.device, size, stream)
  if in_region then machine:region_end() end
  if tag then machine:set_tag(nil) end
  if routed and pool then machine:route_end(self.device, pool) end
  if not address and kind ~= "oom" and not in_region then error(problem) end
  return address, problem
end

---A call that undoes what came before the trace began is refused by the allocator, and so does nothing.
---@param mark {kind: string, value: any, no_split: boolean?, lend_on_oom: boolean?, mapped: boolean?}
---@return string? oom That of a region which does not fit on waking.
function Host:call(mark)
  local machine, device, kind, value = self.machine, self.device, mark.kind, mark.value
  if kind == "fence" then
    if value == 0 and self.queries < 53 then self.late = self.late + 2 ^ self.queries end
    self.queries = self.queries + 1
  elseif kind == "step" then
    self:pace()
    assert(machine:step())
  elseif kind == "phase" then
    machine:set_phase(value)
  elseif kind == "require_plain" then
    machine:require_plain(value == 1)
  elseif kind == "max_split" then
    machine:set_max_split(value)
  elseif kind == "limit" then
    machine:set_limit(device, value < 0 and math.huge or value)
  elseif kind == "sleep" then
    machine:sleep(value, false)
  elseif kind == "wake" then
    local _, problem, error_name = machine:wake(value)
    return error_name == "oom" and problem or nil
  elseif kind == "reset_peak" then
    machine:reset_peak_stats(device)
  elseif kind == "pool_retain" or kind == "pool_release" then
    self:count_reference(math.max(value, 0), kind == "pool_retain" and 1 or -1)
  elseif kind == "pool_configure" then
    machine:pool_configure(device, math.max(value, 0), mark.no_split, mark.lend_on_oom, mark.mapped)
  elseif kind == "empty_cache" and value > 0 then
    machine:pool_empty(device, value)
  elseif kind == "empty_cache" or kind == "capture_begin" or kind == "capture_end" then
    machine[kind](machine, device)
  elseif kind == "oom" and type(value) == "table" then
    machine:free(self:alloc(value.size, value.stream, value.labels) or 0)
  end
end

return host

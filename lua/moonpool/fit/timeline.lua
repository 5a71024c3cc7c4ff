-- A device's live memory over a whole trace, by kind, with its steps and phases.

local holdings = require("moonpool.why.holdings")
local kinds = require("moonpool.why.kinds")
local moment = require("moonpool.snapshot.moment")
local text = require("moonpool.text")

local timeline = {}

local COLUMNS = 480

---Places run from 0 to 1 along the trace.
---@class moonpool.Timeline
---@field columns moonpool.Kinds[] Each is the fullest moment of an equal part of the trace.
---@field steps {place: number, step: integer}[] Where each ended.
---@field phases {place: number, name: string}[] Where each began.

---Kinds are known at single moments. A block that none of those shows is taken for the same as one that has its stack
---and size, or else for one of its step's own.
---@param snap moonpool.Snapshot
---@param device integer
---@return string[] kinds By block.
---@return moonpool.StepEnd[]
local function kinds_of_blocks(snap, device)
  local b, found, alike = snap:lifetimes(device).blocks, {}, {}
  local at_peak = holdings.at(snap, device, (moment.peak(snap, device, true)))
  local last_end = at_peak.ends[#at_peak.ends]
  local seen = { at_peak, holdings.at(snap, device, snap:trace(device).count) }
  seen[3] = last_end and holdings.at(snap, device, last_end.index)
  for _, held in ipairs(seen) do
    for _, row in ipairs(held.rows) do
      local by_size = alike[row.frames or false] or {}
      alike[row.frames or false], by_size[row.size] = by_size, row.kind
      found[row.id] = found[row.id] or row.kind
    end
  end
  for id = 1, b.count do
    found[id] = found[id]
      or (alike[b.frames[id] or false] or {})[b.requested[id]]
      or kinds.of_undeclared((at_peak.origin(b.frames[id])), last_end and "this_step" or "unknown", false)
  end
  return found, at_peak.ends
end

---@param snap moonpool.Snapshot
---@param device integer
---@return moonpool.Timeline
function timeline.of(snap, device)
  local lifetimes, count = snap:lifetimes(device), snap:trace(device).count
  local b, changes = lifetimes.blocks, {}
  local kind_of, ends = kinds_of_blocks(snap, device)

  ---@param id integer
  ---@param from integer
  ---@param to integer
  ---@param sign integer
  local function add(id, from, to, sign)
    if from >= to then return end
    changes[from] = { kind = kind_of[id], bytes = sign * b.requested[id], next = changes[from] }
    changes[to] = { kind = kind_of[id], bytes = -sign * b.requested[id], next = changes[to] }
  end

  for id = 1, b.count do
    add(id, b.born[id], b.died[id], 1)
    for _, nap in ipairs(lifetimes.away.naps[lifetimes.away.region[id] or false] or {}) do
      add(id, math.max(nap.from, b.born[id]), math.min(nap.to, b.died[id]), -1)
    end
  end
  local self, live, total, most = { columns = {}, steps = {}, phases = {} }, kinds.sum(), 0, {}
  for index = 0, count do
    local change, column = changes[index], math.floor(index * math.min(COLUMNS, count + 1) / (count + 1)) + 1
    while change do
      live[change.kind], total, change = live[change.kind] + change.bytes, total + change.bytes, change.next
    end
    if total > (most[column] or -1) then
      most[column], self.columns[column] = total, kinds.sum(live)
    end
  end
  for at, step_end in ipairs(ends) do
    self.steps[at] = { place = (step_end.index + 1) / (count + 1), step = step_end.step }
  end
  for _, mark in ipairs(snap:marks(device)) do
    local name = mark.kind == "phase" and text.one_line(tostring(mark.value or ""))
    self.phases[#self.phases + 1] = name and { place = mark.at / (count + 1), name = name } or nil
  end
  return self
end

return timeline

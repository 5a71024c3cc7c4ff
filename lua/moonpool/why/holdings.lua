-- What the live blocks of one moment hold: parameters, gradients, optimiser state, activations and the rest.

local guesses = require("moonpool.why.guesses")
local kinds = require("moonpool.why.kinds")
local moment = require("moonpool.snapshot.moment")
local origins = require("moonpool.why.origins")
local stacks = require("moonpool.snapshot.stacks")
local steps = require("moonpool.why.steps")
local text = require("moonpool.text")

local holdings = {}

---A live block.
---@class moonpool.Holder
---@field id integer Among the lifetimes.
---@field address integer
---@field size integer As requested.
---@field pool integer
---@field frames table[]?
---@field born integer
---@field kind string? Only while it is being found.
---@field owner string? The module that the census named.
---@field label string? From _set_memory_metadata, or a tag.
---@field origin moonpool.JobPart
---@field is_earlier boolean It was born before the last step ended.
---@field is_seen boolean? A census saw it, so if that did not declare it, it is no parameter or the like.

---@class moonpool.Holdings
---@field rows moonpool.Holder[]
---@field kinds moonpool.Kinds
---@field inferred boolean Parameters, gradients or optimiser state were not all declared by the job.
---@field ends moonpool.StepEnd[]
---@field origin fun(frames: any): moonpool.JobPart, boolean

---The moment of the census. Negative if it was before the trace.
---@param trace moonpool.Trace
---@param allocations_since integer
---@return integer
local function census_moment(trace, allocations_since)
  local action = trace:column("action")
  for index = trace.count, 1, -1 do
    if allocations_since == 0 then return index end
    if action[index] == "alloc" then allocations_since = allocations_since - 1 end
  end
  return -allocations_since
end

---@param snap moonpool.Snapshot
---@param device integer
---@param index integer
---@param segments moonpool.Segment[]
---@return moonpool.Holder[]
local function live_rows(snap, device, index, segments)
  local b, trace, own = snap:lifetimes(device).blocks, snap:trace(device), snap.own[device]
  local census, ids, declared, labels, rows = own and own.census, {}, {}, {}, {}
  local annotations = {} ---@type table<integer, string> By block. The last one names it.
  local taken_at = census and census_moment(trace, census.allocations_since) or -1
  for id = 1, b.count do
    if b.born[id] <= index and index < b.died[id] then ids[b.address[id]] = id end
  end
  for _, block in ipairs(census and census.blocks or {}) do
    declared[block.address] = block
  end
  for _, mark in ipairs(snap:marks(device)) do
    if mark.kind == "tag" then labels[mark.at + 1] = text.one_line(mark.value) end
  end
  for at, label in pairs(trace:column("user_metadata")) do
    if type(label) == "string" and label ~= "" then labels[at] = text.one_line(label) end
  end
  local action, addr = trace:column("action"), trace:column("addr")
  for at = 1, index do
    local id = action[at] == "annotate" and ids[addr[at]]
    if id and b.born[id] < at then annotations[id] = labels[at] end
  end
  for _, segment in ipairs(segments) do
    for _, block in ipairs(segment.blocks) do
      local id = block.state == "live" and not block.asleep and ids[block.address]
      if id then
        local survives = b.died[id] > trace.count
        local holding = survives and declared[block.address] or {}
        rows[#rows + 1] = {
          id = id,
          address = block.address,
          size = block.requested,
          pool = segment.pool,
          frames = b.frames[id],
          born = b.born[id],
          kind = kinds.LABELS[holding.kind] and holding.kind or nil,
          owner = type(holding.owner) == "string" and text.one_line(holding.owner) or nil,
          label = stacks.place(b.frames[id]).label or annotations[id] or labels[b.born[id]],
          is_seen = survives and b.born[id] <= taken_at,
        }
      end
    end
  end
  return rows
end

---@param snap moonpool.Snapshot A whole one, and no earlier moment of one.
---@param device integer
---@param index integer The moment, such as that from moment.peak.
---@param segments moonpool.Segment[]? Those of that moment, if they are at hand.
---@return moonpool.Holdings
function holdings.at(snap, device, index, segments)
  local b, trace, own = snap:lifetimes(device).blocks, snap:trace(device), snap.own[device]
  local rows = live_rows(snap, device, index, segments or moment.segments(snap, device, index))
  local ends, origin = steps.ends(snap, device), origins.in_trace(snap, device)
  local self = { rows = rows, kinds = kinds.sum(), inferred = not (own and own.census), ends = ends, origin = origin }

  ---@param id integer
  ---@return moonpool.JobPart
  ---@return boolean
  local function origin_of(id)
    return (b.born[id] > 0 and origin or origins.of)(b.frames[id])
  end

  local undeclared, last_end = {}, nil
  for _, row in ipairs(rows) do
    undeclared[#undeclared + 1] = not row.kind and row or nil
  end
  guesses.fill({ b = b, ends = ends, count = trace.count, origin = origin_of }, rows)
  for _, row in ipairs(undeclared) do
    self.inferred = self.inferred or row.kind ~= nil
  end
  local ended = steps.ended(snap, device, ends, index) or 0
  for _, step_end in ipairs(ends) do
    last_end = step_end.step <= ended and step_end.index or last_end
  end
  -- What an exception frees, after an OOM, need not be the step's own.
  local has_hindsight = trace:column("action")[index] ~= "oom"
  for _, row in ipairs(rows) do
    local is_passing = has_hindsight and b.died[row.id] <= (ends[1] and ends[1].index or trace.count)
    local birth = last_end and (row.born > last_end and "this_step" or "earlier")
      or row.born > 0 and (ended > 0 or is_passing) and "this_step"
      or "unknown"
    row.origin, row.is_earlier = origin_of(row.id), birth == "earlier"
    -- A program in C has steps too, but no activations.
    local is_python = own and own.census or stacks.place(row.frames).python
    if not is_python and not row.is_earlier then birth = "unknown" end
    row.kind = row.kind or kinds.of_undeclared(row.origin, birth, row.pool ~= 0)
    self.kinds[row.kind] = self.kinds[row.kind] + row.size
  end
  return self
end

return holdings

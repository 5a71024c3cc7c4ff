-- The steps of a snapshot's job, and how one moment compares with those that had ended.

local kinds = require("moonpool.why.kinds")
local origins = require("moonpool.why.origins")
local step_records = require("moonpool.snapshot.step_records")
local trend = require("moonpool.why.trend")

local steps = {}

---Without annotations, a step ends where an optimiser's allocations give way to a forward pass.
---@param trace moonpool.Trace
---@return moonpool.StepEnd[]
local function ends_by_stacks(trace)
  local ends, frames, in_optimizer = {}, trace:column("frames"), false
  for index, action in ipairs(trace:column("action")) do
    local origin = (action == "alloc" or action == "oom") and origins.of(frames[index])
    if origin == "optimizer" or origin == "optimizer_state" then
      in_optimizer = in_optimizer or origin == "optimizer"
    elseif origin and in_optimizer then
      ends[#ends + 1], in_optimizer = { index = index - 1, step = #ends + 1, late = true }, false
    end
  end
  return ends
end

---@param trace moonpool.Trace
---@param from integer
---@param to integer
---@return boolean
local function is_all_optimizer(trace, from, to)
  local action, frames = trace:column("action"), trace:column("frames")
  for index = from, to do
    if action[index] == "alloc" and not origins.of(frames[index]):find("^optimizer") then return false end
  end
  return true
end

---Those that the trace holds, in order.
---@param snap moonpool.Snapshot
---@param device integer
---@return moonpool.StepEnd[]
function steps.ends(snap, device)
  if snap.own[device] then return step_records.marked_ends(snap, device) end
  local ends, trace = {}, snap:trace(device)
  for _, index in ipairs(snap:step_indexes(device)) do
    -- Optimisers that step one after the other end one step.
    local step = ends[1] and is_all_optimizer(trace, ends[#ends].index + 1, index) and #ends or #ends + 1
    ends[step] = { index = index, step = step }
  end
  return ends[1] and ends or ends_by_stacks(trace)
end

---How many steps had ended at a moment. Nil if a file of PyTorch's shows none, and began too late to be sure.
---@param snap moonpool.Snapshot
---@param device integer
---@param ends moonpool.StepEnd[]
---@param index integer
---@return integer?
function steps.ended(snap, device, ends, index)
  local own, ended = snap.own[device], nil
  for _, step_end in ipairs(ends) do
    if step_end.index >= index and index < snap:trace(device).count or step_end.index > index then
      return ended or math.max(0, step_end.step - 1)
    end
    ended = step_end.step
  end
  if ended then return ended end
  if own then return own.step end
  local b = snap:lifetimes(device).blocks
  local first = b.by_birth[1]
  return snap:trace(device).count > 1 and not (first and b.born[first] == 0) and 0 or nil
end

---Nil if the file has no record of the steps that had ended.
---@param snap moonpool.Snapshot
---@param device integer
---@param ends moonpool.StepEnd[]
---@param ended integer
---@param needed integer
---@param rows moonpool.Holder[]
---@return moonpool.Trend?
function steps.trend(snap, device, ends, ended, needed, rows)
  local own, records, live, later_state = snap.own[device], {}, kinds.sum(), 0
  for _, record in ipairs(own and own.steps or step_records.by_trace(snap:lifetimes(device).blocks, ends)) do
    records[#records + 1] = record.step <= ended and record or nil
  end
  for _, row in ipairs(rows) do
    live[row.kind] = live[row.kind] + row.size
    later_state = later_state + (row.kind == "optimizer" and ends[1] and row.born > ends[1].index and row.size or 0)
  end
  return (records[1] or ended == 0) and trend.of(records, needed, live, later_state) or nil
end

return steps

-- The steps of a snapshot's job, and how one moment compares with those that had ended.

local oom_rules = require("moonpool.report.oom_rules")
local origins = require("moonpool.report.origins")

local steps = {}

---@class moonpool.StepEnd
---@field index integer The moment.
---@field step integer The steps that had ended then.
---@field late boolean? It was found from stacks, and may be after zero_grad.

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
  local ends, trace = {}, snap:trace(device)
  for _, mark in ipairs(snap:marks(device)) do
    if mark.kind == "step" and mark.at <= trace.count then ends[#ends + 1] = { index = mark.at, step = mark.value } end
  end
  if snap.own[device] then return ends end
  for _, index in ipairs(snap:step_indexes(device)) do
    -- Optimisers that step one after the other end one step.
    local step = ends[1] and is_all_optimizer(trace, ends[#ends].index + 1, index) and #ends or #ends + 1
    ends[step] = { index = index, step = step }
  end
  return ends[1] and ends or ends_by_stacks(trace)
end

---For a file that has no records of its own.
---@param b moonpool.BlockLifetimes
---@param ends moonpool.StepEnd[]
---@return moonpool.StepRecord[]
local function records_by_trace(b, ends)
  local changes, records, bytes, at = {}, {}, 0, 0
  for id = 1, b.count do
    changes[b.born[id]] = (changes[b.born[id]] or 0) + b.requested[id]
    changes[b.died[id]] = (changes[b.died[id]] or 0) - b.requested[id]
  end
  for number, step_end in ipairs(ends) do
    local floor, peak = bytes, bytes
    for index = at, step_end.index do
      bytes = bytes + (changes[index] or 0)
      peak = math.max(peak, bytes)
    end
    records[number] = { step = step_end.step, floor = bytes, peak = peak, swing = number > 1 and peak - floor or 0 }
    at = math.max(at, step_end.index + 1)
  end
  return records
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
  if own then
    local run = snap.tree.moonpool.run
    local step = own.steps and (own.steps[#own.steps] or { step = 0 }).step or type(run) == "table" and run.step
    return type(step) == "number" and step >= 0 and step < 2 ^ 53 and math.floor(step) or nil
  end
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
  local own, records, made_once, later_state = snap.own[device], {}, 0, 0
  for _, record in ipairs(own and own.steps or records_by_trace(snap:lifetimes(device).blocks, ends)) do
    records[#records + 1] = record.step <= ended and record or nil
  end
  for _, row in ipairs(rows) do
    made_once = made_once + ((row.kind == "optimizer" or row.kind == "gradients") and row.size or 0)
    later_state = later_state + (row.kind == "optimizer" and ends[1] and row.born > ends[1].index and row.size or 0)
  end
  return (records[1] or ended == 0) and oom_rules.trend(records, needed, made_once, later_state) or nil
end

return steps

-- The best PYTORCH_ALLOC_CONF for a job, by replaying it under the `pytorch` policy.

local evaluation = require("moonpool.tune.evaluation")
local recorded = require("moonpool.replay.recorded")
local replay = require("moonpool.replay")

local torch = {}

local EXPANDABLE = "expandable_segments:True"
local BASELINES, FINALISTS = 2, 3
local LEAST_MEMORY_GAIN, LEAST_GAIN_BYTES = 0.02, 64 * 2 ^ 20
local LEAST_COST_GAIN = 0.5 -- Estimates for different kinds of driver call compare only roughly.

local CONFS = { "", EXPANDABLE }
for _, mib in ipairs({ 512, 128, 2048, 32, 256, 1024, 64 }) do
  CONFS[#CONFS + 1] = "max_split_size_mb:" .. mib
end
for _, divisions in ipairs({ 16, 4, 8, 2 }) do
  local rounding = "roundup_power2_divisions:" .. divisions
  table.move({ rounding, EXPANDABLE .. "," .. rounding, "max_split_size_mb:512," .. rounding }, 1, 3, #CONFS + 1, CONFS)
end

---@param demand moonpool.Demand
---@return integer[]
local function streams_of(demand)
  local streams, seen = {}, {}
  for index = 1, demand.count do
    local stream = demand.streams[index]
    if demand.sizes[index] > 0 and not seen[stream] then
      streams[#streams + 1], seen[stream] = stream, true
    end
  end
  return streams
end

---@param demand moonpool.Demand
---@return boolean
local function empties_cache(demand)
  for _, mark in pairs(demand.marks) do
    if mark.kind == "empty_cache" then return true end
  end
  return false
end

---PyTorch gives each stream expandable segments of its own, where the policy shares them. While memory lasts its
---streams have nothing to do with each other, and none gives anything back, so their figures add up.
---@param evaluator moonpool.Evaluator
---@param policy string
---@param streams integer[]
---@param whole boolean
---@param deadline number?
---@return moonpool.ReplayResult?
local function stream_by_stream(evaluator, policy, streams, whole, deadline)
  local total
  for _, stream in ipairs(streams) do
    local capacity = math.max(replay.AMPLE, 4 * evaluator.demand.peak_live)
    local result = evaluator:run({ policy = policy, stream = stream, capacity = capacity }, whole, deadline)
    if not result then return nil end
    for _, key in ipairs(total and { "peak_reserved_bytes", "driver_calls", "estimated_driver_ms" } or {}) do
      result[key] = result[key] + total[key]
    end
    total = result
  end
  return total
end

---@class moonpool.TorchAdvice
---@field conf string
---@field result moonpool.ReplayResult
---@field approximate boolean?
---@field number integer?
---@field policy string
---@field cures_oom boolean?

---@param evaluator moonpool.Evaluator
---@param conf string
---@param whole boolean
---@param deadline number?
---@return moonpool.TorchAdvice?
local function predict(evaluator, conf, whole, deadline)
  local policy = recorded.policy_for(conf)
  local streams = conf:find(EXPANDABLE, 1, true) and streams_of(evaluator.demand) or {}
  local result = streams[2]
    and not empties_cache(evaluator.demand)
    and stream_by_stream(evaluator, policy, streams, whole, deadline)
  if result and result.peak_reserved_bytes <= (evaluator.capacity or math.huge) then
    return { conf = conf, policy = policy, result = result }
  end
  result = evaluator:run({ policy = policy }, whole, deadline)
  return result and { conf = conf, policy = policy, result = result, approximate = streams[2] ~= nil }
end

---Whether a setting is worth making, where both it and the default run the job.
---@param evaluator moonpool.Evaluator
---@param result moonpool.ReplayResult
---@param default moonpool.ReplayResult
---@return boolean
local function is_clear_gain(evaluator, result, default)
  if evaluator.capacity then return evaluation.cost_ms(result) < (1 - LEAST_COST_GAIN) * evaluation.cost_ms(default) end
  local least = math.max(LEAST_GAIN_BYTES, LEAST_MEMORY_GAIN * default.peak_reserved_bytes)
  return default.peak_reserved_bytes - result.peak_reserved_bytes >= least
end

---The earlier part picks a few, which then meet PyTorch's default and expandable segments on the whole job.
---@param evaluator moonpool.Evaluator
---@param deadline number?
---@param progress fun(fraction: number)
---@return moonpool.TorchAdvice best
---@return moonpool.TorchAdvice default
function torch.advise(evaluator, deadline, progress)
  local finalists, others = {}, {}
  for index, conf in ipairs(evaluator.demand.has_trace and CONFS or { "" }) do
    local advice = predict(evaluator, conf, index <= BASELINES, index > BASELINES and deadline or nil)
    if not advice then break end
    advice.number = index
    table.insert(index <= BASELINES and finalists or others, advice)
    progress(index / #CONFS)
  end
  table.sort(others, function(a, b)
    return evaluator:is_better(a.result, b.result)
      or not evaluator:is_better(b.result, a.result) and a.number < b.number
  end)
  for index = 1, math.min(FINALISTS, #others) do
    finalists[#finalists + 1] = predict(evaluator, others[index].conf, true, deadline)
  end
  local best, default, oom = finalists[1], finalists[1].result, evaluator.demand.oom or {}
  for _, advice in ipairs(finalists) do
    advice.cures_oom = advice.result.completed and evaluator:cures_oom({ policy = advice.policy })
    local is_clear = not default.completed or is_clear_gain(evaluator, advice.result, default)
    local is_better = (advice.cures_oom or not best.cures_oom)
      and is_clear
      and evaluator:is_better(advice.result, best.result)
    local is_cure = advice.cures_oom and not best.cures_oom and not (oom.elusive or oom.is_open_ended)
    best = (is_better or is_cure) and advice or best
  end
  return best, finalists[1]
end

return torch

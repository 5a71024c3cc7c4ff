-- Replays candidates on a job's earlier part or on all of it, and says which of two results is better.

local native = require("moonpool.native")
local replay = require("moonpool.replay")

local evaluation = {}

local EARLIER_SHARE = 0.6
local SAME_MEMORY = 0.001 -- Peaks this close are a tie, which goes to the less driver work.
local WAIT_MS = 1 -- What a wait for the GPU counts as. A replay cannot know how long it would take.

---@class moonpool.Evaluator
---@field demand moonpool.Demand
---@field capacity integer? With one, the aim is the least driver work that fits.
---@field split integer The operations in the earlier part.
local Evaluator = {}
Evaluator.__index = Evaluator

---The earlier part ends with a step, if one is near.
---@param demand moonpool.Demand
---@param capacity integer?
---@return moonpool.Evaluator
function evaluation.new(demand, capacity)
  local target = math.ceil(demand.count * EARLIER_SHARE)
  local split, distance = target, demand.count * 0.15
  for index = 1, demand.count do
    if demand.marks[index] and demand.marks[index].kind == "step" and math.abs(index - target) < distance then
      split, distance = index, math.abs(index - target)
    end
  end
  return setmetatable({ demand = demand, capacity = capacity, split = split }, Evaluator)
end

local OUT_OF_TIME = {}

---@class moonpool.Candidate
---@field policy string
---@field source string?
---@field stream integer? Replay only this stream's requests.
---@field capacity integer?

---@param candidate moonpool.Candidate
---@param whole boolean
---@param deadline number?
---@return moonpool.ReplayResult? result Nil if the time ran out.
function Evaluator:run(candidate, whole, deadline)
  local ok, result = pcall(replay.run, self.demand, candidate.policy, {
    capacity = candidate.capacity or self.capacity or math.max(replay.AMPLE, 4 * self.demand.peak_live),
    source = candidate.source,
    stream = candidate.stream,
    environment = {},
    count = not whole and self.split or nil,
    later_from = whole and self.split or nil,
    progress = function()
      if deadline and native.now() > deadline then error(OUT_OF_TIME) end
    end,
  })
  if not ok and result ~= OUT_OF_TIME then error(result, 0) end
  if not ok then collectgarbage() end -- That closes the device.
  return ok and result or nil
end

---Whether the request that failed in the recording would fit, with the rest of its step:
---on the card that is aimed at, or else on the job's own.
---@param candidate moonpool.Candidate
---@return boolean
function Evaluator:cures_oom(candidate)
  local oom = self.demand.oom
  if not oom then return true end
  local capacity = self.capacity or oom.capacity or replay.AMPLE
  local options = { capacity = capacity, source = candidate.source, environment = {}, to_oom = true }
  options.rest_bytes = oom.rest_bytes
  return replay.run(self.demand, candidate.policy, options).completed
end

---@param result moonpool.ReplayResult
---@return number
function evaluation.cost_ms(result)
  return result.estimated_driver_ms + WAIT_MS * result.host_waits
end

---An order, the best first.
---@param a moonpool.ReplayResult
---@param b moonpool.ReplayResult
---@return boolean
function Evaluator:is_better(a, b)
  if a.completed ~= b.completed then return a.completed end
  if not a.completed then return a.done > b.done end
  local unit = math.max(1, self.demand.peak_live * SAME_MEMORY)
  local memory = math.floor(a.peak_reserved_bytes / unit) - math.floor(b.peak_reserved_bytes / unit)
  local cost = evaluation.cost_ms(a) - evaluation.cost_ms(b)
  if self.capacity then return cost < 0 or cost == 0 and memory < 0 end
  return memory < 0 or memory == 0 and cost < 0
end

return evaluation

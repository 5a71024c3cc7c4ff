-- Whether another policy would have avoided an OOM, found by replaying the job up to it.

local demand_of = require("moonpool.replay.demand").of
local diagnosis = require("moonpool.why.diagnosis")
local implied = require("moonpool.replay.implied")
local native = require("moonpool.native")
local recorded = require("moonpool.replay.recorded")
local replay = require("moonpool.replay")

local cures = {}

-- A replay is faithful if it runs out where the job did, with a peak that is this close to the job's.
local PEAK_TOLERANCE = 0.02

---@param d moonpool.Diagnosis
---@return moonpool.ReplayOptions
local function up_to_oom(d)
  return { capacity = d.room_bytes, to_oom = true, environment = {} }
end

---A file may name any policy, and only a shipped one is run.
---@param snap moonpool.Snapshot
---@param d moonpool.Diagnosis Of an OOM that is in the trace.
---@param demand moonpool.Demand
---@return boolean
function cures.is_faithful(snap, d, demand)
  local own, policy = snap.own[d.device], recorded.policy(snap, d.device)
  if own and own.dropped_events == 0 then return true end
  if not native.shipped()[policy:match("^([%w_]+)$") or policy:match("^(pytorch):") or ""] then return false end
  local loads, result = pcall(replay.run, demand, policy, up_to_oom(d))
  if not loads or result.completed or result.done < demand.oom.after then return false end
  local reserved, peak = implied.reserved(snap, d.device), 0
  for index = 0, d.index do
    peak = math.max(peak, reserved[index])
  end
  return math.abs(result.peak_reserved_bytes - peak) <= PEAK_TOLERANCE * peak
end

---A diagnosis with its replays.
---@param snap moonpool.Snapshot
---@param device integer?
---@param progress fun(label: string): fun(fraction: number)
---@return moonpool.Diagnosis
function cures.diagnose(snap, device, progress)
  local d = diagnosis.of(snap, device)
  if not d.other_policies[1] then return d end
  local demand = snap:trace(d.device):column("action")[d.index] == "oom" and demand_of(snap, d.device, true)
  d.replays = { is_faithful = demand and cures.is_faithful(snap, d, demand) }
  for index, policy in ipairs(d.replays.is_faithful and d.other_policies or {}) do
    local options = up_to_oom(d)
    options.rest_bytes, options.progress = d.outlook.rest_bytes, progress("trying " .. policy)
    d.replays[index] = {
      policy = policy,
      fits = replay.run(demand --[[@as moonpool.Demand]], policy, options).completed,
    }
  end
  return d
end

return cures

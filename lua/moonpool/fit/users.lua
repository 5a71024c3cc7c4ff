-- What each process of a run asked of each device, from the snapshots that it left.

local coverage = require("moonpool.fit.coverage")
local demand_of = require("moonpool.replay.demand").of
local files = require("moonpool.files")
local overhead = require("moonpool.fit.overhead")
local sharing = require("moonpool.fit.sharing")
local size = require("moonpool.size")
local snapshot = require("moonpool.snapshot")

local users = {}

---Rounding makes the bytes of blocks more than those that were asked for, but not by this much.
local MOST_ROUNDING, MOST_ROUNDING_BYTES = 1.1, 256 * size.MiB

---One device of one process.
---@class moonpool.FitUser
---@field process moonpool.FitProcess
---@field demand moonpool.Demand The part of its trace that has the peak.
---@field demands moonpool.Demand[] All the parts that were kept.
---@field overhead moonpool.Overhead
---@field path string The snapshot with the peak.
---@field is_whole boolean The trace begins with the job's first allocation.
---@field shared_cards moonpool.SharedCard[] The times at which it was the largest of several processes on its card.
---@field is_neighbour boolean? At some time a larger one was there.

---@param user moonpool.FitUser
---@param policy string
---@return integer bytes What its card must hold beside its trace.
function users.beside_bytes(user, policy)
  return user.overhead.bytes + coverage.projected_bytes(user) + sharing.others_bytes(user, policy)
end

---@param user moonpool.FitUser
---@return integer bytes Its live peak, and what lies beside that.
function users.held_bytes(user)
  return user.demand.peak_live + users.beside_bytes(user, "default")
end

---@param user moonpool.FitUser
---@return boolean is_so It stands for a card.
function users.is_principal(user)
  return user.shared_cards[1] ~= nil or not user.is_neighbour
end

---@param run moonpool.FitRun
---@param process moonpool.FitProcess
---@param snap moonpool.Snapshot Its last.
---@param device integer
---@return moonpool.FitUser
---@return moonpool.FitFault?
local function user_of(run, process, snap, device)
  local stem, latest, own = ("%s/%d"):format(run.folder, process.pid), demand_of(snap, device), snap.own[device]
  ---@type moonpool.FitUser
  local user = {
    process = process,
    demand = latest,
    demands = { latest },
    overhead = overhead.beside(process.last, latest),
    path = stem .. ".last",
    shared_cards = {},
    is_whole = own.dropped_events == 0,
  }
  if user.is_whole then return user end
  local path = stem .. ".peak" .. device
  user.demands[2] = files.exists(path) and demand_of(snapshot.open(path), device) or nil
  if user.demands[2] and user.demands[2].peak_live >= latest.peak_live then
    user.demand, user.path, user.overhead = user.demands[2], path, overhead.beside(process.last, user.demands[2])
  end
  local is_lost = not user.demand.sleeps and own.peak_live > user.demand.peak_live * MOST_ROUNDING + MOST_ROUNDING_BYTES
  local reason = ("the trace of %s no longer held its peak of %s"):format(run.label, size.format(own.peak_live))
  return user, is_lost and { reason = reason } or nil
end

---A helper that its parent has ended, such as an inference engine, leaves no trace. Beside a user it needs none.
---@param process moonpool.FitProcess
---@param list moonpool.FitUser[]
---@return boolean
local function is_counted_as_neighbour(process, list)
  local is_shared = {}
  for _, user in ipairs(list) do
    for _, shared in ipairs(user.shared_cards) do
      for _, tenant in ipairs(shared.tenants) do
        if tenant.process == process then is_shared[tenant.device + 1] = true end
      end
    end
  end
  for at, peaks in ipairs(process.last.devices) do
    if peaks.peak_bytes > 0 and not is_shared[at] then return false end
  end
  return not process:trains()
end

---@param run moonpool.FitRun
---@return moonpool.FitUser[] list The largest on the fullest card is first.
---@return moonpool.FitFault?
function users.of(run)
  local list, fault = {}, nil
  for _, process in ipairs(run.processes) do
    local snap = process.has_ended and snapshot.open(("%s/%d.last"):format(run.folder, process.pid))
    for _, device in ipairs(snap and snap:devices() or {}) do
      ---@cast snap moonpool.Snapshot
      if snap:trace(device):column("action")[1] ~= "snapshot" or snap:segments_of(device)[1] then
        local user, loss = user_of(run, process, snap, device)
        list[#list + 1], fault = user, fault or loss
      end
    end
  end
  sharing.find(run.processes, list)
  table.sort(list, function(a, b)
    local a_rank, b_rank = a.process.last.rank or -1, b.process.last.rank or -1
    if users.is_principal(a) ~= users.is_principal(b) then return users.is_principal(a) end
    if users.held_bytes(a) ~= users.held_bytes(b) then return users.held_bytes(a) > users.held_bytes(b) end
    if a_rank ~= b_rank then return a_rank < b_rank end
    return a.demand.device < b.demand.device
  end)
  for _, process in ipairs(run.processes) do
    local is_lost = not process.has_ended and not is_counted_as_neighbour(process, list)
    if not process.has_ended and not list[1] or is_lost and process.last.peak > list[1].demand.peak_live then
      fault =
        { reason = ("process %d of %s was killed before it could leave its figures"):format(process.pid, run.label) }
    end
  end
  local nothing = { reason = run.label .. " allocated nothing on a GPU through PyTorch" }
  return list, fault or not list[1] and nothing or nil
end

return users

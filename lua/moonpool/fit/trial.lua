-- Judges one command on one card: moonpool's verdict by running it there, and needs and PyTorch's verdict by replay.

local demand_of = require("moonpool.replay.demand").of
local files = require("moonpool.files")
local job = require("moonpool.fit.job")
local kinds = require("moonpool.fit.kinds")
local replay = require("moonpool.replay")
local size = require("moonpool.size")
local snapshot = require("moonpool.snapshot")
local terminal = require("moonpool.terminal")

local trial = {}

---One device of one process.
---@class moonpool.FitUser
---@field process moonpool.FitProcess
---@field demand moonpool.Demand
---@field is_whole boolean The trace begins with the job's first allocation.

---@class moonpool.Trial
---@field room_bytes integer The card, less the overhead.
---@field ran_out boolean On a card of that size.
---@field exceeds_bytes integer? It ran out even on a card of this size, so its need is unknown.
---@field users moonpool.FitUser[] The one with the highest live peak is first.
---@field steps integer
---@field was_stopped boolean
---@field lacking string[]
---@field kinds moonpool.FitKinds Of the first user.
---@field needs table<string, {bytes: integer, user: moonpool.FitUser}> By policy, once found.
---@field spill integer|false? Once found.
local Trial = {}
Trial.__index = Trial

---@param run moonpool.FitRun
---@return moonpool.FitUser[]
local function users_of(run)
  local users = {}
  for _, process in ipairs(run.processes) do
    if process.ended then
      local snap = snapshot.open(("%s/%d.last"):format(run.folder, process.pid))
      for _, device in ipairs(snap:devices()) do
        local allocates = snap:trace(device):column("action")[1] ~= "snapshot" or snap:segments_of(device)[1]
        local is_whole = snap.own[device].dropped_events == 0
        users[#users + 1] = allocates and { process = process, demand = demand_of(snap, device), is_whole = is_whole }
          or nil
      end
    elseif (process.rank or process.steps > 0) and not run:ran_out() then
      run:fail(("process %d of the job was killed before it could leave its figures"):format(process.pid))
    end
  end
  table.sort(users, function(a, b)
    if a.demand.peak_live ~= b.demand.peak_live then return a.demand.peak_live > b.demand.peak_live end
    if a.process.rank ~= b.process.rank then return (a.process.rank or -1) < (b.process.rank or -1) end
    return a.demand.device < b.demand.device
  end)
  return users
end

---Takes all that is wanted from a run, and closes it.
---@param run moonpool.FitRun
---@param room_bytes integer
---@return moonpool.Trial
local function from_run(run, room_bytes)
  local users = users_of(run)
  if not users[1] and not run:ran_out() then run:fail("the job allocated nothing on a GPU through PyTorch") end
  local self = {
    room_bytes = room_bytes,
    ran_out = false,
    users = users,
    steps = run:steps(),
    was_stopped = not run.status,
    lacking = run:lacking(),
    kinds = {},
    needs = {},
  }
  if users[1] and not run:ran_out() then
    local stem = ("%s/%d"):format(run.folder, users[1].process.pid)
    self.kinds =
      kinds.of(files.exists(stem .. ".step") and stem .. ".step" or nil, stem .. ".last", users[1].demand.device)
  end
  run:close()
  return setmetatable(self, Trial)
end

---@param what moonpool.FitJob
---@param capacity_bytes integer
---@param label string
---@return moonpool.FitRun
local function run_on(what, capacity_bytes, label)
  local run = job.run(what, capacity_bytes, label)
  if (run.status or 0) ~= 0 and not run:ran_out() then
    run:fail(("%s ended with status %d, and not for lack of GPU memory"):format(label, run.status))
  end
  return run
end

---A job may size itself by its card or catch OOMs, so only a run on the true size shows that it fits. One that runs
---out is run on an ample card too. That gives its need, and shows that memory was what it lacked.
---@param what moonpool.FitJob
---@param room_bytes integer
---@param label string
---@param ample_first boolean? If so, a live peak above the room spares the other run.
---@return moonpool.Trial
function trial.run(what, room_bytes, label, ample_first)
  local ample_bytes = math.max(size.TiB, 2 * room_bytes)

  ---@return moonpool.Trial
  local function on_ample_card()
    local run = run_on(what, ample_bytes, label)
    local exceeds_bytes = run:ran_out() and ample_bytes or nil
    local self = from_run(run, room_bytes)
    self.ran_out, self.exceeds_bytes = true, exceeds_bytes
    return self
  end

  local ample = ample_first and on_ample_card()
  if ample and (ample.exceeds_bytes or ample:peak_live() > room_bytes) then return ample end
  local run = run_on(what, room_bytes, label)
  if not run:ran_out() then return from_run(run, room_bytes) end
  run:close()
  if not ample then terminal.say(label .. " ran out of memory; running it on a larger card, to learn its need") end
  return ample or on_ample_card()
end

---@return integer
function Trial:peak_live()
  return self.users[1] and self.users[1].demand.peak_live or 0
end

---@return integer? bytes The most host memory that a GPU needs to finish. Nil if the job fits, or a spill cannot help.
function Trial:spill_bytes()
  if self.spill == nil then
    local can_help = self.ran_out and not (self.exceeds_bytes or self:leaking_user() or self:depends_on_card())
    self.spill = can_help and self:peak_live() <= 2 * self.room_bytes and 0
    for _, user in ipairs(self.users) do
      local options = { capacity = self.room_bytes, environment = user.process.settings }
      local result = self.spill and replay.run(user.demand, "spill", options)
      self.spill = result and result.completed and math.max(self.spill --[[@as integer]], result.peak_host_bytes)
    end
  end
  return self.spill ~= 0 and self.spill or nil
end

---@return moonpool.FitUser? user One whose live memory was still rising by the step when it was stopped.
function Trial:leaking_user()
  for _, user in ipairs(self.users) do
    if user.process.outcome == "rising" and user.process.growth_bytes > 0 then return user end
  end
end

---@param policy string
---@return boolean
function Trial:replays_in_room(policy)
  if self.exceeds_bytes or self:peak_live() > self.room_bytes then return false end
  for _, user in ipairs(self.users) do
    local options = { capacity = self.room_bytes, environment = user.process.settings }
    options.progress = terminal.progress("replaying under " .. policy)
    if not replay.run(user.demand, policy, options).completed then return false end
  end
  return true
end

---It ran out on the card and its trace does not, as when a job limits itself to a share of its card.
---@return boolean
function Trial:depends_on_card()
  return self.ran_out and self:replays_in_room("default")
end

---@param policy string
---@return boolean
function Trial:fits(policy)
  if self:leaking_user() then return false end
  if policy == "default" then return not self.ran_out end
  return self:replays_in_room(policy) and not self:depends_on_card()
end

---The smallest card that every user fits, less the overhead. A card need not fit because a smaller one does, so this
---is kept on the side of the room that the verdict gives.
---@param policy string
---@return integer bytes
---@return moonpool.FitUser? worst
function Trial:need(policy)
  if self.exceeds_bytes then return self.exceeds_bytes, self.users[1] end
  if not self.needs[policy] then
    local found = { bytes = 0 }
    for _, user in ipairs(self.users) do
      local options = { capacity = found.bytes, environment = user.process.settings }
      if not found.user or not replay.run(user.demand, policy, options).completed then
        local progress = terminal.progress("smallest card under " .. policy)
        local bytes = replay.smallest_capacity(user.demand, policy, options, progress) or user.demand.peak_live
        found = bytes > found.bytes and { bytes = bytes, user = user } or found
      end
    end
    if self:fits(policy) then
      found.bytes = math.min(found.bytes, self.room_bytes)
    elseif not self:leaking_user() then
      found.bytes = math.max(found.bytes, self.room_bytes + size.MiB)
    end
    self.needs[policy] = found
  end
  return self.needs[policy].bytes, self.needs[policy].user
end

return trial

-- Judges one command on one card: moonpool's verdict by running it there, and needs and PyTorch's verdict by replay.

local coverage = require("moonpool.fit.coverage")
local demand_of = require("moonpool.replay.demand").of
local failure = require("moonpool.failure")
local files = require("moonpool.files")
local guesses = require("moonpool.fit.guesses")
local kinds = require("moonpool.fit.kinds")
local machines = require("moonpool.fit.machines")
local output = require("moonpool.fit.output")
local overhead = require("moonpool.fit.overhead")
local replay = require("moonpool.replay")
local reports = require("moonpool.fit.reports")
local size = require("moonpool.size")
local snapshot = require("moonpool.snapshot")
local terminal = require("moonpool.terminal")
local TOPICS = require("moonpool.fit.topics")

local trial = {}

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

---@class moonpool.Trial
---@field what moonpool.FitJob
---@field card_bytes integer
---@field ran_out boolean On a card of that size.
---@field refused string? What was refused memory there, outside the allocator.
---@field highest_overhead moonpool.Overhead Of any device, even one that the allocator does not use.
---@field exceeds_bytes integer? It ran out on a card of this size, and its need is unknown.
---@field rerun_fault moonpool.FitFault? Why a larger card did not show it.
---@field users moonpool.FitUser[] The one with the highest live peak and overhead is first.
---@field steps integer
---@field was_stopped boolean
---@field lacking string[]
---@field guesses moonpool.Guess[]
---@field changes moonpool.FileChanges?
---@field kinds moonpool.FitKinds Of the first user.
---@field needs table<string, integer> By policy, once found.
---@field spill integer|false? Once found.
local Trial = {}
Trial.__index = Trial

---@param user moonpool.FitUser
---@return integer bytes Its live peak and its overhead.
function trial.held_bytes(user)
  return user.demand.peak_live + user.overhead.bytes + coverage.projected_bytes(user)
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
    overhead = overhead.of(process.last, device),
    path = stem .. ".last",
    is_whole = own.dropped_events == 0,
  }
  if user.is_whole then return user end
  local path = stem .. ".peak" .. device
  user.demands[2] = files.exists(path) and demand_of(snapshot.open(path), device) or nil
  if user.demands[2] and user.demands[2].peak_live >= latest.peak_live then
    user.demand, user.path = user.demands[2], path
  end
  local is_lost = not user.demand.sleeps and own.peak_live > user.demand.peak_live * MOST_ROUNDING + MOST_ROUNDING_BYTES
  local reason = ("the trace of %s no longer held its peak of %s"):format(run.label, size.format(own.peak_live))
  return user, is_lost and { reason = reason } or nil
end

---@param run moonpool.FitRun
---@return moonpool.FitUser[]
---@return moonpool.FitFault?
local function users_of(run)
  local users, fault = {}, nil
  for _, process in ipairs(run.processes) do
    local snap = process.has_ended and snapshot.open(("%s/%d.last"):format(run.folder, process.pid))
    for _, device in ipairs(snap and snap:devices() or {}) do
      ---@cast snap moonpool.Snapshot
      if snap:trace(device):column("action")[1] ~= "snapshot" or snap:segments_of(device)[1] then
        local user, loss = user_of(run, process, snap, device)
        users[#users + 1], fault = user, fault or loss
      end
    end
  end
  table.sort(users, function(a, b)
    local a_rank, b_rank = a.process.last.rank or -1, b.process.last.rank or -1
    if trial.held_bytes(a) ~= trial.held_bytes(b) then return trial.held_bytes(a) > trial.held_bytes(b) end
    if a_rank ~= b_rank then return a_rank < b_rank end
    return a.demand.device < b.demand.device
  end)
  for _, process in ipairs(run.processes) do
    if not process.has_ended and (not users[1] or process.last.peak > users[1].demand.peak_live) then
      fault =
        { reason = ("process %d of %s was killed before it could leave its figures"):format(process.pid, run.label) }
    end
  end
  local nothing = { reason = run.label .. " allocated nothing on a GPU through PyTorch" }
  return users, fault or not users[1] and nothing or nil
end

---@param fault moonpool.FitFault
---@return any never
local function give_no_verdict(fault)
  output.show(fault.shown or "")
  local problem = ("%s, so there is no verdict%s"):format(fault.reason, fault.advice and ". " .. fault.advice or "")
  return failure.raise("%s", problem)
end

---@class moonpool.FitSight
---@field trial moonpool.Trial
---@field fault moonpool.FitFault? Unless it ran out, or showed its need.
---@field is_surely_short boolean Nothing but memory can have stopped it.

---Takes all that is wanted from a run on a card of one size.
---@param what moonpool.FitJob
---@param capacity_bytes integer
---@param label string
---@return moonpool.FitSight
local function see(what, capacity_bytes, label)
  local run = machines.run(what, capacity_bytes, label)
  ---@type moonpool.Trial
  local self = setmetatable({
    what = what,
    card_bytes = what.card.bytes,
    ran_out = capacity_bytes > what.card.bytes or run:ran_out(),
    refused = overhead.refused(run.processes),
    highest_overhead = overhead.highest(run.processes),
    exceeds_bytes = run:ran_out() and capacity_bytes or nil,
    users = {},
    steps = run:steps(),
    was_stopped = not run.status,
    lacking = run.output.lacking,
    guesses = run.guesses,
    changes = reports.changes(run.folder),
    kinds = {},
    needs = {},
  }, Trial)
  local fault = run:find_fault()
  if not fault and not self.exceeds_bytes then
    self.users, fault = users_of(run)
    fault = fault or guesses.fault(run.guesses)
  end
  local worst = not fault and self.users[1]
  if worst then
    local step_path = ("%s/%d.step"):format(run.folder, worst.process.pid)
    self.kinds = kinds.of(files.exists(step_path) and step_path or nil, worst.path, worst.demand.device)
  end
  for _, topic in ipairs(TOPICS) do
    if topic.gather then topic.gather(self, run) end
  end
  local is_surely_short = run:ran_out() and (run:was_stopped_by_oom() or not fault)
  fault = not is_surely_short and fault and run:explain(fault) or nil
  run:close()
  return { trial = self, fault = fault, is_surely_short = is_surely_short }
end

---A job may size itself by its card or catch OOMs, so only a run on the true size shows that it fits. One that runs
---out is run on an ample card too. That gives its need; and if it caught its OOM and then failed, that shows whether
---memory was what it lacked.
---@param what moonpool.FitJob
---@param label string
---@param ample_first boolean? If so, a live peak above the card spares the other run.
---@return moonpool.Trial
function trial.run(what, label, ample_first)
  local ample_bytes = math.max(size.TiB, 2 * what.card.bytes)
  local ample = ample_first and see(what, ample_bytes, label) or nil
  if ample and not ample.fault and (ample.is_surely_short or ample.trial:peak_live() > ample.trial:room_bytes()) then
    return ample.trial
  end
  local actual = see(what, what.card.bytes, label)
  if not actual.trial.ran_out then return actual.fault and give_no_verdict(actual.fault) or actual.trial end
  if not ample then
    terminal.say(label .. " ran out of memory; running it on a larger card, to learn its need")
    ample = see(what, ample_bytes, label)
  end
  ample.trial.refused = actual.trial.refused
  if not ample.fault then return ample.trial end
  if actual.fault then give_no_verdict(ample.fault) end
  actual.trial.rerun_fault = ample.fault
  return actual.trial
end

---@return integer
function Trial:peak_live()
  return self.users[1] and self.users[1].demand.peak_live or 0
end

---@return moonpool.Overhead overhead That of the first user.
function Trial:overhead()
  return self.users[1] and self.users[1].overhead or self.highest_overhead
end

---@param user moonpool.FitUser? By default, the first.
---@return integer bytes What the overhead leaves of the card.
function Trial:room_bytes(user)
  user = user or self.users[1]
  return self.card_bytes - (user and user.overhead.bytes + coverage.projected_bytes(user) or self:overhead().bytes)
end

---@return integer? bytes The most host memory that a GPU needs to finish. Nil if the job fits, or a spill cannot help.
function Trial:spill_bytes()
  if self.spill == nil then
    local can_help = self.ran_out and not (self.exceeds_bytes or self:leaks() or self:depends_on_card())
    self.spill = can_help and not self.refused and self:peak_live() <= 2 * self:room_bytes() and 0
    for _, user in ipairs(self.users) do
      local options = { capacity = self:room_bytes(user), environment = user.process.last.settings }
      local result = self.spill and replay.run(user.demand, "spill", options)
      self.spill = result and result.completed and math.max(self.spill --[[@as integer]], result.peak_host_bytes)
    end
  end
  return self.spill ~= 0 and self.spill or nil
end

---@return boolean
function Trial:leaks()
  return coverage.leaks(self)
end

---@param policy string
---@return boolean
function Trial:replays_in_room(policy)
  if
    self.exceeds_bytes
    or self.highest_overhead.peak_bytes > self.card_bytes
    or self:peak_live() > self:room_bytes()
  then
    return false
  end
  for _, user in ipairs(self.users) do
    local options = { capacity = self:room_bytes(user), environment = user.process.last.settings }
    options.progress = terminal.progress("replaying under " .. policy)
    for _, demand in ipairs(user.demands) do
      if not replay.run(demand, policy, options).completed then return false end
    end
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
  if self:leaks() then return false end
  local is_projected = false
  for _, user in ipairs(self.users) do
    is_projected = is_projected or coverage.projected_bytes(user) > 0
  end
  if policy == "default" and not is_projected then return not self.ran_out end
  return self:replays_in_room(policy) and not self:depends_on_card()
end

---The smallest card that every user fits, with its overhead. A card need not fit because a smaller one does, so this
---is kept on the side of the card that the verdict gives.
---@param policy string
---@return integer bytes
function Trial:need(policy)
  if self.exceeds_bytes then return self.exceeds_bytes + size.MiB end
  if not self.needs[policy] then
    local most = self.highest_overhead.peak_bytes
    for _, user in ipairs(self.users) do
      local beside_bytes = self.card_bytes - self:room_bytes(user)
      for _, demand in ipairs(user.demands) do
        local options = { capacity = most - beside_bytes, environment = user.process.last.settings }
        if options.capacity < math.max(1, demand.peak_live) or not replay.run(demand, policy, options).completed then
          local progress = terminal.progress("smallest card under " .. policy)
          local least = replay.smallest_capacity(demand, policy, options, progress) or demand.peak_live
          most = math.max(most, least + beside_bytes)
        end
      end
    end
    if self:fits(policy) then
      most = math.min(most, self.card_bytes)
    elseif not self:leaks() then
      most = math.max(most, self.card_bytes + size.MiB)
    end
    self.needs[policy] = most
  end
  return self.needs[policy]
end

return trial

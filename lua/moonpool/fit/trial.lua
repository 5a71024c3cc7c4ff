-- Judges one command on one card: moonpool's verdict by running it there, and needs and PyTorch's verdict by replay.

local coverage = require("moonpool.fit.coverage")
local failure = require("moonpool.failure")
local files = require("moonpool.files")
local guesses = require("moonpool.fit.guesses")
local kinds = require("moonpool.fit.kinds")
local machines = require("moonpool.fit.machines")
local output = require("moonpool.fit.output")
local overhead = require("moonpool.fit.overhead")
local replay = require("moonpool.replay")
local reports = require("moonpool.fit.reports")
local sharing = require("moonpool.fit.sharing")
local size = require("moonpool.size")
local terminal = require("moonpool.terminal")
local users = require("moonpool.fit.users")
local TOPICS = require("moonpool.fit.topics")

local trial = {}

---@class moonpool.Trial
---@field what moonpool.FitJob
---@field card_bytes integer
---@field ran_out boolean On a card of that size.
---@field refused string? What was refused memory there, outside the allocator.
---@field highest_overhead moonpool.Overhead Of any device, even one that the allocator does not use.
---@field exceeds_bytes integer? It ran out on a card of this size, and its need is unknown.
---@field rerun_fault moonpool.FitFault? Why a larger card did not show it.
---@field users moonpool.FitUser[] The largest on the fullest card is first.
---@field holds_for_any_size boolean The job neither asked for its card's size nor was refused memory.
---@field engine string? An inference engine in the job, whose KV cache takes a share of any card.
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
    holds_for_any_size = false,
  }, Trial)
  local fault = run:find_fault()
  if not fault and not self.exceeds_bytes then
    self.users, fault = users.of(run)
    fault = fault or guesses.fault(run.guesses)
  end
  local worst = not fault and self.users[1]
  if worst then
    local step_path = ("%s/%d.step"):format(run.folder, worst.process.pid)
    self.kinds = kinds.of(files.exists(step_path) and step_path or nil, worst.path, worst.demand.device)
  end
  self.holds_for_any_size = worst and not self.refused and not files.exists(run.folder .. "/size-read") or false
  for _, process in ipairs(run.processes) do
    self.holds_for_any_size = self.holds_for_any_size and process.ooms == 0
    self.engine = self.engine or process.last.engine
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
---@param hints {ample_first: boolean?, larger: moonpool.Trial?}
---With `ample_first`, a live peak above the card spares the other run. `larger` was on a card that differs only in
---size, and holds for any.
---@return moonpool.Trial
function trial.run(what, label, hints)
  local ample_bytes, ample = math.max(size.TiB, 2 * what.card.bytes), nil
  if hints.larger then
    local moved = hints.larger:on(what)
    if moved.ran_out or moved:replays_in_room("default") then return moved end
    moved.ran_out = true
    ample = { trial = moved, is_surely_short = false }
  elseif hints.ample_first then
    ample = see(what, ample_bytes, label)
    local is_above = ample.trial.holds_for_any_size and ample.trial:peak_live() > ample.trial:room_bytes()
    if not ample.fault and (ample.is_surely_short or is_above) then return ample.trial end
  end
  local actual = see(what, what.card.bytes, label)
  if not actual.trial.ran_out then return actual.fault and give_no_verdict(actual.fault) or actual.trial end
  if actual.trial.engine then
    actual.trial.rerun_fault = { reason = actual.trial.engine .. " would take more for its KV cache" }
    return actual.fault and give_no_verdict(actual.fault) or actual.trial
  end
  if not ample then
    terminal.say(label .. " ran out of memory; running it on a larger card, to learn its need")
    ample = see(what, ample_bytes, label)
  end
  ample.trial.refused, ample.trial.retried = actual.trial.refused, actual.trial.retried
  if not ample.fault then return ample.trial end
  if actual.fault or guesses.may_have_overrun(actual.trial.guesses, ample.trial.guesses) then
    give_no_verdict(ample.fault)
  end
  actual.trial.rerun_fault = ample.fault
  return actual.trial
end

---@param experiment string
---@return moonpool.FitJob
function Trial:job_with(experiment)
  local what = { experiments = (self.what.experiments or "") .. ";" .. experiment }
  for key, value in pairs(self.what) do
    what[key] = what[key] or value
  end
  return what --[[@as moonpool.FitJob]]
end

---Runs the job once more, with a change made to it. Nil if it fails then, or runs out.
---@param experiment string
---@param is_on_card boolean? Otherwise it is on an ample one, as for a need.
---@return moonpool.Trial?
function Trial:with(experiment, is_on_card)
  local what = self:job_with(experiment)
  local seen = see(what, is_on_card and what.card.bytes or math.max(size.TiB, 2 * what.card.bytes), "the changed job")
  return not seen.fault and seen.trial.users[1] and seen.trial or nil
end

---@param what moonpool.FitJob With a card that is no larger.
---@return moonpool.Trial
function Trial:on(what)
  local moved = {}
  for key, value in pairs(self) do
    moved[key] = value
  end
  moved.what, moved.card_bytes, moved.needs, moved.spill = what, what.card.bytes, {}, nil
  return setmetatable(moved, Trial)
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
---@param policy string? By default, moonpool's.
---@return integer bytes What the overhead and other processes leave of the card.
function Trial:room_bytes(user, policy)
  user = user or self.users[1]
  return self.card_bytes - (user and users.beside_bytes(user, policy or "default") or self:overhead().bytes)
end

---@return integer? bytes The most host memory that a GPU needs to finish. Nil if the job fits, or a spill cannot help.
function Trial:spill_bytes()
  if self.spill == nil then
    local can_help = self.ran_out and not (self.exceeds_bytes or self:leaks() or self:depends_on_card())
    self.spill = can_help and not self.refused and self:peak_live() <= 2 * self:room_bytes() and 0
    for _, user in ipairs(self.users) do
      local options = { capacity = self:room_bytes(user), environment = user.process.last.settings }
      local result = self.spill and options.capacity > 0 and replay.run(user.demand, "spill", options)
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
    local options = { capacity = self:room_bytes(user, policy), environment = user.process.last.settings }
    if options.capacity < user.demand.peak_live then return false end
    options.progress = terminal.progress("replaying under " .. policy)
    for _, demand in ipairs(user.demands) do
      if not replay.run(demand, policy, options).completed then return false end
    end
  end
  return true
end

---@param policy string
---@return integer? bytes The most that the first user would reserve on this card. Nil unless it fits.
function Trial:reserved_bytes(policy)
  local user = self:fits(policy) and self.users[1]
  if not user then return nil end
  local options = { capacity = self:room_bytes(user, policy), environment = user.process.last.settings }
  return replay.run(user.demand, policy, options).peak_reserved_bytes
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
  local is_all_run = true
  for _, user in ipairs(self.users) do
    is_all_run = is_all_run and coverage.projected_bytes(user) == 0 and not sharing.has_unrun_bytes(user)
  end
  if policy == "default" and is_all_run then return not self.ran_out end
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
      local beside_bytes = users.beside_bytes(user, policy)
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

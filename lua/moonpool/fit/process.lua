-- What is known of one process that has started CUDA, and whether it has been seen enough. docs/fit.md has the rules.

local overhead = require("moonpool.fit.overhead")

local process = {}

local NOISE_BYTES, ALIKE_STEPS, UNLIKE_STEPS, MOST_STEPS = 2 ^ 20, 3, 20, 100
local BUSY_S, STUCK_S, RECOVERY_S, MOST_OOMS = 120, 30, 10, 20
local LEAST_REQUESTS = 30 -- in a second. A job that makes fewer is only polling.
local PATIENCE = 10 -- times as long, for steps that were asked for

---@class moonpool.FitProcess
---@field pid integer
---@field last moonpool.FitReport
---@field script string?
---@field reports moonpool.FitReport[] All since its first.
---@field began_s number When it started CUDA.
---@field ended_s number? Nil while it lives, and if fit stopped it.
---@field wanted_steps integer?
---@field steps integer
---@field floors integer[] What was live as each step ended, in the allocator and outside it.
---@field amounts integer[] What each step allocated.
---@field step_total integer
---@field highest {live: integer, peak: integer}
---@field quiet_steps integer
---@field busy_s integer On the GPU, since the last step or the last rise of its peak.
---@field tick_peak integer?
---@field ooms integer
---@field ticked_ooms integer Those up to the last tick.
---@field oom {steps: integer, total: integer, at_s: number}? The last.
---@field outcome "settled"|"counted"|"rising"|"timed"|"stalled"|nil Why it needs no more watching.
---@field has_ended boolean It has left its last snapshot.
---@field is_gone boolean
---@field status integer? Unless it was 0.
---@field owed integer The steps after which it waits to be told to go on.
---@field held_at_s number?
---@field zombie_at_s number?
---@field is_told boolean? To leave its last snapshot.
local Process = {}
Process.__index = Process

---@param report moonpool.FitReport
---@param wanted_steps integer?
---@return moonpool.FitProcess
function process.new(report, wanted_steps)
  local self = {
    pid = report.pid,
    last = report,
    script = report.script,
    reports = {},
    began_s = report.time_s,
    wanted_steps = wanted_steps,
    steps = 0,
    floors = {},
    amounts = {},
    step_total = 0,
    highest = { live = 0, peak = 0 },
    quiet_steps = 0,
    busy_s = 0,
    ooms = 0,
    ticked_ooms = 0,
    has_ended = false,
    is_gone = false,
    owed = 0,
  }
  return setmetatable(self, Process)
end

---@param first integer
---@return boolean
function Process:are_alike_from(first)
  for step = first + 1, self.steps do
    if self.amounts[step] ~= self.amounts[first] then return false end
  end
  return true
end

---The first two build what lasts, such as optimiser state and DDP's buckets.
---@return boolean
function Process:steps_differ()
  return not self:are_alike_from(3)
end

---What each of the latest steps has left behind, on average; 0 unless every one of them has.
---@return integer
function Process:growth_bytes()
  local first = math.max(2, self.steps - UNLIKE_STEPS)
  if self.steps - first + 1 < ALIKE_STEPS then return 0 end
  for step = first + 1, self.steps do
    if self.floors[step] <= self.floors[step - 1] then return 0 end
  end
  return math.floor((self.floors[self.steps] - self.floors[first]) / (self.steps - first))
end

---@return "settled"|"counted"|"rising"|nil
function Process:judge_steps()
  if self.wanted_steps then return self.steps >= self.wanted_steps and "counted" or nil end
  if self.quiet_steps >= UNLIKE_STEPS then return "settled" end
  if self.quiet_steps >= ALIKE_STEPS and self:are_alike_from(self.steps - ALIKE_STEPS + 1) then return "settled" end
  local leaks = self.steps > UNLIKE_STEPS and self:growth_bytes() > NOISE_BYTES / ALIKE_STEPS
  return (leaks or self.steps >= MOST_STEPS) and "rising" or nil
end

---@param report moonpool.FitReport
---@param now_s number
function Process:add_step(report, now_s)
  local is_unfinished, highest = self:is_out_of_memory(now_s) or report.awaits_optimizer, self.highest
  local live = report.live + overhead.held_bytes(report)
  self.steps, self.owed = self.steps + 1, self.owed + 1
  self.floors[self.steps], self.amounts[self.steps] = live, report.total - self.step_total
  self.step_total, self.busy_s = report.total, 0
  local rose = report.peak > highest.peak + NOISE_BYTES or live > highest.live + NOISE_BYTES or self.steps == 1
  if rose then self.highest = { live = math.max(highest.live, live), peak = math.max(highest.peak, report.peak) } end
  self.quiet_steps = (rose or is_unfinished) and 0 or self.quiet_steps + 1
  if not self.outcome or self.outcome == "timed" or self.outcome == "stalled" then self.outcome = self:judge_steps() end
end

---Whether a report shows more than a job does while it waits.
---@param report moonpool.FitReport
---@return boolean
function Process:shows_work(report)
  local last = self.last
  if report.event ~= "tick" then return true end
  return report.replays ~= last.replays
    or math.abs(report.requests - last.requests) >= LEAST_REQUESTS
    or report.peak > last.peak + NOISE_BYTES
end

---A tick stands for a second of work on the GPU. Time alone settles only a job that has no steps to wait for.
---@param report moonpool.FitReport
function Process:add_tick(report)
  if self.outcome and self.outcome ~= "timed" then return end
  self.busy_s = report.peak > (self.tick_peak or 0) + NOISE_BYTES and 0 or self.busy_s + 1
  if self.busy_s == 0 then self.tick_peak = report.peak end
  local has_steps = self.steps > 0 or report.has_optimizer
  local is_stuck = self.oom and self.oom.steps == self.steps and self.ooms > MOST_OOMS
  local limit_s = is_stuck and STUCK_S or BUSY_S * (self.wanted_steps and PATIENCE or 1)
  self.outcome = self.busy_s >= limit_s and (has_steps and "stalled" or "timed") or nil
end

---@param report moonpool.FitReport
---@param now_s number
function Process:add(report, now_s)
  if report.event == "failure" then
    self.status = report.status
    return
  end
  local works = self:shows_work(report) or self.ooms > self.ticked_ooms
  self.last, self.reports[#self.reports + 1] = report, report
  if report.event == "step" then self:add_step(report, now_s) end
  if report.event == "tick" and works then
    self.ticked_ooms = self.ooms
    self:add_tick(report)
  end
  if report.event == "oom" then
    self.ooms, self.oom = self.ooms + 1, { steps = self.steps, total = report.total, at_s = now_s }
  end
  if report.event == "end" then
    self.has_ended, self.ended_s = true, not self.is_told and report.time_s or nil
  end
end

---A job has recovered if a step has ended since; or, with none to wait for, if it has gone on allocating.
---@param now_s number
---@return boolean
function Process:is_out_of_memory(now_s)
  local oom = self.oom
  if self.last.is_oom then return true end
  if not oom or oom.steps ~= self.steps then return false end
  local is_past = self.has_ended and not self.outcome or now_s > oom.at_s + RECOVERY_S
  return not is_past or self.last.awaits_optimizer or self.last.total == oom.total
end

---Whether nothing but memory can be what stopped it.
---@return boolean
function Process:was_stopped_by_oom()
  if self.last.traceback then return self.last.is_oom or false end
  local oom = self.oom
  return oom ~= nil and oom.steps == self.steps and (self.last.total == oom.total or self.ooms > MOST_OOMS)
end

---As against a helper, which its parent may end as it likes.
---@return boolean
function Process:trains()
  return self.last.rank ~= nil or self.steps > 0 or self.last.has_optimizer
end

return process

-- When a job that does not stop by itself has been waited for long enough. docs/fit-phases.md has the rules.

local host = require("moonpool.fit.host")
local size = require("moonpool.size")
local process_of = require("moonpool.fit.standstill").process

local limits = {}

local HOST_CHECK_S = 0.2
local NO_PROGRESS_S, NO_DOWNLOAD_S, CPU_TRAINING_S = 120, 3600, 30 -- before CUDA starts
local STEADY_S, NO_GPU_S, IDLE_S, STEERING_S = 60, 180, 15, 600 -- once the job is being taken ahead
local GROWING_TICKS = 10
local QUIET_S, EMPTY_QUIET_S, WAKING_S, LOADING_S = 10, 30, 5, 120 -- for a process beside the one that trains

---@class moonpool.Limits
---@field began_s number
---@field steered_s number? When the job was first taken ahead.
---@field cuda_s number? When its first process started CUDA.
---@field host_checked_s number
---@field host_limit_bytes number?
---@field expected table<integer, number> When each process began whose code names the GPU, until it starts CUDA.
---@field overdue table<integer, true> Those that were waited for in vain, though they may have been ended since.
local Limits = {}
Limits.__index = Limits

---@param now_s number
---@return moonpool.Limits
function limits.new(now_s)
  return setmetatable({ began_s = now_s, host_checked_s = now_s, expected = {}, overdue = {} }, Limits)
end

---@param pid integer
---@param now_s number
function Limits:expect(pid, now_s)
  self.expected[pid] = now_s
end

---Forgets those that have started CUDA, have launched a process that did, or have ended in time.
---@param run moonpool.FitRun
function Limits:follow_expected(run)
  self.cuda_s = self.cuda_s or run.processes[1] and run.now_s
  for pid, began_s in pairs(self.expected) do
    local found = process_of(pid)
    if run.standstill:has_started_any(pid, run.processes) then
      self.expected[pid], self.overdue[pid] = nil, nil
    elseif not found or found.is_zombie then
      self.expected[pid] = nil
    elseif run.processes[1] and run.now_s >= math.max(began_s, self.cuda_s or 0) + LOADING_S then
      self.overdue[pid] = true
    end
  end
end

---@param run moonpool.FitRun
---@return moonpool.FitFault?
function Limits:unstarted(run)
  local pid = next(self.overdue) or run.is_ending and next(self.expected)
  return pid
      and {
        reason = ("process %d of %s has code for the GPU, but had not started CUDA"):format(pid, run.label),
        advice = ("fit waits %d s. Start it sooner, or hide the GPU from it with CUDA_VISIBLE_DEVICES="):format(
          LOADING_S
        ),
      }
    or nil
end

---A job that prepares its data reads it, writes it or holds more of it.
---@param run moonpool.FitRun
---@return string? reason With a place for where it stands.
function Limits:before_cuda(run)
  local standstill, now_s = run.standstill, run.now_s
  if run.processes[1] then return nil end
  if run.cpu_steps and run.cpu_steps.last_s > run.cpu_steps.first_s + CPU_TRAINING_S then
    return ("%s has trained on the CPU for %d s without starting CUDA, and is %%s"):format(run.label, CPU_TRAINING_S)
  end
  local has_progress = now_s < standstill.progressed_s + NO_PROGRESS_S
  if has_progress and now_s < math.max(self.began_s, standstill.received_s) + NO_DOWNLOAD_S then return nil end
  return ("%s has not started CUDA after %d s, and is %%s"):format(run.label, now_s - self.began_s)
end

---From its first step on, a job may take half of what the host has left.
---@param run moonpool.FitRun
---@return string? reason
function Limits:of_host(run)
  if run.now_s < self.host_checked_s + HOST_CHECK_S then return nil end
  local resident_bytes, has_begun = 0, false
  for _, process in ipairs(run.processes) do
    resident_bytes = resident_bytes + (process.is_gone and 0 or host.resident_bytes(process.pid))
    has_begun = has_begun or process.steps > 0 or process.last.turns ~= nil
  end
  self.host_checked_s = run.now_s
  self.host_limit_bytes = self.host_limit_bytes or has_begun and resident_bytes + host.available_bytes() / 2 or nil
  if resident_bytes <= (self.host_limit_bytes or math.huge) then return nil end
  return ("it held %s of this machine's memory, and was growing"):format(size.format(resident_bytes))
end

---@param process moonpool.FitProcess
---@return boolean
local function grows_for_long(process)
  local last, earlier = process.last, process.reports[#process.reports - GROWING_TICKS]
  if not (last.turns and earlier and earlier.turns and earlier.turns.line == last.turns.line) then return false end
  local turns = last.turns.done - earlier.turns.done
  return turns > GROWING_TICKS and last.turns.left / turns * (last.time_s - earlier.time_s) > STEADY_S
end

---@param run moonpool.FitRun
---@return string? reason
function Limits:of_time(run)
  local now_s = run.now_s
  for _, process in ipairs(run.processes) do
    self.steered_s = self.steered_s or process.is_steered and now_s or nil
    if not run.what.steps and not process.has_ended and grows_for_long(process) then
      return ("its loop at %s would have grown for long"):format(process.last.turns.line)
    end
    if process.is_steered and not process.has_ended and process.busy_s >= STEADY_S then
      return ("its peak had stood for %d s without a step"):format(STEADY_S)
    end
  end
  if not self.steered_s then return nil end
  if now_s > self.steered_s + STEERING_S then return ("it had been followed for %d s"):format(STEERING_S) end
  return now_s > run.worked_s + NO_GPU_S and ("it had not used the GPU for %d s"):format(NO_GPU_S) or nil
end

---@param run moonpool.FitRun
---@return boolean is_idle It has had its last order, and does nothing.
function limits.lingers(run)
  for _, process in ipairs(run.processes) do
    local is_finished = process.is_gone or not process.course or process.course.stage == "finish"
    if not is_finished then return false end
  end
  return run.limits.steered_s ~= nil and run.now_s > run.standstill.worked_s + IDLE_S
end

---Whether a process that does not train, such as an inference engine, has yet to reach its size.
---@param run moonpool.FitRun
---@return boolean
function limits.is_any_loading(run)
  local now_s, standstill = run.now_s, run.standstill
  for _, process in ipairs(run.processes) do
    if not process.course and not process.has_ended and not process.is_gone then
      local is_serving = now_s < (process.worked_s or 0) + QUIET_S
      local is_preparing = not is_serving and standstill:has_worked(process.pid, now_s - QUIET_S)
      local quiet_s = is_preparing and LOADING_S or process:is_empty() and EMPTY_QUIET_S or QUIET_S
      if now_s < process.grew_s + quiet_s then return true end
    end
  end
  for pid in pairs(run.limits.expected) do
    if not run.limits.overdue[pid] then return true end
  end
  -- A script may sleep before it starts its next process. One that sleeps again and again is only watching.
  if standstill.slept_s and now_s < math.min(standstill.slept_s + WAKING_S, run.limits.began_s + LOADING_S) then
    return true
  end
  for pid, began_s in pairs(standstill.newcomers) do
    local is_new = now_s < began_s + LOADING_S and not standstill:has_started_any(pid, run.processes)
    if is_new and standstill:may_be_starting(pid, now_s - QUIET_S) then return true end
  end
  return false
end

return limits

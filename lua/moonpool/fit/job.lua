-- Runs a job on fake GPUs until it has been seen for long enough, or until it is clear that it will not be.

local failure = require("moonpool.failure")
local guesses = require("moonpool.fit.guesses")
local launch = require("moonpool.launch")
local native = require("moonpool.native")
local output = require("moonpool.fit.output")
local overhead = require("moonpool.fit.overhead")
local process_of = require("moonpool.fit.process").new
local reports = require("moonpool.fit.reports")
local size = require("moonpool.size")
local standstill = require("moonpool.fit.standstill")
local start = require("moonpool.fit.start")
local terminal = require("moonpool.terminal")

local job = { STANDSTILL_S = 90 }

local CHECK_S, LOOK_S, PROGRESS_S, HOLD_S, STOPPED = 0.01, 2, 15, 30, -1
local DYING_S = 5 -- for the rest of a job to end by itself, and say why
local BY_SIGNAL, FULL_BYTES = 128, size.MiB

---How parents end their helpers: by SIGKILL and SIGTERM.
local DISMISSED = { [BY_SIGNAL + 9] = true, [BY_SIGNAL + 15] = true }

local KNOWN = { start = true, step = true, tick = true, oom = true, ["end"] = true, crash = true, failure = true }

---Why a run shows nothing of what the job needs.
---@class moonpool.FitFault
---@field reason string
---@field shown string? A traceback or a stack, in place of the job's last lines.
---@field advice string?

---@class moonpool.FitRun
---@field what moonpool.FitJob
---@field label string
---@field folder string
---@field kept moonpool.KeptJob
---@field output moonpool.FitOutput
---@field standstill moonpool.Standstill
---@field take_reports fun(): moonpool.FitReport[]
---@field processes moonpool.FitProcess[]
---@field by_pid table<integer, moonpool.FitProcess>
---@field guesses moonpool.Guess[]
---@field others moonpool.FitReport[] Those whose event is for another module.
---@field now_s number
---@field status integer? The job's own, unless it was stopped.
---@field fault moonpool.FitFault? The first.
---@field last_failure integer? The status of a script that never started CUDA, if no other has reported since.
---@field stop_at_s number?
---@field is_ending boolean? Its processes have been told to leave their last snapshots.
---@field is_stopped boolean?
---@field has_filled_disk boolean?
local Run = {}
Run.__index = Run

---@return integer
function Run:steps()
  local most = 0
  for _, process in ipairs(self.processes) do
    most = math.max(most, process.steps)
  end
  return most
end

---@param fault moonpool.FitFault
---@param within_s number
function Run:give_up(fault, within_s)
  self.fault, self.stop_at_s = self.fault or fault, math.min(self.stop_at_s or math.huge, self.now_s + within_s)
end

function Run:read_reports()
  for _, report in ipairs(self.take_reports()) do
    local process = self.by_pid[report.pid]
    if report.event ~= "failure" and KNOWN[report.event] then
      self.last_failure = nil
      if not process or process:shows_work(report) then self.standstill:add_sign(self.now_s) end
    end
    if report.guess then
      guesses.add(self.guesses, report.guess)
    elseif not KNOWN[report.event] then
      table.insert(self.others, report)
    elseif report.event == "start" then
      self.by_pid[report.pid] = process_of(report, self.what.steps)
      table.insert(self.processes, self.by_pid[report.pid])
    elseif report.event == "crash" then
      self:give_up({ reason = self.label .. " failed before it started CUDA", shown = report.traceback }, DYING_S)
    elseif process and not (report.event == "failure" and self.is_stopped) then
      process:add(report, self.now_s)
    elseif not process and not DISMISSED[report.status] then
      self.last_failure = report.status
    end
  end
end

---@param process moonpool.FitProcess
---@return string
local function name_of(process)
  return process.last.rank and "rank " .. process.last.rank or "process " .. process.pid
end

---@param process moonpool.FitProcess One that has gone.
---@return moonpool.FitFault?
function Run:death_of(process)
  local status, last = process.status, process.last
  local is_helper = not process:trains() and (process.has_ended and last.total == 0 or DISMISSED[status])
  if is_helper or process.has_ended and not status and not last.traceback then return nil end
  local how = last.traceback and "failed"
    or not status and "ended before it could leave its figures"
    or status > BY_SIGNAL and "was killed by signal " .. status - BY_SIGNAL
    or "ended with status " .. status
  return { reason = ("%s of %s %s"):format(name_of(process), self.label, how), shown = last.traceback }
end

---The tracer reports a status before a process can be reaped, so reports are read between the two looks.
function Run:notice_deaths()
  local dead = {}
  for _, process in ipairs(self.processes) do
    local found = not process.is_gone and standstill.process(process.pid)
    if found and found.is_zombie then process.zombie_at_s = process.zombie_at_s or self.now_s end
    local is_dead = found == nil or found and self.now_s > (process.zombie_at_s or math.huge) + 1
    dead[#dead + 1] = is_dead and process or nil
  end
  self:read_reports()
  for _, process in ipairs(dead) do
    process.is_gone = true
    if not self.is_stopped and not process.is_told then process.ended_s = process.ended_s or self.now_s end
    local fault = not self.is_stopped and self:death_of(process)
    if fault then self:give_up(fault, DYING_S) end
  end
end

---A helper is not waited for once any process has ended a step. Nor is a script that has ended.
---@return boolean
function Run:is_seen_enough()
  local any_steps, settled, ranks, expected = self:steps() > 0, false, 0, 0
  for _, process in ipairs(self.processes) do
    local matters = process:trains() or not any_steps
    if matters and not process.outcome and not process.is_gone then return false end
    settled = settled or matters and process.outcome ~= nil
    ranks, expected = ranks + (process.last.rank and 1 or 0), math.max(expected, process.last.local_ranks or 0)
  end
  return settled and ranks >= expected
end

---A process that has been seen goes no further than its peers need it to. One that is behind may be waiting for it.
---@param process moonpool.FitProcess
---@return boolean
function Run:is_held(process)
  if not process.outcome then return false end
  for _, peer in ipairs(self.processes) do
    if not peer.outcome and not peer.has_ended and peer.steps >= process.steps then return false end
  end
  process.held_at_s = process.held_at_s or self.now_s
  return self.now_s < process.held_at_s + HOLD_S
end

---@param reason string With a place for where it stands.
---@param first moonpool.FitProcess[]
---@param advice string?
function Run:give_up_at_line(reason, first, advice)
  local pids = {}
  for _, process in ipairs(first) do
    pids[#pids + 1] = not process.is_gone and process.pid or nil
  end
  local place, stack = self.standstill:where(self.folder, pids)
  self:give_up({ reason = reason:format(place), shown = stack ~= "" and stack or nil, advice = advice }, 0)
end

function Run:give_orders()
  if not self.is_ending and not self.fault and self:is_seen_enough() then
    self.is_ending = true
    for _, process in ipairs(self.processes) do
      if process.outcome == "stalled" and not self.fault then
        local reason = ("%s used the GPU for %d s without ending a step, and was %%s"):format(
          self.label,
          process.busy_s
        )
        self:give_up_at_line(reason, { process }, not self.what.steps and "--steps N waits ten times as long" or nil)
      end
    end
  end
  local have_ended = true
  for _, process in ipairs(self.processes) do
    if self.is_ending and not process.is_told then
      process.is_told = true
      reports.order(self.folder, process.pid, "e")
    elseif not self.is_ending and process.owed > 0 and not self:is_held(process) then
      process.owed = process.owed - 1
      reports.order(self.folder, process.pid, "g")
    end
    have_ended = have_ended and (process.has_ended or process.is_gone)
  end
  if not self.is_stopped and (self.is_ending and have_ended or self.now_s >= (self.stop_at_s or math.huge)) then
    self.is_stopped = true
    self.kept:stop()
  end
end

function Run:notice_standstill()
  if self.fault or self.now_s < self.standstill.looked_s + LOOK_S then return end
  self.standstill:look(self.now_s, self.output.total_bytes)
  if self.now_s < self.standstill.worked_s + job.STANDSTILL_S then return end
  local reason = ("%s has done nothing for %d s, and stands %%s"):format(self.label, job.STANDSTILL_S)
  self:give_up_at_line(reason, self.processes)
end

---@param seconds number
function Run:show_progress(seconds)
  local first = self.processes[1]
  local seen = first and size.counted(self:steps(), "step") or "CUDA has not started"
  local awaited = first and first.last.awaits_optimizer and "; an optimiser has yet to step" or ""
  terminal.say(("%s: %s after %d s%s"):format(self.label, seen, seconds, awaited))
end

function Run:watch()
  local began_s, shown = self.now_s, 0
  while true do
    local status, printed = self.kept:wait(CHECK_S)
    self.now_s = native.now()
    self.output:add(printed)
    self.has_filled_disk = self.has_filled_disk or (native.disk.free_bytes(self.folder) or math.huge) < FULL_BYTES
    self:notice_deaths()
    if status then
      self.status = status ~= STOPPED and status or nil
      return
    end
    self:notice_standstill()
    self:give_orders()
    if self.now_s - began_s >= (shown + 1) * PROGRESS_S then
      shown = shown + 1
      self:show_progress(shown * PROGRESS_S)
    end
  end
end

---@return boolean
function Run:ran_out()
  local has_failed = (self.status or 0) ~= 0 or self.fault ~= nil
  for _, process in ipairs(self.processes) do
    if process:is_out_of_memory(self.now_s) or process.ooms > 0 and has_failed then return true end
  end
  return has_failed and overhead.refused(self.processes) ~= nil
end

---@return boolean
function Run:was_stopped_by_oom()
  for _, process in ipairs(self.processes) do
    if process:was_stopped_by_oom() then return true end
  end
  return false
end

---An optimiser's state is made in its first step, and the next step runs beside that.
---@return moonpool.FitFault?
function Run:unstepped()
  local has_optimizer, has_stepped, awaits = false, false, false
  for _, process in ipairs(self.processes) do
    has_optimizer, has_stepped = has_optimizer or process.last.has_optimizer, has_stepped or process.last.has_stepped
    awaits = awaits or process.last.awaits_optimizer
  end
  if has_optimizer and not has_stepped then
    return { reason = ("the optimiser of %s never stepped"):format(self.label) }
  end
  if not awaits or self.what.steps then return nil end
  return {
    reason = ("one optimiser of %s had not stepped after %s"):format(self.label, size.counted(self:steps(), "step")),
    advice = "--steps N gives the verdict for N steps, without it",
  }
end

---Why the run does not show that the job fits, apart from memory.
---@return moonpool.FitFault?
function Run:find_fault()
  if self.fault then return self.fault end
  if (self.status or 0) ~= 0 then return { reason = ("%s ended with status %d"):format(self.label, self.status) } end
  if self.status and self.last_failure then
    return { reason = ("the last script of %s ended with status %d"):format(self.label, self.last_failure) }
  end
  return self:unstepped()
end

---@param fault moonpool.FitFault
---@return moonpool.FitFault fault With what the job's output and its folder add.
function Run:explain(fault)
  local printed, explained = self.output, { reason = fault.reason, shown = fault.shown or self.output.tail }
  explained.advice = fault.advice
  if
    self.has_filled_disk
    or printed:mentions("No space left on device", "Disk quota exceeded", "unable to allocate shared memory")
  then
    local where = self.has_filled_disk and "the disk of " .. self.folder:match("^(.*)/") or "a disk"
    explained.reason = ("%s is full, and %s"):format(where, fault.reason)
    explained.advice = "TMPDIR says where fit keeps its own files, and what the job writes or puts in /dev/shm"
  elseif printed:mentions("invalid device ordinal", "Duplicate GPU", "as many fake GPUs") then
    explained.advice = "For more cards, write such as 8x80GiB"
  elseif printed:mentions("Value 'sm_70' is not defined", "invalid value for --gpu-architecture") then
    explained.advice = "This build of PyTorch cannot compile for that card. A V100 needs a build for CUDA 12.6"
  end
  return explained
end

---Removes the folder.
function Run:close()
  self.kept:close()
end

---Returns when no process of the job is left. If a failure is raised, the folder goes as the program exits.
---@param what moonpool.FitJob
---@param capacity_bytes integer
---@param label string For progress and faults.
---@return moonpool.FitRun
function job.run(what, capacity_bytes, label)
  local folder, problem = launch.make_folder("moonpool-fit-")
  if not folder then return failure.raise("%s", problem) end
  local kept = start.job(what, capacity_bytes, folder)
  local run = setmetatable({
    what = what,
    label = label,
    folder = folder,
    kept = kept,
    output = output.new(),
    standstill = standstill.new(kept:keeper_id(), native.now()),
    take_reports = reports.reader(folder),
    processes = {},
    guesses = {},
    others = {},
    by_pid = {},
    now_s = native.now(),
  }, Run)
  run:watch()
  return run
end

return job

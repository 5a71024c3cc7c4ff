-- Runs a job on fake GPUs until it has been seen for long enough, or until it is clear that it will not be.

local course = require("moonpool.fit.course")
local failure = require("moonpool.failure")
local faults = require("moonpool.fit.faults")
local guesses = require("moonpool.fit.guesses")
local launch = require("moonpool.launch")
local limits = require("moonpool.fit.limits")
local native = require("moonpool.native")
local output = require("moonpool.fit.output")
local overhead = require("moonpool.fit.overhead")
local passes = require("moonpool.fit.passes")
local process_of = require("moonpool.fit.process").new
local progress = require("moonpool.fit.progress")
local reports = require("moonpool.fit.reports")
local setbacks = require("moonpool.fit.setbacks")
local size = require("moonpool.size")
local standstill = require("moonpool.fit.standstill")
local start = require("moonpool.fit.start")
local terminal = require("moonpool.terminal")

local job = { STANDSTILL_S = 90 }

local CHECK_S, LOOK_S, PROGRESS_S, STOPPED = 0.01, 2, 10, -1
local DYING_S = 5 -- for the rest of a job to end by itself, and say why
local SNAPSHOT_S = 60 -- for processes that have been told to leave one
local FULL_BYTES = size.MiB
local END = { verb = "end" }

local OF_A_PROCESS = {}
for event in ("step tick oom end failure phase fetch batch scan cut"):gmatch("%a+") do
  OF_A_PROCESS[event] = true
end
local IDLE_AFTER_OOM_S = 10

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
---@field spared moonpool.Spared
---@field passes moonpool.Passes
---@field limits moonpool.Limits
---@field ranks_course moonpool.Course?
---@field cpu_steps {first_s: number, last_s: number}? Of an optimiser, before CUDA has started.
---@field worked_s number When a process last used the GPU.
---@field setback moonpool.FitFault? Why the job was not followed further. What came before that counts.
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

---What a job that has been taken ahead did before its fault still counts, so its processes leave their snapshots.
---@param fault moonpool.FitFault
---@param within_s number
function Run:give_up(fault, within_s)
  if setbacks.is_steered(self) and not self:ran_out() then
    self.is_ending, within_s = true, SNAPSHOT_S
  end
  self.fault, self.stop_at_s = self.fault or fault, math.min(self.stop_at_s or math.huge, self.now_s + within_s)
end

---@param process moonpool.FitProcess
function Run:join_course(process)
  local found = process.last.rank and self.ranks_course
  if not found or found.members[1].is_gone then found = course.new(self.spared) end
  process.course, self.ranks_course = found, process.last.rank and found or self.ranks_course
  table.insert(found.members, process)
end

---@param process moonpool.FitProcess
---@param report moonpool.FitReport
function Run:add_report(process, report)
  if report.event ~= "failure" and process:shows_work(report) then
    self.worked_s = self.now_s
    self.standstill:add_sign(self.now_s)
  end
  process:add(report, self.now_s)
  if report.event == "step" then self.standstill:notice_newcomers(self.now_s) end
  if not process.course and (process.steps > 0 or report.has_optimizer) then self:join_course(process) end
  if report.is_asking then
    local answer = self.passes:answer(process, report, self:count_ranks() >= (report.world_size or 0))
    reports.order(self.folder, process.pid, { verb = "pass", answer = answer })
  end
  local fault = report.traceback
    and not report.is_oom
    and setbacks.is_steered(self)
    and faults.of_death(process, self.label)
  if fault then self:give_up(fault, DYING_S) end
end

function Run:read_reports()
  for _, report in ipairs(self.take_reports()) do
    local process, event = self.by_pid[report.pid], report.event
    if event == "start" or event == "crash" or OF_A_PROCESS[event] and event ~= "failure" then
      self.last_failure = nil
    end
    if report.guess then
      guesses.add(self.guesses, report.guess)
    elseif event == "import" then
      self.standstill:add_newcomer(report.pid, self.now_s)
    elseif event == "intent" then
      self.limits:expect(report.pid, self.now_s)
    elseif event == "cpu_step" then
      self.cpu_steps = { first_s = self.cpu_steps and self.cpu_steps.first_s or self.now_s, last_s = self.now_s }
    elseif event == "start" then
      self.by_pid[report.pid], self.worked_s = process_of(report, self.what.steps, self.folder), self.now_s
      table.insert(self.processes, self.by_pid[report.pid])
    elseif event == "crash" then
      self:give_up({ reason = self.label .. " failed before it started CUDA", shown = report.traceback }, DYING_S)
    elseif not OF_A_PROCESS[event] then
      table.insert(self.others, report)
    elseif process and not (event == "failure" and self.is_stopped) then
      self:add_report(process, report)
    elseif not process and not faults.DISMISSED[report.status] then
      self.last_failure = report.status
    end
  end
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
    local fault = not self.is_stopped and faults.of_death(process, self.label)
    if fault then self:give_up(fault, DYING_S) end
  end
end

---@return integer started
---@return integer expected
function Run:count_ranks()
  local started, expected = 0, 0
  for _, process in ipairs(self.processes) do
    started, expected = started + (process.last.rank and 1 or 0), math.max(expected, process.last.local_ranks or 0)
  end
  return started, expected
end

---A helper is waited for only while it loads or grows, if another process has steps. Nor is a script that has ended.
---@return boolean
function Run:is_seen_enough()
  local is_any_training, is_any_seen = false, false
  for _, process in ipairs(self.processes) do
    is_any_training = is_any_training or process.steps > 0 and not process.is_gone
  end
  for _, process in ipairs(self.processes) do
    local is_seen = process.outcome ~= nil and (not process:is_settled() or process.course.is_over)
    local matters = not process.is_gone and (process:trains() or not is_any_training)
    if matters and not is_seen then return false end
    is_any_seen = is_any_seen or matters
  end
  local started, expected = self:count_ranks()
  return is_any_seen and started >= expected and not (is_any_training and limits.is_any_loading(self))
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

---A pool's worker that has caught its OOM will not go on, and the others are held for it.
---@return boolean
function Run:waits_in_vain()
  local is_any_held = false
  for _, process in ipairs(self.processes) do
    is_any_held = is_any_held or process.is_waiting and not process.is_gone or false
  end
  return is_any_held and self.now_s > self.standstill.worked_s + IDLE_AFTER_OOM_S and self:was_stopped_by_oom()
end

function Run:end_if_seen()
  if self.is_ending or self.fault then return end
  local reason = self.limits:of_host(self) or self.limits:of_time(self)
  self.setback = reason and { reason = reason }
  self.is_ending = reason ~= nil or limits.lingers(self) or self:is_seen_enough() or self:waits_in_vain()
  for _, process in ipairs(self.is_ending and self.processes or {}) do
    if process.outcome == "stalled" and not self.fault then
      local stall = ("%s used the GPU for %d s without ending a step, and was %%s"):format(self.label, process.busy_s)
      self:give_up_at_line(stall, { process }, not self.what.steps and "--steps N waits ten times as long" or nil)
    end
  end
end

---A course waits before its last move, or in its last steps, for the processes that it would really run beside.
function Run:follow_courses()
  local courses, is_any_unsettled, is_any_loading = {}, false, limits.is_any_loading(self)
  for _, process in ipairs(self.processes) do
    if process.course and not process.has_ended and not process.is_gone then
      courses[process.course], is_any_unsettled = true, is_any_unsettled or not process.outcome
      if is_any_loading and process.is_waiting then self.standstill:add_sign(self.now_s) end -- fit itself holds it.
    end
  end
  local started, expected = self:count_ranks()
  for each in pairs(courses) do
    each.is_alone = not is_any_unsettled and not is_any_loading
    if not (is_any_loading and (each:outlook("steps_left") or math.huge) <= 1) then
      each:give_orders(self.now_s, self.now_s - self.standstill.worked_s, started >= expected)
    end
  end
end

function Run:give_orders()
  if not self.is_ending then self.limits:follow_expected(self) end
  self:end_if_seen()
  if not self.is_ending then self:follow_courses() end
  local have_ended = true
  for _, process in ipairs(self.processes) do
    if self.is_ending and not process.is_told and not process.has_ended then
      process.is_told = true
      reports.order(self.folder, process.pid, END)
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
  local stands = self.now_s >= self.standstill.worked_s + job.STANDSTILL_S
  local reason = stands and ("%s has done nothing for %d s, and stands %%s"):format(self.label, job.STANDSTILL_S)
    or self.limits:before_cuda(self)
  if reason then self:give_up_at_line(reason, self.processes) end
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
      shown = math.floor((self.now_s - began_s) / PROGRESS_S)
      terminal.say(("%s, after %d s: %s"):format(self.label, shown * PROGRESS_S, progress.of(self)))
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

Run.find_fault, Run.explain = faults.of, faults.explain

---Removes the folder.
function Run:close()
  self.kept:close()
end

---@param what moonpool.FitJob
---@param capacity_bytes integer
---@param label string
---@param spared moonpool.Spared
---@return moonpool.FitRun
local function run_once(what, capacity_bytes, label, spared)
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
    spared = spared,
    passes = passes.new(what.scan_s, not (what.steps or spared.evaluation or spared.all)),
    limits = limits.new(native.now()),
    worked_s = native.now(),
    now_s = native.now(),
  }, Run)
  run:watch()
  return run
end

---Returns when no process of the job is left. If a failure is raised, the folder goes as the program exits.
---@param what moonpool.FitJob
---@param capacity_bytes integer
---@param label string For progress and faults.
---@return moonpool.FitRun
function job.run(what, capacity_bytes, label)
  local spared = {}
  while true do
    local run = run_once(what, capacity_bytes, label, spared)
    local how = setbacks.settle(run)
    if not how then return run end
    terminal.say(("%s failed after fit had taken it ahead; running it again, %s"):format(label, how))
    run:close()
  end
end

return job

-- Why a run shows nothing of what the job needs.

local guesses = require("moonpool.fit.guesses")
local size = require("moonpool.size")

local faults = { BY_SIGNAL = 128 }

---How parents end their helpers.
local KILLED, TERMINATED = faults.BY_SIGNAL + 9, faults.BY_SIGNAL + 15
faults.DISMISSED = { [KILLED] = true, [TERMINATED] = true }

---@class moonpool.FitFault
---@field reason string
---@field shown string? A traceback or a stack, in place of the job's last lines.
---@field advice string?

---@param process moonpool.FitProcess One that has gone.
---@param label string
---@return moonpool.FitFault?
function faults.of_death(process, label)
  local status, last = process.status, process.last
  local is_helper = not process:trains() and (process.has_ended and last.total == 0 or faults.DISMISSED[status])
  if is_helper or process.has_ended and (not status or status == TERMINATED) and not last.traceback then return nil end
  local name = last.rank and "rank " .. last.rank or "process " .. process.pid
  local how = last.traceback and "failed"
    or not status and "ended before it could leave its figures"
    or status > faults.BY_SIGNAL and "was killed by signal " .. status - faults.BY_SIGNAL
    or "ended with status " .. status
  return { reason = ("%s of %s %s"):format(name, label, how), shown = last.traceback }
end

---An optimiser's state is made in its first step, and the next step runs beside that.
---@param run moonpool.FitRun
---@return moonpool.FitFault?
local function unstepped(run)
  local has_optimizer, has_stepped, awaits = false, false, false
  for _, process in ipairs(run.processes) do
    has_optimizer, has_stepped = has_optimizer or process.last.has_optimizer, has_stepped or process.last.has_stepped
    awaits = awaits or process.last.awaits_optimizer
  end
  if has_optimizer and not has_stepped then
    return { reason = ("the optimiser of %s never stepped"):format(run.label) }
  end
  if not awaits or run.what.steps then return nil end
  return {
    reason = ("one optimiser of %s had not stepped after %s"):format(run.label, size.counted(run:steps(), "step")),
    advice = "--steps N gives the verdict for N steps, without it",
  }
end

---@param run moonpool.FitRun
---@return moonpool.FitFault?
function faults.of_failure(run)
  if run.fault then return run.fault end
  if (run.status or 0) ~= 0 then return { reason = ("%s ended with status %d"):format(run.label, run.status) } end
  if run.status and run.last_failure then
    return { reason = ("the last script of %s ended with status %d"):format(run.label, run.last_failure) }
  end
end

---Why the run does not show that the job fits, apart from memory.
---@param run moonpool.FitRun
---@return moonpool.FitFault?
function faults.of(run)
  return faults.of_failure(run) or unstepped(run) or run.limits:unstarted(run)
end

---@param run moonpool.FitRun
---@param fault moonpool.FitFault
---@return moonpool.FitFault fault With what the job's output and its folder add.
function faults.explain(run, fault)
  local printed, explained = run.output, { reason = fault.reason, shown = fault.shown or run.output.tail }
  explained.advice = fault.advice or faults.of_failure(run) and guesses.advice_on_failure(run.guesses)
  if
    run.has_filled_disk
    or printed:mentions("No space left on device", "Disk quota exceeded", "unable to allocate shared memory")
  then
    local where = run.has_filled_disk and "the disk of " .. run.folder:match("^(.*)/") or "a disk"
    explained.reason = ("%s is full, and %s"):format(where, fault.reason)
    explained.advice = "TMPDIR says where fit keeps its own files, and what the job writes or puts in /dev/shm"
  elseif printed:mentions("invalid device ordinal", "Duplicate GPU", "as many fake GPUs") then
    explained.advice = "For more cards, write such as 8x80GiB"
  elseif printed:mentions("Value 'sm_70' is not defined", "invalid value for --gpu-architecture") then
    explained.advice = "This build of PyTorch cannot compile for that card. A V100 needs a build for CUDA 12.6"
  end
  return explained
end

return faults

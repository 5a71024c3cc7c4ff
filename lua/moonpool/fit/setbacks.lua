-- A job that fails after `fit` has taken it ahead may have failed for that reason. So it is run again with less left
-- out, or else judged by what it did before.

local course = require("moonpool.fit.course")
local faults = require("moonpool.fit.faults")

local setbacks = {}

---@param run moonpool.FitRun
---@return boolean
function setbacks.is_steered(run)
  for _, process in ipairs(run.processes) do
    local has_read_ahead = process.is_steered and process.outlook.has_loader and not run.spared.scan
    if process.moves[1] or process.cut_at_step or has_read_ahead then return true end
  end
  return false
end

---@param run moonpool.FitRun
---@return string? key What to spare.
---@return string? how
local function suspect(run)
  local spared = run.spared
  for _, process in ipairs(run.processes) do
    local own = process.course or {}
    local follows_cut = process.cut_at_step == process.steps or process.cut_at_step == 0
    if follows_cut and not spared.evaluation then return "evaluation", "with whole evaluations" end
    if not process.has_ended and not spared.all then return "all", "as it is" end
    if (own.stage == "scan" or own.stage == "repeat") and process.outlook.has_loader and not spared.scan then
      return "scan", "with its batches as they come"
    end
    if (own.skipped_s or math.huge) < course.PATIENCE_S and not spared.steps then return "steps", "with more steps" end
  end
end

---Changes the run's `spared` for a rerun, or else makes its fault a setback.
---@param run moonpool.FitRun
---@return string? how It is to be run again.
function setbacks.settle(run)
  local fault = setbacks.is_steered(run) and not run:ran_out() and faults.of(run)
  if not fault then return nil end
  local failed = faults.of_failure(run)
  if not failed and run:steps() > 0 then return nil end
  for _, report in ipairs(run.others) do
    if report.event == "need" or report.event == "refused" then return nil end -- machines.lua has the reason.
  end
  local key, how = suspect(run)
  if key then
    run.spared[key] = true
    return how
  end
  if not failed or run:steps() == 0 then return nil end
  local error_line = (failed.shown or ""):match("^Traceback.*\n([%w_.]+[^\n]*)\n?$")
  local reason = ("%s%s, which may be because steps were skipped"):format(
    faults.explain(run, failed).reason,
    error_line and (" (%s)"):format(error_line:sub(1, 200)) or ""
  )
  run.setback, run.fault, run.status, run.last_failure = { reason = reason }, nil, nil, nil
end

return setbacks

-- Says what a job under `fit` is doing.

local limits = require("moonpool.fit.limits")
local size = require("moonpool.size")

local progress = {}

local STAGES = {
  watch = "waiting for its memory to settle",
  scan = "running its longest batches",
  move = "skipping ahead",
  ["repeat"] = "running its longest batches again",
  finish = "going to its end",
}

---@param report moonpool.FitReport
---@param count integer
---@return string
local function batches(report, count)
  local total = report.own_data and report.own_data.total
  return ("batch %s%s"):format(size.commas(count), total and " of " .. size.commas(total) or "")
end

---@param run moonpool.FitRun
---@param process moonpool.FitProcess
---@return string
local function doing(run, process)
  local last = process.last
  if last.event == "scan" then return "looking for the longest batch, at " .. batches(last, last.own_data.read) end
  if last.phase == "eval" then return last.yielded and "evaluating " .. batches(last, last.yielded) or "evaluating" end
  if last.phase == "save" then return "saving" end
  if process.steps == 0 then return last.has_optimizer and "in its first step" or size.format(last.live) .. " live" end
  if process.is_waiting and limits.is_any_loading(run) then return "waiting for another process to load" end
  if last.awaits_optimizer then return "an optimiser has yet to step" end
  return run.what.steps and "watching" or STAGES[process.course.stage]
end

---@param run moonpool.FitRun
---@return string
function progress.of(run)
  local shown = run.processes[#run.processes]
  for at = #run.processes, 1, -1 do
    shown = run.processes[at].course and not run.processes[at].is_gone and run.processes[at] or shown
  end
  if not shown then return "CUDA has not started" end
  return (shown.steps > 0 and size.counted(shown.steps, "step") .. "; " or "") .. doing(run, shown)
end

return progress

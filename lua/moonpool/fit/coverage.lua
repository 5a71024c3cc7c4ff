-- How much of a job was seen.

local size = require("moonpool.size")

---@type moonpool.FitTopic
local coverage = {}

---@param trial moonpool.Trial
---@return string
local function watching(trial)
  local outcomes, steps = {}, size.counted(trial.steps, "step")
  for _, user in ipairs(trial.users) do
    outcomes[user.process.outcome or "none"] = true
  end
  if trial.steps == 0 then
    local how = trial.was_stopped and "was stopped once its peak had stood for a while" or "ran to its end"
    return ("The job %s, and no step ended."):format(how)
  end
  if not trial.was_stopped then return ("The job ended after %s."):format(steps) end
  if outcomes.rising then return ("The peak had not settled after %s."):format(steps) end
  return (outcomes.settled and "The peak had settled after %s." or "The job was stopped after %s."):format(steps)
end

---@param trial moonpool.Trial
---@return boolean
local function has_settled(trial)
  for _, user in ipairs(trial.users) do
    if user.process.outcome == "rising" then return false end
  end
  return not trial.exceeds_bytes
end

function coverage.clause(trial)
  if trial:leaks() and not trial.ran_out then return " for long" end
  return trial:fits("default") and trial.was_stopped and trial.steps == 0 and " so far" or nil
end

function coverage.opening(trial)
  return not trial.exceeds_bytes and watching(trial) or nil
end

function coverage.notes(trial)
  local list, seen = {}, { growth = 0 }

  ---@param condition any
  ---@param format string
  ---@param ... any
  local function note(condition, format, ...)
    list[#list + 1] = condition and format:format(...) or nil
  end

  for _, user in ipairs(trial.users) do
    seen.growth = math.max(seen.growth, user.process:growth_bytes())
    seen.waits = seen.waits or user.process.last.awaits_optimizer
    seen.differ = seen.differ or user.process:steps_differ()
  end
  if seen.growth > 0 and trial.was_stopped then
    local spare = trial.card_bytes - trial:need("default")
    local full = ("; at that rate the card is full near step %s"):format(size.commas(trial.steps + spare / seen.growth))
    note(true, "Live memory grows by %s a step%s.", size.format(seen.growth), spare > 0 and full or "")
  end
  note(trial.was_stopped and trial.steps == 0, "If it trains after this, wait for that with --steps 5.")
  note(not has_settled(trial), "--steps N gives the verdict for N steps.")
  note(
    seen.differ and trial.was_stopped and has_settled(trial),
    "Its steps differ, so a later one may need more. Put the longest batch first, or watch more with --steps."
  )
  note(seen.waits, "One of its optimisers never stepped, so that one's state is not counted.")
  note(trial.was_stopped, "What comes after it was stopped, such as a longer batch or evaluation, was not seen.")
  return list
end

function coverage.add_json(trial, object)
  object.steps, object.settled = trial.steps, has_settled(trial)
end

---Whether the job would go on to outgrow any card.
---@param trial moonpool.Trial
---@return boolean
function coverage.leaks(trial)
  for _, user in ipairs(trial.users) do
    if user.process.outcome == "rising" and user.process:growth_bytes() > 0 then return true end
  end
  return false
end

---What growth that was projected, and not run, adds to a user's need.
---@param _user moonpool.FitUser
---@return integer bytes
function coverage.projected_bytes(_user)
  return 0
end

return coverage

-- Judges one command on several cards, with few runs.

local cards = require("moonpool.cards")
local failure = require("moonpool.failure")

local comparison = {}

---@class moonpool.CardAnswer
---@field card moonpool.Cards
---@field answer moonpool.FitAnswer?
---@field reason string? Why there is none.

---PyTorch picks the same kernels and workspaces on cards that agree in these.
---@param what moonpool.FitJob
---@return string
local function likeness(what)
  local model = cards.model(what.card)
  return table.concat({ model.capability, model.processors, model.l2_bytes, model.context_bytes, what.devices }, " ")
end

---The largest card of those that are alike comes first, since its run may answer for the others.
---@param jobs moonpool.FitJob[] One for each card.
---@param judge fun(what: moonpool.FitJob, larger: moonpool.Trial?): moonpool.FitAnswer
---@return moonpool.CardAnswer[] answers In the order of the jobs.
function comparison.run(jobs, judge)
  local order, answers, larger = {}, {}, {}
  for at = 1, #jobs do
    order[at] = at
  end
  table.sort(order, function(a, b)
    return jobs[a].card.bytes > jobs[b].card.bytes or jobs[a].card.bytes == jobs[b].card.bytes and a < b
  end)
  for _, at in ipairs(order) do
    local what = jobs[at]
    local ok, answer = xpcall(judge, failure.with_traceback, what, larger[likeness(what)])
    if not ok and not failure.message(answer) then error(answer, 0) end
    answers[at] = { card = what.card, answer = ok and answer or nil, reason = failure.message(answer) }
    if ok and answer.trial.holds_for_any_size then larger[likeness(what)] = answer.trial end
  end
  return answers
end

---@param answers moonpool.CardAnswer[]
---@return boolean? fits On every card. Nil if it fails on none, and one has no verdict.
function comparison.fits(answers)
  local all = true
  for _, each in ipairs(answers) do
    if each.answer and not each.answer.trial:fits("default") then return false end
    all = all and each.answer ~= nil
  end
  return all or nil
end

return comparison

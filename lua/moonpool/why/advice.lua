-- A diagnosis in words: what went wrong, and what to do.

local causes = require("moonpool.why.causes")
local holders = require("moonpool.why.holders")
local origins = require("moonpool.why.origins")
local plan = require("moonpool.why.plan")
local signs = require("moonpool.why.signs")
local size = require("moonpool.size")
local spill = require("moonpool.why.spill")

local advice = {}

local LEAST_TOLD_SHARE, MOST_CHANGES = 0.05, 5

local POLICIES = {
  default = { "Run the job under `moonpool run`", own = "Use the policy `default`" },
  ["pytorch:expandable_segments=true"] = { "Set PYTORCH_ALLOC_CONF=expandable_segments:True" },
}

---@param d moonpool.Diagnosis
---@return string
function advice.headline(d)
  local at = d.index < d.events and (" at event %s of %s"):format(size.commas(d.index), size.commas(d.events)) or ""
  if d.request then
    local line = "Device %d ran out of memory%s, asking for %s%s."
    return line:format(d.device, at, size.format(d.request.size), d.request.waking and " to wake a region" or "")
  end
  local line = "No OOM is recorded. At its peak%s, device %d had %s live of %s reserved."
  return line:format(at, d.device, size.format(d.parts.live), size.format(d.reserved))
end

---@param d moonpool.Diagnosis
---@return string?
function advice.verdict(d)
  local more = d.shortfall and (": the job needs at least %s more"):format(size.format(d.shortfall)) or ""
  if d.cause == "live" and not d.shortfall and d.plan.needed_bytes <= d.room_bytes then
    return "The cause is live memory, though this one request would have fitted with every idle byte recovered."
  elseif d.cause == "live" then
    return ("The cause is live memory%s, even with every idle byte recovered."):format(more)
  elseif d.cause == "limit" and d.limited then
    return "The cause is a limit: the driver had room for the request."
  elseif d.cause == "limit" then
    return ("The cause is the limit of %s%s."):format(size.format(d.limit), more)
  elseif d.cause == "pool_allocator" then
    return causes.POOL_ALLOCATOR
  elseif d.cause == "foreign" then
    return ("The cause is memory outside the allocator: others held %s%s."):format(size.format(d.foreign), more)
  elseif d.request then
    local bytes = d.largest_idle_bytes
    if d.parts.releasable <= bytes then return causes.IDLE[d.cause].verdict:format(size.format(bytes)) end
    local line = "The cause is %s, beside %s that was not released."
    return line:format(d.cause:gsub("_", " "), size.format(d.parts.releasable))
  elseif d.refused_workspace_bytes then
    local line = "A cuDNN workspace of %s did not fit, which only makes PyTorch try a smaller one. If the job ran out "
      .. "later, its error names another file."
    return line:format(size.format(d.refused_workspace_bytes))
  end
end

---@param d moonpool.Diagnosis
---@return string?
local function pattern(d)
  local trend = d.trend or {}
  if trend.pattern == "growth" then
    local sentence = "What stays live between steps has grown by %s since step %s."
    return sentence:format(size.format(trend.growth), size.commas(trend.first_step))
  elseif d.request and signs.is_spike(d.plan.job) then
    local floor = d.parts.live + d.request.size - trend.swing
    local wanted, earlier = floor + trend.swing + (d.outlook.rest_bytes or 0), floor + trend.earlier_swing
    local state = d.parts.live - d.kinds.activations
    if d.kinds.activations > 0 and earlier > state then
      local sentence = "Its activations come to %.1f times those of any earlier step."
      return sentence:format((wanted - state) / (earlier - state))
    end
    return ("It wants %s in all, and no earlier step over %s."):format(size.format(wanted), size.format(earlier))
  end
end

---The step and what it held, in the terms that people use. Nil if the file shows neither.
---@param d moonpool.Diagnosis
---@return string?
function advice.story(d)
  local sentences, kinds, place = {}, d.kinds, d.request and origins.PLACES[d.request.origin] or ""
  local state = kinds.parameters + kinds.gradients + kinds.optimizer
  if d.plan and (d.step or 0) > 0 and signs.is_evaluating(d.plan.job) then
    sentences[1] = ("It ran out in evaluation, after step %s."):format(size.commas(d.step))
  elseif d.request and (d.step or 0) > 0 then
    sentences[1] = ("Step %s ran out%s."):format(size.commas(d.step + 1), place)
  elseif place ~= "" then
    sentences[1] = ("It ran out%s%s."):format(
      place,
      d.step and d.plan and signs.trains(d.plan.job) and " before any step had ended" or ""
    )
  end
  local shares = {}
  for _, share in ipairs({
    { "activations", kinds.activations },
    { "parameters, gradients and optimiser state", state },
    { "graph pools", kinds.graph_pools },
    { "other tensors", kinds.other < d.parts.live and kinds.other or 0 },
  }) do
    local is_told = share[2] > d.parts.live * LEAST_TOLD_SHARE
    shares[#shares + 1] = is_told and ("%s hold %s"):format(share[1], size.format(share[2])) or nil
  end
  sentences[#sentences + 1] = shares[1] and table.concat(shares, "; "):gsub("^%l", string.upper) .. "."
  for _, off in ipairs({ { d.host_live, "in host memory" }, { d.asleep_live, "asleep" } }) do
    sentences[#sentences + 1] = off[1] > 0 and ("Off the device, %s was %s."):format(size.format(off[1]), off[2]) or nil
  end
  if (d.outlook.rest_bytes or 0) > 0 then
    local sentence = "Judged by step %s, it would have gone on to need about %s more."
    sentences[#sentences + 1] = sentence:format(size.commas(d.outlook.step), size.format(d.outlook.rest_bytes))
  end
  sentences[#sentences + 1] = pattern(d)
  if d.plan then
    local expected = (d.expected.gradients or 0) + (d.expected.optimizer or 0)
    local sentence = "Gradients and optimiser state of %s were yet to come."
    sentences[#sentences + 1] = expected > d.parts.live * LEAST_TOLD_SHARE and sentence:format(size.format(expected))
      or nil
  end
  return sentences[1] and table.concat(sentences, " ")
end

---The policies under which a faithful replay fits, as far as the job's need is known.
---@param d moonpool.Diagnosis
---@return string[]
function advice.cures(d)
  local policies = {}
  for _, tried in ipairs(d.replays or {}) do
    policies[#policies + 1] = tried.fits and not d.is_open_ended and tried.policy or nil
  end
  return policies
end

---@param d moonpool.Diagnosis
---@param add fun(format: string, ...: any)
local function add_cures(d, add)
  local extent = d.outlook.rest_bytes and "the request and the rest of its step fit"
    or "the request fits; the file cannot show what the job asks for after it"
  for _, policy in ipairs(advice.cures(d)) do
    add("%s. Replayed on the same card, %s.", d.is_own and POLICIES[policy].own or POLICIES[policy][1], extent)
  end
end

---@param d moonpool.Diagnosis
---@param add fun(format: string, ...: any)
local function add_doubts(d, add)
  local failed, passed = {}, {}
  for _, tried in ipairs(d.replays or {}) do
    table.insert(tried.fits and passed or failed, tried.policy)
  end
  if d.other_policies[1] and not d.replays then
    add("`moonpool why` on the snapshot tries whether another policy would do.")
  elseif d.replays and not d.replays.is_faithful then
    add("The file cannot tell whether another allocator would do: a replay does not repeat what the job's own did.")
  end
  if failed[1] then add("A replay fails too under %s.", table.concat(failed, " and under ")) end
  if passed[1] and d.is_open_ended then
    add("A replay gets past this request under %s, which may not be enough.", table.concat(passed, " and under "))
  end
end

---Of what is missing. It is an estimate if it counts the rest of the step, and otherwise a lower bound.
---@param d moonpool.Diagnosis
---@param bytes integer
---@return string
local function amount(d, bytes)
  return ((d.outlook.rest_bytes or 0) > 0 and "about " or "at least ") .. size.format(bytes)
end

---@param d moonpool.Diagnosis
---@param add fun(format: string, ...: any)
local function add_for_cause(d, add)
  local missing = d.plan.needed_bytes - d.room_bytes
  if d.cause == "limit" and (d.limited or missing <= d.reserved + (d.free or 0) - d.room_bytes) then
    add(
      "Raise the limit (the policy's, or set_per_process_memory_fraction)%s.",
      d.limited and "" or " by " .. amount(d, missing)
    )
  elseif d.cause == "foreign" and missing <= d.foreign then
    local search =
      ": look for other processes with nvidia-smi. The CUDA context, NCCL and cuDNN of this process count too"
    add("Free %s that others hold%s.", amount(d, missing), (d.card.others[1] or d.card.outside > 0) and "" or search)
  elseif causes.IDLE[d.cause] and missing <= 0 then
    if d.request.capturing then
      add("Nothing can be released during a graph capture: empty the cache just before it.")
    elseif d.parts.releasable > d.largest_idle_bytes then
      add("The cache was not released, as in a graph capture or under a policy that fails early.")
    end
    local is_enough = d.plan.needed_bytes <= d.parts.live + (d.free or 0) + d.parts.releasable + d.largest_idle_bytes
    if is_enough and d.largest_idle_bytes > 0 then
      add(causes.IDLE[d.cause].action, size.format(d.largest_idle_bytes))
    end
  end
end

---Whether other jobs had enough idle for all that the job is known to need.
---@param d moonpool.Diagnosis
---@return boolean
function advice.would_share_help(d)
  if not (d.lacked and d.plan) or d.plan.needed_bytes > (d.limit or math.huge) then return false end
  return holders.within_reach(d.card) >= math.max(d.lacked, d.plan.needed_bytes - d.room_bytes)
end

---@param d moonpool.Diagnosis
---@param add fun(format: string, ...: any)
local function add_share(d, add)
  if not advice.would_share_help(d) then return end
  local extent = d.outlook.rest_bytes and "the request and the rest of its step"
    or "the request; the file cannot show what the job asks for after it"
  local sentence = "Run each job on the card with `--policy share`. The others had %s idle, which is enough for %s."
  add(sentence, size.format(holders.within_reach(d.card)), extent)
end

---@param d moonpool.Diagnosis
---@param add fun(format: string, ...: any)
local function add_spill(d, add)
  local bytes = spill.bytes(d)
  if not bytes then return end
  local sentence = "Let the step spill: `moonpool run --policy %s`. With %s of spill to host memory it would have "
    .. "finished, slowly."
  add(sentence, spill.policy(bytes, d.room_bytes), amount(d, bytes))
end

---@param d moonpool.Diagnosis
---@param has_change boolean
---@return string
local function unknown_need(d, has_change)
  local is_pytorchs = not d.is_own or d.plan.job.facts.is_known or d.plan.job:uses(".py")
  local card = d.capacity and size.format(d.capacity):gsub("[ ,]", "") or "CARD"
  local first = has_change and " Start with the first change." or ""
  local way = " `moonpool fit --card %s -- COMMAND` needs no GPU, and tells the need and which changes are enough."
  local opening = "The whole need is unknown, since the trace stops where the job ran out."
  return opening .. first .. (is_pytorchs and way:format(card) or "")
end

---The changes that are worth telling. Beside one that is enough, those that fall short are not, unless they are faults.
---@param d moonpool.Diagnosis
---@return moonpool.Effect[]
function advice.outcomes(d)
  local listed = {}
  for _, outcome in ipairs(d.plan and d.plan.outcomes or {}) do
    local might_do = outcome.peak_bytes <= d.plan.room_bytes
    local has_better = listed[1] and listed[#listed].peak_bytes <= d.plan.room_bytes
    listed[#listed + 1] = #listed < MOST_CHANGES and (might_do or not has_better) and outcome or nil
  end
  return listed
end

---@param d moonpool.Diagnosis
---@param outcome moonpool.Effect
---@return string
local function effect(d, outcome)
  if outcome.is_rough or d.plan.is_bound then return "" end
  local verdict = outcome.is_enough and "is enough"
    or outcome.peak_bytes <= d.plan.room_bytes and "may just be enough"
    or "is not enough alone"
  return (" That saves about %s, which %s."):format(size.format(outcome.saves_bytes), verdict)
end

---@param d moonpool.Diagnosis
---@param add fun(format: string, ...: any)
local function add_changes(d, add)
  local is_any_enough, together = false, d.plan.combination
  for _, outcome in ipairs(advice.outcomes(d)) do
    add("%s%s", plan.words(d.plan, outcome.changes[1]), effect(d, outcome))
    is_any_enough = is_any_enough or outcome.is_enough
  end
  if is_any_enough or not together then return end
  local sentences = {}
  for at, change in ipairs(together.changes) do
    sentences[at] = plan.words(d.plan, change)
  end
  add(
    "These are enough together, and save about %s. %s",
    size.format(together.saves_bytes),
    table.concat(sentences, " ")
  )
end

---@param d moonpool.Diagnosis
---@return string[]
function advice.actions(d)
  local actions = {}
  if not d.plan then return actions end
  if d.cause == "pool_allocator" then return { "Look for that allocator's own errors or limits in the job's log." } end

  ---@param format string
  ---@param ... any
  local function add(format, ...)
    actions[#actions + 1] = format:format(...)
  end

  add_cures(d, add)
  add_share(d, add)
  add_for_cause(d, add)
  add_changes(d, add)
  add_spill(d, add)
  local missing, first = d.plan.needed_bytes - d.plan.room_bytes, d.plan.outcomes[1]
  if missing > 0 and not d.plan.is_bound and not (first and first.changes[1].found.is_final) then
    local bytes = math.ceil(missing + plan.ERROR_SHARE * d.plan.needed_bytes)
    add("%s a card with %s more.", actions[1] and "Or use" or "Use", size.format(bytes))
  end
  if d.plan.is_bound and (d.is_open_ended or d.cause == "live") then
    table.insert(actions, 1, unknown_need(d, actions[1] ~= nil))
  end
  add_doubts(d, add)
  return actions
end

return advice

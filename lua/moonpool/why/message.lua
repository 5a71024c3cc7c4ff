-- What an OOM's message says after PyTorch's own sentences. It runs on the thread that failed, at every OOM that a job
-- catches too, so it reads sums that C has made, and no trace.

local causes = require("moonpool.why.causes")
local cjson = require("cjson")
local holders = require("moonpool.why.holders")
local job_facts = require("moonpool.why.facts")
local json = require("moonpool.json")
local kinds = require("moonpool.why.kinds")
local mistakes = require("moonpool.why.mistakes")
local origins = require("moonpool.why.origins")
local paths = require("moonpool.why.paths")
local trend = require("moonpool.why.trend")

local message = {}

local LEAST_TOLD_SHARE, MOST_PROCESSES = 0.01, 3

local SPILL_REFUSALS = {
  over_budget = "The spill budget of %s has too little left.",
  host_is_full = "The host refused the pages for a spill.",
  not_mappable = "The driver refused the addresses for a spill.",
  not_in_plain = "Memory that must be plain cannot spill.",
  not_in_pool = "A private pool cannot spill.",
  not_in_capture = "Nothing can spill during a graph capture.",
}

---A device's live bytes. A stack is known by its number, and 0 is none.
---@class moonpool.Tally
---@field declared moonpool.Kinds
---@field undeclared {stack: integer, bytes: integer, is_of_this_step: boolean, is_in_private_pool: boolean}[]
---@field has_whole_step boolean Whether what is not of this step is known to be older.
---@field expected moonpool.Kinds
---@field allocations_since integer Since the census.
---@field code string? The JSON in which the host describes the job.
---@field request_stack integer
---@field hashes number[] By stack.
---@field frames_of fun(stack: integer): table[]

---From core/script/explainer.c.
---@class moonpool.OomFacts
---@field oom table<string, any> As a snapshot's `last_oom`, without the findings.
---@field capacity integer
---@field pending integer
---@field pools_live integer
---@field pools_idle integer
---@field spill_refusal string?
---@field host_budget integer
---@field steps moonpool.StepRecord[]
---@field first_state integer The optimiser state that had been declared when the first step ended.
---@field tally moonpool.Tally? If the host has taken a census.

---@class moonpool.Findings
---@field live moonpool.Kinds
---@field origin moonpool.JobPart The request's.
---@field step integer The steps that had ended.
---@field trend moonpool.Trend
---@field verdict moonpool.Verdict

---Adds a sentence. Each number among the values is a size.
---@alias moonpool.Say fun(format: string, ...: string|number)

---A job that catches OOMs has much the same stacks at each, so those of the last one are not read again.
---@type table<number, moonpool.JobPart> By hash.
local last_origins = {}

---@param tally moonpool.Tally
---@return moonpool.Kinds
local function live_kinds(tally)
  local live, seen = kinds.sum(tally.declared), {}
  for _, group in ipairs(tally.undeclared) do
    local hash, origin = tally.hashes[group.stack], "other"
    if hash then
      origin = seen[hash] or last_origins[hash] or origins.of(tally.frames_of(group.stack))
      seen[hash] = origin
    end
    local birth = group.is_of_this_step and "this_step" or tally.has_whole_step and "earlier" or "unknown"
    local kind = kinds.of_undeclared(origin, birth, group.is_in_private_pool)
    live[kind] = live[kind] + group.bytes
  end
  last_origins = seen
  return live
end

---@param facts moonpool.OomFacts
---@return moonpool.Findings
local function find(facts)
  local oom, tally, last = facts.oom, facts.tally, facts.steps[#facts.steps]
  local live = tally and live_kinds(tally) or kinds.sum()
  local origin, in_backward = origins.of(tally and tally.request_stack > 0 and tally.frames_of(tally.request_stack))
  local needed = oom.live + (oom.host_live or 0) + (oom.asleep_live or 0) + oom.size
  local step_trend = trend.of(facts.steps, needed, live, math.max(0, live.optimizer - facts.first_state))
  if oom.waking and step_trend.pattern == "spike" then step_trend.pattern = "steady" end -- A wake is no batch.
  return {
    live = live,
    origin = in_backward and "backward" or origin,
    step = last and last.step or 0,
    trend = step_trend,
    verdict = causes.judge({
      size = oom.size,
      by_pool_allocator = oom.by_pool_allocator,
      parts = oom,
      free = oom.free,
      limit = oom.limit or math.huge,
      capacity = facts.capacity,
      trend = step_trend,
      update = tally and tally.allocations_since == 0 and kinds.at_update(live, tally.expected) or nil,
    }),
  }
end

---@param facts moonpool.OomFacts
---@param say moonpool.Say
local function say_usage(facts, say)
  if facts.pending > 0 then say("Of that, %s is pending on other streams.", facts.pending) end
  if facts.pools_live + facts.pools_idle > 0 then
    say("Private pools (e.g., CUDA Graphs) hold %s live and %s idle.", facts.pools_live, facts.pools_idle)
  end
  if facts.oom.host_live then say("Another %s is live in host pages.", facts.oom.host_live) end
  if facts.oom.asleep_live then say("Another %s is asleep.", facts.oom.asleep_live) end
  if facts.spill_refusal then say(SPILL_REFUSALS[facts.spill_refusal], facts.host_budget) end
end

---@param facts moonpool.OomFacts
---@param found moonpool.Findings
---@param say moonpool.Say
local function say_cause(facts, found, say)
  local verdict, name = found.verdict, causes.NAMES[found.verdict.cause]
  -- The rest of a pass through a model might not have fitted either. `why` finds that from the trace.
  local cause = (found.origin == "forward" or found.origin == "backward") and "likely cause" or "cause"
  if verdict.cause == "pool_allocator" then
    say(causes.POOL_ALLOCATOR)
  elseif verdict.cause == "foreign" then
    say("The cause is %s: other processes and CUDA hold %s.", name, verdict.foreign)
  elseif verdict.shortfall > 0 then
    say("The cause is %s: the job needs at least %s more.", name, verdict.shortfall)
  elseif verdict.cause == "live" then
    say("The cause is %s.", name)
  elseif facts.oom.releasable > verdict.largest_idle_bytes then
    say("The %s is %s, beside %s that was not released.", cause, name, facts.oom.releasable)
  else
    say("The %s is %s: %s is %s.", cause, name, verdict.largest_idle_bytes, causes.IDLE[verdict.cause].where)
  end
  if facts.oom.capturing then say("Nothing can be released during a graph capture.") end
end

---@param facts moonpool.OomFacts
---@param found moonpool.Findings
---@param say moonpool.Say
local function say_step(facts, found, say)
  local place, change = origins.PLACES[found.origin] or "", found.trend
  local opening = ("It ran out%s in step %.0f"):format(place, found.step + 1)
  if found.step == 0 then
    if facts.tally then say("It ran out%s before any step had ended.", place) end
  elseif change.pattern == "growth" then
    local since = ("%.0f"):format(change.first_step)
    say("%s; what stays live between steps has grown by %s since step %s.", opening, change.growth, since)
  elseif change.pattern == "spike" then
    say("%s, which wants %s more than any before it.", opening, change.swing - change.earlier_swing)
  else
    say("%s.", opening)
  end
end

---@param facts moonpool.OomFacts
---@param live moonpool.Kinds
---@param say moonpool.Say
local function say_kinds(facts, live, say)
  local told = {}
  for order, kind in ipairs(kinds.ALL) do
    local row = { order = order, name = kind[1], label = kind[2], bytes = live[kind[1]] }
    told[#told + 1] = row.bytes > facts.oom.live * LEAST_TOLD_SHARE and row or nil
  end
  table.sort(told, function(a, b)
    return a.bytes > b.bytes or a.bytes == b.bytes and a.order < b.order
  end)
  if told[1] and told[1].name == "other" and told[1].bytes >= facts.oom.live then return end
  for index, row in ipairs(told) do
    say("%s%s %s%s", index == 1 and "Live: " or "", row.label, row.bytes, told[index + 1] and "," or ".")
  end
end

---@param tally moonpool.Tally?
---@return moonpool.Facts
local function facts_of_job(tally)
  local is_json, code = pcall(cjson.decode, tally and tally.code)
  return job_facts.read(is_json and type(code) == "table" and code.job)
end

---The first mistake whose sign needs no trace.
---@param tally moonpool.Tally
---@param known moonpool.Facts
---@return string?
local function hint(tally, known)
  local site = tally.request_stack > 0 and paths.new():of(tally.frames_of(tally.request_stack)).modules[1]
  local call = site and known.calls[paths.key(site.caller)] or {}
  for _, mistake in ipairs(mistakes) do
    local words = mistake.hint and mistake.hint(known, call)
    if words then return words end
  end
end

---@param facts moonpool.OomFacts
---@param format_size fun(bytes: number): string As the sentences before these have it.
---@return string sentences
---@return string findings JSON, which a snapshot's `last_oom` takes in.
function message.explain(facts, format_size)
  local known = facts_of_job(facts.tally)
  if known.wants_workspace and facts.tally.allocations_since == 0 then
    return "The request was for a cuDNN workspace. PyTorch will try a smaller one, so the job should go on.",
      json.compact({ optional = true })
  end
  local found, sentences = find(facts), {}

  ---@type moonpool.Say
  local function say(format, ...)
    local values = { ... }
    for index, value in ipairs(values) do
      values[index] = type(value) == "number" and format_size(value) or value
    end
    sentences[#sentences + 1] = format:format(unpack(values))
  end

  say_usage(facts, say)
  say_cause(facts, found, say)
  local card = holders.read(facts.oom.holders)
  for _, sentence in ipairs(holders.sentences(card, format_size, MOST_PROCESSES)) do
    say("%s", sentence)
  end
  if holders.within_reach(card) >= (facts.oom.lacked or math.huge) then
    say("With `--policy share` in each job, that idle memory would have served this request.")
  end
  say_step(facts, found, say)
  say_kinds(facts, found.live, say)
  sentences[#sentences + 1] = facts.tally and hint(facts.tally, known)
  local kept = { step = found.step, kinds = facts.tally and found.live }
  for name, value in pairs(found.trend) do
    kept[name] = value
  end
  return table.concat(sentences, " "), json.compact(kept)
end

return message

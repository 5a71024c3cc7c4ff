-- The answer of `moonpool fit`, as text and as JSON.

local grid = require("moonpool.grid")
local guesses = require("moonpool.fit.guesses")
local json = require("moonpool.json")
local live_kinds = require("moonpool.why.kinds")
local sharing = require("moonpool.fit.sharing")
local size = require("moonpool.size")
local spill_policy = require("moonpool.why.spill").policy
local text = require("moonpool.text")
local users = require("moonpool.fit.users")
local TOPICS = require("moonpool.fit.topics")

local present = {}

local EXPANDABLE = "pytorch:expandable_segments=true"

---@class moonpool.FitAnswer
---@field trial moonpool.Trial With --largest, that of the largest number, or else of the lowest.
---@field range {low: integer, high: integer}?
---@field largest table<string, integer> By policy.

---@param trial moonpool.Trial
---@return string?
local function worst(trial)
  local first, count = trial.users[1], 0
  for _, user in ipairs(trial.users) do
    count = count + (users.is_principal(user) and 1 or 0)
  end
  if count < 2 then return nil end
  local last = trial.users[count]
  local name = first.process ~= last.process and sharing.name_of(first.process):gsub("^%l", string.upper)
    or "Device " .. first.demand.device
  local sentence = "%s is the worst, and is shown; the lowest peak is %s less."
  local spread = users.held_bytes(first) - users.held_bytes(last)
  if spread == 0 then return ("The %d GPUs that were used have the same peak."):format(count) end
  return sentence:format(name, size.format(spread))
end

---@param trial moonpool.Trial
---@return boolean
local function is_need_elsewhere(trial)
  local elsewhere_bytes = trial.highest_overhead.peak_bytes
  return elsewhere_bytes > trial:overhead().peak_bytes and elsewhere_bytes >= trial:need("default")
end

---What this job in particular leaves in doubt.
---@param trial moonpool.Trial
---@return string[]
function present.notes(trial)
  local list, seen = {}, { ooms = 0 }

  ---@param condition any
  ---@param format string
  ---@param ... any
  local function note(condition, format, ...)
    list[#list + 1] = condition and format:format(...) or nil
  end

  for _, user in ipairs(trial.users) do
    seen.ooms = seen.ooms + user.process.ooms
    seen.sleeps = seen.sleeps or user.demand.sleeps
    seen.pool_sleeps = seen.pool_sleeps or (user.overhead.pool_bytes or 0) < 0
    seen.cut = seen.cut or not user.is_whole
  end
  if trial.rerun_fault then
    return { ("Its need is unknown: on a larger card, %s."):format(trial.rerun_fault.reason) }
  end
  if trial.exceeds_bytes then
    return { ("It also ran out on a card of %s."):format(size.format(trial.exceeds_bytes)) }
  end
  for _, topic in ipairs(TOPICS) do
    for _, sentence in ipairs(topic.notes and topic.notes(trial) or {}) do
      note(true, "%s", sentence)
    end
  end
  note(seen.ooms > 0, "It caught %s and went on, so it may adapt to its card.", size.counted(seen.ooms, "OOM"))
  local refused = trial.refused == "context" and "A CUDA context" or trial.refused
  note(
    refused and not trial.ran_out,
    "%s was refused memory and the job went on, so it may adapt to its card.",
    refused
  )
  note(
    refused and trial.ran_out,
    "%s was refused memory. The allocator keeps its cache then, so an earlier torch.cuda.empty_cache() may help.",
    refused
  )
  note(
    is_need_elsewhere(trial),
    "The need is that of device %d, which holds %s outside the allocator.",
    trial.highest_overhead.device,
    size.format(trial.highest_overhead.peak_bytes)
  )
  note(
    not refused and trial:depends_on_card(),
    "It ran out on this card, though its trace from a larger one fits: it may limit or size itself by its card."
  )
  note(seen.sleeps, "PyTorch's allocator cannot sleep, so its need is with all regions awake.")
  note(seen.pool_sleeps, "A library puts a pool to sleep, so the needs follow from the most that it held on this card.")
  note(trial.engine, "%s sizes its KV cache by the card, so these needs hold for this card only.", trial.engine)
  note(seen.cut, "Its trace was too long to keep whole, so the needs come from the part with its peak, and the latest.")
  note(trial.lacking[1], "It went on without %s, which the fake GPU lacks.", table.concat(trial.lacking, ", "))
  note(
    not trial:fits("pytorch") and trial:fits(EXPANDABLE),
    "PyTorch's allocator fits it with PYTORCH_ALLOC_CONF=expandable_segments:True."
  )
  local spill = trial:spill_bytes()
  if spill then
    local policy = spill_policy(spill, trial:room_bytes())
    note(
      true,
      "With %s of spill to host memory it would finish, slowly: `moonpool run --policy %s`.",
      size.format(spill),
      policy
    )
  end
  for _, sentence in ipairs(guesses.notes(trial.guesses)) do
    note(true, "%s", sentence)
  end
  return list
end

---@param trial moonpool.Trial
---@return string clauses What qualifies the verdict.
function present.clauses(trial)
  local clauses = ""
  for _, topic in ipairs(TOPICS) do
    clauses = clauses .. (topic.clause and topic.clause(trial) or "")
  end
  return clauses
end

---@param answer moonpool.FitAnswer
---@return string
function present.headline(answer)
  local trial, range, largest = answer.trial, answer.range, answer.largest.default
  local name, count = trial.what.card.name, trial.what.devices * trial.what.machines.count
  local card = name and ("%s (%s)"):format(name, size.format(trial.card_bytes)) or size.format(trial.card_bytes)
  card = count > 1 and ("%d x %s"):format(count, card) or card
  local verdict = ("It %s on %s"):format(trial:fits("default") and "fits" or "does not fit", card)
  if range and largest then
    local top = largest == range.high and ", the top of the range" or ""
    verdict = ("The largest that fits on %s is %.0f%s"):format(card, largest, top)
  elseif range then
    verdict = ("Not even %.0f fits on %s"):format(range.low, card)
  end
  return verdict .. present.clauses(trial) .. "."
end

---@param trial moonpool.Trial
---@param policy string
---@return string need
---@return string verdict
function present.verdict(trial, policy)
  local bytes = trial:need(policy)
  local margin = size.format(math.abs(trial.card_bytes - bytes))
  if trial.exceeds_bytes or trial:depends_on_card() then return "at least " .. size.format(bytes), "does not fit" end
  if trial:fits(policy) then return size.format(bytes), ("fits, with %s to spare"):format(margin) end
  return size.format(bytes), bytes > trial.card_bytes and margin .. " short" or "fits so far"
end

---@param answer moonpool.FitAnswer
---@return string[][]
local function verdict_rows(answer)
  local rows = { { "allocator", "needs", "verdict", answer.range and "largest" } }
  for index, policy in ipairs({ "default", "pytorch" }) do
    local largest, need, verdict = answer.largest[policy], present.verdict(answer.trial, policy)
    local number = answer.range and (largest and ("%.0f"):format(largest) or "none")
    rows[#rows + 1] = { index == 1 and "moonpool" or "PyTorch's own", need, verdict, number }
  end
  return rows
end

---@param answer moonpool.FitAnswer
---@return string[][]
local function kind_rows(answer)
  local found, trial = answer.trial.kinds, answer.trial
  local rows = { { "", "at the peak", found.after_step and "as a step ends" } }
  local most, pending = {}, trial:peak_live()
  for name, bytes in pairs(found.at_peak) do
    pending = pending - bytes
    most[name] = math.max(bytes, found.after_step and found.after_step[name] or 0)
  end
  for _, kind in ipairs(live_kinds.listed(most)) do
    local after_step = found.after_step and size.format(found.after_step[kind.name])
    rows[#rows + 1] = { kind.label, size.format(found.at_peak[kind.name]), after_step }
  end
  if not rows[2] then rows[2] = { "live", size.format(trial:peak_live() - pending) } end
  if pending > 0 then rows[#rows + 1] = { "pending on other streams", size.format(pending) } end
  if not trial:depends_on_card() and not is_need_elsewhere(trial) then
    local lost = trial:need("default") - users.held_bytes(trial.users[1])
    rows[#rows + 1] = { "lost in moonpool", size.format(math.max(0, lost)) }
  end
  local context = trial.what.overhead_bytes and "--overhead" or "CUDA context"
  for _, part in ipairs(trial:overhead().parts) do
    rows[#rows + 1] =
      { part.name == "context" and context or text.one_line(part.name), size.format(part.bytes_at_peak) }
  end
  local pool_bytes = trial:overhead().pool_bytes or 0
  local apart = trial:overhead().peak_bytes - trial:overhead().bytes + pool_bytes
  if apart > 0 then rows[#rows + 1] = { "of those, held at other times", size.format(-apart) } end
  if pool_bytes ~= 0 then
    rows[#rows + 1] = { pool_bytes < 0 and "less what a library has asleep" or "idle", size.format(pool_bytes) }
  end
  local others_bytes = sharing.others_bytes(trial.users[1], "default")
  if others_bytes > 0 then rows[#rows + 1] = { "other processes", size.format(others_bytes) } end
  return rows
end

---@param answer moonpool.FitAnswer
---@param width integer?
---@return string[] lines
function present.text(answer, width)
  local trial = answer.trial
  local opening = { present.headline(answer) }
  for _, topic in ipairs(TOPICS) do
    opening[#opening + 1] = topic.opening and topic.opening(trial) or nil
  end
  opening[#opening + 1] = not trial.exceeds_bytes and worst(trial) or nil
  local lines =
    { grid.wrap(table.concat(opening, " "), "", width), "", grid.format(verdict_rows(answer), "lrlr", width) }
  if not trial.exceeds_bytes then lines[#lines + 1] = "\n" .. grid.format(kind_rows(answer), "lr", width) end
  for _, topic in ipairs(TOPICS) do
    local section = topic.section and topic.section(trial, width)
    lines[#lines + 1] = section and "\n" .. section or nil
  end
  for at, note in ipairs(present.notes(trial)) do
    lines[#lines + 1] = (at == 1 and "\n" or "") .. grid.wrap(text.one_line(note), "", width)
  end
  return lines
end

---@param answer moonpool.FitAnswer
---@return table
function present.json(answer)
  local trial, first = answer.trial, answer.trial.users[1]

  ---@param policy string
  ---@return table
  local function verdict(policy)
    local largest = answer.range and (answer.largest[policy] or json.null)
    local reserved_bytes = trial:reserved_bytes(policy) or json.null
    return {
      fits = trial:fits(policy),
      needed_bytes = trial:need(policy),
      reserved_bytes = reserved_bytes,
      largest = largest,
    }
  end

  local object, remarks = verdict("default"), present.notes(trial)
  object.pytorch, object.notes = verdict("pytorch"), remarks
  object.card_bytes, object.overhead_bytes =
    trial.card_bytes, trial:overhead().bytes - (trial:overhead().pool_bytes or 0)
  object.cards = { { card = trial.what.card.label, fits = object.fits, needed_bytes = object.needed_bytes } }
  object.overhead = {}
  for _, part in ipairs(trial:overhead().parts) do
    object.overhead[#object.overhead + 1] = { name = part.name, bytes = part.bytes_at_peak }
  end
  object.guesses = guesses.json(trial.guesses)
  object.spill_bytes = trial:spill_bytes() or json.null
  object.rank = first and first.process.last.rank or json.null
  object.files = trial.changes or json.null
  object.kinds = trial.kinds.at_peak or json.null
  object.kinds_after_step = trial.kinds.after_step or json.null
  for _, topic in ipairs(TOPICS) do
    if topic.add_json then topic.add_json(trial, object) end
  end
  return object
end

return present

-- `moonpool fit`.

local arguments = require("moonpool.cli.arguments")
local cards = require("moonpool.cards")
local failure = require("moonpool.failure")
local files = require("moonpool.files")
local json = require("moonpool.json")
local machines = require("moonpool.fit.machines")
local output = require("moonpool.fit.output")
local present = require("moonpool.fit.present")
local search = require("moonpool.fit.search")
local size = require("moonpool.size")
local start = require("moonpool.fit.start")
local summary = require("moonpool.overlay.summary")
local terminal = require("moonpool.terminal")
local trial = require("moonpool.fit.trial")

---So far above the card, the live peak guides a search as well as the need, which takes many replays.
local FAR_ABOVE = 1.25

---@param word string
---@return {low: integer, high: integer}?
---@return string?
local function parse_range(word)
  local first, last = word:match("^(%d+)%.%.(%d+)$")
  local low, high = first and arguments.whole(first), last and arguments.whole(last)
  if low and high and low <= high then return { low = low, high = high } end
  return nil, ('"%s" is not a range; write the lowest and the highest number, as in 1..256'):format(word)
end

---@param word string
---@return number?
---@return string?
local function parse_steps(word)
  local count = arguments.whole(word)
  if count and count > 0 then return count end
  return nil, ('"%s" is not a whole number of 1 or more'):format(word)
end

---@param word string
---@return integer?
---@return string?
local function parse_overhead(word)
  if word:find("^%d+$") and word:find("[^0]") then return nil, ('"%s" has no unit; write such as 1GiB'):format(word) end
  return size.parse(word)
end

---@param what moonpool.FitJob
---@param range {low: integer, high: integer}
---@return moonpool.Trial
---@return table<string, integer> largest By policy.
local function find_largest(what, range)
  local trials, tried, largest = {}, {}, {}
  local context_bytes = start.context_bytes(what)
  local room_bytes = what.card.bytes - context_bytes

  ---@param number integer
  ---@param is_likely_to_fit boolean
  ---@return moonpool.Trial
  local function trial_of(number, is_likely_to_fit)
    if trials[number] then return trials[number] end
    local digits, words = ("%.0f"):format(number), {}
    for at, word in ipairs(what.words) do
      words[at] = word:gsub("{}", digits)
    end
    local this = setmetatable({ words = words }, { __index = what })
    local made = trial.run(this, "the job with " .. digits, not is_likely_to_fit)
    local peak = made.exceeds_bytes and "over " .. size.format(made.exceeds_bytes) or size.format(made:peak_live())
    terminal.say(("%s %s: its live peak is %s"):format(digits, made:fits("default") and "fits" or "does not fit", peak))
    trials[number], tried[#tried + 1] = made, number
    return made
  end

  for _, policy in ipairs({ "default", "pytorch" }) do
    largest[policy] = search.largest(range.low, range.high, room_bytes, function(number, is_likely_to_fit)
      local made = trial_of(number, is_likely_to_fit)
      if made.exceeds_bytes or made:leaks() or made:depends_on_card() then return false end
      local held_bytes = trial.held_bytes(made.users[1])
      local need = held_bytes > FAR_ABOVE * what.card.bytes and held_bytes or made:need(policy)
      return made:fits(policy), need - context_bytes
    end, { unpack(tried) })
  end
  return trials[largest.default or range.low], largest
end

---A program that reads the JSON gets some, even when there is no verdict.
---@param what moonpool.FitJob
---@param flags table
---@return moonpool.Trial
---@return table<string, integer> largest By policy.
local function judge(what, flags)
  local ok, judged, largest = xpcall(function()
    if flags.largest then return find_largest(what, flags.largest) end
    return trial.run(what, "the job"), {}
  end, failure.with_traceback)
  if ok then return judged, largest end
  local reason = failure.message(judged)
  if reason and flags.json then terminal.print_json({ fits = json.null, reason = reason }) end
  error(judged, 0)
end

---@type moonpool.Command
return {
  summary = "Says whether a job fits a card, and by how much, with no GPU.",
  example = "moonpool fit --card 80GiB --largest 1..256 -- python train.py --batch {}",
  operands = { "COMMAND..." },
  takes_rest = true,
  flags = {
    { name = "card", value = "SIZE", parse = cards.parse, help = "such as 80GiB, h100, a100-40 or 8xh100" },
    { name = "largest", value = "A..B", parse = parse_range, help = "find the highest number for {} in the command" },
    {
      name = "overhead",
      value = "SIZE",
      parse = parse_overhead,
      help = "in place of what the CUDA context and NCCL take",
    },
    { name = "steps", value = "N", parse = parse_steps, help = "watch N steps (until the peak has settled)" },
    { name = "write", help = "let the job write real files" },
    { name = "json", help = "print JSON" },
    unpack(machines.FLAGS),
  },
  run = function(flags, ...)
    local words = { ... }
    local card = flags.card or failure.raise("fit needs --card, as in --card 80GiB or --card h100")
    if flags.largest and not table.concat(words, " "):find("{}", 1, true) then
      failure.raise("--largest needs {} in the command, where the number goes")
    end
    local layout = machines.of(card, words, flags)
    ---@type moonpool.FitJob
    local what = {
      words = words,
      card = card,
      devices = layout.devices,
      machines = layout,
      overhead_bytes = flags.overhead,
      steps = flags.steps,
      writes = flags.write,
    }
    if card.bytes - start.context_bytes(what) < 2 * size.MiB then
      local part = flags.overhead and "an --overhead" or "a CUDA context"
      local advice = flags.overhead and "" or "; --overhead 0 leaves it out"
      failure.raise("%s of %s leaves nothing of the card%s", part, size.format(start.context_bytes(what)), advice)
    end
    terminal.say("the job will run on a fake GPU: " .. cards.warning(flags.write))

    local judged, largest = judge(what, flags)
    if judged.rerun_fault then output.show(judged.rerun_fault.shown or "") end
    ---@type moonpool.FitAnswer
    local answer = {
      trial = judged,
      card = card,
      devices = what.devices,
      is_overhead_given = flags.overhead ~= nil,
      range = flags.largest,
      largest = largest,
    }
    if flags.json then
      terminal.print_json(present.json(answer))
    else
      terminal.print(unpack(present.text(answer, terminal.width())))
    end
    local sentences = judged.changes and summary.text(judged.changes, files.current_folder())
    terminal.flush()
    if sentences then terminal.say(sentences) end
    return judged:fits("default") and 0 or 1
  end,
}

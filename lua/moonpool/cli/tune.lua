-- `moonpool tune`.

local arguments = require("moonpool.cli.arguments")
local cures = require("moonpool.replay.cures")
local demand_of = require("moonpool.replay.demand").of
local diagnosis = require("moonpool.why.diagnosis")
local evaluation = require("moonpool.tune.evaluation")
local failure = require("moonpool.failure")
local grid = require("moonpool.grid")
local native = require("moonpool.native")
local present = require("moonpool.tune.present")
local recorded = require("moonpool.replay.recorded")
local search = require("moonpool.tune.search")
local size = require("moonpool.size")
local source = require("moonpool.live.source")
local store = require("moonpool.store")
local terminal = require("moonpool.terminal")
local text = require("moonpool.text")
local torch = require("moonpool.tune.torch")

local DEFAULT_SECONDS, TORCH_SHARE = 60, 0.3

---@param word string
---@return number?
---@return string?
local function positive(word)
  local number = word:find("^[%d.]+$") and tonumber(word)
  if number and number > 0 then return number end
  return nil, ('"%s" is not a number above 0'):format(word)
end

---A file with nothing in it, as mktemp makes, has nothing to lose.
---@param path string
---@return boolean
local function holds_something(path)
  local file = io.open(path, "rb")
  if not file then return false end
  local byte, problem = file:read(1)
  file:close()
  return (byte or problem) ~= nil
end

---@type moonpool.Command
return {
  summary = "Searches policies by replay, and writes the best for this job. It also advises on PYTORCH_ALLOC_CONF.",
  example = "moonpool tune job.pickle -o job.lua",
  operands = { "FILE" },
  flags = {
    { name = "out", short = "o", value = "FILE", help = "where the policy goes; without it, none is written" },
    {
      name = "capacity",
      value = "SIZE",
      parse = arguments.card,
      help = "aim at the least driver work that fits this card",
    },
    { name = "seconds", value = "N", parse = positive, help = "the time to take (60)" },
    {
      name = "trials",
      value = "N",
      parse = arguments.whole,
      help = "try N policies; without --seconds, the result repeats",
    },
    {
      name = "device",
      value = "N",
      parse = arguments.whole,
      help = "the device to tune for (that of the longest trace)",
    },
    { name = "overwrite", help = "replace the policy file if it exists" },
    { name = "json", help = "print JSON" },
  },
  run = function(flags, path)
    local began, seconds = native.now(), flags.seconds or not flags.trials and DEFAULT_SECONDS or nil
    if flags.trials == 0 then failure.raise("--trials: at least one is needed") end
    local refusal = flags.out and store.refusal(flags.out)
    if refusal then failure.raise("%s", refusal) end
    if flags.out and not flags.overwrite and holds_something(flags.out) then
      failure.raise("%s exists; --overwrite replaces it", flags.out)
    end
    local snap = source.open(path)
    local demand = demand_of(snap, flags.device)
    local conf = not snap.own[demand.device] and recorded.conf(snap, demand.device) or nil
    if demand.oom then
      local d = diagnosis.of(snap, demand.device)
      demand.oom.elusive = conf and not cures.is_faithful(snap, d, demand)
      demand.oom.rest_bytes, demand.oom.is_open_ended = d.outlook.rest_bytes, d.is_open_ended
    end
    for _, assumption in ipairs(demand.assumptions) do
      terminal.say(assumption)
    end
    local evaluator = evaluation.new(demand, flags.capacity)
    local advice, unset =
      torch.advise(evaluator, seconds and began + seconds * TORCH_SHARE, terminal.progress("PyTorch's settings"))
    local budget =
      { deadline = seconds and began + seconds, trials = flags.trials, progress = terminal.progress("tuning") }
    local tuning = search.run(evaluator, budget)
    if tuning.chosen and flags.out then
      local replace = flags.overwrite or not holds_something(flags.out)
      local written, problem =
        store.write(flags.out, present.policy_file(tuning, demand, path, flags.capacity), replace)
      if not written then failure.raise("%s", problem) end
    end
    if flags.json then
      local data = present.data_of(tuning, advice)
      data.recorded_oom = demand.oom and { size_bytes = demand.oom.size, fits = tuning.cures_oom }
      terminal.print_json(data)
    else
      local title = "%s on the first %d%% of %s, whose live peak is %s. Driver times are estimates."
      local tried, share = size.counted(tuning.trials, "trial"), 100 * evaluator.split / demand.count + 0.5
      local wrote = tuning.chosen and flags.out and ("Wrote %s. "):format(text.one_line(flags.out)) or ""
      terminal.print(title:format(tried, share, text.one_line(path), size.format(demand.peak_live)), "")
      terminal.print(
        present.trade_offs(tuning, terminal.width()),
        "",
        grid.wrap(wrote .. present.verdict(tuning, demand), "", terminal.width()),
        "",
        present.torch_text(advice, unset, conf, demand, terminal.width())
      )
    end
    return tuning.chosen and 0 or 1
  end,
}

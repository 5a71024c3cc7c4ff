-- `moonpool why`.

local arguments = require("moonpool.cli.arguments")
local cures = require("moonpool.replay.cures")
local parts = require("moonpool.why.parts")
local ranks = require("moonpool.report.ranks")
local source = require("moonpool.live.source")
local terminal = require("moonpool.terminal")
local why = require("moonpool.report.why")

local FIGURES = { "reserved_bytes" }
for index, part in ipairs(parts.NAMES) do
  FIGURES[index + 1] = part .. "_bytes"
end

---Only this is kept of a snapshot, since many ranks' would not fit in memory together.
---@param word string
---@param device integer?
---@return table
local function examine(word, device)
  local snap = source.open(word)
  local d = cures.diagnose(snap, device, terminal.progress)
  local rank = { path = word, rank = ranks.number(snap), data = why.data(d) }
  rank.text = why.text(d, terminal.width())
  rank.peak_live = d.peak_live
  rank.figures = setmetatable({ reserved_bytes = d.reserved }, { __index = rank.data.parts })
  rank.note, rank.time_us = d.request and "OOM: " .. d.cause, d.request and d.request.time_us
  return rank
end

---The one that failed first, since it may have brought the others down.
---@param all table[]
---@param spread moonpool.Spread
---@return table
local function of_interest(all, spread)
  local first
  for _, rank in ipairs(all) do
    if rank.note and (not first or (rank.time_us or math.huge) < (first.time_us or math.huge)) then first = rank end
  end
  return first or spread.highest or spread.odd and spread.odd.rank or all[1]
end

---@type moonpool.Command
return {
  summary = "Names the cause of the last OOM and what to change, or describes the peak. Several ranks are compared.",
  example = "moonpool why my_run/torch_traces/rank*_oom_snapshot.pickle",
  operands = { "SOURCE..." },
  flags = {
    { name = "device", value = "N", parse = arguments.whole, help = "look at this device alone" },
    { name = "json", help = "print JSON" },
  },
  run = function(flags, ...)
    local all = {}
    for index, word in ipairs({ ... }) do
      all[index] = examine(word, flags.device)
      collectgarbage()
    end
    ranks.sort(all)
    local spread = all[2] and ranks.spread(all, FIGURES)
    local chosen = spread and of_interest(all, spread) or all[1]
    if flags.json then
      terminal.print_json(spread and ranks.data(all, spread, { cause = chosen.data.cause }) or chosen.data)
    else
      if spread then terminal.print(ranks.text(all, FIGURES, terminal.width()), ranks.label(chosen) .. ":") end
      terminal.write(chosen.text)
    end
    return 0
  end,
}

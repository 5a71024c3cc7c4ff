-- `moonpool summary`.

local arguments = require("moonpool.cli.arguments")
local ranks = require("moonpool.report.ranks")
local source = require("moonpool.live.source")
local summary = require("moonpool.report.summary")
local terminal = require("moonpool.terminal")

local FIGURES =
  { "reserved_bytes", "allocated_bytes", "pending_bytes", "idle_bytes", "internal_waste_bytes", "external_waste_bytes" }

---@param words string[]
---@param flags table<string, any>
local function compare(words, flags)
  local all, totals = {}, {}
  for index, word in ipairs(words) do
    local snap = source.open(word)
    local data = summary.data(snap, flags.device)
    all[index] = { path = word, rank = ranks.number(snap), figures = data, data = data }
    all[index].note = data.ooms > 0 and "OOM" or nil
    for name, value in pairs(data) do
      totals[name] = type(value) == "number" and (totals[name] or 0) + value or nil
    end
    collectgarbage()
  end
  ranks.sort(all)
  if flags.json then
    terminal.print_json(ranks.data(all, ranks.spread(all, FIGURES), totals))
  else
    terminal.write(ranks.text(all, FIGURES, terminal.width()))
  end
end

---@type moonpool.Command
return {
  summary = "Gives a snapshot's totals, and a map of each segment. Several ranks' files are compared.",
  example = "moonpool summary job.pickle",
  operands = { "SOURCE..." },
  flags = {
    { name = "device", value = "N", parse = arguments.whole, help = "only this device" },
    { name = "json", help = "print JSON" },
  },
  run = function(flags, word, ...)
    if ... then
      compare({ word, ... }, flags)
    elseif flags.json then
      terminal.print_json(summary.data(source.open(word), flags.device))
    else
      terminal.write(summary.text(source.open(word), flags.device, terminal.width()))
    end
    return 0
  end,
}

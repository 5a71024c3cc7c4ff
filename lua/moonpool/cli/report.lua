-- `moonpool report`.

local cures = require("moonpool.replay.cures")
local failure = require("moonpool.failure")
local folder = require("moonpool.report.folder")
local source = require("moonpool.live.source")
local terminal = require("moonpool.terminal")
local text = require("moonpool.text")

---@type moonpool.Command
return {
  summary = "Writes two plots and two flame graphs, each a file that opens offline.",
  example = "moonpool report job.pickle -o plots",
  operands = { "SOURCE" },
  flags = {
    { name = "out", short = "o", value = "DIR", help = "the folder for them (the current one)" },
    { name = "overwrite", help = "replace files that exist" },
  },
  run = function(flags, word)
    local snap, out = source.open(word), flags.out or "."
    local clash = not flags.overwrite and folder.clash(snap, out)
    if clash then failure.raise("%s exists; --overwrite replaces it", clash) end
    for _, path in ipairs(folder.write(snap, cures.diagnose(snap, nil, terminal.progress), out, flags.overwrite)) do
      terminal.write_as_is(text.one_line(path) .. "\n")
    end
    return 0
  end,
}

-- The command line: finds the command, and turns what goes wrong into a line and an exit status.

local arguments = require("moonpool.cli.arguments")
local failure = require("moonpool.failure")
local grid = require("moonpool.grid")
local native = require("moonpool.native")
local suggest = require("moonpool.suggest")
local terminal = require("moonpool.terminal")

local cli = {}

---@type table<string, moonpool.Command>
local COMMANDS = {
  check = require("moonpool.cli.check"),
  convert = require("moonpool.cli.convert"),
  diff = require("moonpool.cli.diff"),
  doctor = require("moonpool.cli.doctor"),
  fit = require("moonpool.cli.fit"),
  reload = require("moonpool.cli.reload"),
  repl = require("moonpool.cli.repl"),
  replay = require("moonpool.cli.replay"),
  report = require("moonpool.cli.report"),
  run = require("moonpool.cli.run"),
  spec = require("moonpool.cli.spec"),
  summary = require("moonpool.cli.summary"),
  top = require("moonpool.cli.top"),
  trace = require("moonpool.cli.trace"),
  tune = require("moonpool.cli.tune"),
  why = require("moonpool.cli.why"),
}

---@return string
local function help()
  local lines =
    { "Example: " .. COMMANDS.run.example, "", "moonpool is a CUDA allocator whose policy is a Lua file.", "" }
  for _, name in ipairs(suggest.names(COMMANDS)) do
    lines[#lines + 1] = ("  %-8s %s"):format(name, COMMANDS[name].summary)
  end
  lines[#lines + 1] = "\nShipped policies: " .. table.concat(suggest.names(native.shipped()), ", ")
  lines[#lines + 1] = "For a command's options: moonpool COMMAND --help\n"
  return table.concat(lines, "\n")
end

---@param words string[]
---@return integer
local function run(words)
  local name = table.remove(words, 1)
  if name == "help" and words[1] then
    name, words = words[1], { "--help" }
  end
  if not name then
    io.stderr:write(grid.fold(help(), native.terminal_width(2)))
    return 2
  elseif name == "--help" or name == "-h" or name == "help" or name == "--version" then
    terminal.write(name == "--version" and "moonpool " .. native.version .. "\n" or help())
    return 0
  end
  local command = COMMANDS[name] or failure.raise("%s", suggest.unknown("command", name, COMMANDS))
  local operands, flags = arguments.parse(name, command, words)
  if operands then return command.run(flags, unpack(operands)) end
  terminal.write(arguments.help(name, command))
  return 0
end

---@param words string[]
---@return integer status
function cli.main(words)
  local ok, result = xpcall(run, failure.with_traceback, words)
  terminal.clear()
  if ok then return result end
  terminal.say(failure.message(result) or error(result, 0))
  return 2
end

return cli

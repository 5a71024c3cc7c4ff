-- `moonpool doctor`.

local cards = require("moonpool.cards")
local findings = require("moonpool.doctor.findings")
local launch = require("moonpool.launch")
local machine = require("moonpool.doctor.machine")
local native = require("moonpool.native")
local python = require("moonpool.doctor.python")
local settings = require("moonpool.doctor.settings")
local terminal = require("moonpool.terminal")

---@param word string
---@return string?
---@return string?
local function program(word)
  if word ~= "" then return word end
  return nil, "it needs the name or the path of a Python"
end

---@type moonpool.Command
return {
  summary = "Checks that a job can run on this machine, and says what to do if not.",
  example = "moonpool doctor --python .venv/bin/python",
  operands = {},
  flags = {
    { name = "python", value = "PATH", parse = program, help = "the job's Python; by default python, or python3" },
    { name = "fake", value = "SIZE", parse = cards.parse, help = "check on fake GPUs, such as 24GiB, h100 or 8x80GiB" },
  },
  run = function(flags)
    local fake = flags.fake and {}
    if fake then launch.add_fake_gpus(fake, cards.count(flags.fake, {}), flags.fake) end
    local found = findings.new()
    found:add("ok", "moonpool", ("%s at %s"):format(native.version, native.program_path()))
    -- These come first, since the probes change the environment.
    local variables = settings.variables()
    settings.check(found)
    if native.is_terminal(2) then terminal.say("trying the driver and PyTorch, which can take a minute") end
    python.check(found, flags.python, machine.check(found, fake))
    terminal.write_as_is(found:text(variables, terminal.width()))
    return found.problems > 0 and 1 or 0
  end,
}

-- Finds the job's Python, and has it check the compiler and PyTorch. bindings/python/moonpool/_doctor.py does that.

local launch = require("moonpool.launch")
local native = require("moonpool.native")
local probe = require("moonpool.doctor.probe")

local python = {}

local START_S, CHECK_S, NOT_FOUND, OLDEST = 60, 600, 127, 310
local CHOOSE = "Name the one that your job uses with --python PATH."
local DEPENDANTS = { "PyTorch", "C++ compiler", "allocator", "trial job" }

---Any Python can run this, however old.
local IDENTIFY = [[
import sys
version = sys.version_info
facts = version[0] * 100 + version[1], sys.version.split()[0], sys.executable
sys.stdout.write("\nmoonpool-probe\tpython\t%d\t%s\t%s\nmoonpool-probe\tdone\n" % facts)
]]

---The trial job leaves no file and no socket, and a bad setting is reported once.
local QUIET =
  { MOONPOOL_POLICY = "default", MOONPOOL_HOST_BYTES = "", MOONPOOL_OUT = "none", MOONPOOL_SOCKETS = "none" }

---@param found moonpool.Findings
---@param named string?
---@return string? program If it is one that moonpool runs on.
local function find(found, named)
  for _, program in ipairs(named and { named } or { "python", "python3" }) do
    local result = probe.run({ program, "-c", IDENTIFY }, {}, START_S)
    local record = not result.fault and probe.select(result, "python")[1]
    if record then
      local is_recent, fact = tonumber(record[1]) >= OLDEST, ("%s at %s"):format(record[2], record[3])
      if is_recent then
        found:add("ok", "Python", fact .. (named and "" or "; --python chooses another"))
        return program
      elseif tonumber(record[1]) >= 300 or named or program ~= "python" then -- That name may be Python 2's.
        return found:add("problem", "Python", fact .. " is too old", "moonpool needs 3.10 or newer. " .. CHOOSE)
      end
    elseif named and native.files.exists(named .. "/.") then
      local inside = native.files.exists(named .. "/python") and "/python" or "/bin/python"
      local advice = ("Name the program in it, such as --python %s%s."):format(named:gsub("/+$", ""), inside)
      return found:add("problem", "Python", named .. " is a folder", advice)
    elseif named or result.status ~= NOT_FOUND then
      return found:add("problem", "Python", ("%s %s"):format(program, result.fault), "It does not work. " .. CHOOSE)
    end
  end
  local advice =
    "PyTorch jobs need 3.10 or newer; a program in C needs none. Install one, or activate its environment. "
  return found:add("problem", "Python", "there is no Python 3 on PATH", advice .. CHOOSE)
end

---@param found moonpool.Findings
---@param named string?
---@param has_gpu boolean
function python.check(found, named, has_gpu)
  local program = find(found, named)
  if not program then
    found:skip(DEPENDANTS, "it needs Python")
    return
  end
  local script = launch.python_package() .. "/_doctor.py"
  local result = probe.run({ program, script, has_gpu and "gpu" or nil }, QUIET, CHECK_S)
  for _, record in ipairs(probe.select(result, "finding")) do
    found:add(record[1], record[2], record[3], record[4])
  end
  if not result.fault then return end
  local advice = "See whether `import torch; torch.ones(1).cuda()` works in that Python without moonpool. If so, "
    .. "report this; if not, install PyTorch again."
  found:add("problem", result.topic or "Python", "the probe " .. result.fault, advice)
end

return python

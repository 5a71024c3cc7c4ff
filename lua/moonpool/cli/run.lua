-- `moonpool run`: sets up the environment in which Python installs the allocator, and becomes the command.

local cards = require("moonpool.cards")
local failure = require("moonpool.failure")
local name = require("moonpool.policy.name")
local native = require("moonpool.native")
local size = require("moonpool.size")
local terminal = require("moonpool.terminal")

local files = native.files

---What torchrun will set, and so what a policy may count on as it loads.
local FIRST_RANK = { RANK = "0", LOCAL_RANK = "0", GROUP_RANK = "0", WORLD_SIZE = "1", LOCAL_WORLD_SIZE = "1" }

---@param variable string
---@return string?
local function setting(variable)
  local value = os.getenv(variable)
  return value ~= "" and value or nil
end

---@param variable string
---@param entry string
---@return string
local function before(variable, entry)
  return entry .. (setting(variable) and ":" .. setting(variable) or "")
end

---The job may change its folder before CUDA starts.
---@param path string
---@return string
local function absolute(path)
  return path:find("^/") and path or files.current_folder():gsub("/$", "") .. "/" .. path:gsub("^%./", "")
end

---A mistake is better found now than by every rank, after minutes of loading data.
---@param policy string
---@return string policy With its file's whole path.
local function checked(policy)
  local environment = native.environment()
  for variable, value in pairs(FIRST_RANK) do
    if not os.getenv(variable) then environment[#environment + 1] = variable .. "=" .. value end
  end
  local machine = native.machine({ devices = 1, capacity = 80 * size.GiB })
  local loaded, problem = machine:load(policy, nil, environment)
  machine:close()
  if not loaded then failure.raise("%s", problem) end
  return name.absolute(policy, files.current_folder(), native.shipped())
end

---One name for all ranks: the script, and the time.
---@param words string[]
---@return string
local function launch_name(words)
  local program = words[1]
  for at = #words, 1, -1 do
    if words[at]:find("%.py$") then program = words[at] end
  end
  return ("%s-%s"):format(program:match("[^/]*$"):gsub("%.py$", ""), os.date("!%Y%m%dT%H%M%SZ"))
end

---@param words string[]
---@return string? flag One with which Python skips PYTHONPATH or sitecustomize.
local function isolating_flag(words)
  local at = words[1]:find("python[%d.]*t?$") and 2 or math.huge
  while words[at] do
    local rest = words[at]:match("^%-[bBdiOPqRsuvx]*(.*)") or "the script"
    if rest:find("^[EIS]") then return words[at] end
    if words[at] == "-" or rest:find("^[^WX]") then return nil end
    at = at + (#rest == 1 and 2 or 1) -- The value of -W or -X may be a word of its own.
  end
end

---@param root string
---@return string folder That of our sitecustomize.
local function boot_folder(root)
  for _, package in ipairs({ root .. "/lib/moonpool/python/moonpool", root:match("^(.*)/_native$") }) do
    if files.exists(package .. "/_boot") then return package .. "/_boot" end
  end
  return failure.raise("%s/lib/moonpool/python is missing; install moonpool again", root)
end

---@param variables table<string, string>
---@param root string
---@param given moonpool.Cards
---@param words string[]
local function add_fake(variables, root, given, words)
  local folder = root .. "/lib/moonpool/fake_cuda"
  if not files.exists(folder .. "/libcuda.so.1") then
    failure.raise("--fake: this moonpool was built without the CUDA Toolkit's headers, so it has no fake GPU")
  end
  local count = cards.count(given, words)
  variables.MOONPOOL_FAKE_DEVICES = tostring(count)
  variables.MOONPOOL_FAKE_BYTES = ("%.0f"):format(given.bytes)
  variables.MOONPOOL_HOST_BYTES = setting("MOONPOOL_HOST_BYTES") or ("%.0f"):format(size.TiB) -- Its host is fake too.
  variables.LD_LIBRARY_PATH = before("LD_LIBRARY_PATH", folder)
  -- LD_PRELOAD cannot hold a space, so a path with one is left to the search.
  variables.LD_PRELOAD = before("LD_PRELOAD", (folder:find(" ") and "" or folder .. "/") .. "libcuda.so.1")
  variables.TRITON_LIBCUDA_PATH = folder
  -- What Inductor tunes by the fake's timings must not reach a real run.
  local tuned = ("%s/torchinductor_%s"):format(setting("TMPDIR") or "/tmp", setting("USER") or setting("LOGNAME") or "")
  variables.TORCHINDUCTOR_CACHE_DIR = (setting("TORCHINDUCTOR_CACHE_DIR") or tuned) .. "/moonpool-fake"
  local these = count == 1 and "this is a fake GPU" or ("these are %d fake GPUs"):format(count)
  terminal.say(("%s of %s: %s"):format(these, size.format(given.bytes), cards.WARNING))
end

---@type moonpool.Command
return {
  summary = "Runs a command, and every PyTorch process that it starts, on moonpool.",
  example = "moonpool run --policy job.lua -- torchrun --nproc-per-node 8 train.py",
  operands = { "COMMAND..." },
  takes_rest = true,
  flags = {
    { name = "policy", value = "POLICY", help = "a shipped name or a file; by default MOONPOOL_POLICY, or default" },
    { name = "run-name", value = "NAME", help = "for the names of files" },
    { name = "fake", value = "SIZE", parse = cards.parse, help = "run on fake GPUs, such as 24GiB, h100 or 8x80GiB" },
  },
  run = function(flags, ...)
    local words, root = { ... }, native.program_path():match("^(.*)/bin/[^/]*$") or "."
    if root:find(":") then failure.raise("%s: search paths cannot hold a colon; install moonpool elsewhere", root) end
    local flag = isolating_flag(words)
    if flag then
      failure.raise("with %s, Python would not load moonpool; leave it out, or call moonpool.install()", flag)
    end
    local out = setting("MOONPOOL_OUT")
    local variables = {
      MOONPOOL_POLICY = checked(flags.policy or setting("MOONPOOL_POLICY") or "default"),
      MOONPOOL_RUN_NAME = flags["run-name"],
      MOONPOOL_LAUNCH = launch_name(words),
      MOONPOOL_OUT = out and out ~= "none" and absolute(out) or nil,
      -- NCCL would register a graph's buffers by their pages, and a replay can hang once those have changed.
      NCCL_GRAPH_REGISTER = setting("NCCL_GRAPH_REGISTER") or "0",
      PYTHONPATH = before("PYTHONPATH", boot_folder(root)),
    }
    if flags.fake then add_fake(variables, root, flags.fake, words) end
    return failure.raise("%s: %s", words[1], native.exec(words, variables))
  end,
}

-- What `run` gives a job, and `doctor` its probes: the installed files, a fake GPU, and a policy that is known to load.

local failure = require("moonpool.failure")
local native = require("moonpool.native")
local size = require("moonpool.size")

local launch = {}

local files = native.files

---What torchrun will set, and so what a policy may count on as it loads.
local FIRST_RANK = { RANK = "0", LOCAL_RANK = "0", GROUP_RANK = "0", WORLD_SIZE = "1", LOCAL_WORLD_SIZE = "1" }

---@param variable string
---@return string? value Unless it is empty.
function launch.setting(variable)
  local value = os.getenv(variable)
  return value ~= "" and value or nil
end

local setting = launch.setting

---@param variable string A search path.
---@param entry string
---@return string
function launch.before(variable, entry)
  return entry .. (setting(variable) and ":" .. setting(variable) or "")
end

---@return string folder The one that has this program's bin and lib.
function launch.root()
  local root = native.program_path():match("^(.*)/bin/[^/]*$") or "."
  if root:find(":") then failure.raise("%s: search paths cannot hold a colon; install moonpool elsewhere", root) end
  return root
end

---@return string folder
function launch.python_package()
  local root = launch.root()
  for _, package in ipairs({ root .. "/lib/moonpool/python/moonpool", root:match("^(.*)/_native$") }) do
    if files.exists(package .. "/_boot") then return package end
  end
  return failure.raise("%s/lib/moonpool/python is missing; install moonpool again", root)
end

---Loads a policy as the first rank would.
---@param policy string
---@return string? problem
---@return string[] log
function launch.try_policy(policy)
  local environment = native.environment()
  for variable, value in pairs(FIRST_RANK) do
    if not os.getenv(variable) then environment[#environment + 1] = variable .. "=" .. value end
  end
  local machine = native.machine({ devices = 1, capacity = 80 * size.GiB })
  local _, problem = machine:load(policy, nil, environment)
  local log = machine:take_log()
  machine:close()
  return problem, log
end

---@return string
function launch.cache_home()
  return setting("XDG_CACHE_HOME") or (setting("HOME") or "") .. "/.cache"
end

---Made-up figures must not reach a server. bindings/python/moonpool/_fake/offline.py has what no variable turns off.
local OFFLINE = {
  WANDB_MODE = "disabled",
  MLFLOW_TRACKING_URI = "",
  COMET_MODE = "DISABLED",
  COMET_START_ONLINE = "0",
  NEPTUNE_MODE = "offline",
  CLEARML_OFFLINE_MODE = "1",
  SWANLAB_MODE = "disabled",
  VLLM_NO_USAGE_STATS = "1",
  TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE = "0",
  TORCHINDUCTOR_BUNDLED_AUTOTUNE_REMOTE_CACHE = "0",
  TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE = "0",
  TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE = "0",
}

---@param variables table<string, string>
---@param count integer
---@param card moonpool.Cards
function launch.add_fake_gpus(variables, count, card)
  local folder = launch.root() .. "/lib/moonpool/fake_cuda"
  if not files.exists(folder .. "/libcuda.so.1") then
    failure.raise("--fake: this moonpool was built without the CUDA Toolkit's headers, so it has no fake GPU")
  end
  variables.MOONPOOL_FAKE_DEVICES = tostring(count)
  variables.MOONPOOL_FAKE_JOB = ("%d%07d"):format(os.time(), native.process_id()) -- Its processes share these cards.
  variables.MOONPOOL_FAKE_CARD = card.name or ""
  variables.MOONPOOL_FAKE_BYTES = ("%.0f"):format(card.bytes)
  variables.MOONPOOL_HOST_BYTES = setting("MOONPOOL_HOST_BYTES") or ("%.0f"):format(size.TiB) -- Its host is fake too.
  variables.LD_LIBRARY_PATH = launch.before("LD_LIBRARY_PATH", folder)
  -- LD_PRELOAD cannot hold a space, so a path with one is left to the search.
  variables.LD_PRELOAD = launch.before("LD_PRELOAD", (folder:find(" ") and "" or folder .. "/") .. "libcuda.so.1")
  variables.TRITON_LIBCUDA_PATH = folder
  variables.MOONPOOL_STARTUP = "moonpool._fake.start"
    .. (setting("MOONPOOL_FIT_FOLDER") and " moonpool._fake.start_fit moonpool._fake.start_intents" or "")
  -- What compilers tune by the fake's timings must not reach a real run. These folders are kept for the next job.
  local tuned = ("%s/torchinductor_%s"):format(setting("TMPDIR") or "/tmp", setting("USER") or setting("LOGNAME") or "")
  variables.TORCHINDUCTOR_CACHE_DIR = (setting("TORCHINDUCTOR_CACHE_DIR") or tuned) .. "/moonpool-fake"
  local compiled = setting("TRITON_CACHE_DIR")
  variables.TRITON_CACHE_DIR = compiled and compiled .. "/moonpool-fake"
    or variables.TORCHINDUCTOR_CACHE_DIR .. "/triton"
  variables.VLLM_CACHE_ROOT = variables.TORCHINDUCTOR_CACHE_DIR .. "/vllm"
  variables.FLASHINFER_WORKSPACE_BASE = variables.TORCHINDUCTOR_CACHE_DIR .. "/flashinfer"
  variables.HF_HUB_DISABLE_SHARED_BLOBS = "1" -- A download must lie in its repository's folder, to be kept.
  for variable, value in pairs(OFFLINE) do
    variables[variable] = value
  end
end

---@param prefix string
---@param parent string? By default, the folder for temporary files.
---@return string? folder A new and private one.
---@return string? problem
function launch.make_folder(prefix, parent)
  local temporary = os.getenv("TMPDIR") or ""
  temporary = parent or temporary:find("^/[^:]*$") and temporary or "/tmp" -- The job may change its folder.
  local folder, problem = native.make_folder(("%s/%s"):format(temporary, prefix))
  return folder, problem and ("cannot make a folder in %s: %s"):format(temporary, problem)
end

return launch

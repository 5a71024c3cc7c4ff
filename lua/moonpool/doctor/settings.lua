-- Checks the environment: the policy, PyTorch's allocator settings, and the folders for sockets and dumps.

local launch = require("moonpool.launch")
local native = require("moonpool.native")
local secrets = require("moonpool.doctor.secrets")
local torch_conf = require("moonpool.policy.torch_conf")
local torch_variables = require("moonpool.torch_variables")

local settings = {}

local SHOWN = [[MOONPOOL_.* PYTORCH_.* CUDA_.* NCCL_.* TORCH_NCCL_.* NVIDIA_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES
  LD_PRELOAD LD_LIBRARY_PATH PYTHONPATH PYTHONHOME VIRTUAL_ENV CONDA_PREFIX CXX XDG_CACHE_HOME]]

---@return string[] variables Those that a bug report needs, as NAME=VALUE.
function settings.variables()
  local shown = {}
  for _, variable in ipairs(native.environment()) do
    for pattern in SHOWN:gmatch("%S+") do
      shown[#shown + 1] = variable:match("^[^=]*"):find("^" .. pattern .. "$") and secrets.setting(variable) or nil
    end
  end
  table.sort(shown)
  return shown
end

---@param found moonpool.Findings
---@return string[] log What was said as it loaded.
local function check_policy(found)
  local policy = launch.setting("MOONPOOL_POLICY") or "default"
  local problem, log = launch.try_policy(policy)
  if not problem then
    found:add("ok", "policy", policy .. " loads")
  elseif policy == "default" then
    found:add("problem", "policy", problem, "Mend or unset the variable that the error names.")
  else
    found:add(
      "problem",
      "policy",
      problem,
      "Mend the policy, or unset MOONPOOL_POLICY. `moonpool check` tries one out."
    )
  end
  return log
end

---@param variable string
---@param log string[]
---@return string keys
local function ignored_keys(variable, log)
  return table.concat(log, "\n"):match(variable .. ": the policy ignores ([^\n]*)") or ""
end

---@param found moonpool.Findings
---@param variable string
---@param log string[]
local function check_conf(found, variable, log)
  local given, malformed = torch_conf.parse(os.getenv(variable) or "")
  local values = {}
  for _, setting in ipairs(given) do
    values[setting.key] = setting.value
  end
  if malformed then
    local fact = ('%s has "%s", which PyTorch refuses'):format(variable, malformed)
    found:add("problem", "settings", fact, ("Write %s as key:value,key:value."):format(variable))
  end
  if values.expandable_segments == "False" then
    local advice = "Plain memory fragments more, and cannot spill. Take expandable_segments:False out of %s, "
      .. "unless other software needs it."
    found:add("warning", "settings", "expandable_segments:False makes all memory plain", advice:format(variable))
  end
  if values.backend and values.backend ~= "native" then
    local fact = ("backend:%s has no effect, since moonpool takes its place"):format(values.backend)
    found:add("warning", "settings", fact, ("Take backend out of %s, or run without moonpool."):format(variable))
  end
  local keys = ignored_keys(variable, log)
  if keys ~= "" and keys ~= "backend" then
    local obeys_more = #ignored_keys(variable, select(2, launch.try_policy("pytorch"))) < #keys
    local other_way = obeys_more and ", or use the policy `pytorch`, which obeys most" or ""
    local advice = ("Take the ignored keys out of %s%s."):format(variable, other_way)
    found:add("warning", "settings", "the policy ignores " .. keys, advice)
  end
end

---@param found moonpool.Findings
---@param log string[]
local function check_pytorch_settings(found, log)
  local rows, winner = #found.rows, nil
  for _, variable in ipairs(torch_variables) do
    local conf = os.getenv(variable)
    if conf and not winner then
      winner = variable
      check_conf(found, variable, log)
    elseif conf and winner and conf ~= os.getenv(winner) then
      local fact = ("%s is not read, since %s is set"):format(variable, winner)
      found:add("warning", "settings", fact, ("Unset %s or %s."):format(winner, variable))
    end
  end
  if os.getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1" then
    local fact = "under PYTORCH_NO_CUDA_MEMORY_CACHING, tensors come from cudaMalloc and not from moonpool"
    found:add("warning", "settings", fact, "Unset PYTORCH_NO_CUDA_MEMORY_CACHING.")
  end
  if #found.rows == rows then found:add("ok", "settings", "PyTorch's allocator settings do not conflict") end
end

---@param found moonpool.Findings
local function check_sockets(found)
  if os.getenv("MOONPOOL_SOCKETS") == "none" then
    found:add("ok", "sockets", "they are turned off")
    return
  end
  local folder, problem = native.socket_folder()
  if folder then
    found:add("ok", "sockets", folder)
    return
  end
  found:add("warning", "sockets", "repl, top and reload cannot reach a job", problem)
end

---A job makes the folders that are missing, so what counts is the nearest one that is there.
---@param found moonpool.Findings
local function check_dumps(found)
  local out = launch.setting("MOONPOOL_OUT")
  if out == "none" then return end
  local nearest = out or "."
  while nearest ~= "." and not native.files.exists(nearest) and not native.files.is_special(nearest) do
    nearest = nearest:match("^(.+)/") or nearest:match("^/") or "."
  end
  local name = nearest == "." and "the current folder" or nearest
  local can_write, problem = native.can_write_in(nearest)
  if can_write then
    found:add("ok", "dumps", "they go under " .. (out or name))
    return
  end
  local advice = "No dump or other file of a policy would be saved. Set MOONPOOL_OUT to a folder that you can write in."
  found:add("warning", "dumps", ("cannot write in %s: %s"):format(name, problem), advice)
end

---@param found moonpool.Findings
function settings.check(found)
  check_pytorch_settings(found, check_policy(found))
  check_sockets(found)
  check_dumps(found)
end

return settings

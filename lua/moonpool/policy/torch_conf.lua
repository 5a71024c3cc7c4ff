-- Reads PYTORCH_ALLOC_CONF, for policies and for what the core makes of it whatever the policy.

local core = require("moonpool.policy.core")
local output = require("moonpool.policy.output")
local torch_variables = require("moonpool.torch_variables")

local torch_conf = {}

---The keys that the binding obeys, whatever the policy.
local BINDING = { expandable_segments = true, per_process_memory_fraction = true, throw_on_cudamalloc_oom = true }

---Takes `key:value,key:[a,b]` apart.
---@param conf string
---@return {key: string, value: string}[] settings In order, as far as they can be made out.
---@return string? malformed The first item that is not written key:value.
function torch_conf.parse(conf)
  local settings, malformed = {}, nil
  local flat = conf:gsub("%s", ""):gsub("%b[]", function(list)
    return (list:gsub(",", ";"))
  end)
  for item in flat:gmatch("[^,]+") do
    local before, key, value = item:match("^(.-)([%w_]+):(.*)$")
    if before ~= "" or value == "" then malformed = malformed or item end
    if key then settings[#settings + 1] = { key = key, value = value:gsub(";", ",") } end
  end
  return settings, malformed
end

---@return string? variable
---@return {key: string, value: string}[] settings
---@return string? malformed
local function read()
  for _, variable in ipairs(torch_variables) do
    local conf = output.env(variable)
    if conf then return variable, torch_conf.parse(conf) end
  end
  return nil, {}
end

---For a policy that obeys the settings, to which a malformed one is an error.
---@return table<string, string> values
---@return string? variable
function torch_conf.values()
  local values, variable, settings, malformed = {}, read()
  if malformed then error(('%s: a setting is written key:value, not "%s"'):format(variable, malformed), 0) end
  for _, setting in ipairs(settings) do
    values[setting.key] = setting.value
  end
  return values, variable
end

---Libraries that share or register buffers protect themselves with this setting, so it binds any policy.
---@return boolean
function torch_conf.forbids_pages()
  local forbidden, _, settings = false, read()
  for _, setting in ipairs(settings) do
    if setting.key == "expandable_segments" then forbidden = setting.value == "False" end
  end
  return forbidden
end

---Says which keys have no effect: once for each machine, and not again when the policy is reloaded.
---@param taken table<string, true> The keys that the policy obeys.
function torch_conf.warn(taken)
  local variable, settings = read()
  local ignored = {}
  for _, setting in ipairs(settings) do
    local key, value = setting.key, setting.value
    local harmless = key:find("^pinned_") or BINDING[key] or value == "False" or value == "native"
    if not harmless and not taken[key] then ignored[#ignored + 1] = key end
  end
  if #ignored == 0 or core.replaces or output.run_info().local_rank ~= 0 then return end
  core.log(("%s: the policy ignores %s"):format(variable, table.concat(ignored, ", ")))
end

return torch_conf

-- The allocator that a snapshot's job ran on, as a policy.

local torch_conf = require("moonpool.policy.torch_conf")
local torch_variables = require("moonpool.torch_variables")

local recorded = {}

local KEYS = {
  max_split_size_mb = true,
  max_non_split_rounding_mb = true,
  garbage_collection_threshold = true,
  roundup_power2_divisions = true,
}

---The settings among PyTorch's that the policy of that name takes, less those that it has anyway.
---@param snap moonpool.Snapshot
---@param device integer
---@return string conf As PYTORCH_ALLOC_CONF has it.
function recorded.conf(snap, device)
  local settings, items =
    snap.tree.allocator_settings, { snap:is_expandable(device) and "expandable_segments:True" or nil }
  local conf
  for _, variable in ipairs(type(settings) == "table" and torch_variables or {}) do
    conf = conf or settings[variable]
  end
  for _, setting in ipairs((torch_conf.parse(type(conf) == "string" and conf:sub(1, 1000) or ""))) do
    items[#items + 1] = KEYS[setting.key] and setting.key .. ":" .. setting.value or nil
  end
  return table.concat(items, ",")
end

---@param conf string
---@return string policy
function recorded.policy_for(conf)
  local options = {}
  for index, setting in ipairs((torch_conf.parse(conf))) do
    options[index] = setting.key .. "=" .. setting.value:lower()
  end
  return "pytorch:" .. table.concat(options, ",")
end

---@param snap moonpool.Snapshot
---@param device integer
---@return string
function recorded.policy(snap, device)
  return snap.own[device] and tostring(snap.tree.moonpool.policy) or recorded.policy_for(recorded.conf(snap, device))
end

return recorded

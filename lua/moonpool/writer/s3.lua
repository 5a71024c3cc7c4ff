-- The rclone remote for s3://. rclone takes its keys from AWS's variables and files, but not its region.

local store = require("moonpool.store")

local s3 = {}

---@param path string AWS's config file.
---@param profile string
---@return string?
local function region_in_profile(path, profile)
  local inside = false
  for line in store.read(path):gmatch("[^\r\n]+") do
    local section = line:match("^%s*%[%s*(.-)%s*%]")
    if section then
      inside = section:match("^profile%s+(.*)") == profile or section == "default" and profile == section
    end
    -- An indented key belongs to the key above it.
    local region = inside and line:match("^region%s*=%s*([%w_-]+)")
    if region then return region end
  end
end

---@param name string
---@param value string?
---@return string
local function option(name, value)
  return value and (",%s='%s'"):format(name, (value:gsub("'", "''"))) or ""
end

---@param env fun(name: string): string?
---@return string remote It ends in a colon.
function s3.remote(env)
  ---@param name string
  ---@return string?
  local function set(name)
    local value = env(name)
    return value ~= "" and value or nil
  end
  local endpoint = set("AWS_ENDPOINT_URL_S3") or set("AWS_ENDPOINT_URL")
  local config = set("AWS_CONFIG_FILE") or set("HOME") and set("HOME") .. "/.aws/config"
  local region = set("RCLONE_S3_REGION")
    or set("AWS_REGION")
    or set("AWS_DEFAULT_REGION")
    or config and region_in_profile(config, set("AWS_PROFILE") or "default")
  local provider = endpoint and "Other" or "AWS"
  return (":s3,env_auth=true,provider=%s%s%s:"):format(provider, option("endpoint", endpoint), option("region", region))
end

return s3

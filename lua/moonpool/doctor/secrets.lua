-- Keeps credentials out of text that is meant for a bug report.

local native = require("moonpool.native")

local secrets = {}

local HIDDEN, SHORTEST_SOUGHT = "(hidden)", 8

---Each is a pattern for a whole word of a name, or its singular. Some are often run together, as in PGPASSWORD.
local WORDS =
  [[key apikey accesskey secretkey privatekey pass sshpass passphrase %a*password %a*passwd %a*secret %a*token
  credential o?auth authkey authorization signature]]

---@param name string Such as API_KEY or apiKey.
---@return boolean
local function is_secret(name)
  local words = name:gsub("(%l)(%u)", "%1_%2"):lower()
  for word in WORDS:gmatch("%S+") do
    if words:find("%f[%a]" .. word .. "s?%f[%A]") then return true end
  end
  return false
end

---@param variable string NAME=VALUE
---@return string
function secrets.setting(variable)
  local name = variable:match("^[^=]*")
  return is_secret(name) and name .. "=" .. HIDDEN or variable
end

---A policy's options can hold credentials, and an error can quote those or any variable.
---@return fun(line: string): string
function secrets.hider()
  local patterns = {}
  for _, variable in ipairs(native.environment()) do
    local name, value = variable:match("^([^=]*)=(.*)")
    if name and is_secret(name) and #value >= SHORTEST_SOUGHT then
      patterns[#patterns + 1] = value:gsub("%p", "%%%0")
    end
  end
  return function(line)
    for _, pattern in ipairs(patterns) do
      line = line:gsub(pattern, HIDDEN)
    end
    for name in line:gmatch("([%w_]+)=") do
      if is_secret(name) then
        line = line:gsub(name .. '=%b""', name .. "=" .. HIDDEN):gsub(name .. "=%b''", name .. "=" .. HIDDEN)
        line = line:gsub(name .. "=[^,%s]+", name .. "=" .. HIDDEN)
      end
    end
    return (line:gsub("://[^%s@:/]*:[^%s@]*@", "://" .. HIDDEN .. "@"))
  end
end

return secrets

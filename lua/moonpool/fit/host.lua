-- The memory of the machine that `fit` runs on.

local read = require("moonpool.store").read

local host = {}

---@param path string
---@param name string
---@return number?
local function kibibytes(path, name)
  return tonumber(("\n" .. read(path)):match("\n" .. name .. ":%s*(%d+) kB"))
end

---@param pid integer
---@return number bytes Without the files that it has mapped.
function host.resident_bytes(pid)
  return (kibibytes(("/proc/%d/status"):format(pid), "RssAnon") or 0) * 1024
end

---@return number bytes Within the container's limit.
function host.available_bytes()
  local available = (kibibytes("/proc/meminfo", "MemAvailable") or math.huge) * 1024
  for _, file in ipairs({ "memory.max", "memory/memory.limit_in_bytes" }) do
    local counts = "\n" .. read(("/sys/fs/cgroup/%smemory.stat"):format(file:match("^.*/") or ""))
    local used = tonumber(counts:match("\nanon (%d+)") or counts:match("\ntotal_rss (%d+)")) or 0
    available = math.min(available, (tonumber(read("/sys/fs/cgroup/" .. file)) or math.huge) - used)
  end
  return available
end

return host

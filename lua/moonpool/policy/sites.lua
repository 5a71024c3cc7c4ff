-- mp.sites: live bytes by call site. Each stack is named once, so a later call costs little.

local core = require("moonpool.policy.core")
local stacks = require("moonpool.snapshot.stacks")

local sites = {}

local MOST_KNOWN = 50000

---@type table<number, string>
local known, known_count = { [0] = stacks.NONE }, 0

---A job with very many stacks has them named over several calls.
---@param device integer
---@param on_host boolean
---@return {site: string, size: integer, count: integer}[]
function sites.of(device, on_host)
  if known_count > MOST_KNOWN then
    known, known_count = { [0] = stacks.NONE }, 0
  end
  local live = core.live_stacks(device, known, on_host)
  for _, stack in ipairs(live) do
    if stack.frames then
      known[stack.key], known_count = stacks.site(stack.frames), known_count + 1
    end
    stack.site, stack.frames = known[stack.key] or "(not yet named)", nil
  end
  return stacks.by_site(live)
end

return sites

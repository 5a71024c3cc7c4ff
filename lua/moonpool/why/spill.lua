-- How much host memory would have let a step finish, and the budget to ask for.

local size = require("moonpool.size")

local spill = {}

local SPILL_MARGIN, SPILL_WASTE = 1.5, 0.03
local HEADROOM_PER_GIB, MOST_HEADROOM = 32 * size.MiB, 512 * size.MiB -- as in host_pages.c

---What `spill` keeps free of the room that the job had. A limit may have kept that free already.
---@param d moonpool.Diagnosis
---@return integer
local function headroom_bytes(d)
  local own = d.reserved + (d.free or 0)
  local headroom = math.floor((d.capacity or own) / size.GiB) * HEADROOM_PER_GIB
  return math.max(0, math.min(headroom, MOST_HEADROOM) - math.max(0, own - (d.limit or own)))
end

---The host memory with which the step would have finished. Nil where that is unknown, or a spill cannot help.
---@param d moonpool.Diagnosis
---@return integer?
function spill.bytes(d)
  local missing = d.plan and not d.plan.is_bound and d.plan.needed_bytes - d.plan.room_bytes or 0
  if missing <= 0 or d.request.pool ~= 0 or d.request.capturing or d.request.waking or d.limited then return nil end
  local first = d.plan.outcomes[1]
  local is_leak = d.plan.job.leaks or first and first.changes[1].found.is_final
  return not is_leak and missing <= d.plan.room_bytes and missing + d.host_live + headroom_bytes(d) or nil
end

---A budget for a spill of this size. It leaves room for the error of an estimate, and for what the device wastes.
---@param bytes integer
---@param room_bytes integer
---@return string policy
function spill.policy(bytes, room_bytes)
  return ("spill:budget=%dGiB"):format(math.ceil((SPILL_MARGIN * bytes + SPILL_WASTE * room_bytes) / size.GiB))
end

return spill

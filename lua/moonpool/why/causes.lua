-- Which part of a card is to blame for an OOM, and the words for each.

local kinds = require("moonpool.why.kinds")
local parts = require("moonpool.why.parts")

local causes = {}

-- A share of the room that the allocator has is slight below one in so many, and large from the second on.
local SLIGHT, LARGE = 100, 10
-- A process's own context and libraries may take so much, and nothing can be done about those.
local OWN_CONTEXT_BYTES = 1.25 * 2 ^ 30

---@alias moonpool.IdleCause "fragmentation"|"other_streams"|"pending"|"private_pools"
---@alias moonpool.Cause moonpool.IdleCause|"live"|"foreign"|"limit"|"pool_allocator"

---@type table<moonpool.Cause, string>
causes.NAMES = {
  live = "live memory",
  fragmentation = "fragmentation",
  other_streams = "other streams",
  pending = "pending frees",
  private_pools = "private pools",
  foreign = "memory outside the allocator",
  limit = "the limit",
  pool_allocator = "the MemPool's custom allocator",
}

causes.POOL_ALLOCATOR = "The cause is the MemPool's custom allocator, which returned null though the device had room."

---The causes whose bytes were there but could not be used. `where` is for the OOM's message, and the rest for `why`.
---@type table<moonpool.Cause, {where: string, verdict: string, action: string}>
causes.IDLE = {
  fragmentation = {
    where = "idle in split segments or lost to rounding",
    verdict = "The cause is fragmentation: %s was idle in split segments or lost to rounding.",
    action = "Allocate what lives long before the large temporaries, and keep shapes few: that saves up to %s.",
  },
  other_streams = {
    where = "idle on them",
    verdict = "The cause is other streams: %s was idle on them, where the request's stream could not use it.",
    action = "Use fewer streams, or empty the cache when a stream's work is done: that saves up to %s.",
  },
  pending = {
    where = "waiting for other streams",
    verdict = "The cause is pending frees: %s had been freed, and was waiting for other streams.",
    action = "The CPU is running ahead of a stream that record_stream has named. Synchronise with that stream now and "
      .. "then, or set max_pending in the policy: that saves up to %s.",
  },
  private_pools = {
    where = "idle in them",
    verdict = "The cause is private pools (e.g., CUDA Graphs): %s was idle in them, where nothing else can use it.",
    action = "Delete the graphs and MemPools that are no longer needed, let graphs share one pool, or capture the "
      .. "largest shape first: that saves up to %s.",
  },
}

---A request that failed, and its device.
---@class moonpool.Refusal
---@field size integer
---@field by_pool_allocator boolean?
---@field parts moonpool.Parts
---@field free integer
---@field limit number math.huge if there is none, as for the capacity.
---@field capacity number
---@field trend moonpool.Trend?
---@field update moonpool.Kinds? What will be live in an optimiser's first step.
---@field step_need integer? The most that the whole step would have had live on the device, if that is known.

---@class moonpool.Verdict
---@field cause moonpool.Cause
---@field largest_idle_bytes integer Of the causes whose bytes were there but could not be used.
---@field shortfall integer What would be missing with every idle byte recovered.
---@field foreign integer What other processes and CUDA hold.

---A full card always has some idle bytes, and CUDA's own, that would have served the last request. Such bytes are to
---blame only if the step would have finished with them, and a leak has not taken more. Where the rest of the step is
---unknown they must be a large share instead, and so must foreign ones beside a spike.
---@param refusal moonpool.Refusal
---@param found moonpool.Verdict
---@param room number
---@return boolean
local function is_to_blame(refusal, found, room)
  local is_foreign, trend, reserved = found.cause == "foreign", refusal.trend or {}, parts.reserved(refusal.parts)
  local unreserved = math.max(0, room - reserved) -- If the request would have fitted there, its segment did not.
  local bytes = is_foreign and found.foreign
    or reserved - refusal.parts.live + (refusal.size <= unreserved and unreserved or 0)
  local need = math.max(refusal.step_need or 0, kinds.total(refusal.update or {}))
  if need > (is_foreign and refusal.capacity or room) then return false end
  if trend.pattern == "growth" and trend.growth > bytes then return false end
  local must_be_large = not refusal.step_need or is_foreign and (trend.pattern == "spike" or bytes < OWN_CONTEXT_BYTES)
  return bytes >= math.floor(room / (must_be_large and LARGE or SLIGHT))
end

---@param refusal moonpool.Refusal
---@return moonpool.Verdict
function causes.judge(refusal)
  local bytes = refusal.parts
  local needed, ours = bytes.live + refusal.size, parts.reserved(bytes) + refusal.free
  local room = math.min(ours, refusal.limit)
  ---@type moonpool.Verdict
  local found = {
    cause = "fragmentation",
    largest_idle_bytes = bytes.split + bytes.rounding,
    shortfall = math.max(0, needed - room),
    foreign = math.max(0, refusal.capacity - ours),
  }
  for _, cause in ipairs({ "other_streams", "pending", "private_pools" }) do
    if bytes[cause] > found.largest_idle_bytes then
      found.cause, found.largest_idle_bytes = cause, bytes[cause]
    end
  end
  if refusal.by_pool_allocator then
    found.cause = "pool_allocator"
    return found
  elseif found.shortfall > 0 then
    found.cause = needed > refusal.capacity and "live" or refusal.limit <= ours and "limit" or "foreign"
  end
  if found.cause ~= "limit" and not is_to_blame(refusal, found, room) then found.cause = "live" end
  return found
end

return causes

-- default: holds barely more memory than the job uses. It is the last layer of every policy.
--
-- Blocks lie in mapped pages. While little is wasted the cache simply grows; beyond that, idle pages are stitched
-- together and taken from other streams first. When memory runs short, the cheap remedies come before the costly.

local mp = require("moonpool")
local MiB = mp.MiB

local options = mp.options({
  slack = { default = 0.01, min = 0 }, -- the waste, as a share of the peak of live bytes, up to which it just grows
  page = { type = "size", min = 2 * MiB }, -- Without it, the size of a page follows that of the card.
  stitch = { type = "integer", default = 2, min = 1 }, -- the fewest idle pages in a row that are worth stitching
})

local SMALL_PAGE, PAGE = 2 * MiB, options.page or (20 * MiB)
local PAGES_PER_CARD = 2560
local LEAST_STITCH = options.stitch * PAGE
local SEGMENT = 20 * MiB -- what blocks share where they cannot have pages
local LEAST_SAVING = 1 / 8 -- A stitch maps the whole block again, which must save this much of it.
local MOST_SLACK = math.max(0.1, options.slack) -- Beyond this waste, no stitch costs too much.

---Stitching should die down even if a job never repeats itself, so it has a leaky bucket: stitches fill it, allocations
---drain it, and what it holds beyond a free amount raises the slack.
---@type table<integer, {level: number, stitched: number, allocated: number}> by device, in bytes
local buckets = {}
local DRAIN = 1 / 1000 -- of each allocation
local FREE_PEAKS, SLACK_PER_PEAK = 8, 0.01 -- in peaks' worth of stitched bytes

---@param miss moonpool.Miss
---@param peak number
---@return number the waste that is not worth a stitch, as a share of the peak
local function stitch_slack(miss, peak)
  local bucket = buckets[miss.device] or { level = 0, stitched = miss.stitched, allocated = miss.allocated }
  buckets[miss.device] = bucket
  local added = (miss.stitched - bucket.stitched) - (miss.allocated - bucket.allocated) * DRAIN
  bucket.level, bucket.stitched, bucket.allocated = math.max(0, bucket.level + added), miss.stitched, miss.allocated
  return math.min(MOST_SLACK, options.slack + SLACK_PER_PEAK * math.max(0, bucket.level / peak - FREE_PEAKS))
end

---A hole smaller than a page is lost, so a job that can have little of a card has small pages. They cost driver calls,
---which one that leaves half of that free does not pay again each time that it empties the cache.
---@param miss moonpool.Miss
---@return number
local function page_for(miss)
  if miss.small then return SMALL_PAGE end
  local card = math.max(math.min(miss.usable, miss.limit or math.huge), miss.live + miss.rounded)
  local has_room = miss.attempt == 0 and miss.live + miss.rounded <= miss.peak_live and miss.peak_live < card / 2
  if options.page or has_room then return PAGE end
  return math.min(PAGE, math.max(1, math.floor(card / PAGES_PER_CARD / SMALL_PAGE + 0.5)) * SMALL_PAGE)
end

-- A policy replaces these by their names, and so does a second `default`.
local observer, monitor = mp.use("oom_observer"), mp.use("memory_monitor", { file = "", every = 1, seconds = 10 })
observer.name, observer.replaces = "default.oom_observer", { "default.oom_observer" }
monitor.name, monitor.replaces, monitor.metrics_only = "default.memory_monitor", { "default.memory_monitor" }, true

return mp.policy({
  name = "default",
  use = { observer, monitor },

  grow = function(miss)
    local page = page_for(miss)
    if miss.plain then
      local shared = miss.attempt == 0 and miss.rounded < SEGMENT / 2
      return { segment = shared and (miss.small and SMALL_PAGE or SEGMENT) or miss.rounded, borrow = true }
    end
    if miss.attempt > 0 then return { page = page, unit = 1, stitch = 0, borrow = true, apart = true } end

    -- A page can be stitched or released only if all of it is idle, so new pages end where their block does. Smaller
    -- blocks share a page, and one that keeps growing by a little gets a whole one.
    local unit = miss.rounded - miss.open_end < page / 2 and page or SMALL_PAGE

    local peak = math.max(miss.peak_live, miss.live + miss.pending + miss.rounded)
    local new = math.ceil((miss.rounded - miss.open_end) / unit) * unit
    local waste = (miss.reserved + new) / peak - 1
    local within_slack = miss.pool == 0 and waste <= stitch_slack(miss, peak)
    local saves_little = new <= miss.rounded * LEAST_SAVING and waste <= MOST_SLACK
    local is_large = miss.rounded >= math.max(2 * PAGE, LEAST_STITCH)
    return {
      page = page,
      unit = unit,
      apart = true,
      borrow = waste > options.slack or miss.pool ~= 0,
      stitch = is_large and not (within_slack or saves_little) and LEAST_STITCH,
    }
  end,

  -- A waiting request could use idle pages of its own kind where they are, so those go last.
  gc = function(idle, why)
    local victims, usable = {}, {}
    for _, entry in ipairs(idle) do
      table.insert(why.request and entry.mapped and entry.small == why.request.small and usable or victims, entry)
    end
    return table.move(usable, 1, #usable, #victims + 1, victims)
  end,

  oom = function(oom)
    local tried = oom.tried
    if oom.rounded > math.min(oom.capacity, oom.limit or math.huge) then return "fail" end
    if oom.attempt == 1 then return "retry" end
    local hopeless = oom.pending > 0 and oom.rounded > oom.room -- Each of these would wait for a busy stream in vain.
    if not oom.capturing and not hopeless then
      if oom.pending > 0 and tried.wait == 0 then return "wait" end
      if oom.borrowable > 0 and tried.borrow < 4 then return "borrow" end
      if oom.releasable >= oom.shortfall and tried.collect == 0 then return "collect" end
      if tried.release == 0 and oom.pending + oom.idle > 0 then return "release" end
      if tried.release <= tried.host and oom.pending + oom.releasable > 0 then return "release" end
    end
    return tried.host == 0 and "host" or "fail"
  end,
})

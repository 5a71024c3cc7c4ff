-- spill: when all else has failed, backs what the device lacks with host memory. One long batch then makes a slow step,
-- and not a dead job: spill:budget=16GiB. By default the budget is this rank's share of half the free host memory.

local mp = require("moonpool")

local options = mp.options({
  budget = { type = "size" },
  headroom = { type = "size" }, -- what stays free for CUDA's kernels and handles: by default up to 512 MiB
})

---By device.
---@class moonpool.SpillRecord
---@field requests integer
---@field steps integer
---@field last_step integer The steps that had ended at the latest spill.
---@field ticks integer Since then.
---@field most integer
---@field known table<string, integer> By call site: up to how many bytes on the host there is nothing new to say.
---@type table<integer, moonpool.SpillRecord>
local records = {}
local has_warned = false

local MOST_SITES, STEPS_BETWEEN_LOOKS = 3, 16

---@param bytes number
---@return string
local function format(bytes)
  return bytes < mp.GiB and ("%.1f MiB"):format(bytes / mp.MiB) or ("%.2f GiB"):format(bytes / mp.GiB)
end

---@param device integer
---@param record moonpool.SpillRecord
local function name_what_stays(device, record)
  local named = 0
  for _, site in ipairs(mp.sites(device, "host")) do
    if site.size > (record.known[site.site] or 0) and named < MOST_SITES then
      local line = "spill: %s from %s is still in host memory on device %d, and is slow to use until it is freed."
      mp.log(line:format(format(site.size), site.site, device))
      record.known[site.site], named = 2 * site.size, named + 1
    end
  end
end

return mp.policy({
  name = "spill",
  host_budget = options.budget,
  headroom = options.headroom,
  tick = 60,

  grow = function(miss)
    if miss.plain and miss.pool == 0 and miss.reserved == 0 and not has_warned then
      has_warned = true
      mp.log(
        "spill: this job's memory must be plain, as under expandable_segments:False, and such memory cannot spill."
      )
    end
  end,

  -- The layers after this one try the other remedies. While a step is spilling they have just failed, so then only
  -- those that could recover enough are worth their time.
  oom = function(oom)
    local tried = oom.tried
    local exceeds_device = oom.rounded > math.min(oom.capacity, oom.limit or math.huge)
    if tried.spill > math.min(tried.host, 1) then return exceeds_device and tried.host == 0 and "host" or nil end
    if exceeds_device then return tried.release == 0 and "release" or "spill" end
    local can_recover = tried.release <= tried.host and oom.pending + oom.releasable > 0 and not oom.capturing
    if tried.host > 0 and not (can_recover and oom.rounded <= oom.room) then
      return can_recover and tried.release == 0 and "release" or "spill"
    end
    local record = records[oom.device]
    if oom.attempt == 1 or not record or oom.host_live == 0 or oom.capturing then return nil end
    if oom.pending > 0 and tried.wait == 0 then return "wait" end
    if oom.borrowable > 0 and tried.borrow == 0 then return "borrow" end
    return oom.releasable > 0 and tried.collect == 0 and "collect" or "spill"
  end,

  on_spill = function(spill)
    local record = records[spill.device]
    if not record then
      record = { requests = 0, steps = 0, last_step = -1, ticks = 0, most = 0, known = {} }
      records[spill.device] = record
      local line = "spill: device %d is full in step %d, so %s of a request for %s from %s is in host memory. The job "
        .. "goes on, more slowly, within a budget of %s."
      local sizes = { format(spill.spilled), format(spill.size), format(spill.host_budget) }
      mp.log(line:format(spill.device, spill.step + 1, sizes[1], sizes[2], spill.site, sizes[3]))
    end
    record.requests, record.steps = record.requests + 1, record.steps + (record.last_step < spill.step and 1 or 0)
    record.last_step, record.most = spill.step, math.max(record.most, spill.host_live)
    record.ticks = 0
  end,

  -- A batch may outlive its own step, but not the next. A job whose every step spills is looked at now and then.
  on_step = function(run)
    for device, record in pairs(records) do
      local is_due = run.step == record.last_step + 2
        or run.step == record.last_step + 1 and record.steps % STEPS_BETWEEN_LOOKS == 0
      if is_due and mp.memory(device).host_live > 0 then name_what_stays(device, record) end
    end
  end,

  -- A server has no steps, so there a block has stayed if it has outlived a whole minute without a spill.
  on_tick = function(tick)
    for device, record in pairs(records) do
      record.ticks = record.ticks + 1
      if tick.step == 0 and record.ticks == 2 and mp.memory(device).host_live > 0 then
        name_what_stays(device, record)
      end
    end
  end,

  on_exit = function(run)
    for _, device in ipairs(run.devices) do
      local record = records[device]
      if record then
        name_what_stays(device, record)
        local line = "spill: device %d spilled %d request%s in %d step%s, the last of them step %d. At most %s was "
          .. "live in host memory."
        local requests, steps = record.requests, record.steps
        local endings = { requests == 1 and "" or "s", steps == 1 and "" or "s" }
        mp.log(line:format(device, requests, endings[1], steps, endings[2], record.last_step + 1, format(record.most)))
      end
    end
  end,
})

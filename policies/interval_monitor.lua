-- interval_monitor: KempnerForge's figures, as a line every few steps or seconds, with the peak of each interval; and
-- one snapshot at a chosen step. Use it to watch a job in its log. The job's own peak statistics are left alone.

local mp = require("moonpool")

local options = mp.options({
  every = { type = "integer", min = 1 }, -- steps: 1, unless `seconds` is given
  seconds = { type = "number", min = 0.01, max = 1e6 },
  device = { type = "integer", min = 0 }, -- by default, the first in use
  snapshot_step = { type = "integer", min = 1 },
  folder = { type = "name", default = "memory_snapshots" },
})

if options.every and options.seconds then error("give every or seconds, and not both") end

local peak, began, warned = 0, 0, false

---@param run moonpool.Run
---@return integer?
local function watched_device(run)
  for _, device in ipairs(run.devices) do
    if device == (options.device or device) then return device end
  end
  if not warned then mp.log("interval_monitor: its device is not in use, so there is nothing to report") end
  warned = true
end

---@param run moonpool.Run
---@param device integer
---@param when string
local function report(run, device, when)
  local memory = mp.memory(device)
  local figures = {
    step = run.step,
    allocated_gb = mp.stats(device).allocated_bytes.all.current / mp.GiB,
    peak_gb = peak / mp.GiB,
    reserved_gb = memory.reserved / mp.GiB,
    total_gb = memory.capacity / mp.GiB,
    mem_utilization = peak / memory.capacity,
  }
  local line = "%s: GPU memory: %.2f GB allocated, %.2f GB peak, %.2f GB reserved, of %.2f GB (%.1f%%)"
  local percent = 100 * figures.mem_utilization
  mp.log(line:format(when, figures.allocated_gb, figures.peak_gb, figures.reserved_gb, figures.total_gb, percent))
  mp.metrics(figures)
  peak = 0
end

return mp.policy({
  name = "interval_monitor",
  tick = options.seconds,

  on_start = function(run)
    began = run.clock
  end,

  on_step = function(run)
    local device = watched_device(run)
    if not device then return end
    if run.step == options.snapshot_step then
      local snapshot = mp.snapshot(device)
      snapshot:save(
        options.folder .. "/snapshot_step_{step}_device_{device}.pickle",
        { overwrite = true, device = device }
      )
      snapshot:close()
    end
    if options.seconds then return end
    peak = math.max(peak, mp.memory(device).step_peak)
    if run.step % (options.every or 1) == 0 then report(run, device, ("step %d"):format(run.step)) end
  end,

  on_tick = options.seconds and function(tick)
    local device = tick.devices[1] and watched_device(tick)
    if not device then return end
    peak = tick.peaks[device] or 0
    report(tick, device, ("%.1f s"):format(tick.clock - began))
  end,

  on_exit = function(run)
    if run.step == 0 and run.devices[1] and not options.seconds then
      mp.log("interval_monitor: no step has ended. In a server, give it seconds=N.")
    end
  end,
})

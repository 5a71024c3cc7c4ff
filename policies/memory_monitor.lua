-- memory_monitor: Composer's memory/... metrics, every few steps or seconds, to a JSON Lines file and to the program.
-- Use it to plot memory beside the loss. It is part of default, with no file.

local mp = require("moonpool")

local options = mp.options({
  every = { type = "integer", min = 1 }, -- steps: 1, unless `seconds` is given
  seconds = { type = "number", min = 0.01, max = 1e6 }, -- with `every`, only while no step ends
  file = { type = "name", default = "{run_name}/memory_rank{rank}.jsonl" }, -- empty for none
})

local FAMILIES = {
  allocated = "allocated_bytes",
  active = "active_bytes",
  inactive = "inactive_split_bytes",
  reserved = "reserved_bytes",
}

---@param bytes number
---@return number? gigabytes Decimal, to five significant digits.
local function gigabytes(bytes)
  return tonumber(("%.5g"):format(bytes / 1e9))
end

local every = options.every or not options.seconds and 1
local warned, was_away, began, ticked_at_step = false, false, 0, 0

---@param run moonpool.Run
local function report(run)
  for _, device in ipairs(run.devices) do
    local stats = mp.stats(device)
    local metrics = {
      step = run.step,
      device = device,
      ["memory/alloc_retries"] = stats.num_alloc_retries,
      ["memory/alloc_requests"] = stats.allocation.all.allocated,
      ["memory/free_requests"] = stats.allocation.all.freed,
    }
    if not every then metrics.seconds = math.floor((run.clock - began) * 1000 + 0.5) / 1000 end
    for name, family in pairs(FAMILIES) do
      local bytes = stats[family].all
      metrics[("memory/current_%s_mem"):format(name)] = gigabytes(bytes.current)
      metrics[("memory/peak_%s_mem"):format(name)] = gigabytes(bytes.peak)
      metrics[("memory/%s_mem"):format(name)] = name == "allocated" and bytes.allocated or bytes.current
    end
    if stats.peak_host_live_bytes + stats.asleep_bytes > 0 or was_away then
      was_away = true
      metrics["memory/current_host_mem"] = gigabytes(stats.host_live_bytes)
      metrics["memory/peak_host_mem"] = gigabytes(stats.peak_host_live_bytes)
      metrics["memory/asleep_mem"], metrics["memory/spills"] = gigabytes(stats.asleep_bytes), stats.num_spills
    end
    mp.metrics(metrics)
    if options.file ~= "" then mp.append(options.file, metrics, device) end
  end
end

return mp.policy({
  name = "memory_monitor",
  replaces = { "default.memory_monitor" },
  tick = options.seconds,

  on_start = function(run)
    began, ticked_at_step = run.clock, run.step
  end,

  on_step = every and function(run)
    if run.step % every ~= 0 then return end
    if #run.devices == 0 and not warned and not options.seconds then
      warned = true
      mp.log("memory_monitor: no device is in use, so there is nothing to report")
    end
    report(run)
  end or nil,

  on_tick = options.seconds and function(tick)
    if not every or tick.step == ticked_at_step then report(tick) end
    ticked_at_step = tick.step
  end,

  on_exit = function(run)
    if run.step == 0 and run.devices[1] and not options.seconds then
      mp.log("memory_monitor: no step has ended. In a server, give it seconds=N.")
    end
  end,
})

-- memory_monitor: Composer's memory/... metrics, every few steps, to a JSON Lines file and to the program. Use it to
-- plot memory beside the loss.

local mp = require("moonpool")

local options = mp.options({
  every = { type = "integer", default = 1, min = 1 },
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

local warned, was_away = false, false

return mp.policy({
  name = "memory_monitor",

  on_step = function(run)
    if run.step % options.every ~= 0 then return end
    if #run.devices == 0 and not warned then
      warned = true
      mp.log("memory_monitor: no device is in use, so there is nothing to report")
    end
    for _, device in ipairs(run.devices) do
      local stats = mp.stats(device)
      local metrics = {
        step = run.step,
        device = device,
        ["memory/alloc_retries"] = stats.num_alloc_retries,
        ["memory/alloc_requests"] = stats.allocation.all.allocated,
        ["memory/free_requests"] = stats.allocation.all.freed,
      }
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
  end,
})

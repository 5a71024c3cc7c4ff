-- prometheus: keeps a file of each device's figures, for node_exporter's textfile collector. Use it to watch a server:
-- prometheus:file=/var/lib/node_exporter/moonpool.prom,seconds=15.

local mp = require("moonpool")

local options = mp.options({
  file = { type = "name", default = "{run_name}/moonpool.prom" },
  seconds = { default = 15, min = 0.01, max = 1e6 },
})

local POOLS = { "small", "large" }

---A name, a family of the statistics, and a sentence.
---@type [string, string, string][]
local BY_POOL = {
  { "requested_bytes", "requested_bytes", "Bytes that the job has asked for and not freed." },
  { "allocated_bytes", "allocated_bytes", "Bytes in live blocks." },
  { "active_bytes", "active_bytes", "Bytes in live blocks, and in freed ones that wait for another stream." },
  { "inactive_split_bytes", "inactive_split_bytes", "Idle bytes in segments that are partly in use." },
  { "reserved_bytes", "reserved_bytes", "Bytes that the allocator holds, with host pages and sleeping regions." },
  { "blocks", "allocation", "Live blocks." },
}

---The same, with a key of the statistics. A name that ends in _total is a counter's.
---@type [string, string, string][]
local BY_DEVICE = {
  { "capacity_bytes", "capacity_bytes", "All that the device has." },
  { "largest_free_block_bytes", "largest_free_block_bytes", "The largest idle block." },
  { "host_live_bytes", "host_live_bytes", "Live bytes in host pages." },
  { "asleep_bytes", "asleep_bytes", "Bytes in regions that are asleep." },
  { "ooms_total", "num_ooms", "Requests that ran out of memory." },
  { "alloc_retries_total", "num_alloc_retries", "Releases of the whole cache." },
  { "spills_total", "num_spills", "Requests that got host pages." },
  { "driver_calls_total", "driver_calls", "Calls to the driver." },
}

local ESCAPES = { ["\\"] = "\\\\", ['"'] = '\\"', ["\n"] = "\\n" }

local HAS_PID = options.file:find("{pid[:}]")

local rank = 0

---Ranks must not overwrite each other's file. The first keeps the name, since it may not know yet that it has company.
---@return string
local function file()
  if rank == 0 or HAS_PID or options.file:find("{[%a_]*rank[:}]") then return options.file end
  local stem, extension = options.file:match("^(.*)(%.%w+)$")
  return ("%s_rank%d%s"):format(stem or options.file, rank, extension or "")
end

---@param run moonpool.Run
---@param peaks table<integer, integer>
local function write(run, peaks)
  if run.rank < rank then return end -- Lightning takes its variables away again, and that name is another's.
  rank = run.rank
  local lines, stats = {}, {}
  local job = ('run="%s",rank="%d"'):format(run.run_name:gsub('[\\"\n]', ESCAPES), rank)
    .. (HAS_PID and mp.name(',pid="{pid}"') or "")

  ---@param name string
  ---@param help string
  ---@return fun(labels: string, value: number)
  local function family(name, help)
    local kind = name:find("_total$") and "counter" or "gauge"
    lines[#lines + 1] = ("# HELP moonpool_%s %s\n# TYPE moonpool_%s %s\n"):format(name, help, name, kind)
    return function(labels, value)
      lines[#lines + 1] = ("moonpool_%s{%s%s} %.0f\n"):format(name, job, labels, value)
    end
  end

  for _, device in ipairs(run.devices) do
    stats[device] = mp.stats(device)
  end
  for _, metric in ipairs(BY_POOL) do
    local add = family(metric[1], metric[3])
    for _, device in ipairs(run.devices) do
      for _, pool in ipairs(POOLS) do
        add((',device="%d",pool="%s"'):format(device, pool), stats[device][metric[2]][pool .. "_pool"].current)
      end
    end
  end
  for _, metric in ipairs(BY_DEVICE) do
    local add = family(metric[1], metric[3])
    for _, device in ipairs(run.devices) do
      add((',device="%d"'):format(device), stats[device][metric[2]])
    end
  end
  local add = family("peak_active_bytes", "The most active bytes since this file was last written.")
  for _, device in ipairs(run.devices) do
    add((',device="%d"'):format(device), peaks[device] or stats[device].active_bytes.all.current)
  end
  family("steps_total", "Steps that have ended.")("", run.step)
  mp.write(file(), table.concat(lines))
end

return mp.policy({
  name = "prometheus",
  tick = options.seconds,

  on_start = function()
    if not mp.writes_files() then mp.log("prometheus: no file is written, since MOONPOOL_OUT is none") end
  end,
  on_tick = function(tick)
    write(tick, tick.peaks)
  end,
  on_exit = function(run)
    write(run, {})
  end,
})

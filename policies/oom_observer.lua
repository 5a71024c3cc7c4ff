-- oom_observer: when memory runs out, leaves a snapshot, its plots and the policy's reports on disk. It is part of
-- default; use it yourself to give it options. Libraries catch OOMs on purpose, so only the first few dumps and
-- the latest are kept.

local mp = require("moonpool")

local NAME = "shipped.oom_observer"
local COMPOSERS_NAME = "rank{rank}_oom"

local options = mp.options({
  folder = { type = "name", default = "{run_name}/torch_traces" },
  filename = { type = "name", default = COMPOSERS_NAME },
  remote = { type = "name" },
  timeout = { type = "number", min = 0, max = 86400 }, -- seconds for each upload
  overwrite = false,
  require_empty = false,
  max_entries = { type = "integer", default = 100000, min = 0, max = 2 ^ 40 },
  reports = { type = "string" }, -- names with commas between; by default all
  burst = { type = "integer", default = 3, min = 1 }, -- the first dumps, which stay
  interval = { default = 60, min = 0 }, -- the least seconds between the reports, uploads and log lines of later ones
  wait = true, -- hold the error back until the snapshot is on disk
})

if options.require_empty and mp.has_files(options.folder) then
  error(("%s is not empty, and require_empty is set"):format(mp.name(options.folder)))
end

local reports = options.reports and {}
for name in (options.reports or ""):gmatch("[^,%s]+") do
  table.insert(reports --[[@as table]], name)
end

local count, logged_clock = 0, -math.huge

---@param device integer
---@param is_latest boolean
local function dump(device, is_latest)
  -- The Python package sets this once Composer's own observer is attached, which would write over the usual names.
  local is_composers = options.filename == COMPOSERS_NAME and mp.env("_MOONPOOL_BESIDE_COMPOSER")
  local filename = options.filename .. (is_composers and "_moonpool" or "")
  local snapshot = mp.snapshot(device)
  snapshot:dump((options.folder == "" and "." or options.folder) .. "/" .. filename, {
    when = not options.wait and "soon" or nil,
    urgent = options.wait,
    latest = is_latest,
    device = is_latest and device or nil, -- With eight, a caught OOM would cost eight times as much.
    interval_s = options.interval,
    reports = reports,
    remote = options.remote,
    timeout_s = options.timeout,
    overwrite = options.overwrite,
    max_entries = options.max_entries,
  })
  snapshot:close()
end

return mp.policy({
  name = NAME,
  replaces = { "default.oom_observer", NAME }, -- An OOM is dumped once.

  reports = {
    ["trace_plot.html"] = mp.reports.trace_plot,
    ["segment_plot.html"] = mp.reports.segment_plot,
    ["segment_flamegraph.svg"] = mp.reports.segment_flamegraph,
    ["memory_flamegraph.svg"] = mp.reports.memory_flamegraph,
  },

  on_oom = function(oom)
    if not mp.writes_files() then return end
    count = count + 1
    if count <= options.burst or oom.clock - logged_clock >= options.interval then
      logged_clock = oom.clock
      mp.log(oom.message)
    end
    dump(oom.device, count > options.burst)
  end,
})

-- oom_observer: when memory runs out, leaves a snapshot, its plots and the policy's reports on disk. It is part of
-- default; use it yourself to give it options. Libraries catch OOMs on purpose, so dumps are rate-limited.

local mp = require("moonpool")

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
  burst = { type = "integer", default = 3, min = 1 },
  interval = { default = 60, min = 0 }, -- seconds for each dump after the burst
  wait = false, -- hold the error back until the snapshot is on disk
})

if options.require_empty and mp.has_files(options.folder) then
  error(("%s is not empty, and require_empty is set"):format(mp.name(options.folder)))
end

local reports = options.reports and {}
for name in (options.reports or ""):gmatch("[^,%s]+") do
  table.insert(reports --[[@as table]], name)
end

local allowance, last_clock = options.burst, nil

---@param device integer
---@param when "soon"|"exit"
local function dump(device, when)
  -- The Python package sets this once Composer's own observer is attached, which would write over the usual names.
  local is_composers = options.filename == COMPOSERS_NAME and mp.env("_MOONPOOL_BESIDE_COMPOSER")
  local filename = options.filename .. (is_composers and "_moonpool" or "")
  local snapshot = mp.snapshot(device)
  snapshot:dump((options.folder == "" and "." or options.folder) .. "/" .. filename, {
    when = when,
    urgent = options.wait,
    reports = reports,
    remote = options.remote,
    timeout_s = options.timeout,
    overwrite = options.overwrite,
    max_entries = options.max_entries,
  })
  snapshot:close()
end

return mp.policy({
  name = "oom_observer",

  reports = {
    ["trace_plot.html"] = mp.reports.trace_plot,
    ["segment_plot.html"] = mp.reports.segment_plot,
    ["segment_flamegraph.svg"] = mp.reports.segment_flamegraph,
    ["memory_flamegraph.svg"] = mp.reports.memory_flamegraph,
  },

  on_oom = function(oom)
    if not mp.writes_files() then return end
    local earned = options.interval == 0 and 1 or (oom.clock - (last_clock or oom.clock)) / options.interval
    allowance, last_clock = math.min(options.burst, allowance + earned), oom.clock
    if allowance < 1 then return dump(oom.device, "exit") end -- The job may die of this one.
    allowance = allowance - 1
    mp.log(oom.message)
    dump(oom.device, "soon")
  end,
})

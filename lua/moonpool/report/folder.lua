-- Writes the four plots of a snapshot, under Composer's names.

local failure = require("moonpool.failure")
local files = require("moonpool.files")
local flamegraph = require("moonpool.report.flamegraph")
local plots = require("moonpool.report.plots")
local store = require("moonpool.store")

local folder = {}

local NAMES = { "trace_plot.html", "segment_plot.html", "segment_flamegraph.svg", "memory_flamegraph.svg" }

---@param snap moonpool.Snapshot
---@param path string
---@return string[]
local function paths_in(snap, path)
  local stem = snap.path:match("[^/]*$"):gsub("%.gz$", ""):gsub("%.%a+$", ""):gsub("_snapshot$", "")
  local paths = {}
  for index, name in ipairs(NAMES) do
    paths[index] = ("%s/%s_%s"):format(path == "" and "." or path:gsub("/+$", ""), stem:gsub("^%.", "_"), name)
  end
  return paths
end

---The first of the four that exists.
---@param snap moonpool.Snapshot
---@param path string
---@return string?
function folder.clash(snap, path)
  for _, file in ipairs(paths_in(snap, path)) do
    if files.exists(file) then return file end
  end
end

---Raises a failure if a file cannot be written.
---@param snap moonpool.Snapshot
---@param d moonpool.Diagnosis
---@param path string
---@param overwrite boolean?
---@return string[] paths
function folder.write(snap, d, path, overwrite)
  local paths = paths_in(snap, path)
  for index, make in ipairs({ plots.trace, plots.segments, flamegraph.by_segment, flamegraph.by_state }) do
    local written, problem = store.write(paths[index], make(snap, d), overwrite)
    if not written then failure.raise("%s", problem) end
  end
  return paths
end

return folder

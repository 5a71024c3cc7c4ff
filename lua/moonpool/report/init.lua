-- The reports that are built in: each is a function from a snapshot to a file's text. Its code loads on first use.

local reports = {}

---@param snap any
---@return moonpool.Snapshot
local function checked(snap)
  if type(snap) ~= "table" or not snap.by_device then
    error("a report is made from the snapshot that it is given", 0)
  end
  return snap
end

---@type table<moonpool.Snapshot, moonpool.Diagnosis>
local diagnoses = setmetatable({}, { __mode = "kv" })

---A dump has several reports of one snapshot.
---@param snap any
---@return moonpool.Diagnosis
local function diagnosis_of(snap)
  local d = diagnoses[checked(snap)] or require("moonpool.why.diagnosis").of(snap)
  diagnoses[snap] = d
  return d
end

---@param snap moonpool.Snapshot
---@return string
function reports.why(snap)
  return require("moonpool.report.why").text(diagnosis_of(snap))
end

---@param snap moonpool.Snapshot
---@return string
function reports.summary(snap)
  return require("moonpool.report.summary").text(checked(snap))
end

---@param snap moonpool.Snapshot
---@return string
function reports.trace(snap)
  return require("moonpool.report.listing").text(checked(snap))
end

---@param snap moonpool.Snapshot
---@return string
function reports.trace_plot(snap)
  return require("moonpool.report.plots").trace(snap, diagnosis_of(snap))
end

---@param snap moonpool.Snapshot
---@return string
function reports.segment_plot(snap)
  return require("moonpool.report.plots").segments(snap, diagnosis_of(snap))
end

---@param snap moonpool.Snapshot
---@return string
function reports.segment_flamegraph(snap)
  return require("moonpool.report.flamegraph").by_segment(snap, diagnosis_of(snap))
end

---@param snap moonpool.Snapshot
---@return string
function reports.memory_flamegraph(snap)
  return require("moonpool.report.flamegraph").by_state(snap, diagnosis_of(snap))
end

return reports

-- `summary`: a snapshot's totals, and a map of each segment.

local grid = require("moonpool.grid")
local size = require("moonpool.size")
local stacks = require("moonpool.snapshot.stacks")
local text = require("moonpool.text")
local why = require("moonpool.report.why")

local summary = {}

local MAP_WIDTH, LEAST_MAP_WIDTH, MAP_COLUMN, LISTED = 48, 8, 5, 8
local LEGEND = "#= live  ~ pending  . idle"
local FIGURES = "reserved_bytes allocated_bytes requested_bytes pending_bytes idle_bytes internal_waste_bytes "
  .. "external_waste_bytes host_live_bytes asleep_bytes segments blocks events ooms"

---@return table<string, any>
local function zeros()
  local totals = {}
  for name in FIGURES:gmatch("%S+") do
    totals[name] = 0
  end
  return totals
end

---Internal waste is inside blocks. External waste is idle, in segments that cannot go back because of their others.
---@param segment moonpool.Segment
---@param t table<string, integer>
---@return table<string, integer> t
local function add_segment(segment, t)
  t.reserved_bytes, t.segments = t.reserved_bytes + segment.size, t.segments + 1
  for _, block in ipairs(segment.blocks) do
    t.host_live_bytes = t.host_live_bytes + (not block.asleep and block.host_bytes or 0)
    t.asleep_bytes = t.asleep_bytes + (block.asleep and block.size or 0)
    if block.state == "idle" then
      t.idle_bytes = t.idle_bytes + block.size
      t.external_waste_bytes = t.external_waste_bytes + (#segment.blocks > 1 and block.size or 0)
    elseif block.state == "pending" then
      t.pending_bytes = t.pending_bytes + block.size
    else
      t.allocated_bytes, t.requested_bytes = t.allocated_bytes + block.size, t.requested_bytes + block.requested
      t.internal_waste_bytes, t.blocks = t.internal_waste_bytes + block.size - block.requested, t.blocks + 1
    end
  end
  return t
end

---@param snap moonpool.Snapshot
---@param device integer
---@param totals table<string, any>
---@return table<string, any> totals
local function add_device(snap, device, totals)
  for _, segment in ipairs(snap:segments_of(device)) do
    add_segment(segment, totals)
  end
  local trace, ooms = snap:trace(device), 0
  for _, action in ipairs(trace:column("action")) do
    if action == "oom" then ooms = ooms + 1 end
  end
  if ooms == 0 and snap.own[device] and snap.own[device].last_oom then ooms = 1 end -- The trace has lost it.
  totals.events, totals.ooms = totals.events + trace.count, totals.ooms + ooms
  return totals
end

---@param ... moonpool.Segment[]
---@return moonpool.Site[]
local function sites_of(...)
  local live = {}
  for _, segments in ipairs({ ... }) do
    for _, segment in ipairs(segments) do
      for _, block in ipairs(segment.blocks) do
        live[#live + 1] = block.state == "live" and block or nil
      end
    end
  end
  return stacks.by_site(live)
end

---@param snap moonpool.Snapshot
---@return table<string, any>? totals Nil if the file has no pinned host memory.
local function pinned_totals(snap)
  local totals = zeros()
  for _, segment in ipairs(snap.pinned_segments or {}) do
    add_segment(segment, totals)
  end
  totals.host_live_bytes, totals.asleep_bytes, totals.events, totals.ooms = nil, nil, nil, nil
  return totals.segments > 0 and totals or nil
end

---For JSON.
---@param snap moonpool.Snapshot
---@param device integer? By default, all.
---@return table<string, any>
function summary.data(snap, device)
  local totals, devices, counted = zeros(), snap:choose_devices(device), {}
  local segments = {}
  totals.devices, totals.pinned = {}, pinned_totals(snap)
  for index, number in ipairs(devices) do
    local one = add_device(snap, number, zeros())
    for name, value in pairs(one) do
      totals[name] = totals[name] + value
    end
    one.device, totals.devices[index], counted[number] = number, one, true
    segments[index] = snap:segments_of(number)
  end
  totals.sites = why.sites_data(sites_of(unpack(segments)), LISTED)
  for number, trace in pairs(device and {} or snap.traces) do
    if not counted[number] then totals.events = totals.events + trace.count end
  end
  return totals
end

---Each cell shows the block that has most of it. Live blocks take turns with two marks, so that their edges show.
---@param segment moonpool.Segment
---@param map_width integer
---@return string
local function map(segment, map_width)
  local cells, shares, cell_bytes, live_count = {}, {}, segment.size / map_width, 0
  for _, block in ipairs(segment.size > 0 and segment.blocks or {}) do
    live_count = live_count + (block.state == "live" and 1 or 0)
    local mark = block.state == "idle" and "." or block.state == "pending" and "~" or live_count % 2 == 1 and "#" or "="
    local from, to =
      (block.address - segment.address) / cell_bytes, (block.address + block.size - segment.address) / cell_bytes
    for cell = math.floor(from) + 1, math.min(math.ceil(to), map_width) do
      local share = math.min(to, cell) - math.max(from, cell - 1)
      -- However small, a block that keeps a segment from going back is shown.
      if block.state ~= "idle" and share > 1e-9 then share = share + 1 end
      if share > (shares[cell] or -1) then
        cells[cell], shares[cell] = mark, share
      end
    end
  end
  return table.concat(cells)
end

---@param segments moonpool.Segment[]
---@param width integer?
---@return string
local function segments_table(segments, width)
  local rows = { { "address", "size", "stream", "pool", "", "internal", "external" } }
  for _, segment in ipairs(segments) do
    local totals = add_segment(segment, zeros())
    rows[#rows + 1] = {
      size.hex(segment.address),
      size.format(segment.size),
      size.hex(segment.stream),
      segment.pool == 0 and "-" or ("%.0f"):format(segment.pool),
      "",
      size.format(totals.internal_waste_bytes),
      size.format(totals.external_waste_bytes),
    }
  end
  local map_width = width and math.max(LEAST_MAP_WIDTH, math.min(MAP_WIDTH, grid.room_beside(rows, width))) or MAP_WIDTH
  for index, segment in ipairs(segments) do
    rows[index + 1][MAP_COLUMN] = map(segment, map_width)
  end
  rows[1][MAP_COLUMN] = map_width >= #LEGEND and LEGEND or "map"
  return (map_width < #LEGEND and "In a map: " .. LEGEND .. "\n" or "") .. grid.format(rows, "lrrrlr", width)
end

---@param totals table<string, any>
---@param width integer?
---@return string
local function totals_table(totals, width)
  local rows = {}
  for index, row in ipairs({
    { "reserved", totals.reserved_bytes, size.counted(totals.segments, "segment") },
    { "allocated", totals.allocated_bytes, size.counted(totals.blocks, "block") },
    { "pending", totals.pending_bytes, "freed, and waiting for other streams" },
    { "idle", totals.idle_bytes, "" },
    { "internal waste", totals.internal_waste_bytes, "allocated beyond what was asked for" },
    { "external waste", totals.external_waste_bytes, "idle in segments that are partly in use" },
  }) do
    rows[index] = { "", row[1], size.format(row[2]), row[3] }
  end
  for _, row in ipairs({
    { "in host memory", totals.host_live_bytes, "of what is allocated" },
    { "asleep", totals.asleep_bytes, "of what is reserved" },
  }) do
    rows[#rows + 1] = (row[2] or 0) > 0 and { "", row[1], size.format(row[2]), row[3] } or nil
  end
  return grid.format(rows, "llrl", width)
end

---@param snap moonpool.Snapshot
---@param device integer?
---@param width integer?
---@return string
function summary.text(snap, device, width)
  local sections, totals = {}, summary.data(snap, device)
  for _, one in ipairs(totals.devices) do
    local segments = snap:segments_of(one.device)
    local sites = sites_of(segments)
    local title = "Device %d, with %s and %s\n"
    sections[#sections + 1] = title:format(one.device, size.counted(one.events, "event"), size.counted(one.ooms, "OOM"))
      .. totals_table(one, width)
    if sites[1] then
      sections[#sections + 1] = "Call sites that hold the most\n" .. why.sites_table(sites, LISTED, width)
    end
    if segments[1] then sections[#sections + 1] = segments_table(segments, width) end
  end
  if #totals.devices ~= 1 then table.insert(sections, 1, "All devices\n" .. totals_table(totals, width)) end
  if totals.pinned then
    local sites = sites_of(snap.pinned_segments)
    sections[#sections + 1] = "Pinned host memory\n" .. totals_table(totals.pinned, width)
    sections[#sections + 1] = sites[1] and "Call sites that pin the most\n" .. why.sites_table(sites, LISTED, width)
  end
  return text.one_line(snap.path) .. "\n\n" .. table.concat(sections, "\n\n") .. "\n"
end

return summary

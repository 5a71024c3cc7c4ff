-- What a recorded job asked of its allocator, without the old allocator's choices.

local failure = require("moonpool.failure")
local implied = require("moonpool.replay.implied")
local parts = require("moonpool.why.parts")
local ranges = require("moonpool.snapshot.ranges")
local size = require("moonpool.size")
local strict = require("moonpool.strict")
local suggest = require("moonpool.suggest")
local traces = require("moonpool.snapshot.trace")

local demand = {}

---Operation i is the call marks[i] if slots[i] is 0. Otherwise it fills that slot with sizes[i] bytes,
---or frees it if that is 0.
---@class moonpool.Demand
---@field device integer
---@field count integer
---@field slots integer[]
---@field sizes integer[]
---@field streams integer[]
---@field marks table<integer, {kind: string, value: any, no_split: boolean?, lend_on_oom: boolean?, mapped: boolean?}>
---A request has `labels` where the file gives them.
---@field labels table<integer, {pool: integer?, tag: string?, region: string?, stream: integer?}>
---@field mark_count integer
---@field peak_live integer Without what is asleep.
---@field oom moonpool.RecordedOom? The last one.
---@field has_trace boolean
---@field sleeps boolean? A region does.
---@field assumptions string[]

---@class moonpool.RecordedOom
---@field elusive boolean? Set by `tune` if the job's own allocator does not repeat it, so that a fit proves nothing.
---@field rest_bytes integer? Set by `tune`: what the step would have gone on to need.
---@field is_open_ended boolean? Set by `tune`: the job would have gone on to need more, and nothing shows how much.
---@field after integer The number of operations before it.
---@field size integer
---@field stream integer
---@field labels table?
---@field capacity integer? What the job had reserved then, and what was free.

local FREES, RESERVED_SIGNS = traces.FREES, traces.RESERVED_SIGNS
local OTHER_ACTIONS = { annotate = true, free_requested = true, snapshot = true }

---The blocks that were live when the trace began, by address, found by undoing it from the final segments.
---@param segments moonpool.Segment[]
---@param trace moonpool.Trace
---@return {addr: integer, size: integer, stream: integer, pool: integer?, region: string?}[]
local function live_before(segments, trace)
  local live = {}
  for _, segment in ipairs(segments) do
    for _, block in ipairs(segment.blocks) do
      if block.state ~= "idle" then
        live[block.address] = {
          addr = block.address,
          size = block.requested,
          stream = segment.stream,
          pool = segment.pool,
          region = block.region,
        }
      end
    end
  end
  local action, addr = trace:column("action"), trace:column("addr")
  for index = trace.count, 1, -1 do
    if action[index] == "alloc" or FREES[action[index]] then live[addr[index]] = FREES[action[index]] and index end
  end
  local blocks = {}
  for _, block in pairs(live) do
    blocks[#blocks + 1] = type(block) == "number" and trace:entry(block) or block
  end
  table.sort(blocks, function(a, b)
    return a.addr < b.addr
  end)
  return blocks
end

---Streams keep their handles, except those that CUDA gives a special meaning, and those that are no handle at all.
---@return fun(stream: integer): integer
function demand.stream_namer()
  local names, count = {}, 0
  return function(stream)
    if stream == 0 or stream > 2 and stream < 2 ^ 51 then return stream end
    if not names[stream] then
      count = count + 1
      names[stream] = 2 ^ 51 + count
    end
    return names[stream]
  end
end

local NONE = {}

---@param marks moonpool.Mark[]
---@return table<integer, moonpool.Mark[]> calls_at
---@return table<integer, table> labels_at
local function sort_marks(marks)
  local calls_at, labels_at = {}, {}
  for _, mark in ipairs(marks) do
    if mark.kind == "pool" or mark.kind == "tag" or mark.kind == "region" then
      labels_at[mark.at] = labels_at[mark.at] or {}
      labels_at[mark.at][mark.kind] = mark.value
    elseif mark.kind ~= "alias" and mark.kind ~= "record_stream" and mark.kind ~= "oom" and mark.kind ~= "on_host" then
      calls_at[mark.at] = calls_at[mark.at] or {}
      table.insert(calls_at[mark.at], mark)
    end
  end
  return calls_at, labels_at
end

local LARGEST_SMALL = size.MiB

---A private pool keeps what it once needed. Each of its segments from before the trace is asked for and freed.
---@param extents moonpool.Extent[]
---@return {addr: integer, size: integer, stream: integer, pool: integer, mapped: boolean}[]
local function pool_fillers(extents)
  local fillers = {}
  for _, extent in ipairs(extents) do
    local unit = extent.small and extent.size <= size.GiB and LARGEST_SMALL or extent.size
    for offset = 0, extent.born == 0 and (extent.pool or 0) ~= 0 and extent.size - 1 or -1, unit do
      fillers[#fillers + 1] = {
        addr = extent.address + offset,
        size = unit,
        stream = extent.stream,
        pool = extent.pool,
        mapped = extent.mapped,
      }
    end
  end
  return fillers
end

---The regions that were asleep as the trace began need never have been awake beside the rest, so they come first.
---@param blocks {region: string?}[]
---@param naps table<string, {from: integer}[]>
---@return table[] groups Lists of blocks, each with its `region` if that then sleeps.
local function in_order_of_sleep(blocks, naps)
  local groups, by_region, awake = {}, {}, {}
  for _, region in ipairs(suggest.names(naps)) do
    by_region[region] = naps[region][1].from == 0 and { region = region } or nil
    groups[#groups + 1] = by_region[region]
  end
  for _, block in ipairs(blocks) do
    table.insert(by_region[block.region] or awake, block)
  end
  groups[#groups + 1] = awake
  return groups
end

---The trace counts host pages and sleeping regions as reserved.
---@param own moonpool.OwnDevice
---@param request_bytes integer
---@param by_trace integer
---@return integer
local function room_at_oom(own, request_bytes, by_trace)
  local last = own.last_oom or {}
  if last.size ~= request_bytes or not (last.host_live or last.asleep_live or own.regions) then
    return math.min(by_trace, own.capacity)
  end
  return last.free + parts.reserved(last)
end

---@param self moonpool.Demand
---@param snap moonpool.Snapshot
---@param marks moonpool.Mark[]
---@param has_pools boolean
---@return integer blocks_before
---@return integer operations_before
local function fill(self, snap, marks, has_pools)
  local segments, trace, own = snap:segments_of(self.device), snap:trace(self.device), snap.own[self.device]
  local slot_at, held, spare, slot_count, live = {}, {}, {}, 0, 0
  local stream_of, region_of, in_region, asleep = demand.stream_namer(), {}, {}, {}

  local function add(slot, bytes, stream)
    self.count = self.count + 1
    self.slots[self.count], self.sizes[self.count], self.streams[self.count] = slot, bytes, stream
    local change, region = bytes - (held[slot] or 0), region_of[slot]
    if region then in_region[region] = (in_region[region] or 0) + change end
    live = live + (asleep[region] and 0 or change)
    held[slot], self.peak_live = bytes, math.max(self.peak_live, live)
  end
  local function free(address)
    local slot = slot_at[address]
    if not slot then return end
    slot_at[address], spare[#spare + 1] = nil, slot
    add(slot, 0, 0)
  end
  local function alloc(block, labels)
    free(block.addr)
    if block.size == 0 then return end
    if #spare == 0 then slot_count = slot_count + 1 end
    slot_at[block.addr] = table.remove(spare) or slot_count
    region_of[slot_at[block.addr]] = labels and labels.region
    add(slot_at[block.addr], block.size, stream_of(block.stream))
    self.labels[self.count] = labels
  end
  local function call(mark, labels)
    self.mark_count = self.mark_count + 1
    if mark.kind == (asleep[mark.value] and "wake" or "sleep") then
      live = live + (asleep[mark.value] and 1 or -1) * (in_region[mark.value] or 0)
      asleep[mark.value], self.sleeps = not asleep[mark.value], true
    end
    add(0, 0, 0)
    self.marks[self.count], self.labels[self.count] = mark, labels
  end
  local next_step = 1
  local function step_until(time_us)
    while (snap.step_times[next_step] or math.huge) < time_us do
      next_step = next_step + 1
      call({ kind = "step" })
    end
  end
  local calls_at, labels_at = sort_marks(marks)

  local fillers, homes, known = has_pools and pool_fillers(snap:lifetimes(self.device).extents) or {}, ranges.new(), {}
  local region_of_pool = {}
  for _, segment in ipairs(segments) do
    region_of_pool[segment.pool] = segment.pool ~= 0 and segment.blocks[1] and segment.blocks[1].region or nil
  end
  if fillers[1] then call({ kind = "capture_begin" }) end
  for _, filler in ipairs(fillers) do
    if not known[filler.pool] then
      call({ kind = "pool_retain", value = filler.pool })
      call({ kind = "pool_configure", value = filler.pool, mapped = filler.mapped or not own })
    end
    known[filler.pool] = true
    homes:add({ address = filler.addr, size = filler.size, pool = filler.pool })
    alloc(filler, { pool = filler.pool, region = region_of_pool[filler.pool] })
  end
  for _, filler in ipairs(fillers) do
    free(filler.addr)
  end
  if fillers[1] then
    call({ kind = "capture_end" })
    call({ kind = "reset_peak" })
  end
  local blocks_before = live_before(segments, trace)
  self.peak_live = 0
  for _, group in ipairs(in_order_of_sleep(blocks_before, own and snap:lifetimes(self.device).away.naps or {})) do
    for _, block in ipairs(group) do
      local home = homes:at(block.addr)
      alloc(block, (home or block.region) and { pool = home and home.pool, region = block.region })
    end
    if group.region then call({ kind = "sleep", value = group.region }) end
  end
  local operations_before, reserved, unknown = self.count - self.mark_count, nil, nil
  local action, addr, sizes = trace:column("action"), trace:column("addr"), trace:column("size")
  local streams, times = trace:column("stream"), trace:column("time_us")
  for index = 1, trace.count do
    local event = { action = action[index], addr = addr[index], size = sizes[index], stream = streams[index] }
    if type(times[index]) == "number" then step_until(times[index]) end
    for _, mark in ipairs(calls_at[index - 1] or NONE) do
      call(mark)
    end
    if event.action == "alloc" then
      alloc(event, labels_at[index - 1])
    elseif FREES[event.action] then
      free(event.addr)
    elseif event.action == "oom" then
      self.oom = { after = self.count, size = event.size, stream = stream_of(event.stream) }
      local spare_bytes = trace:column("device_free")[index]
      reserved = reserved or implied.reserved(snap, self.device)
      self.oom.labels = labels_at[index - 1]
      self.oom.capacity = type(spare_bytes) == "number" and math.max(reserved[index], 0) + spare_bytes or nil
      if own and self.oom.capacity then self.oom.capacity = room_at_oom(own, event.size, self.oom.capacity) end
      if own then call({ kind = "oom", value = self.oom }) end
    elseif not (OTHER_ACTIONS[event.action] or RESERVED_SIGNS[event.action]) then
      unknown = event.action
    end
  end
  for _, mark in ipairs(calls_at[trace.count] or NONE) do
    call(mark)
  end
  if unknown then
    table.insert(
      self.assumptions,
      ("Entries with an unknown action, such as %s, are ignored."):format(strict.show(unknown))
    )
  end
  if trace.count > 0 then step_until(math.huge) end
  return #blocks_before, operations_before
end

---@param self moonpool.Demand
---@param blocks_before integer
---@param operations_before integer
local function note_start(self, blocks_before, operations_before)
  local notes, blocks = self.assumptions, size.commas(blocks_before)
  self.has_trace = self.count - self.mark_count > operations_before
  if not self.has_trace then
    local note = "There is no trace of allocations, so the %s live blocks are replayed in address order."
    notes[#notes + 1] = note:format(blocks)
  elseif blocks_before > 0 then
    notes[#notes + 1] = ("%s blocks were live before the trace began; they come first, in address order."):format(
      blocks
    )
  end
end

---@param self moonpool.Demand
---@param guesses_pools boolean
local function note_gaps(self, guesses_pools)
  local notes = self.assumptions
  if guesses_pools then
    notes[#notes + 1] = "The job used private pools (e.g., CUDA Graphs), which are found by their addresses. One "
      .. "that was released before the snapshot is replayed as part of the default pool."
  end
  for index = 2, self.count do
    if self.sizes[index] > 0 and self.streams[index] ~= self.streams[1] then
      notes[#notes + 1] = "The file does not show record_stream, so each block lives until its free completed."
      break
    end
  end
end

---@param snap moonpool.Snapshot
---@param device integer
---@param with_flushes boolean?
---@return moonpool.Demand
local function of_device(snap, device, with_flushes)
  local own, has_pools = snap.own[device], implied.has_pools(snap, device)
  local marks = own and own.marks or (has_pools or with_flushes) and implied.marks(snap, device) or {}
  ---@type moonpool.Demand
  local self = {
    device = device,
    count = 0,
    slots = {},
    sizes = {},
    streams = {},
    marks = {},
    labels = {},
    mark_count = 0,
    peak_live = 0,
    has_trace = false,
    assumptions = {},
  }
  note_start(self, fill(self, snap, marks, has_pools))
  if self.sleeps then
    table.insert(self.assumptions, "PyTorch's allocator cannot sleep, so under `pytorch` the job's regions stay awake.")
  end
  if not own then note_gaps(self, has_pools and not next(snap:trace(device):column("pool_id"))) end
  return self
end

---The devices that have a segment or an event, the longest trace first.
---@param snap moonpool.Snapshot
---@return integer[]
local function used_devices(snap)
  local devices = snap:devices()
  table.sort(devices, function(a, b)
    local longer = snap:trace(a).count - snap:trace(b).count
    return longer > 0 or longer == 0 and a < b
  end)
  return devices
end

---Raises a failure if there is nothing to replay.
---@param snap moonpool.Snapshot
---@param device integer? By default, the one with the longest trace that allocates anything.
---@param with_flushes boolean? Empty the cache where the job did. Otherwise only a job with private pools does so.
---@return moonpool.Demand
function demand.of(snap, device, with_flushes)
  local devices = used_devices(snap)
  for _, candidate in ipairs(device and { device } or devices) do
    local found = of_device(snap, candidate, with_flushes)
    if found.peak_live > 0 or found.oom then return found end
  end
  if not device or #devices == 0 then
    failure.raise("%s: it has no allocation and no live block to replay", snap.path)
  end
  table.sort(devices)
  local choice = table.concat(devices, ", ")
  return failure.raise("%s: device %d has nothing to replay; the file has device %s", snap.path, device, choice)
end

return demand

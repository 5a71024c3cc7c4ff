-- Checks PyTorch's tree, and reads every generation of it into the same tables.

local away = require("moonpool.snapshot.away")
local cjson = require("cjson")
local export = require("moonpool.snapshot.export")
local code = require("moonpool.snapshot.code")
local failure = require("moonpool.failure")
local kinds = require("moonpool.snapshot.kinds")
local ranges = require("moonpool.snapshot.ranges")
local stacks = require("moonpool.snapshot.stacks")
local strict = require("moonpool.strict")
local traces = require("moonpool.snapshot.trace")

local read = {}

local STATES = {
  active_allocated = "live",
  active_pending_free = "pending",
  active_awaiting_free = "pending",
  inactive = "idle",
}

local NAMING_MARKS = { phase = true, tag = true, region = true, sleep = true, wake = true }

local OOM_FIGURES = "size stream pool free limit time_us "
  .. "live rounding pending split other_streams private_pools releasable"
local ADDRESSED = "alloc annotate free free_completed segment_alloc segment_free segment_map segment_unmap"

---The actions that need a size, and whether they need an address too.
local SIZED_ACTIONS = { oom = false }
for action in ADDRESSED:gmatch("%S+") do
  SIZED_ACTIONS[action] = true
end

---@param value any
---@return boolean
local function is_absent(value)
  return value == nil or value == cjson.null
end

---@param value any
---@return string
local function show(value)
  return is_absent(value) and "missing" or strict.show(value)
end

---@param value any
---@param what string
---@return any[]
local function list(value, what)
  if type(value) ~= "table" or (value[1] == nil and next(value) ~= nil) then
    failure.raise("%s should be a list, and is %s", what, show(value))
  end
  return value
end

---@param value any
---@param what string
---@param index integer
---@return table
local function dict(value, what, index)
  if type(value) ~= "table" then failure.raise("%s %d should be a dict, and is %s", what, index - 1, show(value)) end
  return value
end

---@param value any
---@param key string
---@param default integer?
---@param what string
---@param index integer
---@return integer
local function whole_value(value, key, default, what, index)
  -- A stream is only a name, so it may be any number.
  if type(value) == "number" and value % 1 == 0 and (key == "stream" or value >= 0 and value <= 2 ^ 53) then
    return value
  end
  if default and is_absent(value) then return default end
  if type(value) == "number" and value > 2 ^ 53 then
    failure.raise('"%s" of %s %d is over 2^53, the most that moonpool reads exactly', key, what, index - 1)
  end
  return failure.raise('"%s" of %s %d should be a whole number, and is %s', key, what, index - 1, show(value))
end

---@param owner table
---@param key string
---@param default integer?
---@param what string
---@param index integer
---@return integer
local function whole(owner, key, default, what, index)
  return whole_value(owner[key], key, default, what, index)
end

---@param raw table
---@param index integer
---@param kind "segment"|"host segment"
---@return moonpool.Segment
local function read_segment(raw, index, kind)
  ---@type moonpool.Segment
  local segment = {
    device = kind == "segment" and whole(raw, "device", 0, kind, index) or -1,
    address = whole(raw, "address", nil, kind, index),
    size = 0,
    stream = whole(raw, "stream", 0, kind, index),
    pool = kinds.pool_number(raw.segment_pool_id) or 0,
    mapped = raw.is_expandable == true,
    small = raw.segment_type == "small",
    blocks = {},
  }
  local what = ("%s %d, block"):format(kind, index - 1)
  for at, block in ipairs(list(raw.blocks, ('"blocks" of %s %d'):format(kind, index - 1))) do
    local size = whole(dict(block, what, at), "size", nil, what, at)
    local state = STATES[block.state] or failure.raise('"state" of %s %d is %s', what, at - 1, show(block.state))
    -- The first generation has these two in a list of the block's tenants.
    local tenant = type(block.history) == "table" and type(block.history[1]) == "table" and block.history[1] or block
    local requested, frames = 0, nil
    if state ~= "idle" then
      requested = whole(block, "requested_size", whole(tenant, "real_size", 0, what, at), what, at)
      requested, frames = requested == 0 and size or math.min(requested, size), tenant.frames
    end
    segment.blocks[at] = {
      address = segment.address + segment.size,
      size = size,
      requested = requested,
      state = state,
      frames = type(frames) == "table" and frames or nil,
    }
    segment.size = segment.size + size
  end
  return segment
end

---@param raw any
---@param device integer
---@return moonpool.Trace
local function read_trace(raw, device)
  local what, trace = ("device %d's trace entry"):format(device), raw
  if getmetatable(raw) ~= kinds.TRACE then
    local intern = stacks.interner()
    trace = traces.new()
    for index, entry in ipairs(list(raw, ("device %d's trace"):format(device))) do
      dict(entry, what, index).frames = intern(entry.frames)
      trace:add(entry)
    end
  end
  local actions, addr, size = trace:column("action"), trace:column("addr"), trace:column("size")
  local stream = trace:column("stream")
  for index = 1, trace.count do
    local action = actions[index]
    if type(action) ~= "string" then failure.raise('"action" of %s %d is %s', what, index - 1, show(action)) end
    if SIZED_ACTIONS[action] then whole_value(addr[index], "addr", nil, what, index) end
    if SIZED_ACTIONS[action] ~= nil then
      whole_value(size[index], "size", nil, what, index)
      stream[index] = whole_value(stream[index], "stream", 0, what, index)
    end
    if action == "oom" then whole_value(trace:column("device_free")[index], "device_free", 0, what, index) end
  end
  return trace
end

---An annotation's device is only the one that was current, and its step is the whole process's. Of several kinds of
---optimiser, the first to step counts.
---@param annotations any
---@return integer[]
local function read_steps(annotations)
  local times, leader = {}, nil
  for _, note in ipairs(type(annotations) == "table" and annotations or {}) do
    local is_step = type(note) == "table" and note.stage == "END" and tostring(note.name):find("^Optimizer%.step")
    if is_step and type(note.time_us) == "number" and note.time_us % 1 == 0 then
      leader = leader or note.name
      times[#times + 1] = note.name == leader and note.time_us or nil
    end
  end
  table.sort(times)
  return times
end

---@param bytes any
---@param what string
---@param index integer
local function check_kinds(bytes, what, index)
  for kind in pairs(dict(bytes, what, index)) do
    whole(bytes, tostring(kind), nil, what, index)
  end
end

---Any of these may be missing. upgrade.lua then supplies those that the model must have.
---@param device table
---@param index integer
local function check_steps_and_census(device, index)
  if device.peak_live ~= nil then whole(device, "peak_live", nil, "moonpool's device", index) end
  for at, record in ipairs(device.steps ~= nil and list(device.steps, '"steps"') or {}) do
    for key in ("step floor peak swing"):gmatch("%S+") do
      whole(dict(record, "step", at), key, nil, "step", at)
    end
  end
  local oom = device.last_oom or {}
  for key in (oom.pattern ~= nil and "step first_step growth swing earlier_swing" or ""):gmatch("%S+") do
    whole(oom, key, nil, "moonpool's OOM", index)
  end
  if oom.kinds ~= nil then check_kinds(oom.kinds, "the kinds of moonpool's OOM", index) end
  if device.census == nil then return end
  whole(dict(device.census, "census", index), "allocations_since", nil, "census", index)
  check_kinds(device.census.expected, "what is expected by census", index)
  for at, block in ipairs(list(device.census.blocks, 'a census\'s "blocks"')) do
    whole(dict(block, "declared block", at), "address", nil, "declared block", at)
  end
end

---@param device table
---@param index integer
local function check_away(device, index)
  for at, block in ipairs(device.host_blocks ~= nil and list(device.host_blocks, '"host_blocks"') or {}) do
    whole(dict(block, "host block", at), "address", nil, "host block", at)
    whole(block, "host_bytes", nil, "host block", at)
  end
  for at, region in ipairs(device.regions ~= nil and list(device.regions, '"regions"') or {}) do
    if type(dict(region, "region", at).name) ~= "string" then
      failure.raise('"name" of region %d is %s', at - 1, show(region.name))
    end
    for _, address in ipairs(list(region.segments, 'a region\'s "segments"')) do
      whole_value(address, "segments", nil, "region", at)
    end
  end
  for key in ("host_live asleep_live"):gmatch("%S+") do
    if device.last_oom and device.last_oom[key] ~= nil then
      whole(device.last_oom, key, nil, "moonpool's OOM", index)
    end
  end
end

---@param raw any
---@return table<integer, table>
local function read_own(raw)
  local own = {}
  if raw == nil then return own end
  local format = whole(dict(raw, '"moonpool" entry', 1), "format", nil, '"moonpool" entry', 1)
  if format > export.FORMAT then failure.raise("it has format %d, from a newer moonpool", format) end
  for index, device in ipairs(list(raw.devices, '"devices" under "moonpool"')) do
    local what = "moonpool's device"
    local number = whole(dict(device, what, index), "device", nil, what, index)
    whole(device, "capacity", nil, what, index)
    whole(device, "dropped_events", nil, what, index)
    if device.limit ~= nil then whole(device, "limit", nil, what, index) end
    for key in (device.last_oom ~= nil and OOM_FIGURES or ""):gmatch("%S+") do
      whole(dict(device.last_oom, "moonpool's OOM", index), key, key == "limit" and 0 or nil, "moonpool's OOM", index)
    end
    check_steps_and_census(device, index)
    check_away(device, index)
    for at, mark in ipairs(list(device.marks, '"marks"')) do
      whole(dict(mark, "mark", at), "at", nil, "mark", at)
      local value = mark.value
      if NAMING_MARKS[mark.kind] then
        if type(value) ~= "string" then failure.raise('"value" of mark %d is %s', at - 1, show(value)) end
      elseif mark.kind ~= "alias" and value ~= -1 then
        whole(mark, "value", nil, "mark", at)
      end
    end
    local step = device.steps and (device.steps[#device.steps] or { step = 0 }).step
    own[number] = setmetatable({ step = step }, { __index = device }) -- What the model adds stays out of the tree.
  end
  return own
end

---Raises a failure, which does not name the file, for a tree that is no snapshot. Its traces become columns in place.
---@param tree any
---@return {tree: table, own: table, by_device: table, pinned_segments: table, traces: table, step_times: integer[]}
function read.tree(tree)
  local is_bare_list = type(tree) == "table" and type(tree[1]) == "table" and tree[1].blocks ~= nil
    or getmetatable(tree) == kinds.LIST and tree[1] == nil
  if is_bare_list then tree = { segments = tree, device_traces = kinds.list({}) } end -- PyTorch's viewer needs both.
  if type(tree) ~= "table" or tree.segments == nil then
    local what = type(tree) == "table" and tree.traceEvents and "a profiler's trace" or "data"
    failure.raise('it is %s, not a memory snapshot: it has no "segments"', what)
  end
  local own, by_device, all_traces = read_own(tree.moonpool), {}, {}
  for index, raw in ipairs(list(tree.segments, '"segments"')) do
    local segment = read_segment(dict(raw, "segment", index), index, "segment")
    by_device[segment.device] = by_device[segment.device] or {}
    table.insert(by_device[segment.device], segment)
  end
  for device, segments in pairs(by_device) do
    ranges.sort(segments)
    if own[device] then away.mark_blocks(own[device], segments) end
  end
  for index, raw in ipairs(is_absent(tree.device_traces) and {} or list(tree.device_traces, '"device_traces"')) do
    all_traces[index - 1] = read_trace(raw, index - 1)
    tree.device_traces[index] = all_traces[index - 1]
  end
  local pinned = {}
  for index, raw in ipairs(is_absent(tree.host_segments) and {} or list(tree.host_segments, '"host_segments"')) do
    pinned[index] = read_segment(dict(raw, "host segment", index), index, "host segment")
  end
  local step_times = read_steps(tree.external_annotations)
  code.learn(tree.moonpool and tree.moonpool.code)
  return {
    tree = tree,
    own = own,
    by_device = by_device,
    pinned_segments = pinned,
    traces = all_traces,
    step_times = step_times,
  }
end

return read

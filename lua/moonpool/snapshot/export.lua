-- From the core's copies to PyTorch's tree, with what that lacks under the key "moonpool".

local cjson = require("cjson")
local kinds = require("moonpool.snapshot.kinds")
local suggest = require("moonpool.suggest")
local traces = require("moonpool.snapshot.trace")

local export = { FORMAT = 1 }

local list = kinds.list

local STATES = { live = "active_allocated", pending = "active_pending_free", idle = "inactive" }
local ALIASES = { alias_map = "segment_map", alias_unmap = "segment_unmap" }
local OF_REQUEST = { pool = true, tag = true, region = true, on_host = true }
local TRACED = { oom = true, snapshot = true, alias_map = true, alias_unmap = true }
local PYTORCH_ACTIONS = "alloc free_requested free_completed segment_alloc segment_free segment_map segment_unmap"
for action in PYTORCH_ACTIONS:gmatch("%S+") do
  TRACED[action] = true
end

---@param copy table
---@return table<integer, table[]>
local function stacks_of(copy)
  local stacks = { [0] = list({}) }
  for number, frames in ipairs(copy.stacks) do
    stacks[number] = list(frames)
  end
  return stacks
end

---A segment has one stream and each byte appears once, so a run of pages is cut where the stream changes and where
---bytes are lent to a stitch.
---@param copy table
---@param stacks table<integer, table[]>
---@param segments table[]
---@return table[]? regions
local function add_segments(copy, stacks, segments)
  local regions, by_name = list({}), {}
  for _, source in ipairs(copy.segments) do
    local segment
    for _, block in ipairs(source.blocks) do
      if block.state == "lent" or segment and segment.stream ~= block.stream then segment = nil end
      if block.state ~= "lent" and not segment then
        segment = {
          device = copy.device,
          address = block.address,
          total_size = 0,
          allocated_size = 0,
          active_size = 0,
          requested_size = 0,
          stream = block.stream,
          segment_type = source.small and "small" or "large",
          segment_pool_id = setmetatable({ math.floor(source.pool / 2 ^ 32), source.pool % 2 ^ 32 }, kinds.TUPLE),
          is_expandable = source.backing ~= "plain",
          frames = stacks[0],
          blocks = list({}),
        }
        segments[#segments + 1] = segment
        if source.region and source.backing ~= "plain" then
          local region = by_name[source.region] or { name = source.region, asleep = source.asleep, segments = list({}) }
          regions[#regions + 1], by_name[source.region] = not by_name[source.region] and region or nil, region
          table.insert(region.segments, block.address)
        end
      end
      if segment then
        segment.total_size = segment.total_size + block.size
        segment.allocated_size = segment.allocated_size + (block.state == "live" and block.size or 0)
        segment.active_size = segment.active_size + (block.state == "idle" and 0 or block.size)
        segment.requested_size = segment.requested_size + block.requested
        table.insert(segment.blocks, {
          address = block.address,
          size = block.size,
          requested_size = block.requested,
          state = STATES[block.state],
          frames = stacks[block.stack],
        })
      end
    end
  end
  return regions[1] and regions
end

---@param copy table
---@return table[]?
local function host_blocks_of(copy)
  local blocks = list({})
  for _, segment in ipairs(copy.segments) do
    for _, block in ipairs(segment.blocks) do
      local is_listed = block.host_bytes and block.state ~= "lent"
      blocks[#blocks + 1] = is_listed and { address = block.address, host_bytes = block.host_bytes } or nil
    end
  end
  return blocks[1] and blocks
end

---@param copy table
---@param stacks table<integer, table[]>
---@return moonpool.Trace trace
---@return table[] marks Each has `at`: the number of trace entries before it, or before the entry that it describes.
local function trace_of(copy, stacks)
  local events, trace, marks, requests = copy.events, traces.new(), list({}), {}

  ---@param index integer
  ---@param action string
  local function add_entry(index, action)
    if ALIASES[action] then marks[#marks + 1] = { at = trace.count, kind = "alias" } end
    if action == "alloc" or action == "oom" then
      requests[action == "oom" and 0 or events.address[index]] = trace.count
    end
    local is_snapshot = action == "snapshot" -- PyTorch's is on stream 0, and has no "frames" key.
    trace:add({
      action = ALIASES[action] or action,
      [action == "oom" and "device_free" or "addr"] = events.address[index],
      size = events.size[index],
      stream = is_snapshot and 0 or events.stream[index],
      time_us = events.time_us[index],
      frames = not is_snapshot and stacks[events.stack[index]] or nil,
    })
  end

  local unmarked = {}
  for kind, value in pairs(copy.lasting) do
    unmarked[kind] = value
  end
  for _, action in ipairs(events.action) do
    unmarked[action] = nil
  end
  for _, kind in ipairs(suggest.names(unmarked)) do -- They were set before the trace begins.
    marks[#marks + 1] = { at = 0, kind = kind, value = unmarked[kind] }
  end

  for index, action in ipairs(events.action) do
    if action == "free" then
      add_entry(index, "free_requested")
      add_entry(index, "free_completed")
    elseif TRACED[action] then
      add_entry(index, action)
    elseif OF_REQUEST[action] then
      local at = requests[events.address[index]]
      marks[#marks + 1] = at and { at = at, kind = action, value = events.size[index] }
    else
      local mark = { at = trace.count, kind = action, value = events.size[index], time_us = events.time_us[index] }
      if action == "record_stream" then
        mark.addr, mark.value = events.address[index], events.stream[index]
      elseif action == "sleep" or action == "wake" then
        mark.size = events.address[index]
      elseif action == "pool_configure" then
        local bits = events.address[index]
        mark.no_split, mark.lend_on_oom, mark.mapped = bits % 2 == 1, bits % 4 >= 2, bits >= 4
      end
      marks[#marks + 1] = mark
    end
  end
  return trace, marks
end

---@param copy table
---@return table
local function census_of(copy)
  local blocks = list({})
  for _, segment in ipairs(copy.segments) do
    for _, block in ipairs(segment.blocks) do
      blocks[#blocks + 1] = block.kind and { address = block.address, kind = block.kind, owner = block.owner }
    end
  end
  return { allocations_since = copy.census.allocations_since, expected = copy.census.expected, blocks = blocks }
end

---@param json string?
---@return table?
local function code_of(json)
  local is_json, code = pcall(cjson.decode, json)
  kinds.restore(code)
  return is_json and type(code) == "table" and code or nil
end

---One device's trace and marks.
---@param copy table
---@return moonpool.Trace trace
---@return table[] marks
function export.trace(copy)
  return trace_of(copy, stacks_of(copy))
end

---@param copies table A list, with device_count.
---@param run table<string, any>
---@param policy string
---@return table tree
function export.tree(copies, run, policy)
  local own = { format = export.FORMAT, version = run.version, policy = policy, run = {}, devices = list({}) }
  for name in ("run_name rank world_size host pid step"):gmatch("%S+") do
    own.run[name] = run[name]
  end
  local tree = { segments = list({}), device_traces = list({}), external_annotations = list({}), moonpool = own }
  for slot = 1, copies.device_count do
    tree.device_traces[slot] = traces.new()
  end
  for index, copy in ipairs(copies) do
    local stacks = stacks_of(copy)
    local trace, marks = trace_of(copy, stacks)
    local regions = add_segments(copy, stacks, tree.segments)
    tree.device_traces[copy.device + 1] = trace
    own.devices[index] = {
      device = copy.device,
      capacity = copy.capacity,
      limit = copy.limit,
      dropped_events = copy.dropped,
      marks = marks,
      last_oom = copy.last_oom,
      peak_live = copy.peak_live,
      steps = copy.steps and list(copy.steps),
      census = copy.census and census_of(copy),
      host_blocks = host_blocks_of(copy),
      regions = regions,
    }
    own.code = own.code or copy.census and code_of(copy.census.code)
  end
  table.sort(tree.segments, function(a, b)
    return a.address < b.address
  end)
  return tree
end

return export

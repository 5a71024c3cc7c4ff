-- From the core's copies to PyTorch's tree, with what that lacks under the key "moonpool".

local cjson = require("cjson")
local kinds = require("moonpool.snapshot.kinds")
local ranges = require("moonpool.snapshot.ranges")
local traces = require("moonpool.snapshot.trace")

local export = { FORMAT = 1 }

local list = kinds.list

local STATES = { live = "active_allocated", pending = "active_pending_free", idle = "inactive" }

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
---@return moonpool.Trace|moonpool.CoreTrace
local function trace_of(copy, stacks)
  local source, trace = copy.trace.source, traces.new()
  if source then return traces.in_core(source, stacks, 0, copy.trace.count) end
  trace.count, trace.columns = copy.trace.count, copy.trace.columns
  local frames = trace.columns.frames
  for index = 1, trace.count do
    frames[index] = stacks[frames[index]]
  end
  return trace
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

---C keeps what why/message.lua found as text, beside its own figures.
---@param oom table
---@return table
local function oom_of(oom)
  for key, value in pairs(oom.findings and cjson.decode(oom.findings) or {}) do
    oom[key] = value
  end
  oom.findings = nil
  if oom.holders then
    oom.holders.others, oom.holders.unmatched = list(oom.holders.others), list(oom.holders.unmatched)
  end
  return oom
end

---@param json string?
---@return table?
local function code_of(json)
  local is_json, code = pcall(cjson.decode, json)
  kinds.restore(code)
  return is_json and type(code) == "table" and code or nil
end

---One device's trace. The copy is used up.
---@param copy table
---@return moonpool.Trace
function export.trace(copy)
  return trace_of(copy, stacks_of(copy)) --[[@as moonpool.Trace]]
end

---@param copies table A list, with device_count. They are used up.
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
    local regions = add_segments(copy, stacks, tree.segments)
    tree.device_traces[copy.device + 1] = trace_of(copy, stacks)
    own.devices[index] = {
      device = copy.device,
      capacity = copy.capacity,
      limit = copy.limit,
      dropped_events = copy.dropped,
      marks = list(copy.marks),
      last_oom = copy.last_oom and oom_of(copy.last_oom),
      peak_live = copy.peak_live,
      steps = list(copy.steps),
      census = copy.census and census_of(copy),
      host_blocks = host_blocks_of(copy),
      regions = regions,
    }
    own.code = own.code or copy.census and code_of(copy.census.code)
  end
  ranges.sort(tree.segments)
  return tree
end

return export

-- What reports and the REPL ask of a snapshot. Each answer is made of new rows, which the asker may change.

local query = require("moonpool.snapshot.query")
local stacks = require("moonpool.snapshot.stacks")
local strict = require("moonpool.strict")

local rows = {}

---@param segments moonpool.Segment[]
---@param list moonpool.List
---@return moonpool.List
function rows.add_blocks(segments, list)
  for _, segment in ipairs(segments) do
    for _, block in ipairs(segment.blocks) do
      list[#list + 1] = {
        device = segment.device,
        address = block.address,
        size = block.size,
        requested = block.requested,
        state = block.state,
        stream = segment.stream,
        pool = segment.pool,
        host_bytes = block.host_bytes,
        region = block.region,
        asleep = block.asleep,
        site = block.state == "idle" and "" or stacks.site(block.frames),
        frames = block.frames,
      }
    end
  end
  return list
end

---@param snap moonpool.Snapshot
---@return moonpool.List
function rows.blocks(snap)
  local list = query.list({})
  for _, device in ipairs(snap:devices()) do
    rows.add_blocks(snap:segments_of(device), list)
  end
  return list
end

---@param snap moonpool.Snapshot
---@return moonpool.List
function rows.pinned(snap)
  return rows.add_blocks(snap.pinned_segments or {}, query.list({}))
end

---@param snap moonpool.Snapshot
---@return moonpool.List
function rows.segments(snap)
  local list = query.list({})
  for _, device in ipairs(snap:devices()) do
    for _, segment in ipairs(snap:segments_of(device)) do
      local row = { live = 0, pending = 0, idle = 0, blocks = rows.add_blocks({ segment }, query.list({})) }
      for key in ("device address size stream pool mapped"):gmatch("%S+") do
        row[key] = segment[key]
      end
      for _, block in ipairs(segment.blocks) do
        row[block.state] = row[block.state] + block.size
      end
      list[#list + 1] = row
    end
  end
  return list
end

---@param field "stream"|"pool"
---@return fun(snap: moonpool.Snapshot): moonpool.List
local function segments_by(field)
  return function(snap)
    local list, known = query.list({}), {}
    for _, segment in ipairs(rows.segments(snap)) do
      local key = ("%d %.0f"):format(segment.device, segment[field])
      if not known[key] then
        known[key] = { device = segment.device, [field] = segment[field], size = 0, live = 0, pending = 0, idle = 0 }
        list[#list + 1] = known[key]
      end
      for part in ("size live pending idle"):gmatch("%S+") do
        known[key][part] = known[key][part] + segment[part]
      end
    end
    return list
  end
end

rows.streams, rows.pools = segments_by("stream"), segments_by("pool")

---@param value any
---@return number?
local function number(value)
  return type(value) == "number" and value == value and value or nil
end

---@param snap moonpool.Snapshot
---@param device integer
---@param index integer
---@return table
function rows.event(snap, device, index)
  local trace = snap:trace(device)
  local frames, label = trace:column("frames")[index], trace:column("user_metadata")[index]
  return {
    device = device,
    index = index,
    action = trace:column("action")[index],
    address = number(trace:column("addr")[index]),
    size = number(trace:column("size")[index]) or 0,
    stream = number(trace:column("stream")[index]),
    time_us = number(trace:column("time_us")[index]),
    label = type(label) == "string" and label ~= "" and label or nil,
    site = stacks.site(frames),
    frames = type(frames) == "table" and frames or nil,
  }
end

---@param snap moonpool.Snapshot
---@return moonpool.List
function rows.events(snap)
  local list = query.list({})
  for device = 0, #snap.traces do
    for index = 1, snap:trace(device).count do
      list[#list + 1] = rows.event(snap, device, index)
    end
  end
  return list
end

---The block that has an address, whatever its state.
---@param snap moonpool.Snapshot
---@param address integer
---@return table?
function rows.owner(snap, address)
  if type(address) ~= "number" then error("an address is expected, not " .. strict.show(address), 0) end
  return rows.blocks(snap):where(function(block)
    return block.address <= address and address < block.address + block.size
  end)[1]
end

return rows

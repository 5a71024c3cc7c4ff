-- A device's segments as they were at an earlier moment of its trace.

local away = require("moonpool.snapshot.away")

local moment = {}

local BLOCK_UNIT = 512

---@param b moonpool.BlockLifetimes
---@param index integer
---@return integer[] ids By address.
local function present(b, index)
  local ids = {}
  for id = 1, b.count do
    if b.born[id] <= index and index < b.died[id] then ids[#ids + 1] = id end
  end
  table.sort(ids, function(first, second)
    return b.address[first] < b.address[second]
  end)
  return ids
end

---Mapped extents that touch are one segment, unless they differ and no block lies across the seam.
---@param lifetimes moonpool.Lifetimes
---@param device integer
---@param index integer
---@param ids integer[]
---@return moonpool.Segment[]
local function bare_segments(lifetimes, device, index, ids)
  local b, segments, at = lifetimes.blocks, {}, 1
  for _, extent in ipairs(lifetimes.extents) do
    if extent.born <= index and index < extent.died then
      while ids[at] and b.address[ids[at]] + b.requested[ids[at]] <= extent.address do
        at = at + 1
      end
      local last = segments[#segments]
      local touches = last and last.address + last.size == extent.address
      local alike = touches and last.mapped and extent.mapped and last.stream == extent.stream
      if alike and last.pool == (extent.pool or 0) or touches and ids[at] and b.address[ids[at]] < extent.address then
        last.size = last.size + extent.size
      else
        segments[#segments + 1] = {
          device = device,
          address = extent.address,
          size = extent.size,
          stream = extent.stream,
          pool = extent.pool or 0,
          pool_unknown = extent.pool == nil or nil,
          mapped = extent.mapped,
          small = extent.small,
          blocks = {},
        }
      end
    end
  end
  return segments
end

---@param segment moonpool.Segment
---@param from integer
---@param to integer
local function add_idle(segment, from, to)
  if from < to then
    table.insert(segment.blocks, { address = from, size = to - from, requested = 0, state = "idle" })
  end
end

---A block that was freed later is taken to be its request, rounded to 512 bytes.
---@param snap moonpool.Snapshot
---@param device integer
---@param index integer
---@return moonpool.Segment[]
function moment.segments(snap, device, index)
  if index >= snap:trace(device).count then return snap:segments_of(device) end
  local lifetimes = snap:lifetimes(device)
  local b, ids, at = lifetimes.blocks, present(lifetimes.blocks, index), 1
  local segments = bare_segments(lifetimes, device, index, ids)
  for _, segment in ipairs(segments) do
    local cursor, limit = segment.address, segment.address + segment.size
    while ids[at] and b.address[ids[at]] < limit do
      local id, following = ids[at], b.address[ids[at + 1] or 0] or limit
      local address, size = b.address[id], b.size[id] or math.ceil(b.requested[id] / BLOCK_UNIT) * BLOCK_UNIT
      size = math.min(size, limit - address, following - address)
      if address >= cursor and size > 0 then
        add_idle(segment, cursor, address)
        table.insert(segment.blocks, {
          address = address,
          size = size,
          requested = math.min(b.requested[id], size),
          state = b.freed[id] <= index and "pending" or "live",
          frames = b.frames[id],
          host_bytes = lifetimes.away.host_bytes[id],
          region = lifetimes.away.region[id],
          asleep = away.is_asleep(lifetimes.away, id, index) or nil,
        })
        cursor = address + size
      end
      at = at + 1
    end
    add_idle(segment, cursor, limit)
  end
  return segments
end

---The first moment at which the most bytes were asked for and not yet free again or asleep; the end, if it is as high.
---@param snap moonpool.Snapshot
---@param device integer
---@param latest boolean? Give the last request that reached it.
---@return integer index
---@return integer bytes
function moment.peak(snap, device, latest)
  local b, count, changes = snap:lifetimes(device).blocks, snap:trace(device).count, {}
  for index = 0, count + 1 do
    changes[index] = 0
  end
  for id = 1, b.count do
    changes[b.born[id]] = changes[b.born[id]] + b.requested[id]
    changes[b.died[id]] = changes[b.died[id]] - b.requested[id]
  end
  local off = snap:lifetimes(device).away
  for id, region in pairs(off.region) do
    for _, nap in ipairs(off.naps[region] or {}) do
      local from, to = math.max(nap.from, b.born[id]), math.min(nap.to, b.died[id])
      if from < to then
        changes[from], changes[to] = changes[from] - b.requested[id], changes[to] + b.requested[id]
      end
    end
  end
  local bytes, most, best = 0, -1, 0
  for index = 0, count do
    bytes = bytes + changes[index]
    if bytes > most or bytes == most and (latest and changes[index] > 0 or index == count) then
      most, best = bytes, index
    end
  end
  return best, most
end

return moment

-- When each block and each stretch of reserved memory came and went, found by undoing a trace from the final segments.
-- Most traces start mid-run, so that is the only way to know what was there before.
--
-- Moment i is just after entry i, and moment 0 is before the first. A thing is there if born <= i < died.

local away = require("moonpool.snapshot.away")
local kinds = require("moonpool.snapshot.kinds")
local ranges = require("moonpool.snapshot.ranges")
local stacks = require("moonpool.snapshot.stacks")
local traces = require("moonpool.snapshot.trace")

local lifetimes = {}

---By column.
---@class moonpool.BlockLifetimes
---@field count integer
---@field address integer[]
---@field requested integer[]
---@field size integer[] Only for those that last to the end: a trace does not give it.
---@field stream integer[]
---@field frames table[][]
---@field born integer[]
---@field freed integer[] From then until it dies, it is pending.
---@field died integer[]
---@field by_birth integer[]

---A plain segment, or a stretch of mapped pages.
---@class moonpool.Extent
---@field address integer
---@field size integer
---@field stream integer
---@field pool integer? Nil if the file does not say.
---@field mapped boolean
---@field small boolean
---@field born integer
---@field died integer

---@class moonpool.Lifetimes
---@field blocks moonpool.BlockLifetimes
---@field extents moonpool.Extent[] By address.
---@field away moonpool.Away

---@param extent moonpool.Extent
---@param from integer
---@param to integer
---@return moonpool.Extent
local function part(extent, from, to)
  local copy = {}
  for key, value in pairs(extent) do
    copy[key] = value
  end
  copy.address, copy.size = from, to - from
  return copy
end

---Moves what lies in a range from `open` to `closed`.
---@param open moonpool.Ranges
---@param closed moonpool.Extent[]
---@param from integer
---@param to number
---@param born integer
local function cut(open, closed, from, to, born)
  local extent = open:first_after(from)
  while extent and extent.address < to do
    local first, last = extent.address, extent.address + extent.size
    local piece = part(extent, math.max(first, from), math.min(last, to))
    piece.born, closed[#closed + 1] = born, piece
    open:remove(extent)
    if last > to then open:add(part(extent, to, last)) end
    if first < from then open:add(part(extent, first, from)) end
    extent = open:first_after(from)
  end
end

---@param snap moonpool.Snapshot
---@param device integer
---@return moonpool.Extent[]
local function extents_of(snap, device)
  local trace, open, closed = snap:trace(device), ranges.new(), {}
  local action, addr, size = trace:column("action"), trace:column("addr"), trace:column("size")
  for _, segment in ipairs(snap:segments_of(device)) do
    if segment.size > 0 and not open:first_after(segment.address) then
      local extent = part(segment --[[@as moonpool.Extent]], segment.address, segment.address + segment.size)
      extent.born, extent.died = 0, trace.count + 1
      open:add(extent)
    end
  end
  local pools, pool_ids, is_own = {}, trace:column("pool_id"), snap.own[device] ~= nil
  for _, mark in ipairs(snap:marks(device)) do
    if mark.kind == "pool" then pools[mark.at + 1] = mark.value end
  end
  for index = trace.count, 1, -1 do
    local sign = traces.RESERVED_SIGNS[action[index]]
    if sign and size[index] > 0 then
      local from, to = addr[index], addr[index] + size[index]
      cut(open, closed, from, to, index)
      if sign < 0 then
        local mapped, beside = action[index] == "segment_unmap", open:at(from - 1) or open:at(to)
        local neighbour = mapped and beside and beside.mapped and beside or nil
        open:add({
          address = from,
          size = size[index],
          stream = trace:column("stream")[index],
          pool = kinds.pool_number(pool_ids[index]) or is_own and 0 or neighbour and neighbour.pool or nil,
          mapped = mapped,
          small = neighbour and neighbour.small or not neighbour and size[index] == 2 ^ 21,
          born = 0,
          died = index,
        })
      end
    elseif action[index] == "alloc" and (pools[index] or pool_ids[index]) then
      local home = open:at(addr[index])
      if home then home.pool = pools[index] or home.pool or kinds.pool_number(pool_ids[index]) end
    end
  end
  cut(open, closed, 0, math.huge, 0)
  ranges.sort(closed)
  return closed
end

---@param snap moonpool.Snapshot
---@param device integer
---@return moonpool.BlockLifetimes
local function blocks_of(snap, device)
  local trace, count = snap:trace(device), 0
  local action, addr, size = trace:column("action"), trace:column("addr"), trace:column("size")
  local stream, frames = trace:column("stream"), trace:column("frames")
  local b = { address = {}, requested = {}, size = {}, stream = {}, frames = {}, born = {}, freed = {}, died = {} }
  local open, next_born, newest_first = {}, {}, {} -- The first two are by address.

  ---@param index integer The entry that tells of it.
  ---@param died integer
  ---@return integer id
  local function add(index, died)
    count = count + 1
    b.address[count], b.requested[count], b.stream[count] = addr[index], size[index], stream[index]
    b.frames[count], b.born[count], b.freed[count], b.died[count] = frames[index], 0, died, died
    return count
  end

  ---@param id integer
  ---@param born integer
  local function close(id, born)
    b.born[id], b.freed[id], newest_first[#newest_first + 1] = born, math.max(born, b.freed[id]), id
    open[b.address[id]], next_born[b.address[id]] = nil, born
  end

  for _, segment in ipairs(snap:segments_of(device)) do
    for _, block in ipairs(segment.blocks) do
      if block.state ~= "idle" then
        count, open[block.address] = count + 1, count + 1
        b.address[count], b.requested[count], b.size[count] = block.address, block.requested, block.size
        b.stream[count], b.frames[count], b.born[count] = segment.stream, block.frames, 0
        b.freed[count], b.died[count] = block.state == "pending" and 0 or trace.count + 1, trace.count + 1
      end
    end
  end

  local survivors, frees_have_own_stacks = count, nil -- Nil until a block is both made and freed.
  for index = trace.count, 1, -1 do
    local what = action[index]
    local id = open[addr[index] or -1]
    if what == "alloc" then
      -- If its free is missing, recording had stopped. It lasts until its address is used again.
      id = id or add(index, next_born[addr[index]] or trace.count)
      if id > survivors then frees_have_own_stacks = frees_have_own_stacks or b.frames[id] ~= frames[index] end
      if type(frames[index]) == "table" and frames[index][1] or id > survivors then b.frames[id] = frames[index] end
      close(id, index)
    elseif traces.FREES[what] then
      if id then close(id, index) end
      open[addr[index]] = add(index, index)
    elseif what == "free_requested" and id then
      b.freed[id] = index
    end
  end

  b.count, b.by_birth = count, {}
  -- By default PyTorch's do.
  if frees_have_own_stacks == nil then frees_have_own_stacks = trace.count > 1 and not snap.own[device] end
  for _, id in pairs(open) do
    b.by_birth[#b.by_birth + 1] = id
    if id > survivors and frees_have_own_stacks then b.frames[id] = nil end
    -- moonpool's live blocks keep their stacks, so one that has none never had any.
    local has_lost_stack = trace.count > 1 and (id > survivors or not snap.own[device])
    if has_lost_stack and not (type(b.frames[id]) == "table" and b.frames[id][1]) then
      b.frames[id] = stacks.BEFORE_TRACE
    end
  end
  table.sort(b.by_birth, function(first, second)
    return b.address[first] < b.address[second]
  end)
  for at = #newest_first, 1, -1 do
    b.by_birth[#b.by_birth + 1] = newest_first[at]
  end
  return b
end

---@param snap moonpool.Snapshot
---@param device integer
---@return moonpool.Lifetimes
function lifetimes.of(snap, device)
  local blocks = blocks_of(snap, device)
  return { blocks = blocks, extents = extents_of(snap, device), away = away.of(snap, device, blocks) }
end

return lifetimes

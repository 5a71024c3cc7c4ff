-- What a snapshot's blocks have off the device: bytes in host pages, and regions that are asleep.

local away = {}

---By a block's number among the lifetimes.
---@class moonpool.Away
---@field host_bytes table<integer, integer> Of its request.
---@field region table<integer, string>
---@field naps table<string, {from: integer, to: number}[]> By region: it is asleep if from <= moment < to.

local BLOCK_UNIT = 512

---The marks say when it changed, and the file's list of regions how it ended.
---@param snap moonpool.Snapshot
---@param device integer
---@return table<string, {from: integer, to: number}[]>
local function naps_of(snap, device)
  local naps, count = {}, snap:trace(device).count
  for _, mark in ipairs(snap:marks(device)) do
    if mark.kind == "sleep" or mark.kind == "wake" then
      local list, at = naps[mark.value] or {}, math.min(mark.at + (mark.kind == "sleep" and 1 or 0), count)
      if mark.kind == "sleep" or not list[1] then list[#list + 1] = { from = 0, to = math.huge } end
      list[#list][mark.kind == "sleep" and "from" or "to"], naps[mark.value] = at, list
    end
  end
  for _, region in ipairs(snap.own[device].regions or {}) do
    if region.asleep and not naps[region.name] then naps[region.name] = { { from = 0, to = math.huge } } end
  end
  return naps
end

---@param snap moonpool.Snapshot
---@param device integer
---@param b moonpool.BlockLifetimes
---@return moonpool.Away
function away.of(snap, device, b)
  local self, own = { host_bytes = {}, region = {}, naps = {} }, snap.own[device]
  if not own then return self end
  local marked, last, count = { on_host = {}, region = {} }, {}, snap:trace(device).count
  for _, mark in ipairs(own.marks) do
    if marked[mark.kind] then marked[mark.kind][mark.at + 1] = mark.value end
  end
  for _, segment in ipairs(snap:segments_of(device)) do
    for _, block in ipairs(segment.blocks) do
      last[block.address] = (block.host_bytes or block.region) and block or nil
    end
  end
  for id = 1, (next(last) or next(marked.on_host) or next(marked.region)) and b.count or 0 do
    local block = b.died[id] > count and last[b.address[id]] or {}
    local bytes = marked.on_host[b.born[id]]
    -- Host pages come last, and so does what rounding has added.
    self.host_bytes[id] = block.host_bytes or bytes and math.max(0, bytes - -b.requested[id] % BLOCK_UNIT)
    self.region[id] = block.region or marked.region[b.born[id]]
  end
  self.naps = naps_of(snap, device)
  return self
end

---@param self moonpool.Away
---@param id integer
---@param moment integer
---@return boolean
function away.is_asleep(self, id, moment)
  for _, nap in ipairs(self.naps[self.region[id]] or {}) do
    if nap.from <= moment and moment < nap.to then return true end
  end
  return false
end

---Gives the last segments' blocks what the file says of them under "moonpool".
---@param own moonpool.OwnDevice
---@param segments moonpool.Segment[]
function away.mark_blocks(own, segments)
  local host_bytes, regions = {}, {}
  for _, block in ipairs(own.host_blocks or {}) do
    host_bytes[block.address] = block.host_bytes
  end
  for _, region in ipairs(own.regions or {}) do
    for _, address in ipairs(region.segments) do
      regions[address] = region
    end
  end
  for _, segment in ipairs((own.host_blocks or own.regions) and segments or {}) do
    local region = regions[segment.address] or {}
    for _, block in ipairs(segment.blocks) do
      local bytes = block.state ~= "idle" and host_bytes[block.address]
      block.host_bytes = bytes and math.max(0, block.requested - math.max(0, block.size - bytes)) or nil
      block.region, block.asleep = region.name, region.asleep or nil
    end
  end
end

return away

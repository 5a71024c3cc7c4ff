-- What memory used to hold.

local query = require("moonpool.snapshot.query")
local ranges = require("moonpool.snapshot.ranges")
local rows = require("moonpool.snapshot.rows")

local tenants = {}

---The last block to have held each part of a range, whatever has been merged or split since, as far back as the trace
---goes. Bytes that were lent to a stitch were held by the stitched block.
---@param snap moonpool.Snapshot
---@param range {address: integer, size: integer, device: integer?}
---@return moonpool.List parts By address. Each has `address`, `size`, and the `alloc` event with its site and frames.
function tenants.former(snap, range)
  if type(range) ~= "table" or not (range.address and range.size) then error("former_tenants takes a block", 0) end
  local device = range.device or snap:main_device()
  local trace, found = snap:trace(device), query.list({})
  local aliases, unexplained = {}, { { range.address, range.address + range.size } }
  for _, mark in ipairs(snap:marks(device)) do
    aliases[mark.at + 1] = aliases[mark.at + 1] or mark.kind == "alias"
  end
  local action, addr, size = trace:column("action"), trace:column("addr"), trace:column("size")
  local next_alloc
  for index = trace.count, 1, -1 do
    if action[index] == "alloc" or not aliases[index] then next_alloc = action[index] == "alloc" and index or nil end
    local holds = next_alloc and (index == next_alloc or action[index] == "segment_unmap")
    if holds and addr[index] < range.address + range.size and addr[index] + size[index] > range.address then
      local rest = {}
      for _, gap in ipairs(unexplained) do
        local from, to = math.max(gap[1], addr[index]), math.min(gap[2], addr[index] + size[index])
        if from < to then
          local alloc = rows.event(snap, device, next_alloc --[[@as integer]])
          found[#found + 1] =
            { address = from, size = to - from, alloc = alloc, site = alloc.site, frames = alloc.frames }
          rest[#rest + 1] = gap[1] < from and { gap[1], from } or nil
          rest[#rest + 1] = to < gap[2] and { to, gap[2] } or nil
        else
          rest[#rest + 1] = gap
        end
      end
      unexplained = rest
      if #unexplained == 0 then break end
    end
  end
  ranges.sort(found)
  return found
end

return tenants

-- The parts into which reserved memory falls, as a request sees it. At an OOM of its own the allocator measures them.

local parts = {}

---@alias moonpool.Parts table<string, integer> Bytes, by the names in NAMES. They add up to what is reserved.

parts.NAMES = { "live", "rounding", "pending", "split", "other_streams", "private_pools", "releasable" }

local LABELS = {
  live = "live",
  rounding = "rounding",
  pending = "pending on other streams",
  split = "idle in split segments",
  other_streams = "idle on other streams",
  private_pools = "idle in private pools",
  releasable = "releasable",
}

local MiB = 2 ^ 20
local SMALL_PAGE = 2 * MiB
parts.PAGE = 20 * MiB -- PyTorch's, and the largest of the default policy's

---@param bytes moonpool.Parts
---@return integer
function parts.reserved(bytes)
  local sum = 0
  for _, name in ipairs(parts.NAMES) do
    sum = sum + bytes[name]
  end
  return sum
end

---How much of an idle block could go back to the driver.
---@param segment moonpool.Segment
---@param block moonpool.Block
---@return integer
function parts.releasable(segment, block)
  if #segment.blocks == 1 then return block.size end
  if not segment.mapped then return 0 end
  local page, offset = segment.small and SMALL_PAGE or parts.PAGE, block.address - segment.address
  return math.max(0, math.floor((offset + block.size) / page) - math.ceil(offset / page)) * page
end

---For a moment that the allocator did not measure.
---@param segments moonpool.Segment[]
---@param stream integer The request's, as is the pool.
---@param pool integer
---@return moonpool.Parts
function parts.of(segments, stream, pool)
  local sum = {}
  for _, name in ipairs(parts.NAMES) do
    sum[name] = 0
  end
  for _, segment in ipairs(segments) do
    for _, block in ipairs(segment.blocks) do
      local size = math.max(0, block.size)
      if block.state == "live" then
        local live = math.max(0, math.min(block.requested, size))
        sum.live, sum.rounding = sum.live + live, sum.rounding + size - live
      elseif block.state == "pending" then
        sum.pending = sum.pending + size
      elseif segment.pool ~= 0 and segment.pool ~= pool then
        sum.private_pools = sum.private_pools + size
      elseif segment.pool == pool and segment.stream ~= stream then
        sum.other_streams = sum.other_streams + size
      else
        local loose = parts.releasable(segment, block)
        sum.releasable, sum.split = sum.releasable + loose, sum.split + size - loose
      end
    end
  end
  return sum
end

---The parts, with what is free and what others hold. They add up to the card.
---@param d moonpool.Diagnosis
---@return {name: string, label: string, bytes: integer?}[]
function parts.listed(d)
  local rows = {}
  for index, name in ipairs(parts.NAMES) do
    rows[index] = { name = name, label = LABELS[name], bytes = d.parts[name] }
  end
  if d.request then
    rows[#rows + 1] = { name = "free", label = "free", bytes = d.free }
    rows[#rows + 1] = { name = "foreign", label = "held by others", bytes = d.foreign }
  end
  return rows
end

return parts

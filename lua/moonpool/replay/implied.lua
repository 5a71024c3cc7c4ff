-- The calls that a trace of PyTorch's only implies, as the marks that moonpool would have recorded: which requests went
-- to private pools, and when the cache was emptied.

local kinds = require("moonpool.snapshot.kinds")
local ranges = require("moonpool.snapshot.ranges")
local traces = require("moonpool.snapshot.trace")

local implied = {}

local SIGNS = traces.RESERVED_SIGNS

---@param snap moonpool.Snapshot
---@param device integer
---@return boolean
function implied.has_pools(snap, device)
  for _, segment in ipairs(snap:segments_of(device)) do
    if segment.pool ~= 0 then return true end
  end
  for _, pair in pairs(snap:trace(device):column("pool_id")) do
    if (kinds.pool_number(pair) or 0) ~= 0 then return true end
  end
  return false
end

---@param snap moonpool.Snapshot
---@param device integer
---@return table<integer, integer> reserved By moment.
---@return integer peak
function implied.reserved(snap, device)
  local trace, bytes = snap:trace(device), 0
  local action, sizes = trace:column("action"), trace:column("size")
  for _, segment in ipairs(snap:segments_of(device)) do
    bytes = bytes + segment.size
  end
  local reserved, peak = {}, bytes
  for index = 0, trace.count do
    reserved[index] = bytes
  end
  for index = trace.count, 1, -1 do
    bytes = bytes - (SIGNS[action[index]] and SIGNS[action[index]] * sizes[index] or 0)
    reserved[index - 1], peak = bytes, math.max(peak, bytes)
  end
  return reserved, peak
end

---@param frames any
---@return boolean
local function names_flush(frames)
  for _, frame in ipairs(type(frames) == "table" and frames or {}) do
    if type(frame) == "table" and (frame.name == "empty_cache" or frame.name == "emptyCache") then return true end
  end
  return false
end

---A release is the allocator's own choice only if a request needed it: growth of the default pool follows at once, for
---which there may have been no room.
---@param snap moonpool.Snapshot
---@param device integer
---@param pools table<integer, integer>
---@return table<integer, boolean> flushes By the first entry of each.
local function find_flushes(snap, device, pools)
  local trace, flushes, first = snap:trace(device), {}, nil
  local action, sizes, frames = trace:column("action"), trace:column("size"), trace:column("frames")
  local reserved, peak = implied.reserved(snap, device)
  for index = 1, trace.count + 1 do
    local sign = SIGNS[action[index]] or 0
    if sign < 0 then
      first = first or index
    elseif first then
      local grows = sign > 0 and (pools[index + 1] or 0) == 0
      local was_needed = action[index] == "oom" or grows and reserved[first - 1] + sizes[index] > peak
      flushes[first], first = not was_needed or names_flush(frames[first]), nil
    end
  end
  return flushes
end

---@param snap moonpool.Snapshot
---@param device integer
---@return table<integer, integer> pools By entry: that of a request, or of memory that is released.
local function find_pools(snap, device)
  local trace, pools, open, born, died = snap:trace(device), {}, ranges.new(), {}, {}
  local action, addr, ids = trace:column("action"), trace:column("addr"), trace:column("pool_id")
  for _, extent in ipairs(snap:lifetimes(device).extents) do
    if (extent.pool or 0) ~= 0 then
      born[extent.born], died[extent.died] = born[extent.born] or {}, died[extent.died] or {}
      table.insert(born[extent.born], extent)
      table.insert(died[extent.died], extent)
    end
  end
  for index = 0, trace.count do
    for _, extent in ipairs(died[index] or {}) do
      pools[index] = extent.pool
      open:remove(extent)
    end
    for _, extent in ipairs(born[index] or {}) do
      open:add(extent)
    end
    if action[index] == "alloc" or action[index] == "oom" then
      local home = action[index] == "alloc" and open:at(addr[index])
      pools[index] = kinds.pool_number(ids[index]) or home and home.pool or nil
    end
  end
  return pools
end

---The file does not tell a graph's pool from a MemPool, so each run of requests to pools is taken for a capture, in
---which nothing is released. PyTorch releases nothing in either.
---@param snap moonpool.Snapshot
---@param device integer
---@return moonpool.Mark[]
function implied.marks(snap, device)
  local trace, marks, held, capture = snap:trace(device), {}, {}, nil
  local pools = implied.has_pools(snap, device) and find_pools(snap, device) or {}
  local action, streams, flushes = trace:column("action"), trace:column("stream"), find_flushes(snap, device, pools)

  ---@param index integer The entry that it comes before.
  ---@param kind string
  ---@param value integer?
  local function mark(index, kind, value)
    marks[#marks + 1] = { at = index - 1, kind = kind, value = value or 0, mapped = kind == "pool_configure" or nil }
  end

  for index = 1, trace.count do
    local is_request, is_release = action[index] == "alloc" or action[index] == "oom", (SIGNS[action[index]] or 0) < 0
    local failed_in_capture = action[index] == "oom" and capture and streams[index] == capture.stream and capture.pool
    local pool = pools[index] or failed_in_capture or 0
    if capture and (is_release or is_request and pool == 0) then
      capture = nil
      mark(index, "capture_end")
    end
    if is_request and pool ~= 0 then
      if not held[pool] then
        mark(index, "pool_retain", pool)
        mark(index, "pool_configure", pool)
      end
      if not capture then mark(index, "capture_begin") end
      held[pool], capture = true, { pool = pool, stream = streams[index] }
      mark(index, "pool", pool)
    elseif is_release and pool ~= 0 and held[pool] ~= false then
      held[pool] = false
      mark(index, "pool_release", pool)
      mark(index, "empty_cache", pool)
    end
    if flushes[index] then mark(index, "empty_cache") end
  end
  if capture then mark(trace.count + 1, "capture_end") end
  return marks
end

return implied

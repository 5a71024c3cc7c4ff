-- The memory that a process holds outside the allocator: its contexts, NCCL's buffers, and libraries' own.

local overhead = {}

---One name's memory on one device, as the fake GPU counts it.
---@class moonpool.OverheadPart
---@field device integer
---@field name string "context", "NCCL", or a library's.
---@field bytes integer
---@field bytes_at_peak integer When the device's parts together were highest.
---@field refusals integer
---@field is_supplier boolean? It makes the pages of a pool. Its bytes are those that it made again, to wake that.

---@class moonpool.DevicePeaks
---@field card integer The device's place among its machine's.
---@field added_peak_bytes integer How far the overhead has raised the process's peak there.
---@field peak_bytes integer Of all that the process held there.
---@field card_peak_bytes integer Of all processes together, at the times when this one grew.

---@class moonpool.Overhead
---@field device integer
---@field parts moonpool.OverheadPart[] In the order of their first use.
---@field peak_bytes integer Of the parts together.
---@field bytes integer What they add to the allocator's need. It is less if a library held its memory at another time.
---@field pool_bytes integer? The part of `bytes` that corrects the trace for a supplier's pool: negative if that slept.

---@param report moonpool.FitReport
---@param device integer
---@return moonpool.Overhead
function overhead.of(report, device)
  local parts, peak_bytes, returned_bytes = {}, 0, 0
  for _, part in ipairs(report.overhead) do
    if part.device == device and part.bytes_at_peak > 0 and not part.is_supplier then
      peak_bytes, parts[#parts + 1] = peak_bytes + part.bytes_at_peak, part
      local is_library = part.name ~= "context" and part.name ~= "NCCL"
      returned_bytes = returned_bytes + (is_library and math.max(0, part.bytes_at_peak - part.bytes) or 0)
    end
  end
  local bytes = math.max(peak_bytes - returned_bytes, math.min(peak_bytes, report.devices[device + 1].added_peak_bytes))
  return { device = device, parts = parts, peak_bytes = peak_bytes, bytes = bytes }
end

---A trace counts a pool as live while its supplier has it asleep. What the process held at most shows by how much.
---@param report moonpool.FitReport
---@param demand moonpool.Demand
---@return moonpool.Overhead
function overhead.beside(report, demand)
  local found = overhead.of(report, demand.device)
  for _, part in ipairs(report.overhead) do
    if part.device == demand.device and part.is_supplier then
      local held_bytes = report.devices[demand.device + 1].peak_bytes
      found.pool_bytes = math.min(part.bytes_at_peak, held_bytes - demand.peak_live - found.bytes)
      found.bytes = found.bytes + found.pool_bytes
    end
  end
  return found
end

---@param processes moonpool.FitProcess[]
---@return moonpool.Overhead highest Of any device.
function overhead.highest(processes)
  local highest = { device = 0, parts = {}, peak_bytes = 0, bytes = 0 }
  for _, process in ipairs(processes) do
    for _, part in ipairs(process.last.overhead) do
      local found = overhead.of(process.last, part.device)
      if found.peak_bytes > highest.peak_bytes then highest = found end
    end
  end
  return highest
end

---@param report moonpool.FitReport
---@return integer bytes Now, on all devices.
function overhead.held_bytes(report)
  local bytes = 0
  for _, part in ipairs(report.overhead) do
    bytes = bytes + (part.is_supplier and 0 or part.bytes)
  end
  return bytes
end

---@param processes moonpool.FitProcess[]
---@return string? name Of a part that asked for more than was free.
function overhead.refused(processes)
  for _, process in ipairs(processes) do
    for _, part in ipairs(process.last.overhead) do
      if part.refusals > 0 then return part.name end
    end
  end
end

return overhead

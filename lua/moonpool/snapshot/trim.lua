-- Cutting a snapshot's tree down to one device, or to the end of its traces.

local kinds = require("moonpool.snapshot.kinds")
local traces = require("moonpool.snapshot.trace")

local trim = {}

---The marks that still hold after their place has been cut off.
local LASTING = { phase = true, limit = true, require_plain = true, max_split = true }

---@param items any
---@param device integer
---@return table[]
local function of_device(items, device)
  local kept = kinds.list({})
  for _, item in ipairs(type(items) == "table" and items or {}) do
    if type(item) == "table" and (item.device or 0) == device then kept[#kept + 1] = item end
  end
  return kept
end

---@param tree table
---@param device integer
function trim.to_device(tree, device)
  tree.segments = of_device(tree.segments, device)
  tree.external_annotations = tree.external_annotations and of_device(tree.external_annotations, device)
  if tree.moonpool then tree.moonpool.devices = of_device(tree.moonpool.devices, device) end
  for slot in ipairs(type(tree.device_traces) == "table" and tree.device_traces or {}) do
    if slot ~= device + 1 then tree.device_traces[slot] = traces.new() end
  end
end

---@param tree table
---@param slot integer
---@param count integer The entries to drop from the front.
local function drop(tree, slot, count)
  local trace = tree.device_traces[slot]
  if count <= 0 then return end
  tree.device_traces[slot] = trace:slice(count + 1, trace.count)
  local own = tree.moonpool and of_device(tree.moonpool.devices, slot - 1)[1]
  if not own then return end
  local marks = kinds.list({})
  for _, mark in ipairs(own.marks) do
    if mark.at >= count or LASTING[mark.kind] then
      mark.at, marks[#marks + 1] = math.max(0, mark.at - count), mark
    end
  end
  own.marks, own.dropped_events = marks, own.dropped_events + count
end

---@param tree table
---@param count integer
function trim.to_last(tree, count)
  for slot, trace in ipairs(type(tree.device_traces) == "table" and tree.device_traces or {}) do
    drop(tree, slot, trace.count - count)
  end
  local pinned = type(tree.host_traces) == "table" and tree.host_traces or {}
  if #pinned > count then tree.host_traces = table.move(pinned, #pinned - count + 1, #pinned, 1, kinds.list({})) end
end

---Drops what came before the end of a step, in a tree of moonpool's own.
---@param tree table
---@param step integer
function trim.to_after_step(tree, step)
  for _, own in ipairs(tree.moonpool.devices) do
    for _, mark in ipairs(own.marks) do
      if mark.kind == "step" and mark.value == step then
        drop(tree, own.device + 1, mark.at)
        break
      end
    end
  end
end

return trim

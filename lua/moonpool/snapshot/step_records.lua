-- Where a trace's steps end, and the records that the allocator would have kept of them.

local step_records = {}

---It stands for all the steps since the record before it.
---@class moonpool.StepRecord
---@field step integer The steps that had ended.
---@field floor integer What was live then.
---@field peak integer
---@field swing integer The most that one of those steps added to the floor before it. 0 for the first record.

---@class moonpool.StepEnd
---@field index integer The moment.
---@field step integer The steps that had ended then.
---@field late boolean? It was found from stacks, and may be after zero_grad.

---Those that a file of moonpool's own has marked in its trace, in order.
---@param snap moonpool.Snapshot
---@param device integer
---@return moonpool.StepEnd[]
function step_records.marked_ends(snap, device)
  local ends, count = {}, snap:trace(device).count
  for _, mark in ipairs(snap:marks(device)) do
    if mark.kind == "step" and mark.at <= count then ends[#ends + 1] = { index = mark.at, step = mark.value } end
  end
  return ends
end

---For a file that has no records of its own.
---@param b moonpool.BlockLifetimes
---@param ends moonpool.StepEnd[]
---@return moonpool.StepRecord[]
function step_records.by_trace(b, ends)
  local changes, records, bytes, at = {}, {}, 0, 0
  for id = 1, b.count do
    changes[b.born[id]] = (changes[b.born[id]] or 0) + b.requested[id]
    changes[b.died[id]] = (changes[b.died[id]] or 0) - b.requested[id]
  end
  for number, step_end in ipairs(ends) do
    local floor, peak = bytes, bytes
    for index = at, step_end.index do
      bytes = bytes + (changes[index] or 0)
      peak = math.max(peak, bytes)
    end
    records[number] = { step = step_end.step, floor = bytes, peak = peak, swing = number > 1 and peak - floor or 0 }
    at = math.max(at, step_end.index + 1)
  end
  return records
end

return step_records

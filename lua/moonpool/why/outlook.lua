-- What the step that ran out of memory would have gone on to need. The trace stops at the request that failed, so the
-- rest is taken from an earlier step that made the same request.

local origins = require("moonpool.why.origins")
local stacks = require("moonpool.snapshot.stacks")

local outlook = {}

-- So many requests, up to the one that failed, show how the two steps' sizes compare.
local COMPARED = 64

---@class moonpool.Outlook
---@field rest_bytes integer? How far live memory would have risen beyond the request. Nil if no earlier step shows it.
---@field step integer? The one that showed it.
---@field peak_ids integer[]? The blocks that this step had made, and that were live at its peak.
---@field pass_peak {bytes: integer, index: integer}? The most that was ever live in a forward or backward pass.

---A step's requests are b.by_birth[first..last], and `at` is the one that corresponds to the failed request.
---@alias moonpool.Precedent {first: integer, last: integer, at: integer, ends: moonpool.StepEnd, is_first: boolean}

---@param b moonpool.BlockLifetimes
---@param ends moonpool.StepEnd[]
---@param index integer
---@param site string
---@return moonpool.Precedent[] precedents
---@return integer last The place in b.by_birth of the last block that the failing step got.
local function find_precedents(b, ends, index, site)
  local windows, number, last = {}, 1, 0
  for at, id in ipairs(b.by_birth) do
    if b.born[id] >= index then break end
    while ends[number] and ends[number].index < b.born[id] do
      number = number + 1
    end
    if b.born[id] > 0 then
      local window = windows[number] or { first = at, ends = ends[number], is_first = number == 1 }
      window[#window + 1] = stacks.site(b.frames[id]) == site and at or nil
      windows[number], window.last, last = window, at, at
    end
  end
  while ends[number] and ends[number].index < index do
    number = number + 1
  end
  local occurrence, precedents = #(windows[number] or {}) + 1, {}
  for earlier = 1, number - 1 do
    local window = windows[earlier] or {}
    window.at = window[occurrence]
    precedents[#precedents + 1] = window.at and window or nil
  end
  return precedents, last
end

---The one whose request is nearest in size, and then the latest. A first step also builds what lasts.
---@param b moonpool.BlockLifetimes
---@param precedents moonpool.Precedent[]
---@param size integer
---@return moonpool.Precedent?
local function nearest(b, precedents, size)
  local best, least = nil, math.huge
  for _, precedent in ipairs(precedents) do
    local distance = math.abs(b.requested[b.by_birth[precedent.at]] - size)
    if not best or best.is_first or distance <= least then
      best, least = precedent, distance
    end
  end
  return best
end

---Gives a function from a size in the earlier step to that in the failing one. It is never smaller.
---@param b moonpool.BlockLifetimes
---@param precedent moonpool.Precedent
---@param last integer
---@param size integer
---@param fixed table<integer, any> Sizes that do not depend on the batch.
---@return fun(size: integer): number
local function scaling(b, precedent, last, size, fixed)
  local sums, counts, known, old_sum, new_sum = {}, {}, {}, 0, 0
  for back = 0, math.min(COMPARED, precedent.at - precedent.first, last) do
    local old, new = b.by_birth[precedent.at - back], back > 0 and b.by_birth[last + 1 - back]
    if new and stacks.site(b.frames[old]) ~= stacks.site(b.frames[new]) then break end
    local before, after = b.requested[old], math.max(b.requested[old], new and b.requested[new] or size)
    sums[before], counts[before] = (sums[before] or 0) + after, (counts[before] or 0) + 1
    known[before] = sums[before] / counts[before] -- An activation may happen to have a weight's size.
    if after > before then
      old_sum, new_sum = old_sum + before, new_sum + after
    end
  end
  local factor = old_sum > 0 and new_sum / old_sum or 1
  return function(bytes)
    return known[bytes] or fixed[bytes] and bytes or bytes * factor
  end
end

---@param b moonpool.BlockLifetimes
---@param d moonpool.Diagnosis Of an OOM that is in the trace, with its holders and its steps' ends.
---@return moonpool.Outlook
function outlook.of(b, d)
  local request, fixed = assert(d.request), {}
  local precedents, last = find_precedents(b, d.ends, d.index, stacks.site(request.frames))
  local precedent = nearest(b, precedents, request.size)
  if not precedent then return {} end
  for _, row in ipairs(d.holders) do
    if row.kind == "parameters" then
      fixed[row.size], fixed[row.size / 2] = true, true -- Autocast makes copies of half the size.
    end
  end
  local scaled, from, changes = scaling(b, precedent, last, request.size, fixed), b.born[b.by_birth[precedent.at]], {}
  for at = 1, precedent.last do
    local id = b.by_birth[at]
    -- What a first step keeps for good, the failing one has already.
    if b.died[id] > from and not (precedent.is_first and b.died[id] > d.index) then
      local bytes = at >= precedent.first and scaled(b.requested[id]) or b.requested[id]
      changes[b.born[id]], changes[b.died[id]] = (changes[b.born[id]] or 0) + bytes, (changes[b.died[id]] or 0) - bytes
    end
  end
  local rise, most, peak = 0, 0, from
  for index = from + 1, precedent.ends.index do
    rise = rise + (changes[index] or 0)
    if rise > most then
      most, peak = rise, index
    end
  end
  local peak_ids = {}
  for at = precedent.first, precedent.last do
    local id = b.by_birth[at]
    peak_ids[#peak_ids + 1] = b.born[id] <= peak and peak < b.died[id] and id or nil
  end
  return { rest_bytes = math.ceil(most), step = precedent.ends.step, peak_ids = peak_ids }
end

---@param b moonpool.BlockLifetimes
---@param index integer
---@return {bytes: integer, index: integer}
function outlook.pass_peak(b, index)
  local freed, at, live, peak = {}, 0, 0, { bytes = 0, index = 0 }
  for _, id in ipairs(b.by_birth) do
    if b.born[id] > index then break end
    for moment = at + 1, b.born[id] do
      live = live - (freed[moment] or 0)
    end
    at, live, freed[b.died[id]] = b.born[id], live + b.requested[id], (freed[b.died[id]] or 0) + b.requested[id]
    local origin = origins.of(b.frames[id])
    if (origin == "forward" or origin == "backward") and live > peak.bytes then
      peak.bytes, peak.index = live, at
    end
  end
  return peak
end

return outlook

-- The pattern that a step makes beside those that have ended.

local trend = {}

-- A change below this share of what is needed is noise.
local NOISE_SHARE = 1 / 200

trend.PATTERNS = { first_step = true, steady = true, growth = true, spike = true }

---@class moonpool.Trend
---@field pattern "first_step"|"steady"|"growth"|"spike"
---@field first_step integer That of the first record.
---@field growth integer How far the floor between steps has risen since then.
---@field swing integer What this step wants above its floor.
---@field earlier_swing integer The most that an earlier one did.

---A floor holds the last batch's outputs, so it wavers. It has risen if it has stayed above the whole first half.
---@param records moonpool.StepRecord[]
---@param noise number
---@return boolean
local function has_risen(records, noise)
  local first, last, early = records[1], records[#records], 0
  local half = first.step + (last.step - first.step - 1) / 2
  local late = records[3] and math.min(last.floor, records[#records - 1].floor) or last.floor
  for at = 1, #records - 1 do
    if records[at].step <= half then early = math.max(early, records[at].floor) end
  end
  return #records > 1 and late > early and last.floor - early > noise
end

---@param records moonpool.StepRecord[]
---@param needed integer What this step wants in all.
---@param live moonpool.Kinds
---@param later_state integer What optimisers have added since the first step, which is no growth.
---@return moonpool.Trend
function trend.of(records, needed, live, later_state)
  local self, first = { pattern = "first_step", first_step = 0, growth = 0, swing = 0, earlier_swing = 0 }, records[1]
  if not first then return self end
  local floor, noise = records[#records].floor, needed * NOISE_SHARE
  self.first_step, self.swing = first.step, math.max(0, needed - floor)
  self.growth = math.max(0, floor - first.floor - later_state)
  -- The floor before the first record is not known, so its swing is a guess: the floor less what a first step adds.
  local before = math.max(0, floor - live.optimizer - live.gradients)
  self.earlier_swing = records[2] and 0 or math.max(0, first.peak - before)
  for at = 2, #records do
    self.earlier_swing = math.max(self.earlier_swing, records[at].swing)
  end
  local spike = self.swing - self.earlier_swing
  self.pattern = self.growth > math.max(spike, noise) and has_risen(records, noise) and "growth"
    or spike > noise and "spike"
    or "steady"
  return self
end

return trend

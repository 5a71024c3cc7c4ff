-- Finds the highest number that fits in few tries, since the need is nearly a straight line in it.

local search = {}

local GUESSES = 5 -- After so many tries the line has failed, and every other try bisects.

---@alias moonpool.FitPoint {number: integer, fits: boolean, need: number?}

---Where the line through the two points that are nearest the room meets it. With one point, the line goes through 0.
---@param points moonpool.FitPoint[]
---@param room number
---@return number?
local function crossing(points, room)
  local known = {}
  for _, point in ipairs(points) do
    known[#known + 1] = point.need and point or nil
  end
  table.sort(known, function(a, b)
    return math.abs(a.need - room) < math.abs(b.need - room)
  end)
  local near, far = known[1], known[2] or { number = 0, need = 0 }
  local slope = near and (near.need - far.need) / (near.number - far.number)
  return near and slope > 0 and slope < math.huge and near.number + (room - near.need) / slope or nil
end

---@param low integer
---@param high integer
---@param room number What a need must not exceed.
---@param try fun(number: integer, is_likely_to_fit: boolean): boolean, number? Whether it fits, and its need if known.
---@param tried integer[] Numbers that cost nothing to try.
---@return integer? largest It fits, and the next does not or is out of range. Nil if `low` does not fit.
function search.largest(low, high, room, try, tried)
  local points, fitting, failing = {}, low - 1, high + 1

  ---@param number integer
  ---@param is_likely_to_fit boolean
  local function add(number, is_likely_to_fit)
    local fits, need = try(number, is_likely_to_fit)
    points[#points + 1] = { number = number, fits = fits, need = need }
    if number > fitting and number < failing then
      fitting, failing = fits and number or fitting, fits and failing or number
    end
  end

  for _, number in ipairs(tried[1] and tried or { high }) do
    add(number, false)
  end
  local tries = 0
  while failing - fitting > 1 do
    tries = tries + 1
    local guess = (tries <= GUESSES or tries % 2 == 1) and crossing(points, room) or nil
    local number = math.max(fitting + 1, math.min(failing - 1, math.floor(guess or (fitting + failing) / 2)))
    add(number, #points > 1 and number <= (guess or 0))
  end
  return fitting >= low and fitting or nil
end

return search

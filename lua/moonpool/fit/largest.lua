-- Finds the highest number with which a command fits, under moonpool and under PyTorch's allocator.

local search = require("moonpool.fit.search")
local size = require("moonpool.size")
local start = require("moonpool.fit.start")
local terminal = require("moonpool.terminal")
local trial = require("moonpool.fit.trial")
local users = require("moonpool.fit.users")

---So far above the card, the live peak guides a search as well as the need, which takes many replays.
local FAR_ABOVE = 1.25

---@param what moonpool.FitJob
---@param range {low: integer, high: integer}
---@param label string
---@return moonpool.Trial
---@return table<string, integer> largest By policy.
return function(what, range, label)
  local trials, tried, largest = {}, {}, {}
  local context_bytes = start.context_bytes(what)
  local room_bytes = what.card.bytes - context_bytes

  ---@param number integer
  ---@param is_likely_to_fit boolean
  ---@return moonpool.Trial
  local function trial_of(number, is_likely_to_fit)
    if trials[number] then return trials[number] end
    local digits, words = ("%.0f"):format(number), {}
    for at, word in ipairs(what.words) do
      words[at] = word:gsub("{}", digits)
    end
    local this = setmetatable({ words = words }, { __index = what })
    local made = trial.run(this, label .. " with " .. digits, { ample_first = not is_likely_to_fit })
    local peak = made.exceeds_bytes and "over " .. size.format(made.exceeds_bytes) or size.format(made:peak_live())
    terminal.say(("%s %s: its live peak is %s"):format(digits, made:fits("default") and "fits" or "does not fit", peak))
    trials[number], tried[#tried + 1] = made, number
    return made
  end

  for _, policy in ipairs({ "default", "pytorch" }) do
    largest[policy] = search.largest(range.low, range.high, room_bytes, function(number, is_likely_to_fit)
      local made = trial_of(number, is_likely_to_fit)
      if made.exceeds_bytes or made:leaks() or made:depends_on_card() then return false end
      local held_bytes = users.held_bytes(made.users[1])
      local need = held_bytes > FAR_ABOVE * what.card.bytes and held_bytes or made:need(policy)
      return made:fits(policy), need - context_bytes
    end, { unpack(tried) })
  end
  return trials[largest.default or range.low], largest
end

-- A job that does not train keeps its weights in more bits than it needs.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "smaller_weights",
  sign = function(d)
    return not signs.trains(d)
  end,
  saves = function(at)
    return at.parameters / 2
  end,
  words = function(saved)
    return ("Keep the weights in half as many bits: that saves %s."):format(saved)
  end,
}

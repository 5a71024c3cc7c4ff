-- The optimiser's state is too large for the card.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "smaller_optimizer",
  sign = signs.trains,
  saves = function(at)
    return at.optimizer
  end,
  words = function(saved)
    return ("Use an optimiser with little state, such as Adafactor: that saves up to %s."):format(saved)
  end,
}

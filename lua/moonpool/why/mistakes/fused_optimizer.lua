-- The optimiser makes temporaries for all its parameters at once.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "fused_optimizer",
  sign = signs.trains,
  saves = function(at)
    return at.optimizer_temporaries
  end,
  words = function(saved)
    return ("Give the optimiser fused=True: that saves %s of temporaries."):format(saved)
  end,
}

-- One call site holds tensors that are no part of the model or of this step.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "free_tensors",
  sign = function(d)
    return signs.largest_site(d, "other")
  end,
  saves = function(_, site)
    return site.size
  end,
  words = function(saved, site)
    return ("Free the %s from %s, or keep them on the CPU."):format(saved, site.site)
  end,
}

-- The last step's gradients are still live in the forward pass.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "zero_grad",
  sign = function(d)
    return d.request.origin == "forward"
      and signs.trains(d)
      and signs.largest_site(d, "gradients", true)
      and not signs.is_made_in(d, "gradients", "parallel/distributed.py")
  end,
  saves = function(at)
    return at.gradients
  end,
  words = function(saved)
    local advice = "Call zero_grad(set_to_none=True) before the forward pass: that saves %s until the backward pass."
    return advice:format(saved)
  end,
}

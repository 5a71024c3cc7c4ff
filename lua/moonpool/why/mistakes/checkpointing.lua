-- Every layer keeps its activations for the backward pass.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "checkpointing",
  sign = function(d)
    return { share = d.activations.checkpoint_share, trains = signs.trains(d) }
  end,
  saves = function(at, found)
    return at.activations * found.share
  end,
  words = function(saved, found)
    local verb = found.trains and "Checkpoint" or "If the job trains, checkpoint"
    return ("%s activations: that saves about %s."):format(verb, saved)
  end,
}

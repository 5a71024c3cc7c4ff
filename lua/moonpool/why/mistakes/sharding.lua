-- One GPU holds too large a share of the parameters, gradients and optimiser state.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "sharding",
  degrees = { 2, 4, 8, 16, 32, 64 },
  sign = function(d)
    if not signs.trains(d) then return nil end
    local fsdp = "distributed/fsdp"
    local is_sharded = signs.is_made_in(d, "parameters", fsdp) or signs.is_made_in(d, "communication", fsdp)
    return { is_sharded = is_sharded, has_buckets = signs.has_buckets(d) }
  end,
  saves = function(at, found, ranks)
    local state = at.parameters + at.gradients + at.optimizer + at.optimizer_temporaries
    return state * (1 - 1 / ranks) + (found.has_buckets and at.communication or 0)
  end,
  words = function(saved, found, ranks)
    local advice = found.is_sharded and "Shard over %d times as many GPUs: that saves %s on each."
      or "Shard the model with FSDP over %d GPUs: that saves %s on each, less the layers that it gathers."
    return advice:format(ranks, saved)
  end,
}

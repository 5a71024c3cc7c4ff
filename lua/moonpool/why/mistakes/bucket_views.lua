-- DistributedDataParallel keeps a second copy of the gradients.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "bucket_views",
  sign = function(d)
    return signs.trains(d) and signs.has_buckets(d)
  end,
  saves = function(at)
    return math.min(at.communication, at.gradients)
  end,
  words = function(saved)
    return ("Give DistributedDataParallel gradient_as_bucket_view=True: that saves %s."):format(saved)
  end,
}

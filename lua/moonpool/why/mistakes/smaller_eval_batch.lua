-- A job that trains evaluates on too large a batch.

local batch = require("moonpool.why.batch")
local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "smaller_eval_batch",
  sign = function(job)
    return signs.trains(job) and batch.sign(job, true)
  end,
  edit = batch.edit,
  words = function(job, found, share)
    local name = signs.for_framework(job, { "evaluation's batch", trainer = "per_device_eval_batch_size" })
    return batch.words(found, share, name)
  end,
}

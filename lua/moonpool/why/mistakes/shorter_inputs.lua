-- A batch of one is too large for the card.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "shorter_inputs",
  is_rough = true,
  unless = "shorter_batch",
  sign = function(job)
    return signs.batch(job, signs.is_evaluating(job)) == 1
      and job:select(function(id)
        return job.kind[id] == "activations" and not job.is_fixed[id]
      end)
  end,
  edit = function(edit, _, ids)
    edit:scale(ids, 1 / 2)
  end,
  words = function(job)
    local call = signs.current_call(job)
    local shape = call and call.facts and call.facts.shape
    return ("The batch is 1 already, so make each input smaller%s."):format(
      shape and " than " .. table.concat(shape, " x ") or ""
    )
  end,
}

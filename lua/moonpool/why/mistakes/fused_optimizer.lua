-- Adam makes temporaries for all its parameters at once.

local paths = require("moonpool.why.paths")
local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "fused_optimizer",
  is_for_training = true,
  sign = function(job)
    local is_foreach = paths.any(function(frame)
      return frame.name:find("^_multi_tensor_adamw?$")
    end)
    local ids = job:select(function(id)
      local is_expected = not job.frames[id] and job.born[id] > job.index
      return job.kind[id] == "optimizer_temporaries" and (is_foreach(job.path[id]) or is_expected)
    end)
    return ids[1] and ids
  end,
  edit = function(edit, _, ids)
    edit:scale(ids, 0)
  end,
  words = function(job)
    local words =
      { "Give the optimiser fused=True", trainer = 'Set optim="adamw_torch_fused" in the TrainingArguments' }
    return signs.for_framework(job, words) .. ", so that its step makes no temporaries."
  end,
}

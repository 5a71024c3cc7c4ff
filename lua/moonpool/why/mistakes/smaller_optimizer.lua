-- The optimiser's state is too large for the card.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "smaller_optimizer",
  is_for_training = true,
  sign = function(job)
    local found = { state = job:of_kind("optimizer"), temporaries = job:of_kind("optimizer_temporaries"), largest = 0 }
    found.state = job:select(function(id) -- Master weights were not made by the optimiser, and would stay.
      return job.origin[id]:find("^optimizer") or not job.frames[id] or not job.path[id].outer
    end, found.state)
    for _, id in ipairs(job:of_kind("gradients")) do
      found.largest = math.max(found.largest, job.frames[id] and job.size[id] or 0)
    end
    found.is_rough = job:uses("/deepspeed/") or job:uses("distributed/fsdp/")
    return found.state[1] and not job:uses("adafactor") and found
  end,
  edit = function(edit, job, found)
    edit:scale(found.state, 0)
    edit:scale(found.temporaries, 0)
    -- Adafactor updates one weight at a time, with a temporary of its size, and another from the weight before.
    for _, step_end in ipairs(job.ends) do
      edit:add(2 * found.largest, step_end.index, step_end.index + 1)
    end
  end,
  words = function(job)
    return signs.for_framework(job, {
      "Use an optimiser with little state, such as torch.optim.Adafactor.",
      trainer = 'Use an optimiser with little state, such as optim="adafactor" in the TrainingArguments.',
    })
  end,
}

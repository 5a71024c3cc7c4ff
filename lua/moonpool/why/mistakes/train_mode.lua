-- Checkpointing is on, but does nothing, since the model is in eval mode.

local checkpointing = require("moonpool.why.mistakes.checkpointing")

local WORDS = "Gradient checkpointing is on but idle in eval mode, which eval() and from_pretrained() both set."

---@type moonpool.Mistake
return {
  change = "train_mode",
  is_fault = true,
  is_for_training = true,
  is_made_last = true,
  sign = function(job)
    local pass = job.pass[job.newest] or job.passes[#job.passes]
    for _, call in ipairs(pass and pass.calls or {}) do
      if call.facts and call.facts.has_idle_checkpoints then return checkpointing.sign(job) end
    end
  end,
  edit = checkpointing.edit,
  words = function()
    return "Call model.train() before training. " .. WORDS
  end,
  hint = function(_, call)
    return call.has_graph and call.has_idle_checkpoints and WORDS
  end,
}

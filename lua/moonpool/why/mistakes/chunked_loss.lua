-- The logits of every token over a large vocabulary are made at once, and the loss makes several more of that size.

local logits = require("moonpool.why.logits")
local signs = require("moonpool.why.signs")
local size = require("moonpool.size")

local CHUNKS = 16

---@type moonpool.Mistake
return {
  change = "chunked_loss",
  is_made_last = true,
  sign = function(job)
    local found = logits.of(job) --[[@as table]]
    found.is_rough = signs.is_evaluating(job)
    return found[1] and found
  end,
  edit = function(edit, job, found)
    edit:scale(found, 1 / CHUNKS)
    -- Each chunk makes a gradient for the head's weights, beside the sum of those before it, and its logits again.
    for _, head in ipairs(found.heads) do
      local moment = job.born[head.gradient]
      edit:add(job.size[head.gradient], job.pass[head.loss].turn + 1, moment + 1)
      edit:add(edit.size[head.loss], moment, moment + 1)
    end
  end,
  words = function(job, found)
    local held = job:held(found) > 0 and (" hold %s"):format(size.format(job:held(found))) or " come next"
    local opening = ("The logits from %s%s."):format(assert(signs.largest_site(job, { found[1] })).site, held)
    if found.is_rough then
      local switch = signs.for_framework(job, { "", transformers = " For the last token's, pass logits_to_keep=1." })
      return "Compute only the logits that you need, or a few tokens' at a time. " .. opening .. switch
    end
    local how = (
      "Split the last hidden states into %d chunks, and run the head and the loss on each through "
      .. "torch.utils.checkpoint."
    ):format(CHUNKS)
    how = signs.for_framework(job, {
      how,
      trainer = "Set use_liger_kernel=True in the TrainingArguments, or do so yourself. " .. how,
      transformers = "Call the base model, model.model(...), in place of passing labels. " .. how,
    })
    return ("Compute the loss in chunks. %s %s"):format(opening, how)
  end,
}

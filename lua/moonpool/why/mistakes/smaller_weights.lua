-- Weights that do not train are kept in more bits than they need.

local guesses = require("moonpool.why.guesses")
local paths = require("moonpool.why.paths")
local signs = require("moonpool.why.signs")
local size = require("moonpool.size")

---@type moonpool.Mistake
return {
  change = "smaller_weights",
  sign = function(job)
    local trains, left = signs.trains(job), {}
    local is_upcast = paths.any(function(frame)
      return frame.name == "prepare_model_for_kbit_training"
    end)
    for bytes, count in pairs(trains and job.facts.frozen or job.facts.full) do
      left[bytes] = count
    end
    local found = job:select(function(id)
      local is_weight = job.kind[id] == "parameters" or is_upcast(job.path[id])
      return is_weight
        and (
          guesses.take(left, job.size[id]) or is_upcast(job.path[id]) and (id == job.newest or not job.facts.is_known)
        )
    end, job.live) --[[@as table]]
    found.is_upcast = found[1] and is_upcast(job.path[found[#found]])
    found.is_frozen = trains or next(job.facts.frozen) ~= nil
    if
      found[1] and (trains or job:held(found) > job:held(job:of_kind("parameters", job.live)) / 2) or found.is_upcast
    then
      return found
    end
    found = trains and {} or job:of_kind("parameters", job.live) --[[@as table]]
    found.is_rough, found.is_unknown = true, true
    return found[1] and found
  end,
  edit = function(edit, job, found)
    edit:scale(found, 1 / 2)
    for id = 1, found.is_unknown and 0 or job.count do
      if job.is_fixed[id] and not job.in_backward[id] and job.facts.frozen[2 * job.size[id]] then edit.size[id] = 0 end
    end
  end,
  at_best = function(edit, job)
    edit:scale(job:of_kind("activations"), 1 / 2)
  end,
  words = function(job, found)
    local held = size.format(job:held(found))
    if found.is_upcast then
      local advice = "Leave out prepare_model_for_kbit_training(), which is for quantised models. It casts this one's "
        .. "frozen weights to 32 bits, where they hold %s."
      return advice:format(held)
    elseif found.is_unknown then
      local how = job.facts.is_known and "Quantise them."
        or "If they are in 32 bits, use bfloat16; if not, quantise them."
      return ("The weights hold %s. %s"):format(held, how)
    end
    local loading = "Load the model with dtype=torch.bfloat16."
    local how = signs.for_framework(job, {
      "Call .to(torch.bfloat16) on their module before it goes to the GPU.",
      transformers = loading,
      diffusers = "Load the model with torch_dtype=torch.bfloat16.",
    })
    return ("Keep the %sweights in 16 bits. In 32 they hold %s. %s"):format(
      found.is_frozen and "frozen " or "",
      held,
      how
    )
  end,
}

-- Other models stay on the GPU while one runs: a pipeline's, or that of an earlier trial.

local signs = require("moonpool.why.signs")
local size = require("moonpool.size")

---@type moonpool.Mistake
return {
  change = "idle_models",
  is_rough = true,
  sign = function(job)
    local current, found, is_used = signs.current_call(job), { bytes = 0 }, {}
    local pass = job.pass[job.newest]
    for _, call in ipairs(pass and pass.calls or { current }) do
      if not (call.facts and call.facts.model) then return nil end
      is_used[call.facts.model] = true
    end
    for _, model in ipairs(next(is_used) and job.facts.models or {}) do
      if not is_used[model.id] then
        found[#found + 1], found.bytes = model.name, found.bytes + model.bytes
      end
    end
    return found[1] and found
  end,
  edit = function(edit, job, found)
    edit:add(-math.min(found.bytes, job:held(job:of_kind("parameters", job.live))), 0, job.last + 1)
  end,
  words = function(job, found)
    local how = signs.for_framework(job, {
      "Delete what you no longer need, with its optimiser, or move it to the CPU meanwhile.",
      diffusers = "Call enable_model_cpu_offload() on the pipeline, or move them to the CPU meanwhile.",
    })
    local advice = "Models that are not running hold %s: %s. %s"
    return advice:format(size.format(found.bytes), table.concat(found, ", "), how)
  end,
}

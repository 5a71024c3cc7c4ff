-- The last step's gradients are still live in the forward pass.

local passes = require("moonpool.why.passes")

---@type moonpool.Mistake
return {
  change = "zero_grad",
  is_fault = true,
  is_for_training = true,
  sign = function(job)
    if job:uses("/deepspeed/") then return nil end -- Its engine owns the gradients.
    local found, next_pass = { ends = {} }, {}
    for at = #job.passes, 1, -1 do
      next_pass[passes.step_at(job, job.born[job.passes[at].first]) - 1] = job.passes[at]
    end
    for _, id in ipairs(job:of_kind("gradients")) do
      local step = passes.step_at(job, job.born[id])
      local pass, step_end = next_pass[step], job.ends[step]
      if pass and step_end and job.died[id] > job.born[pass.first] and job.in_backward[id] then
        found[#found + 1], found.ends[id] = id, step_end.index
        -- Those that are zeroed in place would be made again in each backward pass.
        found.is_rough = found.is_rough or job.died[id] > pass.over and pass.over ~= job.cut
      end
    end
    return found[1] and found
  end,
  edit = function(edit, _, found)
    for id, moment in pairs(found.ends) do
      edit:free(id, moment + 1)
    end
  end,
  words = function()
    return "Call zero_grad(set_to_none=True) just after the optimiser's step, and so before the forward pass."
  end,
}

-- DistributedDataParallel keeps a second copy of the gradients.

local signs = require("moonpool.why.signs")

---@type moonpool.Mistake
return {
  change = "bucket_views",
  is_fault = true,
  is_for_training = true,
  sign = function(job)
    if not signs.is_made_in(job, "communication", "parallel/distributed.py") then return nil end
    local ids = job:select(function(id)
      return job.kind[id] == "gradients" and job.origin[id] ~= "communication"
    end)
    return ids[1] and ids
  end,
  edit = function(edit, job, ids)
    for _, id in ipairs(ids) do
      if job.in_backward[id] then
        edit:free(id, job.born[id] + 1)
      else
        edit.size[id] = 0
      end
    end
  end,
  words = function()
    return "Give DistributedDataParallel gradient_as_bucket_view=True. It keeps a second copy of the gradients."
  end,
}

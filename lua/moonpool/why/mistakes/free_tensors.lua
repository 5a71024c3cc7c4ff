-- One call site holds tensors that are no part of the model or of this step.

local signs = require("moonpool.why.signs")
local size = require("moonpool.size")
local stacks = require("moonpool.snapshot.stacks")

---@type moonpool.Mistake
return {
  change = "free_tensors",
  unless = "loaded_copy",
  sign = function(job)
    local others = job:select(function(id)
      local is_weight = job.origin[id] == "loading" and not job.facts.is_known
      return job.kind[id] == "other"
        and job.path[id].outer
        and not (job.is_workspace[id] or is_weight)
        and id ~= job.newest
    end, job.live)
    local site = signs.largest_site(job, others)
    return site
      and {
        site = site,
        ids = job:select(function(id)
          return stacks.site(job.frames[id]) == site.site
        end, others),
      }
  end,
  edit = function(edit, _, found)
    edit:scale(found.ids, 0)
  end,
  words = function(_, found)
    return ("Free the %s from %s, or keep them on the CPU."):format(size.format(found.site.size), found.site.site)
  end,
}

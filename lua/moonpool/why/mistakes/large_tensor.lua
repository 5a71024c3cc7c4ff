-- One operation makes a tensor that dwarfs all else, as a broadcast over all pairs does.

local size = require("moonpool.size")
local stacks = require("moonpool.snapshot.stacks")

-- It is so many times as large as any block that is not of its own line.
local LEAST_RATIO = 8

---@type moonpool.Mistake
return {
  change = "large_tensor",
  is_rough = true,
  unless = "fused_attention",
  sign = function(job)
    local largest, other = job.live[1], 0
    for _, id in ipairs(job.live) do
      largest = job.size[id] > job.size[largest] and id or largest
    end
    local path = job.path[largest]
    if not largest or not path.outer or job.in_backward[largest] or job.origin[largest] == "loading" then return nil end
    for _, id in ipairs(job.live) do
      other = math.max(other, job.path[id] ~= path and job.size[id] or 0)
    end
    local is_layers = path.filename:find("torch[/\\]nn[/\\]")
    local is_fresh = job.newest - largest < LEAST_RATIO and job.kind[largest] == "activations"
    return is_fresh
      and not is_layers
      and other > 0
      and job.size[largest] >= LEAST_RATIO * other
      and { largest = largest }
  end,
  edit = function(edit, job, found)
    edit:scale(
      job:select(function(id)
        return job.path[id] == job.path[found.largest]
      end),
      1 / LEAST_RATIO
    )
  end,
  words = function(job, found)
    local advice = "%s makes one tensor of %s, far larger than any other. Look for a broadcast that you did not mean, "
      .. "or work through the rows in chunks."
    return advice:format(stacks.site(job.frames[found.largest]), size.format(job.size[found.largest]))
  end,
}

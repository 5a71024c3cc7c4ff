-- A checkpoint was loaded onto the GPU, and is still there beside the weights that it filled.

local guesses = require("moonpool.why.guesses")
local paths = require("moonpool.why.paths")
local signs = require("moonpool.why.signs")
local size = require("moonpool.size")

---@type moonpool.Mistake
return {
  change = "loaded_copy",
  is_fault = true,
  sign = function(job)
    local is_loaded = paths.any(function(frame)
      return frame.filename:find("torch[/\\]serialization%.py$") or frame.filename:find("safetensors[/\\]torch%.py$")
    end)
    -- Without a census, the optimiser's state cannot be told from the checkpoint that it came in.
    local weights, ids, weight_bytes, bytes = {}, {}, 0, 0
    for _, id in ipairs(job.live) do
      if job.kind[id] == "parameters" and not is_loaded(job.path[id]) then
        weights[job.size[id]], weight_bytes = (weights[job.size[id]] or 0) + 1, weight_bytes + job.size[id]
      end
    end
    local is_from_file = false
    for _, id in ipairs(job.live) do
      local is_unused = (job.kind[id] == "other" or job.kind[id] == "activations")
        and not job.pass[id]
        and not job.call[id]
      local in_file = is_loaded(job.path[id]) and (is_unused or not job.facts.is_known)
      local is_old = job.kind[id] == "other" and job.path[id].outer
      if (in_file or is_unused and is_old) and guesses.take(weights, job.size[id]) then
        ids[#ids + 1], bytes, is_from_file = id, bytes + job.size[id], is_from_file or in_file
      end
    end
    local is_copy = ids[2] and (is_from_file or bytes > weight_bytes / 2)
    return is_copy and { ids = ids, is_from_file = is_from_file }
  end,
  edit = function(edit, _, found)
    edit:scale(found.ids, 0)
  end,
  words = function(job, found)
    local advice = "A second copy of the weights from %s holds %s. Keep it on the CPU, or delete it."
    if found.is_from_file then
      advice = 'The checkpoint from %s is still on the GPU, where it holds %s. Load it with map_location="cpu", or for '
        .. 'safetensors with device="cpu".'
    end
    return advice:format(assert(signs.largest_site(job, found.ids)).site, size.format(job:held(found.ids)))
  end,
}

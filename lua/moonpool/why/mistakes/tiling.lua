-- A whole large image goes through convolutions at once, as in a VAE's decoder.

local paths = require("moonpool.why.paths")
local signs = require("moonpool.why.signs")
local size = require("moonpool.size")

-- One sample's feature map takes at least this share of what is live.
local LEAST_SHARE = 1 / 10

---@type moonpool.Mistake
return {
  change = "tiling",
  is_rough = true,
  sign = function(job)
    local call, is_convolution = signs.current_call(job), paths.in_file("nn/modules/conv.py")
    if not call or not signs.is_evaluating(job) then return nil end
    local found, largest, samples = { call = call }, 0, call.facts and call.facts.batch or 1
    for id = call.first, call.last do
      found[#found + 1] = job.kind[id] == "activations" and id or nil
      largest = math.max(largest, is_convolution(job.path[id]) and job.size[id] or 0)
    end
    found.bytes = math.floor(largest / samples)
    return found.bytes >= LEAST_SHARE * job.live_bytes and found
  end,
  edit = function(edit, _, found)
    edit:scale(found, 1 / 4)
  end,
  words = function(job, found)
    local how = signs.for_framework(job, {
      "Cut it into overlapping tiles, and run the model on each.",
      diffusers = "Call enable_tiling() on the VAE.",
    })
    local advice = "Process the image in tiles. A feature map of the call at %s takes up to %s. %s"
    return advice:format(signs.own_caller(found.call), size.format(found.bytes), how)
  end,
}

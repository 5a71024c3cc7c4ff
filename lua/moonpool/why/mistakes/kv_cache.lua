-- Generation keeps the keys and values of every token.

local paths = require("moonpool.why.paths")
local repeats = require("moonpool.why.repeats")
local signs = require("moonpool.why.signs")
local size = require("moonpool.size")

---@type moonpool.Mistake
return {
  change = "kv_cache",
  is_rough = true,
  sign = function(job)
    if not signs.is_evaluating(job) then return nil end
    local is_cache, grows = paths.in_file("transformers/cache_utils.py"), {}
    for _, rise in ipairs(repeats.rises(job)) do
      grows[job.path[rise.ids[1]]] = rise.is_replaced and rise.is_in_model and rise.count > 1
    end
    local ids = job:select(function(id)
      return grows[job.path[id]] or is_cache(job.path[id])
    end)
    return ids[1] and ids
  end,
  edit = function(edit, _, ids)
    edit:scale(ids, 1 / 2)
  end,
  words = function(job, ids)
    local advice = "The cache of keys and values holds %s, and grows with each token. Generate fewer tokens, or fewer "
      .. "sequences at once%s."
    local switch =
      signs.for_framework(job, { "", transformers = ', or pass cache_implementation="offloaded" to generate()' })
    return advice:format(size.format(job:held(ids)), switch)
  end,
}

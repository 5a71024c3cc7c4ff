-- What the changes to the batch of training and of evaluation share.

local signs = require("moonpool.why.signs")

local batch = {}

local MOST_HALVINGS = 6

---@class moonpool.BatchSign
---@field ids integer[] The blocks that grow with it.
---@field samples integer?
---@field degrees number[] What is left of it, as a share.
---@field is_rough boolean

---Nil for a batch of one.
---@param job moonpool.Job
---@param is_evaluation boolean
---@return moonpool.BatchSign?
function batch.sign(job, is_evaluation)
  local samples, degrees = signs.batch(job, is_evaluation), {}
  local ids = job:select(function(id)
    local grows = job.kind[id] == "activations" and not (job.is_fixed[id] or job.is_lasting[id])
    return grows and (job.in_evaluation[id] or false) == is_evaluation
  end)
  for halvings = 1, samples and math.log(samples + 0.5, 2) or MOST_HALVINGS do
    degrees[halvings] = samples and math.floor(samples / 2 ^ halvings) / samples or 2 ^ -halvings
  end
  local has_model = job.calls[1] or job.passes[1] or job.origin[job.newest] == "forward"
  if not (ids[1] and degrees[1] and has_model) then return nil end
  return { ids = ids, samples = samples, degrees = degrees, is_rough = not samples }
end

---@param edit moonpool.Edit
---@param _ moonpool.Job
---@param found moonpool.BatchSign
---@param share number
function batch.edit(edit, _, found, share)
  edit:scale(found.ids, share)
end

---@param found moonpool.BatchSign
---@param share number?
---@return integer? samples
function batch.left(found, share)
  return share and found.samples and math.floor(found.samples * share + 0.5)
end

---@param found moonpool.BatchSign
---@param share number?
---@param name string Such as "the batch".
---@return string
function batch.words(found, share, name)
  if not found.samples then return ("If %s has more than one sample, cut it."):format(name) end
  if not share then return ("Cut %s, which is %d."):format(name, found.samples) end
  return ("Cut %s from %d to %d."):format(name, found.samples, batch.left(found, share))
end

return batch

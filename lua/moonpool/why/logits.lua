-- The blocks that are tokens by vocabulary: a head's logits, what the loss makes of them, and their gradients.

local paths = require("moonpool.why.paths")
local signs = require("moonpool.why.signs")

local logits = {}

-- Logits are at least so many times as large as the states that they come from. Labels and sums are tiny beside them.
local LEAST_RATIO, TINY_SHARE = 4, 1 / 1000
-- Where no loss names them, it is a Linear after the last layer that widens by so much.
local TELLING_RATIO = 16
-- They are within so many requests of the loss, and their gradients within so many of the backward pass's start.
local NEAR = 32

---@class moonpool.Logits
---@field [integer] integer
---@field has table<integer, true>
---@field heads {gradient: integer, loss: integer}[] The gradient of each head's weights, and a block of its loss.

---@param job moonpool.Job
---@return fun(id: integer): boolean
local function loss_test(job)
  local in_loss = paths.any(function(frame)
    return frame.name:find("cross_entropy") or frame.name:find("log_softmax") or frame.name:find("CausalLMLoss")
  end)
  local current = signs.current_call(job)
  local shape = current and current.facts and current.facts.shape
  local items = shape and #shape == 2 and shape[1] * shape[2] * job.facts.vocabulary or 0
  return function(id)
    local is_by_size = job.size[id] == 2 * items or job.size[id] == 4 * items
    local layers = job.pass[id] and job.pass[id].layers or {}
    local is_head = layers[1] and id > layers[#layers].last and job.path[id].filename:find("modules[/\\]linear%.py$")
    is_head = is_head and job.size[id] >= TELLING_RATIO * job.size[layers[#layers].last] and not job.is_fixed[id]
    local is_likely = in_loss(job.path[id]) or is_by_size or job.cut ~= nil and is_head
    return not job.in_backward[id] and job.kind[id] == "activations" and is_likely or false
  end
end

---Adds the blocks that have about a size, in 16 bits or in 32, as far as the first other activation of any weight.
---@param job moonpool.Job
---@param ids integer[]
---@param bytes integer
---@param from integer
---@param to integer
---@return integer? other
local function add_run(job, ids, bytes, from, to)
  for id = from, to, to < from and -1 or 1 do
    if job.kind[id] == "activations" and not job.is_fixed[id] and job.size[id] > TINY_SHARE * bytes then
      if job.size[id] < 0.45 * bytes or job.size[id] > 2.2 * bytes then return id end
      ids[#ids + 1] = id
    end
  end
end

---@param job moonpool.Job
---@param loss integer
---@param found moonpool.Logits
local function add_around(job, loss, found)
  local bytes, ids, pass = job.size[loss], {}, job.pass[loss]
  local states = add_run(job, ids, bytes, loss, math.max(1, loss - NEAR))
  if not (states and ids[1]) or job.size[ids[#ids]] < LEAST_RATIO * job.size[states] then return end
  table.sort(ids)
  local last = math.min(loss + NEAR, pass and pass.backward - 1 or job.count)
  if last > loss then add_run(job, ids, bytes, loss + 1, last) end
  local gradient
  if pass and pass.backward <= pass.last then
    local past = add_run(job, ids, bytes, pass.backward, math.min(pass.last, pass.backward + NEAR)) or pass.backward
    for id = pass.backward, math.min(pass.last, past + 3) do
      local is_weights = job.is_fixed[id] or job.kind[id] == "gradients"
      gradient = is_weights and job.size[id] > (job.size[gradient] or 0) and id or gradient
    end
  end
  for _, id in ipairs(ids) do
    found[#found + 1], found.has[id] = not found.has[id] and id or nil, true
  end
  found.heads[#found.heads + 1] = gradient and { gradient = gradient, loss = loss }
end

---@param job moonpool.Job
---@return moonpool.Logits
function logits.of(job)
  local found, is_loss = { has = {}, heads = {} }, loss_test(job)
  for id = 1, job.count do
    if not found.has[id] and job.size[id] > job.live_bytes / 100 and is_loss(id) then add_around(job, id, found) end
  end
  return found
end

return logits

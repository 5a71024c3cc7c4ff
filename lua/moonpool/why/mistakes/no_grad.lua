-- A model records a graph for a backward pass that never comes.

local passes = require("moonpool.why.passes")
local signs = require("moonpool.why.signs")

-- Without a graph, a block is taken to last for so many more requests.
local REQUESTS = 3

---Whether a backward pass was to follow a call is not in a trace that stops within it. It was not if the job has no
---optimiser, if this site has done without one before, or if the steps so far have trained from elsewhere.
---@param job moonpool.Job
---@param call moonpool.Call
---@return boolean is_unused
---@return boolean is_sure
local function judge(job, call)
  local has_done_without, trains_elsewhere = false, false
  for _, other in ipairs(job.calls) do
    local pass = job.pass[other.first]
    local is_trained = other.is_used_later or pass ~= nil and pass.backward <= pass.last
    if is_trained and other.site == call.site then return false, false end
    trains_elsewhere = trains_elsewhere or is_trained and job.ends[1] ~= nil
    if other.site == call.site and not pass and not has_done_without then
      has_done_without = passes.has_graph(job, other) and (job.is_whole or not passes.has_graph(job, other, job.index))
    end
  end
  local facts = call.facts or {}
  local is_likely = job.facts.has_optimizer == false or trains_elsewhere
  return has_done_without or is_likely, has_done_without or facts.is_training == false
end

---@type moonpool.Mistake
return {
  change = "no_grad",
  is_fault = true,
  is_rough = true,
  sign = function(job)
    local call = signs.current_call(job)
    if not (call and passes.has_graph(job, call)) or call.facts and call.facts.has_graph == false then return nil end
    local is_unused, is_sure = judge(job, call)
    return is_unused and { call = call, is_final = is_sure }
  end,
  edit = function(edit, job, found)
    for _, call in ipairs(job.calls) do
      for id = call.first, call.site == found.call.site and call.last - REQUESTS or 0 do
        if job.kind[id] ~= "parameters" then edit:free(id, job.born[id + REQUESTS]) end
      end
    end
  end,
  words = function(_, found)
    local advice = found.is_final and "Put the call at %s under `with torch.no_grad():`."
      or "Unless a backward pass is to follow, put the call at %s under `with torch.no_grad():`."
    return advice:format(signs.own_caller(found.call))
      .. " It keeps every layer's activations, which eval() does not stop."
  end,
  hint = function(facts, call)
    local is_idle = call.has_graph and call.is_training == false and facts.has_optimizer == false
    return is_idle and "The model is in eval mode, but records a graph: torch.no_grad() is missing."
  end,
}

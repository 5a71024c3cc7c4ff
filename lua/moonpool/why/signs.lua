-- Questions about a diagnosis that the signs of several mistakes ask.

local kinds = require("moonpool.why.kinds")
local stacks = require("moonpool.snapshot.stacks")

local signs = {}

---@param d moonpool.Diagnosis
---@return boolean
function signs.trains(d)
  return d.kinds.gradients + d.kinds.optimizer + kinds.total(d.expected) > 0
    or d.request.origin == "backward"
    or d.request.origin == "optimizer_state"
end

---The call site that holds the most of a kind.
---@param d moonpool.Diagnosis
---@param kind string
---@param only_earlier boolean? Count only what was born before the last step ended.
---@return moonpool.Site?
function signs.largest_site(d, kind, only_earlier)
  local rows = {}
  for _, row in ipairs(d.holders) do
    rows[#rows + 1] = row.kind == kind and (row.is_earlier or not only_earlier) and row or nil
  end
  return stacks.by_site(rows)[1]
end

---Whether any block of a kind has these words in its stack.
---@param d moonpool.Diagnosis
---@param kind string
---@param words string
---@return boolean
function signs.is_made_in(d, kind, words)
  local matches = stacks.matcher(words)
  for _, row in ipairs(d.holders) do
    if row.kind == kind and matches(row.frames) then return true end
  end
  return false
end

---Whether DistributedDataParallel has buckets for the gradients.
---@param d moonpool.Diagnosis
---@return boolean
function signs.has_buckets(d)
  return signs.is_made_in(d, "communication", "parallel/distributed.py")
end

return signs

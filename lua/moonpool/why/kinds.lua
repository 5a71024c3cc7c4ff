-- The kinds of live memory, and the kind of a block that the job has not declared.

local kinds = {}

---@alias moonpool.Kinds table<string, number> Bytes, by kind.

---It is "unknown" if no step has ended, or if the history does not reach back to the last that did.
---@alias moonpool.Birth "this_step"|"earlier"|"unknown"

---Each with its name for files and its label for people.
---@type [string, string][]
kinds.ALL = {
  { "other", "other tensors" },
  { "parameters", "parameters" },
  { "buffers", "buffers" },
  { "gradients", "gradients" },
  { "optimizer", "optimiser state" },
  { "optimizer_temporaries", "optimiser temporaries" },
  { "communication", "DDP and FSDP buffers" },
  { "activations", "activations" },
  { "graph_pools", "graph pools" },
}

---@type table<string, string>
kinds.LABELS = {}
for _, kind in ipairs(kinds.ALL) do
  kinds.LABELS[kind[1]] = kind[2]
end

---@param origin moonpool.JobPart
---@param birth moonpool.Birth
---@param is_in_private_pool boolean
---@return string
function kinds.of_undeclared(origin, birth, is_in_private_pool)
  if is_in_private_pool then return "graph_pools" end
  if origin == "communication" then return "communication" end
  if origin == "optimizer_state" then return "optimizer" end
  if origin == "loading" or birth == "earlier" then return "other" end
  if origin == "optimizer" then return "optimizer_temporaries" end
  return origin == "other" and birth == "unknown" and "other" or "activations"
end

---@param bytes moonpool.Kinds
---@return number
function kinds.total(bytes)
  local sum = 0
  for _, part in pairs(bytes) do
    sum = sum + part
  end
  return sum
end

---A new table that has every kind, with the sum of those that are given.
---@param bytes moonpool.Kinds?
---@param more moonpool.Kinds?
---@return moonpool.Kinds
function kinds.sum(bytes, more)
  local sum = {}
  for kind in pairs(kinds.LABELS) do
    sum[kind] = (bytes and bytes[kind] or 0) + (more and more[kind] or 0)
  end
  return sum
end

---What will be live in the first step of an optimiser. Nil unless one has yet to take it.
---@param live moonpool.Kinds
---@param expected moonpool.Kinds What that step has yet to allocate.
---@return moonpool.Kinds?
function kinds.at_update(live, expected)
  if kinds.total(expected) == 0 then return nil end
  local update = kinds.sum(live, expected)
  update.activations = 0
  update.optimizer_temporaries = math.max(live.optimizer_temporaries, expected.optimizer_temporaries or 0)
  return update
end

---The kinds that hold anything, the largest first. None if nothing is known of any block.
---@param live moonpool.Kinds
---@return {name: string, label: string, bytes: integer}[]
function kinds.listed(live)
  local rows = {}
  for name, bytes in pairs(live) do
    rows[#rows + 1] = bytes > 0 and { name = name, label = kinds.LABELS[name], bytes = bytes } or nil
  end
  table.sort(rows, function(a, b)
    return a.bytes > b.bytes or a.bytes == b.bytes and a.name < b.name
  end)
  return (rows[2] or live.other == 0) and rows or {}
end

return kinds

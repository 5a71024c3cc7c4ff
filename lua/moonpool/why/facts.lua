-- What a job's census has said beside its kinds, from _census/facts.py. A file may hold anything, so all is checked.

local text = require("moonpool.text")

local facts = {}

---The last call of a model from one site. What is not known is nil.
---@class moonpool.CallFacts
---@field model number?
---@field shape integer[]? Of its first input.
---@field batch integer?
---@field has_graph boolean? False may mean only that it was within a checkpoint.
---@field has_autocast boolean?
---@field is_training boolean? Any of its modules is in training mode.
---@field has_idle_checkpoints boolean?
---@field has_leaf_input boolean? The job wants an input's gradient.
---@field is_chained boolean? An input of a call from here has come with a graph.

---@class moonpool.ModelFacts
---@field id number
---@field name string
---@field bytes integer
---@field sizes table<integer, integer> How many weights it has of each.
---@field optimized_bytes integer These two need gradients,
---@field unoptimized_bytes integer but no optimiser has the second.

---@class moonpool.Facts
---@field is_known boolean The file has any.
---@field has_optimizer boolean?
---@field has_grad boolean? The thread was not under no_grad.
---@field handles_oom boolean? The thread was in the `except` of an OOM.
---@field wants_workspace boolean? The thread was asking for a convolution's, which PyTorch can do without.
---@field full table<integer, integer> How many weights of each size are in 32 bits.
---@field frozen table<integer, integer> The same, of those that need no gradient and are no moving average.
---@field views table<integer, integer> For a size of storage that slices keep alive, the bytes of one slice.
---@field vocabulary integer
---@field models moonpool.ModelFacts[] The largest first.
---@field calls table<string, moonpool.CallFacts> By site, or "backward".

---@param value any
---@return table
local function as_table(value)
  return type(value) == "table" and value or {}
end

---@param value any
---@return integer?
local function as_count(value)
  return type(value) == "number" and value >= 1 and value < 2 ^ 53 and math.floor(value) or nil
end

---@param value any
---@return boolean?
local function as_flag(value)
  if type(value) == "boolean" then return value end
end

---@param list any
---@return table<integer, integer>
local function as_map(list)
  local map = {}
  for _, pair in ipairs(as_table(list)) do
    local key = as_count(as_table(pair)[1])
    if key then map[key] = as_count(pair[2]) end
  end
  return map
end

---@param said table
---@return moonpool.CallFacts
local function call_of(said)
  ---@type table<string, any>, integer[]
  local call, shape = { model = as_count(said.model), batch = as_count(said.batch) }, {}
  for key in ("has_graph has_autocast is_training has_idle_checkpoints has_leaf_input is_chained"):gmatch("%S+") do
    call[key] = as_flag(said[key])
  end
  for _, length in ipairs(as_table(said.shape)) do
    shape[#shape + 1] = as_count(length)
  end
  call.shape = shape[2] and shape or nil
  return call
end

---@param said any The `job` of a snapshot's `code`.
---@return moonpool.Facts
function facts.read(said)
  said = as_table(said)
  ---@type moonpool.Facts
  local self = {
    is_known = said.full ~= nil,
    has_optimizer = as_flag(said.has_optimizer),
    has_grad = as_flag(said.has_grad),
    handles_oom = as_flag(said.handles_oom),
    wants_workspace = as_flag(said.wants_workspace),
    full = as_map(said.full),
    frozen = as_map(said.frozen),
    views = as_map(said.views),
    vocabulary = as_count(said.vocabulary) or 0,
    models = {},
    calls = {},
  }
  for _, model in ipairs(as_table(said.models)) do
    if as_count(as_table(model).id) and as_count(model.bytes) and type(model.name) == "string" then
      table.insert(self.models, {
        id = model.id,
        name = text.one_line(model.name),
        bytes = as_count(model.bytes),
        sizes = as_map(model.sizes),
        optimized_bytes = as_count(model.optimized_bytes) or 0,
        unoptimized_bytes = as_count(model.unoptimized_bytes) or 0,
      })
    end
  end
  for site, call in pairs(as_table(said.calls)) do
    self.calls[site] = call_of(as_table(call))
  end
  return self
end

---@param snap moonpool.Snapshot
---@return moonpool.Facts
function facts.of(snap)
  return facts.read(as_table(as_table(snap.tree.moonpool).code).job)
end

return facts

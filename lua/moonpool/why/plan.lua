-- What a job that ran out of memory needs, and the changes that would be enough, each with what it would save.
--
-- A step is judged at the peak of the part in which it failed. While an optimiser has yet to step, two more moments
-- count: its update, when all gradients and state exist, and the next step's passes, which run beside that state.

local kinds = require("moonpool.why.kinds")
local mistakes = require("moonpool.why.mistakes")
local size = require("moonpool.size")

local plan = {}

local total = kinds.total

-- No allocator fills a card to the last byte.
local USABLE_SHARE = 0.99

local KIND_OF_REQUEST = {
  optimizer = "optimizer_temporaries",
  optimizer_state = "optimizer",
  communication = "communication",
  loading = "parameters",
}

---@class moonpool.Change
---@field name string
---@field saves_bytes integer
---@field advice string

---@class moonpool.Plan
---@field moments moonpool.Kinds[] The fullest first.
---@field needed_bytes integer
---@field room_bytes integer Less what is idle in private pools, which nothing else can use.
---@field changes moonpool.Change[]

---The peak of the passes that led to the failed update, were all of the optimiser's state beside them.
---@param d moonpool.Diagnosis
---@param update moonpool.Kinds
---@return moonpool.Kinds
local function passes_beside(d, update)
  local passes, peak = kinds.sum(update), assert(d.outlook.pass_peak)
  passes.gradients, passes.optimizer_temporaries = 0, 0
  for _, row in ipairs(d.holders) do
    passes.gradients = passes.gradients + (row.kind == "gradients" and row.born <= peak.index and row.size or 0)
  end
  local beside = total(passes) - (d.step == 0 and passes.optimizer or d.expected.optimizer or 0)
  passes.activations = math.max(0, peak.bytes - beside)
  return passes
end

---@param d moonpool.Diagnosis
---@return moonpool.Kinds[]
local function moments_of(d)
  local request, peak = assert(d.request), kinds.sum(d.kinds)
  local is_in_model = request.origin == "forward" or request.origin == "backward" or d.kinds.activations > 0
  local kind = request.pool ~= 0 and "graph_pools" or KIND_OF_REQUEST[request.origin] or is_in_model and "activations"
  peak[kind or "request"] = (peak[kind] or 0) + request.size + (d.outlook.rest_bytes or 0)
  local update = kinds.at_update(d.kinds, d.expected)
  if not update then return { peak } end
  local passes = tostring(kind):find("^optimizer") and passes_beside(d, update)
    or kinds.sum(peak, { optimizer = d.expected.optimizer })
  passes.request = peak.request
  local moments = { peak, update, passes }
  table.sort(moments, function(a, b)
    return total(a) > total(b)
  end)
  return moments
end

---The least degree of a mistake's change that is enough at every moment, if there is one.
---@param self moonpool.Plan
---@param mistake moonpool.Mistake
---@param found any What its sign gave.
---@return moonpool.Change?
local function least_change(self, mistake, found)
  for _, degree in ipairs(mistake.degrees or { 1 }) do
    local bytes = mistake.saves(self.moments[1], found, degree)
    local is_enough = bytes > 0
    for _, at in ipairs(self.moments) do
      is_enough = is_enough and total(at) - mistake.saves(at, found, degree) <= USABLE_SHARE * self.room_bytes
    end
    if is_enough then
      bytes = math.floor(bytes)
      return { name = mistake.change, saves_bytes = bytes, advice = mistake.words(size.format(bytes), found, degree) }
    end
  end
end

---@param d moonpool.Diagnosis Of an OOM.
---@return moonpool.Plan
function plan.of(d)
  local moments, stuck = moments_of(d), d.request.pool == 0 and d.parts.private_pools or 0
  local self = { moments = moments, needed_bytes = total(moments[1]), room_bytes = d.room_bytes - stuck, changes = {} }
  if d.cause ~= "live" and self.needed_bytes <= self.room_bytes then return self end
  local listed = {}
  for _, mistake in ipairs(mistakes) do
    local found = not listed[mistake.unless] and mistake.sign(d)
    listed[mistake.change] = found and least_change(self, mistake, found) or nil
    self.changes[#self.changes + 1] = listed[mistake.change]
    if found and mistake.is_final then break end
  end
  return self
end

return plan

-- The changes that would be enough for a job that ran out of memory, each with the bytes that it would save.
--
-- A step is judged at the peak of the part in which it failed. While an optimiser has yet to step, two more moments
-- count: its update, when all gradients and state exist, and the next step's passes, which run beside that state.

local size = require("moonpool.size")
local stacks = require("moonpool.snapshot.stacks")

local changes = {}

local MOST_PARTS, MOST_RANKS = 64, 64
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

---@alias moonpool.Kinds table<string, number>

---@class moonpool.Plan
---@field moments moonpool.Kinds[] The fullest first.
---@field needed_bytes integer
---@field room_bytes integer Less what is idle in private pools, which nothing else can use.
---@field changes moonpool.Change[]

---@param kinds moonpool.Kinds
---@return number
local function total(kinds)
  local bytes = 0
  for _, part in pairs(kinds) do
    bytes = bytes + part
  end
  return bytes
end

---@param kinds moonpool.Kinds
---@param more moonpool.Kinds
---@return moonpool.Kinds
local function plus(kinds, more)
  local sum = {}
  for kind, bytes in pairs(kinds) do
    sum[kind] = bytes + (more[kind] or 0)
  end
  return sum
end

---@param d moonpool.Diagnosis
---@return moonpool.Kinds
local function update_of(d)
  local update = plus(d.kinds, d.expected)
  update.activations = 0
  update.optimizer_temporaries = math.max(d.kinds.optimizer_temporaries, d.expected.optimizer_temporaries or 0)
  return update
end

---@param d moonpool.Diagnosis
---@return integer? bytes What will be live in the first step of an optimiser, if one has yet to take it.
function changes.update_need(d)
  return total(d.expected) > 0 and total(update_of(d)) or nil
end

---The peak of the passes that led to the failed update, were all of the optimiser's state beside them.
---@param d moonpool.Diagnosis
---@param update moonpool.Kinds
---@return moonpool.Kinds
local function passes_beside(d, update)
  local passes, peak = plus(update, {}), assert(d.outlook.pass_peak)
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
  local request, peak = assert(d.request), plus(d.kinds, {})
  local is_in_model = request.origin == "forward" or request.origin == "backward" or d.kinds.activations > 0
  local kind = request.pool ~= 0 and "graph_pools" or KIND_OF_REQUEST[request.origin] or is_in_model and "activations"
  peak[kind or "request"] = (peak[kind] or 0) + request.size + (d.outlook.rest_bytes or 0)
  if total(d.expected) == 0 then return { peak } end
  local update = update_of(d)
  local passes = tostring(kind):find("^optimizer") and passes_beside(d, update)
    or plus(peak, { optimizer = d.expected.optimizer })
  local moments = { peak, update, passes }
  table.sort(moments, function(a, b)
    return total(a) > total(b)
  end)
  return moments
end

---@param d moonpool.Diagnosis
---@param keep fun(row: moonpool.Holder): boolean
---@return moonpool.Site?
local function largest_site(d, keep)
  local rows = {}
  for _, row in ipairs(d.holders) do
    rows[#rows + 1] = keep(row) and row or nil
  end
  return stacks.by_site(rows)[1]
end

---@param d moonpool.Diagnosis
---@param kind string
---@param words string
---@return boolean
local function is_made_in(d, kind, words)
  local matches = stacks.matcher(words)
  return largest_site(d, function(row)
    return row.kind == kind and matches(row.frames)
  end) ~= nil
end

---Adds the change if it is enough, and says whether it was. The advice has a %s for the bytes.
---@alias moonpool.Offer fun(name: string, saving: (fun(at: moonpool.Kinds): number), advice: string, ...: any): boolean

---@param d moonpool.Diagnosis
---@param offer moonpool.Offer
local function offer_for_leak(d, offer)
  local site = largest_site(d, function(row)
    return row.kind == "other" and row.is_earlier
  end)
  local place = site and (", most of all %s from %s"):format(size.counted(site.count, "block"), site.site) or ""
  offer("leak", function()
    return d.trend.growth
  end, "Let go of what is kept from step to step: that saves %s%s. Keep loss.item(), or a copy on the CPU.", place)
end

---@param d moonpool.Diagnosis
---@param offer moonpool.Offer
---@param trains boolean
local function offer_for_activations(d, offer, trains)
  local is_shortened = d.trend
    and d.trend.pattern == "spike"
    and offer("shorter_batch", function()
      return d.trend.swing + (d.outlook.rest_bytes or 0) - d.trend.earlier_swing
    end, "Shorten that batch, or whatever made this step larger, to the size of earlier ones: that saves about %s.")
  local is_unfinished = d.is_open_ended and d.request.origin == "forward"
  for power = 1, is_shortened and 0 or math.log(MOST_PARTS, 2) do
    local parts, advice = 2 ^ power, "Cut the batch to 1/%d of its size%s: that saves about %%s."
    local function saving(at)
      return at.activations * (1 - d.activations.fixed_share) * (1 - 1 / parts)
    end
    if offer("smaller_batch", saving, advice:format(parts, is_unfinished and " or less" or "")) then break end
  end
  offer("checkpointing", function(at)
    return at.activations * d.activations.checkpoint_share
  end, (trains and "Checkpoint" or "If the job trains, checkpoint") .. " activations: that saves about %s.")
end

---@param d moonpool.Diagnosis
---@param offer moonpool.Offer
local function offer_for_training(d, offer)
  local stale = largest_site(d, function(row)
    return row.kind == "gradients" and row.is_earlier
  end)
  if stale and d.request.origin == "forward" and not is_made_in(d, "gradients", "parallel/distributed.py") then
    offer("zero_grad", function(at)
      return at.gradients
    end, "Call zero_grad(set_to_none=True) before the forward pass: that saves %s until the backward pass.")
  end
  offer("fused_optimizer", function(at)
    return at.optimizer_temporaries
  end, "Give the optimiser fused=True: that saves %s of temporaries.")
  offer("smaller_optimizer", function(at)
    return at.optimizer
  end, "Use an optimiser with little state, such as Adafactor: that saves up to %s.")
  local has_buckets = is_made_in(d, "communication", "parallel/distributed.py")
  offer("bucket_views", function(at)
    return has_buckets and math.min(at.communication, at.gradients) or 0
  end, "Give DistributedDataParallel gradient_as_bucket_view=True: that saves %s.")
  local is_sharded = is_made_in(d, "parameters", "distributed/fsdp")
    or is_made_in(d, "communication", "distributed/fsdp")
  for power = 1, math.log(MOST_RANKS, 2) do
    local ranks = 2 ^ power
    local advice = is_sharded and "Shard over %d times as many GPUs: that saves %%s on each."
      or "Shard the model with FSDP over %d GPUs: that saves %%s on each, less the layers that it gathers."
    local function saving(at)
      local state = at.parameters + at.gradients + at.optimizer + at.optimizer_temporaries
      return state * (1 - 1 / ranks) + (has_buckets and at.communication or 0)
    end
    if offer("sharding", saving, advice:format(ranks)) then break end
  end
end

---@param d moonpool.Diagnosis
---@param offer moonpool.Offer
local function offer_all(d, offer)
  if d.trend and d.trend.pattern == "growth" then
    offer_for_leak(d, offer)
    return -- All else only puts it off.
  end
  local trains = d.kinds.gradients + d.kinds.optimizer + total(d.expected) > 0
    or d.request.origin == "backward"
    or d.request.origin == "optimizer_state"
  offer_for_activations(d, offer, trains)
  if trains then
    offer_for_training(d, offer)
  else
    offer("smaller_weights", function(at)
      return at.parameters / 2
    end, "Keep the weights in half as many bits: that saves %s.")
  end
  local site = largest_site(d, function(row)
    return row.kind == "other"
  end)
  offer("free_tensors", function()
    return site and site.size or 0
  end, "Free the %s from %s, or keep them on the CPU.", site and site.site)
end

---@param d moonpool.Diagnosis Of an OOM.
---@return moonpool.Plan
function changes.plan(d)
  local moments, stuck = moments_of(d), d.request.pool == 0 and d.parts.private_pools or 0
  local plan = { moments = moments, needed_bytes = total(moments[1]), room_bytes = d.room_bytes - stuck, changes = {} }
  if d.cause ~= "live" and plan.needed_bytes <= plan.room_bytes then return plan end
  offer_all(d, function(name, saving, advice, ...)
    local is_enough = saving(moments[1]) > 0
    for _, at in ipairs(moments) do
      is_enough = is_enough and total(at) - saving(at) <= USABLE_SHARE * plan.room_bytes
    end
    if is_enough then
      local bytes = math.floor(saving(moments[1]))
      table.insert(plan.changes, { name = name, saves_bytes = bytes, advice = advice:format(size.format(bytes), ...) })
    end
    return is_enough
  end)
  return plan
end

return changes

-- How much of a step's activations a smaller batch, or checkpointing, could save.

local guesses = require("moonpool.why.guesses")
local origins = require("moonpool.why.origins")
local stacks = require("moonpool.snapshot.stacks")

local activations = {}

-- A stack that holds so many blocks at once is taken to be in a layer that repeats.
local LEAST_LAYERS = 4

---@class moonpool.Activations
---@field fixed_share number Of their bytes: gradients, and autocast's copies of weights, which no batch changes.
---@field checkpoint_share number What well placed checkpoints save.

---@alias moonpool.Activation {size: integer, frames: table[]?}

---@param blocks moonpool.Activation[]
---@param holders moonpool.Holder[]
---@return integer
local function fixed_bytes(blocks, holders)
  local gradients, copies, bytes = {}, {}, 0
  for _, row in ipairs(holders) do
    if row.kind == "parameters" then
      gradients[row.size], copies[row.size / 2] = (gradients[row.size] or 0) + 1, (copies[row.size / 2] or 0) + 1
    end
  end
  for _, block in ipairs(blocks) do
    local is_fixed = guesses.take(origins.of(block.frames) == "forward" and copies or gradients, block.size)
    bytes = bytes + (is_fixed and block.size or 0)
  end
  return bytes
end

---@param weights table<integer, number>
---@return integer? key That of the greatest.
local function heaviest(weights)
  local best
  for key, weight in pairs(weights) do
    best = (not best or weight > weights[best] or weight == weights[best] and key > best) and key or best
  end
  return best
end

---A checkpoint keeps a layer's input, which is taken to be the commonest size. What lies between two of them is made
---again in the backward pass, where one layer's temporaries come on top.
---@param blocks moonpool.Activation[]
---@return number bytes
local function checkpoint_saving(blocks)
  local by_stack, texts, is_checkpointed = {}, {}, stacks.matcher("utils/checkpoint.py")
  for _, block in ipairs(blocks) do
    if is_checkpointed(block.frames) then return 0 end
    if origins.of(block.frames) == "forward" then
      texts[block.frames] = texts[block.frames] or table.concat(stacks.lines(block.frames))
      local counts = by_stack[texts[block.frames]] or {}
      by_stack[texts[block.frames]], counts[block.size] = counts, (counts[block.size] or 0) + 1
    end
  end
  local by_count, by_size, repeated, saving = {}, {}, 0, 0
  for _, counts in pairs(by_stack) do
    for bytes, count in pairs(counts) do
      if count >= LEAST_LAYERS then
        repeated, by_count[count] = repeated + bytes * count, (by_count[count] or 0) + bytes * count
        by_size[bytes] = (by_size[bytes] or 0) + count * math.sqrt(bytes) -- A layer has many tiny blocks too.
      end
    end
  end
  local layers, input = heaviest(by_count) or 0, heaviest(by_size)
  for between = 1, math.sqrt(layers) do
    saving = math.max(saving, repeated - math.ceil(layers / between) * input - (between + 1) * repeated / layers)
  end
  return saving
end

---Judged at the peak of an earlier step, if one showed the rest of this one, and otherwise at the OOM.
---@param b moonpool.BlockLifetimes
---@param d moonpool.Diagnosis
---@return moonpool.Activations
function activations.of(b, d)
  local blocks, total = {}, 0
  for index, id in ipairs(d.outlook.peak_ids or {}) do
    blocks[index] = { size = b.requested[id], frames = b.frames[id] }
  end
  for _, row in ipairs(blocks[1] and {} or d.holders) do
    blocks[#blocks + 1] = row.kind == "activations" and row or nil
  end
  for _, block in ipairs(blocks) do
    total = total + block.size
  end
  total = math.max(1, total)
  return { fixed_share = fixed_bytes(blocks, d.holders) / total, checkpoint_share = checkpoint_saving(blocks) / total }
end

return activations

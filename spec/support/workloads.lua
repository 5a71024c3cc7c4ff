-- Synthetic jobs that run for thousands of steps. Each is a function of alloc(bytes, stream), free(block) and a number
-- of streams. It sets up, and returns a function that runs one step.

local workloads = {}

local MiB = 2 ^ 20

function workloads.generator(seed)
  return function(low, high)
    seed = seed * 48271 % 2147483647
    return low + seed % (high - low + 1)
  end
end

-- Training a transformer of 12 layers, on batches of 16 sequences of 128 to 1,024 tokens.
function workloads.changing_lengths(alloc, free)
  local random, width, vocabulary = workloads.generator(1), 768, 50257
  local weights = { 3 * width * width * 4, width * width * 4, 4 * width * width * 4, 4 * width * width * 4, width * 4 }
  for _ = 1, 3 * 12 do -- with the optimiser's two moments
    for _, bytes in ipairs(weights) do
      alloc(bytes)
    end
  end
  return function()
    local tokens, saved, gradients = 16 * random(128, 1024), {}, {}
    for layer = 1, 12 do
      saved[layer] = {}
      for index, multiple in ipairs({ 4, 2, 6, 2, 4, 8, 8 }) do
        local scratch = alloc(tokens * width * 2)
        saved[layer][index] = alloc(tokens * width * multiple)
        free(scratch)
      end
    end
    local logits, floats = alloc(tokens * vocabulary * 2), alloc(tokens * vocabulary * 4)
    local probabilities = alloc(tokens * vocabulary * 4)
    free(floats)
    local flowing = alloc(tokens * vocabulary * 4)
    free(probabilities)
    for layer = 12, 1, -1 do
      for index = #saved[layer], 1, -1 do
        local before = alloc(tokens * width * (index > 5 and 8 or 4))
        gradients[#gradients + 1] = weights[index] and alloc(weights[index])
        free(flowing)
        free(saved[layer][index])
        flowing = before
      end
    end
    free(flowing)
    free(logits)
    for _, gradient in ipairs(gradients) do
      free(gradient)
    end
  end
end

-- Decoding with 16 layers and a batch of 64. Each token replaces every layer's keys and values by a longer copy.
function workloads.growing_kv_cache(alloc, free)
  local per_token, length, cache = 64 * 8 * 64 * 2, 256, {}
  for _ = 1, 16 * 7 do
    alloc(20 * MiB + 512)
  end
  return function()
    length = length + 1
    for index = 1, 2 * 16 do
      local longer = alloc(length * per_token)
      if cache[index] then free(cache[index]) end
      cache[index] = longer
      if index % 2 == 0 then -- Attention repeats them for each head of a group.
        local keys, values = alloc(4 * length * per_token), alloc(4 * length * per_token)
        free(keys)
        free(values)
      end
    end
    free(alloc(64 * 128256 * 4))
  end
end

-- The worst case: 100 blocks of 1 to 400 MiB, replaced in random order, 20 to a step.
function workloads.random_sizes(alloc, free)
  local random, blocks = workloads.generator(2), {}
  return function()
    for _ = 1, 20 do
      local slot = random(1, 100)
      if blocks[slot] then free(blocks[slot]) end
      blocks[slot] = alloc(random(MiB, 400 * MiB))
    end
  end
end

-- Three blocks of up to 4,000 MiB, replaced in random order. The open end often lacks only a little.
function workloads.few_huge_blocks(alloc, free, streams)
  local random, blocks, turn = workloads.generator(3), {}, 0
  return function()
    turn = turn % streams + 1
    for _ = 1, 20 do
      local slot = random(1, 3)
      if blocks[slot] then free(blocks[slot]) end
      blocks[slot] = alloc(random(1, 4000) * MiB - 512 * random(0, 2000), turn)
    end
  end
end

-- Streams take turns beside 1,000 MiB of weights. A turn makes 20 blocks of 18 KiB to 300 MiB, and frees them.
local function taking_turns(seed_of_turn)
  return function(alloc, free, streams)
    local turn = 0
    alloc(1000 * MiB)
    return function()
      turn = turn + 1
      local stream, blocks = turn % streams + 1, {}
      local random = workloads.generator(seed_of_turn(turn, stream) * 7919)
      for index = 1, 20 do
        blocks[index] = alloc(math.floor(MiB * math.exp(random(-4000, 5700) / 1000)), stream)
      end
      for _, block in ipairs(blocks) do
        free(block)
      end
    end
  end
end

workloads.turns_of_fixed_sizes = taking_turns(function(_, stream)
  return stream
end)
workloads.turns_of_changing_sizes = taking_turns(function(turn)
  return turn
end)

-- Gives peak reserved over peak live, and the driver calls for each step of the last third.
function workloads.run(name, policy, steps, streams, lag)
  local machine = require("moonpool.native").machine({ devices = 1, capacity = 400000 * MiB, lag = lag })
  assert(machine:load(policy, nil, {}))
  local step = workloads[name](function(bytes, stream)
    return assert(machine:alloc(0, bytes, (stream or 0) * 0x1000))
  end, function(block)
    assert(machine:free(block))
  end, streams or 1)
  local early
  for index = 1, steps do
    step()
    assert(machine:step())
    if index == steps * 2 / 3 then early = machine:stats(0).driver_calls end
  end
  assert(machine:check())
  assert(not machine:take_violation())
  local stats = machine:stats(0)
  machine:close()
  return stats.reserved_bytes.all.peak / stats.requested_bytes.all.peak, (stats.driver_calls - early) / (steps / 3)
end

return workloads

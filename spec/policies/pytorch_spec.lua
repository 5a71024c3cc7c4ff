local cjson = require("cjson")
local shell = require("spec.support.shell")
local spec = require("moonpool.spec")
local MiB = spec.MiB

describe("the pytorch policy", function()
  -- The same requests as in spec/data/record_pytorch.py.
  local function churn(gpu)
    local streams, blocks, seed = { [0] = gpu.default_stream, gpu:stream() }, {}, 1
    local function below(n)
      seed = seed * 48271 % 2147483647
      return seed % n
    end
    for index = 1, 6000 do
      local slot = below(64)
      if blocks[slot] then
        gpu:free(blocks[slot])
        blocks[slot] = nil
      else
        local size = 1 + below(2 ^ (10 + below(19)))
        blocks[slot] = gpu:try_alloc(size, streams[below(2)])
      end
      if index == 1000 then gpu.machine:reset_accumulated_stats(0) end
      if index == 2000 then
        gpu:empty_cache()
        gpu.machine:reset_peak_stats(0)
      end
    end
  end

  for setting, expected in pairs(cjson.decode(shell.read("spec/data/pytorch_stats.json"))) do
    it(('gives every statistic that PyTorch 2.10 does with "%s"'):format(setting), function()
      local gpu = spec.device({ policy = "pytorch", capacity = "2GiB", env = { PYTORCH_ALLOC_CONF = setting } })
      churn(gpu)
      local stats = gpu:stats()
      assert.is_true(expected.allocation.all.allocated > 2000)
      for key, value in pairs(expected) do
        assert.same(value, stats[key], key)
      end
    end)
  end

  it("takes the same keys as options, which outrank the environment", function()
    local gpu = spec.device({
      policy = "pytorch:max_split_size_mb=64,roundup_power2_divisions=[2:1,>:2]",
      env = { PYTORCH_ALLOC_CONF = "max_split_size_mb:128, per_process_memory_fraction: 0.5" },
      capacity = "1GiB",
    })
    gpu:alloc(33 * MiB)
    assert.same({ "48MiB live" }, gpu:layout())
    assert.same({ 64 * MiB, 512 * MiB }, { gpu:stats().max_split_size, gpu:stats().limit_bytes })
  end)

  it("reads only PYTORCH_CUDA_ALLOC_CONF when both variables are set, even if it is empty", function()
    for conf, expected in pairs({ ["max_split_size_mb:32"] = 32 * MiB, [""] = -1 }) do
      local other = "max_split_size_mb:64,per_process_memory_fraction:0.5"
      local stats = spec
        .device({ policy = "pytorch", env = { PYTORCH_CUDA_ALLOC_CONF = conf, PYTORCH_ALLOC_CONF = other } })
        :stats()
      assert.same({ expected, -1 }, { stats.max_split_size, stats.limit_bytes })
    end
  end)

  it("fails a request past the card at once under throw_on_cudamalloc_oom, and keeps its cache", function()
    local env = { PYTORCH_ALLOC_CONF = "throw_on_cudamalloc_oom:True" }
    local gpu = spec.device({ policy = "pytorch", env = env, capacity = "1GiB" })
    gpu:free(gpu:alloc(600 * MiB))
    assert.is_nil((gpu:try_alloc(700 * MiB)))
    assert.same({ "600MiB idle" }, gpu:layout())
  end)

  it("says which keys it ignores", function()
    local env = { PYTORCH_ALLOC_CONF = "backend:cudaMallocAsync,pinned_num_register_threads:8" }
    local log = spec.device({ policy = "pytorch", env = env }):log()
    assert.same({ "PYTORCH_ALLOC_CONF: the policy ignores backend" }, log)
  end)

  it("gets its settings from mp.torch_conf, as any policy may", function()
    local source = [[local mp = require "moonpool"
      mp.options { sizes = "" }
      local values, variable = mp.torch_conf()
      mp.log(variable, values.sizes, values.other)
      return {}]]
    local env = { PYTORCH_HIP_ALLOC_CONF = "sizes:1, other : 2,sizes:[1:2, >:4],", PYTORCH_ALLOC_CONF = "sizes:3" }
    assert.same(
      { "PYTORCH_HIP_ALLOC_CONF [1:2,>:4] 2", "PYTORCH_HIP_ALLOC_CONF: the policy ignores other" },
      spec.device({ source = source, env = env }):log()
    )
    assert.same({ "nil nil nil" }, spec.device({ source = source }):log())
  end)

  it("refuses values that PyTorch's documentation rules out", function()
    for _, option in ipairs({
      "max_split_size_mb=-1",
      "max_split_size_mb=19",
      "max_non_split_rounding_mb=lots",
      "garbage_collection_threshold=1",
      "per_process_memory_fraction=1.5",
      "roundup_power2_divisions=3",
      "roundup_power2_divisions=[3:2]",
    }) do
      assert.error_matches(function()
        spec.device({ policy = "pytorch:" .. option })
      end, 'option "' .. option:match("[^=]+") .. '" must be')
    end
    assert.error_matches(function()
      spec.device({ policy = "pytorch", env = { PYTORCH_ALLOC_CONF = "max_split_size_mb=128" } })
    end, "PYTORCH_ALLOC_CONF: a setting is written key:value")
  end)
end)

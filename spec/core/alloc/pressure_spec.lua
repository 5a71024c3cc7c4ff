local spec = require("moonpool.spec")
local MiB = spec.MiB

local function reserved_mib(gpu)
  return gpu:stats().reserved_bytes.all.current / MiB
end

describe("another stream's idle memory", function()
  local function stranded(options)
    local gpu = spec.device(options)
    local side = gpu:stream()
    side:stall()
    local block = gpu:alloc("100MiB", side)
    gpu:free(block)
    return gpu, side, block
  end

  it("is reused once the GPU has finished with it, even if the stream is gone", function()
    for _, no_mapping in ipairs({ false, true }) do
      local gpu, side, block = stranded({ no_mapping = no_mapping })
      side:finish()
      gpu.machine:destroy_stream(0, side.id)
      assert.equal(block.address, gpu:alloc("100MiB").address)
      assert.equal(0, gpu:stats().host_waits)
    end
  end)

  it("serves many requests for one fence, each with its best fit", function()
    local gpu = spec.device()
    local blocks = { gpu:alloc("100MiB", gpu:stream()), gpu:alloc("20MiB"), gpu:alloc("60MiB", gpu:stream()) }
    gpu:alloc("20MiB")
    gpu:free(blocks[1], blocks[3])
    assert.equal(blocks[3].address, gpu:alloc("60MiB").address)
    local calls = gpu.machine:read_fake(0).calls.any
    for index = 0, 4 do
      assert.equal(blocks[1].address + index * 20 * MiB, gpu:alloc("20MiB").address)
    end
    assert.equal(calls, gpu.machine:read_fake(0).calls.any)
  end)

  it("is not held back by a later free beside it, and serves a request together with that", function()
    for _, joins in ipairs({ false, true }) do
      local gpu, side, block = stranded()
      side:finish()
      local own = gpu:alloc("20MiB")
      gpu.default_stream:stall()
      gpu:free(own)
      local next = joins and gpu:alloc("100MiB") or gpu:alloc("80MiB", side)
      assert.same({ block.address + (joins and 0 or 20 * MiB), 100 }, { next.address, reserved_mib(gpu) })
    end
  end)

  it("is taken before a stream's own block that fits less closely", function()
    local gpu = spec.device()
    local side = gpu:stream()
    local close, _, loose = gpu:alloc("30MiB", side), gpu:alloc("20MiB", side), gpu:alloc("60MiB", side)
    gpu:alloc("20MiB", side)
    gpu:free(close, loose)
    gpu:free(gpu:alloc("60MiB"))
    assert.equal(close.address, gpu:alloc("30MiB").address)
  end)

  it("is shared when that stream's turn ends, without a miss", function()
    local gpu = spec.device()
    gpu:free(gpu:alloc("200MiB", gpu:stream()))
    local own, _, theirs = gpu:alloc("60MiB"), gpu:alloc("20MiB"), gpu:alloc("30MiB", gpu:stream())
    gpu:alloc("20MiB")
    gpu:free(own, theirs)
    assert.equal(theirs.address, gpu:alloc("30MiB").address)
  end)

  it("merges with a free beside it, if the stream has needed about that much", function()
    for mib, layout in pairs({ [100] = "110MiB idle", [50] = "50MiB idle, 60MiB idle" }) do
      local gpu = spec.device()
      gpu:free(gpu:alloc("110MiB", gpu:stream()))
      gpu:free(gpu:alloc(mib * MiB))
      assert.same({ layout }, gpu:layout())
    end
  end)

  it("is not drained by a stream that serves a graph, and so would never give it back", function()
    local function peak_bytes(policy)
      local gpu, random = spec.device({ policy = policy }), require("spec.support.workloads").generator(7)
      local side, input = gpu:stream(), gpu:alloc("4MiB")
      gpu:stream():capture(function() end)
      gpu:free(input)
      for turn = 1, 200 do
        local stream, blocks = turn % 2 == 0 and gpu.default_stream or side, {}
        for index = 1, stream == side and 8 or 20 do
          blocks[index] = gpu:alloc(random(20, 120) * MiB, stream)
        end
        gpu:free(unpack(blocks))
      end
      return gpu:stats().reserved_bytes.all.peak
    end
    assert.is_true(peak_bytes("default") <= 1.02 * peak_bytes("pytorch:expandable_segments=true"))
  end)

  it("that was joined to a later free for a growth that failed is as unsettled as that free", function()
    local gpu = spec.device()
    local side = gpu:stream()
    local early, late = gpu:alloc("60MiB"), gpu:alloc("40MiB")
    gpu:free(early)
    gpu:alloc("20MiB", side) -- The other 40 MiB are now common.
    gpu.default_stream:stall()
    gpu.default_stream:launch(late)
    gpu:free(late)
    gpu.machine:fail("page_create", "driver", 0, 1)
    assert.is_nil((gpu:try_alloc("200MiB")))
    gpu:alloc("80MiB", side)
    assert.equal(100 + 80, reserved_mib(gpu))
  end)

  it("stays with a stream that has freed more since the fence", function()
    local gpu = spec.device()
    local side = gpu:stream()
    local early, _, late = gpu:alloc("100MiB", side), gpu:alloc("20MiB", side), gpu:alloc("20MiB", side)
    side:stall()
    gpu:free(early)
    gpu:alloc("20MiB") -- It leaves a fence in flight.
    side:finish()
    side:stall()
    gpu:free(late)
    gpu:alloc("100MiB")
    assert.equal(140 + 20 + 100, reserved_mib(gpu))
  end)

  it("is left for others by a stream that can stitch its own holes, while the GPU is behind", function()
    local gpu = spec.device()
    local side = gpu:stream()
    local own = { gpu:alloc("60MiB"), gpu:alloc("20MiB"), gpu:alloc("60MiB"), gpu:alloc("20MiB") }
    gpu:free(gpu:alloc("160MiB", side))
    gpu:alloc("20MiB") -- The other 140 MiB are now common.
    gpu.default_stream:stall()
    gpu:free(own[1], own[3])
    gpu:alloc("20MiB", gpu:stream()) -- A new stream misses, and finds the GPU behind.
    local reserved = reserved_mib(gpu)
    gpu:alloc("120MiB")
    gpu:alloc("120MiB", side)
    assert.equal(reserved, reserved_mib(gpu))
  end)

  it("goes to and fro for good between streams that take turns", function()
    local gpu = spec.device({ capacity = "1000MiB" })
    local streams = { gpu:stream(), gpu:stream() }
    for turn = 1, 2000 do
      gpu:free(gpu:alloc("100MiB", streams[1 + turn % 2]))
    end
    assert.equal(100, reserved_mib(gpu))
  end)

  it("is left alone while any stream is behind, and new pages do not join it", function()
    local gpu, side, block = stranded()
    local forgetful = gpu:stream()
    forgetful:stall()
    forgetful:launch(block)
    side:finish()
    gpu:alloc("30MiB")
    assert.same({ "100MiB idle", "30MiB live" }, gpu:layout())
  end)

  it("is reused on a GPU that is never idle, a step later", function()
    local gpu = spec.device({ lag = 5 })
    gpu:free(gpu:alloc("100MiB", gpu:stream()))
    gpu:alloc("20MiB")
    for _ = 1, 2 do
      for _ = 1, 5 do
        gpu.default_stream:launch()
      end
      gpu:step()
    end
    gpu.default_stream:launch()
    gpu:alloc("100MiB")
    assert.equal(120, reserved_mib(gpu))
  end)

  it("is taken under pressure by making the stream wait, not the thread", function()
    local gpu, _, block = stranded({ capacity = "120MiB" })
    assert.equal(block.address, gpu:alloc("100MiB").address)
    assert.same({ 0, 1 }, { gpu:stats().host_waits, gpu.machine:read_fake(0).calls.stream_wait })
  end)

  it("is taken with an older driver only under pressure, by synchronising", function()
    local gpu = spec.device({ old_driver = true, capacity = "220MiB", lag = 100 })
    gpu:free(gpu:alloc("100MiB", gpu:stream()))
    gpu:alloc("100MiB")
    assert.same({ 200, 0 }, { reserved_mib(gpu), gpu:stats().host_waits })
    gpu:alloc("100MiB")
    assert.same({ 200, 1 }, { reserved_mib(gpu), gpu:stats().host_waits })
  end)
end)

describe("under pressure", function()
  local gpu
  before_each(function()
    gpu = spec.device({ capacity = "100MiB", lag = 50 })
  end)

  it("idle pages move from large blocks to small ones and back", function()
    gpu:free(gpu:alloc("100MiB"))
    local blocks = {}
    for index = 1, 100 do
      blocks[index] = gpu:alloc("1MiB")
    end
    gpu:free(unpack(blocks))
    gpu:alloc("100MiB")
    assert.same({ "100MiB live" }, gpu:layout())
  end)

  it("only as many move into a user's pool as it needs", function()
    gpu:free(gpu:alloc("100MiB"))
    gpu:pool():route(function()
      gpu:alloc("30MiB")
    end)
    assert.same({ 70 + 30, 0 }, { reserved_mib(gpu), gpu:stats().num_alloc_retries })
  end)

  it("the last page is shortened before anything is released or the host is asked", function()
    gpu:on_reclaim(error)
    gpu:set_foreign("10MiB")
    gpu:alloc("85MiB")
    assert.same({ { "85MiB live, 1MiB idle" }, 0 }, { gpu:layout(), gpu:stats().host_waits })
  end)

  it("a request waits for pending bytes only if they can satisfy it, on the card and under a limit", function()
    for _, limited in ipairs({ false, true }) do
      gpu = spec.device({ capacity = limited and "400MiB" or "100MiB" })
      if limited then gpu:set_limit("100MiB") end
      local side = gpu:stream()
      gpu:alloc("60MiB")
      local block = gpu:alloc("40MiB")
      side:lag(1000)
      side:use(block)
      gpu:free(block)
      assert.equal("oom", select(3, gpu:try_alloc("41MiB")))
      assert.equal(0, gpu:stats().host_waits)
      assert.equal(block.address, gpu:alloc("40MiB").address)
    end
  end)

  it("holes of one page are stitched", function()
    local blocks = {}
    for index = 1, 5 do
      blocks[index] = gpu:alloc("20MiB")
    end
    gpu:free(blocks[1], blocks[3])
    gpu:alloc("30MiB")
    assert.equal(0, gpu.machine:read_fake(0).calls.unmap)
  end)
end)

describe("the shipped policy", function()
  it("budget holds the job under its limit", function()
    for _, name in ipairs({ "budget:limit=100MiB", "budget:fraction=0.25" }) do
      local gpu = spec.device({ policy = name, capacity = "400MiB" })
      gpu:free(gpu:alloc("1MiB"))
      gpu:alloc("99MiB")
      assert.matches("100.00 MiB allowed;", (select(2, gpu:try_alloc("2MiB"))))
      assert.equal(100 * MiB, gpu.machine:read_fake(0).peak_bytes)
    end
  end)

  it("compact gives back what the last steps have not needed, and does not thrash", function()
    local gpu, seen = spec.device({ policy = "compact" }), {}
    for step, mib in ipairs({ 1000, 190, 190, 190, 190, 190, 190 }) do
      gpu:free(gpu:alloc(mib * MiB))
      gpu:step()
      seen[step] = reserved_mib(gpu)
    end
    assert.same({ 1000, 1000, 1000, 200, 200, 200, 200 }, seen)
    assert.equal(1, gpu.machine:read_fake(0).calls.unmap)
  end)

  it("serving fails rather than wait, and releases what has settled", function()
    local gpu = spec.device({ policy = "serving", capacity = "100MiB" })
    local side, block = gpu:stream(), gpu:alloc("40MiB")
    side:stall()
    side:use(block)
    gpu:free(block, gpu:alloc("60MiB", side))
    assert.equal("oom", select(3, gpu:try_alloc("60MiB")))
    assert.equal("oom", select(3, gpu:try_alloc("1MiB")))
    side:finish()
    gpu:alloc("1MiB")
    local calls = gpu.machine:read_fake(0).calls
    assert.same({ 0, 0, 0 }, { calls.wait, calls.stream_wait, calls.synchronize })
  end)

  it("serving recovers on a GPU that is never idle, without waiting", function()
    local gpu, served = spec.device({ policy = "serving", capacity = "1000MiB", lag = 5 }), 0
    gpu:free(gpu:alloc("1000MiB"))
    for _ = 1, 20 do
      gpu:free(gpu:alloc("2MiB"))
      served = served + (gpu:try_alloc(512) and 1 or 0)
    end
    assert.is_true(served >= 20 - 6) -- A release takes the lag to settle.
    assert.equal(0, gpu:stats().host_waits)
  end)

  it("serving recovers a page that two streams share, and with an older driver", function()
    local SERVING = [[local mp = require("moonpool")
      return mp.policy({ use = { mp.use("serving"), mp.use("default", { page = "20MiB" }) } })]]
    for _, old_driver in ipairs({ false, true }) do
      local gpu = spec.device({ source = SERVING, capacity = "20MiB", old_driver = old_driver })
      gpu:free(gpu:alloc("20MiB"))
      if not old_driver then gpu:free(gpu:alloc("10MiB", gpu:stream()), gpu:alloc("10MiB")) end
      gpu:alloc(512)
      assert.equal(2, reserved_mib(gpu))
    end
  end)

  it("compact gives back what a pool held, once the pool is released", function()
    local gpu = spec.device({ policy = "compact" })
    local pool = gpu:pool()
    pool:route(function()
      gpu:free(gpu:alloc("1000MiB"))
    end)
    for step = 1, 8 do
      if step == 7 then pool:release() end
      gpu:free(gpu:alloc("100MiB"))
      gpu:step()
    end
    assert.equal(100, reserved_mib(gpu))
  end)

  it("pytorch, with expandable segments, reserves what PyTorch 2.10 does for the bundled job", function()
    local demand = require("moonpool.replay.demand").of(require("moonpool.snapshot").open("docs/demo/gpt2.pickle.gz"))
    local result = require("moonpool.replay").run(demand, "pytorch:expandable_segments=true", { capacity = 2 ^ 36 })
    assert.same({ 25296 * MiB, 2677 }, { result.peak_reserved_bytes, result.driver_calls })
  end)
end)

describe("a random job on a crowded card", function()
  local function run(name, seed, options)
    options.policy, options.capacity = name, "600MiB"
    local gpu = spec.device(options)
    local streams, pool, blocks, failures = { gpu.default_stream, gpu:stream(), gpu:stream() }, gpu:pool(), {}, 0
    local function below(n)
      seed = seed * 48271 % 2147483647
      return seed % n
    end
    local function marks(block, action)
      for part = 0, 3 do
        action(math.floor((block.size - 8) * part / 3), ("%08d"):format(block.serial))
      end
    end
    local function fill(slot, serial)
      local size, stream = 32 + below(2 ^ (19 + below(10))), streams[below(4) == 0 and 1 + below(3) or 1]
      if seed % 3 == 0 then size = (2 + below(90)) * MiB end -- Many of these are stitched.
      local function request()
        return (gpu:try_alloc(size, stream))
      end
      local attempt = below(40) == 0 and size < 8 * MiB and function()
        return pool:route(request)
      end or request
      local block = attempt()
      if not block then
        failures = failures + 1
        return name == "default" and assert.is_nil(attempt(), "an immediate retry succeeded")
      end
      block.serial, blocks[slot] = serial, block
      marks(block, function(offset, mark)
        gpu:write(block, offset, mark)
      end)
    end
    for serial = 1, 2500 do
      local slot, action = below(40), below(100)
      local block = blocks[slot]
      if action < 3 then
        gpu[action == 0 and "empty_cache" or "step"](gpu)
      elseif not block then
        fill(slot, serial)
      elseif action < 20 then
        streams[1 + below(3)]:use(block)
      else
        marks(block, function(offset, mark)
          assert.equal(mark, gpu:read(block, offset, 8))
        end)
        gpu:free(block)
        blocks[slot] = nil
      end
    end
    for _, block in pairs(blocks) do
      gpu:free(block)
    end
    pool:release()
    gpu:empty_cache()
    local fake = gpu.machine:read_fake(0)
    assert.same({ 0, 0, true }, { fake.used_bytes, fake.reservations, failures > 0 })
    gpu.machine:close()
  end

  for _, name in ipairs({
    "default",
    "compact:steps=0",
    "serving",
    "pytorch:expandable_segments=true,max_split_size_mb=64",
  }) do
    it(("keeps every block's bytes under %s, and leaks nothing"):format(name), function()
      for seed = 1, tonumber(os.getenv("MOONPOOL_SEEDS")) or 3 do
        run(
          name,
          seed,
          { lag = seed % 3 * 20, old_driver = seed % 4 == 2, granularity = seed % 5 == 3 and "4MiB" or nil }
        )
      end
    end)
  end
end)

local policy = require("spec.support.policy")
local spec = require("moonpool.spec")
local MiB = spec.MiB

describe("the allocator", function()
  local gpu
  before_each(function()
    gpu = spec.device({ policy = "pytorch", capacity = "200MiB" })
  end)

  it("rounds to 512 bytes, and keeps small and large blocks apart", function()
    gpu:alloc(1)
    gpu:alloc(MiB)
    gpu:alloc(MiB + 1)
    assert.same({ "512B live, 1MiB live, 1048064B idle", "1049088B live, 19922432B idle" }, gpu:layout())
  end)

  it("gives NULL for zero bytes, and frees NULL", function()
    local nothing = gpu:alloc(0)
    gpu:free(nothing)
    assert.same({ 0, {} }, { nothing.address, gpu:layout() })
  end)

  it("takes the smallest fit, and then the lowest address", function()
    local blocks = {}
    for index, size in ipairs({ 3072, 512, 2048, 512, 2048, 512, 1024, 512 }) do
      blocks[index] = gpu:alloc(size)
    end
    gpu:free(blocks[5], blocks[3], blocks[1], blocks[7])
    for _, index in ipairs({ 3, 5, 1 }) do
      assert.equal(blocks[index].address, gpu:alloc(1536).address)
    end
  end)

  it("merges a freed block with both neighbours, but not across segments", function()
    local a, b, c, d = gpu:alloc("4MiB"), gpu:alloc("8MiB"), gpu:alloc("8MiB"), gpu:alloc("20MiB")
    gpu:free(a, c, d)
    assert.same({ "4MiB idle, 8MiB live, 8MiB idle", "20MiB idle" }, gpu:layout())
    gpu:free(b)
    assert.same({ "20MiB idle", "20MiB idle" }, gpu:layout())
  end)

  it("refuses a double free or a foreign pointer, and changes nothing", function()
    local freed, live = gpu:alloc(512), gpu:alloc(4096)
    gpu:free(freed)
    local before = { gpu:layout(), gpu:stats(), #gpu:events() }
    for _, address in ipairs({ freed.address, live.address + 512, 0x1234 }) do
      assert.equal("misuse", select(3, gpu.machine:free(address)))
      assert.equal("misuse", select(3, gpu.machine:record_stream(address, 0, 0x1000)))
    end
    assert.same(before, { gpu:layout(), gpu:stats(), #gpu:events() })
  end)

  it("empties the cache of whole segments only", function()
    gpu:alloc("2MiB")
    gpu:free(gpu:alloc("30MiB"), gpu:alloc(512))
    gpu:empty_cache()
    assert.same({ "2MiB live, 18MiB idle" }, gpu:layout())
    assert.equal(20 * MiB, gpu.machine:read_fake(0).used_bytes)
  end)

  it("keeps devices apart, and finds a pointer's own", function()
    local first, second = spec.devices(2, { policy = "pytorch" })
    local a, b = first:alloc("10MiB"), second:alloc("12MiB")
    first:free(b)
    assert.same({ { "10MiB live" }, { "12MiB idle" } }, { first:layout(), second:layout() })
    second:free(a)
    assert.same({ "10MiB idle" }, first:layout())
    assert.equal("misuse", select(3, first.machine:alloc(2, 512, 0)))
  end)

  it("reports the largest free block, and its calls to the driver", function()
    gpu:free(gpu:alloc("30MiB"), gpu:alloc("50MiB", gpu:stream()))
    assert.equal(50 * MiB, gpu:stats().largest_free_block_bytes)
    gpu:empty_cache()
    local stats = gpu:stats()
    assert.same({ 0, 4, 1 }, { stats.largest_free_block_bytes, stats.driver_calls, stats.host_waits })
    assert.is_true(stats.driver_ns > 0)
  end)

  it("keeps live blocks and the count of oversize ones across a reload", function()
    gpu:load("pytorch:max_split_size_mb=32")
    local block = gpu:alloc("40MiB")
    gpu:load("pytorch")
    gpu:free(block)
    assert.same({ current = 0, peak = 1, allocated = 1, freed = 1 }, gpu:stats().oversize_allocations)
  end)

  describe("under a limit", function()
    it("fails a request that the card could hold", function()
      gpu:set_limit("50MiB")
      gpu:alloc("30MiB")
      local _, message, kind = gpu:try_alloc("22MiB")
      assert.equal("oom", kind)
      assert.matches("^CUDA out of memory%. Tried to allocate 22.00 MiB.*50.00 MiB allowed;", message)
      gpu:alloc("20MiB")
      gpu:set_limit(math.huge)
      gpu:alloc("22MiB")
    end)

    it("obeys the lower of the program's and the policy's", function()
      gpu:load("pytorch:per_process_memory_fraction=0.5")
      gpu.machine:set_limit_fraction(0, 0.75)
      assert.equal(100 * MiB, gpu:stats().limit_bytes)
      gpu:load("pytorch")
      assert.equal(150 * MiB, gpu:stats().limit_bytes)
    end)
  end)

  describe("its ring", function()
    it("has every action in order, with its time", function()
      local side, began = gpu:stream(), os.time()
      local block = gpu:alloc(1000)
      side:use(block)
      gpu:free(block)
      gpu:try_alloc("300MiB")
      local actions, latest = {}, (began - 1) * 1e6
      for index, event in ipairs(gpu:events()) do
        actions[index] = ("%s %d %d"):format(event.action, event.size, event.stream)
        assert.is_true(event.time_us >= latest and event.time_us < (os.time() + 2) * 1e6)
        latest = event.time_us
      end
      assert.same({
        "segment_alloc 2097152 0",
        "alloc 1000 0",
        "free_requested 1000 0",
        "free_completed 1000 0",
        "segment_free 2097152 0",
        "oom 314572800 0",
      }, actions)
    end)

    it("drops the oldest, and counts them", function()
      for size = 1, 70000 do
        gpu.machine:free(gpu.machine:alloc(0, size, 0))
      end
      local sizes = policy.actions(gpu, "alloc", "size")
      assert.same({ 65536, 70000 - 65535, 70000 }, { #sizes, sizes[1], sizes[#sizes] })
      assert.equal(1 + 2 * 70000 - 2 ^ 17, gpu.machine:copy(0, true).dropped)
    end)
  end)

  describe("when the driver fails", function()
    it("passes on an error that is no OOM at once, and recovers", function()
      gpu:free(gpu:alloc("10MiB"))
      gpu.machine:fail("alloc", "driver", 0, 1)
      assert.equal("driver", select(3, gpu:try_alloc("30MiB")))
      assert.same({ "10MiB idle" }, gpu:layout())
      gpu:alloc("30MiB")
    end)

    it("tries again to release what it could not", function()
      gpu:free(gpu:alloc("10MiB"), gpu:alloc("10MiB"))
      gpu.machine:fail("free", "driver", 1, 1)
      assert.has_error(function()
        gpu:empty_cache()
      end, "free failed: injected fault")
      assert.equal(10 * MiB, gpu.machine:read_fake(0).used_bytes)
      gpu:empty_cache()
      assert.equal(0, gpu.machine:read_fake(0).used_bytes)
    end)

    it("survives a failure of each call in turn, once or for good, and never takes a sticky one for an OOM", function()
      local function job(device)
        local side, kinds = device:stream(), {}
        local hole = device:try_alloc("40MiB") -- for stitches
        local pin = device:try_alloc("20MiB")
        if hole then device:free(hole) end
        for _, mib in ipairs({ 60, 70, 80, 1, 90 }) do
          local block, _, kind = device:try_alloc(mib * MiB)
          kinds[kind or "ok"] = true
          if block then
            side:use(block)
            device:free(block)
          end
        end
        if pin then device:free(pin) end
        return kinds
      end
      for _, name in ipairs({ "pytorch", "default" }) do
        local options = { policy = name, capacity = "140MiB", lag = 3 }
        local clean = spec.device(options)
        assert.same({ ok = true }, job(clean))
        for skip = 0, clean.machine:read_fake(0).calls.any do
          for _, fault in ipairs({ { "driver", 1 }, { "oom", 1 }, { "driver", math.huge }, { "sticky", 1 } }) do
            local device = spec.device(options)
            device.machine:fail("any", fault[1], skip, fault[2])
            assert.is_falsy(job(device).oom and fault[1] == "sticky")
            device.machine:fail("any", "driver", 0, 0)
            if fault[1] ~= "sticky" then
              device:empty_cache()
              assert.equal(0, device.machine:read_fake(0).used_bytes)
            end
            device.machine:close()
          end
        end
      end
    end)
  end)
end)

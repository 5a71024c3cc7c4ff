local policy = require("spec.support.policy")
local spec = require("moonpool.spec")
local MiB = spec.MiB

local function card(options)
  options = options or {}
  options.capacity = options.capacity or "200MiB"
  return spec.device(options)
end

-- A block whose last bytes are the region's name.
local function marked(device, name, mib, stream)
  local block = device:region(name, function()
    return device:alloc(mib * MiB, stream)
  end)
  device:write(block, block.size - #name, name)
  return block
end

local function mark_of(device, block, name)
  return device:read(block, block.size - #name, #name)
end

local function used_mib(device)
  local fake = device.machine:read_fake(device.id)
  return { fake.used_bytes / MiB, fake.host_bytes / MiB }
end

local function refuses(words, action, ...)
  local arguments = { ... }
  assert.error_matches(function()
    action(unpack(arguments))
  end, words)
end

describe("a region", function()
  for _, name in ipairs({ "default", "pytorch" }) do
    it("gives its pages back, and has its bytes again on waking, under " .. name, function()
      local device = card({ policy = name, lag = 50 })
      local weights, other = marked(device, "weights", 120), device:alloc("20MiB")
      device:sleep("weights")
      assert.same({ 20, 120 }, used_mib(device))
      assert.equal(120 * MiB, device:stats().asleep_bytes)
      device:free(device:alloc("180MiB"))
      device:wake("weights")
      assert.same({ 140, 0 }, used_mib(device))
      assert.equal("weights", mark_of(device, weights, "weights"))
      device.default_stream:launch(other)
    end)
  end

  it("takes no host memory if its contents are dropped", function()
    local device = card()
    local cache = marked(device, "cache", 100)
    device:sleep("cache", false)
    assert.same({ 0, 0 }, used_mib(device))
    device:wake("cache")
    device.default_stream:launch(cache)
  end)

  it("nests, and the innermost counts", function()
    local device = card()
    device:region("outer", function()
      device:alloc("20MiB")
      marked(device, "inner", 40)
      device:alloc("60MiB")
    end)
    device:sleep("outer", false)
    assert.same({ 40, 0 }, used_mib(device))
  end)

  it("keeps a stitched block, a small one, and one that has spilled", function()
    local device = card({ policy = "spill" })
    local hole = marked(device, "all", 60)
    local blocks = { marked(device, "all", 20), marked(device, "all", 1) }
    device:free(hole)
    blocks[3], blocks[4] = marked(device, "all", 100), marked(device, "all", 100)
    assert.equal(20 + 2 + 100 + 100 - 200, device:stats().host_live_bytes / MiB)
    device:sleep("all")
    assert.same({ 0, 222 }, used_mib(device))
    device:wake("all")
    assert.same({ 200, 22 }, used_mib(device))
    for _, block in ipairs(blocks) do
      assert.equal("all", mark_of(device, block, "all"))
    end
  end)

  it("takes in a graph's pool, whose idle bytes it keeps too, and the graph runs again", function()
    local device = card()
    local stream, pool = device:stream(), device:pool()
    local scratch = stream:capture(function()
      return pool:route(function()
        return marked(device, "graph", 100, stream)
      end)
    end)
    device:free(scratch)
    device:sleep("graph")
    assert.same({ 0, 100 }, used_mib(device))
    refuses("graph", stream.launch_graph, stream)
    device:wake("graph")
    stream:launch_graph()
    assert.equal("graph", mark_of(device, scratch, "graph"))
  end)

  it("refuses a pool that was first used outside it, or in another", function()
    local device = card()
    device:pool({ mapped = true }):route(function()
      device:alloc("20MiB")
      refuses('region "late" cannot use a pool that was first used outside it', marked, device, "late", 20)
    end)
    device:pool():route(function()
      marked(device, "outer", 20)
      refuses('region "inner" cannot use a pool', marked, device, "inner", 20)
      device:alloc("20MiB")
    end)
    device:sleep("outer", false)
    assert.same({ 20, 0 }, used_mib(device))
  end)

  it("does not sleep in part, if some of it is plain", function()
    local device = policy.device("split = function(request) return { plain = request.size > 30 * MiB } end")
    marked(device, "r", 20)
    marked(device, "r", 40)
    refuses("40.00 MiB of it is in plain segments", device.sleep, device, "r")
  end)

  it("asks the program for room before a wake fails, and tells the observers once", function()
    local hook = 'on_oom = function(oom) mp.log("OOM", oom.size / MiB) mp.wake("r") end'
    local device, asked = policy.device(hook, { capacity = "200MiB" }), 0
    marked(device, "r", 100)
    device:sleep("r")
    device:alloc("120MiB")
    device:on_reclaim(function(bytes)
      asked = asked + bytes / MiB
    end)
    refuses("still asleep", device.wake, device, "r")
    assert.same({ 100, { "OOM 100" }, 1 }, { asked, device:log(), device:stats().num_ooms })
  end)

  it("may sleep or wake twice, and what is freed meanwhile is not woken", function()
    local device = card()
    local first, second, third = marked(device, "r", 40), marked(device, "r", 60), marked(device, "r", 40)
    device:wake("r")
    device:sleep("r")
    device:sleep("r", false)
    device:free(second)
    device:empty_cache()
    device:wake("r")
    device:wake("r")
    assert.same({ 80, 0 }, used_mib(device))
    assert.same({ "r", "r" }, { mark_of(device, first, "r"), mark_of(device, third, "r") })
  end)

  it("stays asleep and whole, on every device, if one has no room", function()
    local first, second = spec.devices(2, { capacity = "200MiB" })
    local blocks = { marked(first, "weights", 100), marked(second, "weights", 100) }
    first:sleep("weights")
    local trainer = second:alloc("120MiB")
    refuses(
      'Tried to allocate 100.00 MiB. GPU 1.*to wake region "weights", which is still asleep',
      first.wake,
      first,
      "weights"
    )
    assert.same({ 0, 200 }, used_mib(first))
    second:free(trainer)
    first:wake("weights")
    assert.same(
      { "weights", "weights" },
      { mark_of(first, blocks[1], "weights"), mark_of(second, blocks[2], "weights") }
    )
  end)

  it("counts against the limit only while it is awake", function()
    local device = card()
    device:set_limit("100MiB")
    marked(device, "r", 80)
    device:sleep("r")
    device:alloc("60MiB")
    refuses("100.00 MiB allowed;", device.wake, device, "r")
  end)

  it("stays awake and whole if it cannot be saved", function()
    local device = card({ host_memory = "50MiB" })
    local block = marked(device, "r", 60)
    refuses("stays awake: keeping it takes 60.00 MiB of host memory", device.sleep, device, "r")
    assert.same({ 60, 0 }, used_mib(device))
    assert.equal("r", mark_of(device, block, "r"))
    marked(device, "r", 20)
  end)

  it("is not blamed for an OOM while it is asleep", function()
    local device = card()
    marked(device, "r", 100)
    device:sleep("r")
    device:alloc("160MiB")
    local _, message = device:try_alloc("60MiB")
    assert.matches("160.00 MiB is allocated.*Another 100.00 MiB is asleep.*needs at least 20.00 MiB more", message)
  end)

  it("gives up its idle pages when others need them", function()
    local device = card()
    device:free(marked(device, "r", 160))
    device:alloc("200MiB")
    assert.equal(0, device:stats().num_ooms)
  end)

  it("refuses what would lose data or fault", function()
    local device = card()
    local block, stream = marked(device, "r", 20), device:stream()
    refuses('no region is named "typo"', device.sleep, device, "typo")
    stream:capture(function()
      refuses("during a graph capture", device.sleep, device, "r")
    end)
    device:sleep("r")
    refuses('region "r" is asleep', marked, device, "r", 1)
    refuses("no access", stream.launch, stream, block)
    refuses("no access", device.read, device, block, 0, 1)
    assert.matches("asleep", (select(2, device.machine:declare_shared(block.address))))
    device:wake("r")
    assert(device.machine:declare_shared(block.address))
    refuses("shared with another process", device.sleep, device, "r")
    device:free(block)
    device:sleep("r")
    assert.matches("has begun no region", (select(2, device.machine:region_end())))
  end)

  it("cannot sleep on a driver that does not map memory", function()
    local device = card({ no_mapping = true })
    marked(device, "r", 20)
    refuses("does not map memory", device.sleep, device, "r")
  end)

  it("sleeps and wakes as a policy says", function()
    local hook = 'on_phase = function(run) (run.phase == "train" and mp.sleep or mp.wake)("engine") end'
    local device = policy.device(hook, { capacity = "200MiB" })
    local engine = marked(device, "engine", 160)
    device:set_phase("train")
    device:free(device:alloc("200MiB"))
    device:set_phase("generate")
    assert.equal("engine", mark_of(device, engine, "engine"))
  end)
end)

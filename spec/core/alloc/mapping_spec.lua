local policy = require("spec.support.policy")
local spec = require("moonpool.spec")
local MiB = spec.MiB

local function reserved_mib(gpu)
  return gpu:stats().reserved_bytes.all.current / MiB
end

local function calls(gpu)
  return gpu.machine:read_fake(gpu.id).calls
end

-- Allocates blocks of these MiB, and frees those whose size is negative. Gives them all.
local function lay_out(gpu, sizes, stream)
  local blocks = {}
  for index, mib in ipairs(sizes) do
    blocks[index] = gpu:alloc(math.abs(mib) * MiB, stream)
  end
  for index, mib in ipairs(sizes) do
    if mib < 0 then gpu:free(blocks[index]) end
  end
  return blocks
end

local ALWAYS_STITCH = "grow = function() return { page = 20 * MiB, stitch = 0, remember = %s } end"

describe("mapped pages", function()
  it("grow at the open end by the shortfall, with small and large blocks apart", function()
    local gpu = spec.device()
    lay_out(gpu, { 30, 30, 5 })
    gpu:alloc(512)
    assert.same({ "30MiB live, 30MiB live, 5MiB live, 15MiB idle", "512B live, 2096640B idle" }, gpu:layout())
    -- The pages have 20 and 10 MiB twice, then 20, and 2 for the small block.
    assert.same({ 6, 6, 4, 0 }, { calls(gpu).page_create, calls(gpu).map, calls(gpu).set_access, calls(gpu).alloc })
  end)

  it("end where a large block does, so that its neighbours pin little of them", function()
    local gpu = spec.device()
    local blocks = lay_out(gpu, { 45.5, 45.5, 45.5 })
    gpu:free(blocks[2])
    gpu:empty_cache()
    assert.equal(46 + 48, reserved_mib(gpu)) -- The third block begins in the page from 90 to 92 MiB.
  end)

  it("lie apart for each stream if the policy says so", function()
    for apart, segments in pairs({ [true] = 2, [false] = 1 }) do
      local gpu = policy.device(("grow = function() return { page = 20 * MiB, apart = %s } end"):format(apart))
      local side = gpu:stream()
      for _ = 1, 3 do
        lay_out(gpu, { 20 })
        lay_out(gpu, { 20 }, side)
      end
      assert.equal(segments, #gpu:layout())
    end
  end)

  it("use the open end last, even if it is the better fit", function()
    local gpu = spec.device()
    local blocks = lay_out(gpu, { -30, 5 })
    assert.equal(blocks[1].address, gpu:alloc("5MiB").address)
  end)

  it("have the size that the policy chooses, in units of the driver's granularity", function()
    local gpu = policy.device("grow = function() return { page = 30 * MiB, unit = 1 } end", { granularity = "8MiB" })
    gpu:alloc("70MiB")
    assert.same({ 72, 3 }, { reserved_mib(gpu), calls(gpu).page_create }) -- 32, 32 and 8
  end)

  it("all go back when the cache is emptied, wherever they lie", function()
    local gpu = policy.device("grow = function() return { page = 20 * MiB } end")
    local blocks = lay_out(gpu, { -50, 20, -60, 20, -50 })
    gpu:empty_cache()
    assert.same({ "10MiB idle, 20MiB live, 10MiB idle", "10MiB idle, 20MiB live, 10MiB idle" }, gpu:layout())
    gpu:free(blocks[2], blocks[4])
    gpu:empty_cache()
    local fake = gpu.machine:read_fake(0)
    assert.same({ 0, 0 }, { fake.used_bytes, fake.reservations })
  end)

  it("go back even if two streams each hold part of one", function()
    local gpu = spec.device()
    gpu:free(gpu:alloc("20MiB"))
    local theirs = gpu:alloc("10MiB", gpu:stream())
    gpu:free(gpu:alloc("10MiB"), theirs)
    assert.same({ "10MiB idle, 10MiB idle" }, gpu:layout())
    gpu:empty_cache()
    assert.same({}, gpu:layout())
  end)

  it("go back only as far as a collection's target needs", function()
    local gpu = policy.device("gc_target = function(why) return why.reason == 'step' and 21 * MiB or 0 end")
    lay_out(gpu, { -100 })
    gpu:step()
    assert.same({ "60MiB idle" }, gpu:layout())
  end)

  it("find room when releases have used up the addresses at the top", function()
    local gpu = spec.device({ capacity = "200MiB" })
    local last
    for _ = 1, 30 do
      local gap, pin = gpu:alloc("100MiB"), gpu:alloc("20MiB")
      gpu:free(gap, last or gpu:alloc(0))
      gpu:empty_cache()
      last = pin
    end
    assert.same({ 20, 1 }, { reserved_mib(gpu), gpu.machine:read_fake(0).reservations })
  end)

  it("do not climb for ever under a split limit", function()
    local gpu = policy.device("split = function(r) if r.size < 50 * MiB then return { max_block = 50 * MiB } end end")
    local pin = gpu:alloc(0)
    for _ = 1, 50 do
      local blocks = lay_out(gpu, { -30, -30, -30, 30 })
      gpu:free(pin)
      pin = blocks[4]
    end
    assert.is_true(reserved_mib(gpu) <= 5 * 30 + 20)
  end)

  it("are rolled back when the device refuses part-way", function()
    local gpu = policy.device("oom = function() return 'fail' end")
    lay_out(gpu, { -60, 20 })
    local before = gpu:layout()
    gpu.machine:fail("page_create", "oom", 2, 1)
    assert.is_nil((gpu:try_alloc("200MiB")))
    assert.same({ before, 80 * MiB }, { gpu:layout(), gpu.machine:read_fake(0).used_bytes })
  end)

  it("are not made by the hundred for a request that cannot fit", function()
    local gpu = spec.device()
    gpu:set_foreign("10GiB")
    assert.is_nil((gpu:try_alloc("75GiB")))
    assert.is_true(calls(gpu).page_create < 5)
  end)
end)

describe("a stitch", function()
  it("joins holes without growing or unmapping", function()
    local gpu = spec.device()
    lay_out(gpu, { -60, 20, -60, 20 })
    gpu:alloc("110MiB")
    assert.same({ "60MiB lent, 20MiB live, 50MiB lent, 10MiB idle, 20MiB live", "stitch: 110MiB live" }, gpu:layout())
    local stats = gpu:stats()
    assert.same({ 160 * MiB, 150 * MiB }, { stats.reserved_bytes.all.peak, stats.allocated_bytes.all.current })
    assert.same({ 0, 0 }, { calls(gpu).unmap, stats.host_waits })
  end)

  it("grows by the shortfall only, and shares its first and last pages with other blocks", function()
    local gpu = spec.device()
    local blocks = lay_out(gpu, { 10, -70, 20 })
    gpu:write(blocks[1], 10 * MiB - 1, "<")
    local stitched = gpu:alloc("100MiB")
    local after = gpu:alloc("10MiB")
    assert.same({ "10MiB live, 70MiB lent, 20MiB live, 30MiB lent, 10MiB live", "stitch: 100MiB live" }, gpu:layout())
    gpu:write(after, 0, ">")
    gpu:write(stitched, 0, "a")
    gpu:write(stitched, 70 * MiB - 1, "bc")
    gpu:write(stitched, 100 * MiB - 1, "d")
    local home = blocks[1]
    assert.equal("<a", gpu:read(home, 10 * MiB - 1, 2))
    assert.equal("b\0", gpu:read(home, 80 * MiB - 1, 2))
    assert.equal("\0c", gpu:read(home, 100 * MiB - 1, 2))
    assert.equal("d>", gpu:read(home, 130 * MiB - 1, 2))
  end)

  it("that ends in the page where it begins never overlaps itself", function()
    for _, mib in ipairs({ 124, 130 }) do
      local gpu = policy.device(ALWAYS_STITCH:format("nil"))
      local blocks = lay_out(gpu, { -45, 10, -65, 20 })
      gpu:free(gpu:alloc("108MiB"), blocks[2])
      local block = gpu:alloc(mib * MiB)
      gpu:write(block, 0, "a")
      gpu:write(block, 120 * MiB, "b")
      assert.equal("a", gpu:read(block, 0, 1))
    end
  end)

  it("is not worth making within the slack", function()
    local gpu = spec.device({ policy = "default:slack=1" })
    lay_out(gpu, { -60, 20, -60, 20 })
    gpu:alloc("110MiB")
    assert.equal(160 + 110, reserved_mib(gpu))
  end)

  it("is remembered, for any request whose bytes in it are idle", function()
    local gpu = spec.device()
    lay_out(gpu, { -60, 20, -60, 20 })
    local first = gpu:alloc("120MiB")
    gpu:free(first)
    local before = calls(gpu).any
    local shorter = gpu:alloc("70MiB")
    gpu:alloc("50MiB")
    assert.same({ first.address, before }, { shorter.address, calls(gpu).any })
    gpu:free(shorter)
    assert.not_equal(first.address, gpu:alloc("120MiB").address)
  end)

  it("is lengthened for a block that has outgrown it", function()
    local gpu = spec.device()
    lay_out(gpu, { -60, 20, -60, 20 })
    local first = gpu:alloc("120MiB")
    gpu:free(first)
    local before = calls(gpu).map
    assert.equal(first.address, gpu:alloc("121MiB").address)
    assert.equal(before + 2, calls(gpu).map) -- one new page, at home and in the stitch
  end)

  it("waits for the streams that use its block", function()
    local gpu = spec.device()
    local side = gpu:stream()
    lay_out(gpu, { -60, 20, -60, 20 })
    local block = gpu:alloc("120MiB")
    side:stall()
    side:use(block)
    gpu:free(block)
    gpu:alloc("60MiB")
    assert.same(
      { "60MiB lent, 20MiB live, 60MiB lent, 20MiB live, 60MiB live", "stitch: 120MiB pending" },
      gpu:layout()
    )
  end)

  it("loses its unused tail when those pages are released", function()
    local gpu = spec.device({ lag = 100 })
    lay_out(gpu, { -60, 20, -60, 20 })
    gpu:free(gpu:alloc("120MiB"))
    gpu:alloc("70MiB")
    gpu:empty_cache()
    assert.same({ 120, 120 * MiB }, { reserved_mib(gpu), gpu.machine:read_fake(0).used_bytes })
  end)

  describe("under a bound", function()
    -- Makes a stitch of 80 MiB from two new holes, and fills them again. Gives the stitch's address.
    local function stitch_once(gpu, use)
      lay_out(gpu, { -40, 20, -40, 20 })
      local block = gpu:alloc("80MiB")
      if use then use(block) end
      gpu:free(block)
      lay_out(gpu, { 40, 40 })
      return block.address
    end
    local function stitches(gpu)
      return gpu.machine:read_fake(0).reservations - 1
    end

    it("is forgotten, the least recently used first", function()
      local gpu = policy.device(ALWAYS_STITCH:format("200 * MiB"))
      local first = stitch_once(gpu)
      local second = stitch_once(gpu)
      stitch_once(gpu)
      gpu:read({ address = second }, 0, 1)
      assert.matches("no access", select(2, pcall(gpu.read, gpu, { address = first }, 0, 1)))
      assert.same({ 2, 0 }, { stitches(gpu), gpu:stats().host_waits })
    end)

    it("is not forgotten under work, and then no new one is made", function()
      local gpu = policy.device(ALWAYS_STITCH:format("100 * MiB"))
      gpu.default_stream:stall()
      stitch_once(gpu)
      lay_out(gpu, { -40, 20, -40, 20 })
      gpu:alloc("80MiB")
      assert.same({ 1, 120 + 120 + 80 }, { stitches(gpu), reserved_mib(gpu) })
    end)

    it("stays for a graph that may hold its address, until the cache is emptied", function()
      local gpu = policy.device(ALWAYS_STITCH:format("200 * MiB"))
      local graph = gpu:stream()
      stitch_once(gpu, function(block)
        graph:capture(function()
          graph:launch(block)
        end)
      end)
      for _ = 1, 3 do
        stitch_once(gpu)
      end
      graph:launch_graph()
      gpu:empty_cache()
      assert.matches("unmapped after its capture", select(2, pcall(graph.launch_graph, graph)))
    end)
  end)

  it("that a graph may hold keeps its pages from routine collection", function()
    local gpu = spec.device({ policy = "compact:steps=0" })
    local graph = gpu:stream()
    lay_out(gpu, { -60, 20, -60, 20 })
    gpu:free(gpu:alloc("120MiB"))
    graph:capture(function()
      local block = gpu:alloc("120MiB")
      graph:launch(block)
      gpu:free(block)
    end)
    gpu:step()
    graph:launch_graph()
    assert.equal(160, reserved_mib(gpu))
  end)

  it("converges on jobs whose shapes never repeat", function()
    local workloads = require("spec.support.workloads")
    for _, name in ipairs({ "changing_lengths", "growing_kv_cache", "random_sizes" }) do
      local ratio, late_calls = workloads.run(name, "default", 3000)
      assert.is_true(late_calls < 2, name)
      assert.is_true(ratio <= workloads.run(name, "pytorch:expandable_segments=true", 3000) * 1.005, name)
    end
  end)

  it("is made however often it takes, once a tenth is wasted", function()
    local workloads = require("spec.support.workloads")
    for _, streams in ipairs({ 1, 10 }) do
      -- Holes of less than two pages are not stitched, and that is a further 1% of these blocks.
      assert.near(1, workloads.run("few_huge_blocks", "default", 1500, streams), 0.11)
    end
  end)
end)

describe("a peer", function()
  it("can use every mapping once it is enabled: old, remembered and new", function()
    local gpu, peer = spec.devices(2)
    local blocks = lay_out(gpu, { -60, 20, -60, 20 })
    gpu:free(gpu:alloc("120MiB"))
    assert.matches(
      "device 1 has no access",
      select(2, pcall(peer.default_stream.launch, peer.default_stream, blocks[2]))
    )
    gpu:enable_peer(peer)
    for _, block in ipairs({ blocks[2], gpu:alloc("120MiB"), gpu:alloc("50MiB") }) do
      peer.default_stream:launch(block)
    end
  end)

  it("must exist, and be able to reach the device", function()
    local machine = spec.devices(5).machine
    assert.matches("device 4 cannot reach", (select(2, machine:enable_peer(0, 4))))
    assert.equal("misuse", select(3, machine:enable_peer(0, 5)))
  end)

  it("may be enabled during a capture, and its graphs keep the stitches that they may hold", function()
    local gpu, peer = spec.devices(2, { policy = "compact:steps=0" })
    local graph = peer:stream()
    lay_out(gpu, { -60, 20, -60, 20 })
    gpu:stream():capture(function()
      gpu:enable_peer(peer)
    end)
    local block = gpu:alloc("120MiB")
    graph:capture(function()
      graph:launch(block)
    end)
    gpu:free(block)
    gpu:step()
    graph:launch_graph()
    assert.equal(160, reserved_mib(gpu))
  end)
end)

describe("plain backing", function()
  local function expect_plain(gpu)
    local block = gpu:alloc("30MiB")
    gpu:share(block)
    assert.equal(1, calls(gpu).alloc)
  end
  local function with_idle_pages(gpu)
    gpu:free(gpu:alloc("100MiB"))
    return gpu
  end

  it("is not what a block has by default", function()
    assert.matches("in no plain segment", select(2, pcall(expect_plain, spec.device())))
  end)

  it("is what a tag or a phase can ask for, and it takes no mapped block", function()
    for _, field in ipairs({ "tag", "phase" }) do
      local gpu = policy.device(("split = function(r) return { plain = r.%s == 'shared' } end"):format(field))
      gpu:free(gpu:alloc("30MiB"))
      gpu["set_" .. field](gpu, "shared")
      expect_plain(gpu)
      gpu["set_" .. field](gpu, nil)
      gpu:alloc("30MiB")
      assert.equal(30 + 30, reserved_mib(gpu))
    end
  end)

  it("is what private pools and captures get, whatever grow says", function()
    local gpu = with_idle_pages(policy.device(ALWAYS_STITCH:format("nil")))
    gpu:pool():route(function()
      expect_plain(gpu)
    end)
    gpu:stream():capture(function()
      gpu:share(gpu:alloc("200MiB"))
    end)
  end)

  it("follows from expandable_segments:False, the program's wish, or the device", function()
    expect_plain(
      spec.device({ env = { PYTORCH_CUDA_ALLOC_CONF = "max_split_size_mb:64, expandable_segments: False" } })
    )
    expect_plain(spec.device({ no_mapping = true }))
    local gpu = spec.device()
    gpu:free(gpu:alloc("30MiB"))
    gpu.machine:require_plain(true)
    expect_plain(gpu)
  end)

  it("keeps a block whole from the program's max_split up, which mapped memory does not need", function()
    local gpu = spec.device()
    gpu.machine:set_max_split(20 * MiB)
    lay_out(gpu, { -200 })
    gpu:alloc("12MiB")
    assert.equal(200, reserved_mib(gpu))
    gpu.machine:require_plain(true)
    lay_out(gpu, { -300 })
    lay_out(gpu, { 12, 100, 290 })
    assert.equal(200 + 300 + 12 + 100, reserved_mib(gpu))
    assert.equal((12 + 12 + 100 + 300) * MiB, gpu:stats().allocated_bytes.all.current)
  end)

  it("is the fall-back while a release keeps failing", function()
    local gpu = with_idle_pages(spec.device())
    gpu.machine:fail("page_release", "driver", 0, math.huge)
    assert.is_nil((gpu.machine:empty_cache(0)))
    expect_plain(gpu)
  end)

  it("is the fall-back when addresses cannot be reserved", function()
    local gpu = spec.device()
    gpu.machine:fail("reserve", "oom", 0, math.huge)
    expect_plain(gpu)
  end)
end)

describe("phases", function()
  it("each have their own remembered answers", function()
    local gpu = policy.device("round = function(r) mp.log(r.phase) return r.phase == 'load' and 2048 end")
    for _, phase in ipairs({ "load", "train", "load", "train" }) do
      gpu:set_phase(phase)
      gpu:alloc(1)
    end
    assert.same({ { "load", "train" }, 2 * (2048 + 512) }, { gpu:log(), gpu:stats().allocated_bytes.all.current })
  end)
end)

describe("names", function()
  local MANY = 70000 -- over twice what the table holds

  for _, field in ipairs({ "tag", "phase" }) do
    it("of " .. field .. "s never run out, and a new one gets none of an old one's answers", function()
      local gpu = policy.device(("round = function(r) return r.%s:find('^large') and 2048 end"):format(field))
      local machine = gpu.machine
      for number = 1, MANY do
        local is_large = number % 11 == 0
        assert(machine["set_" .. field](machine, (is_large and "large " or "small ") .. number))
        if is_large or number % 5 == 0 then assert(machine:free(assert(machine:alloc(0, 1, 0)))) end
      end
      local large, small = math.floor(MANY / 11), math.floor(MANY / 5) - math.floor(MANY / 55)
      assert.equal(2048 * large + 512 * small, gpu:stats().allocated_bytes.all.allocated)
    end)
  end

  it("stay while they are in use, and a region can still sleep", function()
    local gpu = policy.device("round = function(r) mp.log(r.phase or '') end")
    gpu:set_phase("serve")
    gpu:region("empty", function() end)
    for number = 1, MANY do
      assert(gpu.machine:set_tag(tostring(number)))
    end
    gpu:alloc(1)
    gpu:sleep("empty")
    assert.same({ "serve" }, gpu:log())
  end)

  it("of regions never run out, and one that has memory or is asleep stays", function()
    local gpu = spec.device()
    local block = gpu:region("weights", function()
      return gpu:alloc("20MiB")
    end)
    gpu:region("asleep", function() end)
    gpu:sleep("asleep")
    for number = 1, MANY do
      assert(gpu.machine:region_begin(tostring(number)) and gpu.machine:region_end())
    end
    gpu:sleep("weights")
    assert.equal(block.size, gpu:stats().asleep_bytes)
    gpu:wake("asleep")
  end)

  it("that are forgotten are blank in the history, and never another's", function()
    local gpu = policy.device("round = function() end")
    for number = 1, MANY do
      assert(gpu.machine:set_tag(tostring(number)))
      if number == 1 or number == MANY - 16000 then gpu:alloc(1) end
    end
    local tags = {}
    for _, mark in ipairs(gpu.machine:copy(0, true).marks) do
      if mark.kind == "tag" then tags[#tags + 1] = mark.value end
    end
    assert.same({ "", tostring(MANY - 16000) }, tags)
  end)
end)

local policy = require("spec.support.policy")
local shell = require("spec.support.shell")
local spec = require("moonpool.spec")
local MiB = spec.MiB

local function card(options)
  options = options or {}
  options.capacity, options.policy = options.capacity or "200MiB", options.policy or "spill:budget=100MiB"
  return spec.device(options)
end

local function on_host(device)
  return device:stats().host_live_bytes / MiB
end

local function refusal(device, amount, stream)
  local block, message, kind = device:try_alloc(amount, stream)
  assert.same({ nil, "oom" }, { block, kind })
  return message
end

describe("spill", function()
  it("backs only the shortfall, in a block whose bytes are one run across the seam", function()
    local device = card()
    device:alloc("120MiB")
    local batch = device:alloc("110MiB")
    assert.equal(120 + 110 - 200, on_host(device))
    device:write(batch, 80 * MiB - 2, "seam")
    assert.equal("seam", device:read(batch, 80 * MiB - 2, 4))
  end)

  it("uses the device's holes first, those of other streams too", function()
    local device = card()
    local first, _, third = device:alloc("40MiB"), device:alloc("120MiB"), device:alloc("40MiB", device:stream())
    device:free(first, third)
    device:alloc("90MiB")
    assert.equal(10, on_host(device))
  end)

  it("comes after the program's own caches and pending frees", function()
    local device = card({ lag = 1000 })
    local cached, pending = device:alloc("60MiB"), device:alloc("60MiB")
    device:stream():use(pending)
    device:free(pending)
    device:on_reclaim(function()
      device:free(cached)
    end)
    device:alloc("200MiB")
    assert.same({ 0, 0 }, { on_host(device), device:stats().num_spills })
  end)

  it("serves a small request, and one that is larger than the card", function()
    local device = card()
    device:alloc("260MiB")
    device:alloc(1024)
    assert.equal(60 * MiB + 1024, device:stats().host_live_bytes)
  end)

  it("keeps to a limit, which leaves the rest of the card to others", function()
    local device = card()
    device:set_limit("150MiB")
    device:alloc("180MiB")
    assert.equal(30, on_host(device))
  end)

  it("leaves the next step wholly on the device, and gives the pages back after it", function()
    local device = card()
    for step, size in ipairs({ 100, 240, 200, 100 }) do
      local batch = device:alloc(size * MiB)
      assert.equal(step == 2 and 40 or 0, on_host(device))
      device:free(batch)
      device:step()
      assert.equal(step == 2 and 40 * MiB or 0, device:stats().host_reserved_bytes)
    end
  end)

  it("makes no new host page for a step that spills as the last did", function()
    local device = card()
    for _ = 1, 5 do
      device:free(device:alloc("240MiB"))
      device:step()
      assert.equal(40 * MiB, device:stats().host_reserved_bytes)
    end
    assert.equal(1 + 20, device.machine:read_fake(0).calls.host_page_create) -- the probe, and pages of 2 MiB
  end)

  it("gives the pages back in a job without steps, and when the cache is emptied", function()
    local device = card()
    device:free(device:alloc("240MiB"))
    for _ = 1, 2 ^ 16 do
      device.machine:free(device.machine:alloc(0, 4 * MiB, 0))
    end
    assert.equal(0, device:stats().host_reserved_bytes)
    device:free(device:alloc("240MiB"))
    device:empty_cache()
    assert.same({ 0, 0 }, { device:stats().reserved_bytes.all.current, device.machine:read_fake(0).host_bytes })
  end)

  it("runs out as usual past its budget, and names that", function()
    local device = card()
    device:alloc("260MiB")
    local message = refusal(device, "42MiB")
    assert.matches(
      "200.00 MiB is allocated.*Another 60.00 MiB is live in host pages. The spill budget of 100.00 MiB",
      message
    )
    assert.matches("needs at least 42.00 MiB more", message)
    device:alloc("40MiB")
  end)

  it("lets idle host pages of another stream make room in the budget", function()
    local device = card()
    device:alloc("200MiB")
    device:free(device:alloc("80MiB", device:stream()))
    device:alloc("100MiB")
    assert.equal(100 * MiB, device:stats().host_reserved_bytes)
  end)

  it("has by default a rank's share of half the host's memory", function()
    local device = card({ policy = "spill", host_memory = "800MiB", env = { LOCAL_WORLD_SIZE = "4" } })
    assert.matches("The spill budget of 100.00 MiB", refusal(device, "302MiB"))
    device:alloc("300MiB")
  end)

  it("says so when the host has less than the budget", function()
    assert.matches("The host refused", refusal(card({ host_memory = "20MiB" }), "240MiB"))
  end)

  it("puts nothing in a private pool, a capture or memory that must be plain", function()
    local device = card()
    device:alloc("180MiB")
    device:pool({ mapped = true }):route(function()
      assert.matches("A private pool cannot spill", refusal(device, "40MiB"))
    end)
    local stream = device:stream()
    stream:capture(function()
      assert.matches("Nothing can spill during a graph capture", refusal(device, "40MiB", stream))
    end)
    device.machine:require_plain(true)
    assert.matches("must be plain cannot spill", refusal(device, "40MiB"))
  end)

  it("warns at the start if all memory must be plain", function()
    local device = card({ env = { PYTORCH_ALLOC_CONF = "expandable_segments:False" } })
    device:alloc("20MiB")
    assert.matches("must be plain.*cannot spill", device:log()[1])
  end)

  it("takes recorded jobs through a card a tenth below their peak, with little more than that on the host", function()
    for _, name in ipairs({ "gpt2_two_streams", "llama1b_fixed", "resnet50_varsize" }) do
      local path = ("spec/bench/traces/%s.pickle.gz"):format(name)
      local peak = shell.json("replay", path)[1].peak_live_bytes
      local row = shell.json("replay", path, "--policy", "spill", "--capacity", ("%d"):format(0.9 * peak))[1]
      local headroom = math.min(32 * math.floor(0.9 * peak / 1024 / MiB), 512) * MiB
      local beyond = (row.peak_host_bytes - headroom) / peak
      assert.is_true(row.completed and beyond >= 0.1 and beyond <= 0.13, name)
      assert.is_true(row.peak_reserved_bytes <= 0.9 * peak - headroom, name)
    end
  end)

  it("lets a block that has host pages be shared", function()
    local device = card()
    assert.is_true(device.machine:declare_shared(device:alloc("220MiB").address))
  end)

  it("is as default on a device without host pages, which it asks once", function()
    local messages = {}
    for index, name in ipairs({ "spill", "default" }) do
      local device = card({ policy = name, no_host_pages = true })
      device:alloc("120MiB")
      assert.equal(2 - index, device.machine:read_fake(0).calls.host_page_create)
      messages[index] = refusal(device, "100MiB")
      assert.equal(2 - index, device.machine:read_fake(0).calls.host_page_create)
    end
    assert.equal(messages[2], messages[1])
  end)

  it("warns once, names what stays on the host, and sums up at the end", function()
    local device = card()
    device:step()
    local batch = device:alloc("230MiB")
    device:alloc("10MiB")
    device:free(batch)
    for _ = 1, 4 do
      device:step()
    end
    device:exit()
    assert.same({
      "spill: device 0 is full in step 2, so 30.0 MiB of a request for 230.0 MiB from (no stack) is in host memory. "
        .. "The job goes on, more slowly, within a budget of 100.0 MiB.",
      "spill: 10.0 MiB from (no stack) is still in host memory on device 0, and is slow to use until it is freed.",
      "spill: device 0 spilled 2 requests in 1 step, the last of them step 2. "
        .. "At most 40.0 MiB was live in host memory.",
    }, device:log())
  end)

  it("shows in memory_monitor's metrics", function()
    local uses = 'use = { mp.use("spill"), mp.use("memory_monitor", { file = "" }) }'
    local device = policy.device(uses, { capacity = "200MiB" })
    device.machine:log_metrics()
    device:alloc("250MiB")
    device:step()
    local metrics = require("cjson").decode(device:log()[2])
    assert.same({ 0.052429, 1 }, { metrics["memory/current_host_mem"], metrics["memory/spills"] })
  end)
end)

describe("the headroom", function()
  local function free_mib(device)
    return (device:stats().capacity_bytes - device.machine:read_fake(0).used_bytes) / MiB
  end

  local function tight(policy_name, options)
    options = options or {}
    options.policy = policy_name or "spill:budget=100MiB,headroom=30MiB"
    return card(options)
  end

  it("is 32 MiB for each GiB of the card, and at most 512", function()
    for gib, mib in pairs({ [2] = 64, [8] = 256, [80] = 512 }) do
      local device = card({ capacity = gib .. "GiB", policy = "spill" })
      device:alloc((gib * 1024 + 100) * MiB)
      assert.same({ mib, 100 + mib }, { free_mib(device), on_host(device) })
    end
  end)

  it("is left by ordinary growth, of large blocks and small ones", function()
    for _, mib in ipairs({ 1, 10 }) do
      local device = tight()
      for _ = 1, 190 / mib do
        device:alloc(mib * MiB)
      end
      assert.same({ 30, 20 }, { free_mib(device), on_host(device) })
    end
  end)

  it("is left by a policy that grows by plain segments", function()
    local device = policy.device('headroom = 30 * mp.MiB, use = { mp.use("pytorch") }', { capacity = "200MiB" })
    device:free(device:alloc("80MiB"))
    device:alloc("100MiB")
    assert.equal(100, free_mib(device))
  end)

  it("is left by any policy once it has asked for a spill", function()
    local device = policy.device('oom = function() return "spill" end', { capacity = "2GiB" })
    device:alloc("2100MiB")
    device:alloc("20MiB")
    assert.same({ 64, 2100 + 20 + 64 - 2048 }, { free_mib(device), on_host(device) })
  end)

  it("counts what others have taken of the card", function()
    local device = tight()
    device:alloc("100MiB")
    device.machine:set_foreign(0, 50 * MiB)
    device:alloc("40MiB")
    assert.equal(20, on_host(device))
  end)

  it("is used before a request fails, so that the card and the budget hold all that they add up to", function()
    local device = tight()
    device:alloc("270MiB")
    assert.matches("The spill budget of 100.00 MiB", refusal(device, "32MiB"))
    assert.equal(30, free_mib(device))
    device:alloc("30MiB")
    assert.same({ 0, 100 }, { free_mib(device), on_host(device) })
    device = tight()
    device:alloc("290MiB")
    assert.same({ 0, 90 }, { free_mib(device), on_host(device) })
  end)

  it("is open to what cannot spill, with no remedy", function()
    local in_pool, plain = tight(), tight()
    in_pool:pool({ mapped = true }):route(function()
      in_pool:alloc("200MiB")
    end)
    plain.machine:require_plain(true)
    plain:alloc("200MiB")
    local no_pages = card({ capacity = "2GiB", policy = "spill", no_host_pages = true })
    no_pages:alloc("2040MiB")
    for _, device in ipairs({ in_pool, plain, no_pages }) do
      assert.equal(0, device:stats().num_alloc_retries)
    end
  end)

  it("is left by a wake that can empty the cache instead", function()
    local device = tight()
    device:region("r", function()
      device:alloc("100MiB")
    end)
    device:sleep("r")
    device:free(device:alloc("100MiB"))
    device:wake("r")
    assert.equal(100, free_mib(device))
  end)

  it("is in the spill that `why` names, unless a limit kept it free", function()
    for limit, expected in pairs({ [2048] = 2100 - 2048 + 64, [2000] = 2100 - 2048 + 64, [1900] = 200 }) do
      local path = os.tmpname()
      local failed, spilled =
        card({ capacity = "2GiB", policy = "default" }), card({ capacity = "2GiB", policy = "spill" })
      for _, device in ipairs({ failed, spilled }) do
        if limit < 2048 then device:set_limit(limit * MiB) end
        device:alloc("1000MiB")
        device:step()
        device:free(device:alloc("100MiB")) -- This step shows that nothing follows the request.
        device:step()
        device:try_alloc("1100MiB")
      end
      assert(failed.machine:save_snapshot(path))
      assert.same({ expected, expected }, { shell.json("why", path).spill_bytes / MiB, on_host(spilled) })
      os.remove(path)
    end
  end)
end)

describe("a refusal by the driver", function()
  local function in_region(device)
    device:region("r", function()
      device:alloc("20MiB")
    end)
  end

  it("of addresses ends neither mapping, spill nor sleep, whichever request meets it", function()
    for skipped = 0, 3 do
      local device = card()
      device.machine:fail("reserve", "oom", skipped, 1)
      device:alloc("20MiB")
      in_region(device)
      device:alloc("200MiB")
      assert.equal(40, on_host(device))
      device:sleep("r")
      assert.equal(20 * MiB, device:stats().asleep_bytes)
    end
  end)

  it("of the addresses for a spill is named in the OOM", function()
    local device = card()
    device.machine:fail("reserve", "oom", 0, math.huge)
    assert.matches("The driver refused the addresses for a spill", refusal(device, "240MiB"))
  end)

  it("of the first host page, for lack of room, does not last", function()
    local device = card()
    device.machine:fail("host_page_create", "oom", 0, 1)
    device:alloc("20MiB")
    device:alloc("200MiB")
    assert.equal(20, on_host(device))
  end)
end)

describe("on_host", function()
  it("keeps tagged blocks of both kinds in host pages, and serves them again from the cache", function()
    local device = card({ policy = "on_host" })
    device:set_tag("optimizer")
    device:free(device:alloc("300MiB"), device:alloc("1MiB"))
    local calls = device:stats().driver_calls
    device:alloc("300MiB")
    device:alloc("1MiB")
    assert.same({ 301, calls, 0 }, { on_host(device), device:stats().driver_calls, device:stats().num_spills })
    device:set_tag(nil)
    device:alloc("200MiB")
    assert.equal(301, on_host(device))
  end)

  it("uses the device past its budget, in a private pool, and where there are no host pages", function()
    for _, options in ipairs({ { policy = "on_host:budget=30MiB" }, { policy = "on_host", no_host_pages = true } }) do
      local device = card(options)
      device:set_tag("optimizer")
      device:alloc("40MiB")
      device:pool({ mapped = true }):route(function()
        device:alloc("20MiB")
      end)
      assert.equal(0, on_host(device))
    end
  end)

  it("is an answer of split, which knows two places", function()
    assert.error_matches(function()
      policy.device('split = function() return { place = "cpu" } end'):alloc(1)
    end, 'place must be "device" or "host", not "cpu"')
  end)
end)

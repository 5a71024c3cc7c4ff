local spec = require("moonpool.spec")

local GiB, MiB = spec.GiB, spec.MiB

local function device(policy, source)
  return spec.device({ policy = policy, source = source, capacity = "10GiB" })
end

local function layered(first, second)
  local source = 'local mp = require("moonpool") return { use = { mp.use(%q), mp.use(%q) } }'
  return device("both.lua", source:format(first, second))
end

local function with_cache(gpu, bytes)
  gpu:free(gpu:alloc(bytes))
  return gpu
end

local function in_region(gpu, name, bytes)
  return gpu:region(name, function()
    return gpu:alloc(bytes)
  end)
end

describe("a job that is short, under share,", function()
  it("asks for just what it lacks", function()
    local gpu = device("share")
    gpu:set_neighbour({ live = "1GiB", idle = "6GiB" })
    gpu:alloc("5GiB")
    assert.equal(4 * GiB, gpu:neighbour().idle)
  end)

  it("uses up its own cache first", function()
    local gpu = with_cache(layered("share", "pytorch"), "4GiB")
    gpu:set_neighbour({ idle = "5GiB" })
    gpu:alloc("5GiB")
    assert.equal(0, gpu:neighbour().asks)
  end)

  it("asks before it turns to the program", function()
    local gpu = device("share")
    gpu:on_reclaim(error)
    gpu:set_neighbour({ idle = "6GiB" })
    gpu:alloc("5GiB")
  end)

  it("takes nothing if all would not be enough", function()
    local gpu = device("share")
    gpu:set_neighbour({ live = "6GiB", idle = "2GiB" })
    assert.is_nil((gpu:try_alloc("5GiB")))
    assert.equal(0, gpu:neighbour().asks)
  end)

  it("neither asks nor waits when its own limit refuses", function()
    local gpu = layered("share:wait=30", "budget:limit=4GiB")
    gpu:set_neighbour({ idle = "6GiB" })
    gpu:alloc("3GiB")
    assert.is_nil((gpu:try_alloc("2GiB")))
    assert.is_true(gpu:neighbour().asks == 0 and gpu:neighbour().waited < 0.1)
  end)

  it("waits for a peak to pass, and no longer", function()
    local gpu = device("share:wait=30")
    gpu:set_neighbour({ live = "6GiB", peak = 7 })
    gpu:alloc("6GiB")
    assert.near(7, gpu:neighbour().waited, 0.1)
  end)

  it("fails at the end of its wait", function()
    for _, job in ipairs({ { live = "6GiB", peak = 31 }, { idle = "6GiB", refuses = true } }) do
      local gpu = device("share:wait=30")
      gpu:set_neighbour(job)
      assert.equal("oom", select(3, gpu:try_alloc("6GiB")))
      assert.near(30, gpu:neighbour().waited, 0.2)
    end
  end)

  it("does not wait for what an empty card could not hold", function()
    local gpu = device("share:wait=30")
    gpu:set_neighbour({ live = "1GiB" })
    gpu:alloc("6GiB")
    assert.is_nil((gpu:try_alloc("5GiB")))
    assert.is_true(gpu:neighbour().waited < 0.1)
  end)

  it("asks and waits to wake a region", function()
    local gpu = device("share:wait=30")
    in_region(gpu, "weights", "6GiB")
    gpu:sleep("weights", false)
    gpu:set_neighbour({ live = "6GiB", peak = 3 })
    gpu:wake("weights")
    assert.equal(4 * GiB, gpu:neighbour().idle)
  end)

  for _, other in ipairs({ "pytorch", "serving", "compact", "budget" }) do
    it("asks and gives on either side of " .. other, function()
      for _, gpu in ipairs({ layered("share:wait=9", other), layered(other, "share:wait=9") }) do
        gpu:set_neighbour({ live = "6GiB", peak = 1 })
        gpu:free(gpu:alloc("6GiB"))
        assert.is_true(gpu:ask("1GiB") >= GiB)
      end
    end)
  end

  it("asks before it spills, and spills rather than wait", function()
    local gpu = layered("share:wait=30", "spill:headroom=0")
    gpu:set_neighbour({ live = "4GiB", idle = "2GiB" })
    gpu:alloc("6GiB")
    assert.equal(0, gpu:stats().num_spills)
    gpu:alloc("1GiB")
    assert.is_true(gpu:stats().num_spills == 1 and gpu:neighbour().waited < 0.1)
  end)
end)

describe("a job that is asked", function()
  it("gives nothing without the policy, and does not ask either", function()
    local gpu = with_cache(device("default"), "4GiB")
    assert.equal(0, gpu:ask("1GiB"))
    gpu:set_neighbour({ idle = "6GiB" })
    assert.is_nil((gpu:try_alloc("5GiB")))
    assert.equal(0, gpu:neighbour().asks)
  end)

  it("gives half its cache, or what is asked and 256 MiB, to within a page", function()
    assert.near(4 * GiB, with_cache(device("share"), "8GiB"):ask("2MiB"), 20 * MiB)
    assert.near(5 * GiB + 256 * MiB, with_cache(device("share"), "8GiB"):ask("5GiB"), 20 * MiB)
  end)

  it("keeps its cache if that would not be enough", function()
    assert.equal(0, with_cache(device("share"), "2GiB"):ask("3GiB"))
  end)

  it("refuses in a capture", function()
    local gpu = with_cache(device("share"), "2GiB")
    gpu:stream():capture(function()
      assert.equal(0, gpu:ask("1GiB"))
    end)
    assert.equal(2 * GiB, gpu:ask("2GiB"))
  end)

  it("gives what a stream was using only once that has finished", function()
    local gpu = device("share")
    local stream, block = gpu:stream(), gpu:alloc("2GiB")
    stream:stall()
    stream:use(block)
    gpu:free(block)
    assert.equal(0, gpu:ask("2GiB"))
    stream:finish()
    assert.equal(2 * GiB, gpu:ask("2GiB"))
  end)

  it("puts a region to sleep only while it is on offer, and only if its cache is too small", function()
    local gpu = device("share")
    local block = in_region(gpu, "weights", "60MiB")
    gpu:write(block, 0, "kept")
    assert.equal(0, gpu:ask("60MiB"))
    gpu:offer("weights")
    assert.equal(100 * MiB, with_cache(gpu, "100MiB"):ask("60MiB"))
    gpu:wake("weights")
    assert.equal(0, gpu:ask("60MiB"))
    gpu:offer("weights")
    assert.equal(60 * MiB, gpu:ask("60MiB"))
    gpu:wake("weights")
    assert.equal("kept", gpu:read(block, 0, 4))
  end)

  it("cannot allocate in a region on offer", function()
    local gpu = device("share")
    in_region(gpu, "weights", "60MiB")
    gpu:offer("weights")
    assert.error_matches(function()
      in_region(gpu, "weights", "1MiB")
    end, "is on offer: wake it")
  end)

  it("leaves awake a region that its hook names but the program is using", function()
    local gpu = device("own.lua", 'return { give = function() return { sleep = "weights" } end }')
    in_region(gpu, "weights", "60MiB")
    in_region(gpu, "cache", "60MiB")
    gpu:offer("cache")
    assert.equal(0, gpu:ask("60MiB"))
  end)

  it("tells its hook who asks, and an earlier layer can refuse", function()
    local source = [[return {
      use = { require("moonpool").use("share") },
      give = function(ask) return (ask.asker ~= "server" or ask.waited < 2) and "refuse" end,
    }]]
    local gpu = with_cache(device("own.lua", source), "1GiB")
    assert.equal(0, gpu:ask("1GiB", { asker = "batch", waited = 3 }))
    assert.equal(0, gpu:ask("1GiB", { asker = "server" }))
    assert.equal(GiB, gpu:ask("1GiB", { asker = "server", waited = 3 }))
  end)

  it("reports an answer that makes no sense", function()
    local problems = { ['"trmi"'] = "trim", ["{ trim = -1 }"] = "0 or more", ["{ sleep = { 1 } }"] = "region's name" }
    for answer, words in pairs(problems) do
      local gpu = with_cache(device("own.lua", ("return { give = function() return %s end }"):format(answer)), "1GiB")
      assert.error_matches(function()
        gpu:ask("1GiB")
      end, words)
    end
  end)
end)

describe("an OOM beside another job", function()
  local function run_out(policy, job)
    local folder = require("spec.support.shell").must("mktemp -d"):match("[^\n]+")
    local gpu = spec.device({ policy = policy, capacity = "10GiB", out = folder })
    gpu:set_neighbour(job)
    local _, message = gpu:try_alloc("6GiB")
    local why = spec.why(message)
    gpu:exit()
    require("spec.support.shell").must("rm -r " .. folder)
    return message, why
  end

  it("names it, and says that share would have helped", function()
    local message, why = run_out("default", { live = "4GiB", idle = "2GiB" })
    assert.matches("Process 4194304 (a moonpool job) held 6.00 GiB, of which 2.00 GiB was idle.", message, 1, true)
    assert.matches("--policy share", message, 1, true)
    assert.same({ 6 * GiB, 2 * GiB }, { why.processes[1].bytes, why.processes[1].idle_bytes })
    assert.matches("--policy share", table.concat(why.advice), 1, true)
  end)

  it("does not advise share for too little, against a limit, or after a refusal", function()
    for policy, job in pairs({
      default = { live = 4 * GiB + 2 * MiB, idle = "2GiB" },
      ["budget:limit=5GiB"] = { idle = "6GiB" },
      share = { idle = "6GiB", refuses = true },
    }) do
      local message, why = run_out(policy, job)
      assert.matches("Process 4194304", message)
      assert.is_false(why.share_would_help or message:find("policy share") ~= nil)
    end
  end)
end)

-- Host pages and sleeping regions, as the commands show them.

local shell = require("spec.support.shell")
local spec = require("moonpool.spec")
local MiB = spec.MiB

describe("a snapshot", function()
  local folder, path
  before_each(function()
    folder = shell.folder()
    path = folder .. "/job.pickle"
  end)
  after_each(function()
    shell.remove(folder)
  end)

  local function ask(question)
    return shell.moonpool("repl", path, "-e", question).out
  end

  -- One batch does not fit.
  local function save_long_batch(policy)
    local device = spec.device({ capacity = "200MiB", policy = policy })
    device:alloc("120MiB")
    for _, size in ipairs({ 40, 40, 110 * MiB - 100, 40 }) do
      local batch = device:try_alloc(size < MiB and size * MiB or size)
      if not batch then break end
      device:free(batch)
      device:step()
    end
    assert(device.machine:save_snapshot(path))
    return device
  end

  it("shows what had spilled at its peak", function()
    save_long_batch("spill")
    local why = shell.json("why", path)
    assert.same({ 30 * MiB - 100, 200 * MiB }, { why.host_live_bytes, why.parts.live_bytes })
    assert.matches(
      "Off the device, 30 MiB was in host memory.*In host memory\n +30 MiB",
      shell.moonpool("why", path).out
    )
    assert.equal(30 * MiB - 100 .. "\n", ask('snap:peak():blocks():sum("host_bytes")'))
  end)

  it("shows what is on the host at its end, even with no trace", function()
    local device = spec.device({
      capacity = "200MiB",
      source = [[
      local mp = require "moonpool"
      return mp.policy { use = { mp.use("spill") }, on_start = function() mp.set_history { max_entries = 0 } end }]],
    })
    device:alloc("260MiB")
    assert(device.machine:save_snapshot(path))
    assert.equal(60 * MiB, shell.json("summary", path).host_live_bytes)
    assert.matches("in host memory +60 MiB", shell.moonpool("summary", path).out)
  end)

  it("is replayed with the spill that its card needs", function()
    save_long_batch("spill")
    local row = shell.json("replay", path, "--capacity", "180MiB", "--policy", "spill")[1]
    assert.same({ true, 50 * MiB, 180 * MiB }, { row.completed, row.peak_host_bytes, row.peak_reserved_bytes })
    local out = shell.moonpool("replay", path, "--capacity", "180MiB").out
    assert.matches("With 50 MiB of spill this job would have finished: %-%-policy spill:budget=1GiB", out)
    row = shell.json("replay", path, "--policy", "spill:budget=100MiB", "--smallest")[1]
    assert.equal(130 * MiB, row.smallest_capacity_bytes)
  end)

  it("of an OOM names the spill that would have done", function()
    save_long_batch("default")
    local why = shell.json("why", path)
    assert.equal(30 * MiB - 100, why.spill_bytes)
    assert.matches("spill:budget=1GiB`. With at least 30 MiB of spill", table.concat(why.advice, "\n"))
  end)

  it("of an OOM past the budget counts what has spilled", function()
    local device = spec.device({ capacity = "200MiB", policy = "spill:budget=40MiB" })
    device:alloc("230MiB")
    assert.is_nil(device:try_alloc("20MiB"))
    assert(device.machine:save_snapshot(path))
    local why = shell.json("why", path)
    assert.same({ "live", 20 * MiB, 30 * MiB }, { why.cause, why.shortfall_bytes, why.host_live_bytes })
    assert.not_matches("spill", table.concat(why.advice), "no earlier step shows how much would do")
  end)

  it("of a wake that did not fit says so, and is replayed on the true card", function()
    local device = spec.device({ capacity = "200MiB" })
    device:region("engine", function()
      device:alloc("140MiB")
    end)
    device:sleep("engine")
    device:alloc("100MiB")
    assert.is_false(pcall(device.wake, device, "engine"))
    assert(device.machine:save_snapshot(path))
    local out = shell.moonpool("why", path).out
    assert.matches("asking for 140 MiB to wake a region.*needs at least 40 MiB more", out)
    assert.not_matches("spill", out)
    assert.same(
      { size_bytes = 140 * MiB, capacity_bytes = 200 * MiB, fits = false },
      shell.json("replay", path)[1].recorded_oom
    )
  end)

  it("has the peak that a wake makes", function()
    local device = spec.device()
    device:region("engine", function()
      device:alloc("100MiB")
    end)
    device:sleep("engine")
    local block = device:alloc("80MiB")
    device:wake("engine")
    device:free(block)
    assert(device.machine:save_snapshot(path))
    assert.equal(180 * MiB, shell.json("why", path).parts.live_bytes)
  end)

  it("whose trace begins during a sleep is replayed so", function()
    local device = spec.device({ capacity = "200MiB" })
    device:region("engine", function()
      device:alloc("80MiB")
      device:pool():route(function()
        device:alloc("60MiB")
      end)
    end)
    device:sleep("engine")
    device:alloc("160MiB")
    device:free(device:alloc("20MiB"))
    assert(device.machine:save_snapshot(path))
    assert.equal(0, shell.moonpool("convert", path, folder .. "/cut.pickle", "--last", "3").status)
    assert.is_true(shell.json("replay", folder .. "/cut.pickle", "--capacity", "200MiB")[1].completed)
  end)

  it("leaves what is asleep out of its peak, and replays the sleep", function()
    local device = spec.device({ capacity = "200MiB" })
    device:region("engine", function()
      device:alloc("140MiB")
    end)
    for _, size in ipairs({ 160, 180 }) do
      device:sleep("engine")
      device:free(device:alloc(size * MiB))
      device:wake("engine")
    end
    device:sleep("engine")
    assert(device.machine:save_snapshot(path))
    local why = shell.json("why", path)
    assert.same({ 180 * MiB, 140 * MiB }, { why.parts.live_bytes, why.asleep_live_bytes })
    assert.equal(140 * MiB, shell.json("summary", path).asleep_bytes)
    assert.equal(140 * MiB .. "\n", ask('snap:blocks():where{ region = "engine", asleep = true }:sum()'))
    local rows = shell.json("replay", path, "--smallest", "--policy", "default", "--policy", "pytorch")
    assert.same({ 180 * MiB, 180 * MiB }, { rows[1].peak_live_bytes, rows[1].smallest_capacity_bytes })
    assert.equal((140 + 180) * MiB, rows[2].smallest_capacity_bytes)
  end)
end)

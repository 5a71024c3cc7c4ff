local demand = require("moonpool.replay.demand")
local diagnosis = require("moonpool.why.diagnosis")
local recording = require("spec.support.recording")
local shell = require("spec.support.shell")
local snapshot = require("moonpool.snapshot")
local spec = require("moonpool.spec")

describe("the Lua behind replay and why", function()
  local folder
  setup(function()
    folder = shell.folder()
  end)
  teardown(function()
    shell.remove(folder)
  end)

  -- In hundreds. Compiled code calls no hook.
  local function instructions(work, ...)
    local count = 0
    jit.off()
    jit.flush()
    debug.sethook(function()
      count = count + 1
    end, "", 100)
    local ok, problem = pcall(work, ...)
    debug.sethook()
    jit.on()
    assert(ok, problem)
    return count
  end

  local function expect_near_linear(make, work)
    local small, large = instructions(work, make(500)), instructions(work, make(4000))
    assert.is_true(large < 12 * small, ("8 times the job took %.1f times the work"):format(large / small))
  end

  -- Each stream has a segment and one request, and every other one has a private pool.
  local function streams(place)
    return function(count)
      local segments, trace = {}, {}
      for stream = 1, count do
        local at, pool = 20 * place(stream, count), { 0, stream % 2 * stream }
        segments[stream] = recording.segment(at, { { "idle", 20 } }, { stream = stream, segment_pool_id = pool })
        trace[#trace + 1] = recording.event("segment_alloc", at, 20, nil, stream)
        trace[#trace + 1] = recording.event("alloc", at, 8, nil, stream)
        trace[#trace + 1] = recording.event("free_completed", at, 8, nil, stream)
      end
      trace[#trace + 1] = recording.oom(100, 1)
      trace[#trace + 1] = recording.event("segment_free", 20 * place(1, count), 20, nil, 1)
      table.remove(segments, 1)
      return snapshot.open(recording.write(folder .. "/job.pickle", segments, trace))
    end
  end

  for order, place in pairs({
    rise = function(stream)
      return stream
    end,
    fall = function(stream, count)
      return count - stream
    end,
    scatter = function(stream, count)
      return stream * 7919 % count
    end,
  }) do
    it("grows in step with the streams, when their addresses " .. order, function()
      expect_near_linear(streams(place), function(snap)
        assert(diagnosis.of(snap).plan)
        demand.of(snap, nil, true)
      end)
    end)
  end

  it("grows in step with the OOMs that a job caught", function()
    expect_near_linear(function(count)
      local gpu = spec.device({ capacity = "100MiB" })
      for _ = 1, count / 4 do
        gpu:free(gpu:alloc("1MiB"))
        gpu:try_alloc("200MiB")
      end
      assert(gpu.machine:save_snapshot(folder .. "/own.pickle"))
      return snapshot.open(folder .. "/own.pickle")
    end, demand.of)
  end)
end)

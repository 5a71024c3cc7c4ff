local native = require("moonpool.native")
local output = require("moonpool.fit.output")
local process_of = require("moonpool.fit.process").new
local shell = require("spec.support.shell")
local standstill = require("moonpool.fit.standstill")
local MiB = 2 ^ 20

describe("a process under fit", function()
  -- `step` gives the MiB that a step leaves live, the MiB that it adds for a while, and those outside the allocator.
  local function watched(step, wanted)
    local process, peak, total = process_of({ pid = 1 }, wanted), 0, 0
    while not process.outcome do
      local floor, swing, outside = step(process.steps)
      peak, total = math.max(peak, floor + swing), total + swing
      local overhead = { { bytes = (outside or 0) * MiB } }
      process:add(
        { event = "step", live = floor * MiB, peak = peak * MiB, total = total * MiB, overhead = overhead },
        0
      )
    end
    return { process.outcome, process.steps, process:growth_bytes() / MiB }
  end

  local function alike()
    return 100, 50
  end

  it("settles soon if its steps are alike, and is watched for longer if they differ or leak", function()
    local function differing(step)
      return 100, 50 + step % 7
    end
    local function leaking(step)
      return 100 + 2 * step, 50
    end
    assert.same({ "settled", 4, 0 }, watched(alike))
    assert.same({ "settled", 7 + 20, 0 }, watched(differing))
    assert.same({ "rising", 21, 2 }, watched(leaking))
    assert.same({ "counted", 30, 0 }, watched(alike, 30))
  end)

  it("is watched until a queue with a limit is full, and leaks if it grows beyond that", function()
    for most, expected in pairs({ [300] = "settled", [math.huge] = "rising" }) do
      local process = process_of({ pid = 1 })
      while not process.outcome do
        local step = process.steps + 1
        local live = 16 * MiB * math.min(step, most)
        local report =
          { event = "step", live = live, peak = live, total = step * MiB, time_s = step / 10, overhead = {} }
        report.outlook = { steps_left = 1e5, queues = { steps_to_fill = step < 300 and 300 - step or nil } }
        process:add(report, 0)
      end
      assert.equal(expected, process.outcome)
      assert.is_true(process.steps > 300)
    end
  end)

  it("leaks if a library's own memory grows", function()
    local function library_leaks(step)
      return 100, 50, 4 * step
    end
    assert.same({ "rising", 21, 4 }, watched(library_leaks))
  end)

  it("is settled by time only if it has no optimiser", function()
    for has_optimizer, expected in pairs({ [false] = "timed", [true] = "stalled" }) do
      local process = process_of({ pid = 1, requests = 0, peak = 0 })
      for second = 1, 121 do
        assert.is_nil(process.outcome)
        process:add({ event = "tick", requests = 500 * second, peak = 100 * MiB, has_optimizer = has_optimizer }, 0)
      end
      assert.equal(expected, process.outcome)
    end
  end)

  it("does no work by touching the GPU while it waits", function()
    local process = process_of({ pid = 1, requests = 0, peak = 4 })
    for second = 1, 300 do
      local report = { event = "tick", requests = 2 * second, peak = 4 }
      assert.is_false(process:shows_work(report))
      process:add(report, 0)
    end
    assert.is_nil(process.outcome)
  end)
end)

describe("the output of a job under fit", function()
  it("is bounded, and what the fake lacks is remembered, even across two reads", function()
    local printed = output.new()
    printed:add("moonpool: the fake GPU lacks cufft")
    printed:add("Create\n")
    for _ = 1, 100 do
      printed:add(("x"):rep(60000) .. "\n")
    end
    assert.same({ { "cufftCreate" }, 65536 }, { printed.lacking, #printed.tail })
  end)
end)

describe("a job that shows fit no steps", function()
  local PYTHON = "/usr/bin/python3"

  -- The script says "ready" before and after what it does, and then waits.
  local function works(setup, deed)
    local folder = shell.folder()
    local script = ([[
import os, signal, socket, time
%s
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print(os.getpid(), flush=True)
signal.sigwait([signal.SIGUSR1])
%s
print("done", flush=True)
time.sleep(600)]]):format(setup, deed)
    local job = assert(native.start_job({ PYTHON, "-c", script }, {}, folder))
    local function await_line()
      local printed = ""
      repeat
        local status, more = job:wait(1)
        printed = printed .. more
        assert.is_nil(status, printed)
      until printed:find("\n")
      return printed
    end
    local pid, watch = tonumber(await_line()), standstill.new(job:keeper_id(), 0)
    watch:look(2, 0)
    watch:add_sign(2)
    native.signal(pid --[[@as integer]], 10)
    await_line()
    watch:look(4, 0)
    local place = watch:where(folder, {})
    job:close()
    return watch.worked_s == 4, place
  end

  it("works if it computes", function()
    assert.is_true((works("", "while time.process_time() < 0.6: pass")))
  end)

  it("works if it downloads slowly", function()
    local server = [[
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname())
other_end = server.accept()[0]
keeper, _ = pair = socket.socketpair()]]
    -- A descriptor that is in flight is nobody's, as the other end of a download is not the job's.
    local deed = "other_end.sendall(bytes(40000)); client.recv(40000, socket.MSG_WAITALL)"
    assert.is_false((works(server, deed)))
    assert.is_true(
      (works(server, deed .. "; socket.send_fds(keeper, [b'x'], [other_end.fileno()]); other_end.close()"))
    )
  end)

  it("stands still if it only says that it waits", function()
    local deed = "for _ in range(12): file.truncate(0), os.pwrite(file.fileno(), b'waiting', 0)"
    -- The first beats may read from the disk, which counts as work.
    local heartbeat = "import tempfile; file = tempfile.TemporaryFile(buffering=0)\n" .. deed
    assert.same({ false, "in python3" }, { works(heartbeat, deed) })
  end)
end)

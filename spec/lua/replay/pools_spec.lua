local recording = require("spec.support.recording")
local shell = require("spec.support.shell")
local MiB = 2 ^ 20
local event, segment = recording.event, recording.segment

describe("a replay of PyTorch's private pools", function()
  local folder
  before_each(function()
    folder = shell.folder()
  end)
  after_each(function()
    shell.remove(folder)
  end)

  local function peaks(segments, ...)
    local trace = {}
    for _, entries in ipairs({ ... }) do
      table.move(entries, 1, #entries, #trace + 1, trace)
    end
    local row = shell.json("replay", recording.write(folder .. "/a", segments, trace), "--policy", "pytorch")[1]
    return { live = row.peak_live_bytes / MiB, reserved = row.peak_reserved_bytes / MiB }
  end

  local function entries(actions, at, size, pool)
    local list = {}
    for action in actions:gmatch("%S+") do
      list[#list + 1] = event(action, at, size)
      list[#list].pool_id = pool and { 0, pool }
    end
    return list
  end

  local USED = "segment_alloc alloc free_completed"

  local function idle(at, size, pool)
    return segment(at, { { "idle", size } }, { segment_pool_id = { 0, pool } })
  end

  it("finds them by the addresses of their segments", function()
    local segments = { idle(0, 100, 1), idle(100, 100, 2), idle(200, 100, 0) }
    local found = peaks(segments, entries(USED, 0, 100), entries(USED, 100, 100), entries(USED, 200, 100))
    assert.same({ live = 100, reserved = 300 }, found)
  end)

  it("does not give a pool what had its addresses earlier, and empties the cache where the job did", function()
    local found = peaks({ idle(0, 100, 1) }, entries(USED .. " segment_free", 0, 300), entries(USED, 0, 100))
    assert.same({ live = 300, reserved = 300 }, found)
  end)

  it("follows the entries' pools, and releases one when the job did", function()
    local first, second = entries(USED, 0, 100, 1), entries(USED, 100, 100, 2)
    local found = peaks(
      { idle(0, 80, 0), idle(100, 100, 2) },
      first,
      second,
      entries("segment_free", 0, 100, 1),
      entries(USED, 0, 80, 0)
    )
    assert.same({ live = 100, reserved = 200 }, found)
  end)

  it("keeps what a pool had before the trace, without counting it as live", function()
    assert.same({ live = 40, reserved = 540 }, peaks({ idle(0, 500, 1), idle(500, 40, 0) }, entries(USED, 500, 40)))
  end)

  it("runs out where a real job with a CUDA graph did", function()
    local rows = shell.json("replay", "docs/demo/gpt2_oom.pickle.gz", "--policy", "pytorch")
    assert.equal(24 * 1024 * MiB, rows[1].recorded_oom.capacity_bytes)
    assert.is_false(rows[1].recorded_oom.fits)
  end)
end)

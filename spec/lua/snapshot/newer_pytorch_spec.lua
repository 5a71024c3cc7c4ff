local cjson = require("cjson")
local shell = require("spec.support.shell")
local snapshot = require("moonpool.snapshot")
local MiB = 2 ^ 20

local function frames(name)
  return { { filename = "serve.py", line = 7, name = name } }
end

local function segment(device, address, mib, requested_mib, name)
  local state = name and "active_allocated" or "inactive"
  local block =
    { size = mib * MiB, requested_size = requested_mib * MiB, state = state, frames = name and frames(name) }
  return { device = device, address = address, total_size = mib * MiB, stream = 0, blocks = { block } }
end

local function entry(action, address, mib, label)
  return { action = action, addr = address, size = mib * MiB, stream = 0, user_metadata = label or "" }
end

describe("a snapshot with annotations and pinned memory", function()
  -- A block is annotated and freed, and another takes its address. A third is annotated twice.
  local A, B, HOST = 2 ^ 40, 2 ^ 41, 2 ^ 42
  local tree = {
    segments = { segment(0, A, 100, 100, "load"), segment(0, B, 400, 400, "cache") },
    device_traces = {
      {
        entry("segment_alloc", A, 100),
        entry("alloc", A, 100),
        entry("annotate", A, 100, "gone"),
        entry("free_requested", A, 100),
        entry("free_completed", A, 100),
        entry("alloc", A, 100, "start-up"),
        entry("segment_alloc", B, 400),
        entry("alloc", B, 400, "start-up"),
        entry("annotate", B, 400, "cache"),
        entry("annotate", B, 400, "kv cache"),
        { action = "oom", size = 800 * MiB, stream = 0, device_free = 10 * MiB },
      },
    },
    host_segments = { segment(-1, HOST, 4, 3, "stage"), segment(-1, HOST + 4 * MiB, 32, 30) },
    host_traces = { entry("segment_alloc", HOST, 4), entry("alloc", HOST, 3) },
  }
  local folder, path
  setup(function()
    folder = shell.folder()
    path = shell.write(folder .. "/new.json", cjson.encode(tree))
  end)
  teardown(function()
    shell.remove(folder)
  end)

  it("lists each annotation with its block and its text", function()
    local listed = shell.moonpool("trace", path, "--action", "annotate").out
    assert.matches('annotate +b1 [^\n]*"gone"\n[^\n]*annotate +b3 [^\n]*"cache"\n[^\n]*b3 [^\n]*"kv cache"\n$', listed)
    assert.equal("kv cache", snapshot.open(path):events():where({ action = "annotate" }):last(1)[1].label)
  end)

  it("has `why` label a block by its own last annotation", function()
    local bytes = {}
    for _, label in ipairs(shell.json("why", path).labels) do
      bytes[label.name] = label.bytes
    end
    assert.same({ ["kv cache"] = 400 * MiB, ["start-up"] = 100 * MiB }, bytes)
  end)

  it("replays with nothing left out", function()
    local result = shell.moonpool("replay", path)
    assert.equal(0, result.status)
    assert.not_matches("unknown action", result.err)
  end)

  it("shows pinned memory apart from the devices'", function()
    local totals = shell.json("summary", path)
    local pinned = totals.pinned
    assert.same({ 500 * MiB, 1 }, { totals.reserved_bytes, #totals.devices })
    assert.same(
      { 36 * MiB, 4 * MiB, 3 * MiB },
      { pinned.reserved_bytes, pinned.allocated_bytes, pinned.requested_bytes }
    )
    assert.matches(
      "Pinned host memory\n +reserved +36.* 1 block +serve.py:7 stage",
      shell.moonpool("summary", path).out
    )
    assert.equal(32 * MiB, snapshot.open(path):pinned():where({ state = "idle" }):sum())
    assert.is_nil(shell.json("summary", "spec/data/release2.pickle").pinned)
  end)

  it("keeps pinned memory in `convert`, whose --last cuts its trace too", function()
    assert.equal(0, shell.moonpool("convert", path, folder .. "/last.pickle", "--last", "1").status)
    local cut = snapshot.open(folder .. "/last.pickle").tree
    assert.same({ 2, 1, "alloc" }, { #cut.host_segments, #cut.host_traces, cut.host_traces[1].action })
  end)

  it("is refused if a pinned segment is malformed", function()
    local bad = shell.write(folder .. "/bad.json", '{"segments": [], "host_segments": [{"blocks": []}]}')
    shell.expect_refusal('"address" of host segment 0', "summary", bad)
  end)
end)

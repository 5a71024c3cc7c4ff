-- Stored snapshots still open, and the options, flags and JSON keys that scripts rely on stay.

local shell = require("spec.support.shell")
local snapshot = require("moonpool.snapshot")
local spec = require("moonpool.spec")
local MiB = spec.MiB

local FORMAT_1 = "spec/data/format1.pickle"

describe("from release 0.1,", function()
  local folder
  before_each(function()
    folder = shell.folder()
  end)
  after_each(function()
    shell.remove(folder)
  end)

  -- The figures are those that Python's pickle module reads.
  it("a snapshot of format 1 opens whole", function()
    local snap = snapshot.open(FORMAT_1)
    assert.same({ 5, 192 * MiB, 24 }, { snap:segments():count(), snap:segments():sum(), snap:events():count() })
    assert.equal(150 * MiB + 1000, snap:blocks():sum("requested"))
    assert.equal(30 * MiB, snap:pools():where({ pool = 2 }):sum("idle"))
    local why = shell.json("why", FORMAT_1)
    assert.same({ "live", 1000 * MiB, 1024 * MiB }, { why.cause, why.request_bytes, why.capacity_bytes })
    assert.equal(192 * MiB, shell.json("replay", FORMAT_1, "--capacity", "1GiB")[1].peak_reserved_bytes)
    assert.equal(0, shell.moonpool("convert", FORMAT_1, folder .. "/again.pickle").status)
    shell.must(("python3 spec/support/inspect_pickle.py same %s %s/again.pickle"):format(FORMAT_1, folder))
  end)

  it("the shipped policies take their options", function()
    for _, policy in ipairs({
      "budget:limit=1GiB",
      "budget:fraction=0.5",
      "compact:steps=2",
      "serving",
      "pytorch:max_split_size_mb=128,max_non_split_rounding_mb=64,garbage_collection_threshold=0.5",
      "pytorch:per_process_memory_fraction=0.9,roundup_power2_divisions=[256:1,>:4],expandable_segments=true",
      "oom_observer:remote=there,timeout=5,require_empty=false,reports=[trace_plot.html],interval=1",
      "leak_watch:every=2,rises=3,min_growth=1MiB",
      "memory_monitor:every=2,file=m.jsonl",
      "interval_monitor:every=2,device=0,snapshot_step=3,folder=f",
      "snapshot_window:skip=2,steps=2,file=w.pickle,remote=there,overwrite=true",
      "watermark:fraction=0.5,file=w.pickle,remote=there",
    }) do
      assert.equal(512, spec.device({ policy = policy }):alloc(512).size, policy)
    end
  end)

  it("the commands take their flags", function()
    for command, flags in pairs({
      convert = "device last overwrite",
      diff = "json",
      repl = "execute",
      replay = "policy capacity device lag smallest out json",
      report = "out overwrite",
      run = "policy run-name fake",
      summary = "device json",
      top = "once json",
      trace = "device stream min-size max-size action site last stacks",
      tune = "out capacity seconds trials device overwrite json",
      why = "device json",
    }) do
      local help = shell.moonpool(command, "--help").out
      for flag in flags:gmatch("%S+") do
        assert.matches(" --" .. flag .. " ", help, 1, true)
      end
    end
  end)

  it("their JSON has its keys", function()
    local function has(data, keys)
      for key in keys:gmatch("%S+") do
        assert.is_not_nil(data[key], key)
      end
    end
    local why, summary = shell.json("why", FORMAT_1), shell.json("summary", FORMAT_1)
    has(why, "cause device event request_bytes shortfall_bytes reserved_bytes capacity_bytes limit_bytes")
    has(why, "sites pins pools advice cures unknown")
    has(why.parts, "live_bytes rounding_bytes pending_bytes split_bytes other_streams_bytes private_pools_bytes")
    has(why.parts, "releasable_bytes free_bytes foreign_bytes")
    has(why.sites[1], "site bytes blocks stack")
    has(summary, "reserved_bytes allocated_bytes requested_bytes pending_bytes idle_bytes internal_waste_bytes")
    has(summary, "external_waste_bytes segments blocks events ooms sites devices")
    has(shell.json("summary", FORMAT_1, FORMAT_1), "ranks spread odd")
    has(shell.json("diff", FORMAT_1, FORMAT_1), "reserved_bytes allocated_bytes requested_bytes sites")
    local cost = "completed peak_reserved_bytes driver_calls host_waits estimated_driver_ms "
    local replayed = shell.json("replay", FORMAT_1, "--smallest")[1]
    has(replayed, cost .. "policy peak_live_bytes pages_mapped policy_faults smallest_capacity_bytes recorded_oom")
    local tuned = shell.json("tune", FORMAT_1, "--trials", "1")
    has(tuned, cost .. "default_is_as_good trials trade_offs pytorch_alloc_conf pytorch_peak_reserved_bytes")
  end)
end)

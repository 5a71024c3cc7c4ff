-- Real jobs make each mistake in bindings/python/tests/census. These traces are small enough to work out by hand.

local cjson = require("cjson")
local mistakes = require("moonpool.why.mistakes")
local recording = require("spec.support.recording")
local shell = require("spec.support.shell")
local spec = require("moonpool.spec")
local MiB = spec.MiB

describe("the known mistakes", function()
  local folder
  before_each(function()
    folder = shell.folder() .. "/"
  end)
  after_each(function()
    shell.remove(folder)
  end)

  it("are each in a file of their own name, and in the list and the manual", function()
    local names, manual = { "init.lua" }, shell.read("docs/why.md")
    for _, mistake in ipairs(mistakes) do
      names[#names + 1] = mistake.change .. ".lua"
      assert.matches("`" .. mistake.change .. "`", manual, 1, true)
    end
    table.sort(names)
    assert.equal(table.concat(names, "\n") .. "\n", shell.must("LC_ALL=C ls lua/moonpool/why/mistakes"))
  end)

  -- Runs a job until it has more live than the card. Each block is a segment of its own.
  local function why(card_mib, job)
    local trace, live, address, used = {}, {}, 0, 0
    local function alloc(mib, ...)
      if used + mib > card_mib then
        trace[#trace + 1] = recording.oom(mib, card_mib - used)
        trace[#trace].frames = recording.frames(...)
        error(trace)
      end
      local block = { at = address, mib = mib, frames = recording.frames(...) }
      trace[#trace + 1] = recording.event("segment_alloc", address, mib)
      trace[#trace + 1] = recording.event("alloc", address, mib, block.frames)
      live[block], address, used = true, address + mib, used + mib
      return block
    end
    local function free(block)
      trace[#trace + 1] = recording.event("free_completed", block.at, block.mib)
      trace[#trace + 1] = recording.event("segment_free", block.at, block.mib)
      live[block], used = nil, used - block.mib
    end
    assert.equal(trace, (select(2, pcall(job, alloc, free))))
    local segments = {}
    for block in pairs(live) do
      segments[#segments + 1] = recording.segment(block.at, { { "live", block.mib, block.frames } })
    end
    return shell.json("why", recording.write(folder .. "a.pickle", segments, trace))
  end

  -- Eight layers each keep three blocks of a batch's size, of which the last is their output.
  local function train(batches)
    return function(alloc, free)
      local CALL = "torch/nn/modules/module.py:1 _call_impl"
      for _, mib in ipairs(batches) do
        local saved = { alloc(mib, "train.py:5 main") }
        for _ = 1, 8 do
          saved[#saved + 1] = alloc(mib, "linear.py:1 forward", CALL, "net.py:2 forward", CALL, "train.py:6 main")
          saved[#saved + 1] = alloc(mib, "net.py:3 forward", CALL, "train.py:6 main")
          saved[#saved + 1] = alloc(mib, "net.py:4 forward", CALL, "train.py:6 main")
        end
        for at = #saved, 1, -1 do
          free(alloc(2, "<autograd>:0 MulBackward0"))
          free(saved[at])
        end
        free(alloc(2, "torch/optim/optimizer.py:1 wrapper", "train.py:8 main"))
      end
    end
  end

  it("take the need from an earlier step, and say which changes are enough", function()
    local data = why(700, train({ 10, 10, 40 }))
    assert.same({ (25 * 40 + 8) * MiB, true }, { data.needed_bytes, data.need_is_known })
    -- The last layer's three blocks are made again beside the inputs of all eight.
    local checkpointing = { change = "checkpointing", saves_bytes = data.needed_bytes - 11 * 40 * MiB, enough = true }
    assert.same({ "shorter_batch", checkpointing }, { data.changes[1].change, data.changes[2] })
  end)

  it("promise nothing in a first step, and send the user to `fit`", function()
    local data = why(700, train({ 40 }))
    assert.same({ false, cjson.null }, { data.need_is_known, data.spill_bytes })
    assert.matches("^The whole need is unknown.*moonpool fit", data.advice[1])
    assert.not_matches("is enough", table.concat(data.advice, " ", 2))
    assert.same({ "checkpointing", false }, { data.changes[1].change, data.changes[1].enough })
  end)

  it("find a leak in a loop that has neither steps nor modules", function()
    local data = why(500, function(alloc, free)
      while true do
        local input = alloc(10, "embed.py:3 main")
        alloc(20, "embed.py:4 main")
        free(input)
      end
    end)
    assert.same({ "leak" }, { data.changes[1].change, data.changes[2] })
    assert.matches("blocks from embed.py:4 main", data.advice[2])
  end)

  it("do not blame a context's worth of foreign memory, nor call a failed wake a long batch", function()
    local gpu = spec.device({ capacity = "24GiB", out = folder })
    gpu:set_foreign("500MiB")
    gpu:region("engine", function()
      gpu:alloc("4GiB")
    end)
    gpu:sleep("engine")
    gpu:step()
    gpu:step()
    gpu:alloc("20GiB")
    assert.not_matches("which wants", (select(2, pcall(gpu.wake, gpu, "engine"))))
    assert(gpu.machine:save_snapshot(folder .. "a"))
    local data = shell.json("why", folder .. "a")
    assert.equal("live", data.cause)
    assert.not_matches("batch", table.concat(data.advice))
  end)

  it("are looked for on the fullest device if none ran out", function()
    local busy, full = spec.devices(2)
    for _ = 1, 10 do
      busy:free(busy:alloc("2MiB"))
    end
    full:alloc("100MiB")
    assert(busy.machine:save_snapshot(folder .. "a"))
    assert.equal(1, shell.json("why", folder .. "a").device)
  end)

  describe("that a policy adds", function()
    local function policy(entry)
      return ("return { mistakes = { { change = 'replay_buffer', advice = 'Set buffer=cpu.', %s } } }"):format(entry)
    end

    local function run_out(entry, tag)
      local gpu = spec.device({ source = policy(entry), capacity = "100MiB", out = folder })
      gpu:set_tag(tag)
      gpu:alloc("60MiB")
      gpu:set_tag(nil)
      local _, message = gpu:try_alloc("50MiB")
      gpu:exit() -- It waits for the plots, which are written beside the snapshot.
      return spec.why(message)
    end

    it("come first, with the saving if the policy gives one", function()
      local data = run_out("tag = 'replay', keeps = 0.25", "replay")
      assert.same({ change = "replay_buffer", saves_bytes = 45 * MiB, enough = false }, data.changes[1])
      assert.equal("Set buffer=cpu. Those tensors hold 60 MiB.", data.advice[2])
      assert.equal(cjson.null, run_out("tag = 'replay'", "replay").changes[1].saves_bytes)
    end)

    it("are not told to a job that has not made them", function()
      assert.same({}, run_out("tag = 'replay'", "weights").changes)
      assert.same({}, run_out("stack = 'replay.py'", "replay").changes)
    end)

    it("are checked as the policy loads", function()
      for entry, problem in pairs({
        [""] = 'needs a "stack", a "tag" or a "kind"',
        ["tga = 'a'"] = '"tga"',
        ["kind = 'weights'"] = '"weights"',
        ["tag = 1"] = '"tag" of a mistake must be a short string',
        ["tag = 'a', keeps = 1"] = "less than 1",
      }) do
        assert.matches(problem, (select(2, pcall(spec.device, { source = policy(entry) }))), 1, true)
      end
    end)
  end)
end)

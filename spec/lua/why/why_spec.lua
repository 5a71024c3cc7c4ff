local cjson = require("cjson")
local recording = require("spec.support.recording")
local shell = require("spec.support.shell")
local spec = require("moonpool.spec")
local MiB = spec.MiB
local event, frames, oom, segment = recording.event, recording.frames, recording.oom, recording.segment

describe("moonpool why", function()
  local folder
  before_each(function()
    folder = shell.folder() .. "/"
  end)
  after_each(function()
    shell.remove(folder)
  end)

  local function in_mib(parts)
    local found = {}
    for name, bytes in pairs(parts) do
      found[name:gsub("_bytes", "")] = bytes ~= 0 and bytes ~= cjson.null and bytes / MiB or nil
    end
    return found
  end

  describe("on its own snapshots", function()
    local GIVES_UP = [[local mp = require "moonpool"
      return { use = { mp.use("pytorch") }, oom = function() return "fail" end }]]

    -- Each fills a card of 100 MiB, and then asks for 50 MiB.
    local CASES = {
      live = {
        "live memory: the job needs at least 10.00 MiB more",
        { live = 60, free = 40 },
        function(gpu)
          gpu:alloc("60MiB")
        end,
      },
      limit = {
        "the limit: the job needs at least 6.00 MiB more",
        { live = 20, free = 80 },
        function(gpu)
          gpu:set_limit("64MiB")
          gpu:alloc("20MiB")
        end,
      },
      foreign = {
        "other processes and CUDA hold 40.00 MiB",
        { live = 20, free = 40, foreign = 40 },
        function(gpu)
          gpu.machine:set_foreign(0, 40 * MiB)
          gpu:alloc("20MiB")
        end,
      },
      fragmentation = {
        "fragmentation: 70.00 MiB",
        { live = 10, split = 70, free = 20 },
        function(gpu)
          gpu:free(gpu:alloc("80MiB"))
          local first = gpu:alloc("30MiB")
          gpu:alloc("10MiB")
          gpu:free(first)
        end,
      },
      other_streams = {
        "other streams: 70.00 MiB",
        { live = 10, other_streams = 70, free = 20 },
        function(gpu)
          local side = gpu:stream()
          gpu:free(gpu:alloc("80MiB", side))
          gpu:alloc("10MiB", side)
        end,
      },
      pending = {
        "pending frees: 80.00 MiB",
        { pending = 80, free = 20 },
        function(gpu)
          local side, block = gpu:stream(), gpu:alloc("80MiB")
          side:stall()
          side:use(block)
          gpu:free(block)
        end,
      },
      private_pools = {
        "private pools: 80.00 MiB",
        { private_pools = 80, free = 20 },
        function(gpu)
          gpu:pool():route(function()
            gpu:free(gpu:alloc("80MiB"))
          end)
        end,
      },
    }

    local function run_out(cause)
      local gpu = spec.device({ source = GIVES_UP, capacity = "100MiB" })
      CASES[cause][3](gpu)
      local block, message = gpu:try_alloc("50MiB")
      assert.is_nil(block)
      return gpu, message
    end

    for cause, case in pairs(CASES) do
      it("names " .. cause .. ", as the error did, with parts that add up to the card", function()
        local gpu, message = run_out(cause)
        assert.matches(case[1], message, 1, true)
        gpu:alloc(1) -- The trace goes on.
        assert(gpu.machine:save_snapshot(folder .. "a.json"))
        local data = shell.json("why", folder .. "a.json")
        assert.same({ cause, case[2], 100 * MiB }, { data.cause, in_mib(data.parts), data.capacity_bytes })

        -- The same must come from the trace alone, as far as PyTorch's keys can show it.
        shell.write(folder .. "b.json", (shell.read(folder .. "a.json"):gsub('"moonpool":', '"other":')))
        data = shell.json("why", folder .. "b.json")
        assert.equal(cause == "foreign" and "live" or cause, data.cause)
        data.parts.foreign_bytes = (case[2].foreign or 0) * MiB
        assert.same(case[2], in_mib(data.parts))
      end)
    end

    it("still names fragmentation, and its cure, in a step that is larger than any before it", function()
      local gpu = spec.device({ source = GIVES_UP, capacity = "100MiB" })
      gpu:free(gpu:alloc("40MiB"))
      gpu:step()
      gpu:step()
      gpu:alloc("10MiB")
      assert.matches("fragmentation: 30.00 MiB.*which wants", (select(2, gpu:try_alloc("80MiB"))))
      assert(gpu.machine:save_snapshot(folder .. "a"))
      local data = shell.json("why", folder .. "a")
      assert.same({ "fragmentation", "spike", { "default" } }, { data.cause, data.pattern, data.cures })
    end)

    it("still names another process in such a step", function()
      local gpu = spec.device({ capacity = "100MiB" })
      gpu.machine:set_foreign(0, 30 * MiB)
      gpu:free(gpu:alloc("20MiB"))
      gpu:step()
      gpu:step()
      assert.matches("other processes and CUDA hold 30.00 MiB.*which wants", (select(2, gpu:try_alloc("80MiB"))))
    end)

    it("does not blame a few per cent of idle bytes on a full card", function()
      local gpu = spec.device({ source = GIVES_UP, capacity = "1000MiB" })
      gpu:free(gpu:alloc("980MiB"))
      gpu:alloc("950MiB")
      assert.matches("The cause is live memory%.", (select(2, gpu:try_alloc("40MiB"))))
      assert(gpu.machine:save_snapshot(folder .. "a"))
      assert.matches("live memory, though this one request would have fitted", shell.moonpool("why", folder .. "a").out)
    end)

    it("offers a policy under which the replay fits, and none that fails", function()
      for cause, cures in pairs({ fragmentation = { "default" }, private_pools = {}, live = {} }) do
        assert(run_out(cause).machine:save_snapshot(folder .. cause))
        assert.same(cures, shell.json("why", folder .. cause).cures, cause)
      end
    end)

    it("knows the cause after the trace has lost the OOM", function()
      local gpu = run_out("fragmentation")
      gpu:alloc(1)
      assert(gpu.machine:save_snapshot(folder .. "a"))
      shell.must(("%s/bin/moonpool convert %sa %sb --last 1"):format(shell.BUILD, folder, folder))
      local data = shell.json("why", folder .. "b")
      assert.same({ "fragmentation", {} }, { data.cause, data.cures })
      assert.matches("no longer holds the OOM", data.unknown[1])
      assert.equal(1, shell.json("summary", folder .. "b").ooms)
      shell.moonpool("report", folder .. "b", "-o", folder)
      assert.matches("by state, at the snapshot", shell.read(folder .. "b_memory_flamegraph.svg"), 1, true)
    end)

    it("does not take an earlier OOM in the trace for the last", function()
      assert(run_out("live").machine:save_snapshot(folder .. "a.json"))
      local tree = shell.read(folder .. "a.json"):gsub('("last_oom":{[^}]-"size":)%d+', "%1" .. 70 * MiB)
      local data = shell.json("why", shell.write(folder .. "b.json", tree))
      assert.same({ 70 * MiB, 30 * MiB }, { data.request_bytes, data.shortfall_bytes })
      assert.matches("no longer holds the OOM", data.unknown[1])
    end)

    it("is named in the error, with the path of each dump", function()
      local gpu = spec.device({ capacity = "100MiB", out = folder, env = { MOONPOOL_RUN_NAME = "run" } })
      for _, name in ipairs({ "rank0_oom", "rank0_oom_2" }) do
        local path = select(2, gpu:try_alloc("101MiB")):match("run `moonpool why` on (.*)$")
        assert.equal(folder .. "run/torch_traces/" .. name .. "_snapshot.pickle", path)
        assert.same({ "live", MiB }, { shell.json("why", path).cause, shell.json("why", path).shortfall_bytes })
      end
      gpu.machine:await_files()
      assert.not_matches("moonpool why", select(2, spec.device({ capacity = "2MiB" }):try_alloc("3MiB")))
    end)
  end)

  describe("on PyTorch's snapshots", function()
    local cache, model = frames("train.py:7 main"), frames("train.py:9 main")

    -- 2 MiB pin a segment of 800, the request fails, and then all is freed and released.
    local function pinned(name)
      return recording.write(folder .. name, {}, {
        event("segment_alloc", 0, 800),
        event("alloc", 0, 800, model),
        event("free_completed", 0, 800),
        event("alloc", 0, 2, cache),
        oom(900, 200),
        event("free_completed", 0, 2),
        event("segment_free", 0, 800),
      })
    end

    it("looks at the moment of the OOM, finds what pins, and marks what it cannot know", function()
      local data = shell.json("why", pinned("a"))
      assert.same(
        { "fragmentation", 5, { live = 2, split = 798, free = 200 } },
        { data.cause, data.event, in_mib(data.parts) }
      )
      assert.same(
        { { address = 2 ^ 40, segment_bytes = 800 * MiB, live_bytes = 2 * MiB, site = "train.py:7 main" } },
        data.pins
      )
      assert.same({ cjson.null, cjson.null }, { data.capacity_bytes, data.parts.foreign_bytes })
      assert.same({ "default", "pytorch:expandable_segments=true" }, data.cures)
      local out = shell.moonpool("why", folder .. "a").out
      assert.matches("held by others +unknown", out)
      assert.matches("2 MiB  pins  800 MiB  train.py:7 main", out, 1, true)
      assert.not_matches("only a hint", out)
    end)

    it(
      "blames the idle pool of a CUDA graph in a real job, and promises no cure that only gets past one request",
      function()
        local data = shell.json("why", "docs/demo/gpt2_oom.pickle.gz")
        assert.equal("private_pools", data.cause)
        assert.near(9, data.pools[1].live_bytes / MiB, 0.5)
        assert.near(17.86, data.parts.private_pools_bytes / 2 ^ 30, 0.005)
        assert.near(3.97, data.parts.live_bytes / 2 ^ 30, 0.005)
        assert.same({}, data.cures)
        assert.matches("gets past this request under default", table.concat(data.advice))
      end
    )

    it("does not offer the memory of a private pool as another policy's gain", function()
      local pool = segment(0, { { "idle", 800 } }, { segment_pool_id = { 0, 1 } })
      local used =
        { event("segment_alloc", 0, 800), event("alloc", 0, 800), event("free_completed", 0, 800), oom(500, 200) }
      for name, trace in pairs({ whole = used, late = { oom(500, 200) } }) do
        local data = shell.json("why", recording.write(folder .. name, { pool }, trace))
        assert.same({ "private_pools", {}, 800 * MiB }, { data.cause, data.cures, data.pools[1].idle_bytes }, name)
      end
    end)

    it("says that the file cannot tell, if a replay of the job's own allocator does not run out", function()
      local path = recording.write(folder .. "a", { segment(0, { { "live", 2 }, { "idle", 798 } }) }, { oom(900, 200) })
      local data = shell.json("why", path)
      assert.same({ "fragmentation", {} }, { data.cause, data.cures })
      assert.matches("The file cannot tell", table.concat(data.advice))
    end)

    it("does not offer expandable segments to a job that has them", function()
      local trace = { event("segment_map", 0, 20), event("alloc", 0, 2, cache), event("segment_map", 20, 20, nil, 7) }
      table.move({ event("alloc", 20, 2, cache, 7), oom(20, 0) }, 1, 2, 4, trace)
      local segments = {}
      for index, stream in ipairs({ 0, 7 }) do
        segments[index] = segment(
          20 * index - 20,
          { { "live", 2 }, { "idle", 18 } },
          { is_expandable = true, stream = stream }
        )
      end
      assert.not_matches("expandable", shell.moonpool("why", recording.write(folder .. "a", segments, trace)).out)
    end)

    it(
      "blames fragmentation, and lists a cure, only if the rest of the step fits too, as an earlier step shows it",
      function()
        local forward, update =
          frames("model.py:3 forward", "train.py:9 main"), frames("torch/optim/optimizer.py:1 wrapper")
        for rest, cures in pairs({ [90] = { "default", "pytorch:expandable_segments=true" }, [190] = {} }) do
          local trace =
            { event("segment_alloc", 0, 800), event("alloc", 0, 800, model), event("free_completed", 0, 800) }
          for _, entry in ipairs({
            { "alloc", 0, 2, cache },
            -- Two steps ask for 450 MiB and then half the rest. The third's sizes are twice as large.
            { "alloc", 2, 450, forward },
            { "alloc", 452, rest / 2, model },
            { "free_completed", 452, rest / 2 },
            { "free_completed", 2, 450 },
            { "alloc", 2, 2, update },
            { "free_completed", 2, 2 },
            { "alloc", 2, 450, forward },
            { "alloc", 452, rest / 2, model },
            { "free_completed", 452, rest / 2 },
            { "free_completed", 2, 450 },
            { "alloc", 2, 2, update },
            { "free_completed", 2, 2 },
          }) do
            trace[#trace + 1] = event(unpack(entry))
          end
          trace[#trace + 1] = oom(900, 260)
          trace[#trace].frames = forward
          local data =
            shell.json("why", recording.write(folder .. "a", { segment(0, { { "live", 2 }, { "idle", 798 } }) }, trace))
          assert.same({ 2, (902 + rest) * MiB, cures }, { data.step, data.needed_bytes, data.cures })
          assert.same({ "spike", cures[1] and "fragmentation" or "live" }, { data.pattern, data.cause })
        end
      end
    )

    it("tells a block from before the trace from one that has no stack", function()
      local blocks = { { "live", 30 }, { "live", 20 } }
      local trace = { event("alloc", 30, 20), event("alloc", 50, 2, cache), event("free_completed", 50, 2, model) }
      blocks[3] = { "idle", 2 }
      local sites = shell.json("why", recording.write(folder .. "a", { segment(0, blocks) }, trace)).sites
      assert.same({ "(before the trace)", "(no stack)" }, { sites[1].site, sites[2].site })
    end)

    it("counts steps whose annotations are on another device", function()
      local trace = { event("alloc", 0, 10), event("alloc", 10, 10), oom(500, 0) }
      for index, entry in ipairs(trace) do
        entry.time_us = 10 * index
      end
      local notes = {}
      for index = 1, 2 do
        notes[index] = { name = "Optimizer.step#SGD.step", stage = "END", device = 3, time_us = 10 * index + 5 }
      end
      local segments = { segment(0, { { "live", 10 }, { "live", 10 } }) }
      assert.equal(
        2,
        shell.json("why", recording.write(folder .. "a", segments, trace, { external_annotations = notes })).step
      )
    end)

    it("puts ranks in order, each beside the median, and names that of the highest live peak", function()
      local paths = {}
      for index, rank in ipairs({ 0, 10, 2 }) do
        local segments = { segment(0, { { "live", rank == 10 and 90 or 20 + rank } }) }
        paths[index] = recording.write(folder .. ("rank%d.pickle"):format(rank), segments)
      end
      local data, out = shell.json("why", unpack(paths)), shell.moonpool("why", unpack(paths)).out
      assert.same({ 0, 2, 10 }, { data.ranks[1].rank, data.ranks[2].rank, data.ranks[3].rank })
      assert.same({ 10, 90 * MiB }, { data.highest.rank, data.highest.peak_live_bytes })
      assert.matches("rank 0 %b() +20 MiB +%-2 MiB", out)
      assert.matches("highest live peak is that of rank 10 .*: 90 MiB, which is 68 MiB above the median", out)
    end)

    it("lists the same cures on the pages and in the REPL", function()
      local path = pinned("a.pickle")
      local advice = shell.json("why", path).advice
      shell.moonpool("report", path, "-o", folder)
      for _, page in ipairs({ "trace", "segment" }) do
        local data = shell.read(folder .. ("a_%s_plot.html"):format(page)):match('application/json">(.-)</script>')
        assert.same(advice, cjson.decode(data).diagnosis.advice)
      end
      assert.matches("Run the job under `moonpool run`", advice[1])
      assert.matches("Run the job under `moonpool run`", shell.moonpool("repl", path, "-e", "why()").out)
    end)

    it("counts as pinned only the page of a mapped segment that cannot go back", function()
      local mapped = segment(0, { { "live", 2, cache }, { "idle", 798 } }, { is_expandable = true })
      local data = shell.json("why", recording.write(folder .. "a", { mapped }))
      assert.same({ live = 2, split = 18, releasable = 780 }, in_mib(data.parts))
      assert.equal(20 * MiB, data.pins[1].segment_bytes)
    end)

    it("counts rounding as fragmentation", function()
      local segments =
        { segment(0, { { "live", 60, requested = 40 } }), segment(100, { { "idle", 10 } }, { stream = 7 }) }
      local data = shell.json("why", recording.write(folder .. "a", segments, { oom(25, 0) }))
      assert.same(
        { "fragmentation", { live = 40, rounding = 20, other_streams = 10 } },
        { data.cause, in_mib(data.parts) }
      )
    end)

    it("describes the peak if there is no OOM", function()
      local trace = { event("alloc", 0, 30, model), event("alloc", 30, 50, cache), event("free_completed", 30, 50) }
      local path = recording.write(folder .. "a", { segment(0, { { "live", 30, model }, { "idle", 70 } }) }, trace)
      local data = shell.json("why", path)
      assert.same({ "none", 2, { live = 80, split = 20 } }, { data.cause, data.event, in_mib(data.parts) })
      assert.same({ "train.py:7 main", 50 * MiB }, { data.sites[1].site, data.sites[1].bytes })
    end)

    it("compares ranks, and explains the one that failed", function()
      local paths = { [2] = pinned("rank1_oom.pickle") }
      for _, rank in ipairs({ 0, 2 }) do
        paths[rank + 1] = recording.write(folder .. ("rank%d.pickle"):format(rank), { segment(0, { { "live", 20 } }) })
      end
      local data = shell.json("why", unpack(paths))
      assert.same({ "fragmentation", 1, "none" }, { data.cause, data.odd.rank, data.ranks[1].cause })
      assert.same({ min = 20 * MiB, median = 20 * MiB, mean = 280 * MiB, max = 800 * MiB }, data.spread.reserved_bytes)
      assert.matches("The odd one is rank 1 .*The cause is fragmentation", shell.moonpool("why", unpack(paths)).out)
    end)
  end)
end)

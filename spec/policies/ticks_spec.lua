local cjson = require("cjson")
local policy = require("spec.support.policy")
local shell = require("spec.support.shell")
local spec = require("moonpool.spec")
local MiB = spec.MiB

local function metrics_of(gpu)
  local all = {}
  for _, line in ipairs(gpu:log()) do
    all[#all + 1] = line:find("^{") and cjson.decode(line) or nil
  end
  return all
end

describe("on_tick", function()
  it("comes to each layer at its own period, by default each second", function()
    local gpu = policy.device([[on_tick = function() mp.log "one" end,
      use = { { tick = 0.4, on_tick = function() mp.log "fast" end } }]])
    gpu:wait(0.39)
    assert.same({}, gpu:log())
    gpu:wait(1.61)
    assert.same({ "fast", "fast", "one", "fast", "fast", "one", "fast" }, gpu:log())
  end)

  it("gives each layer the peak since its own last tick, and leaves the step's peak alone", function()
    local gpu = policy.device([[tick = 2, on_tick = function(t) mp.log("slow", t.peaks[0] / MiB) end,
      on_step = function() mp.log("step", mp.memory(0).step_peak / MiB) end,
      use = { { on_tick = function(t) mp.log("fast", t.peaks[0] / MiB) end } }]])
    gpu:alloc("2MiB")
    gpu:free(gpu:alloc("50MiB"))
    gpu:wait(1)
    gpu:free(gpu:alloc("10MiB"))
    gpu:step()
    gpu:wait(3)
    gpu:step()
    assert.same({ "fast 52", "step 52", "slow 52", "fast 12", "fast 2", "slow 2", "fast 2", "step 2" }, gpu:log())
  end)

  it("is switched off if it fails, while other layers go on", function()
    local entries = [[on_tick = function() error "boom" end, use = { { on_tick = function() mp.log "on" end } }]]
    local gpu = policy.device(entries, { allow_faults = true })
    gpu:wait(2)
    assert.matches("boom %(in the on_tick hook; it is now switched off%)\non\non$", table.concat(gpu:log(), "\n"))
  end)

  it("may trim, and begins anew under the next policy", function()
    local gpu = spec.device()
    gpu:free(gpu:alloc("40MiB"))
    gpu:wait(100)
    gpu:load("next.lua", policy.source("tick = 5, on_tick = function() mp.trim() end"))
    gpu:wait(4.9)
    assert.equal(40 * MiB, gpu:stats().reserved_bytes.all.current)
    gpu:wait(0.1)
    assert.equal(0, gpu:stats().reserved_bytes.all.current)
  end)

  it("refuses a period that makes no sense", function()
    for _, tick in ipairs({ "0", "-1", "0 / 0", "math.huge" }) do
      assert.error_matches(function()
        policy.device("on_tick = print, tick = " .. tick)
      end, '"tick" must be from 0.01')
    end
    for _, name in ipairs({ "leak_watch", "interval_monitor" }) do
      assert.error_matches(function()
        spec.device({ policy = name .. ":every=2,seconds=2" })
      end, "every or seconds, and not both")
    end
  end)

  it("is reached by `moonpool check`", function()
    local folder = shell.folder()
    shell.write(folder .. "/p.lua", policy.source("tick = 3600, on_tick = function(tick) return tick.stpe end"))
    local result = shell.moonpool("check", folder .. "/p.lua")
    shell.remove(folder)
    assert.matches("1 of its hooks failed", result.out)
  end)
end)

describe("leak_watch", function()
  local function watch(sizes_mib, options)
    local gpu, block = spec.device({ policy = "leak_watch" .. (options or "") }), nil
    for _, mib in ipairs(sizes_mib) do
      if block then gpu:free(block) end
      block = mib > 0 and gpu:alloc(mib * MiB) or nil
      gpu:step()
    end
    return gpu:log()
  end

  local function sizes(count, size_at)
    local all, seed = {}, 1
    for step = 1, count do
      seed = seed * 16807 % 2147483647
      all[step] = size_at(step, seed)
    end
    return all
  end

  it("is not reset by a flat step, and is by a fall", function()
    local line = "device 0 may be leaking: (no stack) has grown by 5.00 MiB since step 2, to 6.00 MiB in 1 blocks"
    assert.same({ line }, watch({ 1, 1, 2, 2, 3, 4, 4, 4, 5, 6 }))
    assert.same({}, watch({ 1, 2, 3, 4, 5, 3, 4, 5, 6 }))
    assert.same({}, watch({ 1, 2, 3, 4, 5, 0, 6, 7 }))
  end)

  for what, size_at in pairs({
    ["random sizes"] = function(_, random)
      return 1 + random % 1000
    end,
    ["noise after a jump"] = function(step, random)
      return step == 1 and 1 or 900 + random % 100
    end,
    ["a size that has settled"] = function(step)
      return math.min(step, 4)
    end,
  }) do
    it("does not take " .. what .. " for a leak", function()
      assert.same({}, watch(sizes(3000, size_at)))
    end)
  end

  it("speaks of a cache that fills and is freed only the first time", function()
    local function cache(step)
      return step % 20 * 10
    end
    assert.same(watch(sizes(20, cache)), watch(sizes(400, cache)))
  end)

  for what, size_at in pairs({
    ["under noise of 500 times its rise in a step"] = function(step, random)
      return step + random % 500
    end,
    ["after a spike"] = function(step)
      return step == 2 and 5000 or step
    end,
    ["that dips every third step"] = function(step)
      return step + (step % 3 == 0 and 0 or 5)
    end,
  }) do
    it("finds a leak " .. what, function()
      assert.matches("may be leaking", watch(sizes(500, size_at))[1])
    end)
  end

  it("works by seconds", function()
    local gpu = spec.device({ policy = "leak_watch:seconds=30" })
    for _ = 1, 6 do
      gpu:alloc("1MiB")
      gpu:wait(30)
    end
    gpu:exit()
    local line = "device 0 may be leaking: (no stack) has grown by 5.00 MiB in 150.0 s, to 6.00 MiB in 6 blocks"
    assert.same({ line }, gpu:log())
  end)
end)

describe("a monitor", function()
  it("that counts steps says at the exit of a job with none that it can count seconds", function()
    for _, name in ipairs({ "leak_watch", "memory_monitor", "interval_monitor" }) do
      local gpu = spec.device({ policy = name })
      gpu:alloc(1)
      gpu:exit()
      assert.same({ name .. ": no step has ended. In a server, give it seconds=N." }, gpu:log())
    end
  end)

  it("by seconds, as interval_monitor, gives each interval's peak", function()
    local gpu = spec.device({ policy = "interval_monitor:seconds=10", capacity = "8GiB" })
    gpu.machine:log_metrics()
    gpu:wait(10)
    gpu:alloc("1GiB")
    gpu:free(gpu:alloc("3GiB"))
    gpu:wait(20)
    assert.matches("^20.0 s: GPU memory: 1.00 GB allocated, 4.00 GB peak, .* %(50.0%%%)$", gpu:log()[1])
    local peaks = {}
    for _, figures in ipairs(metrics_of(gpu)) do
      peaks[#peaks + 1] = figures.peak_gb
    end
    assert.same({ 4, 1 }, peaks)
  end)

  it("by seconds, as memory_monitor, takes no notice of steps", function()
    local gpu = spec.device({ policy = "memory_monitor:seconds=5" })
    gpu.machine:log_metrics()
    gpu:alloc(1e6)
    gpu:step()
    gpu:wait(10)
    local all = metrics_of(gpu)
    assert.same({ 2, 5, 10 }, { #all, math.floor(all[1].seconds), math.floor(all[2].seconds) })
  end)
end)

describe("default", function()
  it("sends memory_monitor's metrics at each step, and every 10 s while none ends", function()
    for _, name in ipairs({ "default", "spill", "leak_watch", "oom_observer:burst=1" }) do
      local gpu = spec.device({ policy = name })
      gpu.machine:log_metrics()
      gpu:alloc(512000)
      gpu:wait(20)
      gpu:step()
      gpu:wait(19)
      local all = metrics_of(gpu)
      assert.same({ 3, 0, 1 }, { #all, all[2].step, all[3].step }, name)
      assert.equal(0.000512, all[3]["memory/current_allocated_mem"])
    end
  end)

  it("sends them beside those of any other layer", function()
    local own = policy.device("on_step = function(run) if run.step == 3 then mp.metrics { mine = 1 } end end")
    for gpu, key in pairs({ [own] = "mine", [spec.device({ policy = "interval_monitor:every=3" })] = "peak_gb" }) do
      gpu.machine:log_metrics()
      gpu:alloc(1)
      for _ = 1, 4 do
        gpu:step()
      end
      local senders = {}
      for index, figures in ipairs(metrics_of(gpu)) do
        senders[index] = figures[key] and "other" or figures["memory/alloc_requests"] and "default"
      end
      assert.same({ "default", "default", "other", "default", "default" }, senders)
    end
  end)

  it("sends them once, though it is used twice", function()
    local gpu = policy.device('use = { mp.use("default"), mp.use("default") }')
    gpu.machine:log_metrics()
    gpu:alloc(1)
    gpu:step()
    assert.equal(1, #metrics_of(gpu))
  end)

  it("leaves that to a memory_monitor that the policy names", function()
    local gpu = spec.device({ policy = "memory_monitor:every=2" })
    gpu.machine:log_metrics()
    gpu:alloc(1)
    gpu:step()
    gpu:step()
    assert.equal(1, #metrics_of(gpu))
  end)
end)

describe("spill", function()
  it("names what stays on the host in a job with no steps", function()
    local gpu = spec.device({ policy = "spill", capacity = "200MiB" })
    gpu:alloc("250MiB")
    gpu:wait(119)
    assert.equal(1, #gpu:log())
    gpu:wait(600)
    assert.equal(2, #gpu:log())
    assert.matches("50.0 MiB from %(no stack%) is still in host memory", gpu:log()[2])
  end)
end)

describe("prometheus", function()
  local folder
  before_each(function()
    folder = shell.folder()
  end)
  after_each(function()
    collectgarbage()
    shell.remove(folder)
  end)

  local function has_line(path, line)
    assert.matches("\n" .. line .. "\n", shell.read(folder .. "/" .. path), 1, true)
  end

  it("replaces its file at each tick, and at the exit", function()
    local env = { MOONPOOL_RUN_NAME = 'a"b\\c\nd\255' }
    local gpu = spec.device({ policy = "prometheus:file=gpu.prom,seconds=5", out = folder, env = env })
    local job = 'run="a\\"b\\\\c\\nd?",rank="0",device="0"'
    gpu:alloc(1000)
    gpu:free(gpu:alloc("30MiB"))
    gpu:wait(5)
    gpu.machine:await_files()
    has_line("gpu.prom", ('moonpool_requested_bytes{%s,pool="small"} 1000'):format(job))
    has_line("gpu.prom", ("moonpool_peak_active_bytes{%s} %d"):format(job, 30 * MiB + 1024))
    gpu:alloc("5GiB")
    gpu:exit()
    has_line("gpu.prom", ('moonpool_allocated_bytes{%s,pool="large"} 5368709120'):format(job))
    assert.equal("gpu.prom\n", shell.must("ls -A " .. folder))
  end)

  it("gives each rank a file of its own", function()
    for file, written in pairs({ ["gpu.prom"] = "gpu_rank3.prom", ["{rank:02d}.prom"] = "03.prom" }) do
      local env = { RANK = "3", WORLD_SIZE = "4", MOONPOOL_RUN_NAME = "run" }
      spec.device({ policy = "prometheus:file=" .. file, out = folder, env = env }):exit()
      has_line(written, 'moonpool_steps_total{run="run",rank="3"} 0')
    end
  end)

  it("leaves rank 0 its name, and tells apart the workers that have a file each", function()
    local env = { RANK = "0", WORLD_SIZE = "4", MOONPOOL_RUN_NAME = "run" }
    spec.device({ policy = "prometheus:file=gpu.prom", out = folder, env = env }):exit()
    has_line("gpu.prom", 'moonpool_steps_total{run="run",rank="0"} 0')
    spec.device({ policy = "prometheus:file=w/{pid}.prom", out = folder, env = env }):exit()
    local pid = shell.must("ls " .. folder .. "/w"):match("%d+")
    has_line(("w/%s.prom"):format(pid), ('moonpool_steps_total{run="run",rank="0",pid="%s"} 0'):format(pid))
  end)

  it("has its name checked as a policy loads, unlike what the policy's own write is given", function()
    policy.device([[on_step = function() state.write("body{margin:0}") end]])
    assert.error_matches(function()
      policy.device([[on_step = function() mp.write("{rnak}", "") end]])
    end, 'unknown variable "rnak"')
  end)

  it("complains once of a file that it cannot write", function()
    shell.write(folder .. "/file", "")
    local gpu = spec.device({ policy = "prometheus:file=file/gpu.prom", out = folder })
    gpu:wait(60)
    gpu:exit()
    assert.equal(1, #gpu:log())
    assert.matches("cannot write .*file/gpu.prom", gpu:log()[1])
  end)
end)

local policy = require("spec.support.policy")
local schema = require("moonpool.policy.schema")
local shell = require("spec.support.shell")

-- The body of a hook, and what its report says.
local MISDEEDS = {
  { "while true do end", "budget of instructions" },
  { "while true do pcall(function() while true do end end) end", "budget of instructions" },
  { "xpcall(error, function() while true do end end) return nil", "budget of instructions" },
  { "local function f() return 1 + f() end return f()", "stack overflow" },
  { "local function f() return ('x'):gsub('.', f) end f()", "recursed too deeply" },
  { "local function f() table.sort({ 1, 2 }, f) end f()", "recursed too deeply" },
  { "for i = 1, math.huge do state[i] = ('x'):rep(1e6) .. i end", "out of memory" },
  { "pcall(string.rep, 'x', 1e9)", "out of memory" },
  { "error('no luck')", "no luck" },
  { "error(setmetatable({}, { __tostring = function() while true do end end }))", "an error that is a table" },
  { "return (...).sise.x", 'unknown field "sise"', except = "gc" },
  { "totl = 1", 'unknown global "totl"' },
  { "os.exit(1)", '"os" is not available' },
  { "require('ffi')", "can require only" },
  { "getmetatable('').__index.format = nil", "attempt to index" },
  { "return true", "must be" },
  { "return 0 / 0", "must be" },
  { "return 'everything'", "" },
  { "return { max_block = -1, segment = 1, remedy = 7, [1] = { address = 0 } }", "" },
  { "return setmetatable({ x = 1 }, { __index = function() while true do end end })", "" },
}

describe("a policy's mistake", function()
  local function job(gpu)
    for _, mib in ipairs({ 30, 40, 50, 60 }) do
      gpu:free(gpu:alloc(mib * 2 ^ 20))
    end
    gpu:ask("2MiB")
    return gpu:layout()
  end

  -- The lower layer makes sure that `gc` is reached.
  local LOWER = "use = { { oom = function(o) if o.attempt == 1 then return 'collect' end end }, mp.use('pytorch') }, "

  for _, hook in ipairs(schema.hooks) do
    it(("in %s is reported once with its line, and the next layer answers"):format(hook.name), function()
      local expected = job(policy.device(LOWER, { capacity = "100MiB" }))
      for _, misdeed in ipairs(MISDEEDS) do
        if misdeed.except ~= hook.name then
          local entry = ("%s\n%s = function(...) %s end"):format(LOWER, hook.name, misdeed[1])
          local gpu = policy.device(entry, { capacity = "100MiB", allow_faults = true })
          assert.same(expected, job(gpu), misdeed[1])
          assert.same({ 1, 1 }, { #gpu:log(), gpu:stats().policy_faults }, misdeed[1])
          assert.matches(("^inline.lua:2: .*%s.*in the %s hook"):format(misdeed[2], hook.name), gpu:log()[1])
          gpu.machine:close()
        end
      end
    end)
  end

  it("in an observer is reported once, and the job goes on", function()
    for index = 1, 15 do -- The rest are answers, which an observer does not give.
      local gpu =
        policy.device(("\non_step = function(...) %s end"):format(MISDEEDS[index][1]), { allow_faults = true })
      gpu:step()
      gpu:step()
      gpu:alloc(1)
      assert.matches(
        ("^inline.lua:2: .*%s.*in the on_step hook[^\n]+$"):format(MISDEEDS[index][2]),
        table.concat(gpu:log(), "\n")
      )
    end
  end)

  it("that spends its time in C is stopped by the clock", function()
    local body = "local s = ('x'):rep(4e6) while true do s:find('%d') end"
    local gpu = policy.device("round = function() " .. body .. " end", { allow_faults = true })
    gpu:alloc(1)
    assert.matches("budget of time", gpu:log()[1])
  end)

  it("that hoards a little on every call loses its hoard, so that lower layers still run", function()
    local hoard = "round = function(r) state[r.size] = ('x'):rep(1e6) .. r.size end, "
      .. "split = function() return state.no end"
    local gpu = policy.over_pytorch(hoard, { allow_faults = true })
    for size = 1, 200 do
      gpu:free(gpu:alloc(size))
    end
    gpu:alloc("2MiB")
    assert.same({ 1, "2MiB live, 18MiB idle" }, { gpu:stats().policy_faults, gpu:layout()[2] })
  end)

  it("that hoards is not blamed on a shipped layer", function()
    for bytes = 2000, 12000, 2000 do
      local hoard = ("round = function(r) state[r.size] = ('x'):rep(%d) .. r.size end"):format(bytes)
      local gpu = policy.over_pytorch(hoard, { allow_faults = true })
      for size = 1, 2 ^ 26 / bytes do
        gpu.machine:free(gpu.machine:alloc(0, size, 0))
      end
      gpu:step()
      assert.same({ 1, "inline.lua:1:" }, { #gpu:log(), gpu:log()[1]:sub(1, 13) })
    end
  end)

  it("is not seen in a hook that only makes much garbage", function()
    local gpu = policy.device("round = function(r) local junk = ('x'):rep(5e6) .. r.size end")
    for size = 1, 60 do
      gpu:alloc(size)
    end
    assert.equal(0, gpu:stats().policy_faults)
  end)

  it("is not seen in a gc hook that sorts ten thousand segments", function()
    local gpu = policy.over_pytorch(
      [[gc_target = function(why) return why.reason == "step" and 1 or 0 end,
      gc = function(idle)
        table.sort(idle, function(a, b) return a.address > b.address end)
        return idle
      end]],
      { capacity = "1000GiB" }
    )
    local addresses = {}
    for index = 1, 10000 do
      addresses[index] = gpu.machine:alloc(0, 10 * 2 ^ 20, 0)
    end
    for _, address in ipairs(addresses) do
      gpu.machine:free(address)
    end
    gpu:step()
    assert.same({ addresses[10000] }, policy.actions(gpu, "segment_free", "addr"))
  end)

  it("cannot reach another layer through its question or its libraries", function()
    local gpu = policy.over_pytorch([[grow = function(miss)
      miss.rounded, math.min, mp.MiB = 1, nil, 1
    end]])
    gpu:alloc("30MiB")
    assert.same({ "30MiB live" }, gpu:layout())
  end)

  it("cannot release memory during a capture", function()
    local gpu = policy.over_pytorch(
      "gc_target = function() return math.huge end, "
        .. "oom = function(o) return o.attempt % 2 == 0 and 'release' or 'collect' end",
      { capacity = "100MiB" }
    )
    local graph = gpu:stream()
    gpu:free(gpu:alloc("60MiB"))
    graph:capture(function()
      assert.is_nil((gpu:try_alloc("70MiB", graph)))
      gpu:step()
    end)
    assert.same({ "60MiB idle" }, gpu:layout())
  end)

  it("in every hook of every layer leaves plain C, which still recovers", function()
    local machine = require("moonpool.native").machine({ devices = 1, capacity = 100 * 2 ^ 20 })
    machine:free(machine:alloc(0, 60 * 2 ^ 20, 0))
    assert.is_number(machine:alloc(0, 70 * 2 ^ 20 - 1, 0))
    assert.equal(70 * 2 ^ 20, machine:stats(0).reserved_bytes.all.current)
  end)

  it("cannot hang or crash a replay", function()
    local folder, hooks = shell.folder(), {}
    finally(function()
      shell.remove(folder)
    end)
    for index, hook in ipairs(schema.hooks) do
      hooks[index] = ("%s = function() %s end"):format(hook.name, MISDEEDS[index][1])
    end
    local path = shell.write(folder .. "/bad.lua", policy.source(LOWER .. table.concat(hooks, ",\n")))
    local result = shell.moonpool("replay", "docs/demo/gpt2.pickle.gz", "--policy", path, "--capacity=23g", "--json")
    assert.same({ 1, 6 }, { result.status, require("cjson").decode(result.out)[1].policy_faults })
    assert.equal(6, select(2, result.err:gsub("bad.lua:%d+: [^\n]+switched off%)\n", "")))
  end)
end)

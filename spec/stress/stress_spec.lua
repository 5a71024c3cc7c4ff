-- Runs the short forms of the tests in spec/stress, and keeps their lists in step with the sources.

local mutants = require("spec.stress.mutants")
local name = require("moonpool.policy.name")
local shell = require("spec.support.shell")

local MODEL = shell.BUILD .. "/spec/model"

local function model(first_seed, episodes, operations)
  local totals = {}
  for key, count in shell.must(("%s %d %d %d"):format(MODEL, first_seed, episodes, operations)):gmatch("(%S+) (%d+)") do
    totals[key] = key == "digest" and count or tonumber(count)
  end
  return totals
end

-- The options that a policy file declares: it is run as far as mp.options.
local function declared_options(path)
  local declared = {}
  local stand_in = setmetatable({
    options = function(declarations)
      declared = declarations
      error()
    end,
  }, { __index = require("moonpool") })
  local function require_stand_in()
    return stand_in
  end
  pcall(assert(loadfile(path, "t", setmetatable({ require = require_stand_in }, { __index = _G }))))
  return declared
end

describe("the model-based test", function()
  it("finds nothing wrong under any shipped policy, pair of options or hostile policy", function()
    local episodes = 2 * select(2, shell.must(MODEL):gsub("\n", ""))
    local totals = model(0, episodes, 1000)
    assert.is_true(totals.operations >= episodes * 1000)
    for _, reached in ipairs({
      "refused_policies",
      "policy_faults",
      "ooms",
      "stitched_blocks",
      "pending_frees",
      "captures",
      "faults",
      "host_blocks",
      "slept_blocks",
    }) do
      assert.is_true(totals[reached] > 0, reached)
    end
  end)

  it("does the same again from the same seed, and otherwise from another", function()
    local totals = model(500, 8, 1000)
    assert.same(totals, model(500, 8, 1000))
    assert.are_not.equal(totals.digest, model(501, 8, 1000).digest)
  end)

  it("has every shipped policy and option in spec/stress/shipped.c", function()
    local listed, shipped = {}, {}
    for line in shell.must(MODEL):gmatch("[^\n]+") do
      local policy, options = name.parse(line)
      listed[policy] = listed[policy] or {}
      for option in pairs(options) do
        listed[policy][option] = true
      end
    end
    for policy in shell.must("ls policies"):gmatch("(%S+)%.lua") do
      shipped[policy] = {}
      for option in pairs(declared_options("policies/" .. policy .. ".lua")) do
        shipped[policy][option] = true
      end
    end
    assert.same(shipped, listed)
  end)
end)

describe("a hook that runs out of memory", function()
  -- The locals move the last call's leftover top of the stack across the frame of the call that fails.
  it("in a built-in function is switched off, whatever is on Lua's stack", function()
    local source = "local kept, text = {}, ('x'):rep(1e6) return { round = function() "
      .. "for i = 1, 1e6 do select(1, 1) %s kept[i] = text:sub(1, 1e4 + i) end end }"
    local folder = shell.folder()
    finally(function()
      shell.remove(folder)
    end)
    for locals = 0, 4 do
      local path = shell.write(folder .. "/hoard.lua", source:format(("local _ = 0 "):rep(locals)))
      local result = shell.moonpool("check", path)
      assert.equal(1, result.status, result.err)
      assert.matches("ran out of memory.*switched off", result.err)
    end
  end)
end)

describe("make mutants", function()
  it("finds exactly one place for each of its faults", function()
    for _, mutant in ipairs(mutants) do
      local source = shell.read(mutant.path)
      local first = source:find(mutant.old, 1, true)
      assert.is_true(first ~= nil and not source:find(mutant.old, first + 1, true), mutant.name)
    end
  end)
end)

local policy = require("spec.support.policy")
local shell = require("spec.support.shell")
local spec = require("moonpool.spec")

describe("loading a policy", function()
  local folder
  setup(function()
    folder = shell.folder()
  end)
  teardown(function()
    shell.remove(folder)
  end)

  local function refusal(options)
    return select(2, pcall(spec.device, options))
  end

  it("names the file and the cause, and suggests the nearest name", function()
    for source, expected in pairs({
      ["return { splt = print }"] = 'inline.lua: unknown hook or setting "splt"; did you mean "split"?',
      ["return { oom = 'fail' }"] = 'inline.lua: "oom" must be a function, not "fail"',
      ["return { api = 2 }"] = "inline.lua: the policy is written for api 2, and this moonpool has api 1",
      ["return { use = { 'pytorch' } }"] = 'inline.lua: "use" is a list of policies, such as { mp.use("pytorch") }',
      ["\nlocal x = require('moonpool').Mib"] = 'inline.lua:2: unknown member of mp "Mib"; did you mean "MiB"?',
      ["local x = mth.huge"] = 'inline.lua:1: unknown global "mth"; did you mean "math"?',
      ["return mp.policy {}"] = 'inline.lua:1: unknown global "mp"; begin the file with: local mp = require "moonpool"',
      ["require('moonpool').use('pytoch')"] = 'inline.lua:1: unknown policy "pytoch"; did you mean "pytorch"?',
      ["return {"] = "inline.lua:1: unexpected symbol near '<eof>'",
      ["local x = 1"] = "inline.lua: the file returns nothing; end it with: return mp.policy { ... }",
      ["return 4"] = "inline.lua: a policy is a table, not 4",
      [" \n"] = "inline.lua: the file is empty",
      [string.dump(function() end)] = "inline.lua: it is not Lua source text",
      ["while true do end"] = "inline.lua:1: ran past its budget of instructions",
      ["function oom() end return {}"] = 'inline.lua: "oom" is a global function, '
        .. "and a hook belongs in the table that the file returns",
    }) do
      assert.equal(expected, refusal({ source = source }))
    end
  end)

  it("gives the whole of a long path", function()
    local path = shell.write(folder .. "/" .. ("long"):rep(30) .. ".lua", "\nreturn {")
    assert.equal(path .. ":2: unexpected symbol near '<eof>'", refusal({ policy = path }))
  end)

  it("leaves out the layers that another replaces, wherever they stand", function()
    local function count(entries, file, hook)
      local described = policy.device(entries).machine:describe()
      return select(2, described:gsub(file .. "%.lua\t" .. hook, ""))
    end
    local default, named = 'mp.use("default")', 'mp.use("oom_observer")'
    local orders = { { named }, { default, named }, { named, default }, { default, default }, { named, named } }
    for _, uses in ipairs(orders) do
      assert.equal(1, count("use = { " .. table.concat(uses, ", ") .. " }", "oom_observer", "on_oom"))
    end
    assert.equal(0, count('replaces = { "default.oom_observer" }', "oom_observer", "on_oom"))
    assert.equal(2, count('use = { mp.use("memory_monitor"), mp.use("memory_monitor") }', "memory_monitor", "on_step"))
    assert.equal(1, count('name = "oom_observer", on_oom = print, use = { ' .. named .. " }", "inline", "on_oom"))

    local rival = '{ name = "a", replaces = { "a" }, round = function() return %d end }'
    local gpu = policy.device("use = { " .. rival:format(1024) .. ", " .. rival:format(2048) .. " }")
    gpu:alloc(1)
    assert.equal(2048, gpu:stats().allocated_bytes.all.current)
  end)

  it("refuses to replace what is no layer", function()
    assert.matches('^inline.lua: "replaces" is a list of names', refusal({ source = "return { replaces = { {} } }" }))
    assert.matches(
      '^inline.lua: unknown layer "default.oom_obsever".*"default.oom_observer"',
      refusal({ source = 'return { replaces = { "default.oom_obsever" } }' })
    )
  end)

  it("says why a file cannot be read", function()
    assert.equal(folder .. "/no.lua: No such file or directory", refusal({ policy = folder .. "/no.lua" }))
    assert.equal(folder .. ": Is a directory", refusal({ policy = folder }))
  end)

  it("leaves the old policy in charge when it fails", function()
    local gpu = policy.over_pytorch("round = function() return 4096 end")
    assert.has_error(function()
      gpu:load("nothing")
    end)
    gpu:alloc(1)
    assert.same({ "4KiB live, 2044KiB idle" }, gpu:layout())
  end)

  it("reads files with a BOM, CRLF or CR, a #! line, or in UTF-16", function()
    local source = "-- a comment\nprint('é', 1)\nreturn {}\n"
    local function wide(form)
      return (source:gsub("é", "\xe9"):gsub(".", function(char)
        return form:gsub("c", { c = char })
      end))
    end
    for _, bytes in ipairs({
      "\xef\xbb\xbf" .. source:gsub("\n", "\r\n"),
      (source:gsub("\n", "\r")),
      "#!/usr/bin/env luajit\n" .. source,
      "\xff\xfe" .. wide("c\0"),
      "\xfe\xff" .. wide("\0c"),
    }) do
      assert.same({ "é 1" }, spec.device({ policy = shell.write(folder .. "/a: b,c.lua", bytes) }):log())
    end
    assert.equal(
      "inline.lua: it is UTF-16 or UTF-32 without a byte order mark; save it as UTF-8",
      refusal({ source = wide("c\0") })
    )
  end)

  it("allows Latin-1 in a comment, and says where it is anywhere else", function()
    local comments = "-- Jos\xe9\r\n--[[\r\n\xe9 ]]\r\n"
    assert.same({ "é" }, spec.device({ source = comments .. "print('é') return {}" }):log())
    assert.equal(
      "inline.lua: it is not UTF-8 at line 4, column 8 (byte 0xE9); save it as UTF-8",
      refusal({ source = comments .. "print('\xe9') return {}" })
    )
  end)

  it("finds a file and its options whatever its folder is called", function()
    local source = "print(require('moonpool').options({ out = 'none' }).out) return {}"
    for _, name in ipairs({ "a b", "lr=1:bs=2,x", "a:b", "'q\"", "é 猫", "%s[" }) do
      shell.must("mkdir " .. shell.quote(folder .. "/" .. name))
      local path = shell.write(folder .. "/" .. name .. "/job.lua", source)
      for options, out in pairs({ [""] = "none", [":out=a/b.lua"] = "a/b.lua", [":out=c:d=e"] = "c:d=e" }) do
        assert.same({ out }, spec.device({ policy = path .. options }):log(), name)
      end
    end
    assert.matches('":bs=2/job" was taken for options', refusal({ policy = "./lr=1:bs=2/job" }), 1, true)
  end)

  it("lets a file define globals while it loads, and change them later", function()
    local gpu = spec.device({ source = "count = 0 return { round = function() count = count + 1 print(count) end }" })
    gpu:alloc(1)
    assert.same({ "1" }, gpu:log())
  end)

  it("shows a policy only the environment that the spec gives", function()
    local gpu = policy.device("name = mp.log(mp.env('RANK'), mp.env('PATH'))", { env = { RANK = "3=x" } })
    assert.same({ "3=x nil" }, gpu:log())
  end)

  describe("with layers", function()
    it("asks its own hook, then each of use depth first, until one answers", function()
      shell.must("mkdir " .. folder .. "/lib")
      local layer = "%s round = function() mp.log('%s') return %s end"
      shell.write(folder .. "/lib/a.lua", policy.source(layer:format("use = { mp.use('b.lua') },", "a", "nil")))
      shell.write(folder .. "/lib/b.lua", policy.source(layer:format("", "b", "false")))
      shell.write(folder .. "/c.lua", policy.source(layer:format("", "c", "1024")))
      local use = "use = { mp.use('./lib/a.lua'), nil, mp.use('c.lua'), { round = error } },"
      local gpu =
        spec.device({ policy = shell.write(folder .. "/job.lua", policy.source(layer:format(use, "job", "nil"))) })
      gpu:alloc(1)
      assert.same({ { "job", "a", "b", "c" }, 1024 }, { gpu:log(), gpu:stats().allocated_bytes.all.current })
    end)

    it("refuses a file that uses itself", function()
      local path = shell.write(folder .. "/loop.lua", policy.source("use = { mp.use('loop.lua') }"))
      assert.matches("loop.lua: the policy uses itself", refusal({ policy = path }), 1, true)
    end)

    it("blames the file that has the error", function()
      shell.write(folder .. "/inner.lua", "return { gcc = print }")
      local path = shell.write(folder .. "/outer.lua", policy.source("use = { mp.use('inner.lua') }"))
      assert.matches('inner.lua: unknown hook or setting "gcc"', refusal({ policy = path }), 1, true)
    end)
  end)

  describe("with options", function()
    local SOURCE = [[
      local o = require("moonpool").options {
        every = { type = "integer", default = 10, min = 1, max = 99 }, big = { type = "size" },
        loud = false, folder = "out",
      }
      print(o.every, o.big, o.loud, o.folder)
      return {}]]

    it("converts them to their types", function()
      for options, expected in pairs({
        [""] = "10 nil false out",
        [":every=3, big=1.5GiB,loud=True,folder=[a,b]"] = "3 1610612736 true a,b",
        [":folder=s3://bucket/run=1"] = "10 nil false s3://bucket/run=1",
      }) do
        assert.same({ expected }, spec.device({ policy = "job.lua" .. options, source = SOURCE }):log())
      end
    end)

    it("takes them from mp.use", function()
      shell.write(folder .. "/options.lua", SOURCE)
      local gpu =
        policy.device(("use = { mp.use('%s/options.lua:every=2', { big = MiB, loud = true }) }"):format(folder))
      assert.same({ "2 1048576 true out" }, gpu:log())
    end)

    it("refuses bad ones", function()
      for options, expected in pairs({
        ["evrey=3"] = 'job.lua:1: unknown option "evrey"; did you mean "every"?',
        ["every=0"] = 'job.lua:1: option "every" must be at least 1, not "0"',
        ["every=100"] = 'job.lua:1: option "every" must be at most 99, not "100"',
        ["every=1.5"] = 'job.lua:1: option "every" must be a whole number, not "1.5"',
        ["big=much"] = 'job.lua:1: option "big" must be a size such as 512MiB, not "much"',
        ["loud=very"] = 'job.lua:1: option "loud" must be true or false, not "very"',
        ["every:3"] = 'job.lua: an option is written key=value, not "every:3"',
        ["every=1,every=2"] = 'job.lua: option "every" is given twice',
        ["folder=[a"] = "job.lua:folder=[a: its brackets do not match",
      }) do
        assert.equal(expected, refusal({ policy = "job.lua:" .. options, source = SOURCE }))
      end
      assert.equal(
        'job.lua: unknown option "a"; there are none',
        refusal({ policy = "job.lua:a=1", source = "return {}" })
      )
    end)
  end)
end)

describe("a size", function()
  local size = require("moonpool.size")

  it("is bytes, or has a binary or decimal unit in any case", function()
    for text, bytes in pairs({
      ["512"] = 512,
      ["512MiB"] = 2 ^ 29,
      ["24 GB"] = 24e9,
      ["80g"] = 80 * 2 ^ 30,
      ["1.1kB"] = 1100,
    }) do
      assert.equal(bytes, size.parse(text))
    end
  end)

  it("is nothing else", function()
    for _, text in ipairs({ "", "GiB", "-1", "1.5", "1e9", "0x10", "1,000", "1..2g", "12 parsecs", "99999999t" }) do
      assert.is_nil((size.parse(text)), text)
    end
  end)
end)

describe("the spec kit", function()
  it("turns a failed hook into an error, and refuses a number for a stream", function()
    local gpu = policy.device("round = function() return 3 end")
    assert.matches("^inline.lua:1: the answer must be a multiple of 512", select(2, pcall(gpu.alloc, gpu, 1)))
    assert.error_matches(function()
      gpu:alloc(1, 1)
    end, "a stream comes from device:stream")
  end)

  it("turns a forgotten record_stream into an error", function()
    local gpu = spec.device()
    local side, block = gpu:stream(), gpu:alloc(512)
    side:stall()
    side:launch(block)
    gpu:free(block)
    assert.error_matches(function()
      gpu:alloc(512)
    end, "is handed to stream 0 while stream 4096 has work on it")
  end)
end)

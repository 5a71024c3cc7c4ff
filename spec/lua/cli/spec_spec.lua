local shell = require("spec.support.shell")

describe("moonpool spec", function()
  local folder
  before_each(function()
    folder = shell.folder()
    shell.must(("mkdir %s/spec"):format(folder))
    shell.write(folder .. "/job.lua", shell.read("docs/demo/keep_big_blocks.lua"))
    shell.write(folder .. "/helper.lua", "return 2 ^ 20")
    shell.write(
      folder .. "/spec/my job_spec.lua",
      [[local spec = require("moonpool.spec")
      it("is right #good", function()
        local gpu = spec.device({ policy = "./job.lua" })
        assert.equal(require("helper"), gpu:alloc("1MiB").size)
      end)
      it("is wrong", function() assert.equal(1, 2) end)]]
    )
  end)
  after_each(function()
    shell.remove(folder)
  end)

  local function run(words, variables)
    local command = "cd %s && unset LUA_PATH LUA_CPATH MOONPOOL_LIBRARY && %s %s/bin/moonpool spec %s"
    return shell.run(command:format(folder, variables or "", shell.BUILD, words))
  end

  it("runs the folder spec, names the line that fails, and gives status 1", function()
    local result = run("")
    assert.same({ 1, "" }, { result.status, result.err })
    assert.matches("1 success / 1 failure / 0 errors", result.out)
    assert.matches("spec/my job_spec.lua:6: Expected objects to be equal", result.out, 1, true)
  end)

  it("passes files and flags to busted as they are, in any order", function()
    for _, words in ipairs({ "-o TAP --tags good 'spec/my job_spec.lua'", "spec --filter='is right' -o TAP" }) do
      assert.same({ status = 0, out = "ok 1 - is right #good\n1..1\n", err = "" }, run(words))
    end
  end)

  it("reads .busted, but stays in the interpreter that has the kit", function()
    shell.write(folder .. "/.busted", 'return { default = { lua = "false", tags = { "good" } } }')
    assert.matches("1 success / 0 failures", run("").out)
  end)

  it("names the spec's line for an error of the kit, and the policy's too if it has one", function()
    for statement, message in pairs({
      ['spec.device({ policy = "./absent.lua" })'] = "./absent.lua: No such file",
      ['spec.device({ polcy = "default" })'] = 'unknown option "polcy"',
      ['spec.device({ capacity = "big" })'] = '"big"',
      ['spec.device({ source = "return {" })'] = "inline.lua:1: ",
      ['spec.device({ source = "return { round = function() return 3 end }" }):alloc(1)'] = "inline.lua:1: the answer",
      ['gpu:alloc("2GiB")'] = "CUDA out of memory",
      ["gpu:alloc()"] = "a size is a number",
      ["gpu:alloc(-1)"] = "bad argument",
      ["gpu:alloc(1, 5)"] = "a stream comes from",
      ["local block = gpu:alloc(1) gpu:free(block, block)"] = "moonpool_free",
      ['gpu:region("r", function() gpu:wake("other") end)'] = 'no region is named "other"',
      ['gpu:pool():route(function() error("mine") end)'] = "mine",
    }) do
      local source = 'local spec = require("moonpool.spec")\nlocal gpu = spec.device({ capacity = "1GiB" })\n'
      shell.write(folder .. "/bad_spec.lua", source .. ('it("fails", function()\n%s\nend)'):format(statement))
      assert.matches("\nbad_spec.lua:4: " .. message, run("bad_spec.lua").out, 1, true)
    end
  end)

  it("reads a spec in UTF-16, as a policy is read", function()
    local wide = ('it("passes", function() end)\r\n'):gsub(".", "%0\0")
    shell.write(folder .. "/wide_spec.lua", "\255\254" .. wide)
    assert.matches("1 success / 0 failures / 0 errors", run("wide_spec.lua").out)
    shell.write(folder .. "/wide_spec.lua", wide)
    assert.matches("wide_spec.lua: it is UTF-16 or UTF-32 without a byte order mark", run("wide_spec.lua").out, 1, true)
  end)

  it("sends a policy to check", function()
    local result = run("job.lua")
    assert.equal(2, result.status)
    assert.matches("job.lua looks like a policy.*moonpool check job.lua\n", result.err)
  end)

  it("has its own help, and busted's", function()
    assert.matches("^Example: moonpool spec ", run("--help").out)
    local result = run("-- --help")
    assert.matches("--shuffle-files", result.out .. result.err, 1, true)
  end)

  it("fails for a missing file, an unknown flag or a broken statement", function()
    for words, message in pairs({
      ["absent_spec.lua"] = "absent_spec",
      ["--wrong"] = "wrong",
      ["-e 'error(42)'"] = "42",
    }) do
      local result = run(words)
      assert.is_true(result.status == 1 or result.status == 2, words)
      assert.matches(message, result.out .. result.err)
    end
  end)

  it("says what to install if busted, or a module that it needs, is missing", function()
    for variable, cause in pairs({ LUA_PATH = "was not found", LUA_CPATH = "does not load" }) do
      local result = run("", variable .. "=/nonexistent/?")
      assert.same({ 2, "" }, { result.status, result.out })
      assert.matches(
        "^moonpool: [^\n]*" .. cause .. "[^\n]*" .. variable .. "[^\n]*apt%-get install lua%-busted[^\n]*\n$",
        result.err
      )
    end
  end)
end)

-- Plants faults in a small tree, and has spec/layers.lua find them.

local shell = require("spec.support.shell")

describe("the check of layers", function()
  local folder
  before_each(function()
    folder = shell.folder()
    shell.must(("mkdir -p %s/bindings/fake_cuda"):format(folder))
  end)
  after_each(function()
    shell.remove(folder)
  end)

  ---@param arguments string
  ---@param files table<string, string>
  ---@return string problems
  local function check(arguments, files)
    for path, contents in pairs(files) do
      shell.must(("cd %s && mkdir -p %s obj/%s"):format(folder, path:match("^.*/"), path:match("^.*/")))
      shell.write(folder .. "/" .. path, contents)
    end
    for path in pairs(files) do
      local stem = path:match("^(.*)%.c$")
      if stem then shell.must(("cd %s && cc -Icore -c %s -o obj/%s.o"):format(folder, path, stem)) end
    end
    local result = shell.run(('top=$PWD; cd %s && luajit "$top/spec/layers.lua" %s'):format(folder, arguments))
    assert.same({ result.out == "" and 0 or 1, "" }, { result.status, result.err })
    return (result.out:gsub("lua/moonpool/", ""))
  end

  it("passes Lua that requires downwards, whatever its comments and strings say", function()
    local words = [==[-- require("moonpool.cli")
      return "\" require 'moonpool.cli'", [[require "moonpool.cli"]], t.require(x), require("cjson")]==]
    local files = { ["lua/moonpool/size.lua"] = words, ["lua/moonpool/cli/init.lua"] = 'require "moonpool.size"' }
    assert.equal("", check("lua", files))
  end)

  it("finds a cycle that a require in a function closes", function()
    assert.equal(
      "a cycle: a.lua requires moonpool.b; b.lua requires moonpool.c; c.lua requires moonpool.a\n",
      check("lua", {
        ["lua/moonpool/a.lua"] = 'require("moonpool.b")',
        ["lua/moonpool/b.lua"] = 'require("moonpool.c")',
        ["lua/moonpool/c.lua"] = 'return function() return require("moonpool.a") end',
      })
    )
  end)

  it("finds a module that requires a later folder", function()
    assert.equal(
      "snapshot/a.lua requires moonpool.report, which stands after it\n",
      check(
        "lua",
        { ["lua/moonpool/snapshot/a.lua"] = 'require("moonpool.report")', ["lua/moonpool/report/init.lua"] = "" }
      )
    )
  end)

  it("finds a job's module that requires a tool's, unless C supplies that", function()
    assert.equal(
      "a.lua is loaded by jobs, and requires moonpool.b, which only the tools have\n",
      check("lua lua/moonpool/b.lua lua/moonpool/files.lua", {
        ["lua/moonpool/a.lua"] = 'require("moonpool.b") require("moonpool.files")',
        ["lua/moonpool/b.lua"] = "",
        ["lua/moonpool/files.lua"] = 'require("moonpool.b")',
      })
    )
  end)

  it("refuses what it cannot follow", function()
    assert.equal(
      "new/a.lua is in a folder that has no place in spec/layers.lua\n"
        .. "new/a.lua requires a module by a computed name, which cannot be checked\n"
        .. "new/a.lua requires moonpool.gone, which does not exist\n",
      check("lua", { ["lua/moonpool/new/a.lua"] = 'require("moonpool." .. name) require("moonpool.gone")' })
    )
    assert.equal("there are no objects in obj\n", check("c obj", { ["core/support/a.h"] = "" }))
  end)

  it("passes C that includes and calls downwards", function()
    local files = {
      ["core/alloc/base/a.h"] = "int a(void);",
      ["core/alloc/base/a.c"] = '#include "alloc/base/a.h"\nint a(void) { return 0; }',
      ["core/alloc/host.h"] = '#include "alloc/base/a.h"',
      ["core/script/b.c"] = '#include "alloc/host.h"\nint b(void) { return a(); }',
    }
    assert.equal("", check("c obj", files))
  end)

  it("finds a cycle of an include and a call, in the core or the fake GPU", function()
    for _, place in ipairs({ "core/support/", "bindings/fake_cuda/driver/" }) do
      local found = check("c obj", {
        [place .. "a.c"] = '#include "b.h"\nint a(void) { return 0; }',
        [place .. "b.h"] = "",
        [place .. "b.c"] = "int a(void);\nint b(void) { return a(); }",
      })
      assert.matches((("a cycle: @a.c includes @b.h; @b.c uses a of @a.c\n"):gsub("@", place)), found, 1, true)
    end
  end)

  it("holds the fake GPU's folders to their order, after the core's", function()
    local fake = "bindings/fake_cuda/"
    local found = check("c obj", {
      ["core/tools/a.h"] = '#include "bindings/fake_cuda/state/b.h"',
      [fake .. "state/b.h"] = '#include "../driver/c.h"',
      [fake .. "driver/c.h"] = "",
      [fake .. "driver/d.c"] = "int e(void);\nint d(void) { return e(); }",
      [fake .. "runtime/e.c"] = "int e(void) { return 0; }",
      [fake .. "libraries/f.c"] = '#include "../driver/c.h"\nint e(void);\nint f(void) { return e(); }',
      [fake .. "cufft/g.h"] = "",
    })
    assert.equal(
      "cufft/g.h is in a folder that has no place in spec/layers.lua\n"
        .. "state/b.h includes driver/c.h, which stands after it\n"
        .. "core/tools/a.h includes state/b.h, which stands after it\n"
        .. "driver/d.c uses e of runtime/e.c, which stands after it\n",
      (found:gsub(fake, ""))
    )
  end)

  it("finds an include and a call that go upwards, and a header that is the allocator's own", function()
    assert.equal(
      "core/script/c.h includes core/alloc/base/b.h; outside core/alloc, only alloc/host.h may be\n"
        .. "core/support/a.h includes core/device/d.h, which stands after it\n"
        .. "core/support/a.c uses e of core/history/e.c, which stands after it\n",
      check("c obj", {
        ["core/support/a.h"] = '#include "../device/d.h"',
        ["core/support/a.c"] = "int e(void);\nint a(void) { return e(); }",
        ["core/alloc/base/b.h"] = "",
        ["core/script/c.h"] = '#include "alloc/base/b.h"',
        ["core/device/d.h"] = "",
        ["core/history/e.c"] = "int e(void) { return 0; }",
      })
    )
  end)
end)

-- Plants faults in a copy of the Python package, and has spec/python_layers.lua find them.

local shell = require("spec.support.shell")

describe("the check of the Python package's layers", function()
  ---@param path string Within the package.
  ---@param lines string To add to that file.
  ---@return string problems
  local function check(path, lines)
    local folder = shell.folder()
    finally(function()
      shell.remove(folder)
    end)
    shell.must("cp -r --parents bindings/python/moonpool " .. folder)
    shell.write(folder .. "/lines", lines .. "\n")
    path = "bindings/python/moonpool/" .. path
    shell.must(("cd %s && mkdir -p %s && cat lines >>%s"):format(folder, path:match("^.*/"), path))
    local result = shell.run(('top=$PWD; cd %s && luajit "$top/spec/python_layers.lua"'):format(folder))
    assert.same({ result.out == "" and 0 or 1, "" }, { result.status, result.err })
    return (result.out:gsub("bindings/python/moonpool/", ""))
  end

  it("passes the package, whatever its comments and docstrings say", function()
    assert.equal("", check("_census/steps.py", '# import moonpool\n"""\nimport moonpool._fake.fit\n"""'))
  end)

  for _, case in ipairs({
    {
      "_runtime/new.py",
      "def f():\n    from moonpool._fake import (\n        offline as o,\n    )",
      "_runtime/new.py imports moonpool._fake.offline, which stands after it",
    },
    { "_census/new.py", "import os, moonpool", "_census/new.py imports moonpool, which stands after it" },
    { "new.py", "import moonpool._fake.fit", "new.py imports moonpool._fake.fit, which only the launcher may name" },
    {
      "_runtime/errors.py",
      "from moonpool._runtime.toolchain import ADVICE",
      "a cycle: _runtime/errors.py imports moonpool._runtime.toolchain; "
        .. "_runtime/toolchain.py imports moonpool._runtime.errors",
    },
    { "new.py", "from moonpool._gone import x", "new.py imports moonpool._gone, which does not exist" },
    { "_census/new.py", "from . import kinds", "_census/new.py has a relative import, which cannot be checked" },
    { "_new/a.py", "", "_new/a.py is in a folder that has no place in spec/python_layers.lua" },
    { "_shim/stats.hpp", '#include "pools.hpp"', "_shim/stats.hpp includes pools.hpp, which stands after it" },
    { "_shim/new.hpp", "", "_shim/new.hpp has no place in spec/python_layers.lua" },
  }) do
    it("finds that " .. case[3], function()
      assert.equal(case[3] .. "\n", check(case[1], case[2]))
    end)
  end
end)

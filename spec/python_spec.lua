-- Runs the cases that are in Python, for its file calls or for Debian's Selenium and pexpect.

local shell = require("spec.support.shell")

local PYTHON = "/usr/bin/python3 -B"

local function cases(title, path, requirement)
  describe(title, function()
    if shell.run(requirement).status ~= 0 then return pending("it needs: sh core/packages.sh drivers") end
    local result
    lazy_setup(function()
      result = shell.run(("timeout 300 %s %s"):format(PYTHON, path))
    end)
    for name in shell.read(path):gmatch("def test_([%w_]+)") do
      it((name:gsub("_", " ")), function()
        assert.is_truthy(result.out:find("test_" .. name .. " %b() %.%.%. ok"), result.out .. result.err)
      end)
    end
  end)
end

cases(
  "in a browser,",
  "spec/lua/report/test_pages.py",
  "test -x /usr/bin/chromedriver && " .. PYTHON .. " -c 'import selenium'"
)
cases("on a terminal or a failing output,", "spec/lua/cli/test_terminal.py", PYTHON .. " -c 'import pexpect'")
cases("on a live job,", "spec/lua/live/test_live.py", PYTHON .. " -c 'import pexpect'")
cases(
  "a job on the fake",
  "spec/lua/overlay/test_overlay.py",
  "test -f " .. shell.BUILD .. "/lib/moonpool/fake_cuda/libcuda.so.1"
)
cases("in the benchmark of accuracy,", "spec/bench/accuracy/test_score.py", PYTHON .. " -c pass")

local shell = require("spec.support.shell")

local RUN, WARNING = shell.BUILD .. "/bin/moonpool run ", "no process of it used moonpool"

-- The start fails where there is no driver, which counts too. With an argument, it only loads the library.
local LINKED = "#include <moonpool.h>\nint main(int count, char **words) { if (count == 1) moonpool_default(); }\n"

describe("a job of moonpool run", function()
  local folder
  setup(function()
    folder = shell.folder()
    shell.write(folder .. "/linked.c", LINKED)
    local compile = "cc -Icore/include %s/linked.c -L%s/lib -lmoonpool -Wl,-rpath,%s/lib -o %s/linked"
    shell.must(compile:format(folder, shell.BUILD, shell.BUILD, folder))
    shell.must(("mkdir %s/stand_in && mkfifo %s/go"):format(folder, folder))
    shell.write(folder .. "/stand_in/torch.py", "")
  end)
  teardown(function()
    shell.remove(folder)
  end)

  -- The pipe ends only when the watcher has gone, so nothing that it prints is missed.
  local function output_of(script)
    local command = "cd %s && timeout 60 sh -c %s 2>&1 | timeout 60 cat"
    return shell.must(command:format(folder, shell.quote(script)))
  end

  local function warnings(script)
    return select(2, output_of(script):gsub(WARNING, ""))
  end

  it("is warned of, with causes and cures, if its script replaces PYTHONPATH", function()
    local out = output_of(RUN .. [[sh -c 'PYTHONPATH=stand_in python3 -c "import torch; print(1)"']])
    assert.matches("^1\nmoonpool: if the job failed or was stopped early, ignore this: " .. WARNING, out)
    assert.matches('write PYTHONPATH="$PYTHONPATH:more"', out, 1, true)
    assert.equal(1 + 3, select(2, out:gsub("\n", "")))
  end)

  it("is warned of if it only loads the library", function()
    assert.equal(1, warnings(RUN .. "./linked only"))
  end)

  it("gets one line if it is a Python script that runs to its end with no child", function()
    shell.write(folder .. "/plain.py", "")
    assert.matches("^moonpool: the job never started CUDA[^\n]*\n$", output_of(RUN .. "python3 plain.py"))
  end)

  for what, source in pairs({
    ["refuses its arguments"] = "import argparse; argparse.ArgumentParser().parse_args(['--lr'])",
    ["exits with a message"] = "import sys; sys.exit('no data dir')",
    ["raises SystemExit"] = "raise SystemExit(3)",
    ["raises an error"] = "1 / 0",
    ["has a syntax error"] = "(",
    ["is killed"] = "import os, time; time.sleep(0.3); os.kill(os.getpid(), 9)",
  }) do
    it("is left to its own error if it is a Python that " .. what, function()
      shell.write(folder .. "/failing.py", source)
      assert.equal(0, warnings(RUN .. "python3 failing.py"))
      assert.equal(0, warnings(RUN .. "python3 -m failing"))
    end)
  end

  it("is warned of if it is a Python that becomes another program", function()
    local launcher = "import os, time; time.sleep(0.3); os.execlp('sleep', 'sleep', '0.5')"
    assert.equal(1, warnings(RUN .. "python3 -c " .. shell.quote(launcher)))
  end)

  it("is warned of though the reader of its output ends a moment later", function()
    assert.equal(1, warnings(RUN .. "bash -c 'exec > >(cat; sleep 0.05); true'"))
  end)

  it("keeps its process id, status and fatal signal", function()
    local first, second = output_of("echo $$; exec " .. RUN .. "sh -c 'echo $$'"):match("^(%d+)\n(%d+)\n")
    assert.is_true(first ~= nil and first == second)
    assert.equal("7\n", output_of(RUN .. "sh -c 'exit 7' 2>/dev/null; echo $?"))
    assert.matches("143\n$", output_of(RUN .. "sh -c 'kill $$' 2>/dev/null; echo $?"))
  end)

  it("has no child and no descriptor that it did not have before, even as a subreaper", function()
    local look = [[
import ctypes, os
adopts = ctypes.c_int()
ctypes.CDLL(None).prctl(37, ctypes.byref(adopts), 0, 0, 0)
try:
    os.wait()
except ChildProcessError:
    print("no children", adopts.value, os.listdir("/proc/self/fd"))]]
    shell.write(folder .. "/look.py", look)
    shell.write(
      folder .. "/adopt.py",
      "import ctypes, os, sys\nctypes.CDLL(None).prctl(36, 1, 0, 0, 0)\nos.execvp(sys.argv[1], sys.argv[1:])"
    )
    for prefix, adopts in pairs({ [""] = 0, ["python3 adopt.py "] = 1 }) do
      local alone = output_of(prefix .. "python3 look.py")
      assert.matches("^no children " .. adopts, alone)
      assert.equal(alone, output_of(prefix .. RUN .. "python3 look.py 2>/dev/null"))
    end
  end)

  it("is not watched from the moment that it starts the allocator, nor once it has ended", function()
    local is_watched = "grep -q @$MOONPOOL_WATCHER /proc/net/unix"
    local script = ("%s && ./linked && while %s; do sleep 0.01; done && echo left"):format(is_watched, is_watched)
    assert.equal("left\n", output_of(RUN .. "sh -c " .. shell.quote(script)))
    local name = output_of(RUN .. "printenv MOONPOOL_WATCHER"):match("^moonpool%-run%S+")
    assert.equal("", output_of(("while grep -q @%s /proc/net/unix; do sleep 0.01; done"):format(name)))
  end)

  it("can close its pipes while it runs, and their reader sees the end", function()
    local job = RUN .. "sh -c 'exec >/dev/null 2>&1; read line <go'"
    assert.equal("ended\n", output_of(job .. " 2>&1 | { cat; echo ended; echo >go; }"))
  end)

  it("is warned of once under a nested run", function()
    assert.equal(1, warnings(RUN .. RUN .. "true"))
    assert.equal(1, warnings(RUN .. "sh -c '" .. RUN .. "true; true'"))
  end)

  it("is warned of if it is a Python whose child escapes and fails", function()
    local launcher = [[import subprocess; subprocess.run("exit 1", shell=True, env={}, check=True)]]
    assert.equal(1, warnings(RUN .. "python3 -c " .. shell.quote(launcher)))
  end)

  for what, script in pairs({
    ["starts the allocator"] = RUN .. "./linked",
    ["has a grandchild that does"] = RUN .. [[python3 -c 'import subprocess; subprocess.run("./linked", shell=True)']],
    ["leaves that to a process in the background"] = RUN .. "sh -c '(read line <go; ./linked) &'; sleep 1; echo >go",
    ["starts it under a nested run"] = RUN .. "sh -c '" .. RUN .. "./linked; true'",
    ["imports a PyTorch that moonpool refuses"] = "PYTHONPATH=stand_in "
      .. RUN
      .. "sh -c 'python3 -c \"import torch\"'",
    ["does not exist"] = RUN .. "no-such-program",
    ["is a script that does not exist"] = RUN .. "python3 no_such_script.py",
    ["fails at its first import"] = RUN .. "python3 -c 'import no_such_module'",
    ["runs on other machines"] = "ln -sf /bin/true srun; " .. RUN .. "./srun",
    ["is interrupted with its whole group"] = "setsid -w env --default-signal " .. RUN .. "sh -c 'kill -INT 0'",
  }) do
    it("is not warned of if it " .. what, function()
      assert.equal(0, warnings(script))
    end)
  end

  it("is left to fit's own words", function()
    if not io.open(shell.BUILD .. "/lib/moonpool/fake_cuda/libcuda.so.1") then return pending("needs cuda.h") end
    local out =
      output_of(shell.BUILD .. "/bin/moonpool fit --card 8GiB -- sh -c 'echo \"[$MOONPOOL_WATCHER]\"; exit 3'")
    assert.matches("  | []\n", out, 1, true)
    assert.is_nil((out:find(WARNING, 1, true)))
  end)
end)

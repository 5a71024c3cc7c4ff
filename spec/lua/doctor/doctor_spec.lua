-- What needs a real PyTorch is in bindings/python/tests/test_doctor.py.

local shell = require("spec.support.shell")

describe("moonpool doctor", function()
  local folder
  before_each(function()
    folder = shell.folder()
  end)
  after_each(function()
    shell.remove(folder)
  end)

  -- The environment has only what is given, and so by default no Python is on PATH. The driver is an empty file, unless
  -- a fake or a mock takes its place.
  local function doctor(words, variables)
    local base = "PATH=$PWD/bin TMPDIR=$PWD MOONPOOL_SOCKETS=$PWD/s XDG_CACHE_HOME=$PWD LD_LIBRARY_PATH=$PWD"
    local command = "cd %s && touch libcuda.so.1 && ulimit -c 0 && env -i %s %s %s/bin/moonpool doctor %s"
    local result = shell.run(command:format(folder, base, variables or "", shell.BUILD, words or ""))
    result.out = "\n" .. result.out:gsub("  +", " | ")
    return result
  end

  local function has(result, ...)
    for _, words in ipairs({ ... }) do
      assert.matches(words, result.out, 1, true)
    end
  end

  local function library(name, source)
    shell.write(folder .. "/mock.c", source)
    shell.must(("cc -shared -fPIC -I. %s/mock.c -o %s/%s"):format(folder, folder, name))
  end

  it("is useful with no Python and no driver, and leaves only the sockets' folder", function()
    local result = doctor()
    assert.same({ 1, "" }, { result.status, result.err })
    has(
      result,
      "\nok | moonpool | " .. require("moonpool.native").version,
      "Linux " .. shell.must("uname -r"):sub(1, -2)
    )
    has(
      result,
      "\nproblem | driver | ",
      "\nskipped | mapped memory",
      "| host memory | ",
      "\nok | policy | default loads"
    )
    has(
      result,
      "\nproblem | Python | there is no Python 3 on PATH",
      "--python PATH",
      "\n2 problems would stop a job.\n"
    )
    assert.equal("libcuda.so.1\ns\n", shell.must("ls " .. folder))
  end)

  it("reports a temporary folder or a probe that it cannot use", function()
    has(doctor("", "TMPDIR=/nonexistent"), "problem | driver | the probe could not start", "set TMPDIR")
  end)

  it("refuses bad usage", function()
    shell.expect_refusal("--python: it needs the name", "doctor", "--python=")
    shell.expect_refusal("is not a size", "doctor", "--fake", "big")
    shell.expect_refusal("takes only options", "doctor", "python")
  end)

  describe("on settings", function()
    for variables, expected in pairs({
      ["MOONPOOL_POLICY=compcat"] = { "\nproblem | policy | ", 'did you mean "compact"', "unset MOONPOOL_POLICY" },
      ["PYTORCH_ALLOC_CONF=expandable_segments:False"] = { "\nwarning | settings | ", "cannot spill. " },
      ["PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync"] = { "Take backend out of PYTORCH_CUDA_ALLOC_CONF" },
      ["PYTORCH_ALLOC_CONF=max_split_size_mb:64"] = { "\nwarning | settings | the policy ignores max_split_size_mb" },
      ["PYTORCH_ALLOC_CONF=max_split_size_mb:64 MOONPOOL_POLICY=pytorch"] = { "\nok | settings" },
      ["PYTORCH_ALLOC_CONF=expandable_segments=True"] = { "\nproblem | settings | ", "key:value" },
      ["PYTORCH_CUDA_ALLOC_CONF= PYTORCH_ALLOC_CONF=a:1"] = { "PYTORCH_ALLOC_CONF is not read" },
      ["PYTORCH_NO_CUDA_MEMORY_CACHING=1"] = { "Unset PYTORCH_NO_CUDA_MEMORY_CACHING" },
      ["PYTORCH_NO_CUDA_MEMORY_CACHING=0"] = { "\nok | settings" },
      ["MOONPOOL_SOCKETS=/dev/null/x"] = { "\nwarning | sockets", "x: Not a directory. Set MOONPOOL_SOCKETS" },
      ["MOONPOOL_HOST_BYTES=16GiB"] = { "\nproblem | host memory | MOONPOOL_HOST_BYTES=16GiB is no whole number" },
      ["MOONPOOL_HOST_BYTES=-1"] = { "\nproblem | host memory | " },
      ["MOONPOOL_HOST_BYTES=16"] = { "\nwarning | host memory | ", "overrules that with 16 B\n" },
      ["MOONPOOL_HOST_BYTES=17179869184"] = { "MOONPOOL_HOST_BYTES overrules that with 16,384 MiB\n" },
      ["PYTORCH_ALLOC_CONF=max_split_size_mb:64,novel:1"] = { "or use the policy `pytorch`" },
      ["PYTORCH_ALLOC_CONF=novel:1 MOONPOOL_POLICY=pytorch"] = { "ignored keys out of PYTORCH_ALLOC_CONF.\n" },
      ["MOONPOOL_OUT="] = { "\nok | dumps | they go under the current folder" },
      ["MOONPOOL_OUT=new/deep/"] = { "\nok | dumps | they go under new/deep/" },
      ["MOONPOOL_OUT=/dev/null/a//b"] = { "\nwarning | dumps | cannot write in /dev/null: Not a directory" },
      ["MOONPOOL_OUT=libcuda.so.1"] = { "\nwarning | dumps | cannot write in libcuda.so.1", "Set MOONPOOL_OUT" },
      ["LD_PRELOAD=absent.so"] = { "\nwarning | LD_PRELOAD | absent.so does not load" },
    }) do
      it("judges " .. variables, function()
        has(doctor("", variables), unpack(expected))
      end)
    end

    it("says nothing of dumps that are turned off, and warns of a link to nowhere", function()
      assert.is_nil((doctor("", "MOONPOOL_OUT=none").out:find("| dumps", 1, true)))
      shell.must(("ln -s absent %s/link"):format(folder))
      has(doctor("", "MOONPOOL_OUT=link/run"), "\nwarning | dumps | cannot write in link: No such file")
    end)

    it("gives the command for an open sockets' folder", function()
      shell.must(("mkdir -m 755 %s/s"):format(folder))
      has(doctor(), ("Run: chmod 700 '%s/s'\n"):format(folder))
    end)

    it("names a preloaded library that hooks cudaMalloc, and no other", function()
      library("hook.so", "int cudaMalloc(void) { return 0; }")
      library("other.so", "int other(void) { return 0; }")
      local result = doctor("", "LD_PRELOAD=./other.so:./hook.so")
      has(result, "\nwarning | LD_PRELOAD | ./hook.so hooks cudaMalloc")
      assert.is_nil((result.out:find("| ./other.so", 1, true)))
    end)

    it("takes only whole words of a name for a sign of a secret", function()
      local shown = require("moonpool.doctor.secrets").setting
      for name in ("HF_TOKEN PGPASSWORD WANDB_APIKEY KEY2 accessKey DB_PASS X_CREDENTIALS"):gmatch("%S+") do
        assert.equal(name .. "=(hidden)", shown(name .. "=x"))
      end
      shell.must(("mkdir -m 755 %s/s"):format(folder))
      local result = doctor("", "TOKENIZER_PATH=$PWD GIT_AUTHOR_NAME=$PWD COMPASS=$PWD NCCL_IB_PKEY=0x7fff")
      has(result, ("Run: chmod 700 '%s/s'\n"):format(folder), "NCCL_IB_PKEY=0x7fff\n")
    end)

    it("shows the variables that matter, and no secret or control character", function()
      local variables = {
        "NCCL_DEBUG=$(printf 'INFO\\033[2J') EDITOR=unrelated AWS_SECRET_ACCESS_KEY=hunter2-aws NCCL_AUTH='a hunter2'",
        [[MOONPOOL_POLICY='absent.lua:a=hunter2-aws,b=s3://me:hunter2@bucket,secret_key="x hunter2",token=hunter2']],
      }
      local result = doctor("", table.concat(variables, " "))
      has(result, "NCCL_DEBUG=INFO?[2J\n", "NCCL_AUTH=(hidden)\n", "MOONPOOL_POLICY=absent.lua:a=(hidden),b=s3://")
      for _, word in ipairs({ "hunter2", "unrelated", "AWS_" }) do
        assert.is_nil((result.out .. result.err):find(word, 1, true), word)
      end
    end)
  end)

  describe("on Python", function()
    local PATH = "PATH=" .. shell.quote(os.getenv("PATH"))

    local function with_torch(source, variables)
      shell.write(folder .. "/torch.py", source)
      return doctor("--python python3", PATH .. " PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$PWD " .. (variables or ""))
    end

    local function release(version, cuda)
      return ("import types\n__version__ = %q\nversion = types.SimpleNamespace(git_version='', cuda=%s)"):format(
        version,
        cuda
      )
    end

    it("says which one it checked, and takes its path as text", function()
      local real = shell.must([[python3 -c 'import sys; print(sys.executable, end="")']])
      local name = "my $(touch ran) python"
      shell.must(("ln -s %s %s/%s"):format(shell.quote(real), folder, shell.quote(name)))
      has(doctor("--python " .. shell.quote(folder .. "/" .. name)), (" at %s/%s\n"):format(folder, name))
      assert.is_nil((io.open(folder .. "/ran")))
      shell.must(("mkdir %s/bin && ln -s %s %s/bin/python3"):format(folder, shell.quote(real), folder))
      has(doctor(), (" at %s/bin/python3; --python chooses another"):format(folder))
    end)

    it("points from an environment's folder to its program", function()
      shell.must(("mkdir -p %s/venv/bin && touch %s/venv/bin/python"):format(folder, folder))
      for _, named in ipairs({ "venv", "venv/", "venv/bin" }) do
        has(
          doctor("--python " .. named),
          "\nproblem | Python | " .. named .. " is a folder",
          "--python venv/bin/python."
        )
      end
    end)

    it("reports one that is absent, is no Python, or is too old", function()
      has(doctor("--python ./absent"), "\nproblem | Python | ./absent ended with status 127: ./absent: No such file")
      has(doctor("--python /bin/true"), "\nproblem | Python | /bin/true ended with status 0")
      shell.write(folder .. "/sitecustomize.py", "import sys\nsys.version_info, sys.version = (3, 9, 1), '3.9.1'")
      has(with_torch(""), "\nproblem | Python | 3.9.1 at ", "needs 3.10 or newer")
    end)

    it(
      "reports a PyTorch that is absent, broken, for the CPU or too old, and checks the compiler all the same",
      function()
        for source, fact in pairs({
          ["raise ModuleNotFoundError(name='torch')"] = "this Python has none",
          ["raise OSError('libcudnn.so.9:\\n\\tabsent')"] = "OSError: libcudnn.so.9: absent",
          [release("2.11.0+cpu", "None")] = "2.11.0+cpu was built without CUDA",
          [release("2.9.1", "'12.8'")] = "2.9.1, for CUDA 12.8, at " .. folder .. ", is too old",
        }) do
          has(with_torch(source), "\nproblem | PyTorch | " .. fact, "| C++ compiler | ", "\nskipped | allocator")
        end
      end
    )

    it("only warns of a PyTorch that is untested", function()
      has(
        with_torch(release("2.13.0a0+git1.2", "'13.0'"), "CXX=absent++"),
        "\nwarning | PyTorch | 2.13.0a0",
        "untested"
      )
    end)

    it("reports a compiler that is absent or lacks C++20", function()
      local torch = release("2.11.0", "None")
      has(with_torch(torch, "CXX=absent++"), "\nproblem | C++ compiler | CXX names one that was not found", "g++ 10")
      has(with_torch(torch, "CXX=false"), "\nproblem | C++ compiler | false (", ") does not compile C++20")
    end)

    it("survives a PyTorch that crashes", function()
      local result = with_torch("import os\nprint('last words', flush=True)\nos.kill(os.getpid(), 11)")
      assert.equal(1, result.status)
      has(result, "\nproblem | PyTorch | the probe died of signal 11: last words\n", "\nVariables\n")
    end)
  end)

  describe("on the driver", function()
    if not io.open(shell.BUILD .. "/lib/moonpool/fake_cuda/libcuda.so.1") then return pending("needs cuda.h") end

    local function failing(call, code, times)
      local source = '#include "bindings/fake_cuda/fake_cuda.h"\n'
        .. '__attribute__((constructor)) static void begin(void) { fake_cuda_fail("%s", %d, %d); }'
      library("fail.so", source:format(call, code, times))
      return doctor(
        "--fake 2x1GiB",
        ("LD_PRELOAD=%s/lib/moonpool/fake_cuda/libcuda.so.1:./fail.so"):format(shell.BUILD)
      )
    end

    it("tries every card, within the fake's rules", function()
      local result = doctor("--fake 2x1GiB", "MOONPOOL_FAKE_STRICT=1")
      has(
        result,
        "\nok | driver | the fake, for CUDA 1",
        "\nok | GPU 1 | moonpool fake GPU, 1,024 MiB, of which 1,024 MiB"
      )
      has(result, "\nok | mapped memory | GPU 0, 1: ", "\nok | host pages | GPU 0, 1: ", "\n1 problem would")
    end)

    it("only warns of a driver without mapped memory or host pages", function()
      local result = doctor("--fake 1GiB", "MOONPOOL_FAKE_NO_MAPPING=1")
      has(
        result,
        "\nwarning | mapped memory | GPU 0: the driver has no virtual memory",
        "plain segments, which fragment more, and cannot spill. ",
        "\n1 problem"
      )
      result = doctor("--fake 1GiB", "MOONPOOL_FAKE_DRIVER_VERSION=12010")
      has(result, "\nok | mapped memory", "\nwarning | host pages | GPU 0: ", "Nothing can spill", "\n1 problem")
    end)

    it("finds out a driver that says it can map, and then refuses", function()
      has(
        failing("cuMemSetAccess", 999, 1),
        "\nwarning | mapped memory | GPU 0: cuMemSetAccess failed",
        "\nok | mapped memory | GPU 1"
      )
    end)

    it("takes full cards for a problem only if all are", function()
      has(failing("cuMemAlloc", 2, 1), "\nwarning | GPU 0 | ", "\nok | GPU 1 | ", "Free some of the card's memory")
      has(failing("cuMemAlloc", 2, 2), "\nproblem | GPU 0 | ", "\nproblem | GPU 1 | ", "\nskipped | mapped memory")
    end)

    it("points to CUDA_VISIBLE_DEVICES if there is no card", function()
      has(
        doctor("--fake 1GiB", "CUDA_VISIBLE_DEVICES="),
        "\nproblem | driver | cuInit failed",
        "CUDA_VISIBLE_DEVICES hides"
      )
    end)

    it("survives one that crashes, and goes on to the rest", function()
      library("libcuda.so.1", "#include <stdlib.h>\n__attribute__((constructor)) static void crash(void) { abort(); }")
      has(doctor(), "\nproblem | driver | the probe died of signal 6\n", "| host memory | ", "| Python | ")
    end)
  end)
end)

describe("doctor's check of host memory", function()
  local probe, GiB = require("moonpool.doctor.probe"), 2 ^ 30

  local function row_for(...)
    local found = require("moonpool.doctor.findings").new()
    local run = stub(probe, "run", { records = { { "host", ("%.0f %.0f %.0f"):format(...):match("(.*) (.*) (.*)") } } })
    require("moonpool.doctor.machine").check(found)
    run:revert()
    return found.rows[#found.rows]
  end

  it("names the cgroup's limit if that is what leaves little", function()
    local row = row_for(64 * GiB, 8 * GiB, GiB)
    assert.equal("65,536 MiB available; the cgroup's limit of 8,192 MiB leaves 1,024 MiB", row.fact)
    assert.equal("warning", row.level)
    assert.matches("Raise the limit", row.advice)
  end)

  it("takes the huge limit of cgroups of version 1 for none", function()
    local row = row_for(64 * GiB, 2 ^ 63 - 4096, 2 ^ 63 - 2 * GiB)
    assert.same({ "ok", "65,536 MiB available; no cgroup limit" }, { row.level, row.fact })
    assert.matches("Free some", row_for(GiB, 2 ^ 64, 2 ^ 64).advice)
  end)
end)

describe("a probe of doctor's that hangs", function()
  it("is stopped, and what it had reported is kept", function()
    local script = [[printf 'moonpool-probe\tchecking\tdriver\nmoonpool-probe\tpid\t%s\n' $$; exec sleep 600]]
    local probe = require("moonpool.doctor.probe")
    local result = probe.run({ "sh", "-c", script }, {}, 2)
    assert.same({ "gave no answer in 2 s", "driver" }, { result.fault, result.topic })
    assert.is_nil((io.open("/proc/" .. probe.select(result, "pid")[1][1] .. "/stat")))
  end)
end)

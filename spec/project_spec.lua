local shell = require("spec.support.shell")
local tutorial = require("spec.support.tutorial")

describe("the project", function()
  local folder
  setup(function()
    folder = shell.folder()
    shell.must(
      ("make -s install BUILD=%s PREFIX=%s/prefix"):format(os.getenv("MOONPOOL_BUILD_NAME") or "build", folder)
    )
  end)
  teardown(function()
    shell.remove(folder)
  end)

  -- Away from the source tree, with only what was installed.
  local function as_user(command)
    return shell.run(("cd %s && unset LUA_PATH MOONPOOL_LIBRARY && %s"):format(folder, command))
  end

  local function build_example()
    local flags = "$(PKG_CONFIG_PATH=%s/prefix/lib/pkgconfig pkg-config --cflags --libs moonpool)"
    shell.must(
      ("cc -std=c99 -Wall -Wextra -Werror bindings/c/example.c %s -o %s/example"):format(flags:format(folder), folder)
    )
  end

  it("installs a program that checks the installed policies", function()
    assert.equal(0, as_user("prefix/bin/moonpool check prefix/share/moonpool/policies/pytorch.lua").status)
  end)

  it("installs the kit, with which the tutorial can be followed", function()
    shell.must("cp docs/demo/gpt2.pickle.gz " .. folder)
    assert.same({ "check 0", "spec 1", "spec 0", "replay 0" }, tutorial.follow(folder, folder .. "/prefix/bin"))
    local result = as_user("LUA_PATH='prefix/share/lua/5.1/?.lua;;' luajit $(command -v busted) job_spec.lua")
    assert.matches("1 success / 0 failures / 0 errors", result.out .. result.err)
  end)

  it("installs doctor's probes", function()
    local out = as_user("MOONPOOL_SOCKETS=none CUDA_VISIBLE_DEVICES= prefix/bin/moonpool doctor").out
    assert.matches(" host memory .* C%+%+ compiler ", out)
    assert.is_nil((out:find("the probe")), out)
  end)

  it("installs a header and a library that a C program builds against", function()
    build_example()
    if not io.open(shell.BUILD .. "/lib/moonpool/fake_cuda/libcuda.so.1") then
      return assert.matches("built without the CUDA Toolkit", as_user("./example").err)
    end
    local on_fake = "LD_LIBRARY_PATH=prefix/lib/moonpool/fake_cuda "
    assert.equal("100 allocations in 40 MiB\n", as_user(on_fake .. "./example").out)
    local no_socket = as_user(on_fake .. "MOONPOOL_SOCKETS=/dev/null/x ./example")
    assert.same({ 0, "100 allocations in 40 MiB\n" }, { no_socket.status, no_socket.out })
    assert.matches("^moonpool: the job runs on, but repl, top and reload cannot reach it: /dev/null/x", no_socket.err)
    assert.equal("", as_user(on_fake .. "MOONPOOL_SOCKETS=none ./example").err)
    local result = as_user(on_fake .. "MOONPOOL_FAKE_DEVICES=0 ./example")
    assert.same({ 1, "cuInit failed" }, { result.status, result.err:sub(1, 13) })
  end)

  it("installs a fake GPU that has no links, needs only libc, and leaves other programs alone", function()
    if not io.open(shell.BUILD .. "/lib/moonpool/fake_cuda/libcuda.so.1") then return pending("needs cuda.h") end
    local fake = folder .. "/prefix/lib/moonpool/fake_cuda"
    assert.equal(
      "libcuda.so\nlibcuda.so.1\nlibnvidia-ml.so.1\nvalues.h\n",
      shell.must("find " .. fake .. " -type f -printf '%f\\n' | sort")
    )
    local of_libc = { libc = true, libdl = true, libpthread = true, ld = true }
    for name in shell.must("readelf -d " .. fake .. "/libcuda.so.1"):gmatch("NEEDED[^\n]*%[(%a+)") do
      assert.is_true(of_libc[name], name)
    end
    local result = as_user(("LD_PRELOAD=%s/libcuda.so.1 MOONPOOL_FAKE_BYTES=wrong sh -c 'echo run | cat'"):format(fake))
    assert.same({ 0, "run\n", "" }, { result.status, result.out, result.err })
  end)

  it("exports the header's functions, and nothing else", function()
    local header, count = shell.read("core/include/moonpool.h"), 0
    for name in shell.must("nm -D --defined-only " .. shell.BUILD .. "/lib/libmoonpool.so"):gmatch(" T (%S+)") do
      assert.is_truthy(header:find("[ *]" .. name .. "%("), name)
      count = count + 1
    end
    assert.equal(select(2, header:gsub("typedef[^\n]+", ""):gsub("\n[%a_ ]+[ *]moonpool_[%w_]+%(", "")), count)
  end)

  it("keeps the command line, the pickle reader and the fake device out of the library that a job loads", function()
    local library, program =
      shell.read(shell.BUILD .. "/lib/libmoonpool.so"), shell.read(shell.BUILD .. "/bin/moonpool")
    for _, name in ipairs({ "mp_unpickle", "mp_fake_create", "\0moonpool.cli\0", "\0moonpool.repl\0" }) do
      assert.same({ false, true }, { library:find(name, 1, true) ~= nil, program:find(name, 1, true) ~= nil }, name)
    end
  end)

  it("builds without the toolkit, and says what it left out", function()
    local result = shell.run(("make -s -j2 CUDA_HOME=/nonexistent CFLAGS=-O0 BUILD=%s/bare"):format(folder))
    assert.equal(0, result.status, result.err)
    assert.matches("the CUDA back end was left out", result.err)
    assert.equal(0, shell.run(folder .. "/bare/bin/moonpool check default").status)
  end)

  it("prints the command for missing packages when it may not install them", function()
    shell.must(
      ("mkdir %s/bin && cd %s/bin && touch apt-get && echo 'echo 1000' >id && chmod +x *"):format(folder, folder)
    )
    local result = shell.run(("PATH=%s/bin /bin/sh core/packages.sh test"):format(folder))
    assert.equal(1, result.status)
    assert.matches("sudo apt-get update && sudo apt-get install -y lua-busted rclone python3\n", result.err, 1, true)
  end)

  it("has a demo in which PyTorch's rules run out of memory and a short policy does not", function()
    local out = shell.must("sh docs/demo/run.sh " .. shell.BUILD .. "/bin/moonpool")
    assert.matches("\npytorch +no ", out)
    assert.matches("\ndocs/demo/keep_big_blocks.lua +yes ", out)
    assert.matches("\ndefault +no .*\nspill:budget=4GiB +yes .*live in host memory", out)
  end)
end)

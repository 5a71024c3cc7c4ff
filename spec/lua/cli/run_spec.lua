local shell = require("spec.support.shell")
local spec = require("moonpool.spec")

describe("moonpool run", function()
  local folder
  setup(function()
    folder = shell.folder()
    shell.must(("mkdir '%s/my job'"):format(folder))
    shell.write(
      folder .. "/my job/job.lua",
      [[local mp = require "moonpool"
      mp.options { every = 1 }
      mp.log(mp.env "LOCAL_RANK" + 1)
      return {}]]
    )
  end)
  teardown(function()
    shell.remove(folder)
  end)

  local function run(words, variables)
    return shell.run(
      ("cd '%s/my job' && %s %s/bin/moonpool run %s"):format(folder, variables or "", shell.BUILD, words)
    )
  end

  it("passes on the command's words, output and status, with or without dashes", function()
    for _, dashes in ipairs({ "", "--" }) do
      local result = run(dashes .. [[ sh -c 'echo "$@"; exit 7' sh --policy "a b" -- --help]])
      assert.same({ 7, "--policy a b -- --help\n" }, { result.status, result.out })
    end
  end)

  it("gives the job whole paths, and keeps what was on PYTHONPATH", function()
    local result = run(
      "--policy job.lua:every=5 --run-name tuesday printenv MOONPOOL_POLICY MOONPOOL_RUN_NAME MOONPOOL_OUT PYTHONPATH",
      "PYTHONPATH=/mine MOONPOOL_OUT=out"
    )
    local expected = "%s/my job/job.lua:every=5\ntuesday\n%s/my job/out\n%s/lib/moonpool/python/moonpool/_boot:/mine\n"
    assert.same({ 0, expected:format(folder, folder, shell.BUILD) }, { result.status, result.out })
  end)

  it("names the run after the script, for all ranks", function()
    assert.matches("^train%-%d+T%d+Z\n$", run("sh -c 'printenv MOONPOOL_LAUNCH' src/train.py other.py").out)
  end)

  it("keeps NCCL from registering a graph's buffers, unless the user has chosen", function()
    for variables, expected in pairs({
      ["env -u NCCL_GRAPH_REGISTER"] = "0\n",
      ["NCCL_GRAPH_REGISTER="] = "0\n",
      ["NCCL_GRAPH_REGISTER=1"] = "1\n",
    }) do
      assert.equal(expected, run("printenv NCCL_GRAPH_REGISTER", variables).out)
    end
  end)

  it("gives each of torchrun's ranks a fake device", function()
    if not io.open(shell.BUILD .. "/lib/moonpool/fake_cuda/libcuda.so.1") then return pending("needs cuda.h") end
    local result = run("--fake 1.5GiB sh -c 'printenv MOONPOOL_FAKE_BYTES MOONPOOL_FAKE_DEVICES' --nproc_per_node=4")
    assert.equal("1610612736\n4\n", result.out)
    assert.matches("weights is made up", result.err)
  end)

  it("leaves a script's own flags alone", function()
    shell.must(("ln -s /bin/true '%s/my job/python'"):format(folder))
    for _, words in ipairs({ "-u train.py -I", "-m train -E", "- -S", "-W -I train.py" }) do
      assert.equal(0, run("./python " .. words).status)
    end
  end)

  for words, message in pairs({
    [""] = "run takes COMMAND...",
    ["--policy compcat touch ran"] = 'did you mean "compact"',
    ["--policy job.lua:evry=1 touch ran"] = "job.lua",
    ["--fake 24 touch ran"] = "too small for a card",
    ["--fake big touch ran"] = "is not a size",
    ["no-such-program"] = "no-such-program: No such file",
    ['python3 -uI -c \'open("ran", "w")\''] = "with -uI, Python would not load moonpool",
    ['python3 -Wignore -uX dev -E -c \'open("ran", "w")\''] = "with -E, Python would not load moonpool",
  }) do
    it(("refuses `%s` and starts nothing"):format(words), function()
      local result = run(words)
      assert.equal(2, result.status)
      assert.matches(message, result.err, 1, true)
      assert.is_nil((io.open(folder .. "/my job/ran")))
    end)
  end
end)

describe("keys of PYTORCH_ALLOC_CONF", function()
  local CONF = "max_split_size_mb:64, roundup_power2_divisions:[256:1,>:4],expandable_segments:True"

  it("that the policy ignores are named on one line", function()
    local log = spec.device({ env = { PYTORCH_ALLOC_CONF = CONF } }):log()
    assert.same({ "PYTORCH_ALLOC_CONF: the policy ignores max_split_size_mb, roundup_power2_divisions" }, log)
  end)

  it("are not named if a layer takes them, or by any rank but a machine's first", function()
    assert.same({}, spec.device({ policy = "pytorch", env = { PYTORCH_ALLOC_CONF = CONF } }):log())
    assert.same({}, spec.device({ env = { PYTORCH_ALLOC_CONF = CONF, LOCAL_RANK = "3" } }):log())
  end)
end)

-- Runs the examples in the README and under docs. Those that need PyTorch run in bindings/python/tests/manual.

local shell = require("spec.support.shell")
local tutorial = require("spec.support.tutorial")

local function examples(language)
  local found = {}
  for path in shell.must("ls README.md docs/*.md"):gmatch("[^\n]+") do
    for label, text in shell.read(path):gmatch("\n```(%w*)\n(.-\n)```") do
      found[#found + 1] = (label == language or not language) and { path = path, text = text, label = label } or nil
    end
  end
  assert(found[1], "the manual has no such example")
  return found
end

-- To the REPL's example, from what Python's pickle module reads in format1.pickle. Four blocks are live at the end. The
-- peak is of four others, side by side in one mapping. Only the 22nd event allocates 100 MiB or more.
local MiB = 2 ^ 20
local LIVE, PEAK = (20 + 20 + 110) * MiB + 1000, (60 + 20 + 60 + 20) * MiB
local ANSWERS = table.concat({
  "size\tcount\tsite\n",
  ("%d\t4\t(no stack)\n"):format(LIVE),
  "device\taddress\tsize\tlive\tpending\tidle\tstream\tpool\tblocks\tmapped\n",
  ("0\t35184372088832\t%d\t%d\t0\t0\t0\t0\t(4 items)\ttrue\n"):format(PEAK, PEAK),
  "index\taction\tdevice\taddress\tsize\tstream\ttime_us\tsite\n",
  ("22\talloc\t0\t35188698513408\t%d\t0\t1798192796131388\t(no stack)\n"):format(110 * MiB),
})

local NEEDS_PYTORCH = { run = true, fit = true, doctor = true }

describe("the manual", function()
  local folder
  before_each(function()
    folder = shell.folder()
    shell.must(("mkdir -p %s/my_run/torch_traces"):format(folder))
    local ranks = "my_run/torch_traces/rank0_oom_snapshot my_run/torch_traces/rank1_oom_snapshot"
    for name in ("job step100 step200 " .. ranks):gmatch("%S+") do
      shell.write(("%s/%s.pickle"):format(folder, name), shell.read("spec/data/format1.pickle"))
    end
    shell.write(folder .. "/job.lua", tutorial.files()["job.lua"])
  end)
  after_each(function()
    shell.remove(folder)
  end)

  local function run(script)
    local prelude = "set -e; cd %s; export PATH=%s/bin:$PATH MOONPOOL_SOCKETS=$PWD/sockets; "
    local result = shell.run(prelude:format(folder, shell.BUILD) .. script)
    assert.equal(0, result.status, script .. "\n" .. result.err)
    return result.out
  end

  -- The job ends when the script does, since its input closes.
  local function beside_a_job(command)
    local start = "mkfifo in out; %s/spec/live_job run <in >out & exec 3>in; read pid <out; rm in out; "
    return start:format(shell.BUILD) .. command:gsub("4711", "$pid") .. "; exec 3>&-; wait $!"
  end

  it("has examples only in languages that are run, and output as text", function()
    for _, example in ipairs(examples()) do
      assert.is_truthy(
        ({ lua = true, sh = true, python = true, c = true, text = true, [""] = true })[example.label],
        example.path
      )
    end
  end)

  it("has a tutorial whose steps print what it shows, from a spec that fails to one that passes", function()
    shell.must(("rm %s/job.lua; cp docs/demo/gpt2.pickle.gz %s"):format(folder, folder))
    assert.same({ "check 0", "spec 1", "spec 0", "replay 0" }, tutorial.follow(folder, shell.BUILD .. "/bin"))
  end)

  it("has policies that pass the check, a spec that passes, and questions that get answers", function()
    local asked = false
    for _, example in ipairs(examples("lua")) do
      shell.write(folder .. "/example.lua", example.text)
      if example.text:find("return mp.policy") then
        run("moonpool check ./example.lua")
        if example.text:find("mistakes =") then shell.write(folder .. "/team.lua", example.text) end
      elseif example.path == tutorial.PATH then
        assert.equal(tutorial.files()["job_spec.lua"], example.text) -- It runs with the tutorial's steps.
      elseif example.text:find("describe%(") then
        shell.write(folder .. "/job.lua", shell.read("docs/demo/keep_big_blocks.lua"))
        assert.matches(" 0 failures / 0 errors", run("luajit $(command -v busted) example.lua"))
        assert.matches(" 0 failures / 0 errors", run("moonpool spec example.lua"))
      else
        assert.equal(ANSWERS, run("moonpool repl job.pickle <example.lua"))
        asked = true
      end
    end
    assert.is_true(asked)
  end)

  it("names policies as they can be named", function()
    for _, example in ipairs(examples("")) do
      for line in example.text:gmatch("[^\n]+") do
        run("moonpool check " .. shell.quote(line))
      end
    end
  end)

  it("has commands that work, and make targets that exist", function()
    local rules, seen = shell.run("make -pq FORCE").out, {}
    for _, example in ipairs(examples("sh")) do
      for line in example.text:gsub(" +#[^\n]*", ""):gmatch("[^\n]+") do
        if line:find("^moonpool ") and not NEEDS_PYTORCH[line:match("^moonpool (%S+)")] and not seen[line] then
          run("rm -f tuned.lua; " .. (line:find("4711") and beside_a_job(line) or line))
        elseif line:find("^make ") then
          assert.is_truthy(rules:find("\n" .. line:gsub(" %u+=%S+", ""):match("^make (%S+)") .. ":", 1, true), line)
        end
        seen[line] = true
      end
    end
  end)

  it("has C that compiles", function()
    for _, example in ipairs(examples("c")) do
      local source = "#include <moonpool.h>\nvoid f(moonpool *allocator, int device, uint64_t pool) {\n%s}\n"
      local path = shell.write(folder .. "/example.c", source:format(example.text))
      assert.equal("", shell.run("cc -fsyntax-only -Wall -Icore/include " .. path).err)
    end
  end)

  it("has no broken link", function()
    for path in shell.must("ls README.md docs/*.md"):gmatch("[^\n]+") do
      for target, anchor in shell.read(path):gmatch("%]%(([^):#]*)#?([^):]*)%)") do
        local text, headings = shell.read(target == "" and path or path:gsub("[^/]*$", "") .. target), { [""] = true }
        for heading in text:gmatch("\n#+ ([^\n]+)") do
          headings[heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-")] = true
        end
        assert.is_true(headings[anchor], ("%s: %s#%s"):format(path, target, anchor))
      end
    end
  end)

  it("keeps what comes from the schema up to date; if not, run make docs", function()
    assert.equal(shell.must("luajit docs/generate.lua reference"), shell.read("docs/hooks.md"))
    assert.equal(shell.must("luajit docs/generate.lua annotations"), shell.read("lua/moonpool/policy/types.lua"))
  end)
end)

-- plant.lua FOLDER [WORD]: plants each of mutants.lua in a copy of the tree there, and says what catches it first.

local mutants = require("spec.stress.mutants")
local shell = require("spec.support.shell")

local folder, word = assert(arg[1]), arg[2] or ""

local SKIPPED = 77
local PLAIN = "CFLAGS=-O1"
local TSAN = "BUILD=tsan CFLAGS='-O1 -g1 -fsanitize=thread'"
local UNDER_TSAN = "env TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0 $(setarch -R echo setarch -R 2>/dev/null) "

local function run(command)
  return shell.run(("cd %s && %s"):format(shell.quote(folder), command))
end

-- A fault that does not compile has shown nothing.
local function make(flags, target)
  local result = run(("make -s CUDA_HOME=/nonexistent %s %s"):format(flags, target))
  assert(result.status == 0, result.err)
end

-- These give nil, or what went wrong.
local function try(command)
  local result = run("timeout 100 " .. command)
  if result.status == 0 or result.status == SKIPPED then return nil end
  if result.status == 124 then return "it hangs" end
  return result.err:match("SUMMARY: ([^\n]+)")
    or result.err:gsub("moonpool: GPU[^\n]*", ""):match("[^\n]+")
    or "status " .. result.status
end

local function try_cases(flags, program, prefix)
  make(flags, program)
  for sentence in assert(run(prefix .. program).out:match(".+")):gmatch("[^\n]+") do
    local problem = try(("%s%s %s"):format(prefix, program, shell.quote(sentence)))
    if problem then return ('"%s": %s'):format(sentence, problem) end
  end
end

-- All are part of `make test` or `make sanitize`. The quickest come first.
local CATCHERS = {
  {
    "the model",
    function()
      make(PLAIN, "build/spec/model")
      return try("build/spec/model 0 $((2 * $(build/spec/model | wc -l))) 1000")
    end,
  },
  {
    "a spec of pages or streams",
    function()
      make(PLAIN, "all")
      local library = "MOONPOOL_LIBRARY=$PWD/build/lib/libmoonpool.so"
      local specs = "spec/core/alloc/pressure_spec.lua spec/core/alloc/mapping_spec.lua"
      local result = run(library .. " timeout 100 luajit $(command -v busted) -o TAP " .. specs)
      return result.status ~= 0 and (result.out:match("not ok %d+ %- ([^\n]+)") or "status " .. result.status) or nil
    end,
  },
  { "a case in C", try_cases, PLAIN, "build/spec/core_cases", "" },
  { "TSan", try_cases, TSAN, "tsan/spec/process_cases", UNDER_TSAN },
  { "the sweep", try_cases, PLAIN, "build/spec/sweep_cases", "" },
}

local function catch()
  for _, catcher in ipairs(CATCHERS) do
    local problem = catcher[2](unpack(catcher, 3))
    if problem then return ("%s: %s"):format(catcher[1], problem:sub(1, 200)) end
  end
end

shell.must(
  ("mkdir -p %s && cp -R Makefile bindings core docs lua policies spec %s"):format(
    shell.quote(folder),
    shell.quote(folder)
  )
)
local problem = catch()
assert(not problem, "the tests fail with no fault planted, in " .. tostring(problem))

local caught, survived = 0, 0
for _, mutant in ipairs(mutants) do
  if mutant.name:find(word, 1, true) then
    local source, copy = shell.read(mutant.path), folder .. "/" .. mutant.path
    local first, last = assert(source:find(mutant.old, 1, true))
    shell.write(copy, source:sub(1, first - 1) .. mutant.new .. source:sub(last + 1))
    local verdict = catch()
    shell.write(copy, source)
    print(("%s (%s)\n  %s"):format(mutant.name, mutant.path, verdict and "caught by " .. verdict or "SURVIVED"))
    io.stdout:flush()
    caught, survived = caught + (verdict and 1 or 0), survived + (verdict and 0 or 1)
  end
end
print(("%d caught, %d survived"):format(caught, survived))
os.exit(caught > 0 and survived == 0 and 0 or 1)

-- Runs the cases that are written in C, each in a process of its own.

local shell = require("spec.support.shell")

local SKIPPED = 77

local function cases(title, environment, program)
  describe(title, function()
    if not io.open(program) then return pending("needs the CUDA Toolkit's cuda.h") end
    for sentence in shell.must(environment .. program):gmatch("[^\n]+") do
      it(sentence, function()
        local result = shell.run(("%s%s %s"):format(environment, program, shell.quote(sentence)))
        if result.status == SKIPPED then return pending(result.err) end
        assert.equal(0, result.status, result.err)
      end)
    end
  end)
end

cases("in C,", "", shell.BUILD .. "/spec/core_cases")
cases("in the fault sweep,", "", shell.BUILD .. "/spec/sweep_cases")
cases("in the process's own allocator,", "", shell.BUILD .. "/spec/process_cases")
for _, policy in ipairs({ "default", "pytorch" }) do
  local environment = "LD_LIBRARY_PATH=%s/lib/moonpool/fake_cuda MOONPOOL_FAKE_DEVICES=2 MOONPOOL_POLICY=%s "
  local title = ("on the CUDA back end under %s,"):format(policy)
  cases(title, environment:format(shell.BUILD, policy), shell.BUILD .. "/spec/cuda_cases")
end
cases(
  "on the fake CUDA,",
  ("LD_LIBRARY_PATH=%s/lib/moonpool/fake_cuda MOONPOOL_FAKE_DEVICES=2 "):format(shell.BUILD),
  shell.BUILD .. "/spec/fake_cuda_cases"
)

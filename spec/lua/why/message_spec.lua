local snapshot = require("moonpool.snapshot")
local shell = require("spec.support.shell")
local spec = require("moonpool.spec")
local MiB = spec.MiB

describe("an OOM's message", function()
  -- Each step keeps 20 MiB, and the fifth asks for 40 MiB.
  local function leak(options)
    options.capacity = "100MiB"
    local gpu = spec.device(options)
    for _ = 1, 4 do
      gpu:alloc("20MiB")
      gpu:step()
    end
    return gpu, select(2, gpu:try_alloc("40MiB"))
  end

  local ENDING = "The cause is live memory: the job needs at least 20.00 MiB more. It ran out in step 5; what "
    .. "stays live between steps has grown by 60.00 MiB since step 1."

  it("has the pattern of the steps, which a later snapshot keeps", function()
    local gpu, message = leak({})
    assert.equal(ENDING, message:sub(-#ENDING))
    gpu:step()
    local folder = shell.folder()
    assert(gpu.machine:save_snapshot(folder .. "/a.pickle"))
    local oom = snapshot.open(folder .. "/a.pickle").tree.moonpool.devices[1].last_oom
    shell.remove(folder)
    assert.same({ 4, "growth", 60 * MiB, 40 * MiB }, { oom.step, oom.pattern, oom.growth, oom.swing })
    assert.is_nil(oom.findings)
  end)

  for what, body in pairs({
    ["raises an error"] = 'error("no")',
    ["never returns"] = "while true do end",
    ["fills its memory"] = "while true do kept[#kept + 1] = ('x'):rep(2 ^ 20) .. #kept end",
    ["replaces the functions of strings"] = "string.format, table.concat = nil, nil",
  }) do
    it("is whole under a policy that " .. what, function()
      local source = "local kept = {} local function hook() %s end return { oom = hook, on_oom = hook }"
      local _, message = leak({ source = source:format(body), allow_faults = true })
      assert.equal(ENDING, message:sub(-#ENDING))
    end)
  end
end)

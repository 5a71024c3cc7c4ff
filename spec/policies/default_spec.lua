local spec = require("moonpool.spec")

local function pages_for(gpu, amount)
  local before = gpu.machine:read_fake(0).calls.page_create
  gpu:alloc(amount)
  return gpu.machine:read_fake(0).calls.page_create - before
end

describe("default's pages", function()
  it("are a 2,560th of the card, from 2 to 20 MiB", function()
    for gib, page_mib in pairs({ [1] = 2, [8] = 4, [16] = 6, [24] = 10, [80] = 20, [180] = 20 }) do
      assert.equal(600 / page_mib, pages_for(spec.device({ capacity = gib * spec.GiB }), "600MiB"))
    end
  end)

  it("follow a limit as they do a card", function()
    assert.equal(600 / 4, pages_for(spec.device({ policy = "budget:limit=8GiB" }), "600MiB"))
  end)

  it("follow what other processes leave of a card", function()
    local gpu = spec.device({ capacity = "80GiB" })
    gpu:set_foreign("72GiB")
    assert.equal(600 / 4, pages_for(gpu, "600MiB"))
  end)

  it("have the size that `page` gives, on any card", function()
    assert.equal(600 / 40, pages_for(spec.device({ policy = "default:page=40MiB", capacity = "8GiB" }), "600MiB"))
  end)

  it("are large again after the cache is emptied, unless the job has filled half the card", function()
    for peak, page_mib in pairs({ ["3GiB"] = 20, ["5GiB"] = 4 }) do
      local gpu = spec.device({ capacity = "8GiB" })
      gpu:free(gpu:alloc(peak))
      gpu:empty_cache()
      assert.equal(600 / page_mib, pages_for(gpu, "600MiB"))
    end
  end)
end)

-- on_host: keeps what the job has tagged in host memory from the start. For an optimiser's state, which its first step
-- makes: `with moonpool.tag("optimizer" if step == 0 else None): optimizer.step()`. Kernels reach it over the bus.

local mp = require("moonpool")

local options = mp.options({ tag = "optimizer", budget = { type = "size" } })

return mp.policy({
  name = "on_host",
  host_budget = options.budget,

  split = function(request)
    if request.tag == options.tag then return { place = "host" } end
  end,
})

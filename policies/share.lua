-- share: jobs on one card give each other the memory that they are not using. With share:wait=SECONDS, a job that is
-- still short also waits that long for a neighbour's peak to pass.

local mp = require("moonpool")

local options = mp.options({ wait = { default = 0, min = 0, max = 1e6 } })

local MARGIN = 256 * mp.MiB -- for what CUDA and its libraries allocate in the asker

return mp.policy({
  name = "share",
  ask_wait = options.wait,

  -- The job's own cache goes first, if that is enough. But an ask costs far less than collecting Python's garbage,
  -- or a spill.
  oom = function(oom)
    local has_own = oom.pending + oom.releasable + oom.borrowable >= oom.shortfall
      and oom.tried.release + oom.tried.host == 0
    if oom.attempt > 1 and oom.tried.ask == 0 and oom.refused_by == "device" and (oom.capturing or not has_own) then
      return "ask"
    end
  end,

  -- A job that is growing would ask for each tensor, so it gets at least half of the cache.
  give = function(ask)
    local lacking, regions = ask.bytes - ask.releasable - ask.pending, {}
    for _, region in ipairs(ask.offered) do
      if lacking > 0 then
        regions[#regions + 1], lacking = region.name, lacking - region.size
      end
    end
    return { trim = math.max(ask.bytes + MARGIN, ask.releasable / 2), sleep = regions }
  end,
})

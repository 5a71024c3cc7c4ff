-- help() at the prompt. A spec runs each of its examples.

local HELP = [[
Ask the snapshot
  snap:blocks():where{ state = "live" }:by_site():top(10)     -- what holds the memory
  snap:blocks():where{ site = "train.py", size = "> 1MiB" }   -- any frame of the stack may match
  snap:segments():top(5, "idle")                              -- also :streams() and :pools()
  snap:events():where{ action = "alloc" }:last(5)
  snap:peak():blocks():by("state")                            -- as it was at the peak
  snap:at(2):segments():sum("size")                           -- or just after any event
  block = snap:blocks():top(1)[1]
  snap:owner(block.address + 100)                             -- the block that has an address
  snap:former_tenants(block)                                  -- what its bytes last held
  stack(block)
Where they apply, blocks have host_bytes, region and asleep too. snap:pinned() lists pinned host memory.
Lists have :where, :by, :by_site, :top, :first, :last, :count and :sum. Tab completes names and fields.

Look again
  refresh()                                                   -- the old one becomes `previous`
  diff()                                                      -- growth by site; or diff(open("old.pickle"))
  watch("snap:segments():sum()", 0.5, 2)                      -- seconds, and how often; or until Ctrl-C

Explain and keep
  why()
  summary()
  replay("pytorch", "80GiB")                                  -- the trace under another policy
  save("now.pickle")                                          -- a second argument of true replaces it
  report("plots")                                             -- the same

Change a live job
  trim("2GiB")                                                -- gives idle memory back; by default all
  limit("70GiB")                                              -- math.huge lifts it; a device may follow
  reload("default")                                           -- or ./job.lua; by default, its own again
While the job uses none of a region, sleep(NAME) gives its pages back, and wake(NAME) restores them.
]]

---@return string
return function()
  return HELP
end

-- For a server that shares its card with batch jobs. It takes what it needs, and gives only once it has been quiet.
local mp = require("moonpool")

local options = mp.options({ quiet = 30 }) -- seconds
local allocations, since = {}, {}

return mp.policy({
  use = { mp.use("share:wait=10") },
  give = function(ask)
    if ask.allocations ~= allocations[ask.device] then
      allocations[ask.device], since[ask.device] = ask.allocations, ask.clock
    end
    if ask.clock - since[ask.device] < options.quiet then return "refuse" end
  end,
})

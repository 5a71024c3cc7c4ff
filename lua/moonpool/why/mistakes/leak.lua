-- Something is kept from step to step.

local signs = require("moonpool.why.signs")
local size = require("moonpool.size")

---@type moonpool.Mistake
return {
  change = "leak",
  is_final = true, -- All else only puts the OOM off.
  sign = function(d)
    return d.trend
      and d.trend.pattern == "growth"
      and { growth = d.trend.growth, site = signs.largest_site(d, "other", true) }
  end,
  saves = function(_, found)
    return found.growth
  end,
  words = function(saved, found)
    local site = found.site
    local place = site and (", most of all %s from %s"):format(size.counted(site.count, "block"), site.site) or ""
    local advice = "Let go of what is kept from step to step: that saves %s%s. Keep loss.item(), or a copy on the CPU."
    return advice:format(saved, place)
  end,
}

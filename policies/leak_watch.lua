-- leak_watch: logs the call sites whose live bytes keep rising, by steps, or in a server by seconds. Use it when memory
-- climbs and you do not know what holds it. A site that goes on rising is logged again each time its rise has doubled.

local mp = require("moonpool")

local options = mp.options({
  every = { type = "integer", min = 1 }, -- steps between looks: 1, unless `seconds` is given
  seconds = { type = "number", min = 0.01, max = 1e6 }, -- between looks
  rises = { type = "integer", default = 5, min = 1 }, -- to a new high
  min_growth = { type = "size", default = 0 }, -- over those rises
})

if options.every and options.seconds then error("give every or seconds, and not both") end

---A site's present rise. It outlasts a flat look or a dip, and ends when half of it has been given back.
---@class moonpool.Rise
---@field since number The step or the clock at which it began.
---@field from integer
---@field top integer
---@field bar number What counts as a new high. Earlier rises leave it raised, so that noise is not taken for a leak.
---@field rises integer
---@field said integer

---By device and site.
---@type table<integer, table<string, moonpool.Rise>>
local watched = {}

local FORGETTING = 1 / 16 -- of the way from the bar to the size, at each look

---A leak may be one scalar a step.
---@param bytes integer
---@return string
local function amount(bytes)
  if bytes < mp.KiB then return ("%d B"):format(bytes) end
  return bytes < mp.MiB and ("%.2f KiB"):format(bytes / mp.KiB) or ("%.2f MiB"):format(bytes / mp.MiB)
end

---@param rise moonpool.Rise?
---@param size integer
---@param now number
---@return moonpool.Rise
local function follow(rise, size, now)
  if not rise or size - rise.from <= (rise.top - rise.from) / 2 and size <= rise.top then
    local bar = rise and math.floor(rise.bar - (rise.bar - size) * FORGETTING) or size
    return { since = now, from = size, top = size, bar = bar, rises = 0, said = 0 }
  end
  if size > rise.bar then
    rise.bar, rise.rises = size, rise.rises + 1
  elseif rise.bar > rise.top then
    rise.bar = math.max(size, rise.top, math.floor(rise.bar - (rise.bar - size) * FORGETTING))
  end
  rise.top = math.max(rise.top, size)
  return rise
end

---@param device integer
---@param now number
local function look(device, now)
  local before, after = watched[device] or {}, {}
  for _, site in ipairs(mp.sites(device)) do
    local rise = follow(before[site.site], site.size, now)
    after[site.site] = rise
    local growth = site.size - rise.from
    if rise.rises >= options.rises and growth >= math.max(options.min_growth, 2 * rise.said) then
      rise.said = growth
      local span = options.seconds and ("in %.1f s"):format(now - rise.since) or ("since step %d"):format(rise.since)
      local line = "device %d may be leaking: %s has grown by %s %s, to %s in %d blocks"
      mp.log(line:format(device, site.site, amount(growth), span, amount(site.size), site.count))
    end
  end
  for site, rise in pairs(before) do
    if not after[site] and rise.bar > 0 then after[site] = follow(rise, 0, now) end
  end
  watched[device] = after
end

---@param run moonpool.Run
local function look_at_all(run)
  for _, device in ipairs(run.devices) do
    look(device, options.seconds and run.clock or run.step)
  end
end

if options.seconds then return mp.policy({ name = "leak_watch", tick = options.seconds, on_tick = look_at_all }) end

return mp.policy({
  name = "leak_watch",

  on_step = function(run)
    if run.step % (options.every or 1) == 0 then look_at_all(run) end
  end,

  on_exit = function(run)
    if run.step == 0 and run.devices[1] then
      mp.log("leak_watch: no step has ended. In a server, give it seconds=N.")
    end
  end,
})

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

---A site's size may swing with what is in flight, so it is followed at several scales: at each look, by the least of
---every 4 looks, of every 16, and so on. A rise is a new high, and lasts until a fall. A flat look does not end it.
---@class moonpool.Trend
---@field since number The step or the clock at which the present rise began.
---@field from integer
---@field last integer
---@field high integer ever
---@field rises integer
---@field least integer Of the sizes that it has gathered for the next scale.
---@field gathered integer
---@field coarser moonpool.Trend?

---By device and site.
---@type table<integer, table<string, {trend: moonpool.Trend?, said: integer, absences: integer}>>
local watched = {}

local SCALES, LOOKS_PER_SCALE, MOST_ABSENCES = 6, 4, 64

---A leak may be one scalar a step.
---@param bytes integer
---@return string
local function amount(bytes)
  if bytes < mp.KiB then return ("%d B"):format(bytes) end
  return bytes < mp.MiB and ("%.2f KiB"):format(bytes / mp.KiB) or ("%.2f MiB"):format(bytes / mp.MiB)
end

---@param trend moonpool.Trend?
---@param size integer
---@param now number
---@param scale integer
---@return moonpool.Trend
local function follow(trend, size, now, scale)
  trend = trend or { since = now, from = size, last = size, high = size, rises = 0, least = size, gathered = 0 }
  if size > trend.high then
    trend.high, trend.rises = size, trend.rises + 1
  elseif size < trend.last or trend.rises == 0 then
    trend.since, trend.from, trend.rises = now, size, 0
  end
  trend.last, trend.least = size, trend.gathered == 0 and size or math.min(trend.least, size)
  trend.gathered = (trend.gathered + 1) % LOOKS_PER_SCALE
  if trend.gathered == 0 and scale < SCALES then trend.coarser = follow(trend.coarser, trend.least, now, scale + 1) end
  return trend
end

---@param device integer
---@param now number
local function look(device, now)
  local before, after = watched[device] or {}, {}
  for _, site in ipairs(mp.sites(device)) do
    local record = before[site.site] or { said = 0, absences = 0 }
    after[site.site], record.absences, record.trend = record, 0, follow(record.trend, site.size, now, 1)
    ---@type moonpool.Trend?
    local trend = record.trend
    while trend do
      local growth = trend.last - trend.from
      if trend.rises >= options.rises and growth >= math.max(options.min_growth, 2 * record.said) then
        record.said = growth
        local span = options.seconds and ("in %.1f s"):format(now - trend.since)
          or ("since step %d"):format(trend.since)
        local line = "device %d may be leaking: %s has grown by %s %s, to %s in %d blocks"
        mp.log(line:format(device, site.site, amount(growth), span, amount(site.size), site.count))
      end
      trend = trend.coarser
    end
  end
  for site, record in pairs(before) do
    if not after[site] and record.absences < MOST_ABSENCES then
      after[site], record.absences, record.trend = record, record.absences + 1, follow(record.trend, 0, now, 1)
    end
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

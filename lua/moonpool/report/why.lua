-- `why` as text, and as data.

local advice = require("moonpool.report.advice")
local diagnosis = require("moonpool.report.diagnosis")
local grid = require("moonpool.grid")
local json = require("moonpool.json")
local size = require("moonpool.size")
local stacks = require("moonpool.snapshot.stacks")

local why = {}

local LISTED, BAR_WIDTH = 8, 30

---Another policy, and whether the request fitted when the job was replayed under it.
---@class moonpool.Cure
---@field policy string
---@field fits boolean
---@field advice string?

---The parts, with what is free and what others hold. They add up to the card.
---@param d moonpool.Diagnosis
---@return {name: string, label: string, bytes: integer?}[]
function why.parts(d)
  local rows = {}
  for index, name in ipairs(diagnosis.PARTS) do
    rows[index] = { name = name, label = advice.LABELS[name], bytes = d.parts[name] }
  end
  if d.request then
    rows[#rows + 1] = { name = "free", label = "free", bytes = d.free }
    rows[#rows + 1] = { name = "foreign", label = "held by others", bytes = d.foreign }
  end
  return rows
end

---@param d moonpool.Diagnosis
---@param width integer?
---@return string
local function parts_table(d, width)
  local rows, whole = {}, math.max(1, d.reserved + (d.free or 0) + (d.foreign or 0))
  for index, part in ipairs(why.parts(d)) do
    rows[index] = { "", part.label, part.bytes and size.format(part.bytes) or "unknown", "" }
  end
  local total = d.request and d.capacity or not d.request and d.reserved
  rows[#rows + 1] = { "", d.request and "the card" or "reserved", total and size.format(total) or "unknown" }
  local bar_width = width and math.min(BAR_WIDTH, grid.room_beside(rows, width)) or BAR_WIDTH
  for index, part in ipairs(why.parts(d)) do
    rows[index][4] = bar_width > 0 and ("#"):rep(math.floor((part.bytes or 0) / whole * bar_width + 0.5)) or nil
  end
  return grid.format(rows, "llrl", width)
end

---@param sites moonpool.Site[]
---@param most integer
---@param width integer?
---@return string
function why.sites_table(sites, most, width)
  local rows, rest = {}, 0
  for index, site in ipairs(sites) do
    if index <= most then
      rows[index] = { "", size.format(site.size), size.counted(site.count, "block"), site.site }
    else
      rest = rest + site.size
    end
  end
  if #sites > most then rows[most + 1] = { "", size.format(rest), "", ("%d more sites"):format(#sites - most) } end
  return grid.format(rows, "lrrl", width)
end

---@param d moonpool.Diagnosis
---@param add fun(title: string, body: string?)
---@param width integer?
local function add_holders(d, add, width)
  local rows = {}
  for index, pool in ipairs(d.pools) do
    rows[index] =
      { "", ("pool %.0f"):format(pool.pool), size.format(pool.live), "live", size.format(pool.idle), "idle" }
  end
  if rows[1] then add("Private pools", grid.format(rows, "llr", width)) end
  if d.sites[1] then add("Call sites that hold the most", why.sites_table(d.sites, LISTED, width)) end
  rows = {}
  for index = 1, math.min(#d.pins, LISTED) do
    local pin = d.pins[index]
    rows[index] = { "", size.format(pin.held), "pins", size.format(pin.size), pin.site }
  end
  if rows[1] then add("Small blocks that pin large segments", grid.format(rows, "lrlrl", width)) end
end

---@param d moonpool.Diagnosis
---@param cures moonpool.Cure[]?
---@return string[]
local function actions(d, cures)
  local list, failed = {}, {}
  for _, cure in ipairs(cures or {}) do
    table.insert(cure.fits and list or failed, cure.advice or cure.policy)
  end
  for _, action in ipairs(advice.actions(d)) do
    list[#list + 1] = action
  end
  if failed[1] then list[#list + 1] = ("A replay fails too under %s."):format(table.concat(failed, " and under ")) end
  return list
end

---@param sentences string[]
---@param width integer?
---@return string
local function bullets(sentences, width)
  local lines = {}
  for index, sentence in ipairs(sentences) do
    lines[index] = "  - " .. grid.wrap(sentence, "    ", width)
  end
  return table.concat(lines, "\n")
end

---@param d moonpool.Diagnosis
---@param cures moonpool.Cure[]?
---@param width integer?
---@return string
function why.text(d, cures, width)
  local sections = { advice.headline(d) .. (d.request and "\n" .. grid.wrap(advice.verdict(d) or "", "", width) or "") }

  ---@param title string
  ---@param body string?
  local function add(title, body)
    sections[#sections + 1] = title .. "\n" .. body
  end

  local site = d.request and stacks.site(d.request.frames)
  if site and site ~= stacks.NONE then add("The request", "  " .. site) end
  add("Memory at that moment", parts_table(d, width))
  if d.request then add("What to do", bullets(actions(d, cures), width)) end
  add_holders(d, add, width)
  if d.unknown[1] then add("Unknown", bullets(d.unknown, width)) end
  return table.concat(sections, "\n\n") .. "\n"
end

---@param snap moonpool.Snapshot
---@return string
function why.of(snap)
  return why.text(diagnosis.of(snap))
end

---@param sites moonpool.Site[]
---@param most integer
---@return table[]
function why.sites_data(sites, most)
  local list = {}
  for index = 1, math.min(#sites, most) do
    local site = sites[index]
    list[index] = { site = site.site, bytes = site.size, blocks = site.count, stack = stacks.lines(site.frames) }
  end
  return list
end

---For JSON.
---@param d moonpool.Diagnosis
---@param cures moonpool.Cure[]?
---@return table
function why.data(d, cures)
  local data = {
    cause = d.cause,
    device = d.device,
    event = d.index,
    request_bytes = d.request and d.request.size or json.null,
    reserved_bytes = d.reserved,
    capacity_bytes = d.capacity or json.null,
    limit_bytes = d.limit or json.null,
    shortfall_bytes = d.shortfall or json.null,
    parts = { free_bytes = json.null, foreign_bytes = json.null },
    sites = why.sites_data(d.sites, LISTED),
    kinds = d.kinds,
    kinds_inferred = d.inferred,
    step = d.step or json.null,
    pattern = d.trend and d.trend.pattern or json.null,
    pins = {},
    pools = {},
    cures = {},
    advice = d.request and actions(d, cures) or {},
    unknown = d.unknown,
  }
  for _, part in ipairs(why.parts(d)) do
    data.parts[part.name .. "_bytes"] = part.bytes or json.null
  end
  for index = 1, math.min(#d.pins, LISTED) do
    local pin = d.pins[index]
    data.pins[index] = { address = pin.segment.address, segment_bytes = pin.size, live_bytes = pin.held }
    data.pins[index].site = pin.site
  end
  for index, pool in ipairs(d.pools) do
    data.pools[index] = { pool = pool.pool, live_bytes = pool.live, idle_bytes = pool.idle }
  end
  for _, cure in ipairs(cures or {}) do
    data.cures[#data.cures + 1] = cure.fits and cure.policy or nil
  end
  return data
end

return why

-- `why` as text, and as data.

local advice = require("moonpool.why.advice")
local grid = require("moonpool.grid")
local holders = require("moonpool.why.holders")
local json = require("moonpool.json")
local kinds = require("moonpool.why.kinds")
local owners = require("moonpool.why.owners")
local parts = require("moonpool.why.parts")
local plan = require("moonpool.why.plan")
local size = require("moonpool.size")
local spill = require("moonpool.why.spill")
local stacks = require("moonpool.snapshot.stacks")

local why = {}

local LISTED, LISTED_OWNERS, BAR_WIDTH = 8, 5, 30

---@param d moonpool.Diagnosis
---@param width integer?
---@return string
local function parts_table(d, width)
  local shown, rows, whole = parts.listed(d), {}, math.max(1, d.reserved + (d.free or 0) + (d.foreign or 0))
  local held = kinds.listed(d.kinds)
  for index, kind in ipairs(held) do
    table.insert(shown, 1 + index, { label = "  " .. kind.label, bytes = kind.bytes })
  end
  if d.host_live > 0 and held[1] then
    table.insert(shown, 2 + #held, { label = "  less what is in host memory", bytes = d.host_live })
  end
  for index, part in ipairs(shown) do
    rows[index] = { "", part.label, part.bytes and size.format(part.bytes) or "unknown", "" }
  end
  local total = d.request and d.capacity or not d.request and d.reserved
  rows[#rows + 1] = { "", d.request and "the card" or "reserved", total and size.format(total) or "unknown" }
  local bar_width = width and math.min(BAR_WIDTH, grid.room_beside(rows, width)) or BAR_WIDTH
  for index, part in ipairs(shown) do
    rows[index][4] = bar_width > 0 and ("#"):rep(math.floor(math.min(1, (part.bytes or 0) / whole) * bar_width + 0.5))
      or nil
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
---@return {title: string, rows: string[][]}[] tables Each row is a size, a name and a remark.
function why.owners(d)
  local tables = {}
  for _, by in ipairs({ "labels", "modules", "packages" }) do
    local list, rows = owners.of(d.holders, by), {}
    for index = 1, math.min(#list, LISTED_OWNERS) do
      local owner = list[index]
      local remark = by == "modules" and "mostly " .. kinds.LABELS[owner.kind] or "mostly from " .. owner.site
      rows[index] = { size.format(owner.size), owner.name, remark }
    end
    local title = by:gsub("^%l", string.upper) .. " that hold the most"
    tables[#tables + 1] = rows[by == "packages" and 2 or 1] and { title = title, rows = rows } or nil
  end
  return tables
end

---@param d moonpool.Diagnosis
---@param add fun(title: string, body: string?)
---@param width integer?
local function add_holders(d, add, width)
  for _, group in ipairs(why.owners(d)) do
    for _, row in ipairs(group.rows) do
      table.insert(row, 1, "")
    end
    add(group.title, grid.format(group.rows, "lrll", width))
  end
  local rows = {}
  for index, pool in ipairs(d.pools) do
    rows[index] =
      { "", ("pool %.0f"):format(pool.pool), size.format(pool.live), "live", size.format(pool.idle), "idle" }
  end
  if rows[1] then add("Private pools", grid.format(rows, "llr", width)) end
  if d.host_sites[1] then add("In host memory", why.sites_table(d.host_sites, LISTED, width)) end
  if d.sites[1] then add("Call sites that hold the most", why.sites_table(d.sites, LISTED, width)) end
  rows = {}
  for index = 1, math.min(#d.pins, LISTED) do
    local pin = d.pins[index]
    rows[index] = { "", size.format(pin.held), "pins", size.format(pin.size), pin.site }
  end
  if rows[1] then add("Small blocks that pin large segments", grid.format(rows, "lrlrl", width)) end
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
---@param width integer?
---@return string
function why.text(d, width)
  local opening = { advice.headline(d) }
  for _, paragraph in ipairs({ advice.verdict(d) or false, advice.story(d) }) do
    opening[#opening + 1] = paragraph and grid.wrap(paragraph, "", width) or nil
  end
  local sections = { table.concat(opening, "\n") }

  ---@param title string
  ---@param body string?
  local function add(title, body)
    sections[#sections + 1] = title .. "\n" .. body
  end

  local site, actions = d.request and stacks.site(d.request.frames), advice.actions(d)
  if actions[1] then add("What to do", bullets(actions, width)) end
  if site and site ~= stacks.NONE then add("The request", "  " .. site) end
  add("Memory at that moment", parts_table(d, width))
  local others = holders.sentences(d.card, size.format, #d.card.others)
  if others[1] then add("Held by others", bullets(others, width)) end
  add_holders(d, add, width)
  if d.unknown[1] then add("Unknown", bullets(d.unknown, width)) end
  return table.concat(sections, "\n\n") .. "\n"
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
---@return table
function why.data(d)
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
    needed_bytes = d.plan and d.plan.needed_bytes or json.null,
    need_is_known = d.plan ~= nil and not d.plan.is_bound,
    peak_live_bytes = d.peak_live,
    host_live_bytes = d.host_live,
    asleep_live_bytes = d.asleep_live,
    spill_bytes = spill.bytes(d) or json.null,
    processes = holders.data(d.card, json.null),
    unmatched_process_bytes = d.card.unmatched,
    outside_bytes = d.card.outside > 0 and d.card.outside or json.null,
    share_would_help = advice.would_share_help(d),
    kinds = d.kinds,
    kinds_inferred = d.inferred,
    step = d.step or json.null,
    pattern = d.trend and d.trend.pattern or json.null,
    pins = {},
    pools = {},
    cures = advice.cures(d),
    changes = {},
    advice = advice.actions(d),
    unknown = d.unknown,
  }
  for _, part in ipairs(parts.listed(d)) do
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
  for index, outcome in ipairs(advice.outcomes(d)) do
    local entry = plan.data(d.plan, outcome.changes[1])
    entry.saves_bytes, entry.enough = not outcome.is_rough and outcome.saves_bytes or json.null, outcome.is_enough
    data.changes[index] = entry
  end
  for _, by in ipairs({ "labels", "modules", "packages" }) do
    data[by] = {}
    for index, owner in ipairs(owners.of(d.holders, by)) do
      data[by][index] = { name = owner.name, bytes = owner.size, kind = owner.kind, site = owner.site }
    end
  end
  return data
end

return why

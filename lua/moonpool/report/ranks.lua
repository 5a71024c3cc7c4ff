-- Several ranks' figures side by side, and the rank that stands out.

local grid = require("moonpool.grid")
local json = require("moonpool.json")
local size = require("moonpool.size")
local text = require("moonpool.text")

local ranks = {}

-- A rank is odd if a figure is this far from the others' median, as a share of the most that any reserves.
local ODD_SHARE = 0.02
local STATISTICS = { { "min", "minimum" }, { "median", "median" }, { "mean", "mean" }, { "max", "maximum" } }

---@class moonpool.Rank
---@field path string
---@field rank integer?
---@field figures table<string, integer>
---@field data table All that JSON says of it.
---@field peak_live integer?
---@field note string?

---@param snap moonpool.Snapshot
---@return integer?
function ranks.number(snap)
  local run = snap.tree.moonpool and snap.tree.moonpool.run
  local rank = type(run) == "table" and run.rank or tonumber(snap.path:match("[Rr]ank[_%-]?(%d+)[^/]*$") or "")
  return type(rank) == "number" and rank % 1 == 0 and rank >= 0 and rank < 2 ^ 31 and rank or nil
end

---@param rank moonpool.Rank
---@return string
function ranks.label(rank)
  local path = text.one_line(rank.path)
  return rank.rank and ("rank %d (%s)"):format(rank.rank, path) or path
end

---By rank, where a shell puts 10 before 2. Files that have none stay in their order, at the end.
---@param all moonpool.Rank[]
function ranks.sort(all)
  local places = {}
  for index, rank in ipairs(all) do
    places[rank] = index
  end
  table.sort(all, function(a, b)
    local first, second = a.rank or math.huge, b.rank or math.huge
    return first < second or first == second and places[a] < places[b]
  end)
end

---@param all moonpool.Rank[]
---@param name string? Without one, of the live peaks.
---@param but moonpool.Rank?
---@return number
local function median(all, name, but)
  local values = {}
  for _, rank in ipairs(all) do
    values[#values + 1] = rank ~= but and (name and rank.figures[name] or rank.peak_live) or nil
  end
  table.sort(values)
  return (values[math.floor((#values + 1) / 2)] + values[math.ceil((#values + 1) / 2)]) / 2
end

---@class moonpool.Spread
---@field figures table<string, {min: integer, mean: number, median: number, max: integer}>
---@field highest moonpool.Rank? That of the highest live peak, unless all are alike.
---@field odd {rank: moonpool.Rank, figure: string, excess: number}?

---@param all moonpool.Rank[] Two or more.
---@param names string[] The first is what they reserve.
---@return moonpool.Spread
function ranks.spread(all, names)
  local spread = { figures = {} }
  for _, name in ipairs(names) do
    local figure = { min = math.huge, mean = 0, median = median(all, name), max = 0 }
    for _, rank in ipairs(all) do
      local value = rank.figures[name]
      figure.min, figure.mean, figure.max =
        math.min(figure.min, value), figure.mean + value, math.max(figure.max, value)
    end
    figure.mean, spread.figures[name] = figure.mean / #all, figure
    for _, rank in ipairs(all) do
      local excess = rank.figures[name] - median(all, name, rank)
      local most = spread.odd and math.abs(spread.odd.excess) or spread.figures[names[1]].max * ODD_SHARE
      -- Of two ranks each is as far from the other, and the larger is the one to look at.
      if math.abs(excess) > most or spread.odd and excess == most and spread.odd.excess < 0 then
        spread.odd = { rank = rank, figure = name, excess = excess }
      end
    end
  end
  local highest, are_alike = all[1], true
  for _, rank in ipairs(highest.peak_live and all or {}) do
    are_alike = are_alike and rank.peak_live == highest.peak_live
    highest = rank.peak_live > highest.peak_live and rank or highest
  end
  spread.highest = not are_alike and highest or nil
  return spread
end

---For JSON: adds the ranks and their spread to what holds for them all.
---@param all moonpool.Rank[]
---@param spread moonpool.Spread
---@param data table
---@return table data
function ranks.data(all, spread, data)
  local odd = spread.odd
  data.ranks, data.spread = {}, spread.figures
  data.odd = odd and { file = odd.rank.path, rank = odd.rank.rank, figure = odd.figure, excess_bytes = odd.excess }
    or json.null
  if all[1].peak_live then
    local highest = spread.highest
    data.highest = highest and { file = highest.path, rank = highest.rank, peak_live_bytes = highest.peak_live }
      or json.null
  end
  for index, rank in ipairs(all) do
    data.ranks[index] = rank.data
    rank.data.file, rank.data.rank = rank.path, rank.rank or json.null
  end
  return data
end

---@param name string
---@return string
local function title(name)
  return (name:gsub("_bytes$", ""):gsub("_", " "))
end

---@param all moonpool.Rank[]
---@param names string[]
---@param width integer?
---@return string
function ranks.text(all, names, width)
  local spread, rows, typical = ranks.spread(all, names), { { "" } }, all[1].peak_live and median(all)
  if typical then rows[1] = { "", "live peak", "over median" } end
  for index, rank in ipairs(all) do
    local excess = typical and rank.peak_live - typical
    rows[index + 1] = { ranks.label(rank), excess and size.format(rank.peak_live), excess and size.format(excess) }
  end
  for offset, statistic in ipairs(STATISTICS) do
    local peak = typical and (statistic[1] == "median" and size.format(typical) or "")
    rows[#all + 1 + offset] = { statistic[2], peak, peak and "" }
  end
  for _, name in ipairs(names) do
    table.insert(rows[1], title(name))
    for index, rank in ipairs(all) do
      table.insert(rows[index + 1], size.format(rank.figures[name]))
    end
    for offset, statistic in ipairs(STATISTICS) do
      table.insert(rows[#all + 1 + offset], size.format(spread.figures[name][statistic[1]]))
    end
  end
  for index, rank in ipairs(all) do
    rows[index + 1][#rows[1] + 1] = rank.note
  end
  local odd, verdict = spread.odd, "No rank stands out."
  if odd then
    local amount, way = size.format(math.abs(odd.excess)), odd.excess > 0 and "more" or "less"
    verdict = ("The odd one is %s: it has %s %s %s than the others."):format(
      ranks.label(odd.rank),
      amount,
      way,
      title(odd.figure)
    )
  end
  if spread.highest then
    local peak = assert(spread.highest.peak_live)
    local sentence = "The highest live peak is that of %s: %s, which is %s above the median.\n"
    verdict = sentence:format(ranks.label(spread.highest), size.format(peak), size.format(peak - typical)) .. verdict
  end
  return grid.format(rows, "l" .. ("r"):rep(#rows[1] - 1) .. "l", width) .. "\n\n" .. verdict .. "\n"
end

return ranks

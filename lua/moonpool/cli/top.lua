-- `moonpool top`.

local failure = require("moonpool.failure")
local grid = require("moonpool.grid")
local holders = require("moonpool.why.holders")
local json = require("moonpool.json")
local live = require("moonpool.live")
local native = require("moonpool.native")
local parse_policy = require("moonpool.policy.name").parse
local size = require("moonpool.size")
local terminal = require("moonpool.terminal")
local text = require("moonpool.text")

local BARS, GRAPH_WIDTH, SECONDS_IN_BAR = { "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" }, 15, 4
local FIGURES = { "live_bytes", "reserved_bytes", "peak_reserved_bytes", "retries", "ooms", "policy_faults" }

---@type table<table, moonpool.CardHolders> By row.
local cards = setmetatable({}, { __mode = "k" })

---@param pid integer
---@param status moonpool.JobStatus
---@param stats table? Nil for a job that has used no device yet.
---@return table
local function row_of(pid, status, stats)
  local run = status.run
  local row = { pid = pid, run_name = run.run_name, rank = run.rank, policy = status.policy, step = run.step }
  row.device, row.reserved_history_bytes = stats and stats.device or json.null, stats and stats.history or {}
  local reserved = stats and stats.reserved_bytes.all or {}
  local values = stats
    and { stats.live, reserved.current, reserved.peak, stats.num_alloc_retries, stats.num_ooms, stats.policy_faults }
  for index, name in ipairs(FIGURES) do
    row[name] = values and values[index] or 0
  end
  row.host_live_bytes, row.asleep_bytes = stats and stats.host_live_bytes or 0, stats and stats.asleep_bytes or 0
  local card = holders.read(stats and stats.holders)
  row.card, row.idle_bytes = stats and stats.card or json.null, stats and stats.idle or json.null
  row.outside_bytes = card.outside > 0 and card.outside or json.null
  row.processes, row.unmatched_process_bytes = holders.data(card, json.null), card.unmatched
  cards[row] = card
  return row
end

---@return table[] rows
---@return string[] problems
local function survey()
  local rows, problems = {}, {}
  for _, pid in ipairs(live.jobs()) do
    local answered, status = pcall(live.status, pid)
    if not answered then problems[#problems + 1] = text.one_line(failure.message(status) or error(status, 0)) end
    for index = 1, answered and math.max(#status.devices, 1) or 0 do
      rows[#rows + 1] = row_of(pid, status, status.devices[index])
    end
  end
  table.sort(rows, function(a, b)
    for _, key in ipairs({ "run_name", "rank", "pid", "device" }) do
      if a[key] ~= b[key] then return a[key] < b[key] end
    end
    return false
  end)
  return rows, problems
end

---Each bar is the most of its seconds, from nothing up to the most of all.
---@param row table
---@return string
local function graph(row)
  local samples, bars, most =
    row.reserved_history_bytes, {}, math.max(1, row.reserved_bytes, unpack(row.reserved_history_bytes))
  for last = #samples + 1, math.max(1, #samples + 2 - GRAPH_WIDTH * SECONDS_IN_BAR), -SECONDS_IN_BAR do
    local bytes = 0
    for at = math.max(1, last - SECONDS_IN_BAR + 1), last do
      bytes = math.max(bytes, samples[at] or row.reserved_bytes)
    end
    table.insert(bars, 1, BARS[math.max(1, math.ceil(bytes / most * #BARS))])
  end
  return table.concat(bars)
end

---Who holds each card that has several processes.
---@param rows table[]
---@return string
local function shared_cards(rows)
  local sections, seen, by_job = {}, {}, {}
  for _, row in ipairs(rows) do
    by_job[row.pid .. " " .. tostring(row.card)] = row
  end
  for _, row in ipairs(rows) do
    local card = cards[row]
    if not seen[row.card] and (card.others[1] or card.unmatched[2]) then
      seen[row.card] = true
      local own = { pid = row.pid, bytes = row.reserved_bytes + card.outside, idle = row.idle_bytes }
      local lines = { { "", "process", "held", "idle", "outside moonpool" } }
      for _, other in ipairs({ own, unpack(card.others) }) do
        local job = by_job[other.pid .. " " .. row.card]
        local outside = job and cards[job].outside or 0
        lines[#lines + 1] = {
          "",
          job and ("%.0f (%s)"):format(job.pid, text.one_line(job.run_name)) or holders.label(other),
          other.bytes > 0 and size.format(other.bytes) or "-",
          other.idle and size.format(other.idle) or "-",
          outside > 0 and size.format(outside) or "-",
        }
      end
      local title = ("\n\nDevice %d of process %.0f is shared\n"):format(row.device, row.pid)
      sections[#sections + 1] = title .. grid.format(lines, "llrrr", terminal.width())
      local notes = { holders.rest(card, #card.others) }
      notes[#notes + 1] = holders.unmatched(card, size.format, "these")
      sections[#sections + 1] = notes[1] and "\n  " .. grid.wrap(table.concat(notes, " "), "  ", terminal.width())
    end
  end
  return table.concat(sections)
end

---@param rows table[]
---@param problems string[]
---@return string
local function format(rows, problems)
  if not rows[1] then return problems[1] and "No job answered." or "You have no moonpool job on this machine." end
  local lines = { {} }
  for title in ("pid,run,policy,rank,device,step,live,reserved,peak,retries,OOMs,faults,last minute"):gmatch("[^,]+") do
    table.insert(lines[1], title)
  end
  local has_away = false
  for _, row in ipairs(rows) do
    has_away = has_away or row.host_live_bytes + row.asleep_bytes > 0
  end
  if has_away then table.move({ "on host", "asleep", "last minute" }, 1, 3, #lines[1], lines[1]) end
  for _, row in ipairs(rows) do
    local parsed, file = pcall(parse_policy, row.policy)
    local folder = parsed and file:match("^.*/") or ""
    local policy = text.one_line(row.policy:sub(#folder + 1))
    local line = { tostring(row.pid), text.one_line(row.run_name), policy, size.commas(row.rank) }
    line[5], line[6] = row.device == json.null and "-" or tostring(row.device), size.commas(row.step)
    for _, name in ipairs(FIGURES) do
      line[#line + 1] = name:find("_bytes$") and size.format(row[name]) or size.commas(row[name])
    end
    if has_away then
      table.move({ size.format(row.host_live_bytes), size.format(row.asleep_bytes) }, 1, 2, #line + 1, line)
    end
    line[#line + 1], lines[#lines + 1] = graph(row), line
  end
  return grid.format(lines, "lll" .. ("r"):rep(#lines[1] - 4) .. "l", terminal.width()) .. shared_cards(rows)
end

---@type moonpool.Command
return {
  summary = "Shows your moonpool jobs on this machine, a row for each rank and device, until Ctrl-C.",
  example = "moonpool top",
  operands = {},
  flags = {
    { name = "once", help = "print the table once, as it does when not on a terminal" },
    { name = "json", help = "print JSON, once" },
  },
  run = function(flags)
    if flags.once or flags.json or not native.is_terminal(1) then
      local rows, problems = survey()
      for _, problem in ipairs(problems) do
        terminal.say(problem)
      end
      if flags.json then
        terminal.print_json(rows)
      else
        terminal.print(format(rows, problems))
      end
      return 0
    end
    local _, problem = native.interruptible(function()
      while true do
        local rows, problems = survey()
        terminal.write_as_is("\27[H\27[J")
        terminal.print(format(rows, problems), unpack(problems))
        terminal.flush()
        native.sleep(1)
      end
    end)
    if problem ~= "interrupted" then error(problem, 0) end
    return 0
  end,
}

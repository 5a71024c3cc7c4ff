-- `moonpool replay`.

local arguments = require("moonpool.cli.arguments")
local demand_of = require("moonpool.replay.demand").of
local grid = require("moonpool.grid")
local json = require("moonpool.json")
local replay = require("moonpool.replay")
local size = require("moonpool.size")
local spill_policy = require("moonpool.why.spill").policy
local source = require("moonpool.live.source")
local terminal = require("moonpool.terminal")
local text = require("moonpool.text")

---@class moonpool.ReplayRow: moonpool.ReplayResult
---@field policy string
---@field smallest integer?
---@field spill_bytes integer? With which it would have finished.
---@field oom_capacity integer?
---@field oom_fits boolean?

---@param demand moonpool.Demand
---@param policy string
---@param flags table<string, any>
---@return moonpool.ReplayRow
local function measure(demand, policy, flags)
  local progress = terminal.progress("replaying under " .. policy)
  local capacity = flags.capacity or replay.AMPLE
  local row = replay.run(
    demand,
    policy,
    { capacity = capacity, lag = flags.lag, progress = progress, log = terminal.say, out = flags.out }
  )
  ---@cast row moonpool.ReplayRow
  row.policy = policy
  if not row.completed and not flags.json and not demand.oom then -- A job that ran out did not show its need.
    local spilled = replay.run(demand, "spill", { capacity = capacity, progress = terminal.progress("trying spill") })
    row.spill_bytes = spilled.completed and spilled.peak_host_bytes > 0 and spilled.peak_host_bytes or nil
  end
  if flags.smallest then
    row.smallest =
      replay.smallest_capacity(demand, policy, { lag = flags.lag }, terminal.progress("smallest card under " .. policy))
  end
  if demand.oom then
    row.oom_capacity = flags.capacity or demand.oom.capacity or replay.AMPLE
    row.oom_fits = replay.run(demand, policy, { capacity = row.oom_capacity, lag = flags.lag, to_oom = true }).completed
  end
  return row
end

---@param demand moonpool.Demand
---@param rows moonpool.ReplayRow[]
---@param flags table<string, any>
local function print_json(demand, rows, flags)
  local objects = {}
  for index, row in ipairs(rows) do
    objects[index] = {
      policy = row.policy,
      completed = row.completed,
      peak_live_bytes = row.peak_live_bytes,
      peak_reserved_bytes = row.peak_reserved_bytes,
      peak_host_bytes = row.peak_host_bytes,
      driver_calls = row.driver_calls,
      host_waits = row.host_waits,
      pages_mapped = row.pages_mapped,
      estimated_driver_ms = row.estimated_driver_ms,
      policy_faults = row.policy_faults,
      smallest_capacity_bytes = flags.smallest and (row.smallest or json.null),
      recorded_oom = demand.oom
        and { size_bytes = demand.oom.size, capacity_bytes = row.oom_capacity, fits = row.oom_fits },
    }
  end
  terminal.print_json(objects)
end

---@param demand moonpool.Demand
---@param row moonpool.ReplayRow
---@param flags table<string, any>
---@return string[]
local function cells(demand, row, flags)
  local list = {
    text.one_line(row.policy),
    row.completed and "yes" or "no",
    size.format(row.peak_live_bytes),
    size.format(row.peak_reserved_bytes),
    row.peak_live_bytes > 0 and ("%.3f"):format(row.peak_reserved_bytes / row.peak_live_bytes) or "-",
    size.commas(row.driver_calls),
    size.commas(row.host_waits),
    size.commas(row.pages_mapped),
    ("~%s ms"):format(size.commas(row.estimated_driver_ms)),
  }
  if flags.smallest then list[#list + 1] = row.smallest and size.format(row.smallest) or "none" end
  if demand.oom then list[#list + 1] = row.oom_fits and "fits" or "fails" end
  return list
end

---@param path string
---@param demand moonpool.Demand
---@param rows moonpool.ReplayRow[]
---@param flags table<string, any>
local function print_table(path, demand, rows, flags)
  local header =
    { "policy", "fits", "peak live", "peak reserved", "ratio", "driver calls", "waits", "pages mapped", "est. time" }
  if flags.smallest then header[#header + 1] = "smallest card" end
  if demand.oom then header[#header + 1] = "recorded OOM" end
  local lines, notes = { header }, { "The time is an estimate for the driver calls, from published latencies." }
  local spill_bytes
  for _, row in ipairs(rows) do
    lines[#lines + 1] = cells(demand, row, flags)
    local policy = text.one_line(row.policy)
    if row.error then
      notes[#notes + 1] = ("%s stops %d%% of the way through: %s"):format(
        policy,
        100 * row.done / demand.count,
        row.error
      )
    end
    if row.peak_host_bytes > 0 then
      notes[#notes + 1] = ("%s had at most %s live in host memory."):format(policy, size.format(row.peak_host_bytes))
    end
    spill_bytes = spill_bytes or row.spill_bytes
    if row.policy_faults > 0 then
      notes[#notes + 1] = ("%s had %d of its hooks fail, and lower layers answered."):format(policy, row.policy_faults)
    end
  end
  if spill_bytes then
    local policy = spill_policy(spill_bytes, flags.capacity or replay.AMPLE)
    notes[#notes + 1] = ("With %s of spill this job would have finished: --policy %s."):format(
      size.format(spill_bytes),
      policy
    )
  end
  if demand.oom then
    local sentence = "The job ran out of memory asking for %s. That request is judged apart, on a card of %s."
    notes[#notes + 1] = sentence:format(size.format(demand.oom.size), size.format(rows[1].oom_capacity))
  end
  local title = ("%s, device %d: %s operations on a fake card of %s"):format(
    text.one_line(path),
    demand.device,
    size.commas(demand.count - demand.mark_count),
    size.format(flags.capacity or replay.AMPLE)
  )
  terminal.print(title, "", grid.format(lines, "llr", terminal.width()))
  terminal.print("", unpack(notes))
end

---@type moonpool.Command
return {
  summary = "Replays a PyTorch memory snapshot on a fake GPU, under each policy in turn.",
  example = "moonpool replay job.pickle --policy pytorch --policy ./job.lua --capacity 24GiB",
  operands = { "FILE" },
  flags = {
    { name = "policy", value = "POLICY", many = true, help = "a name or a file, with options; may be repeated" },
    { name = "capacity", value = "SIZE", parse = arguments.card, help = "the card's size (400,000 MiB)" },
    {
      name = "device",
      value = "N",
      parse = arguments.whole,
      help = "the device to replay (that of the longest trace)",
    },
    {
      name = "lag",
      value = "N",
      parse = arguments.whole,
      help = "work finishes N allocations late, as on a busy GPU (0)",
    },
    { name = "smallest", help = "find the smallest card that fits" },
    { name = "out", value = "DIR", help = "let observers write their files there" },
    { name = "json", help = "print JSON" },
  },
  run = function(flags, path)
    local policies = flags.policy or { "default" }
    for _, policy in ipairs(policies) do
      replay.require_policy(policy)
    end
    local demand = demand_of(source.open(path), flags.device)
    for _, assumption in ipairs(demand.assumptions) do
      terminal.say(assumption)
    end
    local rows, status = {}, 0
    for index, policy in ipairs(policies) do
      rows[index] = measure(demand, policy, flags)
      status = rows[index].completed and status or 1
    end
    if flags.json then
      print_json(demand, rows, flags)
    else
      print_table(path, demand, rows, flags)
    end
    return status
  end,
}

-- Feeds a demand to the real allocator on the fake device.

local failure = require("moonpool.failure")
local host = require("moonpool.replay.host")
local latency = require("moonpool.replay.latency")
local native = require("moonpool.native")
local size = require("moonpool.size")

local replay = { AMPLE = 400000 * size.MiB }

local MOST_DEVICES, REPORT_OPERATIONS, LARGEST_CARD = 64, 256, 2 ^ 46

---@class moonpool.ReplayResult
---@field completed boolean
---@field peak_live_bytes integer
---@field peak_reserved_bytes integer On the device.
---@field peak_host_bytes integer The most live bytes in host pages.
---@field driver_calls integer
---@field host_waits integer
---@field policy_faults integer
---@field pages_mapped integer
---@field estimated_driver_ms number
---@field done integer The operations that succeeded.
---@field later {peak_reserved_bytes: integer, estimated_driver_ms: number}? After `later_from`, if it got that far.
---@field error string? The allocator's message for the one that did not.

---@class moonpool.ReplayOptions
---@field capacity integer
---@field lag? integer
---@field out? string The folder for files.
---@field log? fun(line: string)
---@field progress? fun(fraction: number)
---@field source? string The policy's text.
---@field environment? string[] In place of the process's.
---@field count? integer Stop after this many operations.
---@field later_from? integer Measure what comes after this many apart, too.
---@field stream? integer Leave out the requests of all other streams.
---@field to_oom? boolean Stop at the recorded OOM, and make its request.
---@field rest_bytes? integer And then ask for so much more.

---@param policy string
---@param device integer
---@param options moonpool.ReplayOptions
---@return moonpool.Machine
local function start(policy, device, options)
  local machine = native.machine({ devices = device + 1, capacity = options.capacity, lag = options.lag })
  local ok, problem = machine:load(policy, options.source, options.environment, options.out)
  if not ok then failure.raise("%s", problem) end
  return machine
end

---Raises a failure if the policy does not load.
---@param policy string
function replay.require_policy(policy)
  start(policy, 0, { capacity = 0 }):close()
end

---@param machine moonpool.Machine
---@param options moonpool.ReplayOptions
---@param fraction number
local function report(machine, options, fraction)
  for _, line in ipairs(machine:take_log()) do
    if options.log then options.log(line) end
  end
  if options.progress and fraction < 1 then options.progress(fraction) end
end

---@param job moonpool.ReplayHost
---@param demand moonpool.Demand
---@param options moonpool.ReplayOptions
---@param at_split fun()
---@return integer done
---@return string? error
local function feed(job, demand, options, at_split)
  local slots, sizes, streams, labels, addresses = demand.slots, demand.sizes, demand.streams, demand.labels, {}
  local count, machine = options.to_oom and demand.oom.after or options.count or demand.count, job.machine
  for index = 1, count do
    local slot, mark = slots[index], demand.marks[index]
    if mark then
      -- On a larger card a request that failed would succeed, which the job never saw.
      local problem = (mark.kind ~= "oom" or options.capacity <= (mark.value.capacity or 0)) and job:call(mark)
      if problem then return index - 1, problem end
    elseif sizes[index] == 0 then
      assert(machine:free(addresses[slot]))
    elseif options.stream and streams[index] ~= options.stream then
      addresses[slot] = 0
    else
      local address, problem = job:alloc(sizes[index], streams[index], labels[index])
      if not address then return index - 1, problem end
      addresses[slot] = address
    end
    if index == options.later_from then at_split() end
    if index % REPORT_OPERATIONS == 0 then report(machine, options, index / count) end
  end
  local oom = options.to_oom and demand.oom
  if not oom then return count end
  for _, bytes in ipairs({ oom.size, options.rest_bytes ~= 0 and options.rest_bytes or nil }) do
    local _, problem = job:alloc(bytes, oom.stream, oom.labels)
    if problem then return count, problem end
  end
  return count
end

---@param demand moonpool.Demand
---@param policy string
---@param options moonpool.ReplayOptions
---@return moonpool.ReplayResult
function replay.run(demand, policy, options)
  local device = demand.device % MOST_DEVICES
  local machine = start(policy, device, options)
  local earlier, earlier_ms
  local has_regions = not (policy .. ":"):find("^pytorch:")
  local done, problem = feed(host.new(machine, device, has_regions), demand, options, function()
    earlier, earlier_ms = machine:stats(device), latency.estimate_ms(machine:read_fake(device))
    machine:reset_peak_stats(device)
  end)
  local violation = machine:take_violation() or select(2, machine:check())
  if violation then error("the replay broke a rule: " .. violation) end
  machine:finish()
  report(machine, options, 1)
  local stats, fake = machine:stats(device), machine:read_fake(device)
  ---@type moonpool.ReplayResult
  local result = {
    completed = not problem,
    peak_live_bytes = stats.requested_bytes.all.peak,
    peak_reserved_bytes = math.min(stats.reserved_bytes.all.peak, fake.peak_bytes),
    peak_host_bytes = math.max(stats.peak_host_live_bytes, earlier and earlier.peak_host_live_bytes or 0),
    driver_calls = stats.driver_calls,
    host_waits = stats.host_waits,
    policy_faults = stats.policy_faults,
    pages_mapped = fake.calls.map,
    estimated_driver_ms = latency.estimate_ms(fake),
    done = done,
    error = problem,
  }
  if earlier then
    result.later = {
      peak_reserved_bytes = result.peak_reserved_bytes,
      estimated_driver_ms = result.estimated_driver_ms - earlier_ms,
    }
    result.peak_live_bytes = math.max(result.peak_live_bytes, earlier.requested_bytes.all.peak)
    result.peak_reserved_bytes =
      math.min(math.max(result.peak_reserved_bytes, earlier.reserved_bytes.all.peak), fake.peak_bytes)
  end
  if demand.sleeps and has_regions then result.peak_live_bytes = math.min(result.peak_live_bytes, demand.peak_live) end
  machine:close()
  return result
end

---The smallest card that fits, by bisection in MiB. Fitting is not monotonic, so a card a little larger may not.
---@param demand moonpool.Demand
---@param policy string
---@param options {lag: integer?, environment: string[]?}
---@param progress fun(fraction: number)
---@return integer? bytes Nil if none does, as under a limit in bytes.
function replay.smallest_capacity(demand, policy, options, progress)
  ---@param mib integer
  ---@return moonpool.ReplayResult
  local function run(mib)
    return replay.run(
      demand,
      policy,
      { capacity = mib * size.MiB, lag = options.lag, environment = options.environment }
    )
  end
  local ample = run(replay.AMPLE / size.MiB)
  if not ample.completed then ample = run(LARGEST_CARD / size.MiB) end
  if not ample.completed then return nil end

  -- A policy that takes a fraction of the card needs more than it reserves.
  local low, high = math.floor((demand.peak_live - 1) / size.MiB), math.ceil(ample.peak_reserved_bytes / size.MiB)
  low = low > 0 and not run(low).completed and low or 0 -- With host pages, a card below the live peak may do.
  while high > 0 and not run(high).completed do
    if high * size.MiB >= LARGEST_CARD then return nil end
    low, high = high, 2 * high
  end
  local span = high - low
  while high - low > 1 do
    progress(1 - math.log(high - low) / math.log(span))
    local middle = math.floor((low + high) / 2)
    if run(middle).completed then
      high = middle
    else
      low = middle
    end
  end
  return high * size.MiB
end

return replay

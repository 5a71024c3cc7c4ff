-- The processes of a job that are on one card at the same time. None gives up its cache for another, so the largest is
-- judged in the room that the rest leave it.

local coverage = require("moonpool.fit.coverage")
local grid = require("moonpool.grid")
local json = require("moonpool.json")
local machines = require("moonpool.fit.machines")
local moment = require("moonpool.snapshot.moment")
local replay = require("moonpool.replay")
local size = require("moonpool.size")
local snapshot = require("moonpool.snapshot")
local stacks = require("moonpool.snapshot.stacks")
local text = require("moonpool.text")

local sharing = {}

local MOST_ROWS = 10

---What one process has on one card.
---@class moonpool.Tenant
---@field process moonpool.FitProcess
---@field device integer In the process's own numbering.
---@field peaks moonpool.DevicePeaks
---@field user moonpool.FitUser? Unless the allocator has nothing there, or the process left no snapshot.
---@field copies integer More than 1 if ranks that were only played would do the same.
---@field owner moonpool.Tenant? The rank whose card it has strayed onto.
---@field site string? Where a stray allocated the most.
---@field reserved table<string, integer> By policy, once found.

---@class moonpool.SharedCard
---@field machine integer
---@field card integer
---@field tenants moonpool.Tenant[] The largest first.
---@field user moonpool.FitUser The largest that left a trace.
---@field apart_bytes integer The sum of their peaks, less the card's. It is below 0 if a process never reported.

---@param process moonpool.FitProcess
---@param time_s number
---@return boolean
local function is_alive(process, time_s)
  return process.began_s <= time_s and time_s <= (process.ended_s or math.huge)
end

---@param processes moonpool.FitProcess[]
---@param users moonpool.FitUser[]
---@return moonpool.Tenant[][] lists One for each card, in the order in which the processes began.
local function tenants_by_card(processes, users)
  local lists, by_place = {}, {}
  for _, process in ipairs(processes) do
    for at, peaks in ipairs(process.last.devices) do
      local tenant = { process = process, device = at - 1, peaks = peaks, copies = 1, reserved = {} }
      for _, user in ipairs(users) do
        if user.process == process and user.demand.device == tenant.device then tenant.user = user end
      end
      local place = machines.place_of(process).machine .. " " .. peaks.card
      if peaks.peak_bytes > 0 then
        by_place[place] = by_place[place] or {}
        if not by_place[place][1] then lists[#lists + 1] = by_place[place] end
        table.insert(by_place[place], tenant)
      end
    end
  end
  return lists
end

---@param snap moonpool.Snapshot
---@param device integer
---@return string? site The one that holds the most at the peak.
local function largest_site(snap, device)
  local blocks = {}
  for _, segment in ipairs(moment.segments(snap, device, (moment.peak(snap, device)))) do
    for _, block in ipairs(segment.blocks) do
      blocks[#blocks + 1] = block.state == "live" and block or nil
    end
  end
  return blocks[1] and stacks.by_site(blocks)[1].site
end

---A card belongs to the rank that has it at its local rank, or else to the lowest.
---@param tenants moonpool.Tenant[]
local function find_strays(tenants)
  local owner, best = nil, math.huge
  for _, tenant in ipairs(tenants) do
    local local_rank = tenant.process.last.rank and (tenant.process.last.local_rank or tenant.process.last.rank)
    local order = local_rank and (local_rank == tenant.device and local_rank - 2 ^ 32 or local_rank)
    if order and order < best then
      owner, best = tenant, order
    end
  end
  for _, tenant in ipairs(owner and tenants or {}) do
    local rank, user = tenant.process.last.rank, tenant.user
    if rank and rank ~= assert(owner).process.last.rank and not tenant.owner then
      tenant.owner, tenant.copies = owner, machines.place_of(tenant.process).stands_for
      tenant.site = user and largest_site(snapshot.open(user.path), tenant.device)
    end
  end
end

---@param tenants moonpool.Tenant[] All that were on a card at one time.
---@return moonpool.SharedCard?
local function shared_card(tenants)
  table.sort(tenants, function(a, b)
    local more_bytes = a.peaks.peak_bytes - b.peaks.peak_bytes
    return more_bytes > 0 or more_bytes == 0 and a.process.began_s < b.process.began_s
  end)
  local user, sum_bytes, card_bytes = nil, 0, 0
  for _, tenant in ipairs(tenants) do
    user, sum_bytes = user or tenant.user, sum_bytes + tenant.peaks.peak_bytes
    card_bytes = math.max(card_bytes, tenant.peaks.card_peak_bytes)
  end
  if not user or not tenants[2] and sum_bytes >= card_bytes then return nil end
  find_strays(tenants)
  local machine, card = machines.place_of(user.process).machine, tenants[1].peaks.card
  return { machine = machine, card = card, tenants = tenants, user = user, apart_bytes = sum_bytes - card_bytes }
end

---Gives each user the cards on which it is the largest of several. The snapshots must still exist.
---@param processes moonpool.FitProcess[]
---@param users moonpool.FitUser[]
function sharing.find(processes, users)
  for _, list in ipairs(tenants_by_card(processes, users)) do
    for _, latest in ipairs(list) do
      local together, next_s, first_end_s = {}, math.huge, math.huge
      for _, tenant in ipairs(list) do
        local process = tenant.process
        if is_alive(process, latest.process.began_s) then
          together[#together + 1], first_end_s = tenant, math.min(first_end_s, process.ended_s or math.huge)
        elseif process.began_s > latest.process.began_s then
          next_s = math.min(next_s, process.began_s)
        end
      end
      local shared = (next_s == math.huge or first_end_s < next_s) and shared_card(together)
      if shared then
        table.insert(shared.user.shared_cards, shared)
        for _, tenant in ipairs(together) do
          if tenant.user and tenant.user ~= shared.user then tenant.user.is_neighbour = true end
        end
      end
    end
  end
end

---@param tenant moonpool.Tenant
---@param policy string
---@return integer bytes The most that it holds when nothing presses it.
local function reserved_bytes(tenant, policy)
  local user = tenant.user
  if not user then return tenant.peaks.peak_bytes end
  if policy == "default" then return tenant.peaks.peak_bytes + coverage.projected_bytes(user) end
  if not tenant.reserved[policy] then
    local options, most = { capacity = replay.AMPLE + 2 * user.demand.peak_live }, 0
    options.environment = user.process.last.settings
    for _, demand in ipairs(user.demands) do
      most = math.max(most, replay.run(demand, policy, options).peak_reserved_bytes)
    end
    tenant.reserved[policy] = most + user.overhead.bytes + coverage.projected_bytes(user)
  end
  return tenant.reserved[policy]
end

---@param user moonpool.FitUser
---@param policy string
---@return integer bytes What other processes add to its card's peak.
---@return moonpool.SharedCard? fullest
function sharing.others_bytes(user, policy)
  local most, fullest = 0, nil
  for _, shared in ipairs(user.shared_cards) do
    local bytes, apart_bytes = 0, shared.apart_bytes
    for _, tenant in ipairs(shared.tenants) do
      local count = tenant.copies - (tenant.user == user and 1 or 0)
      bytes = bytes + (count > 0 and count * reserved_bytes(tenant, policy) or 0)
      if policy ~= "default" and tenant.user and tenant.user.demand.sleeps then
        apart_bytes = math.min(0, apart_bytes)
      end
    end
    if not fullest or bytes - apart_bytes > most then
      most, fullest = math.max(0, bytes - apart_bytes), shared
    end
  end
  return most, fullest
end

---@param user moonpool.FitUser
---@return boolean is_so Its card would hold more than the run put there.
function sharing.has_unrun_bytes(user)
  for _, shared in ipairs(user.shared_cards) do
    for _, tenant in ipairs(shared.tenants) do
      if tenant.copies > 1 or tenant.user and coverage.projected_bytes(tenant.user) > 0 then return true end
    end
  end
  return false
end

---@param process moonpool.FitProcess
---@return string
function sharing.name_of(process)
  if process.last.rank then return "rank " .. process.last.rank end
  return text.one_line(("process %d%s"):format(process.pid, process.script and " (" .. process.script .. ")" or ""))
end

---@param trial moonpool.Trial
---@return moonpool.SharedCard?
local function fullest(trial)
  return trial.users[1] and select(2, sharing.others_bytes(trial.users[1], "default"))
end

---@param shared moonpool.SharedCard
---@param trial moonpool.Trial
---@return string
local function card_name(shared, trial)
  return "card " .. shared.card .. (trial.what.machines.count > 1 and " of machine " .. shared.machine or "")
end

---@param trial moonpool.Trial
---@return boolean
local function needs_turns(trial)
  local shared = fullest(trial)
  return shared ~= nil and trial:fits("default") and trial:need("default") + shared.apart_bytes > trial.card_bytes
end

---@param tenant moonpool.Tenant
---@return string
local function tenant_name(tenant)
  local more = tenant.copies > 1 and (" and %d like it"):format(tenant.copies - 1) or ""
  return sharing.name_of(tenant.process) .. more
end

---@param shared moonpool.SharedCard
---@param trial moonpool.Trial
---@return string?
local function stray_sentence(shared, trial)
  local first, count, bytes = nil, 0, 0
  for _, tenant in ipairs(shared.tenants) do
    if tenant.owner then
      first, count = first or tenant, count + tenant.copies
      bytes = bytes + tenant.copies * tenant.peaks.peak_bytes
    end
  end
  if not first then return nil end
  local who = ("Rank %d%s"):format(
    first.process.last.rank,
    count > 1 and (" and %s stray"):format(size.counted(count - 1, "other")) or " strays"
  )
  local what = first.site and ", mostly from " .. first.site or first.user and "" or ", in CUDA contexts"
  return ("%s onto %s, which is rank %d's, with %s%s. "):format(
    who,
    card_name(shared, trial),
    first.owner.process.last.rank,
    size.format(bytes),
    what
  ) .. "Call torch.cuda.set_device(local_rank) before any other use of CUDA, and give torch.load a map_location."
end

---@type moonpool.FitTopic
sharing.topic = {}

function sharing.topic.clause(trial)
  return needs_turns(trial) and ", as long as its processes take turns" or nil
end

function sharing.topic.section(trial, width)
  local shared = fullest(trial)
  if not shared then return nil end
  local rows, rest_bytes = { { "on " .. card_name(shared, trial), "at most" } }, 0
  for at, tenant in ipairs(shared.tenants) do
    local bytes = tenant.copies * reserved_bytes(tenant, "default")
    rows[#rows + 1] = at <= MOST_ROWS and { tenant_name(tenant), size.format(bytes) } or nil
    rest_bytes = rest_bytes + (at > MOST_ROWS and bytes or 0)
  end
  rest_bytes = rest_bytes + math.max(0, -shared.apart_bytes)
  rows[#rows + 1] = rest_bytes > 0 and { "other processes", size.format(rest_bytes) } or nil
  return grid.format(rows, "lr", width)
end

function sharing.topic.notes(trial)
  local list = {}
  if needs_turns(trial) then
    local both = size.format(trial:need("default") + assert(fullest(trial)).apart_bytes)
    list[1] = ("Its processes peaked at different times. If nothing makes them do so, it needs %s."):format(both)
  end
  for _, user in ipairs(trial.users) do
    local shared = select(2, sharing.others_bytes(user, "default"))
    local sentence = shared and stray_sentence(shared, trial)
    if sentence then
      list[#list + 1] = sentence
      break
    end
  end
  return list
end

function sharing.topic.add_json(trial, object)
  local shared = fullest(trial)
  object.processes = {}
  for at, tenant in ipairs(shared and shared.tenants or {}) do
    object.processes[at] = {
      pid = tenant.process.pid,
      rank = tenant.process.last.rank or json.null,
      bytes = tenant.copies * reserved_bytes(tenant, "default"),
      strays = tenant.owner ~= nil,
    }
  end
end

return sharing

-- The diagnosis of a snapshot's last OOM, or of its peak.

local causes = require("moonpool.why.causes")
local containers = require("moonpool.snapshot.kinds")
local edit = require("moonpool.why.edit")
local guesses = require("moonpool.why.guesses")
local holders = require("moonpool.why.holders")
local holdings = require("moonpool.why.holdings")
local kinds = require("moonpool.why.kinds")
local moment = require("moonpool.snapshot.moment")
local parts = require("moonpool.why.parts")
local plan = require("moonpool.why.plan")
local stacks = require("moonpool.snapshot.stacks")
local steps = require("moonpool.why.steps")
local timeline = require("moonpool.why.timeline")
local trend = require("moonpool.why.trend")

local diagnosis = {}

local PIN_SHARE, LEAST_PINNED = 1 / 4, 4 * 2 ^ 20

---A segment that is mostly idle.
---@class moonpool.Pin
---@field segment moonpool.Segment
---@field size integer Of the segment, less the idle pages that can go back.
---@field idle integer
---@field held integer
---@field site string Of most of what holds it.

---@class moonpool.FailedRequest
---@field size integer
---@field stream integer
---@field pool integer
---@field frames table[]?
---@field origin moonpool.JobPart? "backward" for all that is within that pass.
---@field capturing boolean?
---@field waking boolean? It was a region's pages.
---@field by_pool_allocator boolean? Its pool's own allocator refused it.
---@field time_us number?

---What a file cannot show is nil.
---@class moonpool.Diagnosis
---@field cause moonpool.Cause|"none"
---@field device integer
---@field is_own boolean The file is moonpool's.
---@field index integer The moment that is described.
---@field events integer
---@field request moonpool.FailedRequest? The one that failed.
---@field refused_workspace_bytes integer? The last request that failed was optional, and so is no OOM.
---@field parts moonpool.Parts
---@field largest_idle_bytes integer Of the causes whose bytes were there but could not be used.
---@field reserved integer On the device.
---@field host_live integer These two are in no part. The kinds count the first.
---@field asleep_live integer
---@field host_sites moonpool.Site[]
---@field free integer?
---@field foreign integer?
---@field card moonpool.CardHolders
---@field lacked integer? What others would have had to free for the request, if that would have helped.
---@field capacity integer?
---@field limit integer?
---@field limited boolean The file does not give the limit, but the driver had room, so there was one.
---@field shortfall integer? What would be missing with every idle byte recovered.
---@field segments moonpool.Segment[]
---@field sites moonpool.Site[]
---@field pins moonpool.Pin[]
---@field pools {pool: integer, live: integer, idle: integer}[]
---@field holders moonpool.Holder[]
---@field kinds moonpool.Kinds Live bytes.
---@field inferred boolean Whether the kinds rest on stacks, and not on what the job declared.
---@field expected moonpool.Kinds What optimisers' first steps had yet to allocate.
---@field ends moonpool.StepEnd[]
---@field step integer? The steps that had ended.
---@field trend moonpool.Trend?
---@field peak_live integer The most that the device is known to have had in use.
---@field room_bytes integer The most that the allocator could have reserved at the OOM, and what had spilled.
---@field outlook {step: integer?, rest_bytes: integer?} The earlier step that shows the rest of this one, and its rise.
---@field is_open_ended boolean? It failed within a pass through a model, and nothing shows what the rest would need.
---@field plan moonpool.Plan? For an OOM.
---@field other_policies string[] Those that might have avoided it.
---@field replays {is_faithful: boolean, [integer]: {policy: string, fits: boolean}}? Of those; a job cannot make any.
---@field unknown string[] Sentences.

---@param trace moonpool.Trace
---@return integer?
local function last_oom_index(trace)
  local action = trace:column("action")
  for index = trace.count, 1, -1 do
    if action[index] == "oom" then return index end
  end
end

---@param snap moonpool.Snapshot
---@param device integer?
---@return integer? device
local function device_of_last_oom(snap, device)
  local latest, latest_time = nil, -1
  for _, candidate in ipairs(snap:choose_devices(device)) do
    local index, own = last_oom_index(snap:trace(candidate)), snap.own[candidate]
    local time = own and own.last_oom and own.last_oom.time_us
      or index and (tonumber(snap:trace(candidate):column("time_us")[index]) or 0)
    local is_optional = own and own.last_oom and own.last_oom.optional
    if time and not is_optional and (time > latest_time or not latest) then
      latest, latest_time = candidate, time
    end
  end
  return latest
end

---@param snap moonpool.Snapshot
---@return integer
local function fullest_device(snap)
  local fullest, most = snap:main_device(), -1
  for _, device in ipairs(snap:devices()[2] and snap:devices() or {}) do
    local own = snap.own[device]
    local bytes = own and own.peak_live or select(2, moment.peak(snap, device))
    fullest, most = bytes > most and device or fullest, math.max(most, bytes)
  end
  return fullest
end

---Counts what is off the device, and gives the segments without it. The file does not say which idle bytes are.
---@param self moonpool.Diagnosis
---@return moonpool.Segment[]
local function set_away_apart(self)
  local segments, on_host = {}, {}
  for _, segment in ipairs(self.segments) do
    local blocks, is_asleep = {}, false
    for _, block in ipairs(segment.blocks) do
      local bytes = block.state == "live" and not block.asleep and block.host_bytes or 0
      on_host[#on_host + 1] = bytes > 0 and { size = bytes, frames = block.frames } or nil
      self.host_live, is_asleep = self.host_live + bytes, is_asleep or block.asleep == true
      self.asleep_live = self.asleep_live + (block.asleep and block.requested or 0)
      blocks[#blocks + 1] = bytes == 0 and block
        or setmetatable({ size = block.size - bytes, requested = block.requested - bytes }, { __index = block })
    end
    segments[#segments + 1] = not is_asleep and setmetatable({ blocks = blocks }, { __index = segment }) or nil
  end
  self.host_sites = stacks.by_site(on_host)
  return segments
end

---The one that has the most reserved.
---@param segments moonpool.Segment[]
---@return integer
local function main_stream(segments)
  local bytes, best = {}, 0
  for _, segment in ipairs(segments) do
    bytes[segment.stream] = (bytes[segment.stream] or 0) + (segment.pool == 0 and segment.size or 0)
    if bytes[segment.stream] > (bytes[best] or 0) then best = segment.stream end
  end
  return best
end

---@param self moonpool.Diagnosis
local function list_holders(self)
  local all, pools = table.move(self.holders, 1, #self.holders, 1, {}), {}
  for _, segment in ipairs(self.segments) do
    local busy, idle, live, loose = {}, 0, 0, 0
    for _, block in ipairs(segment.blocks) do
      idle, live = idle + (block.state == "idle" and block.size or 0), live + block.requested
      loose = loose + (block.state == "idle" and parts.releasable(segment, block) or 0)
      busy[#busy + 1] = block.state ~= "idle" and block or nil
    end
    for _, block in ipairs(busy) do
      all[#all + 1] = block.state == "pending" and block or nil
    end
    if segment.pool ~= 0 then
      local pool = pools[segment.pool] or { pool = segment.pool, live = 0, idle = 0 }
      self.pools[#self.pools + 1] = not pools[segment.pool] and pool or nil
      pools[segment.pool], pool.live, pool.idle = pool, pool.live + live, pool.idle + idle
    elseif busy[1] and idle - loose >= LEAST_PINNED and segment.size - idle <= (segment.size - loose) * PIN_SHARE then
      local kept, site = segment.size - loose, stacks.by_site(busy)[1].site
      table.insert(self.pins, { segment = segment, size = kept, idle = idle - loose, held = live, site = site })
    end
  end
  self.sites = stacks.by_site(all)
  table.sort(self.pins, function(a, b)
    return a.idle > b.idle or a.idle == b.idle and a.segment.address < b.segment.address
  end)
end

---What the allocator recorded at an OOM outranks what can be worked out afterwards.
---@param self moonpool.Diagnosis
---@param snap moonpool.Snapshot
---@param recorded table<string, any>
local function find_kinds_and_step(self, snap, recorded)
  local held, request = holdings.at(snap, self.device, self.index, self.segments), self.request
  self.holders, self.kinds, self.inferred, self.ends = held.rows, held.kinds, held.inferred, held.ends
  for kind in pairs(recorded.kinds and self.kinds or {}) do
    self.kinds[kind], self.inferred = recorded.kinds[kind] or 0, false
  end
  if request and snap:trace(self.device):column("action")[self.index] == "oom" then
    local origin, in_backward = held.origin(request.frames)
    request.origin = in_backward and "backward" or origin
  end
  self.step = recorded.pattern and recorded.step or steps.ended(snap, self.device, held.ends, self.index)
  local needed = self.parts.live + self.host_live + self.asleep_live + (request and request.size or 0)
  self.trend = trend.PATTERNS[recorded.pattern] and recorded
    or self.step and steps.trend(snap, self.device, held.ends, self.step, needed, held.rows)
  if request and request.waking and self.trend and self.trend.pattern == "spike" then self.trend = nil end
  local own = snap.own[self.device]
  local is_fresh = request and own and own.census and own.census.allocations_since == 0
  self.expected = is_fresh and own.census.expected or guesses.expected(self.kinds, request and request.frames)
  self.peak_live = own and own.peak_live or select(2, moment.peak(snap, self.device))
end

---@param self moonpool.Diagnosis
local function name_cause(self)
  local size, free, limit, capacity = self.request and self.request.size, self.free, self.limit, self.capacity
  -- PyTorch asks the driver for at most the request and one page more.
  self.limited = size ~= nil and not capacity and (free or 0) >= size + parts.PAGE
  if self.limited then
    limit = self.reserved
  else
    capacity = capacity or self.reserved + (free or 0)
  end
  local verdict = causes.judge({
    size = size or 0,
    by_pool_allocator = self.request and self.request.by_pool_allocator,
    parts = self.parts,
    free = free or 0,
    limit = limit or math.huge,
    capacity = capacity or math.huge,
    trend = self.trend,
    update = kinds.at_update(self.kinds, self.expected),
    step_need = self.outlook.rest_bytes and self.parts.live + size + self.outlook.rest_bytes,
  })
  self.cause, self.largest_idle_bytes = size and verdict.cause or "none", verdict.largest_idle_bytes
  self.foreign = self.capacity and free and verdict.foreign
  self.shortfall = free and not self.limited and verdict.shortfall > 0 and verdict.shortfall or nil
end

---@param self moonpool.Diagnosis Of an OOM.
---@param snap moonpool.Snapshot
---@param job moonpool.Job
local function find_remedies(self, snap, job)
  local own = snap.own[self.device]
  self.room_bytes = self.limited and self.reserved
    or math.min(self.reserved + (self.free or 0), self.limit or math.huge) + self.host_live
  self.is_open_ended = not self.outlook.rest_bytes and (self.request.origin or "other") ~= "other"
  local stuck = self.request.pool == 0 and self.parts.private_pools or 0 -- Nothing else can use it.
  self.plan = plan.of(job, self.room_bytes - stuck)
  -- Where the need is unknown, idle bytes are to blame only if nothing else stands out.
  for at, outcome in ipairs(self.plan.is_bound and causes.IDLE[self.cause] and self.plan.outcomes or {}) do
    local change = outcome.changes[1]
    local bytes = at == 1 and change.mistake.is_fault and outcome.frees_bytes or change.found.growing_bytes or 0
    if bytes > self.largest_idle_bytes then self.cause = "live" end
  end
  if self.cause ~= "live" and self.plan.needed_bytes <= self.plan.room_bytes then
    self.plan.outcomes, self.plan.combination = {}, nil
  end
  -- No policy makes live memory smaller, or does more for a leak than put its end off.
  if self.plan.needed_bytes > self.room_bytes or self.cause == "pool_allocator" then return end
  if self.cause == "live" and self.trend and self.trend.pattern == "growth" then return end
  self.other_policies[1] = not (own and snap.tree.moonpool.policy == "default") and "default" or nil
  if not own and not snap:is_expandable(self.device) then
    self.other_policies[2] = "pytorch:expandable_segments=true"
  end
end

---@param self moonpool.Diagnosis
---@param is_recorded boolean Whether the allocator worked the parts out itself.
local function note_unknowns(self, is_recorded)
  local notes, is_own, guessed_pools, mapped = self.unknown, self.is_own, false, false
  for _, segment in ipairs(self.segments) do
    guessed_pools, mapped = guessed_pools or segment.pool_unknown == true, mapped or segment.mapped
  end
  if not is_own then
    notes[#notes + 1] = "The file does not show the card's size, a limit, or what other processes held."
  end
  if self.request and not self.free then notes[#notes + 1] = "It does not show what was free, which is taken as 0." end
  if not self.request and self.events <= 1 then
    notes[#notes + 1] = "There is no trace, so an earlier OOM or a higher peak would not show."
  end
  if self.inferred and self.kinds.other < self.parts.live then
    notes[#notes + 1] = "Kinds are inferred from stacks, sizes and lifetimes."
  end
  if is_recorded then return end
  if self.host_live > 0 then notes[#notes + 1] = "Idle bytes in host pages are counted with the device's." end
  if self.index < self.events then
    notes[#notes + 1] =
      "Blocks that were freed later are taken to be rounded to 512 bytes; more rounding shows as idle."
  end
  if guessed_pools then notes[#notes + 1] = "Segments that were released later are taken to be in no private pool." end
  if mapped and is_own then
    notes[#notes + 1] = "The file does not show page sizes, or when idle pages changed stream, so the idle parts are "
      .. "estimates. Their sum is exact."
  end
end

---@param snap moonpool.Snapshot
---@param device integer? By default, that of the last OOM, or else the fullest.
---@return moonpool.Diagnosis
function diagnosis.of(snap, device)
  local failed = device_of_last_oom(snap, device)
  device = failed or device or fullest_device(snap)
  local trace, own = snap:trace(device), snap.own[device]
  local own_oom, oom_index = own and own.last_oom, last_oom_index(trace)
  -- History may have been turned off since an earlier OOM.
  if own_oom and oom_index and trace:column("size")[oom_index] ~= own_oom.size then oom_index = nil end
  local workspace = own_oom and own_oom.optional and own_oom
  if workspace then
    own_oom, oom_index = nil, nil
  end
  local index = oom_index or own_oom and trace.count or moment.peak(snap, device)
  ---@type moonpool.Diagnosis
  local self = {
    cause = "none",
    device = device,
    is_own = own ~= nil,
    index = index,
    events = trace.count,
    capacity = own and own.capacity,
    limit = own and own.limit,
    limited = false,
    card = holders.read(own_oom and own_oom.holders),
    lacked = own_oom and type(own_oom.lacked) == "number" and own_oom.lacked > 0 and own_oom.lacked or nil,
    refused_workspace_bytes = workspace and workspace.size or nil,
    segments = moment.segments(snap, device, index),
    parts = {},
    reserved = 0,
    host_live = 0,
    asleep_live = 0,
    host_sites = {},
    largest_idle_bytes = 0,
    sites = {},
    pins = {},
    pools = {},
    holders = {},
    kinds = {},
    inferred = true,
    expected = {},
    ends = {},
    peak_live = 0,
    room_bytes = 0,
    outlook = {},
    other_policies = {},
    unknown = {},
  }
  local entry = oom_index and trace:entry(oom_index) --[[@as table?]]
  if own_oom then
    self.request =
      { size = own_oom.size, stream = own_oom.stream, pool = own_oom.pool, capturing = own_oom.capturing == true }
    self.request.waking, self.request.by_pool_allocator = own_oom.waking == true, own_oom.by_pool_allocator == true
    self.free, self.limit, self.request.frames = own_oom.free, tonumber(own_oom.limit), entry and entry.frames
  elseif entry then
    local pool = containers.pool_number(entry.pool_id) or 0
    self.request = { size = entry.size, stream = entry.stream, pool = pool, frames = entry.frames }
    self.free = tonumber(entry.device_free)
  end
  local request = self.request
  if request then request.time_us = tonumber((own_oom or entry or {}).time_us) end
  local stream, pool = request and request.stream or main_stream(self.segments), request and request.pool or 0
  local on_device = set_away_apart(self)
  local measured = own_oom or parts.of(on_device, stream, pool)
  if own_oom then
    self.host_live, self.asleep_live = own_oom.host_live or 0, own_oom.asleep_live or 0
  end
  for _, name in ipairs(parts.NAMES) do
    self.parts[name] = measured[name]
  end
  self.reserved = parts.reserved(measured)
  find_kinds_and_step(self, snap.view_of or snap, own_oom or {})
  local job = request and timeline.of_oom(snap.view_of or snap, self)
  if job and job.precedent then
    self.outlook = { step = job.precedent, rest_bytes = edit.of(job):peak() - job.live_bytes }
  end
  name_cause(self)
  list_holders(self)
  if job then find_remedies(self, snap.view_of or snap, job) end
  note_unknowns(self, own_oom ~= nil)
  if own_oom and not oom_index then
    table.insert(self.unknown, "The trace no longer holds the OOM, so the call sites are those at the snapshot.")
  end
  return self
end

return diagnosis

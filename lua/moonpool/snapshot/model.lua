-- The snapshot model: the same for every generation of PyTorch's format, and for a file, a live job or a spec.

local failure = require("moonpool.failure")
local lifetimes = require("moonpool.snapshot.lifetimes")
local moment = require("moonpool.snapshot.moment")
local read = require("moonpool.snapshot.read")
local rows = require("moonpool.snapshot.rows")
local strict = require("moonpool.strict")
local tenants = require("moonpool.snapshot.tenants")
local traces = require("moonpool.snapshot.trace")
local upgrade = require("moonpool.snapshot.upgrade")

local model = {}

---The methods that are for users.
---@type table<string, boolean>
model.PUBLIC_METHODS = {}
for name in ("segments blocks events streams pools at peak owner former_tenants devices pinned"):gmatch("%S+") do
  model.PUBLIC_METHODS[name] = true
end

---@class moonpool.Block
---@field address integer
---@field size integer
---@field requested integer 0 if it is idle.
---@field state "live"|"pending"|"idle"
---@field frames table[]?
---@field host_bytes integer? Of what was requested: those in host pages.
---@field region string?
---@field asleep boolean?

---@class moonpool.Segment
---@field device integer
---@field address integer
---@field size integer
---@field stream integer
---@field pool integer 0 for the default pool.
---@field pool_unknown boolean? At an earlier moment: the file does not say, so `pool` is 0.
---@field mapped boolean
---@field small boolean
---@field blocks moonpool.Block[]

---Something that PyTorch's traces lack. It comes after `at` entries, or describes the next one.
---@class moonpool.Mark
---@field at integer
---@field kind string
---@field value any

---What moonpool recorded of a device.
---@class moonpool.OwnDevice
---@field capacity integer
---@field limit integer?
---@field dropped_events integer
---@field marks moonpool.Mark[]
---@field last_oom table<string, any>?
---@field peak_live integer
---@field steps moonpool.StepRecord[]
---@field step integer? The steps that had ended, if that is known.
---@field census {allocations_since: integer, expected: table<string, integer>, blocks: table[]}?
---@field host_blocks {address: integer, host_bytes: integer}[]?
---@field regions {name: string, asleep: boolean?, segments: integer[]}[]?

---@class moonpool.Snapshot
---@field path string
---@field tree table As the file has it.
---@field own table<integer, moonpool.OwnDevice> By device.
---@field by_device table<integer, moonpool.Segment[]> By address.
---@field pinned_segments moonpool.Segment[]? PyTorch's pinned host memory. An earlier moment has none.
---@field traces table<integer, moonpool.Trace> By device, from 0.
---@field step_times integer[] The times at which the optimiser finished a step, in order.
---@field known_lifetimes table<integer, moonpool.Lifetimes>
---@field view_of moonpool.Snapshot? If it is an earlier moment of that one. `tree` is then that one's.
local Snapshot = {
  segments = rows.segments,
  blocks = rows.blocks,
  pinned = rows.pinned,
  events = rows.events,
  streams = rows.streams,
  pools = rows.pools,
  owner = rows.owner,
  former_tenants = tenants.former,
}
Snapshot.__index = Snapshot

---@param device integer
---@return moonpool.Trace
function Snapshot:trace(device)
  return self.traces[device] or traces.new()
end

---@param device integer
---@return moonpool.Segment[]
function Snapshot:segments_of(device)
  return self.by_device[device] or {}
end

---@param device integer
---@return moonpool.Mark[]
function Snapshot:marks(device)
  return self.own[device] and self.own[device].marks or {}
end

---Whether the job had PyTorch's expandable segments. Older files have no settings.
---@param device integer
---@return boolean
function Snapshot:is_expandable(device)
  local settings, is_mapped = self.tree.allocator_settings, false
  for _, segment in ipairs(self:segments_of(device)) do
    is_mapped = is_mapped or segment.mapped
  end
  return not self.own[device] and (is_mapped or type(settings) == "table" and settings.expandable_segments == true)
end

---@param device integer
---@return moonpool.Lifetimes
function Snapshot:lifetimes(device)
  self.known_lifetimes[device] = self.known_lifetimes[device] or lifetimes.of(self, device)
  return self.known_lifetimes[device]
end

---The moments at which a step ended, in order.
---@param device integer
---@return integer[]
function Snapshot:step_indexes(device)
  local indexes, trace, at = {}, self:trace(device), 0
  for _, mark in ipairs(self:marks(device)) do
    if mark.kind == "step" and mark.at <= trace.count then indexes[#indexes + 1] = mark.at end
  end
  local times = trace:column("time_us")
  for _, time_us in ipairs(self.own[device] and {} or self.step_times) do
    while at < trace.count and not (type(times[at + 1]) == "number" and times[at + 1] > time_us) do
      at = at + 1
    end
    if at > 0 then indexes[#indexes + 1] = at end
  end
  return indexes
end

---Those that have a segment, an event or an OOM, in order.
---@return integer[]
function Snapshot:devices()
  local used = {}
  for device in pairs(self.by_device) do
    used[device] = true
  end
  for device, trace in pairs(self.traces) do
    -- PyTorch notes each snapshot on every device.
    for _, action in ipairs(trace:column("action")) do
      if action ~= "snapshot" then used[device] = true end
      if used[device] then break end
    end
  end
  for device, own in pairs(self.own) do
    used[device] = used[device] or own.last_oom
  end
  local devices = {}
  for device in pairs(used) do
    devices[#devices + 1] = device
  end
  table.sort(devices)
  return devices
end

---Raises a failure unless the device is one of those, or nil.
---@param device integer?
---@return integer[] devices That one, or all.
function Snapshot:choose_devices(device)
  local devices = self:devices()
  for _, used in ipairs(devices) do
    if used == device then return { device } end
  end
  if not device then return devices end
  local others = devices[1] and "; it has device " .. table.concat(devices, ", ") or ""
  return failure.raise("%s: it has no device %d%s", self.path, device, others)
end

---The one with the longest trace, or else the most reserved.
---@return integer
function Snapshot:main_device()
  local best, most = 0, -1
  for _, device in ipairs(self:devices()) do
    local weight = self:trace(device).count > 1 and self:trace(device).count * 2 ^ 53 or 0
    for _, segment in ipairs(self:segments_of(device)) do
      weight = weight + segment.size
    end
    if weight > most then
      best, most = device, weight
    end
  end
  return best
end

---One device as it was just after an event; at 0, before the first.
---@param index integer|{index: integer, device: integer}
---@param device integer?
---@return moonpool.Snapshot
function Snapshot:at(index, device)
  if type(index) == "table" then return self:at(index.index, index.device) end
  device = self:choose_devices(device or self:main_device())[1]
  local trace, own = self:trace(device), self.own[device]
  if type(index) ~= "number" or index % 1 ~= 0 or index < 0 or index > trace.count then
    error(("an event's index is from 0 to %d, not %s"):format(trace.count, strict.show(index)), 0)
  end
  local view =
    { path = self.path, tree = self.tree, step_times = self.step_times, own = {}, traces = {}, known_lifetimes = {} }
  view.view_of, view.by_device = self.view_of or self, { [device] = moment.segments(self, device, index) }
  for slot = 0, math.min(device, #self.traces) do
    view.traces[slot] = slot == device and trace:slice(1, index) or traces.new()
  end
  view.own[device] = own and { capacity = own.capacity, limit = own.limit, dropped_events = 0, marks = own.marks }
  return setmetatable(view, Snapshot)
end

---One device as it was when it had the most in use.
---@param device integer?
---@return moonpool.Snapshot
function Snapshot:peak(device)
  device = device or self:main_device()
  return self:at(moment.peak(self, device), device)
end

---@param value any
---@return boolean
function model.is(value)
  return getmetatable(value) == Snapshot
end

---Raises a failure, which does not name the file, for a tree that is no snapshot.
---@param tree any
---@param path string
---@return moonpool.Snapshot
function model.from_tree(tree, path)
  local self = read.tree(tree) --[[@as moonpool.Snapshot]]
  self.path, self.known_lifetimes = path, {}
  upgrade.apply(setmetatable(self, Snapshot))
  return self
end

return model

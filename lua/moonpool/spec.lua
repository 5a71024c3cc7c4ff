-- `require "moonpool.spec"`: a fake device for busted specs of a policy. docs/policies.md is its manual.

local export = require("moonpool.snapshot.export")
local native = require("moonpool.native")
local ranges = require("moonpool.snapshot.ranges")
local size = require("moonpool.size")
local strict = require("moonpool.strict")

local spec = { KiB = size.KiB, MiB = size.MiB, GiB = size.GiB }

---@alias moonpool.spec.Size number|string

---@class moonpool.spec.Options
---@field policy string? A shipped name or a file, with options. With `source`, the name that errors show.
---@field source string? A policy's text.
---@field env table<string, string>? All that `mp.env` sees.
---@field out string? The folder under which the policy writes. By default it writes nothing.
---@field capacity moonpool.spec.Size? By default 80 GiB.
---@field lag integer? The launches after which any stream's work finishes. By default 0.
---@field allow_faults boolean? Go on when a hook fails, as a job would.
---@field granularity moonpool.spec.Size? Of pages. By default 2 MiB.
---@field no_mapping boolean? Have no virtual memory management.
---@field old_driver boolean? Have no context-wide events, as before CUDA 12.5.
---@field host_memory moonpool.spec.Size? For host pages and sleeping regions. By default 1 TiB.
---@field no_host_pages boolean? Refuse them, as before CUDA 12.2.

local OPTIONS = { host_memory = true, no_host_pages = true }
for name in ("policy source env out capacity lag allow_faults granularity no_mapping old_driver"):gmatch("%S+") do
  OPTIONS[name] = true
end

---@class moonpool.spec.Block
---@field address integer
---@field size integer As it was asked for.

---@class moonpool.spec.Stream
---@field id integer What hooks see as `stream`.
---@field package device moonpool.spec.Device
local Stream = {}
Stream.__index = Stream

---@class moonpool.spec.Pool
---@field id integer What hooks see as `pool`.
---@field package device moonpool.spec.Device
local Pool = {}
Pool.__index = Pool

---@class moonpool.spec.Device
---@field id integer
---@field default_stream moonpool.spec.Stream
---@field package machine moonpool.Machine
---@field package shared {options: moonpool.spec.Options, log: string[], names: integer, faults: integer}
local Device = {}
Device.__index = Device

---@param value moonpool.spec.Size
---@return integer
local function bytes(value)
  if type(value) == "number" then return value end
  if type(value) ~= "string" then error('a size is a number or a string such as "2MiB", not ' .. strict.show(value)) end
  local parsed, problem = size.parse(value)
  return parsed or error(problem)
end

---@param stream moonpool.spec.Stream?
---@return integer
local function handle(stream)
  if stream and getmetatable(stream) ~= Stream then error("a stream comes from device:stream()") end
  return stream and stream.id or 0
end

---Follows every action: a broken invariant, a violation on the fake or a failed hook is an error in the spec.
---@param self moonpool.spec.Device
---@param ... any
---@return any ...
local function audited(self, ...)
  local machine, shared = self.machine, self.shared
  local lines = machine:take_log()
  table.move(lines, 1, #lines, #shared.log + 1, shared.log)
  local problem = machine:take_violation() or select(2, machine:check())
  if problem then error(problem) end
  if lines[1] and not shared.options.allow_faults then
    local before = shared.faults
    shared.faults = machine:stats(self.id).policy_faults
    if shared.faults > before then error(table.concat(lines, "\n")) end
  end
  return ...
end

---@param self moonpool.spec.Device
---@param result any
---@param problem string?
---@return any
local function must(self, result, problem)
  return audited(self, result) or error(problem)
end

---@param body function
---@param finish function
---@return any ...
local function finally(body, finish)
  return (function(ok, ...)
    finish()
    if not ok then error((...), 0) end
    return ...
  end)(pcall(body))
end

---Several devices under one allocator.
---@param count integer
---@param options moonpool.spec.Options?
---@return moonpool.spec.Device ...
function spec.devices(count, options)
  options = options or {}
  local are_known, problem = pcall(strict.keys, "option", options, OPTIONS)
  if not are_known then error(problem) end
  local machine = native.machine({
    devices = count,
    capacity = bytes(options.capacity or "80GiB"),
    host_memory = bytes(options.host_memory or 0),
    no_host_pages = options.no_host_pages,
    lag = options.lag,
    granularity = bytes(options.granularity or 0),
    no_mapping = options.no_mapping,
    old_driver = options.old_driver,
  })
  local shared, devices = { options = options, log = {}, names = 0, faults = 0 }, {}
  for id = 0, count - 1 do
    local device = setmetatable({ id = id, machine = machine, shared = shared }, Device)
    device.default_stream = setmetatable({ id = 0, device = device }, Stream)
    devices[id + 1] = device
  end
  devices[1]:load(options.policy or options.source and "inline.lua" or "default", options.source)
  collectgarbage("step", 6000) -- Lua cannot see the megabytes behind the devices of earlier specs.
  return unpack(devices)
end

---@param options moonpool.spec.Options?
---@return moonpool.spec.Device
function spec.device(options)
  return (spec.devices(1, options))
end

---What `moonpool why --json` says of the snapshot that an OOM left. The device needs an `out` folder.
---@param message string From `try_alloc`.
---@return table
function spec.why(message)
  local path = tostring(message):match("run `moonpool why` on (.*)$")
  if not path then error("the message names no snapshot; give the device an `out` folder", 2) end
  return require("moonpool.report.why").data(
    require("moonpool.why.diagnosis").of(require("moonpool.snapshot").open(path))
  )
end

---Replaces the policy.
---@param policy string
---@param source string?
function Device:load(policy, source)
  local environment = {}
  for name, value in pairs(self.shared.options.env or {}) do
    environment[#environment + 1] = name .. "=" .. value
  end
  must(self, self.machine:load(policy, source, environment, self.shared.options.out))
end

---Allocates a block, and queues work on it.
---@param amount moonpool.spec.Size
---@param stream moonpool.spec.Stream?
---@return moonpool.spec.Block? block
---@return string? message
---@return string? error "oom", "sticky", "driver", ...
function Device:try_alloc(amount, stream)
  local address, message, kind = audited(self, self.machine:alloc(self.id, bytes(amount), handle(stream)))
  if not address then return nil, message, kind end
  return { address = address, size = bytes(amount) }
end

---The same, but a failure is an error.
---@param amount moonpool.spec.Size
---@param stream moonpool.spec.Stream?
---@return moonpool.spec.Block
function Device:alloc(amount, stream)
  local block, message = self:try_alloc(amount, stream)
  return block or error(message)
end

---@param ... moonpool.spec.Block
function Device:free(...)
  for index = 1, select("#", ...) do
    local block = select(index, ...) or error(("block %d is nil"):format(index))
    must(self, self.machine:free(block.address))
  end
end

function Device:step()
  must(self, self.machine:step())
end

---Lets time pass, at once, with each tick that falls in it. From the first call on, nothing else moves a hook's clock.
---@param seconds number
function Device:wait(seconds)
  if type(seconds) ~= "number" or not (seconds >= 0 and seconds <= 1e8) then
    error("wait takes from 0 to 100000000 seconds, not " .. strict.show(seconds))
  end
  local next_tick = audited(self, self.machine:pass_time(0))
  while next_tick <= seconds + 1e-6 do
    seconds, next_tick = seconds - next_tick, audited(self, self.machine:pass_time(next_tick))
  end
  audited(self, self.machine:pass_time(math.max(0, seconds)))
end

function Device:empty_cache()
  must(self, self.machine:empty_cache(self.id))
end

---@param amount moonpool.spec.Size
function Device:set_limit(amount)
  must(self, self.machine:set_limit(self.id, bytes(amount)))
end

---@param phase string?
function Device:set_phase(phase)
  must(self, self.machine:set_phase(phase))
end

---@param tag string?
function Device:set_tag(tag)
  must(self, self.machine:set_tag(tag))
end

---Runs `body` with requests going to a region.
---@param name string
---@param body function
---@return any ... What it returns.
function Device:region(name, body)
  must(self, self.machine:region_begin(name))
  return finally(body, function()
    must(self, self.machine:region_end())
  end)
end

---A failure is an error.
---@param name string
---@param keep boolean? False drops its contents.
function Device:sleep(name, keep)
  must(self, self.machine:sleep(name, keep ~= false))
end

---@param name string
function Device:wake(name)
  must(self, self.machine:wake(name))
end

---@param name string
---@param keep boolean? False drops its contents, if it sleeps.
function Device:offer(name, keep)
  must(self, self.machine:offer(name, keep ~= false))
end

---Plays another job that is short, and so calls the `give` hook.
---@param amount moonpool.spec.Size
---@param details {asker: string?, waited: number?}?
---@return integer given
function Device:ask(amount, details)
  details = details or {}
  strict.keys("detail", details, { asker = true, waited = true })
  return audited(self, self.machine:ask(self.id, bytes(amount), details.asker, details.waited))
end

---Puts another job on the card, in place of any foreign bytes. It gives what it has idle, unless it `refuses`. Its
---live bytes become idle once it has been waited for during `peak` seconds, which takes no real time.
---@param job {live: moonpool.spec.Size?, idle: moonpool.spec.Size?, peak: number?, refuses: boolean?}
function Device:set_neighbour(job)
  strict.keys("field", job, { live = true, idle = true, peak = true, refuses = true })
  self.machine:set_neighbour(self.id, bytes(job.live or 0), bytes(job.idle or 0), job.peak or math.huge, job.refuses)
end

---That job's `live` and `idle` bytes, how many `asks` it has had, and the seconds that it has been `waited` for.
---@return table<string, number>
function Device:neighbour()
  return self.machine:neighbour()
end

---Lets another device use this one's mapped pages.
---@param peer moonpool.spec.Device
function Device:enable_peer(peer)
  must(self, self.machine:enable_peer(self.id, peer.id))
end

---Exports a block by legacy IPC. That is an error unless it lies in a plain segment.
---@param block moonpool.spec.Block
function Device:share(block)
  audited(self, self.machine:share(block.address))
end

---@param block moonpool.spec.Block
---@param offset integer
---@param data string
function Device:write(block, offset, data)
  audited(self, self.machine:write(block.address + offset, data))
end

---@param block moonpool.spec.Block
---@param offset integer
---@param count integer
---@return string
function Device:read(block, offset, count)
  return (audited(self, self.machine:read(block.address + offset, count)))
end

---Says how much of the card other processes hold.
---@param amount moonpool.spec.Size
function Device:set_foreign(amount)
  self.machine:set_foreign(self.id, bytes(amount))
end

---Sets what the "host" remedy calls.
---@param reclaim fun(bytes: integer, device: integer)?
function Device:on_reclaim(reclaim)
  must(self, self.machine:set_reclaim(reclaim))
end

---The members of moonpool_stats, such as `reserved_bytes.all.peak`.
---@return table
function Device:stats()
  return assert(self.machine:stats(self.id))
end

---By address. Each has address, size, backing, pool, small, and blocks with address, size, requested, stream and state.
---Where they apply, a segment has region and asleep, and a block host_bytes.
---@return table[]
function Device:segments()
  local segments = assert(self.machine:copy(self.id)).segments
  ranges.sort(segments)
  return segments
end

---A line for each segment, by address, such as "4MiB live, 16MiB idle". A stitch that is in use has one too.
---@return string[]
function Device:layout()
  local lines = {}
  for index, segment in ipairs(self:segments()) do
    local blocks = {}
    for at, block in ipairs(segment.blocks) do
      blocks[at] = size.exact(block.size) .. " " .. block.state
    end
    lines[index] = (segment.backing == "stitch" and "stitch: " or "") .. table.concat(blocks, ", ")
  end
  return lines
end

---The trace, as a snapshot has it: each entry has action, addr, size, stream and time_us.
---@return table[]
function Device:events()
  return export.trace(assert(self.machine:copy(self.id, true))):entries()
end

---Ends the job: calls on_exit, and waits for the policy's files.
function Device:exit()
  audited(self, self.machine:finish())
end

---What the policy has logged, and the reports of its faults.
---@return string[]
function Device:log()
  return self.shared.log
end

---@return moonpool.spec.Stream
function Device:stream()
  self.shared.names = self.shared.names + 1
  return setmetatable({ id = self.shared.names * 0x1000, device = self }, Stream)
end

---A private pool, retained once.
---@param options {mapped: boolean?}? Under PyTorch, a graph's pool is `mapped` and a MemPool is not.
---@return moonpool.spec.Pool
function Device:pool(options)
  self.shared.names = self.shared.names + 1
  must(self, self.machine:pool_retain(self.id, self.shared.names))
  if options and options.mapped then
    must(self, self.machine:pool_configure(self.id, self.shared.names, false, false, true))
  end
  return setmetatable({ id = self.shared.names, device = self }, Pool)
end

---Queues work on a block, and tells the allocator with record_stream.
---@param block moonpool.spec.Block
function Stream:use(block)
  must(self.device, self.device.machine:record_stream(block.address, self.device.id, self.id))
  self:launch(block)
end

---Queues work, on a block if one is given, without telling the allocator.
---@param block moonpool.spec.Block?
function Stream:launch(block)
  self.device.machine:launch(self.device.id, self.id, block and block.address or 0, block and block.size or 0)
  audited(self.device)
end

---From now on it finishes nothing. Waiting for it without a time-out is an error.
function Stream:stall()
  self.device.machine:stall(self.device.id, self.id, true)
end

---Ends a stall, and finishes all its work.
function Stream:finish()
  self.device.machine:stall(self.device.id, self.id, false)
end

---From now on its work finishes after this many more launches on the device, or when it is waited for.
---@param launches integer
function Stream:lag(launches)
  self.device.machine:set_lag(self.device.id, self.id, launches)
end

---@return integer
function Stream:pending_bytes()
  return self.device.machine:pending_bytes(self.device.id, self.id)
end

---Runs `body` while this stream is being captured into a graph.
---@param body function
---@return any ... What it returns.
function Stream:capture(body)
  local device = self.device
  must(device, device.machine:capture_begin(device.id))
  device.machine:stream_begin_capture(device.id, self.id)
  return finally(body, function()
    device.machine:stream_end_capture(device.id, self.id)
    must(device, device.machine:capture_end(device.id))
  end)
end

---Runs the graph that it captured last.
function Stream:launch_graph()
  audited(self.device, self.device.machine:launch_graph(self.device.id, self.id))
end

---Runs `body` with requests routed to this pool: all of them, or those of one stream.
---@param body function
---@param stream moonpool.spec.Stream?
---@return any ... What it returns.
function Pool:route(body, stream)
  local device = self.device
  must(device, device.machine:route_begin(device.id, self.id, stream and handle(stream)))
  return finally(body, function()
    must(device, device.machine:route_end(device.id, self.id))
  end)
end

function Pool:release()
  must(self.device, self.device.machine:pool_release(self.device.id, self.id))
end

local OWN_LINE = "^" .. debug.getinfo(1, "S").short_src:gsub("%p", "%%%0") .. ":%d+: (.*)"

---Moves an error from a line of this file to the line that called it. Call it in tail position.
---@param ok boolean
---@param ... any
---@return any ...
local function at_callers_line(ok, ...)
  if ok then return ... end
  local own = type((...)) == "string" and (...):match(OWN_LINE)
  error(own or (...), own and 2 or 0)
end

for _, functions in ipairs({ spec, Device, Stream, Pool }) do
  ---@cast functions table<string, any>
  for name, body in pairs(functions) do
    if type(body) == "function" then
      functions[name] = function(...)
        return at_callers_line(pcall(body, ...))
      end
    end
  end
end

return spec

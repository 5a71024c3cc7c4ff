-- `trace`: events as lines. Blocks are b1, b2... and segments s1, s2..., in the order that they first appear.

local rows = require("moonpool.snapshot.rows")
local size = require("moonpool.size")
local stacks = require("moonpool.snapshot.stacks")
local text = require("moonpool.text")
local traces = require("moonpool.snapshot.trace")

local listing = {}

---@class moonpool.Filter
---@field device integer?
---@field stream integer?
---@field min_size integer?
---@field max_size integer?
---@field actions table<string, boolean>?
---@field site string? A free passes if its block's allocation does.
---@field last integer?
---@field stacks boolean?

local LINE_TO_SIZE = "%9s %11s  %-14s %-8s %11s"
local LINE_TO_STREAM, LINE = LINE_TO_SIZE .. "  %s", LINE_TO_SIZE .. "  %-14s %s"
local PREFIXES = { alloc = "b", annotate = "b", free = "b", free_requested = "b", free_completed = "b" }
PREFIXES.segment_alloc, PREFIXES.segment_free = "s", "s"

---Gives a function to call for each entry in turn. It gives the entry's name, and where its block was allocated.
---@param trace moonpool.Trace
---@return fun(index: integer): string, integer?
local function namer(trace)
  local action, addr = trace:column("action"), trace:column("addr")
  local numbers, counts, births = { b = {}, s = {} }, { b = 0, s = 0 }, {}
  return function(index)
    local what, address = action[index], addr[index]
    local prefix = type(address) == "number" and address == address and PREFIXES[what]
    if not prefix then return "" end
    if what == "alloc" or what == "segment_alloc" or not numbers[prefix][address] then
      counts[prefix] = counts[prefix] + 1
      numbers[prefix][address] = counts[prefix]
      if prefix == "b" then births[address] = what == "alloc" and index or nil end
    end
    local name, birth = prefix .. numbers[prefix][address], prefix == "b" and births[address] or nil
    if traces.FREES[what] or what == "segment_free" then numbers[prefix][address] = nil end
    return name, birth
  end
end

---@param trace moonpool.Trace
---@param filter moonpool.Filter
---@return fun(index: integer, birth: integer?): boolean
local function tester(trace, filter)
  local action, sizes, stream = trace:column("action"), trace:column("size"), trace:column("stream")
  local frames, matches = trace:column("frames"), filter.site and stacks.matcher(filter.site)
  return function(index, birth)
    local bytes = tonumber(sizes[index]) or 0
    return (not filter.actions or filter.actions[action[index]] == true)
      and (not filter.stream or stream[index] == filter.stream)
      and not (bytes < (filter.min_size or 0) or bytes > (filter.max_size or math.huge))
      and (not matches or matches(frames[index]) or birth ~= nil and matches(frames[birth]))
  end
end

---A long trace has few actions, sizes, streams and stacks, and each is put into words once.
---@param make fun(value: any): any
---@return table
local function remembered(make)
  return setmetatable({}, {
    __index = function(known, value)
      known[value] = make(value)
      return known[value]
    end,
  })
end

---@param frames table[]
---@return string[]
local function stack_lines(frames)
  local lines = {}
  for index, fold in ipairs(stacks.fold(frames)) do
    local folded = fold.folded and ("(%s in %s)"):format(size.counted(#fold.folded, "frame"), fold.text)
    lines[index] = (" "):rep(25) .. (folded or fold.text)
  end
  return lines
end

---@param event table
---@param name string
---@param start_us number?
---@param trace moonpool.Trace
---@param words table<string, table>
---@return string
local function line_of(event, name, start_us, trace, words)
  local free = event.action == "oom" and tonumber(trace:column("device_free")[event.index])
  local detail = event.site ~= stacks.NONE and event.site or ""
  local fact = free and ("with %s free"):format(size.format(free))
    or event.action == "annotate" and event.label and ('"%s"'):format(text.one_line(event.label))
    or name == "" and traces.RESERVED_SIGNS[event.action] and "at " .. size.hex(event.address)
  if fact then detail = detail == "" and fact or fact .. "  " .. detail end
  local seconds = event.time_us and start_us and ("%.6f"):format((event.time_us - start_us) / 1e6) or ""
  local stream = event.stream and words.stream[event.stream] or ""
  local form = detail ~= "" and LINE or stream ~= "" and LINE_TO_STREAM or LINE_TO_SIZE
  return form:format(event.index, seconds, words.action[event.action], name, words.size[event.size], stream, detail)
end

---@param snap moonpool.Snapshot
---@param device integer
---@param filter moonpool.Filter
---@param write fun(line: string)
local function list_device(snap, device, filter, write)
  local trace, passed = snap:trace(device), 0
  local name_of, passes = namer(trace), tester(trace, filter)
  for index = 1, filter.last and trace.count or 0 do
    if passes(index, select(2, name_of(index))) then passed = passed + 1 end
  end
  local to_skip, steps, step = passed - (filter.last or 0), snap:step_indexes(device), 1
  local start_us = rows.event(snap, device, 1).time_us
  write(("Device %d, with %s"):format(device, size.counted(trace.count, "event")))
  write(LINE:format("event", "seconds", "action", "name", "size", "stream", "call site"))
  local words = { action = remembered(text.one_line), size = remembered(size.format) }
  words.stream, words.stack = remembered(size.hex), remembered(stack_lines)
  local ended = 0 -- Steps with nothing to show between them share a line.
  local function write_steps()
    if ended > 0 then
      write((" "):rep(23) .. "-- the end of " .. (ended > 1 and size.counted(ended, "step") or "a step"))
    end
    ended = 0
  end

  name_of = namer(trace)
  for index = 1, trace.count do
    local name, birth = name_of(index)
    local shown = passes(index, birth)
    to_skip = to_skip - (shown and 1 or 0)
    if shown and to_skip < 0 then
      local event = rows.event(snap, device, index)
      write_steps()
      write(line_of(event, name, start_us, trace, words))
      if filter.stacks and event.frames then
        for _, line in ipairs(words.stack[event.frames]) do
          write(line)
        end
      end
    end
    while steps[step] and steps[step] <= index do
      step, ended = step + 1, ended + (to_skip < 0 and 1 or 0)
    end
  end
  write_steps()
  if to_skip >= 0 then write("No event passes the filters.") end
end

---@param snap moonpool.Snapshot
---@param filter moonpool.Filter
---@param write fun(line: string)
function listing.write(snap, filter, write)
  local count = 0
  for _, device in ipairs(snap:choose_devices(filter.device)) do
    if snap:trace(device).count > 0 then
      if count > 0 then write("") end
      list_device(snap, device, filter, write)
      count = count + 1
    end
  end
  if count == 0 then write("The snapshot has no trace.") end
end

---@param snap moonpool.Snapshot
---@return string
function listing.text(snap)
  local lines = {}
  listing.write(snap, {}, function(line)
    lines[#lines + 1] = line
  end)
  return table.concat(lines, "\n") .. "\n"
end

return listing

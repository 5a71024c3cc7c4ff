-- The two HTML pages. Each is one file: the data from here, and a script from assets/ that draws it.

local advice = require("moonpool.why.advice")
local assets = require("moonpool.report.assets")
local holders = require("moonpool.why.holders")
local kinds = require("moonpool.snapshot.kinds")
local live_kinds = require("moonpool.why.kinds")
local markup = require("moonpool.report.markup")
local parts = require("moonpool.why.parts")
local size = require("moonpool.size")
local stacks = require("moonpool.snapshot.stacks")
local why = require("moonpool.report.why")

local plots = {}

local list = kinds.list
local MOST_TIMES = 20000

---Gives a function that numbers values from 0 as they come, and the list of what `make` made of each.
---@param make fun(value: any): any
---@return fun(value: any): integer
---@return any[]
local function numberer(make)
  local numbers, made = {}, list({})
  return function(value)
    if not numbers[value] then
      numbers[value], made[#made + 1] = #made, make(value)
    end
    return numbers[value]
  end,
    made
end

---A stack is its site's number, and then for each fold its label, whether it is the user's, and the frames in it.
---@param data table
---@return fun(frames: any): integer
local function stack_numberer(data)
  local string_number, stack_number
  string_number, data.strings = numberer(tostring)
  stack_number, data.stacks = numberer(function(frames)
    ---@type any[]
    local stack = list({ string_number(stacks.site(frames)) })
    for _, fold in ipairs(stacks.fold(frames)) do
      local entry = list({ string_number(fold.text), fold.own and 1 or 0 })
      for _, frame in ipairs(fold.folded or {}) do
        entry[#entry + 1] = string_number(frame)
      end
      stack[#stack + 1] = entry
    end
    return stack
  end)
  return function(frames)
    return stack_number(type(frames) == "table" and frames[1] and frames or false)
  end
end

---In order of birth. Moments are given as differences, which are short.
---@param b moonpool.BlockLifetimes
---@param stack_number fun(frames: any): integer
---@param stream_number fun(stream: integer): integer
---@return table
local function blocks_data(b, stack_number, stream_number)
  local data, born = {}, 0
  for column in ("born life pending address requested stack stream"):gmatch("%S+") do
    data[column] = list({})
  end
  for at, id in ipairs(b.by_birth) do
    data.born[at], data.life[at], data.pending[at] =
      b.born[id] - born, b.died[id] - b.born[id], b.died[id] - b.freed[id]
    data.address[at], data.requested[at], born = b.address[id], b.requested[id], b.born[id]
    data.stack[at], data.stream[at] = stack_number(b.frames[id]), stream_number(b.stream[id])
  end
  return data
end

---@param snap moonpool.Snapshot
---@param device integer
---@param stack_number fun(frames: any): integer
---@return table
local function device_data(snap, device, stack_number)
  local trace, lifetimes = snap:trace(device), snap:lifetimes(device)
  local stream_number, streams = numberer(size.hex)
  local data = { device = device, count = trace.count, streams = streams, extents = list({}), ooms = list({}) }
  data.blocks, data.steps = blocks_data(lifetimes.blocks, stack_number, stream_number), list(snap:step_indexes(device))
  data.host = list({})
  for at, id in ipairs(next(lifetimes.away.host_bytes) and lifetimes.blocks.by_birth or {}) do
    data.host[#data.host + 1] = lifetimes.away.host_bytes[id] and list({ at - 1, lifetimes.away.host_bytes[id] })
  end
  for at, e in ipairs(lifetimes.extents) do
    data.extents[at] =
      list({ e.address, e.size, e.born, e.died, stream_number(e.stream), e.pool or 0, e.mapped and 1 or 0 })
  end
  for index, action in ipairs(trace:column("action")) do
    if action == "oom" then table.insert(data.ooms, list({ index, trace:column("size")[index] })) end
  end
  local times, first = trace:column("time_us"), trace:column("time_us")[1]
  data.stride, data.times = math.max(1, math.ceil(trace.count / MOST_TIMES)), list({})
  for index = 1, type(first) == "number" and trace.count or 0, data.stride do
    local since = type(times[index]) == "number" and times[index] - first
    data.times[#data.times + 1] = since and since % 1 == 0 and since or data.times[#data.times] or 0
  end
  return data
end

---@param d moonpool.Diagnosis
---@return table
local function diagnosis_data(d)
  local data = { device = d.device, index = d.index, headline = advice.headline(d), verdict = advice.verdict(d) }
  data.parts, data.advice, data.unknown = list(parts.listed(d)), list(advice.actions(d)), list(d.unknown)
  local story = { advice.story(d) }
  local others = holders.sentences(d.card, size.format, #d.card.others)
  table.move(others, 1, #others, #story + 1, story)
  data.story = story[1] and table.concat(story, " ")
  data.kinds, data.owners = list(live_kinds.listed(d.kinds)), why.owners(d)
  kinds.restore(data.owners)
  return data
end

---@param snap moonpool.Snapshot
---@param d moonpool.Diagnosis
---@param title string
---@param script string
---@return string
local function page(snap, d, title, script)
  local data = { diagnosis = diagnosis_data(d), devices = list({}) }
  local stack_number = stack_numberer(data)
  for index, device in ipairs(snap:devices()[1] and snap:devices() or { 0 }) do
    data.devices[index] = device_data(snap, device, stack_number)
  end
  return markup.fill(assets["page.html"], {
    title = title,
    name = markup.escape(markup.name(snap)),
    style = assets["page.css"],
    data = markup.data(data),
    -- Files that import each other become one module.
    script = (assets["page.js"] .. assets[script]):gsub("\nimport %b{} from [^\n]+", ""):gsub("\nexport ", "\n"),
  })
end

---@param snap moonpool.Snapshot
---@param d moonpool.Diagnosis
---@return string
function plots.trace(snap, d)
  return page(snap, d, "Allocations over time", "trace_plot.js")
end

---@param snap moonpool.Snapshot
---@param d moonpool.Diagnosis
---@return string
function plots.segments(snap, d)
  return page(snap, d, "Segments", "segment_plot.js")
end

return plots

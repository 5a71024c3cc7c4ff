-- Checks a hook's answer, and turns it into plain values for the core. Each check raises an error for nonsense.

local schema = require("moonpool.policy.schema")
local strict = require("moonpool.strict")
local suggest = require("moonpool.suggest")

local answers = {}

local LARGEST_BLOCK = 2 ^ 47

local REMEDIES = {}
for _, remedy in ipairs(schema.remedies) do
  REMEDIES[remedy[1]] = true
end

---@param what string
---@param expected string
---@param value any
local function refuse(what, expected, value)
  error(("%s must be %s, not %s"):format(what, expected, strict.show(value)), 0)
end

---@param what string
---@param value any
---@return number?
local function amount(what, value)
  if value ~= nil and not (type(value) == "number" and value >= 0) then refuse(what, "a number of 0 or more", value) end
  return value
end

---@param what string
---@param value any
---@return boolean?
local function flag(what, value)
  if value ~= nil and type(value) ~= "boolean" then refuse(what, "true or false", value) end
  return value
end

---@param answer any
---@param struct string
---@param example string
local function fields(answer, struct, example)
  if type(answer) ~= "table" then refuse("the answer", "such as " .. example, answer) end
  strict.keys("field in the answer:", answer, schema.fields[struct])
end

---@param answer any
---@param request moonpool.Request
---@return integer
function answers.round(answer, request)
  if type(answer) ~= "number" or answer % 512 ~= 0 or answer < request.size or answer > LARGEST_BLOCK then
    refuse("the answer", ("a multiple of 512 from the request (%d) to 2^47"):format(request.size), answer)
  end
  return answer
end

---@param answer any
---@return number? max_block
---@return number? min_remainder
---@return boolean? plain
---@return boolean? on_host
function answers.split(answer)
  fields(answer, "Split", "{ max_block = 200 * mp.MiB }")
  local max_block, min_remainder = rawget(answer, "max_block"), rawget(answer, "min_remainder")
  local plain, place = flag("plain", rawget(answer, "plain")), rawget(answer, "place")
  if place ~= nil and place ~= "device" and place ~= "host" then refuse("place", '"device" or "host"', place) end
  return amount("max_block", max_block), amount("min_remainder", min_remainder), plain, place and place == "host"
end

---@param what string
---@param value any
---@param least number
---@return number?
local function backing_size(what, value, least)
  if value ~= nil and not (type(value) == "number" and value >= least and value <= LARGEST_BLOCK) then
    refuse(what, ("a number from %d to 2^47"):format(least), value)
  end
  return value and math.ceil(value)
end

---@param answer any
---@param miss moonpool.Miss
---@return moonpool.Growth? growth Nil for pages where they will not do.
function answers.grow(answer, miss)
  fields(answer, "Growth", "{ page = 20 * mp.MiB } or { segment = miss.rounded }")
  local growth = {
    segment = backing_size("segment", rawget(answer, "segment"), miss.rounded),
    page = backing_size("page", rawget(answer, "page"), 1),
    unit = backing_size("unit", rawget(answer, "unit"), 1),
    stitch = amount("stitch", rawget(answer, "stitch") or nil),
    remember = amount("remember", rawget(answer, "remember")),
    borrow = flag("borrow", rawget(answer, "borrow")),
    apart = flag("apart", rawget(answer, "apart")),
  }
  if (growth.segment == nil) == (growth.page == nil) then error("the answer must have segment or page", 0) end
  if growth.segment and (growth.unit or growth.stitch) then error("unit and stitch go with page, not segment", 0) end
  growth.unit = growth.unit or growth.page
  return (growth.segment or not miss.plain) and growth or nil
end

---A negative target is what `reserved - wanted` gives when there is nothing to do.
---@param answer any
---@return number
function answers.gc_target(answer)
  if type(answer) ~= "number" or answer ~= answer then refuse("the answer", "a number of bytes", answer) end
  return math.ceil(math.max(answer, 0))
end

---@param answer any
---@param places table<table, integer> Where each entry that the hook was given stands in the core's list.
---@return integer[] order
---@return boolean all
function answers.gc(answer, places)
  if type(answer) ~= "table" then refuse("the answer", "a list of entries of idle", answer) end
  local order, taken, count = {}, {}, 0
  for key in pairs(answer) do
    if type(key) == "number" then
      count = count + 1
    elseif key ~= "all" then
      error(suggest.unknown("field in the answer:", key, { all = true }), 0)
    end
  end
  for index = 1, count do
    local victim = rawget(answer, index)
    local place = places[victim] or refuse("victim " .. index, "an entry of idle", victim)
    if not taken[place] then
      order[#order + 1], taken[place] = place, true
    end
  end
  return order, flag("all", rawget(answer, "all")) or false
end

---@param answer any
---@return string remedy
---@return number? bytes
---@return number? timeout_ms
function answers.oom(answer)
  if type(answer) == "string" then answer = { remedy = answer } end
  fields(answer, "Remedy", '"release" or { remedy = "wait", timeout_ms = 50 }')
  local remedy = rawget(answer, "remedy")
  if not REMEDIES[remedy] then error(suggest.unknown("remedy", remedy, REMEDIES), 0) end
  return remedy, amount("bytes", rawget(answer, "bytes")), amount("timeout_ms", rawget(answer, "timeout_ms"))
end

---@param answer any
---@param ask moonpool.Ask
---@return number trim
---@return table<integer, boolean> sleeps By place in `offered`.
function answers.give(answer, ask)
  if type(answer) == "string" then
    answer = ({ trim = { trim = ask.bytes }, refuse = {} })[answer]
      or error(suggest.unknown("answer", answer, { trim = true, refuse = true }), 0)
  end
  fields(answer, "Gift", '"trim", "refuse" or { trim = ask.bytes, sleep = "weights" }')
  local names, sleeps = rawget(answer, "sleep") or {}, {}
  for _, name in pairs(type(names) == "table" and names or { names }) do
    if type(name) ~= "string" then refuse("sleep", "a region's name, or a list of them", name) end
    for at, region in ipairs(ask.offered) do
      sleeps[at] = sleeps[at] or region.name == name
    end
  end
  return math.ceil(amount("trim", rawget(answer, "trim")) or 0), sleeps
end

return answers

-- The mistakes that a policy adds. They are data, which snapshots carry, so `why` needs no policy and runs no code.

local kinds = require("moonpool.why.kinds")
local size = require("moonpool.size")
local stacks = require("moonpool.snapshot.stacks")
local strict = require("moonpool.strict")
local text = require("moonpool.text")

local added = {}

local KEYS =
  { change = "string", advice = "string", stack = "string", tag = "string", kind = "string", keeps = "number" }
local MOST, LONGEST = 32, 1000

---Raises an error, with no position, unless it is a list of such mistakes.
---@param list any
function added.check(list)
  for index, entry in pairs(list) do
    if type(index) ~= "number" or type(entry) ~= "table" or index > MOST then
      error(('"mistakes" is a list of up to %d tables, each with "change" and "advice"'):format(MOST), 0)
    end
    strict.keys("key of a mistake", entry, KEYS)
    for key, kind in pairs(KEYS) do
      local value = rawget(entry, key)
      local is_optional = value == nil and key ~= "change" and key ~= "advice"
      if not is_optional and (type(value) ~= kind or value == "" or #tostring(value) > LONGEST) then
        error(('"%s" of a mistake must be a short %s, not %s'):format(key, kind, strict.show(value)), 0)
      end
    end
    if not (entry.stack or entry.tag or entry.kind) then error('a mistake needs a "stack", a "tag" or a "kind"', 0) end
    if entry.kind then strict.keys("kind", { [entry.kind] = true }, kinds.LABELS) end
    if entry.keeps and not (entry.keeps >= 0 and entry.keeps < 1) then
      error('"keeps" of a mistake must be at least 0, and less than 1', 0)
    end
  end
end

---@param list moonpool.OwnMistake[] That has been checked.
---@return moonpool.OwnMistake[] copy Plain data, out of the policy's reach.
function added.copy(list)
  local copy = {}
  for index = 1, MOST do
    local entry, plain = rawget(list, index), {}
    for key in pairs(entry and KEYS or {}) do
      plain[key] = rawget(entry, key)
    end
    copy[#copy + 1] = entry and plain
  end
  return copy
end

---@param entry moonpool.OwnMistake
---@return moonpool.Mistake
local function mistake_of(entry)
  return {
    change = text.one_line(entry.change),
    is_fault = true,
    is_rough = entry.keeps == nil,
    sign = function(job)
      local matches = stacks.matcher(entry.stack or "")
      local ids = job:select(function(id)
        local tag = job.tags[job.born[id]] or stacks.place(job.frames[id]).label
        return (entry.kind or job.kind[id]) == job.kind[id] and (entry.tag or tag) == tag and matches(job.frames[id])
      end)
      return ids[1] and ids
    end,
    edit = function(edit, _, ids)
      edit:scale(ids, entry.keeps or 0)
    end,
    words = function(job, ids)
      return ("%s Those tensors hold %s."):format(text.one_line(entry.advice), size.format(job:held(ids)))
    end,
  }
end

---@param list any As a file has it. If it is malformed, there are none.
---@return moonpool.Mistake[]
function added.of(list)
  local mistakes = {}
  for at, entry in ipairs(pcall(added.check, list) and list or {}) do
    mistakes[at] = mistake_of(entry)
  end
  return mistakes
end

return added

-- Puts the core's questions to a policy's layers in turn, each under a budget, and switches off a hook that fails.

local answers = require("moonpool.policy.answers")
local api = require("moonpool.policy.api")
local core = require("moonpool.policy.core")
local loader = require("moonpool.policy.loader")
local output = require("moonpool.policy.output")
local sandbox = require("moonpool.policy.sandbox")
local schema = require("moonpool.policy.schema")
local strict = require("moonpool.strict")
local text = require("moonpool.text")
local torch_conf = require("moonpool.policy.torch_conf")

local runner = {}

local LOAD_INSTRUCTIONS, HOOK_INSTRUCTIONS = 2e7, 1e6
local INSTRUCTIONS_PER_IDLE, BYTES_PER_IDLE = 2000, 2048
local CLOCK_SLACK_S = 1e-6 -- for rounding
local SHIPPED_SPARE_BYTES = 2 ^ 24 -- so that another layer's hoard is not blamed on a shipped one

---@type table<string, metatable>
local METATABLES = {}
for struct, fields in pairs(schema.fields) do
  METATABLES[struct] = strict.metatable("field", fields)
end

---Each layer gets a copy of its own, so that it cannot mislead the next, or the check of its answer.
---@param question table
---@param struct string
---@return table
local function strict_copy(question, struct)
  local copy = {}
  for key, value in pairs(question) do
    local kind = type(value) == "table"
      and (struct:match("^(%a+)%[%]$") or schema.fields[struct][key]:match("[%a%[%]]+"))
    copy[key] = kind and strict_copy(value, kind) or value
  end
  return setmetatable(copy, METATABLES[struct])
end

---The message of an error, beginning with the whole path of its file. Lua shortens a long one.
---@param problem any
---@param path string
---@param line integer? Where to point if the error names no place.
---@return string
local function locate(problem, path, line)
  if type(problem) ~= "string" then problem = "an error that is " .. strict.show(problem) end
  problem = text.one_line(problem):gsub("^moonpool[%w._]*:%d+: ", "")
  local tail, rest = problem:match("^%.%.%.(.-)(:%d+: .*)$")
  if tail and path:sub(-#tail) == tail then return path .. rest end
  if problem:find(path .. ":", 1, true) then return problem end
  local user, cause = problem:match("^(.-%.lua:%d+): (.*)$") -- the line that led to this file
  if user then return ("%s: %s: %s"):format(user, path, cause) end
  return ("%s%s: %s"):format(path, line and ":" .. line or "", problem)
end

---The layers, and for each hook that any of them has, the function that the core calls.
---@class moonpool.Runner
---@field layers moonpool.Layer[]
---@field oversize number?
---@field max_pending number?
---@field host_gc boolean?
---@field host_budget number?
---@field headroom number?
---@field ask_wait_us number?
---@field local_ranks integer
---@field grow_is_shipped boolean
---@field plain boolean
---@field [string] function

---@param self moonpool.Runner
local function drop_unused(self)
  for _, hook in ipairs(schema.functions) do
    local used = false
    for _, layer in ipairs(self.layers) do
      used = used or layer.hooks[hook.name] ~= nil
    end
    if not used then self[hook.name] = nil end
  end
end

---@param self moonpool.Runner
---@param layer moonpool.Layer
---@param hook string
---@param problem any
---@param out_of_memory boolean
local function switch_off(self, layer, hook, problem, out_of_memory)
  local line = debug.getinfo(layer.hooks[hook], "S").linedefined
  local message = locate(problem, layer.path, line > 0 and line or nil)
  layer.hooks[hook] = nil
  if out_of_memory then -- Its other hooks may be what keeps the hoard alive.
    layer.hooks = {}
    collectgarbage()
  end
  drop_unused(self)
  core.forget()
  core.count_fault()
  local verdict = out_of_memory and "all hooks of this file are" or "it is"
  core.log(("%s (in the %s hook; %s now switched off)"):format(message, hook, verdict))
end

---@param hook function
---@param name string
---@param struct string
---@param question table
---@return any ...
local function call(hook, name, struct, question)
  local answer = hook(strict_copy(question, struct))
  if answer then return answers[name](answer, question) end
end

---@param hook function
---@param _ string
---@param struct string
---@param idle table[]
---@param why table
---@return integer[]? order
---@return boolean? all
local function call_gc(hook, _, struct, idle, why)
  local copies, places = {}, {}
  for place, entry in ipairs(idle) do
    copies[place] = strict_copy(entry, "Idle")
    places[copies[place]] = place
  end
  local answer = hook(copies, strict_copy(why, struct))
  if answer then return answers.gc(answer, places) end
end

---@param self moonpool.Runner
---@param hook moonpool.schema.Hook
---@return function
local function hook_dispatcher(self, hook)
  local name, struct = hook.name, hook.parameters[#hook.parameters][2]
  local caller = name == "gc" and call_gc or call
  return function(question, extra)
    local instructions, bytes = HOOK_INSTRUCTIONS + #question * INSTRUCTIONS_PER_IDLE, #question * BYTES_PER_IDLE
    local max_block, min_remainder, plain, on_host
    for _, layer in ipairs(self.layers) do
      if layer.hooks[name] then
        local spare = layer.shipped and SHIPPED_SPARE_BYTES or 0
        layer.calls[name] = layer.calls[name] + 1
        local ok, a, b, c, d =
          core.guard(instructions, bytes + spare, caller, layer.hooks[name], name, struct, question, extra)
        if not ok then
          switch_off(self, layer, name, a, b)
        elseif name == "split" then
          max_block, min_remainder = max_block or a, min_remainder or b
          if plain == nil then plain = c end
          if on_host == nil then on_host = d end
        elseif a ~= nil then
          return a, b, c
        end
      end
    end
    return max_block, min_remainder, plain, on_host
  end
end

---@param hook function
---@param struct string
---@param event table
local function call_observer(hook, struct, event)
  hook(strict_copy(event, struct))
end

---@param layer moonpool.Layer
---@param name string
---@return boolean
local function observes(layer, name)
  return layer.hooks[name] ~= nil and (not layer.metrics_only or core.wants_metrics())
end

---@param self moonpool.Runner
---@param layer moonpool.Layer
---@param name string
---@param struct string
---@param event table It gains the fields of a Run, which cost too much to find for nobody.
local function tell(self, layer, name, struct, event)
  if not event.run_name then
    local run_info = output.run_info()
    for field in pairs(schema.fields.Run) do
      event[field] = event[field] or run_info[field]
    end
  end
  layer.calls[name] = layer.calls[name] + 1
  local spare = layer.shipped and SHIPPED_SPARE_BYTES or 0
  output.in_shipped_layer = layer.shipped
  local ok, problem, out_of_memory =
    core.guard(HOOK_INSTRUCTIONS, spare, call_observer, layer.hooks[name], struct, event)
  output.in_shipped_layer = false
  if not ok then switch_off(self, layer, name, problem, out_of_memory) end
end

---Each layer has its own period, which the first call begins. Ticks that were missed are not made up for.
---@param self moonpool.Runner
---@return fun(event: table): number next When to call it again.
local function tick_dispatcher(self)
  local timers = {}
  return function(event)
    local peaks, next_due = event.peaks, math.huge
    output.is_ticking = true
    for _, layer in ipairs(self.layers) do
      local timer = timers[layer] or { due = event.clock + layer.tick, peaks = {} }
      timers[layer] = timer
      for device, peak in pairs(peaks) do
        timer.peaks[device] = math.max(timer.peaks[device] or 0, peak)
      end
      if timer.due <= event.clock + CLOCK_SLACK_S then
        event.peaks, timer.peaks = timer.peaks, {}
        timer.due = (timer.due + layer.tick > event.clock and timer.due or event.clock) + layer.tick
        if observes(layer, "on_tick") then tell(self, layer, "on_tick", "Tick", event) end
      end
      if layer.hooks.on_tick then next_due = math.min(next_due, timer.due) end
    end
    output.is_ticking = false
    return next_due
  end
end

---@param self moonpool.Runner
---@param observer moonpool.schema.Hook
---@return function
local function observer_dispatcher(self, observer)
  local name, struct, passed = observer.name, observer.parameters[1][2], {}

  ---@param index integer
  ---@param level table
  ---@return boolean
  local function is_due(index, level)
    if name ~= "on_watermark" then return true end
    local key = index .. " " .. level.device
    if passed[key] or level.reserved <= self.layers[index].watermark * level.capacity then return false end
    passed[key] = true
    return true
  end

  return function(event)
    if event.frames then
      event.site, event.frames = require("moonpool.snapshot.stacks").site(event.frames), nil
    end
    for index, layer in ipairs(self.layers) do
      if observes(layer, name) and is_due(index, event) then tell(self, layer, name, struct, event) end
    end
  end
end

---A line with tabs for each hook, and a line of JSON for each mistake.
---@param layers moonpool.Layer[]
---@return string
local function describe(layers)
  local lines = {}
  for _, layer in ipairs(layers) do
    for _, hook in ipairs(schema.functions) do
      local calls = not layer.metrics_only and layer.calls[hook.name]
      if calls then lines[#lines + 1] = ("%s\t%s\t%d\n"):format(text.one_line(layer.path), hook.name, calls) end
    end
    for _, mistake in ipairs(layer.mistakes) do
      lines[#lines + 1] = output.json(mistake) .. "\n"
    end
  end
  return table.concat(lines)
end

---Loads a policy, or raises an error of one line.
---@param policy string
---@param source string?
---@return moonpool.Runner
function runner.start(policy, source)
  sandbox.protect_strings()
  output.begin()
  local ok, layers = core.guard(LOAD_INSTRUCTIONS, 0, loader.load, api, policy, source)
  if not ok then
    local path = loader.failed_path()
    error(path and locate(layers, path) or text.one_line(tostring(layers)), 0)
  end

  ---@type moonpool.Runner
  local self = {
    layers = layers,
    plain = torch_conf.forbids_pages(),
    grow_is_shipped = true,
    local_ranks = output.run_info().local_world_size,
  }
  for _, layer in ipairs(layers) do
    self.oversize, self.max_pending = self.oversize or layer.oversize, self.max_pending or layer.max_pending
    self.grow_is_shipped = self.grow_is_shipped and (layer.shipped or not layer.hooks.grow)
    self.host_budget, self.headroom = self.host_budget or layer.host_budget, self.headroom or layer.headroom
    self.ask_wait_us = self.ask_wait_us or layer.ask_wait and math.min(layer.ask_wait, 1e6) * 1e6
    if self.host_gc == nil then self.host_gc = layer.host_gc end
  end
  for _, hook in ipairs(schema.hooks) do
    self[hook.name] = hook_dispatcher(self, hook)
  end
  for _, observer in ipairs(schema.observers) do
    self[observer.name] = observer.name == "on_tick" and tick_dispatcher(self) or observer_dispatcher(self, observer)
  end
  output.loaded(policy, source, layers)
  torch_conf.warn(loader.torch_conf_keys())
  drop_unused(self)
  function self.describe()
    return describe(layers)
  end
  return self
end

return runner

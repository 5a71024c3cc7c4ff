-- From a policy's name to its layers. All of it runs under the budget for loading, and raises errors as plain messages.

local added = require("moonpool.why.added")
local core = require("moonpool.policy.core")
local name = require("moonpool.policy.name")
local names = require("moonpool.names")
local options = require("moonpool.policy.options")
local sandbox = require("moonpool.policy.sandbox")
local schema = require("moonpool.policy.schema")
local strict = require("moonpool.strict")
local suggest = require("moonpool.suggest")
local text = require("moonpool.text")

local loader = {}

local NAMING_CALLS = { [":save"] = true, [":dump"] = true, [".append"] = true, [".name"] = true }
local MOST_BYTES, MOST_DEPTH = 2 ^ 22, 16

---One policy's hooks, out of reach of its own code.
---@class moonpool.Layer
---@field path string
---@field name string?
---@field replaces string[]
---@field hooks table<string, function>
---@field calls table<string, integer> For each hook that it had at first.
---@field reports table<string, function>
---@field mistakes moonpool.OwnMistake[]
---@field watermark number
---@field tick number
---@field shipped boolean
---@field metrics_only boolean?
---@field oversize number?
---@field max_pending number?
---@field host_gc boolean?
---@field host_budget number?
---@field headroom number?
---@field ask_wait number?

---All that it takes to load a policy again, whatever has become of its files.
---@class moonpool.Origin
---@field policy string
---@field source string?
---@field files table<string, string>

---@type table<string, string>
local files_read = {}

---@type moonpool What `require "moonpool"` gives a policy. It calls this module, so it is handed in.
local mp

---A file that is being run.
---@class moonpool.Loading
---@field path string
---@field given table<string, any>
---@field declared table<string, any>? Its options.

---@type moonpool.Loading[]
local stack = {}

---The file behind each table that mp.use returned.
---@type table<table, string>
local paths = setmetatable({}, { __mode = "k" })

local ENTRIES = {}
for _, setting in ipairs(schema.settings) do
  ENTRIES[setting[1]] = setting[2]:find("[[<]") and "table" or setting[2]:gsub("integer", "number"):match("%a+")
end
for _, hook in ipairs(schema.functions) do
  ENTRIES[hook.name] = "function"
end

---@param definition any
---@return moonpool.Policy
function loader.check(definition)
  if type(definition) ~= "table" then error("a policy is a table, not " .. strict.show(definition), 0) end
  local api = rawget(definition, "api")
  if type(api) == "number" and api ~= schema.API then
    error(("the policy is written for api %s, and this moonpool has api %d"):format(strict.show(api), schema.API), 0)
  end
  strict.keys("hook or setting", definition, ENTRIES)
  for key, value in pairs(definition) do
    if type(value) ~= ENTRIES[key] then
      error(('"%s" must be a %s, not %s'):format(key, ENTRIES[key], strict.show(value)), 0)
    end
  end
  for _, key in ipairs({ "oversize", "max_pending", "watermark", "host_budget", "headroom", "ask_wait" }) do
    local bytes = rawget(definition, key) or 0
    if bytes ~= bytes or bytes < 0 then error(('"%s" must be 0 or more'):format(key), 0) end
  end
  local tick = rawget(definition, "tick") or 1
  if not (tick >= 0.01 and tick <= 1e6) then error('"tick" must be from 0.01 to 1000000 seconds', 0) end
  for report, make in pairs(rawget(definition, "reports") or {}) do
    if type(report) ~= "string" or not report:find("^[%w_.-]+$") or type(make) ~= "function" then
      error('"reports" has a function for each file name, such as ["summary.txt"] = function(snapshot) end', 0)
    end
  end
  added.check(rawget(definition, "mistakes") or {})
  local use = rawget(definition, "use") or {}
  for index, layer in pairs(use) do
    if type(index) ~= "number" or type(layer) ~= "table" then
      error('"use" is a list of policies, such as { mp.use("pytorch") }', 0)
    end
  end
  for index, other in pairs(rawget(definition, "replaces") or {}) do
    if type(index) ~= "number" or type(other) ~= "string" then
      error('"replaces" is a list of names, such as { "default.oom_observer" }', 0)
    end
  end
  return definition
end

---@param path string
---@return string? source
---@return string? problem
local function read(path)
  local file, problem = io.open(path, "rb")
  if not file then return nil, problem end
  local source, failure = file:read(MOST_BYTES + 1)
  file:close()
  if failure then return nil, ("%s: %s"):format(path, failure) end
  if source and #source > MOST_BYTES then return nil, path .. ": it is too large to be a policy" end
  return source or ""
end

---@param target string
---@param policy string The target with its options.
---@return string path
---@return string source
local function find(target, policy)
  if core.shipped[target] then return ("<shipped>/%s.lua"):format(target), core.shipped[target] end
  local user = stack[#stack]
  local folder = user and not target:find("^/") and user.path:match("^.*/")
  local path = folder and folder .. target:gsub("^%./", "") or target
  if files_read[path] then return path, files_read[path] end
  local source, problem = read(path)
  files_read[path] = source
  if source then return path, source end
  local doubt = policy:find("/", #target + 1, true) and ('; "%s" was taken for options'):format(policy:sub(#target + 1))
  error((target:find("[/.]") and problem or suggest.unknown("policy", target, core.shipped)) .. (doubt or ""), 0)
end

---Lines keep their numbers. Dashes in a string are taken for a comment, so this can only hide a fault.
---@param source string
---@return string
local function without_comments(source)
  local blanked = source:gsub("%-%-%[(=*)%[(.-)%]%1%]", function(_, comment)
    return (comment:gsub("[^\r\n]+", ""))
  end)
  return (blanked:gsub("%-%-[^\r\n]*", ""))
end

---@param path string
---@param source string
---@param globals table
---@return function
local function compile(path, source, globals)
  source = text.decode(source)
  if not source:find("%S") then error(path .. ": the file is empty", 0) end
  if source:find(text.UNMARKED[1]) then error(path .. ": " .. text.UNMARKED[2], 0) end
  if source:find("^\27") or source:find("\0", 1, true) then error(path .. ": it is not Lua source text", 0) end
  local code = without_comments(source)
  local undecodable = text.encoding_problem(code)
  if undecodable then error(path .. ": " .. undecodable, 0) end
  -- A name that is written out in a hook is checked now, not at three in the morning.
  for owner, call, _, template in code:gmatch("([%w_]?[%w_]?[%w_]?)([.:]%a+)%s*%(?%s*([\"'])([^\n]-)%3%s*[,)]") do
    if NAMING_CALLS[call] or owner .. call == "mp.write" then names.compile(template) end
  end
  local chunk, problem = load(source, "@" .. path, "t", globals)
  return chunk or error(problem, 0)
end

---@param path string
---@param source string
---@param given table<string, any>
---@return moonpool.Policy
local function run(path, source, given)
  for _, user in ipairs(stack) do
    if user.path == path or #stack >= MOST_DEPTH then error(path .. ": the policy uses itself", 0) end
  end
  local globals, seal = sandbox.new(mp)
  local loading = { path = path, given = given }
  stack[#stack + 1] = loading
  local definition = compile(path, source, globals)()
  seal()
  if definition == nil then error("the file returns nothing; end it with: return mp.policy { ... }", 0) end
  loader.check(definition)
  if not loading.declared then strict.keys("option", given, {}) end
  for _, hook in ipairs(schema.functions) do
    if type(rawget(globals, hook.name)) == "function" and not rawget(definition, hook.name) then
      error(('"%s" is a global function, and a hook belongs in the table that the file returns'):format(hook.name), 0)
    end
  end
  repeat -- A caught error in mp.use may have left other files above this one.
  until table.remove(stack) == loading
  paths[definition] = paths[definition] or path
  return definition
end

---@param caller string
---@return moonpool.Loading
local function current(caller)
  return stack[#stack] or error(caller .. " works only while a policy file loads", 0)
end

---@param policy any
---@param overrides any
---@return moonpool.Policy
function loader.use(policy, overrides)
  current("mp.use")
  if type(policy) ~= "string" then error("mp.use takes a name or a path, not " .. strict.show(policy), 0) end
  if overrides ~= nil and type(overrides) ~= "table" then error("mp.use takes its options as a table", 0) end
  local target, given = name.parse(policy)
  for key, value in pairs(overrides or {}) do
    given[key] = value
  end
  local path, source = find(target, policy)
  return run(path, source, given)
end

---@param declarations any
---@return table<string, any>
function loader.options(declarations)
  local loading = current("mp.options")
  if type(declarations) ~= "table" then error("mp.options takes a table, not " .. strict.show(declarations), 0) end
  if loading.declared then error("mp.options may be called only once in a file", 0) end
  loading.declared = declarations
  return options.resolve(declarations, loading.given)
end

---@param definition table
---@param path string
---@param layers moonpool.Layer[]
---@param seen table<table, boolean>
local function flatten(definition, path, layers, seen)
  if seen[definition] then return end
  seen[definition] = true
  loader.check(definition)
  path = paths[definition] or path
  local layer = { path = path, shipped = path:find("^<shipped>/") ~= nil, hooks = {}, calls = {} }
  layer.oversize, layer.max_pending = rawget(definition, "oversize"), rawget(definition, "max_pending")
  layer.host_gc, layer.host_budget = rawget(definition, "host_gc"), rawget(definition, "host_budget")
  layer.headroom, layer.metrics_only = rawget(definition, "headroom"), rawget(definition, "metrics_only")
  layer.ask_wait = rawget(definition, "ask_wait")
  layer.name, layer.replaces = rawget(definition, "name"), rawget(definition, "replaces") or {}
  for _, hook in ipairs(schema.functions) do
    layer.hooks[hook.name] = rawget(definition, hook.name)
    layer.calls[hook.name] = layer.hooks[hook.name] and 0
  end
  layer.tick = rawget(definition, "tick") or 1
  layer.watermark, layer.reports = rawget(definition, "watermark") or 0.9, {}
  for report, make in pairs(rawget(definition, "reports") or {}) do
    layer.reports[report] = make
  end
  layer.mistakes = added.copy(rawget(definition, "mistakes") or {})
  layers[#layers + 1] = layer
  local use = rawget(definition, "use") or {}
  for index = 1, table.maxn(use) do -- A condition may leave a nil in the list.
    if rawget(use, index) then flatten(use[index], layer.path, layers, seen) end
  end
end

---Of two layers that replace each other, the later stays.
---@param layers moonpool.Layer[]
---@return moonpool.Layer[]
local function without_replaced(layers)
  local by_name, is_replaced, kept = {}, {}, {}
  for _, layer in ipairs(layers) do
    if layer.name then
      by_name[layer.name] = by_name[layer.name] or {}
      table.insert(by_name[layer.name], layer)
    end
  end
  for index = #layers, 1, -1 do
    local layer = layers[index]
    for _, wanted in pairs(layer.replaces) do
      if not by_name[wanted] then error(("%s: %s"):format(layer.path, suggest.unknown("layer", wanted, by_name)), 0) end
      for _, other in ipairs(by_name[wanted]) do
        if other ~= layer and not is_replaced[layer] then is_replaced[other] = true end
      end
    end
  end
  for _, layer in ipairs(layers) do
    if not is_replaced[layer] then kept[#kept + 1] = layer end
  end
  return kept
end

---The layers in the order in which they are asked. The last is `default`, unless it came earlier.
---@param api moonpool
---@param policy string
---@param source string? The text of the policy's own file.
---@param files table<string, string>? What other files held when it was first loaded.
---@return moonpool.Layer[]
function loader.load(api, policy, source, files)
  mp, files_read = api, files or {}
  local path, given = name.parse(policy)
  if not source then
    path, source = find(path, policy)
  end
  local layers = {}
  flatten(run(path, source, given), path, layers, {})
  local has_default, default_path, default_source = false, find("default", "default")
  for _, layer in ipairs(layers) do
    has_default = has_default or layer.path == default_path
  end
  if not has_default then flatten(run(default_path, default_source, {}), default_path, layers, {}) end
  return without_replaced(layers)
end

---@type table<moonpool.Loading, true>
local torch_conf_readers = {}

---Notes that the file that is loading, if any, has read PyTorch's settings.
function loader.note_torch_conf()
  if stack[#stack] then torch_conf_readers[stack[#stack]] = true end
end

---@return table<string, true> keys The options of those files.
function loader.torch_conf_keys()
  local keys = {}
  for file in pairs(torch_conf_readers) do
    for option in pairs(file.declared or {}) do
      keys[option] = true
    end
  end
  return keys
end

---@return table<string, string>
function loader.files_read()
  return files_read
end

---After a failed load: the file that was being run.
---@return string?
function loader.failed_path()
  return stack[#stack] and stack[#stack].path
end

return loader

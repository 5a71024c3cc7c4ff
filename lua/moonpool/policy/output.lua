-- What a policy sends out: snapshots, dumps and lines. It names the files, and leaves the work to the writer.

local buffer = require("string.buffer")
local core = require("moonpool.policy.core")
local files = require("moonpool.files")
local json = require("moonpool.json")
local loader = require("moonpool.policy.loader")
local names = require("moonpool.names")
local prefixes = require("moonpool.policy.prefixes")
local run = require("moonpool.names.run")
local schema = require("moonpool.policy.schema")
local strict = require("moonpool.strict")
local suggest = require("moonpool.suggest")

local output = { in_shipped_layer = false, is_ticking = false }

local UPLOAD_TIMEOUT_S = 100

---@type string? Where files go, as an absolute path; nil for no files.
local first_root

---@type boolean Whether the user has chosen it, so that the program cannot.
local is_root_fixed

---@type table<string, string|false> The variables, as they were last read.
local last_read = {}

---@type moonpool.Origin
local origin

---@type moonpool.OwnMistake[] Of all layers.
local mistakes = {}

---@type table<string, boolean>
local known_reports = {}

---A tick does not read a variable again, since getenv can crash beside a setenv on one of the job's threads.
---@param name string
---@return string?
function output.env(name)
  if core.environment then return core.environment[name] end
  if not output.is_ticking or last_read[name] == nil then last_read[name] = core.getenv(name) or false end
  return last_read[name] or nil
end

---@param path string
---@param folder string
---@return string
local function under(folder, path)
  return path:find("^/") and path or folder:gsub("/+$", "") .. "/" .. path:gsub("^%./", "")
end

---Before a policy loads. The folder is fixed now, since the job may change its own later.
function output.begin()
  local out = core.out or output.env("MOONPOOL_OUT") or ""
  first_root, is_root_fixed = out ~= "none" and under(core.folder, out == "." and "" or out) or nil, out ~= ""
end

---@return string?
local function find_root()
  return not is_root_fixed and core.run_folder() or first_root
end

---After it has loaded.
---@param policy string
---@param source string?
---@param layers moonpool.Layer[]
function output.loaded(policy, source, layers)
  origin = { policy = policy, source = source, files = loader.files_read() }
  for _, layer in ipairs(layers) do
    for name in pairs(layer.reports) do
      known_reports[name] = true
    end
    table.move(layer.mistakes, 1, #layer.mistakes, #mistakes + 1, mistakes)
  end
end

---@return table<string, any>
function output.run_info()
  return run.complete(core.run(), output.env)
end

---@param device integer?
---@return table<string, any>
local function values_now(device)
  local values = output.run_info()
  values.device = device or values.devices[1] or 0
  return setmetatable(values, {
    __index = function(_, key) -- Only a name that has {seq} uses a number up.
      if key == "seq" then values.seq = core.next_sequence() end
      return rawget(values, key)
    end,
  })
end

---@param template string
---@param device integer?
---@return string
function output.name(template, device)
  return names.compile(template)(values_now(device))
end

---@return boolean
function output.is_on()
  return first_root ~= nil
end

---@param folder string
---@return boolean
function output.has_files(folder)
  local root = find_root()
  return root ~= nil and files.has_visible_file(under(root, output.name(folder)))
end

---@param values any
---@return string
function output.json(values)
  if type(values) ~= "table" then error("a table of figures is expected, not " .. strict.show(values), 0) end
  local flat = {}
  for key, value in pairs(values) do
    if type(key) ~= "string" or type(value) == "table" or type(value) == "function" then
      error("figures are numbers, strings or booleans, by name", 0)
    end
    flat[key] = value
  end
  return json.compact(flat)
end

---@param kind "append"|"write"
---@param template string
---@param bytes string
---@param device integer?
function output.put(kind, template, bytes, device)
  local root, path = find_root(), output.name(template, device)
  if root then core.submit(buffer.encode({ kind = kind, path = under(root, path), bytes = bytes }), nil, {}) end
end

---@type table<table, userdata>
local handles = setmetatable({}, { __mode = "k" })

---@type table<table, table<string, any>>
local taken_with = setmetatable({}, { __mode = "k" })

---@param options any
---@return table<string, any>
local function check_saving(options)
  if options ~= nil and type(options) ~= "table" then error("the options of a snapshot are a table", 0) end
  local fields, checked = schema.fields.Saving, {}
  strict.keys("option", options or {}, fields)
  for key, value in pairs(options or {}) do
    local wanted = fields[key]:find("[]", 1, true) and "table" or fields[key]:gsub("integer", "number"):match("%a+")
    if type(value) ~= wanted or wanted == "number" and not (value >= 0 and value < 2 ^ 53) then
      error(('"%s" must be %s, not %s'):format(key, fields[key]:gsub("?", ""), strict.show(value)), 0)
    end
    checked[key] = value
  end
  if checked.when and checked.when ~= "soon" and checked.when ~= "exit" then
    error(('"when" must be "soon" or "exit", not %s'):format(strict.show(checked.when)), 0)
  end
  local reports = {}
  for index, name in ipairs(checked.reports or suggest.names(known_reports)) do
    -- One that no layer has is logged as failed, since an error here would cost the snapshot too.
    reports[index] = tostring(name):gsub("[^%w_.-]", "_")
  end
  checked.reports = reports
  return checked
end

---Where the last urgent dump went, so that a job with thousands neither looks at each again nor uses a name twice.
local last_dump = { base = "", number = 0 }

---@param task table
local function choose_prefix(task)
  if last_dump.base ~= task.path then last_dump = { base = task.path, number = 0 } end
  task.base = task.path
  task.path, task.number = prefixes.next_free(task.base, task.reports, last_dump.number)
  last_dump.number = task.number
end

---@param task table
---@param handle userdata
---@return boolean taken
local function submit(task, handle)
  ---@type moonpool.Sending
  local how = {
    urgent = task.urgent or task.when ~= nil,
    waits = task.urgent,
    supersedes = task.when ~= nil,
    at_exit = task.when == "exit",
  }
  if task.kind == "dump" and how.urgent and not how.at_exit and not task.overwrite then choose_prefix(task) end
  return core.submit(buffer.encode(task), handle, how)
end

---@param self table
---@param kind string
---@param template string
---@param options any
---@return string? path
---@return string? reason
local function send(self, kind, template, options)
  local handle = handles[self] or error("the snapshot is closed, or the method was called without a colon", 0)
  local task, values = check_saving(options), taken_with[self]
  values.device = task.device or values.device
  local path = names.compile(template)(values)
  local remote = task.remote and names.compile(task.remote)(values)
  local root = find_root()
  if not root then return nil, "no files are written, since MOONPOOL_OUT is none" end

  task.kind, task.path, task.policy, task.run = kind, under(root, path), origin.policy, {}
  task.remote = remote and (remote:find("^[^/]*:") and remote or under(root, remote))
  task.timeout_s, task.environment = task.timeout_s or UPLOAD_TIMEOUT_S, core.environment
  task.mistakes = mistakes[1] and mistakes or nil
  task.origin = kind == "dump" and task.reports[1] and origin or nil
  for key, value in pairs(values) do
    task.run[key] = value
  end
  if kind == "save" then
    local made, cause = files.make_folder_for(task.path)
    if not made then return nil, ("cannot write %s: %s"):format(task.path, cause) end
    if not task.overwrite and files.exists(task.path) then return nil, task.path .. " exists, and overwrite is off" end
  end
  if submit(task, handle) then return task.path end
  return nil, "the writer cannot keep up"
end

---A copy of every device's blocks and history, as they were when it was taken.
---@class moonpool.SnapshotHandle
local Handle = {}

---Has it written, as JSON if the name says so and else as a pickle.
---@param name string
---@param options moonpool.Saving?
---@return string? path
---@return string? reason
function Handle:save(name, options)
  local path, reason = send(self, "save", name, options)
  if not path and first_root then
    core.log(reason --[[@as string]])
  end
  return path, reason
end

---Has PREFIX_snapshot.pickle written, and PREFIX_NAME for each report. A prefix that is taken gains a number.
---@param prefix string
---@param options moonpool.Saving?
---@return string? prefix
---@return string? reason
function Handle:dump(prefix, options)
  return send(self, "dump", prefix, options)
end

---Gives its memory back now. What has been asked for is still written.
function Handle:close()
  if handles[self] then core.close_snapshot(handles[self]) end
  handles[self] = nil
end

local HANDLE_METATABLE =
  { __metatable = false, __index = setmetatable(Handle, strict.metatable("method", { save = 1, dump = 1, close = 1 })) }

---@param device integer? What {device} stands for in its names.
---@return moonpool.SnapshotHandle
function output.snapshot(device)
  local self = setmetatable({}, HANDLE_METATABLE)
  taken_with[self] = values_now(device)
  handles[self] = core.snapshot(output.in_shipped_layer)
  return self
end

return output

-- Stacks as paths in one tree, so that equal stacks are one node, and the calls of modules that each is within.

local code = require("moonpool.snapshot.code")

local paths = {}

local DEEPEST = 1000

---@class moonpool.Path
---@field outer moonpool.Path? Nil for the root, which stands for no stack.
---@field filename string
---@field name string
---@field line integer
---@field inner table<string, moonpool.Path>
---@field modules moonpool.ModuleSite[] The calls that it is within, the outermost first.

---One class of module, called from one place.
---@class moonpool.ModuleSite
---@field caller moonpool.Path
---@field filename string Of its forward().
---@field class string?
---@field has_switch boolean? Transformers has wrapped it, as it does each layer that it can checkpoint.

---@class moonpool.Paths
---@field root moonpool.Path
---@field files table<string, boolean>
---@field known table<table, moonpool.Path>
---@field sites table<moonpool.Path, table<string, moonpool.ModuleSite>>
local Paths = {}
Paths.__index = Paths

---@return moonpool.Paths
function paths.new()
  local root = { filename = "", name = "", line = 0, inner = {}, modules = {} }
  return setmetatable({ root = root, files = {}, known = {}, sites = {} }, Paths)
end

---@param self moonpool.Paths
---@param path moonpool.Path In a forward().
---@param caller moonpool.Path
local function enter_module(self, path, caller)
  local class, sites = code.class_of(path.filename, path.line), self.sites[caller] or {}
  local key = class or path.filename
  self.sites[caller], sites[key] = sites, sites[key] or { caller = caller, filename = path.filename, class = class }
  local frame = path.outer
  while frame and frame ~= (caller.outer or caller).outer do
    sites[key].has_switch = sites[key].has_switch or frame.filename:find("modeling_layers%.py$") ~= nil
    frame = frame.outer
  end
  path.modules = table.move(path.modules, 1, #path.modules, 1, {})
  table.insert(path.modules, sites[key])
end

---For a module's forward(), the frame that called its _call_impl. Decorators may stand between those two.
---@param path moonpool.Path
---@return moonpool.Path?
local function call_around(path)
  local outer = path.name == "forward" and path.outer or nil
  while outer and outer.name ~= "_call_impl" do
    outer = outer.name ~= "forward" and outer.outer or nil
  end
  return outer and outer.outer
end

---@param self moonpool.Paths
---@param outer moonpool.Path
---@param frame any
---@return moonpool.Path
local function step_in(self, outer, frame)
  local filename, name = type(frame) == "table" and frame.filename, type(frame) == "table" and frame.name
  if type(filename) ~= "string" or type(name) ~= "string" or filename == "<label>" then return outer end
  if filename:sub(-3) ~= ".py" and filename:sub(-6) ~= ".ipynb" and filename:sub(1, 1) ~= "<" then return outer end
  local line = type(frame.line) == "number" and frame.line >= 0 and frame.line < 2 ^ 31 and frame.line or 0
  local key = line .. name .. filename
  if not outer.inner[key] then
    local file = filename:gsub("\\", "/")
    local path = { outer = outer, filename = filename, name = name, line = line, inner = {}, modules = outer.modules }
    local caller = call_around(path)
    if caller then enter_module(self, path, caller) end
    outer.inner[key], self.files[file] = path, true
  end
  return outer.inner[key]
end

---Native frames are left out.
---@param frames any
---@return moonpool.Path
function Paths:of(frames)
  if type(frames) ~= "table" then return self.root end
  if not self.known[frames] then
    local path = self.root
    for at = math.min(#frames, DEEPEST), 1, -1 do
      path = step_in(self, path, frames[at])
    end
    self.known[frames] = path
  end
  return self.known[frames]
end

---Gives a test of whether any frame of a path matches, which remembers its answers.
---@param matches fun(frame: moonpool.Path): any
---@return fun(path: moonpool.Path?): boolean
function paths.any(matches)
  local known = {}

  ---@param path moonpool.Path?
  ---@return boolean
  local function test(path)
    if not path then return false end
    if known[path] == nil then known[path] = matches(path) and true or test(path.outer) end
    return known[path]
  end

  return test
end

---@param words string
---@return fun(path: moonpool.Path?): boolean
function paths.in_file(words)
  return paths.any(function(frame)
    return (frame.filename:gsub("\\", "/")):find(words, 1, true)
  end)
end

---The key under which _census/calls.py has noted a call from here.
---@param caller moonpool.Path
---@return string
function paths.key(caller)
  local lines, path = {}, caller
  while path.outer do
    lines[#lines + 1] = path.filename ~= "<autograd>" and path.line or nil
    path = path.outer --[[@as moonpool.Path]]
  end
  return table.concat(lines, ",")
end

---@param path moonpool.Path
---@return table[] frames Innermost first, as a file has them.
function paths.frames(path)
  local frames = {}
  while path.outer do
    frames[#frames + 1] = { filename = path.filename, name = path.name, line = path.line }
    path = path.outer --[[@as moonpool.Path]]
  end
  return frames
end

return paths

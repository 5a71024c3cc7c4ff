-- Checks the order of the Python package and of its C++, as spec/layers.lua does for the core: no files form a cycle,
-- and each depends only on its own folder and those that stand before it. It is run from the top of the tree.

local graph = dofile((arg[0]:gsub("python_layers%.lua$", "support/dependencies.lua")))

local HOME = "bindings/python/"
local PACKAGE, SHIM = HOME .. "moonpool", HOME .. "moonpool/_shim"

-- A file that is named has a place of its own.
local PYTHON_ORDER = [[/_census /_runtime /_integrations /_fake/reports.py /_fake/source /_fake/guesses /_fake/values
  /_fake/course /_fake/ranks /_fake/fit /_fake / /_boot]]

-- The allocator's own parts, then history, then tensors that are shared between processes.
local SHIM_ORDER = [[/common.hpp /driver.hpp /limits.hpp /settings.hpp /stats.hpp /sources.hpp /pools.hpp
  /regions.hpp /host.hpp /stacks.h /stacks.c /no_stacks.c /history.hpp /frames.hpp
  /share_protocol.hpp /receivers.hpp /exports.hpp /page_server.hpp /page_client.hpp /imports.hpp
  /allocator.cpp]]

local OBSERVER_ORDER = [[/value.hpp /stand_ins.hpp /operators.hpp /calls.hpp /evaluation.hpp /memory.hpp /steps.hpp
  /recording.hpp /guesses.hpp /host.hpp /observation.hpp /following.hpp /sparse.hpp /observer.cpp]]

---@param order string
---@param prefix string
---@return table<string, integer>
local function ranked(order, prefix)
  local ranks = {}
  for at, name in order:gmatch("()(%S+)") do
    ranks[(prefix .. name):gsub("/$", "")] = at
  end
  return ranks
end

---@param module string
---@return string? path
local function file_of(module)
  for _, ending in ipairs({ ".py", ".pyi", "/__init__.py" }) do
    local path = HOME .. module:gsub("%.", "/") .. ending
    if graph.read(path) then return path end
  end
end

---@param path string
---@return string[] modules Those in functions too. A name that is taken from a module counts as that module.
local function imported_by(path)
  local source = "\n" .. graph.read(path):gsub('""".-"""', ""):gsub("#[^\n]*", "")
  source = source:gsub("import (%b())", function(names)
    return "import " .. names:gsub("[()\n]", " ")
  end)
  local modules = {}
  for names in source:gmatch("\n *import ([^\n]*)") do
    for name in names:gmatch("([%w_.]+)[^,]*") do
      modules[#modules + 1] = name
    end
  end
  for from, names in source:gmatch("\n *from (%S+) import ([^\n]*)") do
    if from:find("^%.") then graph.complain("%s has a relative import, which cannot be checked", path) end
    for name in names:gmatch("([%w_*]+)[^,]*") do
      modules[#modules + 1] = file_of(from .. "." .. name) and from .. "." .. name or from
    end
  end
  return modules
end

local function read_python()
  local layers = ranked(PYTHON_ORDER, PACKAGE)
  for _, path in ipairs(graph.sources(layers, PACKAGE, "*.py")) do
    for _, module in ipairs(imported_by(path)) do
      local target = file_of(module)
      if (module .. "."):find("^moonpool%.") and not target then
        graph.complain("%s imports %s, which does not exist", path, module)
      elseif target then
        graph.depend(layers, path, target, "imports " .. module)
        if target:find("/_fake/") and (layers[graph.folder_of(path)] or 0) >= layers[PACKAGE] then
          graph.complain("%s imports %s, which only the launcher may name", path, module)
        end
      end
    end
  end
end

---@param folder string
---@param order string
local function read_native(folder, order)
  local layers = ranked(order, folder)
  for _, path in ipairs(graph.lines_of(("find %s -type f | LC_ALL=C sort"):format(folder))) do
    if not layers[path] then graph.complain("%s has no place in spec/python_layers.lua", path) end
    for name in ("\n" .. graph.read(path)):gmatch('\n%s*#%s*include%s*"([^"]+)') do
      graph.depend(layers, path, folder .. "/" .. name, "includes " .. name)
    end
  end
end

read_python()
read_native(SHIM, SHIM_ORDER)
read_native(PACKAGE .. "/_fake/values/observer", OBSERVER_ORDER)
graph.finish()

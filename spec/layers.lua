-- Checks that no files form a cycle, and that each depends only on its own folder and those that stand before it.
--
--   luajit spec/layers.lua lua TOOL_MODULE...   lua/, by its requires; a job's modules may not require those named
--   luajit spec/layers.lua c OBJECTS            core/ and the fake GPU, by includes and the symbols in that folder
--
-- It is run from the top of the tree, prints a line for each problem, and fails if there is one.

---@param list string
---@param prefix string
---@param before table<string, integer>? Ranks that all of these follow, and that they are added to.
---@return table<string, integer> ranks By path, without a final slash.
local function ranked(list, prefix, before)
  local ranks, count = before or {}, 0
  for _ in pairs(ranks) do
    count = count + 1
  end
  for name in list:gmatch("%S+") do
    count = count + 1
    ranks[name == "." and prefix or prefix .. "/" .. name] = count
  end
  return ranks
end

local C_LAYERS = ranked(
  [[include support device history
    alloc/base alloc/blocks alloc/sync alloc/backing alloc/streams alloc/policy alloc/serve alloc/api alloc
    script/vm script/policy script/writer script control process tools/fake tools/reader tools/tracer
    tools/module tools]],
  "core"
)
ranked(". state driver runtime nccl libraries", "bindings/fake_cuda", C_LAYERS)

-- The two files that users require stand apart from the helpers beside them.
local LUA_LAYERS = ranked(
  ". names snapshot why report policy init.lua writer replay tune overlay fit doctor live repl cli spec.lua",
  "lua/moonpool"
)
LUA_LAYERS["lua/moonpool/why/mistakes"] = LUA_LAYERS["lua/moonpool/why"]

---In a job, C supplies the modules of these names.
local SUPPLIED_BY_C = ranked("files.lua report/assets.lua snapshot/pickle.lua", "lua/moonpool")

local graph = dofile((arg[0]:gsub("layers%.lua$", "support/dependencies.lua")))
local complain, depend, sources = graph.complain, graph.depend, graph.sources
local read, lines_of, folder_of, unit_of = graph.read, graph.lines_of, graph.folder_of, graph.unit_of

---Where the comment or string that begins here ends, if one does.
---@param source string
---@param at integer
---@return integer?
local function end_of_literal(source, at)
  local level, quote = source:match("^%-%-%[(=*)%[", at) or source:match("^%[(=*)%[", at), source:match("^[\"']", at)
  if level then return select(2, source:find("]" .. level .. "]", at, true)) end
  if not quote then return select(2, source:find("^%-%-[^\n]*", at)) end
  repeat
    at = at + (source:sub(at, at) == "\\" and 2 or 1)
  until at > #source or source:sub(at, at) == quote
  return at
end

---@param path string
---@return string[] modules Those in functions too.
local function required_by(path)
  local source, at, modules = assert(read(path)), 1, {}
  while at <= #source do
    local word = source:match("^%.?[%w_]+", at)
    if word == "require" then
      local name = source:match("^%(%s*[\"']([%w_.]+)[\"']%s*%)", at + #word)
        or source:match("^%s*[\"']([%w_.]+)[\"']", at + #word)
      if not name then complain("%s requires a module by a computed name, which cannot be checked", path) end
      modules[#modules + 1] = name
    end
    at = word and at + #word or (end_of_literal(source, at) or at) + 1
  end
  return modules
end

---@param tool_modules string[] Paths.
local function read_lua(tool_modules)
  local is_tool = {}
  for _, path in ipairs(tool_modules) do
    is_tool[path] = true
  end
  for _, path in ipairs(sources(LUA_LAYERS, "lua", "*.lua")) do
    for _, module in ipairs(required_by(path)) do
      local stem = "lua/" .. module:gsub("%.", "/")
      local target = read(stem .. ".lua") and stem .. ".lua" or stem .. "/init.lua"
      if read(target) then
        depend(LUA_LAYERS, path, target, "requires " .. module)
      elseif module:find("^moonpool") then
        complain("%s requires %s, which does not exist", path, module)
      end
      if is_tool[target] and not is_tool[path] and not SUPPLIED_BY_C[target] then
        complain("%s is loaded by jobs, and requires %s, which only the tools have", path, module)
      end
    end
  end
end

---@param path string
---@param name string
---@return string? header
local function find_header(path, name)
  for _, folder in ipairs({ folder_of(path) .. "/", "core/", "core/include/", "" }) do
    local header, count = folder .. name, 1
    while count > 0 do
      header, count = header:gsub("[^/.]+/%.%./", "", 1)
    end
    if read(header) then return header end
  end
end

---@param path string
local function read_includes(path)
  for name in ("\n" .. read(path)):gmatch('\n%s*#%s*include%s*["<]([^">]+)') do
    local header = find_header(path, name)
    if header then
      depend(C_LAYERS, path, header, "includes " .. header)
      if header:find("^core/alloc/") and header ~= "core/alloc/host.h" and not path:find("^core/alloc/") then
        complain("%s includes %s; outside core/alloc, only alloc/host.h may be", path, header)
      end
    end
  end
end

---@param objects string A folder that has PATH.o for each PATH.c that this build compiles.
local function read_c(objects)
  local definers, uses = {}, {}
  for _, path in ipairs(sources(C_LAYERS, "core bindings/fake_cuda", "*.[ch]")) do
    read_includes(path)
    local object = ("%s/%s.o"):format(objects, unit_of(path))
    for _, line in ipairs(path:find("%.c$") and read(object) and lines_of(("nm -gP '%s'"):format(object)) or {}) do
      local symbol, kind = line:match("^(%S+) (%a)")
      definers[symbol] = definers[symbol] or {}
      if kind:find("[Uvw]") then
        uses[#uses + 1] = { path = path, symbol = symbol }
      else
        table.insert(definers[symbol], path)
      end
    end
  end
  if not next(definers) then complain("there are no objects in %s", objects) end
  for _, use in ipairs(uses) do
    for _, definer in ipairs(definers[use.symbol]) do
      -- The fake GPU also defines functions of the driver and of libc, which the core does not take from it.
      if definer:find("^core/") or not use.path:find("^core/") then
        depend(C_LAYERS, use.path, definer, ("uses %s of %s"):format(use.symbol, definer))
      end
    end
  end
end

if arg[1] == "lua" then
  read_lua({ unpack(arg, 2) })
elseif arg[1] == "c" and arg[2] then
  read_c(arg[2])
else
  complain("usage: layers.lua lua TOOL_MODULE... | layers.lua c OBJECTS")
end
graph.finish()

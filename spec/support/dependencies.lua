-- What the checks of layers share: which file depends on which, and the problems found. They load it by its path.

local SCRIPT = arg[0]:match("spec/[^/]*$")

---@type string[]
local problems = {}

---For each file, those that it depends on, and how.
---@type table<string, table<string, string>>
local edges = {}

---@param format string
---@param ... any
local function complain(format, ...)
  problems[#problems + 1] = format:format(...)
end

---@param path string
---@return string?
local function read(path)
  local file = io.open(path, "rb")
  if not file then return nil end
  local contents = file:read("*a")
  file:close()
  return contents
end

---@param command string
---@return string[]
local function lines_of(command)
  local pipe, lines = assert(io.popen(command)), {}
  for line in pipe:lines() do
    lines[#lines + 1] = line
  end
  pipe:close()
  return lines
end

---@param map table<string, any>
---@return string[]
local function sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

---@param path string
---@return string
local function folder_of(path)
  return path:match("^(.*)/")
end

---x.c and x.h count as one file.
---@param path string
---@return string
local function unit_of(path)
  return (path:gsub("%.[ch]$", ""))
end

---@param layers table<string, integer>
---@param from string
---@param to string
---@param how string Such as "includes x.h".
local function depend(layers, from, to, how)
  local source, target = unit_of(from), unit_of(to)
  edges[source] = edges[source] or {}
  if source == target or edges[source][target] then return end
  edges[source][target] = from .. " " .. how
  local own, other = layers[from] or layers[folder_of(from)], layers[to] or layers[folder_of(to)]
  if own and other and other > own then complain("%s %s, which stands after it", from, how) end
end

---@param layers table<string, integer>
---@param folders string
---@param pattern string
---@return string[] paths
local function sources(layers, folders, pattern)
  local paths = lines_of(("find %s -name '%s' | LC_ALL=C sort"):format(folders, pattern))
  if not paths[1] then complain("there are no sources in %s", folders) end
  for _, path in ipairs(paths) do
    if not layers[folder_of(path)] then complain("%s is in a folder that has no place in %s", path, SCRIPT) end
  end
  return paths
end

---@param start string
---@return string[]? steps Of the shortest cycle through a file.
local function shortest_cycle(start)
  local queue, reached_from = { start }, {}
  for _, unit in ipairs(queue) do
    for _, target in ipairs(sorted_keys(edges[unit] or {})) do
      if not reached_from[target] then
        reached_from[target], queue[#queue + 1] = unit, target
      end
    end
    if reached_from[start] then break end
  end
  if not reached_from[start] then return nil end
  local steps, unit = {}, start
  repeat
    table.insert(steps, 1, edges[reached_from[unit]][unit])
    unit = reached_from[unit]
  until unit == start
  return steps
end

local function find_cycles()
  local reported = {}
  for _, unit in ipairs(sorted_keys(edges)) do
    local steps = not reported[unit] and shortest_cycle(unit)
    if steps then complain("a cycle: %s", table.concat(steps, "; ")) end
    for _, step in ipairs(steps or {}) do
      reported[unit_of(step:match("^%S+"))] = true
    end
  end
end

---Prints a line for each problem, and fails if there is one.
local function finish()
  find_cycles()
  for _, problem in ipairs(problems) do
    print(problem)
  end
  os.exit(problems[1] and 1 or 0)
end

return {
  complain = complain,
  depend = depend,
  finish = finish,
  folder_of = folder_of,
  lines_of = lines_of,
  read = read,
  sources = sources,
  unit_of = unit_of,
}

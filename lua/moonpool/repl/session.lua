-- The globals at the prompt: `snap`, and the functions that act on it or on its job.

local cures = require("moonpool.replay.cures")
local diff = require("moonpool.report.diff")
local failure = require("moonpool.failure")
local files = require("moonpool.files")
local folder = require("moonpool.report.folder")
local help = require("moonpool.repl.help")
local live = require("moonpool.live")
local model = require("moonpool.snapshot.model")
local native = require("moonpool.native")
local replay = require("moonpool.replay")
local save = require("moonpool.snapshot.save")
local show = require("moonpool.repl.show")
local size = require("moonpool.size")
local source = require("moonpool.live.source")
local stacks = require("moonpool.snapshot.stacks")
local strict = require("moonpool.strict")
local suggest = require("moonpool.suggest")
local summary = require("moonpool.report.summary")
local terminal = require("moonpool.terminal")
local why = require("moonpool.report.why")

local session = {}

local EXISTS = "%s exists; a second argument of true replaces it"

---@class moonpool.Session
---@field globals table<string, any>
---@field interactive boolean
---@field status integer? Set by exit().
---@field compile fun(text: string): function?, string?
---@field show fun(...)

---@param value any
---@param what string
---@return string
local function check_string(value, what)
  return type(value) == "string" and value or failure.raise("%s is expected, not %s", what, strict.show(value))
end

---@param value any Bytes, or such as "2GiB".
---@return integer?
local function check_size(value)
  if value == nil or value == math.huge then return nil end
  local bytes, problem = size.parse(type(value) == "number" and ("%.0f"):format(value) or check_string(value, "a size"))
  return bytes or failure.raise("%s", problem)
end

---@param g table<string, any>
---@param given any
---@return moonpool.Snapshot
local function chosen(g, given)
  if given == nil then given = rawget(g, "snap") end
  if type(given) == "string" then failure.raise("a snapshot is expected; write open(%s)", strict.show(given)) end
  return model.is(given) and given or failure.raise("a snapshot is expected, not %s", strict.show(given))
end

---@param g table<string, any>
local function add_reports(g)
  function g.why(snap)
    return why.text(cures.diagnose(chosen(g, snap), nil, terminal.progress), terminal.width())
  end
  function g.summary(snap)
    return summary.text(chosen(g, snap), nil, terminal.width())
  end
  function g.diff(earlier, later)
    earlier = earlier or rawget(g, "previous") or failure.raise("there is no earlier snapshot: refresh(), or give one")
    return diff.sites(chosen(g, earlier), chosen(g, later))
  end
  function g.stack(item)
    if type(item) ~= "table" then failure.raise("stack takes a block, an event or a site") end
    local lines = stacks.lines(item.frames)
    return lines[1] and table.concat(lines, "\n") or stacks.NONE
  end
  function g.report(path, overwrite)
    local clash = not overwrite and folder.clash(chosen(g), check_string(path or ".", "a folder"))
    if clash then failure.raise(EXISTS, clash) end
    local d = cures.diagnose(chosen(g), nil, terminal.progress)
    return table.concat(folder.write(chosen(g), d, check_string(path or ".", "a folder"), overwrite), "\n")
  end
  function g.save(path, overwrite)
    local snap = chosen(g)
    if snap.view_of then failure.raise("an earlier moment cannot be saved; save the snapshot that it is of") end
    save.check_name(check_string(path, "a file's name"))
    if not overwrite and files.exists(path) then failure.raise(EXISTS, path) end
    save.write(snap, path, overwrite)
    return path
  end
  function g.replay(policy, capacity)
    if check_size(capacity) == 0 then failure.raise("a card holds more than 0 bytes") end
    local demand = require("moonpool.replay.demand").of(chosen(g))
    local options =
      { capacity = check_size(capacity) or replay.AMPLE, log = terminal.say, progress = terminal.progress("replaying") }
    local result = replay.run(demand, check_string(policy or "default", "a policy"), options)
    result.done = nil
    return result
  end
end

---@param g table<string, any>
---@param word string
local function add_job(g, word)
  ---@return integer
  local function pid()
    return live.pid(word) or failure.raise("that needs a live job, and this is a file")
  end

  ---@param command "trim"|"limit"
  ---@param bytes any
  ---@param device any
  ---@return string
  local function change(command, bytes, device)
    if device ~= nil and not tostring(device):find("^%d+$") then
      failure.raise("%s is not a device", strict.show(device))
    end
    local lines = {}
    for index, stats in ipairs(live.change(pid(), command, check_size(bytes), device).devices) do
      local limit = stats.limit_bytes < 0 and "no limit" or "a limit of " .. size.format(stats.limit_bytes)
      lines[index] = ("Device %d has %s reserved, and %s."):format(
        stats.device,
        size.format(stats.reserved_bytes.all.current),
        limit
      )
    end
    return table.concat(lines, "\n")
  end

  ---@param command "sleep"|"wake"
  ---@param name any
  ---@param keep any
  ---@return string
  local function change_region(command, name, keep)
    if keep ~= nil and type(keep) ~= "boolean" then
      failure.raise("keep is true or false, not %s", strict.show(keep))
    end
    local lines = {}
    for index, stats in
      ipairs(live.change_region(pid(), command, check_string(name, "a region's name"), keep ~= false).devices)
    do
      lines[index] = ("Device %d has %s asleep."):format(stats.device, size.format(stats.asleep_bytes))
    end
    return table.concat(lines, "\n")
  end

  function g.sleep(name, keep)
    return change_region("sleep", name, keep)
  end
  function g.wake(name)
    return change_region("wake", name)
  end
  function g.refresh()
    local ok, fresh = pcall(source.open, word)
    if not ok then failure.raise("%s. `snap` is as it was.", failure.message(fresh) or error(fresh, 0)) end
    g.previous, g.snap = rawget(g, "snap"), fresh
    return fresh
  end
  function g.trim(bytes, device)
    return change("trim", bytes, device)
  end
  function g.limit(bytes, device)
    -- A fraction, or a number of GiB, would end the job at its next miss.
    if (check_size(bytes) or math.huge) < size.MiB then
      failure.raise('limit takes a size of 1 MiB or more, such as "70GiB", not %s', strict.show(bytes))
    end
    return change("limit", bytes == nil and failure.raise("limit takes a size; math.huge lifts it") or bytes, device)
  end
  function g.reload(policy)
    return "It now runs " .. live.reload(pid(), policy and check_string(policy, "a policy")).policy .. "."
  end
end

---@param self moonpool.Session
local function add_watch(self)
  function self.globals.watch(what, seconds, times)
    local look, problem = what, nil
    if type(what) ~= "function" then
      look, problem = self.compile("return " .. check_string(what, "an expression in quotes, or a function"))
    end
    if not look then failure.raise("%s", problem) end
    if type(seconds or 1) ~= "number" or type(times or 1) ~= "number" then
      failure.raise("watch takes an expression, then a number of seconds, then a number of times")
    end
    for count = 1, times or math.huge do
      if count > 1 then native.sleep(seconds or 1) end
      self.globals.refresh()
      if self.interactive then
        terminal.write(os.date("%H:%M:%S\n") --[[@as string]])
      end
      self.show(look(self.globals.snap))
      terminal.flush()
    end
  end
end

---@param word string The SOURCE.
---@param interactive boolean
---@return moonpool.Session
function session.new(word, interactive)
  local g = { snap = source.open(word), help = help, KiB = size.KiB, MiB = size.MiB, GiB = size.GiB }
  local self = { globals = g, interactive = interactive }

  -- Compiled code cannot be interrupted.
  function self.compile(text, name)
    local chunk, problem = load(text, name or "=input", "t", g)
    if chunk then jit.off(chunk, true) end
    return chunk, problem
  end
  function self.show(...)
    terminal.write(show.values(interactive, ...))
  end
  g.load, g.loadstring = self.compile, self.compile
  function g.print(...)
    local lines = show.values(interactive, ...)
    terminal.write(lines == "" and "\n" or lines)
  end
  function g.loadfile(path)
    local file, problem = io.open(check_string(path, "a file's name"), "rb")
    local text = (file or failure.raise("%s", problem)):read("*a") or failure.raise("%s cannot be read", path)
    io.close(file)
    return self.compile(require("moonpool.text").decode(text), "@" .. path)
  end
  function g.dofile(path)
    local chunk, problem = g.loadfile(path)
    return (chunk or failure.raise("%s", problem))()
  end
  function g.open(other)
    return source.open(
      type(other) == "number" and ("%.0f"):format(other) or check_string(other, "a file or a process id")
    )
  end
  function g.exit(status)
    status = status or 0
    if type(status) ~= "number" or status % 1 ~= 0 or status < 0 or status > 255 then
      failure.raise("exit takes a status from 0 to 255, not %s", strict.show(status))
    end
    self.status = status
    error("exit", 0)
  end
  add_reports(g)
  add_job(g, word)
  add_watch(self)

  local declared = { previous = true }
  setmetatable(g, {
    __index = function(_, name)
      if _G[name] == nil and not declared[name] then error(suggest.unknown("name", name, g), 0) end
      return _G[name]
    end,
    __newindex = function(_, name, value)
      declared[name] = true
      rawset(g, name, value)
    end,
  })
  return self --[[@as moonpool.Session]]
end

return session

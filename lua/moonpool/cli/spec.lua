-- `moonpool spec`: runs the system's busted inside this program, which has LuaJIT and the spec kit built in.

local failure = require("moonpool.failure")
local native = require("moonpool.native")
local store = require("moonpool.store")
local text = require("moonpool.text")

local HOW_TO_INSTALL = "On Debian or Ubuntu: sudo apt-get install lua-busted. Elsewhere: luarocks --lua-version 5.1 "
  .. '--local install busted && eval "$(luarocks --lua-version 5.1 path)"'

---@return fun(options: table)
local function load_busted()
  local loaded, runner = pcall(function()
    require("busted.core") -- The runner would ask for its dependencies only later.
    return require("busted.runner")
  end)
  if loaded then return runner end
  local cause = tostring(runner):gsub(":\n\tno field.*", "")
  local problem = cause:find("module 'busted.core' not found$") and "was not found"
    or ("does not load (%s)"):format(cause)
  local hint = ""
  for _, variable in ipairs({ "LUA_CPATH", "LUA_PATH" }) do
    if not (os.getenv(variable) or ";;"):find(";;") then
      hint = (" %s hides the system's modules, since it has no ;; in it."):format(variable)
    end
  end
  return failure.raise("spec needs busted for Lua 5.1, which %s.%s %s", problem, hint, HOW_TO_INSTALL)
end

---Lets busted read a spec in any encoding that a policy may have.
local function decode_loaded_files()
  local load_as_is = loadfile
  rawset(_G, "loadfile", function(path, ...)
    local bytes = path and path:find("%.lua$") and store.read(path) or "" -- busted reports one that cannot be read.
    local source = text.decode(bytes)
    if source ~= bytes then return load(source, "@" .. path, ...) end
    if bytes:find(text.UNMARKED[1]) then return nil, ("%s: %s"):format(path, text.UNMARKED[2]) end
    return load_as_is(path, ...)
  end)
end

---A policy returns a table, and has no tests.
---@param path string
---@return boolean
local function is_policy(path)
  if not path:find("%.lua$") then return false end
  local code = "\n" .. text.decode(store.read(path)):gsub("\r", "\n"):gsub("%-%-[^\n]*", "")
  for _, sign in ipairs({ "moonpool%.spec", "%f[%w_]describe%s*%(", "%f[%w_]it%s*%(", "\nreturn%s+require" }) do
    if code:find(sign) then return false end
  end
  return code:find("\nreturn%f[^%w_]") ~= nil
end

---@type moonpool.Command
return {
  summary = "Runs a policy's specs with busted. For busted's options: moonpool spec -- --help",
  example = "moonpool spec job_spec.lua",
  operands = { "[FILES AND BUSTED'S OPTIONS]" },
  takes_rest = true,
  takes_any_flag = true,
  flags = {},
  run = function(_, ...)
    if select("#", ...) == 1 and is_policy(...) then
      failure.raise("%s looks like a policy, and has no specs; to try it out: moonpool check %s", ..., ...)
    end
    decode_loaded_files()
    package.path, package.cpath = native.search_paths()
    -- A .busted file may name another interpreter, which would lack the kit.
    rawset(_G, "arg", { [0] = "busted", "--ignore-lua", ... })
    local ran, problem = pcall(load_busted(), { standalone = false }) -- If a spec fails, it exits with status 1.
    if not ran then failure.raise("busted: %s", tostring(problem)) end
    os.exit(0, true) -- As under luajit, devices are closed and finalisers run.
  end,
}

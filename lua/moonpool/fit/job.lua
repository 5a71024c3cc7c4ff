-- Runs a job on fake GPUs until it has been seen for long enough. bindings/python/moonpool/_fit.py is the other side.

local cjson = require("cjson")
local failure = require("moonpool.failure")
local files = require("moonpool.files")
local launch = require("moonpool.launch")
local native = require("moonpool.native")
local size = require("moonpool.size")
local terminal = require("moonpool.terminal")
local text = require("moonpool.text")

local job = {}

local CHECK_S, PROGRESS_S, LOG_LINES, LOG_BYTES, STOPPED = 0.05, 15, 60, 65536, -1

---A replay is exact only from the job's first allocation.
local POLICY = [[
local mp = require "moonpool"
return mp.policy { on_start = function() mp.set_history { max_entries = 1000000, max_bytes = 256 * mp.MiB } end }
]]

---What a process that has started CUDA last said.
---@class moonpool.FitProcess
---@field pid integer
---@field rank integer?
---@field local_ranks integer?
---@field steps integer
---@field outcome "settled"|"counted"|"rising"|"timed"|"idle"|nil Why it needs no more watching.
---@field growth_bytes integer
---@field steps_differ boolean
---@field ooms integer
---@field out_of_memory boolean It has not recovered from its last OOM.
---@field awaits_optimizer boolean One has yet to step.
---@field settings string[] PyTorch's, as NAME=VALUE.
---@field ended boolean It has left its last snapshot.

---@class moonpool.FitRun
---@field folder string
---@field kept moonpool.KeptJob
---@field processes moonpool.FitProcess[]
---@field status integer? The job's own, unless it was stopped.
---@field read_bytes integer
local Run = {}
Run.__index = Run

---@param path string
---@param from integer From the end, if negative.
---@return string
local function read_from(path, from)
  local file = io.open(path, "rb")
  if not file then return "" end
  file:seek("set", from < 0 and math.max(0, file:seek("end") + from) or from)
  local contents = file:read("*a") or ""
  file:close()
  return contents
end

function Run:read_states()
  for line in read_from(self.folder .. "/states", self.read_bytes):gmatch("[^\n]*\n") do
    local state, at = cjson.decode(line), 1
    while self.processes[at] and self.processes[at].pid ~= state.pid do
      at = at + 1
    end
    self.processes[at], self.read_bytes = state, self.read_bytes + #line
  end
end

---@return integer
function Run:steps()
  local most = 0
  for _, process in ipairs(self.processes) do
    most = math.max(most, process.steps)
  end
  return most
end

---A helper that neither has a rank nor ends steps is not waited for. Nor is a script that has ended.
---@return boolean
function Run:is_seen_enough()
  local any_steps, settled, ranks, expected = self:steps() > 0, false, 0, 0
  for _, process in ipairs(self.processes) do
    local matters = process.rank or process.steps > 0 or not any_steps
    if matters and not process.outcome and not process.ended then return false end
    settled = settled or matters and process.outcome ~= nil
    ranks, expected = ranks + (process.rank and 1 or 0), math.max(expected, process.local_ranks or 0)
  end
  return settled and ranks >= expected
end

---@return boolean
function Run:all_have_ended()
  for _, process in ipairs(self.processes) do
    if not process.ended and files.exists("/proc/" .. process.pid) then return false end
  end
  return true
end

---@param label string
function Run:watch(label)
  local began, shown, stopping = native.now(), 0, false
  local status
  repeat
    status = self.kept:wait(CHECK_S)
    self:read_states()
    if not stopping and self:is_seen_enough() then stopping = files.append(self.folder .. "/stop", "") end
    if stopping and self:all_have_ended() then self.kept:stop() end
    if not status and native.now() - began >= (shown + 1) * PROGRESS_S then
      shown = shown + 1
      local seen = self.processes[1] and size.counted(self:steps(), "step") or "CUDA has not started"
      local awaited = (self.processes[1] or {}).awaits_optimizer and "; an optimiser has yet to step" or ""
      terminal.say(("%s: %s after %d s%s"):format(label, seen, shown * PROGRESS_S, awaited))
    end
  until status
  self.status = status ~= STOPPED and status or nil
end

---@return boolean
function Run:ran_out()
  for _, process in ipairs(self.processes) do
    if process.out_of_memory or process.ooms > 0 and (self.status or 0) ~= 0 then return true end
  end
  return false
end

---Shows the end of what the job printed, and raises a failure.
---@param problem string
function Run:fail(problem)
  local lines = {}
  for line in read_from(self.folder .. "/log", -LOG_BYTES):gmatch("[^\r\n]+") do
    lines[#lines + 1] = not line:find("^moonpool: the?i?se? %a+ %w+ fake GPU") and text.one_line(line) or nil
  end
  -- A launcher's report of its workers' deaths would push out the first one's traceback.
  local first = math.max(1, #lines - LOG_LINES + 1)
  for at = first, 1, -1 do
    if lines[at] and lines[at]:find("^%[rank%d+%]: Traceback") then first = at end
  end
  terminal.clear()
  for at = first, math.min(#lines, first + LOG_LINES - 1) do
    io.stderr:write("  | ", lines[at], "\n")
  end
  local all = table.concat(lines)
  local lacks_cards = all:find("invalid device ordinal") or all:find("Duplicate GPU") or all:find("as many fake GPUs")
  failure.raise(
    "%s, so there is no verdict%s",
    problem,
    lacks_cards and ". For more cards, write such as 8x80GiB" or ""
  )
end

---@return string[] names The calls that the job made and the fake lacks.
function Run:lacking()
  local names, seen = {}, {}
  for line in io.lines(self.folder .. "/log") do
    local name = line:match("moonpool: the fake GPU lacks ([%w_ ]+)")
    if name and not seen[name] then
      names[#names + 1], seen[name] = name, true
    end
  end
  return names
end

---Removes the folder.
function Run:close()
  self.kept:close()
end

---@class moonpool.FitJob
---@field words string[]
---@field devices integer
---@field steps integer? How many to watch.

---Returns when no process of the job is left. If a failure is raised, the folder goes as the program exits.
---@param what moonpool.FitJob
---@param capacity_bytes integer
---@param label string For progress.
---@return moonpool.FitRun
function job.run(what, capacity_bytes, label)
  local folder, problem = launch.make_folder("moonpool-fit-")
  if not folder then return failure.raise("%s", problem) end
  files.append(folder .. "/fit.lua", POLICY)
  local words = { native.program_path(), "run", "--policy", folder .. "/fit.lua" }
  table.move({ "--fake", ("%dx%.0f"):format(what.devices, capacity_bytes), "--" }, 1, 3, #words + 1, words)
  table.move(what.words, 1, #what.words, #words + 1, words)
  local variables = {
    MOONPOOL_FAKE_KERNEL_BYTES = "0", -- The overhead has allowed for them.
    MOONPOOL_FIT_FOLDER = folder,
    MOONPOOL_FIT_STEPS = what.steps and ("%.0f"):format(what.steps) or "",
    MOONPOOL_OUT = "none",
    MOONPOOL_SOCKETS = "none",
  }
  local kept, cause = native.start_job(words, variables, folder, folder .. "/log")
  if not kept then return failure.raise("cannot start the job: %s", cause) end
  local run = setmetatable({ folder = folder, kept = kept, processes = {}, read_bytes = 0 }, Run)
  run:watch(label)
  return run
end

return job

-- Runs a program that may crash or hang, and gathers what it has reported.
--
-- A record is a line of fields between tabs, of which the first is "moonpool-probe" and the second a key. "checking"
-- names the topic that is to blame for a crash from then on, and "done" comes last.

local launch = require("moonpool.launch")
local native = require("moonpool.native")

local probe = {}

local KILL_S, LAST_LINES, BY_SIGNAL = 5, 3, 128

---@class moonpool.Probe
---@field records string[][] The key, and then the other fields.
---@field topic string? What it was checking last.
---@field status integer? Nil if it never started, or was stopped.
---@field fault string? What became of it, unless it ran to its end.

---@param log string
---@param result moonpool.Probe
---@return string[] others The lines that are no records, since the last one.
local function read_records(log, result)
  local others = {}
  for line in log:gmatch("[^\n]+") do
    local fields = {}
    for field in (line:match("^moonpool%-probe(\t.*)") or ""):gmatch("\t([^\t]*)") do
      fields[#fields + 1] = field
    end
    if fields[1] then
      result.records[#result.records + 1], others = fields, {}
      result.topic = fields[1] == "checking" and fields[2] or result.topic
    elseif line:find("%S") then
      others[#others + 1] = line:match("%S.*"):sub(1, 300)
    end
  end
  return others
end

---@param job moonpool.KeptJob
---@param seconds number
---@param printed string[]
---@return integer? status
local function await(job, seconds, printed)
  local deadline, status = native.now() + seconds, nil
  while not status and native.now() < deadline do
    status, printed[#printed + 1] = job:wait(math.max(0, deadline - native.now()))
  end
  return status
end

---@param words string[]
---@param variables table<string, string> They stay set in this program.
---@param timeout_s number
---@return moonpool.Probe
function probe.run(words, variables, timeout_s)
  local folder, problem = launch.make_folder("moonpool-doctor-")
  if not folder then return { records = {}, fault = ("could not start (%s; set TMPDIR)"):format(problem) } end
  local job, cause = native.start_job(words, variables, folder)
  if not job then return { records = {}, fault = ("could not start (%s)"):format(cause) } end
  local printed = {}
  local status = await(job, timeout_s, printed)
  if not status then job:stop() end
  ---@type moonpool.Probe
  local result = { records = {}, status = status }
  local others = read_records(table.concat(printed), result)
  if status or await(job, KILL_S, {}) then job:close() end -- A process that hangs in the kernel cannot be waited for.
  if status == 0 and (result.records[#result.records] or {})[1] == "done" then return result end
  result.fault = not status and ("gave no answer in %d s"):format(timeout_s)
    or status > BY_SIGNAL and ("died of signal %d"):format(status - BY_SIGNAL)
    or ("ended with status %d"):format(status)
  local last_words = table.concat(others, " / ", math.max(1, #others - LAST_LINES + 1))
  result.fault = result.fault .. (others[1] and ": " .. last_words or "")
  return result
end

---@param result moonpool.Probe
---@param key string
---@return string[][] records Without their key.
function probe.select(result, key)
  local found = {}
  for _, record in ipairs(result.records) do
    found[#found + 1] = record[1] == key and { unpack(record, 2) } or nil
  end
  return found
end

return probe

-- A client of live jobs. Each function raises a failure that names the process.

local buffer = require("string.buffer")
local export = require("moonpool.snapshot.export")
local failure = require("moonpool.failure")
local files = require("moonpool.files")
local model = require("moonpool.snapshot.model")
local name = require("moonpool.policy.name")
local native = require("moonpool.native")
local store = require("moonpool.store")
local suggest = require("moonpool.suggest")

local live = {}

-- A change may wait for the GPU, or for the old policy's files.
local TIMEOUTS_S = { status = 2, snapshot = 20, reload = 120, trim = 120, limit = 20, sleep = 600, wake = 600 }

---What every command is answered with.
---@class moonpool.JobStatus
---@field run table<string, any>
---@field policy string
---@field folder string Where the job was when it loaded that.
---@field devices table[] The statistics of each in use, with `device`, `live` and `history`; for a status
---also `card`, `idle` and `holders`.
---@field copies table? For a snapshot.

---@param word string
---@return integer? pid
function live.pid(word)
  return word:find("^%d+$") and tonumber(word) or nil
end

---@return integer[]
function live.jobs()
  local jobs, problem = native.find_jobs()
  table.sort(jobs or failure.raise("%s", problem))
  return jobs --[[@as integer[] ]]
end

---As after Ctrl-Z. Each such rank would cost a whole timeout.
---@param pid integer
---@return boolean
local function is_stopped(pid)
  return store.read(("/proc/%.0f/stat"):format(pid)):match("^.*%) (%a)") == "T"
end

---@param pid integer
---@param command string
---@param arguments string
---@return moonpool.JobStatus
local function ask(pid, command, arguments)
  if is_stopped(pid) then failure.raise("process %.0f: it is stopped; `kill -CONT %.0f` resumes it", pid, pid) end
  local reply, problem = native.ask_job(pid, command, arguments, TIMEOUTS_S[command])
  if not reply then return failure.raise("process %.0f: %s", pid, problem) end
  local decoded, status = pcall(buffer.decode, reply)
  if not decoded or type(status) ~= "table" then failure.raise("process %.0f: its reply makes no sense", pid) end
  return status --[[@as moonpool.JobStatus]]
end

---@param pid integer
---@return moonpool.JobStatus
function live.status(pid)
  return ask(pid, "status", "")
end

---@param pid integer
---@return moonpool.Snapshot
function live.snapshot(pid)
  local status = ask(pid, "snapshot", "")
  return model.from_tree(export.tree(status.copies, status.run, status.policy), ("pid%d"):format(pid))
end

---@param pid integer
---@param policy string? A file is found from this process's folder. By default, the one that it has, read again.
---@return moonpool.JobStatus
function live.reload(pid, policy)
  local folder = files.current_folder()
  if not policy then
    local status = live.status(pid)
    policy, folder = status.policy, status.folder
  end
  local parsed, target = pcall(name.parse, policy)
  if not parsed then failure.raise("%s", target) end
  local shipped = native.shipped()
  local whole = name.absolute(policy, folder, shipped)
  if not shipped[target] and not target:find("[/.]") and not files.exists(folder .. "/" .. target) then
    failure.raise("%s", suggest.unknown("policy", target, shipped))
  elseif not shipped[target] and not whole:find("^/") then -- The job would look in its own folder.
    failure.raise("%s: the name of the folder reads as options; end the file's name in .lua", folder)
  end
  return ask(pid, "reload", whole .. "\0")
end

---@param pid integer
---@param command "trim"|"limit"
---@param bytes integer? By default all, or no limit.
---@param device integer? By default, each in use.
---@return moonpool.JobStatus
function live.change(pid, command, bytes, device)
  return ask(pid, command, ("%s\0%s\0"):format(bytes and ("%.0f"):format(bytes) or "", device or ""))
end

---@param pid integer
---@param command "sleep"|"wake"
---@param region string
---@param keep boolean?
---@return moonpool.JobStatus
function live.change_region(pid, command, region, keep)
  return ask(pid, command, region .. "\0" .. (command == "wake" and "" or keep and "keep\0" or "\0"))
end

return live

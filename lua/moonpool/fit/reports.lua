-- The files through which a job's processes and their tracer report to `fit`. _fake/reports.py writes the same lines.

local buffer = require("string.buffer")
local cjson = require("cjson")
local disk = require("moonpool.native").disk
local store = require("moonpool.store")

local reports = {}

---Bytes are those that were asked for. A crash is that of a process that has not started CUDA.
---@class moonpool.FitReport
---@field event string One of job.lua's, or another module's.
---@field pid integer
---@field time_s number By CLOCK_MONOTONIC. A failure has none of these four.
---@field machine integer
---@field local_rank integer?
---@field world_size integer?
---@field rank integer?
---@field local_ranks integer? How many ranks to wait for.
---@field live integer
---@field peak integer
---@field total integer
---@field requests integer
---@field replays integer
---@field has_optimizer boolean It has had one.
---@field has_stepped boolean One has.
---@field awaits_optimizer boolean One has yet to step.
---@field overhead moonpool.OverheadPart[]
---@field devices moonpool.DevicePeaks[] From 1.
---@field engine string? An inference engine in it, whose KV cache takes a share of any card.
---@field script string? In the first.
---@field phase string What it has been doing since its last report.
---@field spans moonpool.Span[]? For each device, except in an OOM.
---@field data moonpool.DataReading[]
---@field outlook moonpool.Outlook? After a step.
---@field turns {line: string, done: integer, left: integer}? Of a loop without steps, while its memory grows.
---@field is_asking boolean? It waits for an answer in a pass over a loader, which all up to `gathers` describe.
---@field own_data moonpool.DataReading
---@field length integer?
---@field yielded integer
---@field scanned integer?
---@field can_end boolean?
---@field may_empty boolean? Its loop has branches, which may drop what it gathers.
---@field typical integer? How many copies of one batch a pass that was cut short ended with.
---@field gathers integer? The most batches whose results a trainer keeps on the GPU.
---@field settings string[] PyTorch's, as NAME=VALUE.
---@field traceback string? Of the error that it ends with.
---@field is_oom boolean? That error is one.
---@field status integer? Of a failure.
---@field guess moonpool.Guess? It is all that such a report has.

---As in _fake/course/moves.py and _fake/course/steering.py.
---@class moonpool.Outlook
---@field steps_left integer?
---@field queues {steps_to_fill: integer?, room_bytes: integer?}? Those with a limit: the first to fill, and all.
---@field timed_line string? Of work that is done by the clock.
---@field move table?
---@field last_move table?
---@field is_moving boolean?
---@field is_complete boolean?
---@field is_feeding boolean? Its large batches have yet to be found, or to be given to it.
---@field has_fed boolean? This step took one.
---@field has_new_data boolean? It trains on data that has not been read ahead in.
---@field has_loader boolean?
---@field has_large_batches boolean?

---@param path string
---@param mode string
---@param bytes string
local function put(path, mode, bytes)
  local file = io.open(path, mode)
  if not file then return end
  file:write(bytes)
  file:close()
end

---@param folder string
---@return fun(): moonpool.FitReport[] take Gives those that are new. A full disk may have cut one short.
function reports.reader(folder)
  local read_bytes = 0
  return function()
    local list = {}
    for line in store.read(folder .. "/reports", read_bytes):gmatch("[^\n]*\n") do
      local is_whole, report = pcall(cjson.decode, line)
      list[#list + 1], read_bytes = is_whole and report or nil, read_bytes + #line
    end
    return list
  end
end

---@param folder string
---@param process integer
---@param order table The answer to its step or its pass, or one with the verb "end" to have it leave its last snapshot.
function reports.order(folder, process, order)
  -- A pipe that is open both ways waits for no reader.
  put(("%s/%d.orders"):format(folder, process), "r+b", cjson.encode(order) .. "\n")
end

---The names that a Python script, or a launcher of one, has in /proc.
local SCRIPTS = { "^python", "%.py\n", "^pt_", "^torchrun", "^accelerate", "^deepspeed" }

---Only a script is of interest, or a process that has started CUDA.
---@param folder string
---@param process integer It has not been reaped yet.
---@param status integer
function reports.add_failure(folder, process, status)
  local name, matters =
    store.read(("/proc/%d/comm"):format(process)), disk.type(("%s/%d.orders"):format(folder, process)) ~= nil
  for _, pattern in ipairs(SCRIPTS) do
    matters = matters or name:find(pattern) ~= nil
  end
  if matters then
    put(folder .. "/reports", "ab", cjson.encode({ event = "failure", pid = process, status = status }) .. "\n")
  end
end

---@param folder string
---@param changes moonpool.FileChanges
function reports.save_changes(folder, changes)
  put(folder .. "/changes", "wb", buffer.encode(changes))
end

---@param folder string
---@return moonpool.FileChanges?
function reports.changes(folder)
  local is_whole, changes = pcall(buffer.decode, store.read(folder .. "/changes"))
  return is_whole and changes --[[@as moonpool.FileChanges]] or nil
end

return reports

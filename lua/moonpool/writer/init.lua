-- What the writer's threads do with a task. A failure is logged, and stops nothing else.

local buffer = require("string.buffer")
local core = require("moonpool.policy.core")
local encode = require("moonpool.snapshot.encode")
local export = require("moonpool.snapshot.export")
local files = require("moonpool.files")
local names = require("moonpool.names")
local prefixes = require("moonpool.policy.prefixes")
local run = require("moonpool.names.run")
local store = require("moonpool.store")
local text = require("moonpool.text")
local trim = require("moonpool.snapshot.trim")
local upload = require("moonpool.writer.upload")

local writer = {}

local PICKLE = prefixes.PICKLE

---@class moonpool.WriterQueues
---@field report fun(task: string) Passes a task, with this one's snapshot, to the thread for reports.
---@field claim fun(path: string): boolean Keeps others from the name until the task ends. False if one has it.
---@field writing fun(writing: boolean) Around a report's write, so that a signal leaves no part of it.
---@field upload fun(task: string, first: boolean)

---@param line string?
local function log(line)
  core.log(text.one_line(line or ""))
end

---@param task table
---@param copies table
---@return table
local function tree_for(task, copies)
  local tree = export.tree(copies, task.run, task.policy)
  if task.device then trim.to_device(tree, task.device) end
  if task.after_step then trim.to_after_step(tree, task.after_step) end
  if task.max_entries then trim.to_last(tree, task.max_entries) end
  return tree
end

---@param task table
---@param queues moonpool.WriterQueues
---@param path string
---@param first boolean
local function queue_upload(task, queues, path, first)
  if not task.remote then return end
  local destination = upload.destination(task.remote, path)
  local upload_task = { kind = "upload", path = path, destination = destination, overwrite = task.overwrite }
  upload_task.timeout_s, upload_task.environment = task.timeout_s, task.environment
  queues.upload(buffer.encode(upload_task), first)
end

---@param task table With a `base`, its prefix has been claimed.
---@param queues moonpool.WriterQueues
---@param bytes string
---@return string prefix
---@return string? problem
local function write_under_free_prefix(task, queues, bytes)
  local prefix, number, claimed = task.path, 0, task.overwrite or task.base
  files.make_folder_for(prefix)
  while true do
    if claimed then
      local written, problem = store.write(prefix .. PICKLE, bytes, task.overwrite)
      -- Other programs heed no claim.
      if written or task.overwrite or not files.exists(prefix .. PICKLE) then return prefix, problem end
    end
    prefix, number = prefixes.next_free(task.base or task.path, task.reports, number)
    claimed = queues.claim(prefix .. PICKLE)
  end
end

---@param task table
---@param queues moonpool.WriterQueues
---@param tree table
---@param prefix string
local function write_reports(task, queues, tree, prefix)
  local snap = require("moonpool.snapshot.model").from_tree(tree, prefix .. PICKLE)
  local report = require("moonpool.writer.reports").open(task.origin, snap)
  for _, name in ipairs(task.reports) do
    local path, contents, problem = prefix .. "_" .. name, report(name)
    if contents then
      queues.writing(true)
      problem = select(2, store.write(path, contents, task.overwrite))
      queues.writing(false)
    else
      problem = ("the report %s failed: %s"):format(name, problem)
    end
    if problem then
      log(problem)
    else
      queue_upload(task, queues, path, false)
    end
  end
end

---@type table<string, fun(task: table, queues: moonpool.WriterQueues, copies: table)>
local KINDS = {}

function KINDS.save(task, queues, copies)
  local written, problem = store.write(task.path, encode.for_path(tree_for(task, copies(encode.is_pickle(task.path))), task.path), task.overwrite)
  log(written and "saved " .. task.path or problem)
  if written then queue_upload(task, queues, task.path, false) end
end

function KINDS.dump(task, queues, copies)
  local tree, has_trace = tree_for(task, copies(true)), false
  for _, trace in ipairs(tree.device_traces) do
    has_trace = has_trace or trace.count > 0
  end
  local prefix, problem = write_under_free_prefix(task, queues, encode.pickle(tree))
  log(problem or ("saved %s%s%s"):format(prefix, PICKLE, has_trace and "" or ", with segments but no trace"))
  if not problem then queue_upload(task, queues, prefix .. PICKLE, true) end
  task.kind, task.path = "reports", prefix
  if task.reports[1] then queues.report(buffer.encode(task)) end
end

function KINDS.reports(task, queues, copies)
  core.run = function()
    return buffer.decode(buffer.encode(task.run)) --[[@as table]]
  end
  write_reports(task, queues, tree_for(task, copies(false)), task.path)
end

local complained = {}

---A file that is written again and again is complained of once.
---@param path string
---@param problem string?
local function complain(path, problem)
  if problem and not complained[path] then log(problem) end
  complained[path] = problem
end

function KINDS.append(task)
  local appended, cause = files.append(task.path, task.bytes)
  complain(task.path, not appended and ("cannot write %s: %s"):format(task.path, cause) or nil)
end

function KINDS.write(task)
  complain(task.path, select(2, store.write(task.path, task.bytes, true)))
end

function KINDS.upload(task)
  log(upload.send(task, require("moonpool.policy.output").env))
end

---@param encoded string
---@param queues moonpool.WriterQueues
---@param copies table
function writer.perform(encoded, queues, copies)
  local task = buffer.decode(encoded)
  ---@cast task table
  core.environment = task.environment
  KINDS[task.kind](task, queues, copies)
end

---For moonpool_save_snapshot(). A failure is an error.
---@param path string
---@param copies table
---@param run_info table<string, any>
---@param policy string
function writer.save_for_host(path, copies, run_info, policy)
  local tree = export.tree(copies(encode.is_pickle(path)), run.complete(run_info, core.getenv), policy)
  local written, problem = store.write(path, encode.for_path(tree, path), true)
  if not written then error(problem, 0) end
end

---For moonpool_save_named_snapshot(). A path may have braces of its own, such as those of a dict in a sweep's folder.
---@param name string
---@param copies table
---@param run_info table<string, any>
---@param policy string
---@param next_sequence fun(): integer
---@return string path
function writer.save_named_for_host(name, copies, run_info, policy, next_sequence)
  local is_name, fill = pcall(names.compile, name)
  if not is_name or not name:gsub("{{", ""):find("{") then
    writer.save_for_host(name, copies, run_info, policy)
    return name
  end
  local values = run.complete(run_info, core.getenv)
  local tree = export.tree(copies(encode.is_pickle(name)), values, policy)
  values.device, values.seq = tree.segments[1] and tree.segments[1].device, name:find("{seq") and next_sequence()
  local path = fill(values)
  local bytes, number = encode.for_path(tree, path), 0
  local stem, ending = path:match("^(.*[^/])(%.%a+%.gz)$")
  if not stem then
    stem, ending = path:match("^(.*[^/])(%.%a+)$")
  end
  while true do
    if not files.exists(path) then
      local written, problem = store.write(path, bytes, false)
      if written then return path end
      if not files.exists(path) then error(problem, 0) end
    end
    number, stem = number + 1, stem or path
    path = ("%s_%d%s"):format(stem, number, ending or "")
  end
end

return writer

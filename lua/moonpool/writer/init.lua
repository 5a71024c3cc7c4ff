-- What the writer's threads do with a task. A failure is logged, and stops nothing else.

local buffer = require("string.buffer")
local core = require("moonpool.policy.core")
local encode = require("moonpool.snapshot.encode")
local export = require("moonpool.snapshot.export")
local files = require("moonpool.files")
local kinds = require("moonpool.snapshot.kinds")
local names = require("moonpool.names")
local prefixes = require("moonpool.policy.prefixes")
local run = require("moonpool.names.run")
local store = require("moonpool.store")
local text = require("moonpool.text")
local trim = require("moonpool.snapshot.trim")
local upload = require("moonpool.writer.upload")

local writer = {}

local PICKLE = prefixes.PICKLE

---@alias moonpool.CopiesReader fun(only_to_pickle: boolean, device: integer?): table

---@class moonpool.WriterQueues
---Passes a task, with this one's snapshot, to the thread for reports. One that has an interval waits for the last such
---task's to pass, and is dropped if another comes meanwhile.
---@field report fun(task: string, interval_s: number?)
---@field upload fun(task: string, first: boolean)
---@field tell_path fun(path: string) Gives a dump's to the thread that waits for it.
---@field add_latest fun(path: string) Has a file of this dump's removed when the dump is replaced.
---@field replace_latest fun() Replaces earlier dumps, except those whose errors were unraised when this one came.
---@field is_replaced fun(): boolean

---@param line string?
local function log(line)
  core.log(text.one_line(line or ""))
end

---@param task table
---@param copies moonpool.CopiesReader
---@param only_to_pickle boolean
---@return table
local function tree_for(task, copies, only_to_pickle)
  local tree = export.tree(copies(only_to_pickle, task.device), task.run, task.policy)
  tree.moonpool.mistakes = task.mistakes and kinds.list(task.mistakes)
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
  upload_task.latest, upload_task.replaces = task.latest, task.latest and first
  queues.upload(buffer.encode(upload_task), first)
end

---Another process may take a prefix at any time. The write then fails, and the next is tried.
---@param task table With a `base`, its prefix has been chosen.
---@param bytes string
---@return string prefix
---@return string? problem
local function write_under_free_prefix(task, bytes)
  local base, prefix, number = task.base or task.path, task.path, task.number or 0
  if not task.overwrite and not task.base then
    prefix, number = prefixes.next_free(base, task.reports, number)
  end
  while true do
    local written, problem = store.write(prefix .. PICKLE, bytes, task.overwrite, task.latest)
    if written or task.overwrite or not files.exists(prefix .. PICKLE) then return prefix, problem end
    prefix, number = prefixes.next_free(base, task.reports, number)
  end
end

---@param task table
---@param queues moonpool.WriterQueues
---@param tree table
local function write_reports(task, queues, tree)
  local snap = require("moonpool.snapshot.model").from_tree(tree, task.path .. PICKLE)
  local report = require("moonpool.writer.reports").open(task.origin, snap)
  for _, name in ipairs(task.reports) do
    if task.latest and queues.is_replaced() then return end
    local path, contents, problem = task.path .. "_" .. name, report(name)
    if contents then
      problem = select(2, store.write(path, contents, task.overwrite))
    else
      problem = ("the report %s failed: %s"):format(name, problem)
    end
    if problem then
      log(problem)
    else
      if task.latest then queues.add_latest(path) end
      queue_upload(task, queues, path, false)
    end
  end
end

---@param task table A dump that has been written, or has a `problem`.
---@param queues moonpool.WriterQueues
local function announce(task, queues)
  local path = task.path .. PICKLE
  log(task.problem or ("saved %s%s"):format(path, task.has_trace and "" or ", with segments but no trace"))
  if not task.problem then queue_upload(task, queues, path, true) end
end

---@type table<string, fun(task: table, queues: moonpool.WriterQueues, copies: moonpool.CopiesReader)>
local KINDS = {}

function KINDS.save(task, queues, copies)
  local tree = tree_for(task, copies, encode.is_pickle(task.path))
  local written, problem = store.write(task.path, encode.for_path(tree, task.path), task.overwrite)
  log(written and "saved " .. task.path or problem)
  task.latest = nil
  if written then queue_upload(task, queues, task.path, false) end
end

---Latest dumps may come by the thousand, so all but their pickles waits for its turn among the reports.
function KINDS.dump(task, queues, copies)
  local tree = tree_for(task, copies, true)
  for _, trace in ipairs(tree.device_traces) do
    task.has_trace = task.has_trace or trace.count > 0
  end
  task.path, task.problem = write_under_free_prefix(task, encode.pickle(tree))
  if not task.problem then queues.tell_path(task.path .. PICKLE) end
  task.kind = "reports"
  if not task.latest then
    announce(task, queues)
    if task.reports[1] then queues.report(buffer.encode(task)) end
    return
  end
  if not task.problem then
    queues.add_latest(task.path .. PICKLE)
    queues.replace_latest()
  end
  queues.report(buffer.encode(task), task.interval_s or 0)
end

function KINDS.reports(task, queues, copies)
  if task.latest and queues.is_replaced() then return end
  if task.latest then announce(task, queues) end
  if not task.reports[1] or task.latest and task.problem then return end
  core.run = function()
    return buffer.decode(buffer.encode(task.run)) --[[@as table]]
  end
  write_reports(task, queues, tree_for(task, copies, false))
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

---The files of the latest dump that have been uploaded.
---@type table<string, table>
local uploaded = {}

function KINDS.upload(task)
  local env = require("moonpool.policy.output").env
  if task.latest and not files.exists(task.path) then return end
  local line, is_sent = upload.send(task, env)
  if is_sent or not task.latest or files.exists(task.path) then log(line) end
  if not (is_sent and task.latest) then return end
  uploaded[task.destination] = nil
  for destination, earlier in pairs(task.replaces and uploaded or {}) do
    local problem = upload.remove(earlier, env)
    if problem then log(problem) end
    uploaded[destination] = nil
  end
  uploaded[task.destination] = task
end

---@param encoded string
---@param queues moonpool.WriterQueues
---@param copies moonpool.CopiesReader
function writer.perform(encoded, queues, copies)
  local task = buffer.decode(encoded)
  ---@cast task table
  core.environment = task.environment
  KINDS[task.kind](task, queues, copies)
end

---For moonpool_save_snapshot(). A failure is an error.
---@param path string
---@param copies moonpool.CopiesReader
---@param run_info table<string, any>
---@param policy string
function writer.save_for_host(path, copies, run_info, policy)
  local tree = export.tree(copies(encode.is_pickle(path)), run.complete(run_info, core.getenv), policy)
  local written, problem = store.write(path, encode.for_path(tree, path), true)
  if not written then error(problem, 0) end
end

---For moonpool_save_named_snapshot(). A path may have braces of its own, such as those of a dict in a sweep's folder.
---@param name string
---@param copies moonpool.CopiesReader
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
  local tree = export.tree(copies(true), values, policy)
  values.device, values.seq = tree.segments[1] and tree.segments[1].device, name:find("{seq") and next_sequence()
  local path = fill(values)
  if not encode.is_pickle(path) then tree = export.tree(copies(false), values, policy) end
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

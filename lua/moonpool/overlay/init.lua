-- Keeps a job on the fake from changing files, since all that it saves is made up. A tracer gives it a view in which it
-- reads the real files and its own writes, and those lie in a scratch folder that goes when the job does.

local calls = require("moonpool.overlay.calls")
local changes_of = require("moonpool.overlay.changes").new
local errno = require("moonpool.overlay.errno")
local launch = require("moonpool.launch")
local native = require("moonpool.native")
local places = require("moonpool.overlay.places")
local request = require("moonpool.overlay.request")
local summary = require("moonpool.overlay.summary")
local view_of = require("moonpool.overlay.view").new

local overlay = {}

local disk = native.disk

---A process speaks to its tracer by asking for paths that cannot exist. See core/script/vm/own_files.c.
local IS_TRACED, OWN_BEGIN, OWN_END = "/dev/null/moonpool", "/dev/null/moonpool/begin", "/dev/null/moonpool/end"

local SHARED_MEMORY = "/dev/shm"

---@class moonpool.OverlayOptions
---@field variables table<string, string> Those that the job is given.
---@field parent string? The folder for the scratch one, if not the usual one for temporary files.
---@field only_shared_memory boolean? All else is written for real.
---@field keeps_own_files boolean? Those of moonpool itself are real.
---@field on_failure? fun(process: integer, status: integer)
---@field on_end? fun(changes: moonpool.FileChanges) When the job's first process has ended.

---@param scratch string
---@param options moonpool.OverlayOptions
---@return moonpool.OverlayChanges
---@return table<string, boolean> ignored The folders that a summary leaves out.
local function prepare(scratch, options)
  local plain, here = view_of(scratch .. "/none"), native.files.current_folder()

  ---@param path string
  ---@return string
  local function resolve(path)
    return plain:find(path:find("^/") and path or here .. "/" .. path, native.process_id(), true).path
  end

  local view = view_of(resolve(scratch))
  local folder = view:find(resolve(options.parent or scratch:match("^(.*)/")), 0).entry --[[@as moonpool.OverlayEntry]]
  view:node_of(options.parent and folder or view:child(folder, scratch:match("[^/]*$"))).is_unlisted = true
  local real = options.only_shared_memory and places.all_but(resolve(SHARED_MEMORY))
    or places.for_job(options.variables, resolve)
  return changes_of(view, real), { [resolve(SHARED_MEMORY)] = true, [resolve(launch.cache_home())] = true }
end

---@param scratch string
---@param options moonpool.OverlayOptions
---@return moonpool.TraceHandlers
local function handlers(scratch, options)
  local changes, ignored = prepare(scratch, options)
  local writing_own, threads, job, let_go_of_errors = {}, 1, 0, function() end
  return {
    attached = function(...)
      job, let_go_of_errors = ...
    end,
    call = function(thread, name, tracee)
      local asked = name == "faccessat" and tracee.read(tracee.address(2))
      if asked == IS_TRACED then return 0 end
      if asked == OWN_BEGIN or asked == OWN_END then
        writing_own[thread] = asked == OWN_BEGIN and options.keeps_own_files or nil
        return errno.ENOTDIR
      end
      return calls[name](request.new(changes, thread, tracee, writing_own[thread] or false))
    end,
    started = function(thread, parent)
      threads, writing_own[thread] = threads + 1, writing_own[parent]
    end,
    ended = function(thread, status)
      threads, writing_own[thread] = threads - 1, nil
      if status ~= 0 and options.on_failure then options.on_failure(thread, status) end
      if thread ~= job then return end
      job = 0
      if options.on_end then options.on_end(summary.of(changes.view, ignored)) end
      let_go_of_errors()
      if threads == 0 then disk.remove_tree(scratch) end
    end,
    finished = function()
      disk.remove_tree(scratch)
    end,
  }
end

---Puts this process, and all that it starts, in a view of their own; unless they are in one already.
---@param options moonpool.OverlayOptions
---@return string? problem
function overlay.enter(options)
  if native.is_traced() then return nil end
  local scratch, problem = launch.make_folder("moonpool-files-", options.parent)
  if not scratch then return problem end
  local is_traced, cause = native.trace(handlers(scratch, options))
  if is_traced then return nil end
  disk.remove_tree(scratch)
  return ("that needs ptrace and seccomp, which are refused here (%s), as they are under a debugger"):format(cause)
end

return overlay

-- One stopped call: finds the paths that it names in the job's view, and points it at others.

local disk = require("moonpool.native").disk
local errno = require("moonpool.overlay.errno")

local request = {}

local AT_FDCWD = -100

---The argument that holds a path, and the one with the folder that it is relative to.
---@alias moonpool.PathArgument {at: integer, folder: integer?}

---@class moonpool.OverlayRequest
---@field thread integer
---@field tracee moonpool.Tracee
---@field view moonpool.OverlayView
---@field changes moonpool.OverlayChanges
---@field is_own boolean The thread is writing one of moonpool's own files.
local Request = {}
Request.__index = Request

---@param changes moonpool.OverlayChanges
---@param thread integer
---@param tracee moonpool.Tracee
---@param is_own boolean
---@return moonpool.OverlayRequest
function request.new(changes, thread, tracee, is_own)
  local self = { thread = thread, tracee = tracee, view = changes.view, changes = changes, is_own = is_own }
  return setmetatable(self, Request)
end

---@param descriptor integer?
---@return string link In /proc, to that open file or else to the thread's folder.
function Request:link_to(descriptor)
  if (descriptor or AT_FDCWD) == AT_FDCWD then return ("/proc/%d/cwd"):format(self.thread) end
  return ("/proc/%d/fd/%d"):format(self.thread, descriptor)
end

---@param at integer
---@return string?
function Request:text(at)
  return self.tracee.read(self.tracee.address(at))
end

---@param path string
---@param descriptor integer?
---@param follows boolean?
---@param to_change boolean?
---@return moonpool.OverlayLookup
function Request:find_path(path, descriptor, follows, to_change)
  local folder = path:find("^/") and "" or disk.read_link(self:link_to(descriptor))
  if not folder then return { problem = errno.EBADF, path = "", is_diverted = false } end
  if folder:find("^[^/]") then return { problem = errno.ENOTDIR, path = "", is_diverted = false } end
  local names_folder = path:find("/$") ~= nil
  local seen = self.view:of_open(folder)
  local whole = folder == "" and path or seen .. "/" .. path
  local found = self.view:find(whole, self.thread, follows or names_folder and not to_change, to_change)
  found.names_folder, found.is_diverted = names_folder, found.is_diverted or seen ~= folder
  if names_folder and found.entry and (found.entry.type or "folder") ~= "folder" then
    found.entry, found.problem = nil, errno.ENOTDIR
  end
  return found
end

---@param argument moonpool.PathArgument
---@param follows boolean?
---@param to_change boolean?
---@return moonpool.OverlayLookup
function Request:find(argument, follows, to_change)
  local path = self:text(argument.at)
  if not path or path == "" then
    return { problem = path and errno.ENOENT or errno.EFAULT, path = "", is_diverted = false }
  end
  return self:find_path(path, argument.folder and self.tracee.int(argument.folder), follows, to_change)
end

---The open file that an argument names.
---@param at integer
---@param to_change boolean?
---@return moonpool.OverlayLookup
function Request:find_open(at, to_change)
  return self.view:find(self:link_to(self.tracee.int(at)), self.thread, true, to_change)
end

---@param argument moonpool.PathArgument
---@param path string|integer Or the error to give instead.
---@return integer? result
function Request:send_to(argument, path)
  if type(path) == "number" then return path end
  self.tracee.set(argument.at, self.tracee.push(tostring(path)))
  return nil
end

---For a call that changes nothing, and so can be left to the kernel wherever the job has changed nothing either.
---@param argument moonpool.PathArgument
---@param found moonpool.OverlayLookup
---@return integer? result
function Request:read(argument, found)
  if not found.is_diverted then return nil end
  if found.entry and found.entry.type then return self:send_to(argument, found.entry.real) end
  if self.is_own then return self:send_to(argument, found.path) end
  return found.problem or errno.ENOENT
end

---Points a call of moonpool's own at the real path.
---@param argument moonpool.PathArgument
---@param role "adds"|"replaces"|nil
---@return integer? result
function Request:keep_real(argument, role)
  local found = self:find(argument, false, true)
  if found.path == "" or (found.path .. "/"):find("/%.%.?/") then return found.problem or errno.EEXIST end
  if role then self.changes:make_real(found.path, role == "replaces") end
  return self:send_to(argument, found.path)
end

return request

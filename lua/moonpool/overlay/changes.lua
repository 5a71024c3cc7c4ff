-- Makes a job's changes in its view of the files. A result is a negative errno if the same change would have failed.

local disk = require("moonpool.native").disk
local errno = require("moonpool.overlay.errno")
local fingerprint = require("moonpool.overlay.view").fingerprint

local changes = {}

local ANY_ACCESS = tonumber("777", 8)

---@class moonpool.OverlayChanges
---@field view moonpool.OverlayView
---@field places moonpool.RealPlaces
local Changes = {}
Changes.__index = Changes

---@param view moonpool.OverlayView
---@param places moonpool.RealPlaces
---@return moonpool.OverlayChanges
function changes.new(view, places)
  return setmetatable({ view = view, places = places }, Changes)
end

---Whether a change to what is there is made for real.
---@param entry moonpool.OverlayEntry
---@return boolean
function Changes:is_real(entry)
  if entry.real ~= entry.path then return false end
  return entry.node and entry.node.is_made or self.places:may_change(entry.path)
end

---Whether something is put there for real.
---@param entry moonpool.OverlayEntry
---@param type string
---@return boolean
function Changes:goes_real(entry, type)
  if entry.type then return self:is_real(entry) end
  return self.places:may_change(entry.path) or self.places:may_add(entry.path, type) and not disk.type(entry.path)
end

---Prepares for something to be put at a real path, and lets the job see it there. The folders above may so far exist
---only in the upper tree.
---@param path string With no links or dots.
---@param replaces boolean? What is there now.
function Changes:make_real(path, replaces)
  local view = self.view
  local entry = view.root
  for name in path:gmatch("[^/]+") do
    entry = view:child(entry, name)
    local is_last, is_new = entry.path == path, not disk.type(entry.path)
    if (is_new or is_last and replaces) and not self.places:may_change(entry.path) then
      view:node_of(entry).is_made = true
    end
    local is_covered = entry.parent.lower ~= entry.parent.path or entry.node and entry.node.lower ~= nil
    if is_covered and (is_last or is_new and not entry.lower) then view:node_of(entry).lower = entry.path end
    if is_last then
      if entry.has_upper and entry.type ~= "folder" then disk.remove(view.upper .. path) end
    else
      local status = entry.has_upper and disk.status(view.upper .. entry.path)
      if is_new then disk.make_folder(entry.path, status and status.mode or ANY_ACCESS) end
      if not entry.type and not is_new then view:raise(entry) end
      entry = view:child(entry.parent, name)
    end
  end
end

---@param entry moonpool.OverlayEntry
---@return integer result Whether names can be added to its folder, or taken from it.
function Changes:open_parent(entry)
  local result = disk.check_writable(entry.parent.lower and entry.parent.lower .. "/" or entry.parent.real)
  return result == 0 and self.view:raise(entry.parent) or result
end

---@param entry moonpool.OverlayEntry Nothing is there.
---@param type string
---@return string|integer path Where to make it.
function Changes:add(entry, type)
  if self:goes_real(entry, type) then
    self:make_real(entry.path)
    return entry.path
  end
  local result = self:open_parent(entry)
  return result < 0 and result or self.view.upper .. entry.path
end

---@param entry moonpool.OverlayEntry A file.
---@param is_emptied boolean? Its bytes need not be copied.
---@return string|integer path Of its upper copy.
function Changes:copy_up(entry, is_emptied)
  local upper = self.view.upper .. entry.path
  if entry.has_upper then return upper end
  local result = self.view:put_up(entry, function(path)
    return disk.copy(entry.real, path, is_emptied)
  end)
  if result < 0 then return result end
  entry.real = upper
  self.view:node_of(entry).copied = not is_emptied and fingerprint(upper) or nil
  return upper
end

---@param entry moonpool.OverlayEntry A file.
---@param is_emptied boolean?
---@return string|integer path Where to write it.
function Changes:write(entry, is_emptied)
  if self:is_real(entry) then return entry.real end
  local result = disk.check_writable(entry.real)
  return result < 0 and result or self:copy_up(entry, is_emptied)
end

---@param entry moonpool.OverlayEntry Its upper file has gone.
function Changes:hide(entry)
  local parent = entry.parent
  if parent.has_upper then disk.touch(self.view.upper .. parent.path) end
  if parent.lower and disk.type(parent.lower .. "/" .. entry.name) then
    self.view:node_of(parent).children[entry.name] = { children = {}, lower = false }
  elseif parent.node then
    parent.node.children[entry.name] = nil
  end
end

---@param entry moonpool.OverlayEntry
---@param as_folder boolean
---@return integer result
function Changes:check_removal(entry, as_folder)
  if not entry.type then return errno.ENOENT end
  if entry.parent == entry then return errno.EBUSY end
  if as_folder ~= (entry.type == "folder") then return as_folder and errno.ENOTDIR or errno.EISDIR end
  return as_folder and next(self.view:list(entry)) and errno.ENOTEMPTY or 0
end

---@param entry moonpool.OverlayEntry
---@param as_folder boolean
---@return integer result
function Changes:remove(entry, as_folder)
  local result = self:check_removal(entry, as_folder)
  if result < 0 then return result end
  if not (self:is_real(entry) and disk.remove(entry.path) == 0) then result = self:open_parent(entry) end
  if result == 0 and entry.has_upper then result = disk.remove(self.view.upper .. entry.path) end
  if result == 0 then self:hide(entry) end
  return result
end

---@param to moonpool.OverlayEntry
---@param node moonpool.OverlayNode
function Changes:attach(to, node)
  self.view:node_of(to.parent).children[to.name] = node
  disk.touch(self.view.upper .. to.parent.path)
end

---A real file or folder is not copied: it shows at its new path instead.
---@param from moonpool.OverlayEntry
---@param to moonpool.OverlayEntry
---@return integer result
function Changes:rename(from, to)
  if not from.type then return errno.ENOENT end
  if from.path == to.path then return 0 end
  if to.path:sub(1, #from.path + 1) == from.path .. "/" then return errno.EINVAL end
  local result = to.type and self:check_removal(to, from.type == "folder") or 0
  if result < 0 then return result end
  local was_real = self:is_real(from)
  if was_real and not from.has_upper and self:goes_real(to, "download") then
    self:make_real(to.path)
    result = disk.rename(from.path, to.path)
    if result < 0 then return result end
    self:hide(from)
    local node = (self.view:find(to.path, 0).entry or to).node
    if node and self.places:may_add(to.path, "download") then node.is_made = nil end -- It is finished.
    return 0
  end

  result = math.min(self:open_parent(from), self:open_parent(to))
  -- A cache's temporary file must not stay behind when what it was to replace is older than the job.
  local leaves_cache = result == 0 and was_real and from.type == "file" and self.places:may_add(from.path, "file")
  if leaves_cache and type(self:copy_up(from)) == "string" and disk.remove(from.path) == 0 then from.lower = false end
  if result == 0 and from.has_upper then
    result = disk.rename(self.view.upper .. from.path, self.view.upper .. to.path)
  elseif result == 0 and to.has_upper then
    result = disk.remove(self.view.upper .. to.path)
  end
  if result < 0 then return result end
  if from.type == "folder" then self.view:note_move(from, to.path) end
  self:attach(to, { children = from.node and from.node.children or {}, lower = from.lower })
  self:hide(from)
  return 0
end

---A new name for a real file shows that file, and no longer does once either has been written.
---@param from moonpool.OverlayEntry
---@param to moonpool.OverlayEntry
---@return integer result
function Changes:link(from, to)
  if not from.type then return errno.ENOENT end
  if to.type then return errno.EEXIST end
  if from.type == "folder" then return errno.EPERM end
  if self:is_real(from) and self:goes_real(to, from.type) then
    self:make_real(to.path)
    return disk.hard_link(from.path, to.path)
  end
  local result = self:open_parent(to)
  if result < 0 then return result end
  if from.is_descriptor and self.view:seen_as(disk.read_link(from.real) or "") == disk.read_link(from.real) then
    return errno.EXDEV
  end
  if from.has_upper or from.is_descriptor then
    return disk.hard_link(from.real, self.view.upper .. to.path, from.is_descriptor)
  end
  self:attach(to, { children = {}, lower = from.lower })
  return 0
end

return changes

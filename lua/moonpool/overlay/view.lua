-- The files as a job on the fake sees them: the real ones, under its own changes. As in overlayfs, the real tree is
-- the lower one, and what the job writes lies at the same path in an upper one. This file looks; changes.lua alters.

local disk = require("moonpool.native").disk
local errno = require("moonpool.overlay.errno")

local view = {}

local MOST_LINKS, OWNER_ALL, OWNER_WRITE = 40, tonumber("700", 8), tonumber("200", 8)

---What the upper tree cannot say of a path.
---@class moonpool.OverlayNode
---@field children table<string, moonpool.OverlayNode>
---@field lower string|false|nil The real path that shows here: none after a deletion, and another after a rename.
---@field is_made boolean? It was made for real during this job, which may therefore change it.
---@field is_unlisted boolean?
---@field copied string? How its upper copy looked when that was made.

---A path with no links or dots, and what is there. The root's is empty.
---@class moonpool.OverlayEntry
---@field path string
---@field name string
---@field parent moonpool.OverlayEntry
---@field node moonpool.OverlayNode?
---@field type string? Nil if nothing is.
---@field lower string|false The real path that lies under it, if any does.
---@field has_upper boolean
---@field real string Where the kernel finds it.
---@field is_descriptor boolean? It is a link in /proc that only the kernel can follow.

---@class moonpool.OverlayView
---@field upper string
---@field root moonpool.OverlayEntry
---@field moved table<string, string> Where real folders that the job has renamed show now.
local View = {}
View.__index = View

---@param upper string An empty folder, by a path with no links.
---@return moonpool.OverlayView
function view.new(upper)
  assert(upper:find("^/."), "the upper tree would be the real one")
  local root =
    { path = "", name = "", node = { children = {} }, type = "folder", lower = "", has_upper = true, real = "/" }
  root.parent = root
  return setmetatable({ upper = upper, root = root, moved = {} }, View)
end

---The kernel tells a job some paths in the upper tree, as of a script or an open file.
---@param path string
---@return string
function View:seen_as(path)
  local rest = path:sub(1, #self.upper) == self.upper and path:sub(#self.upper + 1)
  return rest == "" and "/" or rest and rest:find("^/") and rest or path
end

---@param entry moonpool.OverlayEntry
---@return moonpool.OverlayNode
function View:node_of(entry)
  if not entry.node then
    local siblings = self:node_of(entry.parent).children
    entry.node = siblings[entry.name] or { children = {} }
    siblings[entry.name] = entry.node
  end
  return entry.node
end

---A descriptor stays with its real folder when the job renames that.
---@param path string As the kernel gives it for a descriptor, or for a thread's own folder.
---@return string
function View:of_open(path)
  local source = ""
  for each in pairs(self.moved) do
    if #each > #source and (path .. "/"):sub(1, #each + 1) == each .. "/" then source = each end
  end
  return source == "" and self:seen_as(path) or self.moved[source] .. path:sub(#source + 1)
end

---@param from moonpool.OverlayEntry A folder.
---@param to string
function View:note_move(from, to)
  for source, path in pairs(self.moved) do
    if (path .. "/"):sub(1, #from.path + 1) == from.path .. "/" then
      self.moved[source] = to .. path:sub(#from.path + 1)
    end
  end
  if from.lower then self.moved[from.lower] = to end
end

---Gives something that is there already its place in the upper tree. Its folder keeps its time, since checkpoints are
---often sorted by that.
---@param entry moonpool.OverlayEntry
---@param make fun(path: string): integer
---@return integer result
function View:put_up(entry, make)
  local result, parent = self:raise(entry.parent), self.upper .. entry.parent.path
  local before = result == 0 and disk.status(parent)
  if not before then return result < 0 and result or errno.ENOENT end
  result = make(self.upper .. entry.path)
  disk.touch(parent, before.seconds, before.nanoseconds)
  entry.has_upper = result == 0 or result == errno.EEXIST
  return entry.has_upper and 0 or result
end

---@param folder moonpool.OverlayEntry
---@return integer result
function View:raise(folder)
  if folder.has_upper then return 0 end
  return self:put_up(folder, function(path)
    local status = folder.lower and disk.status(folder.lower)
    local result = disk.make_folder(path, bit.bor(status and status.mode or 0, OWNER_ALL))
    return result == 0 and status and disk.touch(path, status.seconds, status.nanoseconds) or result
  end)
end

---A real folder stays itself when the job writes in it, since programs compare inodes as they walk a tree. One that has
---been renamed is its upper folder, whose descriptors tell its new path.
---@param parent moonpool.OverlayEntry
---@param name string
---@return moonpool.OverlayEntry
---@return integer? problem If it cannot be told what is there.
function View:child(parent, name)
  local path, node = parent.path .. "/" .. name, parent.node and parent.node.children[name]
  local lower = node and node.lower
  if lower == nil then lower = parent.lower and parent.lower .. "/" .. name end
  local upper_type, lower_type, problem = parent.has_upper and disk.type(self.upper .. path) or nil, nil, nil
  if lower then
    lower_type, problem = disk.type(lower)
  end
  if upper_type == "folder" and lower_type ~= "folder" then lower_type = nil end
  ---@type moonpool.OverlayEntry
  local entry = {
    path = path,
    name = name,
    parent = parent,
    node = node,
    type = upper_type or lower_type,
    lower = lower_type and lower or false,
    has_upper = upper_type ~= nil,
    real = self.upper .. path,
  }
  if entry.type == "folder" and entry.lower ~= path then
    self:raise(entry)
  elseif entry.lower and (entry.type == "folder" or not upper_type) then
    entry.real = entry.lower --[[@as string]]
  end
  return entry, not entry.type and problem ~= errno.ENOENT and problem or nil
end

---@param path string
---@param names string[] Still to be walked, the next one last.
local function add_names(path, names)
  local first = #names + 1
  for name in path:gmatch("[^/]+") do
    table.insert(names, first, name)
  end
end

---A file that the job has open for writing is its own to write, as /dev/stdout is.
---@param link moonpool.OverlayEntry
---@param target string
---@param is_last boolean
---@param to_change boolean?
---@return boolean
local function is_descriptor(link, target, is_last, to_change)
  if not link.path:find("^/proc/%d+/") or not is_last then return false end
  if not target:find("^/") or target:find(" %(deleted%)$") then return true end
  local status = link.path:find("/fd/%d+$") and disk.status(link.path)
  return status and disk.type(target) ~= "folder" and (not to_change or bit.band(status.mode, OWNER_WRITE) ~= 0)
    or false
end

---@class moonpool.OverlayLookup
---@field entry moonpool.OverlayEntry? Nil after a problem. Its last name need not exist.
---@field problem integer?
---@field path string With links followed as far as they could be.
---@field names_folder boolean? It ends in a slash.
---@field is_diverted boolean The kernel would come to another answer by itself.

---@param path string A whole one.
---@param thread integer Whom /proc/self means.
---@param follows boolean? A link that is its last name.
---@param to_change boolean?
---@return moonpool.OverlayLookup
function View:find(path, thread, follows, to_change)
  local entry, names, links, problem = self.root, {}, 0, nil
  local seen = self:seen_as(path)
  local is_diverted = seen ~= path
  add_names(seen, names)
  while names[1] and not problem do
    local name = table.remove(names)
    if entry.type ~= "folder" then
      names[#names + 1], problem = name, entry.type and errno.ENOTDIR or errno.ENOENT
    elseif name == ".." then
      entry = entry.parent
    elseif entry.path == "/proc" and (name == "self" or name == "thread-self") and (names[1] or follows) then
      entry = self:child(entry, tostring(thread))
    elseif name ~= "." then
      entry, problem = self:child(entry, name)
      local is_hidden = entry.node and entry.node.lower == false
      is_diverted = is_diverted or entry.type and entry.real ~= entry.path or is_hidden or false
      local target = entry.type == "link" and (names[1] or follows) and disk.read_link(entry.real)
      if target and is_descriptor(entry, target, not names[1], to_change) then
        entry.is_descriptor = true
      elseif target then
        links = links + 1
        problem = links > MOST_LINKS and errno.ELOOP or nil
        local leads_to = entry.path:find("^/proc/%d+/") and self:of_open(target) or self:seen_as(target)
        is_diverted = is_diverted or leads_to ~= target
        entry = target:find("^/") and self.root or entry.parent
        add_names(leads_to, names)
      end
    end
  end
  local reached = entry.path
  for at = #names, 1, -1 do
    reached = reached .. "/" .. names[at]
  end
  return { entry = not problem and entry or nil, problem = problem, path = reached, is_diverted = is_diverted }
end

---Whether the kernel's own listing of a folder would be wrong.
---@param folder moonpool.OverlayEntry
---@return boolean
function view.is_merged(folder)
  return folder.node ~= nil or folder.has_upper and folder.lower ~= false
end

---@param folder moonpool.OverlayEntry
---@return table<string, string> names As disk.list gives them.
function View:list(folder)
  local names = folder.lower and disk.list(folder.lower .. "/") or {}
  for name, node in pairs(folder.node and folder.node.children or {}) do
    if node.is_unlisted or node.lower ~= nil then
      -- Any inode but 0 will do, and readers look up a type of 0 for themselves.
      names[name] = not node.is_unlisted and node.lower and disk.type(node.lower) and "\1\0\0\0\0\0\0\0\0" or nil
    end
  end
  for name, facts in pairs(folder.has_upper and disk.list(self.upper .. folder.path) or {}) do
    local node = folder.node and folder.node.children[name]
    names[name] = not (node and node.is_unlisted) and facts or nil
  end
  return names
end

---What tells whether a file has been changed.
---@param path string
---@return string?
function view.fingerprint(path)
  local status = disk.status(path)
  return status and ("%d %.0f %.0f %d"):format(status.mode, status.size, status.seconds, status.nanoseconds)
end

return view

-- What a job on the fake would have done to the real files.

local disk = require("moonpool.native").disk
local fingerprint = require("moonpool.overlay.view").fingerprint
local size = require("moonpool.size")
local suggest = require("moonpool.suggest")

local summary = {}

local MOST_NAMED = 5

---Of caches, and the temporary folders that a job leaves when it is killed.
local NOISE = { "^__pycache__$", "^CACHEDIR%.TAG$", "^pymp%-", "^torchelastic_", "^torch%-shm%-dir%-" }

---@param name string
---@return boolean
local function is_noise(name)
  for _, pattern in ipairs(NOISE) do
    if name:find(pattern) then return true end
  end
  return false
end

---Whole paths. A folder that stands for all that it holds ends in a slash.
---@alias moonpool.FileChanges {changed: string[], made: string[], deleted: string[]}

---@param view moonpool.OverlayView
---@param folder moonpool.OverlayEntry
---@param ignored table<string, boolean>
---@param found moonpool.FileChanges
local function gather(view, folder, ignored, found)
  local names = folder.has_upper and disk.list(view.upper .. folder.path) or {}
  for name in pairs(folder.node and folder.node.children or {}) do
    names[name] = ""
  end
  if folder.lower ~= folder.path then -- It stands in place of whatever is really there.
    for _, more in ipairs({ view:list(folder), disk.list(folder.path) }) do
      for name in pairs(more) do
        names[name] = ""
      end
    end
  end
  for _, name in ipairs(suggest.names(names)) do
    local entry, node = view:child(folder, name), folder.node and folder.node.children[name] or {}
    local real_type, list = disk.type(entry.path), nil
    if ignored[entry.path] or is_noise(name) or node.is_unlisted then
      list = nil
    elseif not entry.type then
      list = real_type and found.deleted
    elseif entry.type == "folder" and real_type == "folder" then
      gather(view, entry, ignored, found)
    elseif entry.real ~= entry.path and entry.type ~= "other" then
      local is_as_copied = entry.lower == entry.path and node.copied == fingerprint(entry.real)
      list = not is_as_copied and (real_type and found.changed or found.made)
    end
    if list then list[#list + 1] = entry.path .. ((entry.type or real_type) == "folder" and "/" or "") end
  end
end

---@param view moonpool.OverlayView
---@param ignored table<string, boolean> Folders of no interest.
---@return moonpool.FileChanges
function summary.of(view, ignored)
  local found = { changed = {}, made = {}, deleted = {} }
  gather(view, view.root, ignored, found)
  return found
end

---@param paths string[]
---@param here string
---@return string
local function named(paths, here)
  local near, far = {}, {}
  for _, path in ipairs(paths) do
    local is_near = path:sub(1, #here + 1) == here .. "/" and #path > #here + 1
    table.insert(is_near and near or far, is_near and path:sub(#here + 2) or path)
  end
  table.move(far, 1, #far, #near + 1, near)
  local more = #near > MOST_NAMED and (" and %s more"):format(size.commas(#near - MOST_NAMED)) or ""
  return table.concat(near, ", ", 1, math.min(#near, MOST_NAMED)) .. more
end

---@param changes moonpool.FileChanges
---@param here string The folder to which paths are relative.
---@return string? sentences Nil if there were none.
function summary.text(changes, here)
  local parts = {}
  for _, verb in ipairs({ "changed", "deleted", "made" }) do
    parts[#parts + 1] = changes[verb][1] and verb .. " " .. named(changes[verb], here) or nil
  end
  return parts[1]
    and ("Your files are as they were. With --write, the job would have %s."):format(table.concat(parts, "; "))
end

return summary

-- Where a job on the fake writes real files: in moonpool's own folders, and in caches of downloads.

local launch = require("moonpool.launch")

local places = {}

local setting = launch.setting

---@class moonpool.RealPlaces
---@field own string[] All in these folders may be changed.
---@field caches string[] These may be added to.
---@field sockets string? The folder that MOONPOOL_SOCKETS names.
---@field only_scratch string? If set, everything outside this folder is real.
local Places = {}
Places.__index = Places

---@param path string
---@param folder string
---@return boolean
local function is_in(path, folder)
  return path == folder or path:sub(1, #folder + 1) == folder .. "/"
end

---@param path string
---@param folders string[]
---@return boolean
local function is_in_any(path, folders)
  for _, folder in ipairs(folders) do
    if is_in(path, folder) then return true end
  end
  return false
end

---@param variables table<string, string> Those that the job is given.
---@param resolve fun(path: string): string
---@return moonpool.RealPlaces
function places.for_job(variables, resolve)
  local cache = launch.cache_home()
  local own = {
    cache .. "/moonpool",
    variables.TORCHINDUCTOR_CACHE_DIR,
    variables.TRITON_CACHE_DIR,
  }
  own[#own + 1] = setting("MOONPOOL_FIT_FOLDER")
  local caches = {
    (setting("TORCH_HOME") or cache .. "/torch") .. "/hub",
    setting("PIP_CACHE_DIR") or cache .. "/pip",
    setting("UV_CACHE_DIR") or cache .. "/uv",
  }
  for _, folders in ipairs({ own, caches }) do
    for at, folder in ipairs(folders) do
      folders[at] = resolve(folder)
    end
  end
  local sockets = setting("MOONPOOL_SOCKETS")
  local self = { own = own, caches = caches, sockets = sockets and sockets ~= "none" and resolve(sockets) }
  return setmetatable(self, Places)
end

---@param folder string
---@return moonpool.RealPlaces
function places.all_but(folder)
  return setmetatable({ own = {}, caches = {}, only_scratch = folder }, Places)
end

---The hub's cache is wherever `cache_dir` says, and is known by its names, as in models--org--name/blobs/HASH.
---@param path string
---@return string? rest After the repository's folder.
local function in_hub_cache(path)
  local kind, rest = path:match("/(%l+)%-%-[^/]+(.*)$")
  return (kind == "models" or kind == "datasets" or kind == "spaces" or kind == "kernels") and rest or nil
end

---@param path string
---@return boolean
function Places:is_for_sockets(path)
  return path == self.sockets or path:find("^/tmp/moonpool%-%d+$") ~= nil
end

---@param path string
---@return boolean
function Places:may_change(path)
  if self.only_scratch then return not is_in(path, self.only_scratch) end
  if is_in_any(path, self.own) then return true end
  local name = in_hub_cache(path)
  if name and (name:find("^/blobs/[^/]+%.incomplete$") or name:find("^/%x+%.lock$")) then return true end
  local folder = path:match("^(.*)/%d+%.%a+$") -- The folder for sockets may be one that has other files too.
  return folder and self:is_for_sockets(folder) or (path .. "/"):find("/moonpool%-cache%-%d+/") ~= nil
end

---A job may save a model beside those that it has downloaded. But the hub makes only links in a snapshot, and torch.hub
---only renames a finished download. The hub's folders are made when something is put in them.
---@param path string
---@param type string Or "download", for what is renamed from a cache.
---@return boolean
function Places:may_add(path, type)
  local name = in_hub_cache(path)
  if type == "file" and path:find("/hub/checkpoints/") and not path:find("%.partial$") then return false end
  if not name then return self:is_for_sockets(path) or is_in_any(path, self.caches) end
  local part = type ~= "folder" and name:match("^/([^/]+)/")
  return part == "snapshots" and type == "link"
    or part == "blobs"
    or part == "refs"
    or part == "trees"
    or part == ".no_exist"
end

return places

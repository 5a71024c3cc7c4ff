-- Reading a whole file, and putting one in place.

local files = require("moonpool.files")

local store = {}

---@param path string
---@param from integer? The bytes to pass over.
---@return string bytes None if it cannot be read.
function store.read(path, from)
  local file = io.open(path, "rb")
  if not file then return "" end
  if from then file:seek("set", from) end
  local bytes = file:read("*a") or ""
  file:close()
  return bytes
end

---A name in the same folder that no other process, on any machine, will choose.
---@param path string
---@return string
function store.hidden_beside(path)
  return ("%s.moonpool-%x.tmp"):format(path:match("^.*/") or "", files.random_number())
end

---A file is put in place by renaming, which would replace a link, a pipe or a device instead of writing to it.
---@param path string
---@return string? problem
function store.refusal(path)
  return files.is_special(path) and ("cannot write %s: it exists, and is not a regular file"):format(path) or nil
end

---Readers see the whole file or none. Without `overwrite`, nothing is replaced.
---@param path string
---@param bytes string
---@param overwrite boolean?
---@param no_sync boolean? The kernel takes it to the disk in its own time, or never if it is soon removed.
---@return boolean written
---@return string? problem It names the file.
function store.write(path, bytes, overwrite, no_sync)
  local refusal = store.refusal(path)
  if refusal then return false, refusal end
  local temporary = store.hidden_beside(path)
  local written, cause = files.write(path, bytes, overwrite or false, temporary, no_sync)
  if written then return true end
  local clash = not overwrite and files.exists(path)
  return false, ("cannot write %s: %s"):format(path, clash and "it exists, and overwrite is off" or cause)
end

return store

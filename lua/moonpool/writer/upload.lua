-- Uploading a file through rclone.

local files = require("moonpool.files")
local s3 = require("moonpool.writer.s3")
local store = require("moonpool.store")

local upload = {}

local NOTHING_TRANSFERRED = 9 -- rclone's exit status

---The remote path of a file: its base name, under a folder that may be in s3:// or gs:// form.
---@param remote string
---@param path string
---@return string
function upload.destination(remote, path)
  local prefix, rest = remote:match("^(%a%w*://)/*(.*)$")
  local folder = (prefix and prefix .. rest:gsub("//+", "/") or remote):gsub("/+$", "")
  return folder .. (folder:find(":$") and "" or "/") .. path:match("[^/]*$")
end

---@param destination string
---@param env fun(name: string): string?
---@return string
local function for_rclone(destination, env)
  local scheme, rest = destination:match("^(%a%w*)://(.*)$")
  if scheme == "s3" then return s3.remote(env) .. rest end
  return scheme == "gs" and ":gcs,bucket_policy_only=true:" .. rest or destination
end

---@param timeout_s number
---@param command string
---@param flags string[]
---@param ... string
---@return string? problem
local function rclone(timeout_s, command, flags, ...)
  local words = { "rclone", command, "--retries=1", "--s3-no-check-bucket", "--quiet", unpack(flags) }
  table.move({ "--", ... }, 1, select("#", ...) + 1, #words + 1, words)
  local status, errors = files.run(words, timeout_s)
  if status == 0 then return nil end
  if status == NOTHING_TRANSFERRED then return "it exists, and overwrite is off" end
  -- A message may go on in indented lines, and its cause, such as a wrong region, is in the first.
  return "rclone: "
    .. (errors:gsub("\n\t", "; "):match("([^\n]+)%s*$") or "it ended without saying whether it had succeeded")
end

---An object store shows a file only when it is whole. Elsewhere it goes under a hidden name first.
---@param task {path: string, destination: string, overwrite: boolean?, timeout_s: number}
---@param env fun(name: string): string?
---@return string line What happened.
---@return boolean is_sent
function upload.send(task, env)
  local target, timeout_s = for_rclone(task.destination, env), task.timeout_s
  local problem
  local flags = task.overwrite and { "--ignore-times" } or { "--ignore-existing", "--error-on-no-transfer" }
  if target ~= task.destination then
    problem = rclone(timeout_s, "copyto", flags, task.path, target)
  else
    local hidden = target:sub(1, -#task.path:match("[^/]*$") - 1) .. store.hidden_beside("")
    -- Some versions count a rename as no transfer, so a clash is told by the hidden file still being there.
    problem = rclone(timeout_s, "copyto", {}, task.path, hidden)
      or rclone(timeout_s, "moveto", { flags[1] }, hidden, target)
    local left_over = (problem or not task.overwrite) and not rclone(timeout_s, "deletefile", {}, hidden)
    problem = problem or left_over and "it exists, and overwrite is off" or nil
  end
  if problem then return ("cannot upload %s: %s"):format(task.destination, problem), false end
  return "uploaded " .. task.destination, true
end

---@param task {destination: string, timeout_s: number} One that was sent.
---@param env fun(name: string): string?
---@return string? problem
function upload.remove(task, env)
  local problem = rclone(task.timeout_s, "deletefile", {}, for_rclone(task.destination, env))
  return problem and ("cannot remove %s: %s"):format(task.destination, problem)
end

return upload

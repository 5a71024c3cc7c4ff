-- `moonpool run`: sets up the environment in which Python installs the allocator, and becomes the command.

local cards = require("moonpool.cards")
local failure = require("moonpool.failure")
local launch = require("moonpool.launch")
local name = require("moonpool.policy.name")
local native = require("moonpool.native")
local overlay = require("moonpool.overlay")
local reports = require("moonpool.fit.reports")
local size = require("moonpool.size")
local summary = require("moonpool.overlay.summary")
local terminal = require("moonpool.terminal")

local files, setting = native.files, launch.setting

---The job may change its folder before CUDA starts.
---@param path string
---@return string
local function absolute(path)
  return path:find("^/") and path or files.current_folder():gsub("/$", "") .. "/" .. path:gsub("^%./", "")
end

---@param variable string
---@return string? folder
local function folder_setting(variable)
  local path = setting(variable)
  return path and path ~= "none" and absolute(path) or nil
end

---A mistake is better found now than by every rank, after minutes of loading data.
---@param policy string
---@return string policy With its file's whole path.
local function checked(policy)
  local problem = launch.try_policy(policy)
  if problem then failure.raise("%s", problem) end
  return name.absolute(policy, files.current_folder(), native.shipped())
end

---One name for all ranks: the script, and the time.
---@param words string[]
---@return string
local function launch_name(words)
  local program = words[1]
  for at = #words, 1, -1 do
    if words[at]:find("%.py$") then program = words[at] end
  end
  return ("%s-%s"):format(program:match("[^/]*$"):gsub("%.py$", ""), os.date("!%Y%m%dT%H%M%SZ"))
end

---@param words string[]
---@return string? flag One with which Python skips PYTHONPATH or sitecustomize.
local function isolating_flag(words)
  local at = words[1]:find("python[%d.]*t?$") and 2 or math.huge
  while words[at] do
    local rest = words[at]:match("^%-[bBdiOPqRsuvx]*(.*)") or "the script"
    if rest:find("^[EIS]") then return words[at] end
    if words[at] == "-" or rest:find("^[^WX]") then return nil end
    at = at + (#rest == 1 and 2 or 1) -- The value of -W or -X may be a word of its own.
  end
end

---`fit` kills a job, so even one that writes for real gets a /dev/shm of its own, where the tracer is allowed.
---@param variables table<string, string>
---@param writes boolean?
local function protect_files(variables, writes)
  local fit_folder, here = setting("MOONPOOL_FIT_FOLDER"), files.current_folder()
  if writes and not fit_folder then return end
  local problem = overlay.enter({
    variables = variables,
    parent = fit_folder,
    only_shared_memory = writes,
    keeps_own_files = not fit_folder,
    on_failure = fit_folder and function(process, status)
      reports.add_failure(fit_folder, process, status)
    end,
    on_end = function(changes)
      if fit_folder then return reports.save_changes(fit_folder, changes) end
      local sentences = summary.text(changes, here)
      if sentences then terminal.say(sentences) end
    end,
  })
  if problem and not writes then
    failure.raise(
      "the job was not started, since its writes cannot be kept from your files: %s. --write allows them",
      problem
    )
  end
end

---@param variables table<string, string>
---@param given moonpool.Cards
---@param words string[]
---@param writes boolean?
local function add_fake(variables, given, words, writes)
  local count = cards.count(given, words)
  launch.add_fake_gpus(variables, count, given)
  protect_files(variables, writes)
  if setting("MOONPOOL_FIT_FOLDER") then return end
  local these = count == 1 and "this is a fake GPU" or ("these are %d fake GPUs"):format(count)
  terminal.say(("%s of %s: %s"):format(these, size.format(given.bytes), cards.warning(writes)))
end

---@type moonpool.Command
return {
  summary = "Runs a command, and every PyTorch process that it starts, on moonpool.",
  example = "moonpool run --policy job.lua -- torchrun --nproc-per-node 8 train.py",
  operands = { "COMMAND..." },
  takes_rest = true,
  flags = {
    { name = "policy", value = "POLICY", help = "a shipped name or a file; by default MOONPOOL_POLICY, or default" },
    { name = "run-name", value = "NAME", help = "for the names of files" },
    { name = "fake", value = "SIZE", parse = cards.parse, help = "run on fake GPUs, such as 24GiB, h100 or 8x80GiB" },
    { name = "write", help = "with --fake, let the job write real files" },
    { name = "pytorch-allocator", help = "with --fake, leave PyTorch's own allocator in place" },
  },
  run = function(flags, ...)
    local words = { ... }
    local flag = isolating_flag(words)
    if flag then
      failure.raise("with %s, Python would not load moonpool; leave it out, or call moonpool.install()", flag)
    end
    if flags.write and not flags.fake then
      failure.raise("--write goes with --fake; on a real GPU a job writes anyway")
    end
    local is_native = flags["pytorch-allocator"]
    if is_native and (flags.policy or not flags.fake) then
      failure.raise("--pytorch-allocator goes with --fake, and with no --policy")
    end
    local variables = {
      MOONPOOL_POLICY = checked(flags.policy or setting("MOONPOOL_POLICY") or "default"),
      MOONPOOL_RUN_NAME = flags["run-name"],
      MOONPOOL_LAUNCH = not is_native and launch_name(words) or nil,
      MOONPOOL_OUT = folder_setting("MOONPOOL_OUT"),
      MOONPOOL_SOCKETS = folder_setting("MOONPOOL_SOCKETS"),
      -- NCCL would register a graph's buffers by their pages, and a replay can hang once those have changed.
      NCCL_GRAPH_REGISTER = setting("NCCL_GRAPH_REGISTER") or "0",
      PYTHONPATH = launch.before("PYTHONPATH", launch.python_package() .. "/_boot"),
    }
    if flags.fake then add_fake(variables, flags.fake, words, flags.write) end
    return failure.raise("%s: %s", words[1], native.exec(words, variables))
  end,
}

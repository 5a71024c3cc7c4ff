-- Checks the system, the driver, the cards and host memory. core/tools/doctor_probe.c is the other side.

local launch = require("moonpool.launch")
local probe = require("moonpool.doctor.probe")
local size = require("moonpool.size")
local store = require("moonpool.store")

local machine = {}

local TIMEOUT_S, UNBOUNDED_BYTES, LITTLE_BYTES = 120, 2 ^ 62, 2 * size.GiB
local WITHOUT_GPU = " With no GPU, add --fake 24GiB: here, and to `moonpool run`."

---What to do if the driver's error has these words. The last matches any.
local DRIVER_ADVICE = {
  { "without the CUDA Toolkit", "Install the CUDA Toolkit, or set CUDA_HOME, and build moonpool again." },
  { "cannot open", "Install NVIDIA's driver, or start the container with --gpus all." .. WITHOUT_GPU },
  { "too old", "Update NVIDIA's driver." },
  { "NO_DEVICE", "See whether nvidia-smi lists a card, and CUDA_VISIBLE_DEVICES hides it." .. WITHOUT_GPU },
  { "STUB_LIBRARY", "Take the CUDA Toolkit's stubs folder out of LD_LIBRARY_PATH." },
  { "MISMATCH", "The driver's library and kernel module differ. Reboot, or install the driver again." },
  { "", "See whether nvidia-smi works. If not, mend the driver first." .. WITHOUT_GPU },
}
local FULL = "Free some of the card's memory, and ask again; nvidia-smi lists what holds it."

local TRIALS = {
  {
    key = "mapped",
    topic = "mapped memory",
    works = "a page was made, mapped twice, written and read",
    advice = "Jobs get plain segments, which fragment more, and cannot spill. Update the driver; under WSL2 "
      .. "or on a virtual GPU, use a whole card under Linux.",
  },
  {
    key = "host_pages",
    topic = "host pages",
    works = "a page was made in host memory, mapped twice, written and read",
    advice = "Nothing can spill, and all else works. A spill needs mapped memory, free host memory, and a driver for "
      .. "CUDA 12.2 or newer.",
  },
}

---@param result moonpool.Probe
---@param found moonpool.Findings
local function check_system(result, found)
  local name = store.read("/etc/os-release"):match('PRETTY_NAME="?([^"\n]+)') or "an unknown distribution"
  local system = probe.select(result, "system")[1]
  found:add("ok", "system", system and ("%s, Linux %s on %s, glibc %s"):format(name, unpack(system)) or name)
end

---@param field string
---@return number? bytes Nil for no bound.
local function bound(field)
  local bytes = tonumber(field) or math.huge
  return bytes < UNBOUNDED_BYTES and bytes or nil
end

---@param record string[]
---@param found moonpool.Findings
local function check_host_memory(record, found)
  local available, limit, room = bound(record[1]), bound(record[2]), bound(record[3])
  local override, problem = tonumber(record[4]) or 0, record[5] or ""
  if problem ~= "" then
    found:add("problem", "host memory", problem, "Mend or unset MOONPOOL_HOST_BYTES.")
    return
  end
  local fact = (available and size.format(available) or "an unknown amount") .. " available; "
  fact = fact
    .. (
      limit and room and ("the cgroup's limit of %s leaves %s"):format(size.format(limit), size.format(room))
      or "no cgroup limit"
    )
  if override > 0 then fact = ("%s; MOONPOOL_HOST_BYTES overrules that with %s"):format(fact, size.format(override)) end
  if override > 0 and override < LITTLE_BYTES then
    found:add(
      "warning",
      "host memory",
      fact,
      "Little is left for spills. Raise MOONPOOL_HOST_BYTES, which is in bytes."
    )
    return
  end
  if math.min(available or math.huge, limit and room or math.huge) >= LITTLE_BYTES then
    found:add("ok", "host memory", fact)
    return
  end
  local cure = limit and room and room < LITTLE_BYTES and "Raise the limit, as with docker's --memory or Slurm's --mem."
    or "Free some."
  found:add("warning", "host memory", fact, "Little is left for spills and sleeping regions. " .. cure)
end

---@param result moonpool.Probe
---@param found moonpool.Findings
local function check_preloads(result, found)
  for _, record in ipairs(probe.select(result, "unloaded")) do
    found:add("warning", "LD_PRELOAD", record[1] .. " does not load", "Take out what does not load, or mend its path.")
  end
  for _, record in ipairs(probe.select(result, "hook")) do
    local advice = "If the hook must see every tensor, set PYTORCH_ALLOC_CONF=expandable_segments:False."
    local fact = ("%s hooks %s, which mapped memory does not pass through"):format(unpack(record))
    found:add("warning", "LD_PRELOAD", fact, advice)
  end
end

---@param record string[]
---@param is_fake boolean
---@param found moonpool.Findings
local function check_driver(record, is_fake, found)
  local version, problem = tonumber(record[1]) or 0, record[2]
  local parts = { is_fake and "the fake" or store.read("/proc/driver/nvidia/version"):match("%s(%d+%.%d+[.%d]*)%s") }
  parts[#parts + 1] = version > 0 and ("for CUDA %d.%d"):format(version / 1000, version % 1000 / 10) or nil
  if problem == "" then
    found:add("ok", "driver", table.concat(parts, ", "))
    return
  end
  local fact = problem .. (parts[1] and (" (%s)"):format(table.concat(parts, ", ")) or "")
  for _, case in ipairs(DRIVER_ADVICE) do
    if problem:find(case[1], 1, true) then
      found:add("problem", "driver", fact, case[2])
      return
    end
  end
end

---@param result moonpool.Probe
---@param found moonpool.Findings
---@return boolean any_works
local function check_cards(result, found)
  local trials, any_works = probe.select(result, "plain"), false
  for _, trial in ipairs(trials) do
    any_works = any_works or trial[2] == "works"
  end
  for index, card in ipairs(probe.select(result, "card")) do
    local topic, outcome, problem = "GPU " .. card[1], trials[index][2], trials[index][3]
    local fact = ("%s, %s"):format(card[2], size.format(bound(card[3]) or 0))
    if outcome == "works" then
      found:add("ok", topic, ("%s, of which %s is free"):format(fact, size.format(bound(card[4]) or 0)))
    else
      local advice = outcome == "full" and FULL
        or "See what nvidia-smi says of the card, or leave it out of CUDA_VISIBLE_DEVICES."
      found:add(any_works and "warning" or "problem", topic, fact .. ": " .. problem, advice)
    end
  end
  return any_works
end

---Cards that fare alike share a row.
---@param result moonpool.Probe
---@param trial table
---@param found moonpool.Findings
local function check_trial(result, trial, found)
  local groups, by_outcome = {}, {}
  for _, record in ipairs(probe.select(result, trial.key)) do
    local same = record[2] .. record[3]
    if not by_outcome[same] then
      by_outcome[same] = { outcome = record[2], problem = record[3] }
      groups[#groups + 1] = by_outcome[same]
    end
    table.insert(by_outcome[same], record[1])
  end
  for _, group in ipairs(groups) do
    local cards = ("GPU %s: "):format(table.concat(group, ", "))
    if group.outcome == "works" then
      found:add("ok", trial.topic, cards .. trial.works)
    else
      local is_full = group.outcome == "full" and trial.key == "mapped"
      found:add("warning", trial.topic, cards .. group.problem, is_full and FULL or trial.advice)
    end
  end
  local has_crashed = result.fault and result.topic == trial.topic
  if not groups[1] and not has_crashed then found:skip({ trial.topic }, "it needs a GPU that works") end
end

---@param found moonpool.Findings
---@param fake table<string, string>? The variables that give a fake GPU.
---@return boolean has_gpu
function machine.check(found, fake)
  local variables = { MOONPOOL_FAKE_BACKED = "1" } -- Or a fake's copies would move nothing.
  for name, value in pairs(fake or {}) do
    variables[name] = value
  end
  local result = probe.run({ launch.root() .. "/lib/moonpool/doctor_probe" }, variables, TIMEOUT_S)
  check_system(result, found)
  for _, record in ipairs(probe.select(result, "driver")) do
    check_driver(record, fake ~= nil, found)
  end
  local has_gpu = check_cards(result, found)
  if result.fault then
    local advice = result.topic
        and "See whether nvidia-smi works, and try without LD_PRELOAD. If all else is well, report this."
      or "The probe failed before it reached the driver. Try without LD_PRELOAD, or install moonpool again."
    -- Only a job that spills asks for host pages.
    local level = result.topic == "host pages" and "warning" or "problem"
    found:add(level, result.topic or "driver", "the probe " .. result.fault, advice)
  end
  for _, trial in ipairs(TRIALS) do
    check_trial(result, trial, found)
  end
  for _, record in ipairs(probe.select(result, "host")) do
    check_host_memory(record, found)
  end
  check_preloads(result, found)
  return has_gpu and (not result.fault or result.topic == "host pages")
end

return machine

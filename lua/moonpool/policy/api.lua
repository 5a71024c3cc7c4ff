-- `require "moonpool"`: what a policy can call. Outside a policy only the units work.

local core = require("moonpool.policy.core")
local loader = require("moonpool.policy.loader")
local output = require("moonpool.policy.output")
local size = require("moonpool.size")
local strict = require("moonpool.strict")
local suggest = require("moonpool.suggest")
local text = require("moonpool.text")
local torch_conf = require("moonpool.policy.torch_conf")

---@class moonpool
local mp = { KiB = size.KiB, MiB = size.MiB, GiB = size.GiB, TiB = size.TiB }

---Checks a policy's table, and returns it.
---@param definition moonpool.Policy
---@return moonpool.Policy
function mp.policy(definition)
  return loader.check(definition)
end

---Loads another policy for `use`: a shipped name, or a file relative to this one.
---@param policy string
---@param options? table<string, any>
---@return moonpool.Policy
function mp.use(policy, options)
  return loader.use(policy, options)
end

---Declares this file's options, and returns their values.
---@param declarations table<string, moonpool.Option|number|string|boolean>
---@return table<string, any>
function mp.options(declarations)
  return loader.options(declarations)
end

---An environment variable, or nil if it is not set.
---@param name string
---@return string?
function mp.env(name)
  if type(name) ~= "string" then error("mp.env takes a name, not " .. strict.show(name), 0) end
  return output.env(name)
end

---The settings in PYTORCH_ALLOC_CONF, or in the older variable that overrules it. A malformed one is an error.
---@return table<string, string> values By key.
---@return string? variable The one that they came from, if any is set.
function mp.torch_conf()
  loader.note_torch_conf()
  return torch_conf.values()
end

---Writes its arguments as one line on standard error.
---@param ... any
function mp.log(...)
  local words = { ... }
  for i = 1, select("#", ...) do
    words[i] = type(words[i]) == "number" and strict.show(words[i]) or tostring(words[i])
  end
  core.log(text.one_line(table.concat(words, " ")))
end

---@param name string
---@param value any
---@param most number
---@param expected string
---@param device any
local function check_limit(name, value, most, expected, device)
  if type(value) ~= "number" or not (value >= 0 and value <= most) then
    error(("%s takes %s, not %s"):format(name, expected, strict.show(value)), 0)
  elseif device ~= nil and (type(device) ~= "number" or device < 0 or device % 1 ~= 0) then
    error(("%s takes a device's number, not %s"):format(name, strict.show(device)), 0)
  end
end

---Bounds the bytes reserved, on one device or on each. `math.huge` lifts the bound.
---@param bytes number
---@param device? integer
function mp.set_limit(bytes, device)
  check_limit("mp.set_limit", bytes, math.huge, "a number of bytes", device)
  if bytes > 0 and bytes <= 1 then error("mp.set_limit takes bytes; for a fraction use mp.set_limit_fraction", 0) end
  core.set_limit(bytes, 1, device)
end

---The same, as a fraction of the device's capacity. 1 lifts the bound.
---@param fraction number
---@param device? integer
function mp.set_limit_fraction(fraction, device)
  check_limit("mp.set_limit_fraction", fraction, 1, "a fraction from 0 to 1", device)
  core.set_limit(math.huge, fraction, device)
end

---Drops the remembered answers of `round` and `split`, so that they are asked again.
function mp.forget()
  core.forget()
end

---@param device any
---@param needed boolean?
---@return any device
local function check_device(device, needed)
  if (needed or device ~= nil) and not (type(device) == "number" and device >= 0 and device % 1 == 0) then
    error("a device's number is expected, not " .. strict.show(device), 0)
  end
  return device
end

---A device's statistics, such as `.reserved_bytes.all.peak`. One that is not in use reads 0.
---@param device integer
---@return table
function mp.stats(device)
  return core.stats(check_device(device, true))
end

---@param device integer
---@return moonpool.Memory
function mp.memory(device)
  return core.memory(check_device(device, true))
end

---A device's live bytes by call site, the largest first.
---@param device integer
---@param place? "host" Only those in host pages.
---@return {site: string, size: integer, count: integer}[]
function mp.sites(device, place)
  if place ~= nil and place ~= "host" then error('mp.sites takes "host" or nothing, not ' .. strict.show(place), 0) end
  return require("moonpool.policy.sites").of(check_device(device, true), place == "host")
end

---The reports that are built in, for a policy's `reports`.
---@type table<string, fun(snapshot: moonpool.Snapshot): string>
mp.reports = require("moonpool.report")

---Copies every device's blocks and history.
---@param device? integer What {device} stands for in its names.
---@return moonpool.SnapshotHandle
function mp.snapshot(device)
  return output.snapshot(check_device(device))
end

---Fills in a name such as "{run_name}/rank{rank}".
---@param template string
---@param device? integer
---@return string
function mp.name(template, device)
  return output.name(template, check_device(device))
end

---Adds a line of JSON to a file.
---@param template string
---@param figures table<string, number|string|boolean>
---@param device? integer
function mp.append(template, figures, device)
  output.put("append", template, output.json(figures) .. "\n", check_device(device))
end

---Replaces a text file, so that a reader sees all of the old one or all of the new. What is not UTF-8 is replaced.
---@param template string
---@param contents string
---@param device? integer
function mp.write(template, contents, device)
  if type(contents) ~= "string" then error("mp.write takes a string, not " .. strict.show(contents), 0) end
  output.put("write", template, text.valid_utf8(contents), check_device(device))
end

---Sends figures to the program's metrics function.
---@param figures table<string, number|string|boolean>
function mp.metrics(figures)
  core.metrics(output.json(figures))
end

---False when MOONPOOL_OUT is none.
---@return boolean
function mp.writes_files()
  return output.is_on()
end

---Whether a folder holds anything that is not hidden.
---@param template string
---@return boolean
function mp.has_files(template)
  return output.has_files(template)
end

---Gives idle memory back, on one device or on each: this many bytes, or all.
---@param bytes? number
---@param device? integer
function mp.trim(bytes, device)
  check_limit("mp.trim", bytes or 0, math.huge, "a number of bytes", device)
  core.trim(bytes or math.huge, device)
end

---@param order string As a digit: an mp_region_order.
---@param name any
local function change_region(order, name)
  if type(name) ~= "string" or not name:find("^%Z+$") then
    error("a region's name is expected, not " .. strict.show(name), 0)
  end
  core.change_region(order .. name)
end

---Puts a region to sleep once the observers have returned. A failure is logged.
---@param name string
---@param keep? boolean False drops its contents.
function mp.sleep(name, keep)
  if keep ~= nil and type(keep) ~= "boolean" then error("keep is true or false, not " .. strict.show(keep), 0) end
  change_region(keep == false and "1" or "2", name)
end

---Wakes a region, likewise.
---@param name string
function mp.wake(name)
  change_region("0", name)
end

local STACKS = { none = 0, live = 1, alloc = 2, all = 3 }

---Sets how much history is kept. What is left out has its first value again.
---@param history {max_entries: number?, max_bytes: number?, stacks: "none"|"live"|"alloc"|"all"|nil}
function mp.set_history(history)
  strict.keys("field", history, { max_entries = 1, max_bytes = 1, stacks = 1 })
  local entries, bytes = history.max_entries or (2 ^ 17), history.max_bytes or (32 * size.MiB)
  check_limit("max_entries", entries, math.huge, "a number", nil)
  check_limit("max_bytes", bytes, 64 * size.GiB, "a number of bytes, up to 64 GiB", nil)
  core.set_history(
    entries,
    bytes,
    STACKS[history.stacks or "alloc"] or error(suggest.unknown("level", history.stacks, STACKS), 0)
  )
end

return mp

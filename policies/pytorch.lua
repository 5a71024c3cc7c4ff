-- pytorch: the rules of PyTorch's own caching allocator. Use it as the conservative choice, or as the baseline in a
-- replay. Its options are keys of PYTORCH_ALLOC_CONF, and those that are not given come from that variable.

local mp = require("moonpool")
local MiB = mp.MiB

local KEYS = {
  max_split_size_mb = { type = "string" },
  max_non_split_rounding_mb = { type = "string" },
  garbage_collection_threshold = { type = "string" },
  per_process_memory_fraction = { type = "string" },
  roundup_power2_divisions = { type = "string" },
  expandable_segments = { type = "boolean" },
  throw_on_cudamalloc_oom = { type = "boolean" },
}
local options = mp.options(KEYS)
local environment, variable = mp.torch_conf()

---@generic T
---@param key string
---@param expected string
---@param parse fun(text: string): T?
---@return T?
local function setting(key, expected, parse)
  local text = options[key] or environment[key]
  local source = options[key] and "option" or variable
  return text and (parse(text) or error(('%s "%s" must be %s, not "%s"'):format(source, key, expected, text)))
end

---@param key string
---@return boolean
local function switch(key)
  if options[key] ~= nil then return options[key] end
  return setting(key, "True or False", function(text)
    return (text == "True" or text == "False") and text or nil
  end) == "True"
end

---@param text string
---@return number?
local function megabytes(text)
  local number = tonumber(text:match("^%d+$") or "")
  return number and number >= 20 and number * MiB or nil
end

---@param number number
---@return integer
local function log2(number)
  return select(2, math.frexp(number)) - 1
end

---@param text string?
---@return number?
local function power_of_two(text)
  local number = tonumber(text and text:match("^%d+$") or "")
  return number and (number == 0 or 2 ^ log2(number) == number) and number or nil
end

---The divisions for each of 16 bands of sizes, from 1 MiB up: one number, or a list such as [256:1,512:2,>:4].
---@param text string
---@return table<integer, number>?
local function bands(text)
  local divisions, next_band = {}, 0
  for item in (power_of_two(text) and ">:" .. text or text:match("^%[(.*)%]$") or text):gmatch("[^,]+") do
    local size, count = item:match("^(.-):(.*)$")
    local mib, number = size == ">" and 2 ^ 15 or power_of_two(size), power_of_two(count)
    if not mib or mib == 0 or not number then return nil end
    local last = math.min(log2(mib), 15)
    for band = (size == ">" or next_band == 0) and next_band or last, last do
      divisions[band] = number
    end
    next_band = last + 1
  end
  return next_band > 0 and divisions or nil
end

local max_split = setting("max_split_size_mb", "a whole number from 20", megabytes) or math.huge
local max_rounding = setting("max_non_split_rounding_mb", "a whole number from 20", megabytes) or (20 * MiB)
local divisions = setting("roundup_power2_divisions", "a power of two, or such as [256:1,512:2,>:4]", bands)
local threshold = setting("garbage_collection_threshold", "above 0 and below 1", function(text)
  local number = tonumber(text)
  return number and number > 0 and number < 1 and number or nil
end)
local fraction = setting("per_process_memory_fraction", "from 0 to 1", function(text)
  local number = tonumber(text)
  return number and number >= 0 and number <= 1 and number or nil
end)
local expandable, rejects = switch("expandable_segments"), switch("throw_on_cudamalloc_oom")
if fraction then mp.set_limit_fraction(fraction) end

---@param idle moonpool.Idle[]
---@param keep fun(segment: moonpool.Idle): boolean
---@return moonpool.Idle[]
local function large_segments(idle, keep)
  local found = {}
  for _, segment in ipairs(idle) do
    if not (segment.small or segment.mapped) and segment.pool == 0 and keep(segment) then
      found[#found + 1] = segment
    end
  end
  return found
end

---Each pass takes all that are at least of the mean age, even past the target. `idle` is oldest first.
---@param idle moonpool.Idle[]
---@param target integer
---@return moonpool.Victims
local function older_than_the_mean(idle, target)
  local victims, bytes, ages = { all = true }, 0, 0
  for _, segment in ipairs(idle) do
    ages = ages + segment.age
  end
  while bytes < target and #victims < #idle do
    local mean = ages / (#idle - #victims)
    repeat
      local segment = idle[#victims + 1]
      victims[#victims + 1], bytes, ages = segment, bytes + segment.size, ages - segment.age
    until #victims == #idle or idle[#victims + 1].age < mean
  end
  return victims
end

---The smallest oversize segment that is large enough, or failing that the largest ones until they add up. If they do
---not, the whole cache goes next.
---@param oversize moonpool.Idle[]
---@param wanted number
---@return moonpool.Victims
local function oversize_victims(oversize, wanted)
  table.sort(oversize, function(a, b)
    return a.size < b.size or a.size == b.size and a.address < b.address
  end)
  for _, segment in ipairs(oversize) do
    if segment.size >= wanted then return { segment } end
  end
  local victims, bytes = { all = true }, 0
  while bytes < wanted and #oversize > 0 do
    victims[#victims + 1] = table.remove(oversize)
    bytes = bytes + victims[#victims].size
  end
  return bytes >= wanted and victims or {}
end

---@param request moonpool.Request
---@return integer
local function round_to_division(request)
  local count = divisions and divisions[math.max(0, math.min(log2(request.size) - 20, 15))] or 0
  local step = count > 1 and request.size > 512 * count and 2 ^ log2(request.size) / count or 512
  return math.ceil(request.size / step) * step
end

return mp.policy({
  name = "pytorch",
  oversize = max_split,
  round = divisions and round_to_division,

  split = function(request)
    if request.small or expandable and request.rounded < max_split then
      return { max_block = max_split - 1, min_remainder = 512 }
    end
    if request.rounded < max_split then return { max_block = max_split - 1, min_remainder = MiB + 1 } end
    return { max_block = request.rounded + max_rounding - 1, min_remainder = expandable and 512 or math.huge }
  end,

  grow = function(miss)
    if expandable and not miss.plain then return { page = miss.small and 2 * MiB or 20 * MiB, apart = true } end
    return { segment = miss.small and 2 * MiB or miss.rounded < 10 * MiB and 20 * MiB or miss.rounded }
  end,

  gc_target = function(why)
    return threshold and why.limit and why.reason == "miss" and why.reserved - math.floor(threshold * why.limit) or 0
  end,

  gc = function(idle, why)
    local request = why.request
    if why.reason ~= "oom" or not request then
      return older_than_the_mean(
        large_segments(idle, function()
          return true
        end),
        why.target
      )
    end
    local oversize = large_segments(idle, function(segment)
      return segment.stream == request.stream and segment.size >= max_split
    end)
    return oversize_victims(oversize, math.max(request.rounded, max_split))
  end,

  oom = function(oom)
    if rejects and not oom.limit and oom.reserved + oom.needed > oom.capacity then return "fail" end
    if oom.attempt == 1 and max_split < math.huge and not oom.small and oom.pool == 0 then return "collect" end
    if oom.tried.release == 0 then return "release" end
    if oom.tried.host == 0 then return "host" end
    return oom.tried.release == 1 and oom.releasable + oom.pending > 0 and "release" or "fail"
  end,
})

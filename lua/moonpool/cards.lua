-- The fake GPUs that a job is given, as people name them: "24GiB", "h100" or "8xa100-40".

local size = require("moonpool.size")
local suggest = require("moonpool.suggest")

local cards = {}

local MOST_DEVICES = 64

---In GiB. CUDA reports less than is on the box, and a little more or less with each driver; these are at the low end.
---@type table<string, number>
local NAMED = {
  ["a10g"] = 21.9,
  ["a100-40"] = 39.3,
  ["a100-80"] = 79.1,
  ["a40"] = 44.3,
  ["b200"] = 178.3,
  ["h100"] = 79.1,
  ["h200"] = 139.7,
  ["l4"] = 21.9,
  ["l40s"] = 44.3,
  ["rtx3090"] = 23.5,
  ["rtx4090"] = 23.5,
  ["rtx5090"] = 31.3,
  ["t4"] = 14.5,
}

---@class moonpool.Cards
---@field bytes integer Of each.
---@field count integer? If it was given.
---@field name string?

---@param text string
---@return moonpool.Cards?
---@return string? problem
local function one_card(text)
  local name = text:lower()
  if NAMED[name] then return { bytes = math.floor(NAMED[name] * 1024) * size.MiB, name = name } end
  local bytes, problem = size.parse(text)
  if not bytes and text:find("^%a") then
    return nil,
      ('"%s" is not a size, such as 24GiB, nor one of %s'):format(text, table.concat(suggest.names(NAMED), ", "))
  end
  if bytes and bytes < 2 * size.MiB then
    return nil, ('"%s" is too small for a card; give a unit, as in 24GiB'):format(text)
  end
  return bytes and { bytes = bytes }, problem
end

---@param text string
---@return moonpool.Cards?
---@return string? problem
function cards.parse(text)
  local digits, each = text:match("^(%d+)[xX](.*)$")
  local count = digits and tonumber(digits)
  if count and (count < 1 or count > MOST_DEVICES) then
    return nil, ("a machine has 1 to %d cards, not %s"):format(MOST_DEVICES, digits)
  end
  local found, problem = one_card(each or text)
  if found then found.count = count end
  return found, problem
end

---As many as were asked for, or else one for each rank that torchrun or Accelerate is told to start.
---@param given moonpool.Cards
---@param words string[] The job's command.
---@return integer
function cards.count(given, words)
  local command = table.concat(words, " ")
  local digits = (os.getenv("MOONPOOL_FAKE_DEVICES") or ""):match("^%d+$")
    or command:match(" %-%-nproc[-_]per[-_]node[ =](%d+)")
    or command:match("accelerate.* %-%-num[-_]processes[ =](%d+)")
  return given.count or math.min(tonumber(digits or 1) or 1, MOST_DEVICES)
end

---What a person must know before a job starts on them.
---@param writes boolean?
---@return string
function cards.warning(writes)
  return "no kernel runs, so all values are garbage. "
    .. (
      writes and "With --write, a checkpoint that the job saves holds garbage weights, and may overwrite a good one"
      or "What the job writes goes to a scratch folder, and is not kept"
    )
end

return cards

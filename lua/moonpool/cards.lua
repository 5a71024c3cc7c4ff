-- The fake GPUs that a job is given, as people name them: "24GiB", "h100", "h100:95GiB" or "8xa100-40".

local size = require("moonpool.size")
local suggest = require("moonpool.suggest")

local cards = {}

local MOST_DEVICES = 64

---@class moonpool.CardModel
---@field key string
---@field name string As CUDA reports it.
---@field bytes integer
---@field capability integer Such as 86 for 8.6.
---@field processors integer
---@field l2_bytes integer Inductor makes a tensor of this size to time its kernels.
---@field context_bytes integer With the kernels of a training job loaded.
---@field is_context_measured boolean

---Measured contexts take 3 to 5 MiB for each SM, up to Hopper.
local CONTEXT_MIB_PER_PROCESSOR = 4

---The one table of cards, which the fake GPU is built with too. The sizes are those that CUDA reports in public logs,
---and a context is the highest such reading. Both vary a little with the driver.
---@type moonpool.CardModel[]
cards.MODELS = {}

---@type table<string, moonpool.CardModel>
local NAMED = {}

-- stylua: ignore
for index, row in ipairs({
  -- key         name                                              GiB  capability SMs   L2  context (MiB)
  { "v100-16",    "Tesla V100-SXM2-16GB",                           15.75,   70,   80,    6 },
  { "v100-32",    "Tesla V100-SXM2-32GB",                           31.73,   70,   80,    6 },
  { "t4",         "Tesla T4",                                       14.56,   75,   40,    4,  141 },
  { "a100-40",    "NVIDIA A100-SXM4-40GB",                          39.49,   80,  108,   40,  510 },
  { "a100-80",    "NVIDIA A100-SXM4-80GB",                          79.25,   80,  108,   40,  510 },
  { "a10g",       "NVIDIA A10G",                                    22.06,   86,   80,    6 },
  { "a40",        "NVIDIA A40",                                     44.34,   86,   84,    6 },
  { "a6000",      "NVIDIA RTX A6000",                               47.65,   86,   84,    6 },
  { "rtx3060",    "NVIDIA GeForce RTX 3060",                        11.76,   86,   28,    3 },
  { "rtx3090",    "NVIDIA GeForce RTX 3090",                        23.56,   86,   82,    6 },
  { "l4",         "NVIDIA L4",                                      22.03,   89,   58,   48,  235 },
  { "l40s",       "NVIDIA L40S",                                    44.39,   89,  142,   96,  500 },
  { "rtx4060",    "NVIDIA GeForce RTX 4060",                         7.60,   89,   24,   24 },
  { "rtx4070",    "NVIDIA GeForce RTX 4070",                        11.59,   89,   46,   36,  160 },
  { "rtx4080",    "NVIDIA GeForce RTX 4080",                        15.67,   89,   76,   64 },
  { "rtx4090",    "NVIDIA GeForce RTX 4090",                        23.52,   89,  128,   72,  470 },
  { "h100",       "NVIDIA H100 80GB HBM3",                          79.18,   90,  132,   50,  620 },
  { "h200",       "NVIDIA H200",                                   139.80,   90,  132,   50,  620 },
  { "b200",       "NVIDIA B200",                                   178.35,  100,  148,  126, 1130 },
  { "rtx5090",    "NVIDIA GeForce RTX 5090",                        31.35,  120,  170,   96 },
  { "rtxpro6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition",   94.97,  120,  188,  128 },
}) do
  local key, name, gib, capability, processors, l2_mib, context_mib = unpack(row --[[@as any[] ]])
  NAMED[key] = {
    key = key,
    name = name,
    bytes = math.floor(gib * 1024 + 0.5) * size.MiB,
    capability = capability,
    processors = processors,
    l2_bytes = l2_mib * size.MiB,
    context_bytes = (context_mib or CONTEXT_MIB_PER_PROCESSOR * processors) * size.MiB,
    is_context_measured = context_mib ~= nil,
  }
  cards.MODELS[index] = NAMED[key]
end

---What a size without a name stands for.
---@type moonpool.CardModel
cards.UNNAMED = setmetatable(
  { key = "", name = "moonpool fake GPU", bytes = 80 * size.GiB },
  { __index = NAMED["a100-80"] }
)

---What one SM holds, by capability.
---@type table<integer, {threads: integer, blocks: integer, shared_kib: integer}>
cards.LIMITS = {
  [70] = { threads = 2048, blocks = 32, shared_kib = 96 },
  [75] = { threads = 1024, blocks = 16, shared_kib = 64 },
  [80] = { threads = 2048, blocks = 32, shared_kib = 164 },
  [86] = { threads = 1536, blocks = 16, shared_kib = 100 },
  [89] = { threads = 1536, blocks = 24, shared_kib = 100 },
  [90] = { threads = 2048, blocks = 32, shared_kib = 228 },
  [100] = { threads = 2048, blocks = 32, shared_kib = 228 },
  [120] = { threads = 1536, blocks = 24, shared_kib = 100 },
}

---@class moonpool.Cards
---@field bytes integer Of each.
---@field count integer? If it was given.
---@field name string? A model's key.
---@field label string? As it was written in a list.

---@param text string A name, a size, or NAME:SIZE.
---@return moonpool.Cards?
---@return string? problem
local function one_card(text)
  if NAMED[text:lower()] then return { bytes = NAMED[text:lower()].bytes, name = text:lower() } end
  local name, amount = text:match("^(.-):(.*)$")
  local bytes, problem = size.parse(amount or text)
  local names = table.concat(suggest.names(NAMED), ", ")
  if name and not NAMED[name:lower()] then return nil, ('"%s" is not one of %s'):format(name, names) end
  if not bytes and not name and text:find("^%a") then
    return nil, ('"%s" is not a size, such as 24GiB, nor one of %s'):format(text, names)
  end
  if bytes and bytes < 2 * size.MiB then
    return nil, ('"%s" is too small for a card; give a unit, as in 24GiB'):format(text)
  end
  return bytes and { bytes = bytes, name = name and name:lower() }, problem
end

---@param given moonpool.Cards
---@return moonpool.CardModel
function cards.model(given)
  return NAMED[given.name] or cards.UNNAMED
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

---@param text string With commas between the cards.
---@return moonpool.Cards[]?
---@return string? problem
function cards.parse_list(text)
  local list = {}
  for word in (text .. ","):gmatch("%s*(.-)%s*,") do
    local found, problem = cards.parse(word)
    if not found then return nil, problem end
    found.label, list[#list + 1] = word, found
  end
  return list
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
  return "no kernel runs, so what follows from weights is made up. "
    .. (
      writes and "With --write, a checkpoint that the job saves holds made-up weights, and may overwrite a good one"
      or "What the job writes goes to a scratch folder, and is not kept"
    )
end

return cards

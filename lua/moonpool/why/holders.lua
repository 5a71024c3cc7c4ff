-- Who else held the card, in words: for an OOM's message, `why` and `top`. A file may hold anything, so all is checked.

local text = require("moonpool.text")

local holders = {}

local MOST_LISTED, LEAST_TOLD_BYTES = 8, 2 ^ 21

---@class moonpool.OtherProcess
---@field pid integer
---@field name string?
---@field bytes integer 0 if it is unknown.
---@field is_job boolean A moonpool job of the same user's.
---@field is_stopped boolean
---@field idle integer? What could go back to the driver, if it is a job that answered.
---@field gives boolean Its policy has that hook.
---@field capturing boolean

---From core/history/holders.h.
---@class moonpool.CardHolders
---@field outside integer What this process held outside the allocator, or 0 if that is unknown.
---@field asks boolean
---@field others moonpool.OtherProcess[] The largest first.
---@field unlisted integer How many are left out of those.
---@field unmatched_unlisted integer Likewise.
---@field unmatched integer[] The bytes of NVML's entries, where its ids are not those that the job sees.

---@param value any
---@return table
local function as_table(value)
  return type(value) == "table" and value or {}
end

---@param value any
---@return integer?
local function as_whole(value)
  return type(value) == "number" and value >= 0 and value < 2 ^ 53 and math.floor(value) or nil
end

---@param said any
---@return moonpool.CardHolders
function holders.read(said)
  said = as_table(said)
  local card = { outside = as_whole(said.outside) or 0, asks = said.asks == true, others = {}, unmatched = {} }
  card.unlisted, card.unmatched_unlisted = as_whole(said.unlisted) or 0, as_whole(said.unmatched_unlisted) or 0
  for at = 1, MOST_LISTED do
    local other = as_table(as_table(said.others)[at])
    card.others[#card.others + 1] = as_whole(other.pid)
      and {
        pid = as_whole(other.pid),
        name = type(other.name) == "string" and other.name ~= "" and text.sanitize(other.name:sub(1, 64)) or nil,
        bytes = as_whole(other.bytes) or 0,
        is_job = other.is_job == true,
        is_stopped = other.is_stopped == true,
        idle = as_whole(other.idle),
        gives = other.gives == true,
        capturing = other.capturing == true,
      }
    card.unmatched[#card.unmatched + 1] = as_whole(as_table(said.unmatched)[at])
  end
  return card
end

---Such as "4242 (python, a moonpool job)".
---@param other moonpool.OtherProcess
---@return string
function holders.label(other)
  local notes = { other.name }
  notes[#notes + 1] = other.is_job and "a moonpool job" or nil
  notes[#notes + 1] = other.is_stopped and "stopped" or other.is_job and not other.idle and "not answering" or nil
  return ("%.0f"):format(other.pid) .. (notes[1] and (" (%s)"):format(table.concat(notes, ", ")) or "")
end

---@param card moonpool.CardHolders
---@param format fun(bytes: number): string
---@param these string The processes that are named otherwise.
---@return string?
function holders.unmatched(card, format, these)
  local sizes = {}
  for at, bytes in ipairs(card.unmatched) do
    sizes[at] = format(bytes)
  end
  sizes[#sizes + 1] = sizes[1] and card.unmatched_unlisted > 0 and "and smaller ones" or nil
  local sentence = "NVML lists %s of %s under ids that are not those seen here, as in a container; that may count %s."
  return sizes[1] and sentence:format(sizes[2] and "processes" or "a process", table.concat(sizes, ", "), these)
end

---@param card moonpool.CardHolders
---@param most integer Of the other processes, that are named.
---@return string?
function holders.rest(card, most)
  local count = math.max(0, #card.others - most) + card.unlisted
  return count > 0 and ("That leaves out %.0f more process%s."):format(count, count > 1 and "es" or "") or nil
end

---@param card moonpool.CardHolders
---@param format fun(bytes: number): string
---@param most integer Of the other processes.
---@return string[]
function holders.sentences(card, format, most)
  local sentences = {}
  for at = 1, math.min(most, #card.others) do
    local other = card.others[at]
    local held = other.bytes > 0 and "held " .. format(other.bytes) or "was on the card too"
    local idle = other.idle and (", of which %s was idle"):format(other.idle > 0 and format(other.idle) or "none") or ""
    sentences[at] = ("Process %s %s%s."):format(holders.label(other), held, idle)
  end
  sentences[#sentences + 1] = holders.rest(card, most)
  sentences[#sentences + 1] = holders.unmatched(card, format, card.others[1] and "these and this one" or "this one")
  if card.outside >= LEAST_TOLD_BYTES then
    sentences[#sentences + 1] = ("This process held %s outside the allocator, for CUDA and its libraries."):format(
      format(card.outside)
    )
  end
  return sentences
end

---The idle bytes that `share` would have brought. A job that was asked has had its say.
---@param card moonpool.CardHolders
---@return integer
function holders.within_reach(card)
  local bytes = 0
  for _, other in ipairs(card.others) do
    local is_open = not other.capturing and not (card.asks and other.gives)
    bytes = bytes + (is_open and other.idle or 0)
  end
  return bytes
end

---For JSON.
---@param card moonpool.CardHolders
---@param null any
---@return table[]
function holders.data(card, null)
  local list = {}
  for at, other in ipairs(card.others) do
    list[at] = {
      pid = other.pid,
      name = other.name or null,
      bytes = other.bytes > 0 and other.bytes or null,
      idle_bytes = other.idle or null,
      is_moonpool = other.is_job,
      is_stopped = other.is_stopped,
    }
  end
  return list
end

return holders

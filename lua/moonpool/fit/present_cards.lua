-- The answer of `moonpool fit` for several cards, as text and as JSON.

local comparison = require("moonpool.fit.comparison")
local grid = require("moonpool.grid")
local json = require("moonpool.json")
local present = require("moonpool.fit.present")
local size = require("moonpool.size")
local text = require("moonpool.text")

local present_cards = {}

---@param names string[]
---@param word string
---@return string
local function listed(names, word)
  if not names[2] then return names[1] end
  return ("%s %s %s"):format(table.concat(names, ", ", 1, #names - 1), word, names[#names])
end

---Each different sentence once, with the cards of which it was said.
---@param answers moonpool.CardAnswer[]
---@param sentences_of fun(each: moonpool.CardAnswer): string[]
---@return {sentence: string, names: string[]}[]
local function grouped(answers, sentences_of)
  local groups, by_sentence = {}, {}
  for _, each in ipairs(answers) do
    for _, sentence in ipairs(sentences_of(each)) do
      by_sentence[sentence] = by_sentence[sentence] or { sentence = sentence, names = {} }
      if not by_sentence[sentence].names[1] then groups[#groups + 1] = by_sentence[sentence] end
      table.insert(by_sentence[sentence].names, each.card.label)
    end
  end
  return groups
end

---@param answers moonpool.CardAnswer[]
---@return string
local function headline(answers)
  local sentences = {}
  local groups = grouped(answers, function(each)
    local trial = each.answer and each.answer.trial
    if not trial then return { "There is no verdict for \0." } end
    return { ("It %s on \0%s."):format(trial:fits("default") and "fits" or "does not fit", present.clauses(trial)) }
  end)
  for at, group in ipairs(groups) do
    local before, after = group.sentence:match("^(.-)%z(.*)$")
    sentences[at] = before .. listed(group.names, before:find("^It fits") and "and" or "or") .. after
  end
  return table.concat(sentences, " ")
end

---@param answers moonpool.CardAnswer[]
---@param is_search boolean
---@return string[][]
local function rows_of(answers, is_search)
  local rows = { { "card", "size", "needs", "verdict", "PyTorch's own", is_search and "largest" or nil } }
  for at, each in ipairs(answers) do
    local row = { each.card.label, size.format(each.card.bytes), "", "no verdict", "", is_search and "" or nil }
    if each.answer then
      row[3], row[4] = present.verdict(each.answer.trial, "default")
      row[5] = select(2, present.verdict(each.answer.trial, "pytorch"))
      local largest = each.answer.largest.default
      row[6] = is_search and (largest and ("%.0f"):format(largest) or "none") or nil
    end
    rows[at + 1] = row
  end
  return rows
end

---@param answers moonpool.CardAnswer[]
---@param is_search boolean
---@param width integer?
---@return string[] lines
function present_cards.text(answers, is_search, width)
  local lines =
    { grid.wrap(headline(answers), "", width), "", grid.format(rows_of(answers, is_search), "lrrllr", width) }
  local notes = grouped(answers, function(each)
    return each.answer and present.notes(each.answer.trial) or { each.reason .. "." }
  end)
  for at, note in ipairs(notes) do
    local prefix = #note.names < #answers and table.concat(note.names, ", ") .. ": " or ""
    lines[#lines + 1] = (at == 1 and "\n" or "") .. grid.wrap(text.one_line(prefix .. note.sentence), "", width)
  end
  return lines
end

---@param answers moonpool.CardAnswer[]
---@return table
function present_cards.json(answers)
  local fits = comparison.fits(answers)
  local object = { fits = fits == nil and json.null or fits, cards = {} }
  for at, each in ipairs(answers) do
    local entry = each.answer and present.json(each.answer) or { fits = json.null, reason = each.reason }
    entry.card, entry.cards = each.card.label, nil
    object.cards[at], object.world_size = entry, object.world_size or entry.world_size
    object.reason = object.reason or fits == nil and each.reason or nil
  end
  return object
end

return present_cards

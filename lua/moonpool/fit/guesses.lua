-- Words the lines at which a job's shapes and branches rested on guessed values. _fake/guesses finds them.

local files = require("moonpool.files")
local json = require("moonpool.json")

local guesses = {}

local MOST_LINES = 6

---@class moonpool.SourceLine
---@field filename string
---@field line integer

---@class moonpool.Guess
---@field decides "shape"|"selection"|"part"|"branch"|"count"|"loop"|"layers"|"exit"|"skipped"|"taken"
---A selection by a threshold was given every item, and a part is one that could not be.
---A loop was kept going, layers were made to run, or an exit ended a loop. The last two name a branch that has work.
---@field basis "weights"|"threshold"|"choice"|"size"|"kernel"
---@field own moonpool.SourceLine? The innermost line of the job's own code.
---@field public package moonpool.SourceLine? The innermost line of a package, if that is further in.

local STAND_INS = "values that follow from weights, which were taken to be finite and between 0 and 1"

local RESTS_ON = {
  weights = STAND_INS,
  threshold = STAND_INS,
  choice = "a choice by the weights. Choices, as of experts, were taken to be even, and no text to end early",
  size = "data that was too large to keep",
  kernel = "the result of a kernel that the fake GPU cannot follow",
}

local STEERED = {
  loop = "A loop that a guess at %s could have ended was taken to run to its limit.",
  selection = "Every item was taken to pass the threshold for the selection at %s.",
  layers = "Work that a guess at %s could have skipped was taken to run.",
}
local DOUBTS = { shape = " With real weights it may need more.", count = " If it sets a size, the need is wrong." }
DOUBTS.part = DOUBTS.shape

---@param place moonpool.SourceLine
---@return string
local function shown(place)
  local folder = files.current_folder() .. "/"
  local name = place.filename:sub(1, #folder) == folder and place.filename:sub(#folder + 1) or place.filename
  return ("%s:%d"):format(name:match(".*%-packages/(.*)") or name, place.line)
end

---@param guess moonpool.Guess
---@return string
local function line_of(guess)
  if guess.own and guess.package then return ("%s (in %s)"):format(shown(guess.own), shown(guess.package)) end
  local only = guess.own or guess.package
  return only and shown(only) or "the backward pass"
end

---Lines of packages that one line of the job leads to, one after another, share their brackets.
---@param list moonpool.Guess[]
---@return string
local function lines_of(list)
  local parts, caller = {}, nil
  for at = 1, math.min(#list, MOST_LINES) do
    local guess, before = list[at], caller
    caller = guess.own and guess.package and shown(guess.own)
    if caller and caller == before then
      parts[#parts] = ("%s, %s)"):format(parts[#parts]:sub(1, -2), shown(guess.package))
    else
      parts[#parts + 1] = line_of(guess)
    end
  end
  return table.concat(parts, ", ") .. (#list > MOST_LINES and (" and %d more lines"):format(#list - MOST_LINES) or "")
end

---Ranks and runs of a loop report the same guesses.
---@param list moonpool.Guess[]
---@param guess moonpool.Guess
function guesses.add(list, guess)
  for _, other in ipairs(list) do
    local is_alike = other.decides == guess.decides and RESTS_ON[other.basis] == RESTS_ON[guess.basis]
    if is_alike and line_of(other) == line_of(guess) then return end
  end
  list[#list + 1] = guess
end

---@param list moonpool.Guess[]
---@return moonpool.Guess[] guesses Without the branches that were taken at some time.
local function standing(list)
  local taken, left = {}, {}
  for _, guess in ipairs(list) do
    if guess.decides == "taken" then taken[line_of(guess)] = true end
  end
  for _, guess in ipairs(list) do
    local is_of_branch = guess.decides == "taken" or guess.decides == "skipped"
    if not (is_of_branch and taken[line_of(guess)]) then left[#left + 1] = guess end
  end
  return left
end

---@param list moonpool.Guess[]
---@return string[] sentences One for each kind of guess.
function guesses.notes(list)
  local groups, by_kind = {}, {}
  for _, guess in ipairs(standing(list)) do
    local kind = guess.decides .. (STEERED[guess.decides] and "" or RESTS_ON[guess.basis])
    by_kind[kind] = by_kind[kind] or {}
    if not by_kind[kind][1] then groups[#groups + 1] = by_kind[kind] end
    table.insert(by_kind[kind], guess)
  end
  local sentences = {}
  for at, group in ipairs(groups) do
    local first = group[1]
    local doubt, steered = DOUBTS[first.decides] or "", STEERED[first.decides]
    sentences[at] = steered and steered:format(lines_of(group)) .. " With real weights it may need less."
      or first.decides == "skipped" and ("A guess skipped the work at %s."):format(lines_of(group))
      or ("A %s at %s rested on %s.%s"):format(
        first.decides == "part" and "shape" or first.decides,
        lines_of(group),
        RESTS_ON[first.basis],
        doubt
      )
  end
  return sentences
end

---Stand-ins for weights are plausible, but an integer that nothing is known of reads as 0, and so may any size.
---@param list moonpool.Guess[]
---@return moonpool.FitFault?
function guesses.fault(list)
  for _, guess in ipairs(standing(list)) do
    if guess.decides == "skipped" then
      return {
        reason = ("a guess kept the job from the work at %s"):format(line_of(guess)),
        advice = "For a verdict, have the job take the branch that needs most",
      }
    elseif guess.decides == "exit" then
      return {
        reason = ("the number of turns of a loop rested on a guess at %s"):format(line_of(guess)),
        advice = "For a verdict, have the loop run for the most turns that you expect",
      }
    elseif guess.decides == "part" then
      return {
        reason = ("a shape at %s rested on how many guessed values pass a threshold"):format(line_of(guess)),
        advice = "For a verdict, set a threshold that lets the most through that you expect",
      }
    elseif guess.decides == "shape" and (guess.basis == "kernel" or guess.basis == "size") then
      return { reason = ("a shape at %s rested on %s"):format(line_of(guess), RESTS_ON[guess.basis]) }
    end
  end
end

---@param list moonpool.Guess[]
---@return string? advice For a job that has failed, perhaps because it counted a selection before it made it.
function guesses.advice_on_failure(list)
  for _, guess in ipairs(list) do
    if guess.decides == "selection" then
      return ("fit let every item pass the threshold at %s, which the job may not allow for"):format(line_of(guess))
    end
  end
end

---Whether a job that ran out may have done so only because a loop without a limit was kept going.
---@param on_card moonpool.Guess[]
---@param on_larger moonpool.Guess[] Those of a run that had the memory to go on.
---@return boolean
function guesses.may_have_overrun(on_card, on_larger)
  for _, kept in ipairs(on_card) do
    for _, ended in ipairs(on_larger) do
      if kept.decides == "loop" and ended.decides == "exit" and line_of(kept) == line_of(ended) then return true end
    end
  end
  return false
end

---@param list moonpool.Guess[]
---@return table[]
function guesses.json(list)
  local objects = {}
  for at, guess in ipairs(standing(list)) do
    local own, package = guess.own or json.null, guess.package or json.null
    objects[at] = { decides = guess.decides, basis = guess.basis, own = own, package = package }
  end
  return objects
end

return guesses

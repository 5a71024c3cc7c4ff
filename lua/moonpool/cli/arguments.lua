-- Reads a command's arguments, and writes its help.

local failure = require("moonpool.failure")
local size = require("moonpool.size")
local suggest = require("moonpool.suggest")

local arguments = {}

---@class moonpool.Flag
---@field name string Without the dashes.
---@field short string? A letter that stands for it.
---@field value string? What its value is called; a switch has none.
---@field many boolean?
---@field parse (fun(text: string): any, string?)? Gives nil and the problem for a bad value.
---@field help string

---@class moonpool.Command
---@field summary string
---@field example string
---@field operands string[] What they are called. The last may be "[OPTIONAL]" or "REPEATED...".
---@field takes_rest boolean? From its first operand on, every word is one.
---@field takes_any_flag boolean? With `takes_rest`: a flag that is not its own is an operand.
---@field flags moonpool.Flag[]
---@field run fun(flags: table<string, any>, ...: string): integer

---@param word string
---@return number?
---@return string?
function arguments.whole(word)
  if word:find("^%d+$") and #word < 16 then return tonumber(word) end
  return nil, ('"%s" is not a whole number of 0 or more'):format(word)
end

---@param word string
---@return integer?
---@return string?
function arguments.card(word)
  local bytes, problem = size.parse(word)
  if bytes == 0 then return nil, "a card holds more than 0 bytes" end
  return bytes, problem
end

---@param flag moonpool.Flag
---@param text string
---@param values table<string, any>
local function store(flag, text, values)
  local value, problem = text, nil
  if flag.parse then
    value, problem = flag.parse(text)
  end
  if problem then failure.raise("--%s: %s", flag.name, problem) end
  if flag.many then
    values[flag.name] = values[flag.name] or {}
    table.insert(values[flag.name], value)
  elseif values[flag.name] ~= nil then
    failure.raise("--%s is given twice", flag.name)
  else
    values[flag.name] = value
  end
end

---Raises a failure for bad usage.
---@param name string
---@param command moonpool.Command
---@param words string[] What follows the command's name.
---@return string[]? operands Nil if help was asked for.
---@return table<string, any> flags
function arguments.parse(name, command, words)
  local flags, values, operands = {}, {}, {}
  for _, flag in ipairs(command.flags) do
    flags["--" .. flag.name], flags[flag.short and "-" .. flag.short or "--" .. flag.name] = flag, flag
  end
  local at = 1
  while words[at] and words[at] ~= "--" do
    local word, attached = words[at]:match("^(%-%-[^=]+)=(.*)$")
    word = word or words[at]
    local flag = flags[word]
    if word == "--help" or word == "-h" then
      return nil, values
    elseif not flag and word:find("^%-.") and not command.takes_any_flag then
      failure.raise("%s: %s", name, suggest.unknown("option", word, flags))
    elseif not flag and command.takes_rest then
      at = at - 1
      break
    elseif not flag then
      operands[#operands + 1] = word
    elseif not flag.value then
      values[flag.name] = not attached or failure.raise("%s takes no value", word)
    else
      at = attached and at or at + 1
      store(flag, attached or words[at] or failure.raise("%s needs a %s", word, flag.value), values)
    end
    at = at + 1
  end
  table.move(words, at + 1, #words, #operands + 1, operands)
  local takes_more = command.takes_rest or (command.operands[#command.operands] or ""):find("%.%.%.$")
  local is_optional = (command.operands[#command.operands] or ""):find("^%[")
  if #operands < #command.operands - (is_optional and 1 or 0) or #operands > #command.operands and not takes_more then
    failure.raise(
      "%s takes %s, and was given %d; for example: %s",
      name,
      command.operands[1] and table.concat(command.operands, " and ") or "only options",
      #operands,
      command.example
    )
  end
  return operands, values
end

---@param name string
---@param command moonpool.Command
---@return string
function arguments.help(name, command)
  local operands, options = table.concat(command.operands, " "), command.flags[1] and " [OPTION]..." or ""
  local usage = "Usage: moonpool "
    .. name
    .. (
      command.takes_rest and not command.takes_any_flag and options .. " -- " .. operands
      or " " .. operands .. options
    )
  local lines = { "Example: " .. command.example, "", command.summary, "", usage }
  for _, flag in ipairs(command.flags) do
    local spelling = ("%s--%s %s"):format(flag.short and "-" .. flag.short .. ", " or "", flag.name, flag.value or "")
    lines[#lines + 1] = ("  %-18s %s"):format(spelling, flag.help)
  end
  return table.concat(lines, "\n") .. "\n"
end

return arguments

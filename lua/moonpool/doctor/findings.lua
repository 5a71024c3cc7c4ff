-- What `doctor` has found, and the text that it makes of that.

local grid = require("moonpool.grid")
local secrets = require("moonpool.doctor.secrets")
local size = require("moonpool.size")
local text = require("moonpool.text")

local findings = {}

---A problem stops a job. With a warning it runs, but loses something.
---@alias moonpool.FindingLevel "ok"|"warning"|"problem"|"skipped"

---@class moonpool.Findings
---@field rows {level: moonpool.FindingLevel, topic: string, fact: string, advice: string?}[]
---@field problems integer
local Findings = {}
Findings.__index = Findings

---@return moonpool.Findings
function findings.new()
  return setmetatable({ rows = {}, problems = 0 }, Findings)
end

---@param level moonpool.FindingLevel
---@param topic string
---@param fact string
---@param advice string?
function Findings:add(level, topic, fact, advice)
  self.rows[#self.rows + 1] = { level = level, topic = topic, fact = fact, advice = advice ~= "" and advice or nil }
  self.problems = self.problems + (level == "problem" and 1 or 0)
end

---@param topics string[]
---@param reason string
function Findings:skip(topics, reason)
  for _, topic in ipairs(topics) do
    self:add("skipped", topic, reason)
  end
end

---Advice is broken only for a terminal, so that a command in it stays on one line in a file.
---@param variables string[] Each is NAME=VALUE.
---@param width integer?
---@return string
function Findings:text(variables, width)
  local hide = secrets.hider()
  ---@param line string
  ---@return string
  local function clean(line)
    return text.sanitize(hide(line))
  end
  local rows, advice, given, settings = {}, {}, {}, {}
  for index, row in ipairs(self.rows) do
    rows[index] = { row.level, clean(row.topic), clean(row.fact) }
    if row.advice and not given[row.advice] then
      given[row.advice] = true
      advice[#advice + 1] = grid.fold(clean(("  - %s: %s"):format(row.topic, row.advice)), width, "    ")
    end
  end
  for index, variable in ipairs(variables) do
    settings[index] = "  " .. clean(variable)
  end
  local sections = { grid.format(rows, "l", width) }
  sections[2] = "Variables\n" .. (settings[1] and table.concat(settings, "\n") or "  None that matters is set.")
  sections[3] = advice[1] and "What to do\n" .. table.concat(advice, "\n")
  sections[#sections + 1] = self.problems == 0 and "Nothing stops a job from running."
    or size.counted(self.problems, "problem") .. " would stop a job."
  return table.concat(sections, "\n\n") .. "\n"
end

return findings

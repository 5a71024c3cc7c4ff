-- Follows the manual's tutorial as a reader would: saves each file, and runs each command.

local assert = require("luassert")
local shell = require("spec.support.shell")

local tutorial = { PATH = "docs/tutorial.md" }

---@param text string
---@return string
local function squeezed(text)
  return (text:gsub("%s+", " "):gsub("^ ", ""):gsub(" $", ""))
end

---@return {file: string?, command: string?, text: string}[] steps A file with its text, or a command with its output.
local function steps()
  local found = {}
  for before, language, text in shell.read(tutorial.PATH):gmatch("(.-)```(%w+)\n(.-)```") do
    if language == "lua" then
      local file = squeezed(before):match("Save this as `([^`]+)`:$") or error("no file is named for\n" .. text)
      found[#found + 1] = { file = file, text = text }
    elseif language == "text" then
      local command, output = text:match("^%$ ([^\n]+)\n(.*)")
      found[#found + 1] = { command = command, text = output }
    end
  end
  return found
end

---@return table<string, string> files The text of each, as the tutorial leaves it.
function tutorial.files()
  local files = {}
  for _, step in ipairs(steps()) do
    if step.file then files[step.file] = step.text end
  end
  return files
end

---Each command must print what the page shows, where "..." stands for any text.
---@param folder string
---@param bin string The folder that has the program.
---@return string[] outcomes Each subcommand with its exit status.
function tutorial.follow(folder, bin)
  local outcomes = {}
  for _, step in ipairs(steps()) do
    if step.file then
      shell.write(folder .. "/" .. step.file, step.text)
    else
      local script = "cd %s && unset LUA_PATH MOONPOOL_LIBRARY && PATH=%s:$PATH %s 2>&1"
      local result = shell.run(script:format(folder, bin, step.command))
      local pattern = squeezed(step.text):gsub("%p", "%%%0"):gsub(" ?%%%.%%%.%%%. ?", ".-")
      assert.matches("^" .. pattern .. "$", squeezed(result.out))
      outcomes[#outcomes + 1] = ("%s %d"):format(step.command:match("^moonpool (%S+)"), result.status)
    end
  end
  return outcomes
end

return tutorial

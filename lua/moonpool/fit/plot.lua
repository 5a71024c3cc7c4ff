-- Draws the run of a job's fullest card as SVG: live memory by kind, under the job's phases.

local failure = require("moonpool.failure")
local files = require("moonpool.files")
local grid = require("moonpool.grid")
local kinds = require("moonpool.why.kinds")
local markup = require("moonpool.report.markup")
local sharing = require("moonpool.fit.sharing")
local size = require("moonpool.size")
local snapshot = require("moonpool.snapshot")
local store = require("moonpool.store")
local terminal = require("moonpool.terminal")
local timeline = require("moonpool.fit.timeline")

local plot = {}

local OPENING = '<svg class="moonpool-fit" '
local WIDTH, LEFT, TOP, ACROSS, DOWN, LETTER, LINE = 1280, 90, 100, 960, 380, 7, 22
local EARLIER_SHARE, TITLE_LETTERS, OUTSIDE = 0.2, 140, "#c9d1db"

---From the bottom up, so that what lasts lies under what comes and goes.
local LAYERS = {
  { "parameters", "#3f7fbf" },
  { "buffers", "#8db8e0" },
  { "optimizer", "#5aa870" },
  { "other", "#8d7b68" },
  { "graph_pools", "#c4639f" },
  { "communication", "#9b7fc4" },
  { "gradients", "#d95f5f" },
  { "optimizer_temporaries", "#a9d9b4" },
  { "activations", "#e8a23c" },
}

---@class moonpool.Canvas
---@field parts string[]
---@field top_bytes number
---@field left number Where the trace begins.
local Canvas = {}
Canvas.__index = Canvas

---@param format string
---@param ... any
function Canvas:add(format, ...)
  self.parts[#self.parts + 1] = format:format(...)
end

---@param x number
---@param y number
---@param words string
---@param anchor "start"|"middle"|"end"|nil
function Canvas:text(x, y, words, anchor)
  self:add('<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>', x, y, anchor or "start", markup.escape(words))
end

---@param place number
---@return number
function Canvas:x(place)
  return self.left + place * (LEFT + ACROSS - self.left)
end

---@param bytes number
---@return number
function Canvas:y(bytes)
  return TOP + DOWN * (1 - bytes / self.top_bytes)
end

---@param from number
---@param to number
---@param heights number[] In bytes, of equal columns.
---@param colour string
---@param label string
function Canvas:area(from, to, heights, colour, label)
  local path = {}
  for at, bytes in ipairs(heights) do
    path[at] = ("V%.1fH%.1f"):format(self:y(bytes), from + (to - from) * at / #heights)
  end
  local shape = '<path fill="%s" d="M%.1f %d%sV%dz"><title>%s</title></path>'
  self:add(shape, colour, from, TOP + DOWN, table.concat(path), TOP + DOWN, markup.escape(label))
end

---@param bytes number
---@param style string
function Canvas:level(bytes, style)
  self:add('<path d="M%d %.1fh%d" %s/>', LEFT, self:y(bytes), ACROSS, style)
end

---Each layer is drawn from the axis, the highest first.
---@param columns moonpool.Kinds[]
---@param outside_bytes integer
function Canvas:layers(columns, outside_bytes)
  local stacked, below = { { heights = { outside_bytes }, colour = OUTSIDE, label = "outside the allocator" } }, {}
  for _, layer in ipairs(LAYERS) do
    local heights, most = {}, 0
    for at, column in ipairs(columns) do
      heights[at], most = (below[at] or outside_bytes) + column[layer[1]], math.max(most, column[layer[1]])
    end
    below = heights
    if most > 0 then
      table.insert(stacked, 1, { heights = heights, colour = layer[2], label = kinds.LABELS[layer[1]] })
    end
  end
  for at, layer in ipairs(stacked) do
    self:area(self.left, LEFT + ACROSS, layer.heights, layer.colour, layer.label)
    self:add(
      '<rect x="%d" y="%d" width="12" height="12" fill="%s"/>',
      LEFT + ACROSS + 16,
      TOP + (at - 1) * LINE,
      layer.colour
    )
    self:text(LEFT + ACROSS + 34, TOP + (at - 1) * LINE + 11, layer.label)
  end
end

---@param line moonpool.Timeline
function Canvas:phases_and_steps(line)
  for at, phase in ipairs(line.phases) do
    local from, to = self:x(phase.place), self:x(line.phases[at + 1] and line.phases[at + 1].place or 1)
    if phase.name ~= "" and to - from >= 1 then
      local band =
        '<rect x="%.1f" y="%d" width="%.1f" height="20" fill="#e6ebf1" stroke="#fff"><title>%s</title></rect>'
      self:add(band, from, TOP - 24, to - from, markup.escape(phase.name))
      if #phase.name * LETTER < to - from then self:text((from + to) / 2, TOP - 10, phase.name, "middle") end
    end
  end
  local labelled_x = -math.huge
  for _, step in ipairs(line.steps) do
    local x = self:x(step.place)
    if x > labelled_x + 6 * LETTER then
      labelled_x = x
      self:add('<path d="M%.1f %dv6" stroke="#16202c"/>', x, TOP + DOWN)
      self:text(x, TOP + DOWN + 20, size.commas(step.step), "middle")
    end
  end
  self:text(LEFT + ACROSS / 2, TOP + DOWN + 42, "requests and frees, with the end of each step", "middle")
end

---@param card_bytes integer
function Canvas:scale(card_bytes)
  local unit = 2 ^ math.ceil(math.log(self.top_bytes / 8, 2))
  for bytes = 0, self.top_bytes, unit do
    self:level(bytes, 'stroke="#16202c" stroke-opacity="0.12"')
    self:text(LEFT - 8, self:y(bytes) + 4, size.format(bytes), "end")
  end
  if card_bytes > self.top_bytes then return end
  self:level(card_bytes, 'stroke="#16202c" stroke-dasharray="6 4"')
  self:text(LEFT + 6, self:y(card_bytes) - 6, "the card")
end

---@class moonpool.PlotData
---@field line moonpool.Timeline
---@field earlier integer[] Live bytes as they were reported before the trace began.
---@field outside_bytes integer
---@field card_bytes integer

---A card that is much larger than the need is left out, or the run would be a sliver under it.
---@param data moonpool.PlotData
---@param title string
---@return string
function plot.svg(data, title)
  local most, earlier = size.MiB, {}
  for _, column in ipairs(data.line.columns) do
    most = math.max(most, data.outside_bytes + kinds.total(column))
  end
  for at, bytes in ipairs(data.earlier) do
    earlier[at], most = data.outside_bytes + bytes, math.max(most, data.outside_bytes + bytes)
  end
  local self = setmetatable({ parts = {}, left = LEFT + (earlier[1] and EARLIER_SHARE * ACROSS or 0) }, Canvas)
  self.top_bytes = 1.08 * (data.card_bytes < 4 * most and math.max(most, data.card_bytes) or most)
  local font = 'font-family="system-ui, sans-serif" font-size="13" fill="#16202c"'
  self:add('%sxmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" %s>', OPENING, WIDTH, TOP + DOWN + 56, font)
  self:add('<rect width="100%%" height="100%%" fill="#fff"/><g font-size="16" font-weight="600">')
  local y = 8
  for words in grid.wrap(title, "", TITLE_LETTERS):gmatch("[^\n]+") do
    y = y + LINE
    self:text(LEFT, y, words)
  end
  self:add("</g>")
  if earlier[1] then
    self:area(LEFT, self.left, earlier, "#9aa5b3", "live memory before the trace")
    self:text((LEFT + self.left) / 2, TOP - 10, "before the trace", "middle")
  end
  self:layers(data.line.columns, data.outside_bytes)
  self:phases_and_steps(data.line)
  self:scale(data.card_bytes)
  return table.concat(self.parts, "\n") .. "\n</svg>\n"
end

---It comes before the job is run. Only an earlier plot may be replaced.
---@param path string
function plot.check(path)
  local problem = store.refusal(path)
  if problem then failure.raise("%s", problem) end
  if files.exists(path) and store.read(path):sub(1, #OPENING) ~= OPENING then
    failure.raise("%s exists, and is not a plot of fit's; give --plot another name", path)
  end
  local folder = path:match("^(.+)/")
  if folder and not files.exists(folder) then failure.raise("--plot: there is no folder %s", folder) end
end

---@type table<moonpool.FitUser, {line: moonpool.Timeline, earlier: integer[]}>
local gathered = setmetatable({}, { __mode = "k" })

---@type moonpool.FitTopic
plot.topic = {}

function plot.topic.gather(trial, run)
  local user = trial.what.plot and trial.users[1]
  if not user then return end
  local snap, earlier, peak = snapshot.open(("%s/%d.last"):format(run.folder, user.process.pid)), {}, 0
  local kept = 0
  for _, action in ipairs(snap:trace(user.demand.device):column("action")) do
    kept = kept + (action == "alloc" and 1 or 0)
  end
  for _, report in ipairs(user.is_whole and {} or user.process.reports) do
    earlier[#earlier + 1], peak = report.peak > peak and report.peak or report.live, report.peak
    if report.requests > user.process.last.requests - kept then break end
  end
  gathered[user] = { line = timeline.of(snap, user.demand.device), earlier = earlier }
end

---@param path string
---@param trial moonpool.Trial
---@param title string
function plot.write(path, trial, title)
  local found = gathered[trial.users[1]]
  if not found then
    terminal.say("there is no plot, since no run showed the job's whole need")
    return
  end
  local outside_bytes = trial:overhead().bytes + sharing.others_bytes(trial.users[1], "default")
  local data =
    { line = found.line, earlier = found.earlier, outside_bytes = outside_bytes, card_bytes = trial.card_bytes }
  plot.check(path)
  local written, problem = store.write(path, plot.svg(data, title), true)
  if not written then failure.raise("%s", problem) end
  terminal.say("the plot is in " .. path)
end

return plot

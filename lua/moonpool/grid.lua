-- Text in columns and in lines. A `width` is the terminal's, and nil for a pipe or a file.

local grid = {}

local LINE_WIDTH, GAP, LEAST_WRAPPED = 110, 2, 16
local CHARACTER = "[^\128-\191][\128-\191]*"

---@param cell string
---@return integer
local function width_of(cell)
  return select(2, cell:gsub("[^\128-\191]", ""))
end

---Breaks a line at spaces, and rather between columns than within one. A word stays whole, so that it can be copied.
---@param line string
---@param width integer
---@param indent string For each line but the first.
---@return string[]
local function break_line(line, width, indent)
  local lines, current, used = {}, "", 0
  for at, spaces, word in line:gmatch("()(%s*)(%S+)") do
    local starts_column, start = #spaces >= GAP and used + #spaces > #indent, at + #spaces
    local needed = #spaces + width_of(starts_column and line:sub(start, (line:find("%s%s", start) or 0) - 1) or word)
    if used > 0 and used + needed > width then
      lines[#lines + 1], current, used, spaces = current, "", 0, indent
    end
    if used == 0 then spaces = spaces:sub(1, math.max(0, width - width_of(word))) end
    current, used = current .. spaces .. word, used + #spaces + width_of(word)
  end
  lines[#lines + 1] = current
  return lines
end

---Breaks the lines that are too long. By default each goes on under its second column, or else under its start.
---@param text string
---@param width integer?
---@param indent string?
---@return string
function grid.fold(text, width, indent)
  if not width then return text end
  return (
    text:gsub("[^\n]+", function(line)
      if width_of(line) <= width then return line end
      local second_column = line:match("^.-%S%s%s+()")
      local hang = second_column and second_column <= width / 2 and second_column - 1
        or math.min(#line:match("^ *") + (second_column and GAP or 0), math.floor(width / 2))
      return table.concat(break_line(line, width, indent or (" "):rep(hang)), "\n")
    end)
  )
end

---@param cell string
---@param width integer
---@return string[]
local function cell_lines(cell, width)
  if width_of(cell) <= width then return { cell } end
  local lines = {}
  for _, line in ipairs(break_line(cell, width, "")) do
    local count = 0
    for character in line:gmatch(CHARACTER) do
      if count % width == 0 then lines[#lines + 1] = "" end
      lines[#lines], count = lines[#lines] .. character, count + 1
    end
  end
  return lines
end

---@alias moonpool.Column {at: integer, width: integer, is_left: boolean}

---@param rows string[][]
---@param sides string
---@return moonpool.Column[]
local function columns_of(rows, sides)
  local columns = {}
  for _, row in ipairs(rows) do
    for at, cell in ipairs(row) do
      local side = math.min(at, #sides)
      columns[at] = columns[at] or { at = at, width = 0, is_left = sides:sub(side, side) == "l" }
      columns[at].width = math.max(columns[at].width, width_of(cell))
    end
  end
  return columns
end

---@param columns moonpool.Column[]
---@return integer
local function span(columns)
  local total = -GAP
  for _, column in ipairs(columns) do
    total = total + GAP + column.width
  end
  return total
end

---Shares the columns out among tables that fit. Each repeats the leading columns, which say what a row is about.
---@param columns moonpool.Column[]
---@param width integer
---@return moonpool.Column[][]
local function split(columns, width)
  if span(columns) <= width then return { columns } end
  local keys = math.min(columns[1].width <= 1 and 2 or 1, #columns) -- The first may be an indent or a mark.
  columns[keys].width = math.min(columns[keys].width, math.ceil(width / 2))
  local tables = { { unpack(columns, 1, keys) } }
  for at = keys + 1, #columns do
    local column, last = columns[at], tables[#tables]
    local room = width - span(last) - GAP
    local can_wrap = at == #columns and column.is_left and room >= LEAST_WRAPPED
    if column.width > room and #last > keys and not can_wrap then
      last = { unpack(columns, 1, keys) }
      tables[#tables + 1], room = last, width - span(last) - GAP
    end
    column.width, last[#last + 1] = math.min(column.width, math.max(room, 1)), column
  end
  return tables
end

---@param rows string[][]
---@param columns moonpool.Column[]
---@return string
local function draw(rows, columns)
  local lines = {}
  for _, row in ipairs(rows) do
    local cells, height = {}, 1
    for index, column in ipairs(columns) do
      cells[index] = cell_lines(row[column.at] or "", column.width)
      height = math.max(height, #cells[index])
    end
    for line = 1, height do
      local parts = {}
      for index, column in ipairs(columns) do
        local part = cells[index][line] or ""
        local padding = (" "):rep(column.width - width_of(part))
        parts[index] = column.is_left and part .. padding or padding .. part
      end
      lines[#lines + 1] = table.concat(parts, (" "):rep(GAP)):match("^.*[^ ]") or ""
    end
  end
  return table.concat(lines, "\n")
end

---What a table leaves of a terminal's width, for a drawing that can be of any size.
---@param rows string[][]
---@param width integer
---@return integer
function grid.room_beside(rows, width)
  return width - span(columns_of(rows, "l"))
end

---A table that is too wide has its last column wrapped if that is text, or else goes on in another below.
---@param rows string[][]
---@param sides string A letter for each column, "l" or "r", for its side. The last holds for the rest.
---@param width integer?
---@return string
function grid.format(rows, sides, width)
  local tables = {}
  for index, columns in ipairs(split(columns_of(rows, sides), width or math.huge)) do
    tables[index] = draw(rows, columns)
  end
  return table.concat(tables, "\n\n")
end

---Breaks a sentence into lines that are easy to read.
---@param sentence string
---@param indent string For each line but the first.
---@param width integer?
---@return string
function grid.wrap(sentence, indent, width)
  local most = math.min(LINE_WIDTH, width or LINE_WIDTH) - #indent
  return table.concat(break_line(sentence:gsub("%s+", " "):gsub("^ ", ""), most, ""), "\n" .. indent)
end

return grid

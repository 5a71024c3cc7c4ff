-- Stacks as people want to read them: their own frames first, and the framework's and the interpreter's folded.

local code = require("moonpool.snapshot.code")
local text = require("moonpool.text")

local stacks = { NONE = "(no stack)" }

---Stands for the frames of a block that is older than the recording.
stacks.BEFORE_TRACE = {}

local LONGEST_NAME, DEEPEST = 120, 1000

-- Libraries that only carry a call on, and so say nothing of what the memory is for.
local PLUMBING = { torch = true, Python = true, moonpool = true, IPython = true, ipykernel = true, tornado = true }
local NATIVE_PLUMBING = { "at::", "c10::", "torch::", "std::", "pybind11", "^_?Py", "^moonpool_", "^mp_", "^_", "^%?" }
for word in ("pthread_ start_thread clone execute_native_thread"):gmatch("%S+") do
  table.insert(NATIVE_PLUMBING, "^" .. word)
end

-- The files of the frames that the binding adds outside Python's.
local NODE, LABEL = "<autograd>", "<label>"

---@class moonpool.Frame
---@field filename string
---@field name string
---@field line integer
---@field python boolean
---@field library string? Nil for the user's own code.

---@param value any
---@return string
local function as_text(value)
  return type(value) == "string" and value or "??"
end

---@param raw any A frame as the file has it.
---@return moonpool.Frame
local function read_frame(raw)
  raw = type(raw) == "table" and raw or {}
  local filename, name = as_text(raw.filename), as_text(raw.name)
  local line = type(raw.line) == "number" and raw.line >= 0 and raw.line < 2 ^ 31 and raw.line or 0
  local python = filename:sub(-3) == ".py" or filename:sub(-6) == ".ipynb" or filename:sub(1, 1) == "<"
  if filename == NODE or filename == LABEL then
    return { filename = filename, name = name, line = 0, python = false, library = "torch" }
  end
  local library = python and code.library_of(filename) or not python and "native code" or nil
  return { filename = filename, name = name, line = line, python = python, library = library }
end

---@param name string
---@return boolean
local function is_native_plumbing(name)
  for _, pattern in ipairs(NATIVE_PLUMBING) do
    if name:sub(1, 200):find(pattern) then return true end
  end
  return false
end

---@param frames any
---@return moonpool.Frame[]
local function read_stack(frames)
  local list, has_python, has_torch = {}, false, false
  for index = 1, type(frames) == "table" and math.min(#frames, DEEPEST) or 0 do
    list[index] = read_frame(frames[index])
    has_python = has_python or list[index].python
    has_torch = has_torch or list[index].library == "torch" or list[index].name:find("c10::", 1, true) ~= nil
  end
  for _, frame in ipairs((has_python or has_torch) and {} or list) do -- a C program's
    if not is_native_plumbing(frame.name) then frame.library = nil end
  end
  return list
end

---@param frame moonpool.Frame
---@param whole_path boolean?
---@return string
local function describe(frame, whole_path)
  local file = whole_path and frame.filename or frame.filename:sub(-LONGEST_NAME):match("[^/\\]*$")
  local name = frame.python and frame.name or frame.name:sub(1, 1000):gsub("^(.+)%b()[%a ]*$", "%1")
  if #name > LONGEST_NAME then name = name:sub(1, LONGEST_NAME) .. "..." end
  local place = (file == "" or file == "??") and "" or frame.line > 0 and ("%s:%d "):format(file, frame.line)
  return text.one_line((place or file .. " ") .. name)
end

---The innermost frame of the user's own, and the innermost of a library, such as a model's, that it called.
---@param list moonpool.Frame[]
---@return moonpool.Frame? own
---@return moonpool.Frame? called
local function landmarks(list)
  local called
  for _, frame in ipairs(list) do
    if not frame.library then return frame, called end
    called = called or frame.python and not PLUMBING[frame.library] and frame or nil
  end
  return nil, called
end

---The backward pass has a thread with no Python on it, so its blocks are known by this.
---@param list moonpool.Frame[]
---@return string?
local function autograd_node(list)
  for _, frame in ipairs(list) do
    local node = frame.filename == NODE and frame.name:sub(1, LONGEST_NAME)
      or not frame.python and frame.name:sub(1, 200):match("^torch::autograd::[%w:]-(%w+)::apply%(")
    if node then return text.one_line(node) end
  end
end

---@param list moonpool.Frame[]
---@return string
local function name_site(list)
  local own, called = landmarks(list)
  if own then return describe(own) .. (called and " > " .. describe(called) or "") end
  if called then return describe(called) end
  for _, frame in ipairs(list) do
    if frame.python then return describe(frame) end
  end
  local node = autograd_node(list)
  if node then return node .. " (backward pass)" end
  return list[1] and list[1].filename ~= LABEL and "(native code)" or stacks.NONE
end

---@type table<table, string>
local sites = setmetatable({}, { __mode = "k" })

---The call site: one line that is safe to print.
---@param frames any Innermost first, as the file has them.
---@return string
function stacks.site(frames)
  if type(frames) ~= "table" then return stacks.NONE end
  if frames == stacks.BEFORE_TRACE then return "(before the trace)" end
  sites[frames] = sites[frames] or name_site(read_stack(frames))
  return sites[frames]
end

---Whose code a stack is in. Each is one line that is safe to print.
---@class moonpool.Place
---@field line string? The user's own.
---@field library string? The innermost that it called, other than PyTorch; with no such line, PyTorch too.
---@field module string? The innermost nn.Module that is not PyTorch's, if there is one; by class, or else by file.
---@field node string?
---@field label string?
---@field python boolean?

---@param frame moonpool.Frame
---@return string
local function module_name(frame)
  local class = code.class_of(frame.filename, frame.line)
  return text.one_line(class and class:sub(1, LONGEST_NAME) or frame.filename:sub(-LONGEST_NAME):match("[^/\\]*$"))
end

---@param list moonpool.Frame[]
---@return moonpool.Place
local function find_place(list)
  local own, called = landmarks(list)
  local place, module = { line = own and describe(own), node = autograd_node(list) }, nil
  local python = false
  for _, frame in ipairs(list) do
    python = python or frame.python
    if frame.filename == LABEL then place.label = text.one_line(frame.name) end
    if frame.name == "forward" and (not module or module.library == "torch" and PLUMBING[frame.library] == nil) then
      module = frame.library ~= "torch.distributed" and frame or module
    end
  end
  place.library = called and text.one_line(called.library or "")
    or not own and (python or place.node) and "torch"
    or nil
  place.python = python
  place.module = module and module_name(module)
  return place
end

---@type table<table, moonpool.Place>
local places = setmetatable({}, { __mode = "k" })

---@param frames any
---@return moonpool.Place
function stacks.place(frames)
  if type(frames) ~= "table" then return {} end
  places[frames] = places[frames] or find_place(read_stack(frames))
  return places[frames]
end

---Each frame with its whole path, innermost first.
---@param frames any
---@return string[]
function stacks.lines(frames)
  local lines = {}
  for index, frame in ipairs(read_stack(frames)) do
    lines[index] = describe(frame, true)
  end
  return lines
end

---A frame that is shown, or a run of those that are folded.
---@class moonpool.Fold
---@field text string
---@field own boolean?
---@field folded string[]?

---Native frames outside a Python one are the interpreter's.
---@param list moonpool.Frame[]
---@return moonpool.Frame[]
local function without_interpreter(list)
  local kept, in_python = {}, false
  for _, frame in ipairs(list) do
    in_python = in_python or frame.python
    kept[#kept + 1] = (frame.python or not in_python) and frame or nil
  end
  return kept
end

---Innermost first.
---@param frames any
---@return moonpool.Fold[]
function stacks.fold(frames)
  local list, folds, named = read_stack(frames), {}, {}
  local _, called = landmarks(list)
  for _, frame in ipairs(without_interpreter(list)) do
    local last = folds[#folds]
    if not frame.library or frame == called then
      folds[#folds + 1] = { text = describe(frame), own = not frame.library }
    elseif last and last.folded then
      table.insert(last.folded, describe(frame))
      last.text = named[frame.library] and last.text or last.text .. ", " .. text.one_line(frame.library)
      named[frame.library] = true
    else
      folds[#folds + 1] = { text = text.one_line(frame.library), folded = { describe(frame) } }
      named = { [frame.library] = true }
    end
  end
  return folds
end

---Gives a test of whether any frame of a stack has this text, in either case.
---@param words string
---@return fun(frames: any): boolean
function stacks.matcher(words)
  local wanted, known = words:lower(), {}
  return function(frames)
    local key = type(frames) == "table" and frames or known
    if known[key] == nil then
      local all = stacks.site(frames) .. "\n" .. table.concat(stacks.lines(frames), "\n")
      known[key] = all:lower():find(wanted, 1, true) ~= nil
    end
    return known[key]
  end
end

---@class moonpool.Site
---@field site string
---@field size integer The bytes asked for.
---@field count integer
---@field frames table[]? Of its first block.

---Adds up blocks by call site, the largest first.
---@param blocks table[] Each has a `size`, and `frames` or a `site`. One with a `count` stands for that many.
---@return moonpool.Site[]
function stacks.by_site(blocks)
  local list, by_name = {}, {}
  for _, block in ipairs(blocks) do
    local name = block.state == "idle" and "(idle)" or block.site or stacks.site(block.frames)
    if not by_name[name] then
      by_name[name] = { site = name, size = 0, count = 0, frames = block.frames }
      list[#list + 1] = by_name[name]
    end
    local site, requested = by_name[name], block.requested or 0
    site.size, site.count = site.size + (requested > 0 and requested or block.size), site.count + (block.count or 1)
  end
  table.sort(list, function(a, b)
    return a.size > b.size or a.size == b.size and a.site < b.site
  end)
  return list
end

---Gives a function that maps equal stacks to one table. JSON repeats them all.
---@return fun(frames: any): any
function stacks.interner()
  local root = {}

  ---@param node table
  ---@param key any
  ---@return table
  local function child(node, key)
    node[key] = node[key] or {}
    return node[key]
  end

  return function(frames)
    if type(frames) ~= "table" or next(frames) ~= nil and frames[1] == nil then return frames end
    local node = root
    for _, frame in ipairs(frames) do
      local count = 0
      for _ in pairs(type(frame) == "table" and frame or root) do
        count = count + 1
      end
      local line = type(frame) == "table" and count == 3 and frame.filename and frame.name and frame.line
      if not line or line ~= line then return frames end
      node = child(child(child(node, frame.filename), frame.name), line)
    end
    node[root] = node[root] or frames
    return node[root]
  end
end

return stacks

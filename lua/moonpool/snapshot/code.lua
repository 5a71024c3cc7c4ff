-- Whose code a Python file is, and which module's forward method a line is in.

local code = {}

local TORCH_PARTS = {}
local PARTS = "accelerator amp ao autograd backends compiler cuda distributions export fft func functional futures fx "
  .. "jit library linalg masked multiprocessing nested nn onnx overrides profiler random serialization"
  .. " sparse storage utils"
for word in PARTS:gmatch("%S+") do
  TORCH_PARTS[word] = true
end

-- A file of PyTorch's does not say what was installed, but these are nobody's own code wherever they lie.
local WELL_KNOWN = {}
local NAMES = "accelerate apex bitsandbytes composer deepspeed diffusers einops flash_attn liger_kernel lightning "
  .. "lightning_fabric peft pytorch_lightning sentence_transformers sglang timm torchao torchaudio torchmetrics "
  .. "torchtune torchvision transformer_engine transformers triton trl unsloth vllm xformers"
for word in NAMES:gmatch("%S+") do
  WELL_KNOWN[word] = true
end

---From the snapshots that have been read: installed packages by path, and each file's forward methods.
---@type table<string, boolean>, table<string, table<string, {first_line: number, last_line: number, name: string}>>
local installed, forwards = {}, {}

---@param filename string
---@return string?
local function python_library(filename)
  local path = "/" .. filename:sub(-1000):gsub("\\", "/")
  local package = path:match("^.*/site%-packages/([^/.]+)") or path:match("^.*/dist%-packages/([^/.]+)")
  local part = path:match("/torch/(optim)/") or path:match("/torch/(distributed)/")
  if part then return "torch." .. part end
  if package then return package end
  for after in path:gmatch("[^/]+()") do
    if installed[path:sub(2, after - 1)] then return path:sub(1, after - 1):match("([^/.]+)[^/]*$") end
  end
  -- PyTorch may be built in place, and a user's own folder may be called torch too.
  local inside = path:match("^.*/torch/([^/.]+)") or ""
  if TORCH_PARTS[inside] or inside:find("^_") then return "torch" end
  if path:find("/torchinductor_") or path:find("^/<eval_with_key") then return "torch" end
  if path:find("/moonpool/python/") then return "moonpool" end
  for folder in path:gmatch("([^/]+)/") do
    package = WELL_KNOWN[folder] and folder or package
  end
  -- A checkout of one has scripts too, which are the user's to change.
  if package and not path:match("^.*/" .. package .. "(/.*)$"):find("/examples/") then return package end
  return (path:find("/lib/python%d") or path:find("/Lib/") or path:find("^/<frozen ")) and "Python" or nil
end

---@type table<string, string|false>
local libraries = {}

---@param filename string
---@return string? library Nil for the user's own.
function code.library_of(filename)
  if libraries[filename] == nil then libraries[filename] = python_library(filename) or false end
  return libraries[filename] or nil
end

---@param filename string
---@param line integer
---@return string?
function code.class_of(filename, line)
  for _, method in pairs(forwards[filename] or {}) do
    if method.first_line <= line and line <= method.last_line then return method.name end
  end
end

---Takes note of what a job has said of its code. What is malformed is passed over.
---@param said any
function code.learn(said)
  if type(said) ~= "table" then return end
  for _, path in ipairs(type(said.packages) == "table" and said.packages or {}) do
    if type(path) == "string" and not installed[path] then
      installed[path], libraries = true, {}
    end
  end
  for _, method in ipairs(type(said.modules) == "table" and said.modules or {}) do
    local has_lines = type(method) == "table" and type(method.first_line) == "number" and method.first_line >= 0
    if has_lines and type(method.last_line) == "number" and type(method.name) == "string" then
      local filename = tostring(method.filename)
      forwards[filename] = forwards[filename] or {}
      forwards[filename][method.first_line] = method
    end
  end
end

return code

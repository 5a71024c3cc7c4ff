-- What moonpool asks of the driver, and what the fake answers, against the cuda.h of each release of CUDA that they
-- claim. `make cuda-headers` fetches those.

local shell = require("spec.support.shell")

local HEADERS, FAKE = shell.BUILD .. "/cuda-headers", shell.BUILD .. "/lib/moonpool/fake_cuda"

---@class spec.CudaRelease
---@field name string Such as "12.8".
---@field version integer Such as 12080.
---@field words table<string, true> Every identifier, macros included.
---@field values table<string, integer> Of the enums.
---@field symbols table<string, true> The functions that its driver exports.

---@param text string
---@return table<string, integer>
local function values_in(text)
  local values = {}
  for name, value in text:gmatch("([%w_]+)%s*=%s*(%d%w*)") do
    values[name] = tonumber(value)
  end
  return values
end

---@param text string
---@param pattern string
---@return table<string, true>
local function set_of(text, pattern)
  local set = {}
  for word in text:gmatch(pattern) do
    set[word] = true
  end
  return set
end

---@param name string
---@return spec.CudaRelease
local function read_release(name)
  local text = shell.must(("cc -E -P -dD -D__CUDA_API_VERSION_INTERNAL %s/%s/cuda.h"):format(HEADERS, name))
  return {
    name = name,
    version = tonumber(text:match("#define CUDA_VERSION (%d+)")) --[[@as integer]],
    words = set_of(text, "[%w_]+"),
    values = values_in(text),
    symbols = set_of(text, "CUresult%s+(cu[%w_]+)%s*%("),
  }
end

---@param release spec.CudaRelease
---@param command string
---@return string
local function on_fake(release, command)
  return shell.must(("MOONPOOL_FAKE_DRIVER_VERSION=%d LD_LIBRARY_PATH=%s %s"):format(release.version, FAKE, command))
end

describe("in each release of CUDA,", function()
  if not io.open(HEADERS .. "/ready") or not io.open(FAKE .. "/libcuda.so.1") then
    return pending("needs `make cuda-headers`, and the toolkit's cuda.h")
  end
  ---@type spec.CudaRelease[]
  local releases = {}

  setup(function()
    for name in shell.read(HEADERS .. "/ready"):gmatch("%S+") do
      releases[#releases + 1] = read_release(name)
    end
  end)

  it("the back end compiles, and then needs no symbol that the oldest driver lacks", function()
    for _, release in ipairs(releases) do
      local cc = ("cc -std=gnu11 -D_GNU_SOURCE -Icore -Icore/include -isystem %s/%s"):format(HEADERS, release.name)
      shell.must(cc .. " -Werror -fsyntax-only core/device/cuda.c")
      local looked_up = set_of(shell.must(cc .. " -E -P core/device/cuda.c"), '{"(cu[%w_]+)", %(void')
      assert.is_true(looked_up.cuMemCreate)
      for symbol in pairs(looked_up) do
        assert.is_true(releases[1].symbols[symbol], ("%s, built for %s"):format(symbol, release.name))
      end
    end
  end)

  it("every name of the driver's that PyTorch's binding uses exists", function()
    local text = shell.must("cat bindings/python/moonpool/_shim/*pp | cc -x c++ -fpreprocessed -dD -E -P -w -")
    for _, pattern in ipairs({ "%f[%w_]cu%u%w+", "%f[%w_]CU_[%w_]+", "%f[%w_]CUDA_ERROR_[%w_]+", "%f[%w_]CU%l%w+" }) do
      for name in pairs(set_of(text, pattern)) do
        for _, release in ipairs(releases) do
          assert.is_true(release.words[name], ("%s in %s"):format(name, release.name))
        end
      end
    end
  end)

  it("a value that moonpool gives by number is that of its name, wherever there is the name", function()
    for own_name, value in pairs(values_in(shell.read("core/device/cuda_names.h"))) do
      local name = own_name:match("^MP_(.*)")
      assert.equal(value, releases[#releases].values[name], name)
      for _, release in ipairs(releases) do
        assert.equal(value, release.values[name] or value, ("%s in %s"):format(name, release.name))
      end
    end
  end)

  it("the fake has the attributes of that release, and none of a later one's functions", function()
    local implemented = set_of(shell.must("nm -D --defined-only " .. FAKE .. "/libcuda.so.1"), " T (cu%u%w+)\n")
    for _, release in ipairs(releases) do
      local expected, names = { version = release.version, attributes = {}, functions = {} }, {}
      for name, value in pairs(release.values) do
        if name:find("^CU_DEVICE_ATTRIBUTE_") then expected.attributes[tostring(value)] = true end
      end
      for name in pairs(implemented) do
        names[#names + 1], expected.functions[name] = name, release.symbols[name]
      end
      local answers = on_fake(release, "luajit spec/core/device/ask_driver.lua " .. table.concat(names, " "))
      assert.same(expected, require("cjson").decode(answers), release.name)
    end
  end)

  it("memory can be mapped, and from 12.2 on there are host pages", function()
    for _, release in ipairs(releases) do
      local probe = "MOONPOOL_FAKE_BACKED=1 MOONPOOL_FAKE_STRICT=1 %s/lib/moonpool/doctor_probe 2>&1"
      local out = on_fake(release, probe:format(shell.BUILD))
      assert.matches("\tmapped\t0\tworks", out)
      assert.matches(release.version >= 12020 and "\thost_pages\t0\tworks" or "which need CUDA 12.2", out)
      assert.not_matches("moonpool: ", out)
    end
  end)
end)

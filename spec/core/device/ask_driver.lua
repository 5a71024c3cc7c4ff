-- luajit ask_driver.lua FUNCTION...: prints as JSON the driver's version, the attributes that it knows, and those of
-- these functions that it has.

local ffi = require("ffi")

ffi.cdef([[
int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status);
]])

local MOST_ATTRIBUTES = 1000

local driver, number, address = ffi.load("libcuda.so.1"), ffi.new("int[1]"), ffi.new("void *[1]")
assert(driver.cuInit(0) == 0 and driver.cuDriverGetVersion(number) == 0)
local answers = { version = number[0], attributes = {}, functions = {} }
for attribute = 0, MOST_ATTRIBUTES do
  answers.attributes[tostring(attribute)] = driver.cuDeviceGetAttribute(number, attribute, 0) == 0 or nil
end
for _, name in ipairs(arg) do
  assert(driver.cuGetProcAddress_v2(name, address, answers.version, 0, nil) == 0)
  answers.functions[name] = address[0] ~= nil or nil
end
print(require("cjson").encode(answers))

-- The workload of `moonpool check`: it gives every hook its chance, and runs out of memory on purpose.

local size = require("moonpool.size")

local exercise = { CAPACITY = 8 * size.GiB }

local SIDE_STREAM, GRAPH_STREAM, POOL = 0x1000, 0x2000, 1
local LONGEST_TICK_S = 1e6

---@class moonpool.Exercise
---@field machine moonpool.Machine
---@field requests integer
---@field ooms integer

---@param self moonpool.Exercise
---@param bytes integer
---@param stream integer
---@return integer? address
local function alloc(self, bytes, stream)
  local address, problem, kind = self.machine:alloc(0, bytes, stream)
  if not address and kind ~= "oom" then error(problem) end
  self.requests, self.ooms = self.requests + 1, self.ooms + (address and 0 or 1)
  return address
end

---@param self moonpool.Exercise
---@param blocks table<any, integer>
local function free_all(self, blocks)
  for key, address in pairs(blocks) do
    assert(self.machine:free(address))
    blocks[key] = nil
  end
end

---Steps with sizes from a byte to a GiB that change, on two streams that share some blocks.
---@param self moonpool.Exercise
local function train(self)
  self.machine:set_lag(0, SIDE_STREAM, 20)
  for step = 1, 8 do
    local blocks = {}
    assert(self.machine:set_phase(step == 1 and "load" or nil) and self.machine:set_tag(step == 2 and "shared" or nil))
    for power = 0, 30 do
      local bytes = math.floor(2 ^ power * (1 + step % 4 / 5))
      blocks[power] = alloc(self, bytes, power % 5 == 0 and power < 30 and SIDE_STREAM or 0)
      if blocks[power] and power % 3 == 0 then
        assert(self.machine:record_stream(blocks[power], 0, SIDE_STREAM))
        self.machine:launch(0, SIDE_STREAM, blocks[power], bytes)
      end
    end
    free_all(self, blocks)
    assert(self.machine:step())
    self.machine:pass_time(LONGEST_TICK_S)
  end
end

---@param self moonpool.Exercise
local function capture(self)
  local machine = self.machine
  assert(machine:pool_retain(0, POOL) and machine:route_begin(0, POOL) and machine:capture_begin(0))
  machine:stream_begin_capture(0, GRAPH_STREAM)
  local blocks = { alloc(self, 4096, GRAPH_STREAM), alloc(self, 64 * size.MiB, GRAPH_STREAM) }
  blocks.too_large = alloc(self, exercise.CAPACITY - size.MiB, GRAPH_STREAM)
  free_all(self, blocks)
  machine:stream_end_capture(0, GRAPH_STREAM)
  assert(machine:capture_end(0) and machine:route_end(0, POOL) and machine:pool_release(0, POOL))
end

---Fills the card, first under a limit, with ever larger blocks, so that the cache is in the way each time.
---@param self moonpool.Exercise
local function run_out(self)
  for round, mib in ipairs({ 100, 150, 700, 3000 }) do
    assert(self.machine:set_limit_fraction(0, round <= 2 and 0.5 or 1))
    local blocks = {}
    repeat
      local address = alloc(self, mib * size.MiB, 0)
      blocks[#blocks + 1] = address
    until not address
    if blocks[1] then
      assert(self.machine:record_stream(blocks[1], 0, SIDE_STREAM))
      self.machine:launch(0, SIDE_STREAM, blocks[1], mib * size.MiB)
    end
    free_all(self, blocks)
  end
end

---Another job asks for the cache, and then for a region too.
---@param self moonpool.Exercise
local function be_asked(self)
  local machine = self.machine
  assert(machine:region_begin("weights"))
  local blocks = { alloc(self, 200 * size.MiB, 0) }
  assert(machine:region_end() and machine:offer("weights", false))
  machine:ask(0, size.MiB, "neighbour")
  machine:ask(0, exercise.CAPACITY, "neighbour", 10)
  assert(machine:wake("weights"))
  free_all(self, blocks)
end

---@param machine moonpool.Machine With one device of `exercise.CAPACITY`, and the policy loaded.
---@return moonpool.Exercise
function exercise.run(machine)
  ---@type moonpool.Exercise
  local self = { machine = machine, requests = 0, ooms = 0 }
  train(self)
  capture(self)
  run_out(self)
  if machine:describe():find("\tgive\t") then be_asked(self) end
  assert(machine:step())
  machine:finish()
  return self
end

return exercise

local kinds = require("moonpool.why.kinds")
local trend = require("moonpool.why.trend")

describe("the pattern of a step", function()
  -- A hundred steps, each of which rises 500 above the floor before it.
  local function pattern(floor_of, above_floor, later_state)
    local records = {}
    for step = 1, 100 do
      records[step] =
        { step = step, floor = floor_of(step), peak = floor_of(step) + 500, swing = step > 1 and 500 or 0 }
    end
    local found = trend.of(records, floor_of(100) + above_floor, kinds.sum(), later_state or 0)
    return found.pattern, found
  end

  local function level()
    return 1000
  end

  local function creeping(step)
    return 1000 + step
  end

  it("is the first step's until one has ended", function()
    assert.equal("first_step", trend.of({}, 1000, kinds.sum(), 0).pattern)
  end)

  it("is a spike if the step wants over 0.5% more than any before it", function()
    assert.equal("steady", (pattern(level, 507)))
    local name, found = pattern(level, 508)
    assert.same({ "spike", 508, 500 }, { name, found.swing, found.earlier_swing })
  end)

  it("is growth if the floor creeps up, unless an optimiser's state explains that", function()
    local name, found = pattern(creeping, 500)
    assert.same({ "growth", 99, 1 }, { name, found.growth, found.first_step })
    assert.equal("steady", (pattern(creeping, 500, 99)))
  end)

  it("is steady if the floor only wavers", function()
    local function wavering(step)
      return 1300 - step % 2 * 300
    end
    assert.equal("steady", (pattern(wavering, 500)))
  end)
end)

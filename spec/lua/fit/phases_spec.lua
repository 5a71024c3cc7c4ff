local course = require("moonpool.fit.course")
local growth = require("moonpool.fit.growth")
local limits = require("moonpool.fit.limits")
local passes = require("moonpool.fit.passes")
local process_of = require("moonpool.fit.process").new
local MiB = 2 ^ 20

describe("the course of a job under fit", function()
  local function rank(number)
    local process = process_of({ pid = number, rank = number, peak = 0, total = 0, time_s = 0 })
    process.orders = {}
    function process:answer(order)
      self.is_waiting, self.orders[self.steps] = false, order.move and order.move.name or order.verb
    end
    return process
  end

  local function step(process, outlook, live_mib)
    local count, live = process.steps + 1, (live_mib or 100) * MiB
    local report = { event = "step", live = live, peak = 900 * MiB, total = count * MiB, time_s = count, overhead = {} }
    report.outlook, report.phase, report.spans = outlook, "train", { { live = live, peak = live } }
    process:add(report, count)
  end

  local function course_of(...)
    local made = course.new({})
    made.members, made.is_alone = { ... }, true
    return made
  end

  it("gives all ranks the same order at the same step, though only one has a move to offer", function()
    local first, second = rank(0), rank(1)
    local both = course_of(first, second)
    for count = 1, 7 do
      step(first, { is_feeding = count == 5, last_move = { name = "end" } })
      both:give_orders(count, 0, true)
      assert.equal(count >= 4, first.is_waiting)
      step(second, { move = count <= 6 and { name = "evaluate" } or nil })
      both:give_orders(count, 0, true)
    end
    assert.same({ "go", "go", "go", "scan", "go", "evaluate", "end" }, first.orders)
    assert.same(first.orders, second.orders)
  end)

  it("skips nothing once a rank has waited for another in vain", function()
    local first, second = rank(0), rank(1)
    local both = course_of(first, second)
    for _ = 1, 4 do
      step(first, {})
      both:give_orders(0, 0, true)
    end
    both:give_orders(11, 11, true)
    for _ = 1, 4 do
      step(second, {})
      both:give_orders(12, 0, true)
    end
    assert.is_true(both.is_over and not first.is_steered)
  end)

  it("does not end training while another process loads", function()
    local only = rank(0)
    local own = course_of(only)
    own.is_alone = false
    for count = 1, 5 do
      step(only, { last_move = { name = "end" } })
      own:give_orders(count, 0, true)
    end
    assert.is_true(only.is_waiting and not own.is_over)
    own.is_alone = true
    own:give_orders(6, 0, true)
    assert.equal("end", only.orders[5])
  end)

  it("projects what a move leaves behind only if it does so each time", function()
    for expected_mib, floors in pairs({ [0] = { 400, 400 }, [98 * 300] = { 400, 700 } }) do
      local only = rank(0)
      local own = course_of(only)
      for count = 1, 7 do
        step(only, { move = count == 5 and { name = "evaluate", times = 100 } or nil }, floors[count - 5])
        own:give_orders(count, 0, true)
      end
      assert.equal(expected_mib, growth.of(only, 0).bytes / MiB)
    end
  end)
end)

describe("a pass over a loader under fit", function()
  local function scanned(data, batch_s)
    local answers, process, count = passes.new(nil, true), { pid = 0, steps = 4 }, 0
    repeat
      data.read = count
      local report = { event = "scan", yielded = 4, scanned = count, time_s = count * batch_s, own_data = data }
      local more = math.min(answers:answer(process, report, true).read, (data.total or math.huge) - count)
      count = count + more
    until more == 0
    return count * batch_s
  end

  it("reads ahead for 30 s, or for 10 s in batches that are alike and too many", function()
    assert.near(30, scanned({ trains = true, varies = true, read_for_others = 0 }, 0.01), 0.02)
    assert.near(10, scanned({ trains = true, total = 1e6, read_for_others = 0 }, 0.01), 0.02)
    assert.near(25, scanned({ trains = true, total = 2500, read_for_others = 0 }, 0.01), 0.02)
  end)

  local function cut_at(answers, pid, total, batch_s, batch_mib)
    local process, count = { pid = -pid, steps = 4 }, 2
    while count < total do
      local report = { event = "batch", rank = pid, yielded = count, can_end = true, own_data = { total = total } }
      report.time_s, report.live = count * batch_s, count * batch_mib * MiB
      if answers:answer(process, report, true).typical then return count end
      count = 2 * count
    end
  end

  it("runs a short evaluation whole, and cuts one that is long or gathers much", function()
    assert.is_nil(cut_at(passes.new(nil, true), 1, 500, 0.01, 1))
    assert.equal(8, cut_at(passes.new(nil, true), 1, 5000, 0.01, 0))
    assert.equal(8, cut_at(passes.new(nil, true), 1, 500, 0.01, 16))
    assert.is_nil(cut_at(passes.new(nil, false), 1, 5000, 0.01, 16))
  end)

  it("cuts every rank's evaluation where it has cut the first's", function()
    local answers = passes.new(nil, true)
    assert.same({ 8, 8 }, { cut_at(answers, 1, 500, 0.1, 0), cut_at(answers, 2, 500, 0.001, 0) })
  end)
end)

describe("a job that has not started CUDA", function()
  local function is_given_up(now_s, progressed_s, received_s, cpu_steps)
    local standstill = { progressed_s = progressed_s, received_s = received_s }
    local run = { processes = {}, label = "it", now_s = now_s, standstill = standstill, cpu_steps = cpu_steps }
    return limits.new(0):before_cuda(run) ~= nil
  end

  it("is waited for while it downloads or prepares its data, but not while it only computes", function()
    assert.is_false(is_given_up(3000, 2990, 0))
    assert.is_false(is_given_up(9000, 8990, 8990))
    assert.is_true(is_given_up(3700, 3690, 0))
    assert.is_true(is_given_up(130, 5, 0))
    assert.is_true(is_given_up(50, 49, 0, { first_s = 10, last_s = 49 }))
  end)
end)

local cards = require("moonpool.cards")
local search = require("moonpool.fit.search")
local shell = require("spec.support.shell")
local size = require("moonpool.size")
local GiB = 2 ^ 30

describe("moonpool fit", function()
  local function largest(low, high, room, need)
    local runs = 0
    return search.largest(low, high, room, function(number)
      runs = runs + 1
      return need(number) <= room, need(number)
    end, {}),
      runs
  end

  it("finds the largest number on a straight line in four runs", function()
    for room = 1000, 30000, 997 do
      local found, runs = largest(1, 256, room, function(number)
        return 700 + 100 * number
      end)
      assert.equal(math.min(256, math.floor((room - 700) / 100)), found)
      assert.is_true(runs <= 4, room)
    end
  end)

  it("finds it for a square, a staircase and a cliff, within twice the runs of a bisection", function()
    for name, case in pairs({
      square = {
        100,
        function(n)
          return n * n
        end,
      },
      staircase = {
        127,
        function(n)
          return 5000 * math.floor(n / 64) + 4000
        end,
      },
      cliff = {
        17,
        function(n)
          return n > 17 and 1e9 or 1
        end,
      },
    }) do
      local found, runs = largest(1, 1024, 10000, case[2])
      assert.equal(case[1], found, name)
      assert.is_true(runs <= 2 * 10 + 5, name)
    end
  end)

  it("finds none if the lowest does not fit", function()
    assert.is_nil((largest(4, 64, 100, function(number)
      return 100 + number
    end)))
  end)

  it("takes cards by size or by name, and by number", function()
    assert.same({ bytes = 24 * GiB, count = 8 }, cards.parse("8x24GiB"))
    assert.same({ bytes = 95 * GiB, count = 8, name = "h100" }, cards.parse("8xH100:95GiB"))
    assert.near(39.49 * GiB, cards.parse("A100-40").bytes, 2 ^ 20)
    assert.equal(4, cards.count(assert(cards.parse("h100")), { "torchrun", "--nproc_per_node=4", "train.py" }))
    assert.equal(
      2,
      cards.count(assert(cards.parse("h100")), { "accelerate", "launch", "--num_processes", "2", "a.py" })
    )
  end)

  it("has a manual that lists each card as the table has it", function()
    local rows = {}
    for _, model in ipairs(cards.MODELS) do
      rows[#rows + 1] = ("| `%s` | %.2f | %.1f | %d | %s%s |\n"):format(
        model.key,
        model.bytes / GiB,
        model.capability / 10,
        model.processors,
        model.is_context_measured and "" or "about ",
        size.commas(model.context_bytes / size.MiB)
      )
    end
    assert.equal(table.concat(rows), shell.read("docs/fit.md"):match("| Context, MiB |\n.-\n(.-\n)\n"))
  end)

  it("refuses what it cannot mean, before it starts the job", function()
    shell.expect_refusal("needs --card", "fit", "--", "true")
    shell.expect_refusal("nor one of", "fit", "--card", "h1000", "--", "true")
    shell.expect_refusal("give a unit", "fit", "--card", "80", "--", "true")
    shell.expect_refusal("1 to 64 cards", "fit", "--card", "0x80GiB", "--", "true")
    shell.expect_refusal("not a range", "fit", "--card", "h100", "--largest", "9..2", "--", "echo", "{}")
    shell.expect_refusal("needs {}", "fit", "--card", "h100", "--largest", "1..2", "--", "true")
    shell.expect_refusal("leaves nothing", "fit", "--card", "500MiB", "--", "true")
    shell.expect_refusal("leaves nothing", "fit", "--card", "t4", "--overhead", "15GiB", "--", "true")
    shell.expect_refusal("not one of", "fit", "--card", "h1000:95GiB", "--", "true")
    shell.expect_refusal("not a size", "fit", "--card", "h100:large", "--", "true")
    shell.expect_refusal("give a unit", "fit", "--card", "h100:95", "--", "true")
    shell.expect_refusal("nor one of", "fit", "--card", "l4,h1000", "--", "true")
    shell.expect_refusal("not a size", "fit", "--card", "l4,", "--", "true")
    shell.expect_refusal("goes with one card", "fit", "--card", "l4,h100", "--plot", "run.svg", "--", "true")
    shell.expect_refusal("not a plot of fit's", "fit", "--card", "l4", "--plot", "Makefile", "--", "true")
    shell.expect_refusal("no folder", "fit", "--card", "l4", "--plot", "nowhere/run.svg", "--", "true")
  end)

  it("gives a reason for each card that has no verdict, and status 2", function()
    local result = shell.moonpool("fit", "--json", "--card", "l4, 2xh100", "--", "false")
    local answer = require("cjson").decode(result.out)
    assert.same({ 2, "l4", "2xh100" }, { result.status, answer.cards[1].card, answer.cards[2].card })
    assert.equal(require("cjson").null, answer.fits)
    assert.matches("the job on 2xh100 ended with status 1", answer.cards[2].reason)
  end)
end)

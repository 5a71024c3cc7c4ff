local guesses = require("moonpool.fit.guesses")

describe("the note on guesses", function()
  it("names a line of the job once for the lines of packages that it leads to", function()
    local function shape(line, inner)
      local package = inner and { filename = "/env/site-packages/boxes.py", line = inner }
      return { decides = "shape", basis = "weights", own = { filename = "train.py", line = line }, package = package }
    end
    local note = guesses.notes({ shape(3, 10), shape(3, 20), shape(3), shape(4, 10) })[1]
    local lines = "train.py:3 (in boxes.py:10, boxes.py:20), train.py:3, train.py:4 (in boxes.py:10)"
    assert.equal(lines, note:match("^A shape at (.*) rested"))
  end)
end)

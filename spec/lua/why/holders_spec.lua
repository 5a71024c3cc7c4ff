local holders = require("moonpool.why.holders")
local size = require("moonpool.size")

local function sentences(said, most)
  return table.concat(holders.sentences(holders.read(said), size.format, most or 8), " ")
end

describe("a card's other holders", function()
  it("are counted where they are not named", function()
    local others = { { pid = 1, bytes = 3 * size.MiB }, { pid = 2, bytes = size.MiB } }
    assert.equal(
      "Process 1 held 3 MiB. That leaves out 5 more processes.",
      sentences({ others = others, unlisted = 4 }, 1)
    )
  end)

  it("may be anything in a file", function()
    for _, junk in ipairs({ 7, "x", true, 0 / 0, -1, { {} } }) do
      local said = { others = { junk, { pid = junk, name = junk, bytes = junk, idle = junk } }, unmatched = junk }
      said.outside, said.unlisted = junk, junk
      assert.equal("", sentences(junk))
      assert.equal(junk == 7, sentences(said) ~= "")
    end
    local hostile = { others = { { pid = 9, name = "\27[2J%s\n", bytes = size.MiB } } }
    assert.equal("Process 9 (?[2J%s ) held 1 MiB.", sentences(hostile))
  end)
end)

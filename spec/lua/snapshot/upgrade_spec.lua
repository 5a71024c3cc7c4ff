local shell = require("spec.support.shell")
local snapshot = require("moonpool.snapshot")
local MiB = 2 ^ 20

describe("a snapshot of an earlier release", function()
  -- Release 0.2 saved it, on a card of 512 MiB. The job puts a region of 60 MiB to sleep, and makes 40 MiB of
  -- parameters. Its first step adds 40 MiB of gradients and 80 MiB of optimiser state. Every step has 100 MiB of
  -- activations, and then keeps 40 MiB under the tag "losses", so the eighth has no room for its activations.
  local RELEASE_2 = "spec/data/release2.pickle"

  it("from 0.2 has its steps, its census and its region", function()
    local snap = snapshot.open(RELEASE_2)
    local own, asleep = snap.own[0], snap:blocks():where({ region = "cache", asleep = true })
    assert.same({ "0.2.0", 7, 7, 3 }, { snap.tree.moonpool.version, own.step, #own.steps, #own.census.blocks })
    assert.same({ 11, 500 * MiB, 60 * MiB }, { snap:blocks():count(), snap:blocks():sum(), asleep:sum() })
  end)

  it("from 0.2 gets the answers that it got", function()
    local why = shell.json("why", RELEASE_2)
    assert.same({ "live", 7, "growth", false }, { why.cause, why.step, why.pattern, why.kinds_inferred })
    assert.same({ 100 * MiB, 28 * MiB, 60 * MiB }, { why.request_bytes, why.shortfall_bytes, why.asleep_live_bytes })
    for kind, bytes in pairs(why.kinds) do
      assert.equal(({ parameters = 40, gradients = 40, optimizer = 80, other = 7 * 40 })[kind] or 0, bytes / MiB)
    end
    assert.same({ { change = "leak", saves_bytes = 6 * 40 * MiB, enough = true } }, why.changes)
    assert.same({ { name = "losses", bytes = 280 * MiB, kind = "other", site = "train.py:40 log" } }, why.labels)
    assert.same({ "Model", 160 * MiB }, { why.modules[1].name, why.modules[1].bytes })
    assert.equal(500 * MiB, shell.json("replay", RELEASE_2, "--capacity", "1GiB")[1].peak_live_bytes)
  end)

  it("from 0.2 converts to the same tree", function()
    local folder = shell.folder()
    assert.equal(0, shell.moonpool("convert", RELEASE_2, folder .. "/again.pickle").status)
    shell.must(("python3 spec/support/inspect_pickle.py same %s %s/again.pickle"):format(RELEASE_2, folder))
    shell.remove(folder)
  end)

  -- On a card of 1,024 MiB, the job holds 300 and others 400. After three steps, it asks for 500.
  it("from 0.3 has its steps, and gets the answer that it got", function()
    local snap, why = snapshot.open("spec/data/release3.pickle"), shell.json("why", "spec/data/release3.pickle")
    assert.same({ "0.3.0", 3, 300 * MiB }, { snap.tree.moonpool.version, #snap.own[0].steps, snap:blocks():sum() })
    assert.same({ "foreign", 500 * MiB, 176 * MiB }, { why.cause, why.request_bytes, why.shortfall_bytes })
  end)

  it("from 0.1 gets its steps and its peak from the trace, and its tree stays as it was", function()
    local snap = snapshot.open("spec/data/format1.pickle")
    local own, written = snap.own[0], snap.tree.moonpool.devices[1]
    assert.same({ 1, 1, 1 }, { own.step, #own.steps, own.steps[1].step })
    assert.equal(snap:at(12):blocks():sum("requested"), own.steps[1].floor)
    assert.equal(snap:peak():blocks():sum("requested"), own.peak_live)
    assert.same({}, { written.steps, written.peak_live, written.step })
  end)
end)

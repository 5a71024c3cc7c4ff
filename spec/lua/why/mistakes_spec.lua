local frames = require("spec.support.recording").frames
local kinds = require("moonpool.why.kinds")
local mistakes = require("moonpool.why.mistakes")
local plan = require("moonpool.why.plan")
local shell = require("spec.support.shell")

describe("the known mistakes", function()
  local OWN, DDP = frames("train.py:7 main"), frames("torch/nn/parallel/distributed.py:1 _ddp_init_helper")

  -- A request for 10 bytes fails on a card of 1,000, of which 990 can be used. Each kind in `live` is one old block.
  local function changes(job)
    local d = {
      cause = "live",
      request = { size = 10, pool = 0, origin = job.origin or "forward" },
      kinds = kinds.sum(job.live),
      holders = {},
      expected = {},
      parts = { private_pools = 0 },
      room_bytes = 1000,
      outlook = {},
      trend = job.trend,
      activations = { fixed_share = 0, checkpoint_share = job.checkpoint_share or 0 },
    }
    for kind, size in pairs(job.live) do
      table.insert(d.holders, { kind = kind, size = size, is_earlier = true, frames = job.frames or OWN })
    end
    local found = {}
    for _, change in ipairs(plan.of(d).changes) do
      found[change.name] = change
    end
    return found
  end

  -- For each: a job that has made it, the bytes that its change saves, and some of its words.
  local GROWTH, SPIKE = { pattern = "growth", growth = 300 }, { pattern = "spike", swing = 500, earlier_swing = 300 }
  local CASES = {
    leak = { { live = { other = 600, activations = 400 }, trend = GROWTH }, 300, "1 block from train.py:7" },
    shorter_batch = { { live = { activations = 1000 }, trend = SPIKE }, 200, "Shorten that batch" },
    smaller_batch = { { live = { parameters = 970, activations = 70 } }, 60, "to 1/4 of its size" },
    checkpointing = { { live = { activations = 1000 }, checkpoint_share = 0.5 }, 505, "If the job trains" },
    zero_grad = { { live = { parameters = 500, gradients = 500 } }, 500, "set_to_none=True" },
    fused_optimizer = {
      { live = { optimizer = 700, optimizer_temporaries = 300 }, origin = "optimizer" },
      310,
      "fused",
    },
    smaller_optimizer = { { live = { parameters = 400, optimizer = 600 } }, 600, "Adafactor" },
    bucket_views = { { live = { gradients = 600, communication = 400 }, frames = DDP }, 400, "bucket_view=True" },
    sharding = { { live = { parameters = 600, gradients = 400 } }, 500, "FSDP over 2 GPUs" },
    smaller_weights = { { live = { parameters = 1000 } }, 500, "half as many bits" },
    free_tensors = { { live = { parameters = 900, other = 100 } }, 100, "100 B from train.py:7" },
  }

  it("are each in a file of their own name, and in the list", function()
    local names = { "init.lua" }
    for _, mistake in ipairs(mistakes) do
      names[#names + 1] = mistake.change .. ".lua"
    end
    table.sort(names)
    assert.equal(table.concat(names, "\n") .. "\n", shell.must("LC_ALL=C ls lua/moonpool/why/mistakes"))
  end)

  for _, mistake in ipairs(mistakes) do
    it("include " .. mistake.change, function()
      local job, bytes, words = unpack((assert(CASES[mistake.change], "it has no case")))
      local change = changes(job)[mistake.change]
      assert.equal(bytes, change.saves_bytes)
      assert.matches(words, change.advice, 1, true)
    end)
  end

  it("leave out a change that is not enough, or that another makes needless", function()
    assert.is_nil(changes({ live = { parameters = 990, other = 10 } }).free_tensors)
    assert.is_nil(changes(CASES.shorter_batch[1]).smaller_batch)
    local beside_leak = changes(CASES.leak[1])
    beside_leak.leak = nil
    assert.same({}, beside_leak)
  end)
end)

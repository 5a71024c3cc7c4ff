-- A policy that is made up from its seed. A hook gives odd but legal answers, until it turns to nonsense or mischief.

local mp = require("moonpool")
local MiB = mp.MiB

local state = mp.options({ seed = 1 }).seed % 2147483646 + 1

local function roll(count)
  state = state * 48271 % 2147483647
  return math.floor(state / 16) % count
end

local function pick(...)
  return (select(1 + roll(select("#", ...)), ...))
end

local function spin()
  while state do
    state = state + 0
  end
end

local function recurse()
  return 1 + recurse()
end

local TRAP = setmetatable({}, { __index = spin, __tostring = spin, __call = spin })

local function nonsense()
  local number = pick(0 / 0, math.huge, -math.huge, -1, 0, 0.5, 511, 2 ^ 31, 2 ^ 47, 2 ^ 53, 2 ^ 63, 2 ^ 64, 1e308)
  return pick(number, number, number, true, "", "512", "relaese", "\0\n%s", {}, { number }, { {} }, TRAP, spin)
end

local hoard = {}

local MISCHIEF = {
  nonsense,
  spin,
  recurse,
  function()
    error(nonsense())
  end,
  function()
    while state do
      pcall(spin)
    end
  end,
  function()
    hoard[#hoard + 1] = ("x"):rep(pick(2 ^ 20, 2 ^ 27, 2 ^ 30))
  end,
  function(question)
    for key in pairs(question) do
      question[key] = 0 / 0
    end
    return question
  end,
  function()
    pick(mp.trim, mp.set_limit, mp.set_limit_fraction, mp.stats, mp.memory, mp.sites, mp.metrics, mp.log, mp.use)(
      nonsense()
    )
  end,
  function()
    for _ = 1, 20 do
      hoard[#hoard + 1] = mp.snapshot()
    end
  end,
}

local page = pick(1, 2 * MiB, 3 * MiB, 8 * MiB, 20 * MiB)

local function observe(run)
  local deed = roll(12)
  if deed == 0 then mp.trim(pick(1, 30 * MiB, math.huge)) end
  if deed == 1 then mp.set_limit_fraction(pick(0.1, 0.6, 1, 1)) end
  if deed == 2 then mp.forget() end
  if deed == 3 then mp.snapshot():close() end
  if deed == 4 then mp.metrics({ step = run.step, sites = #mp.sites(0) }) end
end

local HOOKS = {
  round = function(request)
    local unit = pick(512, 512, 1536, MiB, 5 * MiB)
    return math.ceil(request.size / unit) * unit
  end,
  split = function(request)
    return {
      max_block = pick(0, 2 * request.rounded, math.huge, math.huge, nil),
      min_remainder = pick(0, 0.5, 700, MiB, math.huge, nil),
      plain = roll(12) == 0,
      place = roll(12) == 0 and pick("host", "device") or nil,
    }
  end,
  grow = function(miss)
    if roll(8) == 0 then return { segment = miss.rounded + pick(0, 1, 9 * MiB, 2 ^ 40), borrow = pick(true, false) } end
    return {
      page = roll(30) == 0 and 2 ^ 47 or page,
      unit = pick(1, 1, 5 * MiB, nil),
      stitch = pick(0, 0, 7 * MiB, math.huge, false),
      remember = pick(0, miss.reserved, 3 * miss.reserved, nil),
      borrow = pick(true, false),
      apart = pick(true, false),
    }
  end,
  gc_target = function(why)
    return roll(6) == 0 and pick(-1, 1, why.releasable, math.huge)
  end,
  gc = function(idle)
    local victims = { all = pick(true, false) }
    for index = 1, roll(2 * #idle + 1) do
      victims[index] = idle[1 + roll(#idle)]
    end
    return victims
  end,
  oom = function()
    return {
      remedy = pick("retry", "wait", "borrow", "collect", "release", "host", "spill", "ask", "fail"),
      bytes = pick(0, 1, math.huge, nil),
      timeout_ms = pick(0, 0.001, 3, 1e15, math.huge, nil),
    }
  end,
  give = function(ask)
    local gift = { trim = pick(0, 0.5, ask.bytes, math.huge, nil), sleep = pick("weights", { "cache", "none" }, nil) }
    return pick("trim", "refuse", gift, gift)
  end,
}

local function spoil(answer)
  if type(answer) ~= "table" then return nonsense() end
  answer[pick(
    "max_block",
    "min_remainder",
    "segment",
    "page",
    "unit",
    "stitch",
    "remember",
    "remedy",
    "bytes",
    "sleep",
    1
  )] =
    nonsense()
  return answer
end

local function unreliable(hook)
  local patience = pick(1, 30, 300, 1e9, 1e9)
  return function(...)
    if roll(patience) > 0 then return hook(...) end
    if roll(2) == 0 then return spoil(hook(...)) end
    return pick(unpack(MISCHIEF))(...)
  end
end

local policy = { use = { pick(mp.use("pytorch"), mp.use("serving"), mp.use("compact"), nil) } }
for name in
  ("round split grow gc_target gc oom give on_start on_step on_phase on_watermark on_spill on_oom on_exit"):gmatch(
    "%S+"
  )
do
  if roll(4) > 0 then policy[name] = unreliable(HOOKS[name] or observe) end
end
policy.max_pending, policy.oversize = pick(0, 30 * MiB, nil, nil), pick(0, 20 * MiB, nil)
policy.ask_wait = pick(0, 0.05, math.huge, nil)

if roll(12) == 0 then
  policy[pick("api", "name", "use", "replaces", "reports", "watermark", "grow", "gorw")] = nonsense()
end
if roll(24) == 0 then return pick(nonsense, recurse, error)() end
return policy

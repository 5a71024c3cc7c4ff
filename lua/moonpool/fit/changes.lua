-- What a job that does not fit could change. Each need comes from making the change to its trace, and replaying that.

local batch = require("moonpool.why.batch")
local coverage = require("moonpool.fit.coverage")
local edited = require("moonpool.replay.edited")
local file = require("moonpool.snapshot.file")
local grid = require("moonpool.grid")
local holdings = require("moonpool.why.holdings")
local json = require("moonpool.json")
local model = require("moonpool.snapshot.model")
local moment = require("moonpool.snapshot.moment")
local plan = require("moonpool.why.plan")
local sharing = require("moonpool.fit.sharing")
local size = require("moonpool.size")
local timeline = require("moonpool.why.timeline")

---@type moonpool.FitTopic
local changes = {}

local MOST_PARTS, MOST_CHANGES, MOST_RETRIES = 6, 6, 3
-- Ranks whose peaks are this close are taken to do the same work. The allocator loses about as much.
local SLIGHT_SHARE = 0.01

---One snapshot of one user. It is read only when the answer is shown, since a search makes many trials.
---@class moonpool.FitPart
---@field user moonpool.FitUser
---@field bytes string
---@field job moonpool.Job?
---@field candidates moonpool.Change[]?

---@class moonpool.FitCure
---@field changes moonpool.Change[]
---@field needed_bytes integer? Nil if it cannot be foretold.
---@field is_enough boolean

---@alias moonpool.FitCures {[integer]: moonpool.FitCure, combination: moonpool.FitCure?, plan: moonpool.Plan?}

---A trial that is moved to another card shares the parts, but not the cures.
---@class moonpool.Trial
---@field parts moonpool.FitPart[]?

---@type table<moonpool.Trial, moonpool.FitCures>
local known = setmetatable({}, { __mode = "k" })

---@param path string
---@return string
local function read(path)
  local handle = assert(io.open(path, "rb"))
  local bytes = handle:read("*a")
  handle:close()
  return bytes
end

function changes.gather(trial, run)
  local parts, last_peak = {}, math.huge
  for _, user in ipairs(trial.users) do
    if math.abs(user.demand.peak_live / last_peak - 1) > SLIGHT_SHARE and #parts < MOST_PARTS then
      local latest = ("%s/%d.last"):format(run.folder, user.process.pid)
      parts[#parts + 1], last_peak = { user = user, bytes = read(user.path) }, user.demand.peak_live
      parts[#parts + 1] = user.path ~= latest and { user = user, bytes = read(latest) } or nil
    end
  end
  trial.parts = parts
end

---@param trial moonpool.Trial
---@param part moonpool.FitPart
local function open(trial, part)
  local snap, device = model.from_tree(file.decode(part.bytes), part.user.path), part.user.demand.device
  local index = moment.peak(snap, device, true)
  part.job = timeline.of_whole(snap, device, index, holdings.at(snap, device, index), trial:leaks())
  part.job.grows_on = coverage.projected_bytes(part.user) > 0
end

---The same changes, as far as their signs show in another part.
---@param part moonpool.FitPart
---@param wanted moonpool.Change[]
---@return moonpool.Change[]
local function counterparts(part, wanted)
  local found = {}
  part.candidates = part.candidates or plan.candidates(part.job)
  for _, change in ipairs(wanted) do
    for _, other in ipairs(part.candidates) do
      local is_same = other.mistake.change == change.mistake.change and not other.found.is_rough
      found[#found + 1] = is_same and { mistake = other.mistake, found = other.found, degree = change.degree } or nil
    end
  end
  return found
end

---@param trial moonpool.Trial
---@param parts moonpool.FitPart[]
---@param made moonpool.Change[]
---@return integer?
local function need_after(trial, parts, made)
  local most, ends_leak = trial.highest_overhead.peak_bytes, false
  for _, change in ipairs(made) do
    ends_leak = ends_leak or change.mistake.change == "leak"
  end
  for at, part in ipairs(parts) do
    local user, job = part.user, assert(part.job)
    local projected_bytes = coverage.projected_bytes(user)
    -- An edit knows nothing of private pools or of sleep.
    if user.demand.sleeps or job:of_kind("graph_pools")[1] or projected_bytes > 0 and not ends_leak then return nil end
    -- The other processes on its card may change with it, or may not.
    if sharing.others_bytes(user, "default") > plan.ERROR_SHARE * trial.card_bytes then return nil end
    local edit = plan.edited(job, at == 1 and made or counterparts(part, made))
    local capacity = edited.smallest_capacity(edit, user.demand.device, user.process.last.settings)
    if not capacity then return nil end
    most = math.max(most, capacity + trial.card_bytes - trial:room_bytes(user) - projected_bytes)
  end
  return most
end

---@param trial moonpool.Trial
---@param parts moonpool.FitPart[]
---@param outcome moonpool.Effect
---@return moonpool.FitCure
local function cure_of(trial, parts, outcome)
  local needed_bytes = not outcome.is_rough and need_after(trial, parts, outcome.changes) or nil
  local is_enough = needed_bytes ~= nil and needed_bytes * (1 + plan.ERROR_SHARE) <= trial.card_bytes
  return { changes = outcome.changes, needed_bytes = needed_bytes, is_enough = is_enough }
end

---@param trial moonpool.Trial
---@return moonpool.FitCures
local function cures_of(trial)
  local parts = trial.parts or {}
  if known[trial] or not parts[1] or trial:fits("default") or trial:depends_on_card() then return known[trial] or {} end
  for _, part in ipairs(parts) do
    if not part.job then open(trial, part) end
  end
  local beside_bytes = trial.card_bytes - trial:room_bytes() - coverage.projected_bytes(parts[1].user)
  local room_bytes = (trial.card_bytes - beside_bytes * (1 + plan.ERROR_SHARE)) * (1 - SLIGHT_SHARE)
  local planned = plan.of(parts[1].job, room_bytes)
  local cures, together = { plan = planned }, planned.combination
  for at = 1, math.min(#planned.outcomes, MOST_CHANGES) do
    cures[at] = cure_of(trial, parts, planned.outcomes[at])
    local change = cures[at].changes[1]
    local is_same = together and not together.changes[2] and together.changes[1].mistake == change.mistake
    cures.combination = is_same and together and together.changes[1].degree == change.degree and cures[at]
      or cures.combination
  end
  cures.combination = cures.combination or together and cure_of(trial, parts, together)
  -- The plan goes by live bytes. If the replay has lost more than that allows for, it is made again with less room.
  for _ = 1, MOST_RETRIES do
    local needed_bytes = cures.combination and not cures.combination.is_enough and cures.combination.needed_bytes
    if not (needed_bytes and together) then break end
    local excess_bytes = needed_bytes * (1 + plan.ERROR_SHARE) - trial.card_bytes
    together = plan.of(parts[1].job, together.peak_bytes * (1 + plan.ERROR_SHARE) - excess_bytes).combination
    cures.combination = together and cure_of(trial, parts, together)
  end
  cures.combination = cures.combination and cures.combination.is_enough and cures.combination or nil
  known[trial] = cures
  return cures
end

---@param trial moonpool.Trial
---@param cure moonpool.FitCure
---@return string
local function verdict(trial, cure)
  if not cure.needed_bytes then return "Run `fit` again to learn the need after that." end
  local outcome = cure.is_enough and "which fits"
    or cure.needed_bytes <= trial.card_bytes * (1 + plan.ERROR_SHARE) and "which is too close to tell"
    or "which is still too much"
  return ("It would need about %s, %s."):format(size.format(cure.needed_bytes), outcome)
end

function changes.section(trial, width)
  local cures, lines = cures_of(trial), {}
  local together = cures.combination

  ---@param change moonpool.Change
  ---@param more string
  local function bullet(change, more)
    lines[#lines + 1] = "  - " .. grid.wrap(plan.words(assert(cures.plan), change) .. more, "    ", width)
  end

  if together then
    local title = together.changes[2] and "The cheapest changes that are enough together"
      or "The cheapest change that is enough"
    lines[1] = grid.wrap(("%s, for a need of about %s"):format(title, size.format(together.needed_bytes)), "", width)
    for _, change in ipairs(together.changes) do
      bullet(change, "")
    end
  end
  ---@type string?
  local title = together and "\nOther changes, each made alone" or "What to change"
  for _, cure in ipairs(cures) do
    if cure ~= together then
      lines[#lines + 1], title = title, nil
      bullet(cure.changes[1], " " .. verdict(trial, cure))
    end
  end
  return lines[1] and table.concat(lines, "\n")
end

function changes.add_json(trial, object)
  local cures = cures_of(trial)

  ---@param change moonpool.Change
  ---@return table
  local function data_of(change)
    local words = plan.words(assert(cures.plan), change)
    return { change = change.mistake.change, batch = batch.left(change.found, change.degree), advice = words }
  end

  object.changes, object.combination = {}, json.null
  for at, cure in ipairs(cures) do
    object.changes[at] = data_of(cure.changes[1])
    object.changes[at].needed_bytes, object.changes[at].enough = cure.needed_bytes or json.null, cure.is_enough
  end
  if not cures.combination then return end
  object.combination = { changes = {}, needed_bytes = cures.combination.needed_bytes, enough = true }
  for at, change in ipairs(cures.combination.changes) do
    object.combination.changes[at] = data_of(change)
  end
end

return changes

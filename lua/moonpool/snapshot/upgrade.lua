-- Brings what an earlier release wrote up to date, so that no other code asks which release that was. It changes the
-- model and never the tree, which `convert` writes as it was read.

local moment = require("moonpool.snapshot.moment")
local step_records = require("moonpool.snapshot.step_records")

local upgrade = {}

---Release 0.1 kept no records of steps and no peak, so the trace stands in for them, and the run for the last step.
---@param snap moonpool.Snapshot
---@param device integer
local function add_steps_and_peak(snap, device)
  local own, run = snap.own[device], snap.tree.moonpool.run
  if not own.peak_live then own.peak_live = select(2, moment.peak(snap, device)) end
  if own.steps then return end
  own.steps = step_records.by_trace(snap:lifetimes(device).blocks, step_records.marked_ends(snap, device))
  local step = type(run) == "table" and run.step
  own.step = type(step) == "number" and step >= 0 and step < 2 ^ 53 and math.floor(step) or nil
end

---@param snap moonpool.Snapshot Just read and checked.
function upgrade.apply(snap)
  for device in pairs(snap.own) do
    add_steps_and_peak(snap, device)
  end
end

return upgrade

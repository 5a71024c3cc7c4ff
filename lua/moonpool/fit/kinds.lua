-- What a job's live memory holds at its peak, and as a step ends, when all gradients and optimiser state exist.

local holdings = require("moonpool.why.holdings")
local moment = require("moonpool.snapshot.moment")
local snapshot = require("moonpool.snapshot")

local kinds = {}

---@class moonpool.FitKinds
---@field at_peak table<string, integer>?
---@field after_step table<string, integer>?

---A snapshot has a census of the blocks that were live when it was taken. That of a step's end has seen the step's
---gradients, so it is the one to use if it holds the peak.
---@param step_path string? Taken as the step of the highest peak ended.
---@param last_path string
---@param device integer
---@return moonpool.FitKinds
function kinds.of(step_path, last_path, device)
  local snap, found = snapshot.open(last_path), {}
  local index, peak = moment.peak(snap, device)
  local of_step = step_path and snapshot.open(step_path)
  if of_step then
    found.after_step = holdings.at(of_step, device, of_step:trace(device).count).kinds
    local step_index, step_peak = moment.peak(of_step, device, true)
    if step_peak >= peak then
      snap, index = of_step, step_index
    end
  end
  found.at_peak = holdings.at(snap, device, index).kinds
  return found
end

return kinds

-- The part of a job that a stack is in, worked out once for each stack.

local oom_rules = require("moonpool.report.oom_rules")

local origins = {}

---@type table<table, moonpool.JobPart>, table<table, boolean>
local known, in_backward = setmetatable({}, { __mode = "k" }), setmetatable({}, { __mode = "k" })

---@param frames any
---@return moonpool.JobPart
---@return boolean in_backward
function origins.of(frames)
  if type(frames) ~= "table" then return "other", false end
  if not known[frames] then
    known[frames], in_backward[frames] = oom_rules.origin(frames)
  end
  return known[frames], in_backward[frames]
end

---Gives the same function for what a device's trace holds. Where PyTorch records Python's frames alone, the backward
---pass is what has none, since it runs on a thread of its own.
---@param snap moonpool.Snapshot
---@param device integer
---@return fun(frames: any): moonpool.JobPart, boolean
function origins.in_trace(snap, device)
  local has_forward = false
  for _, frames in pairs(snap.own[device] and {} or snap:trace(device):column("frames")) do
    has_forward = origins.of(frames) == "forward"
    if has_forward then break end
  end
  return function(frames)
    if has_forward and not (type(frames) == "table" and frames[1]) then return "backward", true end
    return origins.of(frames)
  end
end

return origins

-- What a job that does not fit could change.

---@type moonpool.FitTopic
local changes = {}

return changes

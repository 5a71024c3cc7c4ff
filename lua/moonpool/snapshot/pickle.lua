-- Writing pickles. In a job's states C supplies this module; elsewhere this file finds it.

---@class moonpool.Pickle
---@field encode fun(tree: any, kinds: table): string `kinds` is the module of that name.
local pickle = require("moonpool.native").pickle

return pickle

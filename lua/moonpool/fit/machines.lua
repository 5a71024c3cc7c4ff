-- The machines of a job.

local cards = require("moonpool.cards")
local job = require("moonpool.fit.job")

---@class moonpool.FitMachines
---@field count integer
---@field devices integer On each.

---@type moonpool.FitTopic
local machines = { FLAGS = {} }

---@param card moonpool.Cards
---@param words string[]
---@param _flags table
---@return moonpool.FitMachines
function machines.of(card, words, _flags)
  return { count = 1, devices = cards.count(card, words) }
end

---@param what moonpool.FitJob
---@param capacity_bytes integer
---@param label string
---@return moonpool.FitRun
function machines.run(what, capacity_bytes, label)
  return job.run(what, capacity_bytes, label)
end

---Which machine a process is on, and how many ranks of that machine it stands for, itself among them.
---@param _process moonpool.FitProcess
---@return {machine: integer, stands_for: integer}
function machines.place_of(_process)
  return { machine = 0, stands_for = 1 }
end

return machines

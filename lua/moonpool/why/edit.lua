-- A copy of a job's blocks that a change can be made to.

local edit = {}

---A block of size 0 is gone. Those that are added come after the job's own.
---@class moonpool.Edit
---@field job moonpool.Job
---@field count integer
---@field size number[]
---@field born integer[]
---@field died integer[]
local Edit = {}
Edit.__index = Edit

---@param job moonpool.Job
---@return moonpool.Edit
function edit.of(job)
  local self = { job = job, count = job.count }
  for _, column in ipairs({ "size", "born", "died" }) do
    self[column] = table.move(job[column], 1, job.count, 1, {})
  end
  return setmetatable(self, Edit)
end

---@param size number
---@param born integer
---@param died integer
function Edit:add(size, born, died)
  local id = self.count + 1
  self.count, self.size[id], self.born[id], self.died[id] = id, size, born, died
end

---@param ids integer[]
---@param factor number
function Edit:scale(ids, factor)
  for _, id in ipairs(ids) do
    self.size[id] = math.ceil(self.size[id] * factor)
  end
end

---Frees a block at a moment, unless the job does so before.
---@param id integer
---@param moment integer
function Edit:free(id, moment)
  self.died[id] = math.min(self.died[id], math.max(moment, self.born[id] + 1))
end

---@param moment integer
---@return integer bytes
function Edit:live_at(moment)
  local bytes = self.job.base_bytes
  for id = 1, self.count do
    if self.born[id] <= moment and moment < self.died[id] then bytes = bytes + self.size[id] end
  end
  return bytes
end

---The most that is live at once, in the part of the job that counts.
---@return integer bytes
function Edit:peak()
  local from, last, changes = self.job.from, self.job.last, {}
  for at = 1, last - from + 1 do
    changes[at] = 0
  end
  for id = 1, self.count do
    local born, died = math.max(self.born[id], from), self.died[id]
    if born < died and born <= last then
      changes[born - from + 1] = changes[born - from + 1] + self.size[id]
      if died <= last then changes[died - from + 1] = changes[died - from + 1] - self.size[id] end
    end
  end
  local bytes, most = 0, 0
  for _, change in ipairs(changes) do
    bytes = bytes + change
    most = math.max(most, bytes)
  end
  return most + self.job.base_bytes
end

return edit

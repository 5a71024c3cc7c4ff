-- Address ranges that do not overlap, in order. It is a treap, since a trace adds and removes them anywhere.

local ranges = {}

---@alias moonpool.RangeNode {range: table, priority: integer, left: moonpool.RangeNode?, right: moonpool.RangeNode?}

---A range is any table with an `address` and a `size`.
---@class moonpool.Ranges
---@field root moonpool.RangeNode?
---@field priority integer The last one that was drawn.
local Ranges = {}
Ranges.__index = Ranges

---@param list {address: integer}[]
function ranges.sort(list)
  table.sort(list, function(a, b)
    return a.address < b.address
  end)
end

---@return moonpool.Ranges
function ranges.new()
  return setmetatable({ priority = 1 }, Ranges)
end

---@param node moonpool.RangeNode?
---@param address integer
---@return moonpool.RangeNode? below
---@return moonpool.RangeNode? rest
local function split(node, address)
  if not node then return nil, nil end
  local other
  if node.range.address < address then
    node.right, other = split(node.right, address)
    return node, other
  end
  other, node.left = split(node.left, address)
  return other, node
end

---@param low moonpool.RangeNode?
---@param high moonpool.RangeNode?
---@return moonpool.RangeNode?
local function join(low, high)
  if not low or not high then return low or high end
  if low.priority > high.priority then
    low.right = join(low.right, high)
    return low
  end
  high.left = join(low, high.left)
  return high
end

---@param range table
function Ranges:add(range)
  self.priority = self.priority * 48271 % 2147483647 -- math.random would disturb the sequence of its other users.
  local below, above = split(self.root, range.address)
  self.root = join(join(below, { range = range, priority = self.priority }), above)
end

---@param node moonpool.RangeNode
---@param range table
---@return moonpool.RangeNode?
local function without(node, range)
  if node.range == range then return join(node.left, node.right) end
  local side = range.address < node.range.address and "left" or "right"
  node[side] = without(node[side], range)
  return node
end

---@param range table One that was added.
function Ranges:remove(range)
  self.root = without(self.root, range)
end

---@param address integer
---@return table? range The first that ends after the address.
function Ranges:first_after(address)
  local node, found = self.root, nil
  while node do
    if node.range.address + node.range.size > address then
      found, node = node.range, node.left
    else
      node = node.right
    end
  end
  return found
end

---@param address integer
---@return table? range The one that holds the address.
function Ranges:at(address)
  local range = self:first_after(address)
  return range and range.address <= address and range or nil
end

return ranges

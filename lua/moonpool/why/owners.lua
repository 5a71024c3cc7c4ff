-- Live bytes by module, by package and by label.

local stacks = require("moonpool.snapshot.stacks")

local owners = {}

---@class moonpool.Owner
---@field name string
---@field size integer
---@field kind string Of most of its bytes.
---@field site string The same.

---@type table<string, fun(row: moonpool.Holder): string?>
local NAMERS = {
  modules = function(row)
    local place = stacks.place(row.frames)
    return row.owner or row.origin ~= "communication" and place.module or place.node
  end,
  packages = function(row)
    local place = stacks.place(row.frames)
    return place.library or place.line and "your own code"
  end,
  labels = function(row)
    return row.label
  end,
}

---@param bytes table<string, integer>
---@return string
local function largest(bytes)
  local best
  for name, count in pairs(bytes) do
    best = (not best or count > bytes[best] or count == bytes[best] and name < best) and name or best
  end
  return best
end

---The largest first. Blocks that have no such owner are left out.
---@param rows moonpool.Holder[]
---@param by "modules"|"packages"|"labels"
---@return moonpool.Owner[]
function owners.of(rows, by)
  local groups, list = {}, {}
  for _, row in ipairs(rows) do
    local name, site = NAMERS[by](row), stacks.site(row.frames)
    if name then
      local group = groups[name] or { size = 0, kinds = {}, sites = {} }
      groups[name], group.size = group, group.size + row.size
      group.kinds[row.kind], group.sites[site] =
        (group.kinds[row.kind] or 0) + row.size, (group.sites[site] or 0) + row.size
    end
  end
  for name, group in pairs(groups) do
    list[#list + 1] = { name = name, size = group.size, kind = largest(group.kinds), site = largest(group.sites) }
  end
  table.sort(list, function(a, b)
    return a.size > b.size or a.size == b.size and a.name < b.name
  end)
  return list
end

return owners

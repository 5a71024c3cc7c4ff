-- Chooses which of a job's ranks run. The others are played: each does as the next rank that runs.

local ranks = {}

---One machine of so many ranks runs them all, and so do several machines with half as many. No more than MOST run
---unless the user asks.
ranks.FEW, ranks.MOST = 8, 16

local STEP = 4 -- by which the first ranks are added, where a group does not show how long its pipeline is

---@class moonpool.RankPlan
---@field machines integer
---@field per_machine integer
---@field running integer[] In order.
---@field spine integer[] Rank 0 and the ranks of its pipeline.
---@field is_fixed boolean The user has chosen them.
---@field is_narrow boolean? The last rank has been given up, since its pipeline would be too many more.

---A played rank whose part could not be made up. A send or a receive gives its group.
---@class moonpool.RankNeed
---@field rank integer
---@field peer integer
---@field group integer[]?

---@param plan moonpool.RankPlan
---@return integer
function ranks.world_size(plan)
  return plan.machines * plan.per_machine
end

---@param ... integer[]
---@return integer[] union In order.
local function union(...)
  local has, list = {}, {}
  for _, given in ipairs({ ... }) do
    for _, rank in ipairs(given) do
      list[#list + 1], has[rank] = not has[rank] and rank or nil, true
    end
  end
  table.sort(list)
  return list
end

ranks.union = union

---@param list integer[]
---@param rank integer
---@return integer?
local function place_in(list, rank)
  for at, each in ipairs(list) do
    if each == rank then return at end
  end
end

---@param count integer
---@return integer[]
local function first(count)
  local list = {}
  for at = 1, count do
    list[at] = at - 1
  end
  return list
end

---The last rank is the likeliest to differ from the first: it is no machine's first, and has the last stage and shard.
---@param machines integer
---@param per_machine integer
---@param chosen integer[]|"all"|nil
---@param share_cards boolean? A machine has more ranks than cards, so all of one must run for their bytes to add up.
---@return moonpool.RankPlan
function ranks.plan(machines, per_machine, chosen, share_cards)
  local world_size = machines * per_machine
  local are_few = world_size <= (machines == 1 and ranks.FEW or ranks.FEW / 2)
  local running = type(chosen) == "table" and union({ 0 }, chosen)
    or (chosen or are_few) and first(world_size)
    or union(first(share_cards and per_machine or 1), { world_size - 1 })
  return { machines = machines, per_machine = per_machine, running = running, spine = { 0 }, is_fixed = chosen ~= nil }
end

---@param plan moonpool.RankPlan
---@return boolean
function ranks.all_run(plan)
  return #plan.running == ranks.world_size(plan)
end

---The ranks of the group that lie as far apart as these two, and those that lie likewise from rank 0.
---@param need moonpool.RankNeed
---@return integer[] line
---@return integer[] from_zero
local function line_of(need)
  local group, line, from_zero = union(need.group), {}, {}
  local at = place_in(group, need.rank) or 1
  local stride = math.max(1, math.abs(at - (place_in(group, need.peer) or 0)))
  for place = (at - 1) % stride + 1, #group, stride do
    line[#line + 1] = group[place]
    from_zero[#line] = group[place] - line[1]
  end
  return line, from_zero
end

---Adds the ranks that a run turned out to need.
---@param plan moonpool.RankPlan
---@param needs moonpool.RankNeed[]
---@return boolean? is_done Nil, with the plan as it was, if they would be too many.
function ranks.widen(plan, needs)
  local added, spine, is_narrow = {}, plan.spine, plan.is_narrow
  for _, need in ipairs(needs) do
    local line, from_zero = { need.peer }, {}
    if need.group then
      line, from_zero = line_of(need)
    end
    if #line > ranks.MOST then
      from_zero = { unpack(from_zero, 1, math.max(ranks.FEW, #plan.spine + STEP)) }
      line, is_narrow = plan.is_narrow and { need.peer } or {}, true
    end
    for _, rank in ipairs(is_narrow and {} or from_zero) do
      line[#line + 1] = ranks.world_size(plan) - 1 - rank -- The last rank's pipeline would ask next.
    end
    added, spine = union(added, line), union(spine, from_zero)
  end
  local wanted = union(plan.running, added, spine)
  if not plan.is_narrow and (is_narrow or #wanted > ranks.FEW and #spine > 1) then
    wanted, is_narrow = spine, true
  end
  if #wanted > ranks.MOST or (#wanted == #plan.running and is_narrow == plan.is_narrow) then return nil end
  plan.running, plan.spine, plan.is_narrow = wanted, spine, is_narrow
  return true
end

---Ranks are of one kind if the groups that they belong to have the same sizes.
---@param plan moonpool.RankPlan
---@param groups integer[][] All that the job made.
---@return integer[] unseen The first of each kind of which none runs.
function ranks.of_other_kinds(plan, groups)
  local sizes, kinds, is_seen, unseen = {}, {}, {}, {}
  for _, group in ipairs(groups) do
    for _, rank in ipairs(group) do
      sizes[rank] = sizes[rank] or {}
      table.insert(sizes[rank], #group)
    end
  end
  for rank = 0, ranks.world_size(plan) - 1 do
    table.sort(sizes[rank] or {})
    kinds[rank] = table.concat(sizes[rank] or {}, " ")
  end
  for _, rank in ipairs(plan.running) do
    is_seen[kinds[rank]] = true
  end
  for rank = 0, ranks.world_size(plan) - 1 do
    unseen[#unseen + 1], is_seen[kinds[rank]] = not is_seen[kinds[rank]] and rank or nil, true
  end
  return unseen
end

---@param plan moonpool.RankPlan
---@param more integer[]
---@return boolean is_done False if they would be too many.
function ranks.add(plan, more)
  local wanted = union(plan.running, more)
  if #wanted <= ranks.MOST then plan.running = wanted end
  return #wanted <= ranks.MOST
end

---@class moonpool.RankPlace
---@field machine integer A fake one.
---@field stands_for integer How many of its ranks this one stands for, itself among them.

---A rank that strays goes to its machine's first card. So one whose machine has no first rank running is put on the
---nearest that has, to meet it there, and the ranks beside a first one share the played ranks of their machine.
---@param plan moonpool.RankPlan
---@return table<integer, moonpool.RankPlace> places By rank.
function ranks.places(plan)
  local places, taken, others, led = {}, {}, {}, 0
  for _, rank in ipairs(plan.running) do
    local machine, local_rank = math.floor(rank / plan.per_machine), rank % plan.per_machine
    led = local_rank == 0 and machine or led
    machine = taken[led * plan.per_machine + local_rank] and machine or led
    taken[machine * plan.per_machine + local_rank], places[rank] = true, { machine = machine, stands_for = 1 }
    others[machine] = others[machine] or {}
    if local_rank > 0 then table.insert(others[machine], places[rank]) end
  end
  for _, list in pairs(others) do
    if list[1] then list[#list].stands_for = plan.per_machine - #list end
  end
  return places
end

---@param list integer[]
---@return string text Such as "ranks 0 to 7 and 63".
function ranks.named(list)
  local parts, at = {}, 1
  while list[at] do
    local last = at
    while list[last + 1] == list[last] + 1 do
      last = last + 1
    end
    last = last > at + 1 and last or at
    parts[#parts + 1], at = last > at and ("%d to %d"):format(list[at], list[last]) or tostring(list[at]), last + 1
  end
  local final = table.remove(parts)
  return (#list > 1 and "ranks " or "rank ") .. (parts[1] and table.concat(parts, ", ") .. " and " or "") .. final
end

return ranks

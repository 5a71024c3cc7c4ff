-- Judges a job of many ranks, on any number of machines, by running a few. docs/fit-machines.md has the rules.

local cards = require("moonpool.cards")
local failure = require("moonpool.failure")
local job = require("moonpool.fit.job")
local json = require("moonpool.json")
local ranks = require("moonpool.fit.ranks")
local terminal = require("moonpool.terminal")
local text = require("moonpool.text")

local MOST_MACHINES, MOST_DEVICES, MOST_CHOSEN = 16384, 64, 256

---@class moonpool.FitMachines
---@field count integer
---@field devices integer On each.
---@field given {machines: integer?, devices: integer?, ranks: integer[]|"all"|nil} In fit's own options.
---@field plan moonpool.RankPlan? Unless it is a few ranks on one machine.
---@field plans table<string, moonpool.RankPlan> By layout. Later runs begin with what earlier ones have learnt.
---@field is_launcher boolean The command has none, so fit starts it as each rank.

---What a run showed of the job's ranks.
---@class moonpool.FitRanks
---@field world_size integer
---@field running integer[]
---@field are_played boolean The others are.
---@field unseen string? The kinds of rank of which none ran.
---@field most_machines integer? Of an elastic job.

---@class moonpool.Trial
---@field ranks moonpool.FitRanks

---@param word string
---@return integer?
---@return string?
local function parse_machines(word)
  local count = word:find("^%d+$") and tonumber(word)
  if count and count >= 1 and count <= MOST_MACHINES then return count end
  return nil, ('"%s" is not a whole number from 1 to %d'):format(word, MOST_MACHINES)
end

---@param word string
---@return integer[]|"all"|nil
---@return string?
local function parse_ranks(word)
  if word == "all" then return word end
  local list = {}
  for part in (word .. ","):gmatch("(.-),") do
    if not part:find("^%d+$") or #part > 9 then
      return nil, ('"%s" is not "all", nor a list of ranks such as 0,8,63'):format(word)
    end
    list[#list + 1] = tonumber(part)
  end
  return list
end

---@class moonpool.FitMachinesTopic: moonpool.FitTopic
local machines = {
  FLAGS = {
    { name = "nnodes", value = "N", parse = parse_machines, help = "the job's machines, if its command does not say" },
    { name = "ranks", value = "LIST", parse = parse_ranks, help = "the ranks to run, such as 0,8,63 or all" },
  },
}

---@param layout moonpool.FitMachines
---@param count integer
---@param per_machine integer
local function lay_out(layout, count, per_machine)
  local key, chosen, world_size = ("%dx%d"):format(count, per_machine), layout.given.ranks, count * per_machine
  if count > MOST_MACHINES or per_machine > MOST_DEVICES or world_size < 1 then
    failure.raise("fit takes 1 to %d machines of 1 to %d ranks each", MOST_MACHINES, MOST_DEVICES)
  end
  if chosen == "all" and world_size > MOST_CHOSEN or type(chosen) == "table" and #chosen > MOST_CHOSEN then
    failure.raise("--ranks: at most %d can run", MOST_CHOSEN)
  end
  if type(chosen) == "table" and math.max(unpack(chosen)) >= world_size then
    failure.raise("--ranks: the job's last rank is %d", world_size - 1)
  end
  local devices = layout.given.devices
  layout.devices = devices ~= world_size and devices or per_machine -- A count may be that of the whole job.
  layout.plans[key] = layout.plans[key] or ranks.plan(count, per_machine, chosen, layout.devices < per_machine)
  layout.count, layout.plan = count, layout.plans[key]
end

---What the command seems to say spares a first start, in which its launcher would say it.
---@param words string[]
---@return boolean has_launcher
---@return integer? machines
---@return integer? per_machine
local function read_command(words)
  local command = " " .. table.concat(words, " ") .. " "

  ---@param option string
  ---@return integer?
  local function number(option)
    return tonumber(command:match((" %%-%%-%s[ =](%%d%%d?%%d?%%d?)[ :]"):format(option)) or "") --[[@as integer?]]
  end

  if command:find("[ /]accelerate launch ") then
    local count, processes = number("num[-_]machines"), number("num[-_]processes")
    return true, count, processes and math.floor(processes / (count or 1))
  end
  if command:find("[ /]deepspeed ") then return true, number("num_nodes"), number("num_gpus") end
  if command:find("[ /]torchrun ") or command:find(" torch%.distributed%.%a+ ") then
    return true, number("nnodes"), number("nproc[-_]per[-_]node")
  end
  return false
end

---@param card moonpool.Cards
---@param words string[]
---@param flags table
---@return moonpool.FitMachines
function machines.of(card, words, flags)
  local has_launcher, count, per_machine = read_command(words)
  ---@type moonpool.FitMachines
  local layout = {
    count = 1,
    devices = cards.count(card, words),
    given = { machines = flags.nnodes, devices = card.count, ranks = flags.ranks },
    plans = {},
    is_launcher = flags.nnodes ~= nil and not has_launcher,
  }
  count, per_machine = flags.nnodes or count or 1, per_machine or layout.is_launcher and layout.devices or 0
  if per_machine > 0 and count > 0 and (layout.is_launcher or count > 1) then lay_out(layout, count, per_machine) end
  return layout
end

---@param run moonpool.FitRun
---@param event string
---@return table[]
local function reported(run, event)
  local list = {}
  for _, report in ipairs(run.others) do
    list[#list + 1] = report.event == event and report or nil
  end
  return list
end

---@param run moonpool.FitRun
---@param plan moonpool.RankPlan
---@return integer[]
local function of_other_kinds(run, plan)
  local groups = {}
  for at, report in ipairs(reported(run, "group")) do
    groups[at] = report.group
  end
  return ranks.of_other_kinds(plan, groups)
end

---The played ranks for which a test in the job's source comes out as it does for none that runs.
---@param run moonpool.FitRun
---@return integer[] ranks
---@return string? line The first one's test.
local function with_own_work(run)
  local list, found = {}, reported(run, "own_work")
  for at, report in ipairs(found) do
    list[at] = report.peer
  end
  return list, found[1] and text.one_line(("%s:%d"):format(found[1].filename:match("[^/]*$"), found[1].line))
end

---@param run moonpool.FitRun
---@param why string
local function give_up(run, why)
  run.fault = {
    reason = ("%s would take more than %d ranks to run, since %s"):format(run.label, ranks.MOST, why),
    advice = "--ranks runs those that you choose",
    shown = "",
  }
end

---Follows a launcher that had no plan for its layout.
---@param layout moonpool.FitMachines
---@param run moonpool.FitRun
---@param tried table<moonpool.RankPlan, boolean>
---@return boolean is_changed
local function follow_launchers(layout, run, tried)
  local is_planned = layout.is_launcher
  for _, launch in ipairs(reported(run, "launch")) do
    if launch.outcome == "unplanned" then
      lay_out(layout, launch.machines, launch.per_machine)
      layout.is_launcher = false
      if not tried[layout.plan] then
        tried[layout.plan] = true
        return true
      end
      run.fault = {
        reason = run.label .. " launches jobs of different sizes",
        advice = "Give fit one launcher's command at a time",
      }
      return false
    end
    is_planned = is_planned or launch.outcome == "planned"
  end
  if not is_planned then
    layout.count, layout.plan = 1, nil
  end
  return false
end

---@param plan moonpool.RankPlan
---@param run moonpool.FitRun
---@return string? why It has added ranks for that reason.
local function follow_ranks(plan, run)
  if plan.is_fixed or ranks.all_run(plan) then return nil end
  local needs = reported(run, "need")
  if needs[1] then
    local why = ("rank %d needs rank %d"):format(needs[1].rank, needs[1].peer)
    return ranks.widen(plan, needs) and why or give_up(run, why)
  end
  local others = of_other_kinds(run, plan)
  if others[1] and ranks.add(plan, others) then return ("rank %d is in other groups"):format(others[1]) end
  local singled_out, line = with_own_work(run)
  if not line then return nil end
  local why = ("%s singles out rank %d"):format(line, singled_out[1])
  return ranks.add(plan, singled_out) and why or give_up(run, why)
end

---Starts again for as long as a run shows that it had the wrong ranks.
---@param what moonpool.FitJob
---@param capacity_bytes integer
---@param label string
---@return moonpool.FitRun
function machines.run(what, capacity_bytes, label)
  local layout, tried = {}, {}
  for key, value in pairs(what.machines) do
    layout[key] = value -- With --largest, another trial may have another.
  end
  ---@cast layout moonpool.FitMachines
  what.machines = layout
  while true do
    what.devices = layout.devices
    local run = job.run(what, capacity_bytes, label)
    local refusal = reported(run, "refused")[1]
    local is_changed = not refusal and follow_launchers(layout, run, tried)
    local why = not refusal and not is_changed and layout.plan and follow_ranks(layout.plan, run)
    if refusal then
      run.fault = {
        reason = ("%s ran %s, which would reach other hosts"):format(label, refusal.program),
        advice = "Give fit --nnodes N, and a script for srun or the command of one rank",
      }
    end
    if not is_changed and not why then
      local places = layout.plan and ranks.places(layout.plan) or {}
      for _, process in ipairs(run.processes) do
        process.place = places[process.last.rank]
      end
      return run
    end
    if why then terminal.say(("%s; starting again with %s"):format(why, ranks.named(layout.plan.running))) end
    run:close()
  end
end

---Which machine a process is on, and how many ranks of that machine it stands for, itself among them.
---@param process moonpool.FitProcess
---@return moonpool.RankPlace
function machines.place_of(process)
  return process.place or { machine = process.last.machine or 0, stands_for = 1 }
end

---@param plan moonpool.RankPlan
---@param run moonpool.FitRun
---@return string?
local function unseen_kinds(plan, run)
  local kinds, has_second = {}, plan.per_machine == 1
  for _, need in ipairs(reported(run, "need")) do
    kinds[1] = kinds[1] or ("rank %d, which exchanges data with rank %d"):format(need.peer, need.rank)
  end
  local other = of_other_kinds(run, plan)[1]
  kinds[#kinds + 1] = other and ("rank %d, which is in other groups"):format(other)
  local singled_out, line = with_own_work(run)
  kinds[#kinds + 1] = line and ("rank %d, which %s singles out"):format(singled_out[1], line)
  for _, rank in ipairs(plan.running) do
    has_second = has_second or rank % plan.per_machine > 0
  end
  kinds[#kinds + 1] = not has_second and "any rank but a machine's first" or nil
  return kinds[1] and table.concat(kinds, ", or ")
end

function machines.gather(trial, run)
  local layout, elastic, world_size, started = trial.what.machines, reported(run, "elastic")[1], 1, {}
  local plan = layout.plan
  for at, process in ipairs(run.processes) do
    world_size, started[at] = math.max(world_size, process.last.world_size or 1), process.last.rank or 0
  end
  trial.ranks = {
    world_size = plan and ranks.world_size(plan) or world_size,
    running = plan and plan.running or ranks.union(started),
    are_played = plan ~= nil and not ranks.all_run(plan),
    unseen = plan and unseen_kinds(plan, run),
    most_machines = elastic and not layout.given.machines and elastic.most_machines or nil,
  }
end

function machines.clause(trial)
  local seen = trial.ranks
  local gap = seen.unseen and ", and fit did not see " .. seen.unseen or ""
  return seen.are_played and ("; %s stood for the rest%s"):format(ranks.named(seen.running), gap) or nil
end

function machines.notes(trial)
  local seen, layout, list = trial.ranks, trial.what.machines, {}
  if seen.most_machines then
    list[1] = ("It may have up to %d machines, and was judged on its fewest."):format(seen.most_machines)
  end
  if layout.given.ranks and not layout.plan then
    list[#list + 1] = "--ranks had no effect, since the job has no launcher that fit knows, and no --nnodes."
  elseif seen.are_played and not layout.given.ranks then
    list[#list + 1] =
      "If a package or a value that is computed late gives a rank work of its own, name it with --ranks."
  end
  return list
end

function machines.add_json(trial, object)
  local seen = trial.ranks
  object.world_size, object.machines = seen.world_size, trial.what.machines.count
  object.ranks_run, object.ranks_unseen = seen.running, seen.unseen or json.null
end

return machines

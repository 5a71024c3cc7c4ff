-- Any bytes are refused with a message, or give a snapshot on which everything works.

local demand = require("moonpool.replay.demand")
local encode = require("moonpool.snapshot.encode")
local failure = require("moonpool.failure")
local file = require("moonpool.snapshot.file")
local json = require("moonpool.json")
local kinds = require("moonpool.snapshot.kinds")
local model = require("moonpool.snapshot.model")
local reports = require("moonpool.report")
local trim = require("moonpool.snapshot.trim")

local function use(bytes)
  local snap = model.from_tree(file.decode(bytes), "fuzz")
  for _, report in pairs(reports) do
    report(snap)
  end
  local d = require("moonpool.why.diagnosis").of(snap)
  require("cjson").decode(json.indented(require("moonpool.report.why").data(d)))
  snap:events():by_site()
  for _, block in ipairs(snap:blocks():first(2)) do
    snap:former_tenants(block)
  end
  kinds.restore(snap.tree)
  local again = model.from_tree(file.decode(encode.pickle(snap.tree)), "again")
  assert(again:segments():sum() == snap:segments():sum() and #again:events() == #snap:events())
  trim.to_last(again.tree, 1)
  trim.to_device(again.tree, 0)
  json.compact(again.tree)
  demand.of(snap)
end

local function explain(problem)
  return failure.message(problem) and problem or debug.traceback(tostring(problem))
end

return function(bytes)
  local ok, problem = xpcall(use, explain, bytes)
  assert(ok or failure.message(problem), problem)
end

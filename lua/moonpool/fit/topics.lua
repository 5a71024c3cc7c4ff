-- The parts of an answer beside the verdict, in the order in which they are shown.

---@class moonpool.FitTopic
---@field gather (fun(trial: moonpool.Trial, run: moonpool.FitRun))? Takes what it needs while the run's folder exists.
---@field clause (fun(trial: moonpool.Trial): string?)? Continues the verdict's own sentence.
---@field opening (fun(trial: moonpool.Trial): string?)? Sentences that follow it.
---@field section (fun(trial: moonpool.Trial, width: integer?): string?)? Such as a table.
---@field notes (fun(trial: moonpool.Trial): string[])? What is left in doubt.
---@field add_json (fun(trial: moonpool.Trial, object: table))?

---@type moonpool.FitTopic[]
return {
  require("moonpool.fit.coverage"),
  require("moonpool.fit.machines"),
  require("moonpool.fit.sharing").topic,
  require("moonpool.fit.changes"),
  require("moonpool.fit.plot").topic,
}

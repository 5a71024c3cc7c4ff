-- The known mistakes, in the order in which their changes are offered. A new one is a file beside this one, a line in
-- the list below, and a case in spec/lua/why/mistakes_spec.lua.

---A mistake is its sign, what its change takes out of the job, and its words. The change is offered only if it is
---enough, which plan.lua judges.
---@class moonpool.Mistake
---@field change string Its name in JSON, and that of its file.
---@field sign fun(d: moonpool.Diagnosis): any Nil or false if the job has not made it. Anything else is `found` below.
---@field saves fun(at: moonpool.Kinds, found: any, degree: number): number The bytes that go from one moment of a step.
---@field words fun(saved: string, found: any, degree: number): string What to do. `saved` is a size, as text.
---@field degrees number[]? How far the change can be taken. The first that is enough is offered.
---@field unless string? An earlier change that, where it is offered, makes this one needless.
---@field is_final boolean? Where its sign shows, no later mistake is looked for.

---@type moonpool.Mistake[]
return {
  require("moonpool.why.mistakes.leak"),
  require("moonpool.why.mistakes.shorter_batch"),
  require("moonpool.why.mistakes.smaller_batch"),
  require("moonpool.why.mistakes.checkpointing"),
  require("moonpool.why.mistakes.zero_grad"),
  require("moonpool.why.mistakes.fused_optimizer"),
  require("moonpool.why.mistakes.smaller_optimizer"),
  require("moonpool.why.mistakes.bucket_views"),
  require("moonpool.why.mistakes.sharding"),
  require("moonpool.why.mistakes.smaller_weights"),
  require("moonpool.why.mistakes.free_tensors"),
}

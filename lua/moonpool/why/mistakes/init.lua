-- The known mistakes, from the cheapest to mend to the dearest. A new one is a file beside this one, a line in the list
-- below, and a case in bindings/python/tests/census/mistakes/test_known.py.
-- `make bench-cures` holds its figure to a rerun.

---A mistake is its sign, its edit of the job's trace, and its words. plan.lua judges whether it is worth telling.
---
---A sign gives nothing if the job has not made the mistake, and otherwise a table, which is `found` below. It may have
---`degrees`, a list of how far the change can be taken, from the mildest; `is_rough`; `is_certain`, if it is told
---whatever it saves; `is_final`, if nothing else is told beside it; `growing_bytes`, which are held and would go on
---growing; and `experiment`, the words for _fake/fit/experiments.py, with which `fit` measures a change that is rough.
---@class moonpool.Mistake
---@field change string Its name in JSON, and that of its file.
---@field degree string? The name in JSON of how far it is taken.
---@field sign fun(job: moonpool.Job): table|false|nil
---@field edit fun(edit: moonpool.Edit, job: moonpool.Job, found: any, degree: any) The least that the change does.
---@field at_best (fun(edit: moonpool.Edit, job: moonpool.Job, found: any))? What it may do beyond that.
---@field words fun(job: moonpool.Job, found: any, degree: any): string
---@field hint (fun(facts: moonpool.Facts, call: moonpool.CallFacts): any)? For an OOM's message, which has no trace.
---@field is_rough boolean? The edit cannot be held to a real run, so no figure is given.
---@field is_fault boolean? The job gains nothing by it, so it comes first even if more is needed.
---@field is_for_training boolean?
---@field is_made_last boolean? Its edit copies blocks, and so follows those that resize them.
---@field unless string? An earlier change whose sign makes this one needless.

---@type moonpool.Mistake[]
return {
  require("moonpool.why.mistakes.traceback"),
  require("moonpool.why.mistakes.no_grad"),
  require("moonpool.why.mistakes.old_models"),
  require("moonpool.why.mistakes.leak"),
  require("moonpool.why.mistakes.retained_graph"),
  require("moonpool.why.mistakes.unused_gradients"),
  require("moonpool.why.mistakes.summed_losses"),
  require("moonpool.why.mistakes.loaded_copy"),
  require("moonpool.why.mistakes.train_mode"),
  require("moonpool.why.mistakes.old_outputs"),
  require("moonpool.why.mistakes.zero_grad"),
  require("moonpool.why.mistakes.bucket_views"),
  require("moonpool.why.mistakes.fused_attention"),
  require("moonpool.why.mistakes.smaller_weights"),
  require("moonpool.why.mistakes.chunked_loss"),
  require("moonpool.why.mistakes.fused_optimizer"),
  require("moonpool.why.mistakes.shorter_batch"),
  require("moonpool.why.mistakes.smaller_eval_batch"),
  require("moonpool.why.mistakes.tiling"),
  require("moonpool.why.mistakes.large_tensor"),
  require("moonpool.why.mistakes.checkpointing"),
  require("moonpool.why.mistakes.smaller_batch"),
  require("moonpool.why.mistakes.kv_cache"),
  require("moonpool.why.mistakes.idle_models"),
  require("moonpool.why.mistakes.free_tensors"),
  require("moonpool.why.mistakes.mixed_precision"),
  require("moonpool.why.mistakes.smaller_optimizer"),
  require("moonpool.why.mistakes.shorter_inputs"),
  require("moonpool.why.mistakes.sharding"),
}

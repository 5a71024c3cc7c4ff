-- The rules by which the OOM message names a cause: diagnosis.h, holdings.h and steps.h in core/history. In a job's
-- states C supplies this module; elsewhere this file finds it.

---@alias moonpool.Parts table<string, integer> Bytes, by the names in PARTS. They add up to what is reserved.
---@alias moonpool.Releasable fun(segment: moonpool.Segment, block: moonpool.Block): integer
---@alias moonpool.Cause "live"|"fragmentation"|"other_streams"|"pending"|"private_pools"|"foreign"|"limit"

---@alias moonpool.JobPart "other"|"forward"|"backward"|"optimizer"|"optimizer_state"|"communication"|"loading"
---@alias moonpool.StepRecord {step: integer, floor: integer, peak: integer, swing: integer}

---@class moonpool.Trend
---@field pattern "first_step"|"steady"|"growth"|"spike"
---@field first_step integer
---@field growth integer How far the floor between steps has risen since `first_step`.
---@field swing integer What this step wants above its floor.
---@field earlier_swing integer The most that an earlier one did.

---A limit or a capacity that is nil has no bound.
---@class moonpool.Refusal
---@field size integer?
---@field free integer?
---@field limit number?
---@field capacity number?
---@field update_need integer?
---@field step_need integer? The most that the whole step would have had live on the device, if that is known.

---@class moonpool.Verdict
---@field cause moonpool.Cause
---@field largest_idle_bytes integer Of the causes whose bytes were there but could not be used.
---@field shortfall integer
---@field foreign integer

---@class moonpool.OomRules
---@field PARTS string[]
---@field split_up fun(all: moonpool.Segment[], stream: integer, pool: integer, f: moonpool.Releasable): moonpool.Parts
---@field diagnose fun(parts: moonpool.Parts, refusal: moonpool.Refusal, trend: moonpool.Trend?): moonpool.Verdict
---@field KINDS table<string, string> Each kind's label.
---@field origin fun(frames: any): moonpool.JobPart, boolean And whether it is within the backward pass.
---@field undeclared_kind fun(origin: moonpool.JobPart, birth: string, in_private_pool: boolean): string
---@field trend fun(records: moonpool.StepRecord[], need: integer, once: integer, later: integer): moonpool.Trend
local oom_rules = require("moonpool.native").oom_rules

return oom_rules

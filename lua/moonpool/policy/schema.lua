-- The hooks, their questions and their answers. Validation, editor annotations and docs/hooks.md come from here.

---A name, a LuaCATS type, and a sentence.
---@alias moonpool.schema.Field [string, string, string]

---@class moonpool.schema.Struct
---@field name string
---@field doc string
---@field extends string[]?
---@field fields moonpool.schema.Field[]

---@class moonpool.schema.Hook
---@field name string
---@field parameters [string, string][]
---@field answer string? An observer has none.
---@field doc string

local schema = { API = 1 }

---@type moonpool.schema.Hook[]
schema.hooks = {
  {
    name = "round",
    parameters = { { "request", "Request" } },
    answer = "integer",
    doc = "How large is the block for this request? A multiple of 512 bytes, and at least the request. "
      .. "The answer is remembered. If no layer answers, it is the next multiple of 512.",
  },
  {
    name = "split",
    parameters = { { "request", "RoundedRequest" } },
    answer = "Split",
    doc = "Which idle blocks may the request take, and when is the rest split off? A field that is left out passes to "
      .. "the next layer. The answer is remembered. If no layer answers, any block will do and any rest is split off.",
  },
  {
    name = "grow",
    parameters = { { "miss", "Miss" } },
    answer = "Growth",
    doc = "Nothing cached fits: what now? It is asked again after each remedy of `oom`. An answer with `page` passes "
      .. "to the next layer if the miss is `plain`. If no layer answers, it is the smallest plain segment.",
  },
  {
    name = "gc_target",
    parameters = { { "why", "Occasion" } },
    answer = "number",
    doc = "How many idle bytes go back to the driver now? It is asked on a miss, before `grow`, and at each step. "
      .. "If no layer answers, none.",
  },
  {
    name = "gc",
    parameters = { { "idle", "Idle[]" }, { "why", "Collection" } },
    answer = "Victims",
    doc = "Which of these idle segments and pages go, and in what order? They come oldest first. The victims are "
      .. "released until the target is met. If no layer answers, the oldest go first.",
  },
  {
    name = "oom",
    parameters = { { "oom", "Oom" } },
    answer = "RemedyName|Remedy",
    doc = "The device or the limit refused: what next? The core applies the remedy, searches the cache, tries to grow, "
      .. "and asks again, at most 16 times. If no layer answers: release, host, release, fail.",
  },
  {
    name = "give",
    parameters = { { "ask", "Ask" } },
    answer = '"trim"|"refuse"|Gift',
    doc = 'Another job on this card is short: what does it get? "trim" gives `bytes` of the idle memory. It runs on a '
      .. "thread of moonpool's, and never in a capture. Nothing is given if that could not be enough, even with what "
      .. "other jobs have. If no layer answers, it is refused.",
  },
}

---@type moonpool.schema.Hook[]
schema.observers = {
  { name = "on_start", parameters = { { "run", "Run" } }, doc = "The policy has taken charge." },
  { name = "on_step", parameters = { { "run", "Run" } }, doc = "The program has finished a step." },
  {
    name = "on_tick",
    parameters = { { "tick", "Tick" } },
    doc = "This layer's `tick` seconds have passed. It runs on a thread of moonpool's, and never in a replay.",
  },
  { name = "on_phase", parameters = { { "run", "Run" } }, doc = "The program has named its phase." },
  {
    name = "on_watermark",
    parameters = { { "level", "Level" } },
    doc = "A device's reserved memory has passed this layer's `watermark` for the first time.",
  },
  {
    name = "on_spill",
    parameters = { { "spill", "Spill" } },
    doc = "The remedy `spill` has served a request. A policy that has this observer keeps its `headroom` from the "
      .. "start, and hears at the device's first miss if there can be no host pages.",
  },
  { name = "on_oom", parameters = { { "oom", "Failure" } }, doc = "A request is about to fail for want of memory." },
  {
    name = "on_exit",
    parameters = { { "run", "Run" } },
    doc = "The process is exiting, or the policy is being replaced.",
  },
}

---@type moonpool.schema.Hook[]
schema.functions = table.move(schema.observers, 1, #schema.observers, #schema.hooks + 1, { unpack(schema.hooks) })

---@type [string, string][]
schema.remedies = {
  { "retry", "Nothing, so that `grow` can ask for less." },
  { "wait", "Waits for pending frees, until `bytes` of them are idle or `timeout_ms` has passed." },
  { "borrow", "Takes other streams' idle memory now. The request's stream waits for theirs; the thread does not." },
  { "collect", "Asks `gc` for victims worth `bytes`, and releases them; later, if that would wait past `timeout_ms`." },
  {
    "release",
    "Waits for all pending frees, and releases all idle segments and pages. It raises `num_alloc_retries`.",
  },
  { "host", "Asks the program to drop `bytes` of its own caches, and under Python collects garbage once." },
  { "spill", "Serves the request from what the device has beyond `headroom`, and from host pages for the rest." },
  { "ask", "Asks the other jobs on the card for what is missing, and goes on doing so for `timeout_ms`." },
  { "fail", "Gives the caller an out-of-memory error." },
}

---@type moonpool.schema.Field[]
schema.settings = {
  { "api", "integer?", "The version of these hooks that the file is written for. It is 1, the default." },
  { "name", "string?", "A name for people, and for `replaces`." },
  {
    "replaces",
    "string[]?",
    "The names of other layers, which are then left out. Those that come with `default` are `default.oom_observer` and "
      .. "`default.memory_monitor`. Of two layers that replace each other, the later stays.",
  },
  { "use", "Policy[]?", "The layers that are asked after this one, each from `mp.use`." },
  {
    "reports",
    "table<string, fun(snapshot: Snapshot): string>?",
    "For each file name, what makes its text in a dump.",
  },
  { "mistakes", "OwnMistake[]?", "Mistakes for `why` to know, beside its own. The policy's snapshots carry them." },
  { "tick", "number?", "The seconds between calls of `on_tick`: at least 0.01, and by default 1." },
  { "watermark", "number?", "The fraction of the card at which `on_watermark` is called. By default 0.9." },
  { "max_pending", "number?", "A request first waits until no more bytes than this are pending on its device." },
  {
    "host_budget",
    "number?",
    "The bound on each device's host pages. By default, this rank's share of half the host memory that is free at the "
      .. "first need.",
  },
  {
    "headroom",
    "number?",
    "The bytes of each device that are left free for CUDA, unless a request would otherwise fail. By default none; "
      .. "under a policy that spills, 32 MiB for each whole GiB of the device, up to 512 MiB.",
  },
  {
    "host_gc",
    "boolean?",
    "False keeps the `host` remedy from running Python's `gc.collect()`. While a job spills, most of those are put off "
      .. "until a request would fail.",
  },
  {
    "ask_wait",
    "number?",
    "If it is set, a request or a wake that is about to fail asks the other jobs on the card, for up to this many "
      .. "seconds.",
  },
  { "metrics_only", "boolean?", "True calls its observers only while the program has a metrics function." },
  { "oversize", "number?", "The size from which blocks and segments count in the `oversize_*` statistics." },
}

---@type moonpool.schema.Struct[]
schema.structs = {
  {
    name = "Request",
    doc = "What the caller asked for.",
    fields = {
      { "size", "integer", "The bytes asked for." },
      { "device", "integer", "The device's number." },
      { "stream", "integer", "The stream's handle; 0 is the default stream." },
      { "pool", "integer", "The private pool's number, or 0." },
      { "phase", "string?", "What the program has said that it is doing." },
      { "tag", "string?", "What the thread has said that its requests are for." },
    },
  },
  {
    name = "RoundedRequest",
    doc = "A request, after `round`.",
    extends = { "Request" },
    fields = {
      { "rounded", "integer", "The size of its block." },
      { "small", "boolean", "Whether that is at most 1 MiB. Small and large blocks never share a segment." },
    },
  },
  {
    name = "Memory",
    doc = "A device's memory at one moment, in bytes.",
    fields = {
      { "device", "integer", "The device's number." },
      { "capacity", "integer", "All that the device has." },
      { "limit", "integer?", "The bound on `reserved`, if there is one." },
      { "reserved", "integer", "Held on the device: without host pages, or regions that are asleep." },
      { "live", "integer", "Asked for and not yet freed." },
      { "host_live", "integer", "The bytes of live and pending blocks that lie in host pages." },
      { "asleep_live", "integer", "Those in regions that are asleep." },
      { "pending", "integer", "Freed, but waiting for other streams." },
      { "idle", "integer", "Cached, and ready for reuse." },
      { "releasable", "integer", "The part of `idle` that could go back to the driver now." },
      {
        "peak_live",
        "integer",
        "The most that has been in live or pending blocks. The program's resets do not touch it.",
      },
      { "step_peak", "integer", "The same, since the last step." },
      { "allocated", "integer", "All blocks ever handed out." },
      { "allocations", "integer", "Their number." },
      { "stitched", "integer", "All stitches ever made." },
      { "borrows", "integer", "The number of requests that have turned to other streams' idle memory." },
      { "phase", "string?", "What the program has said that it is doing." },
    },
  },
  {
    name = "Miss",
    doc = "A request that nothing cached fits.",
    extends = { "RoundedRequest", "Memory" },
    fields = {
      { "attempt", "integer", "How often growth has been refused for it: 0 at first." },
      { "plain", "boolean", "Whether only a plain segment will do." },
      { "open_end", "integer", "The stream's idle bytes that new pages would follow." },
      { "borrowable", "integer", "Other streams' idle bytes that could serve it." },
      { "usable", "integer", "The card less what others hold: the reserved bytes and the free ones." },
    },
  },
  {
    name = "Occasion",
    doc = "A moment at which garbage may be collected.",
    extends = { "Memory" },
    fields = {
      { "reason", '"miss"|"step"|"oom"|"trim"', "What led here. Only `gc` sees the last two." },
      { "request", "RoundedRequest?", "The request that is waiting, if any." },
    },
  },
  {
    name = "Collection",
    doc = "A collection that is under way.",
    extends = { "Occasion" },
    fields = { { "target", "integer", "The bytes to release." } },
  },
  {
    name = "Idle",
    doc = "A wholly idle plain segment, in no pool that is still retained; or a run of idle pages, of which only as "
      .. "many go as the target needs.",
    fields = {
      { "address", "integer", "Where it begins." },
      { "size", "integer", "Its bytes." },
      { "age", "integer", "The device's allocations of its kind, small or large, since it became idle." },
      { "stream", "integer", "The stream that it belongs to." },
      { "pool", "integer", "The released pool that it belongs to, or 0." },
      { "small", "boolean", "Whether it serves small blocks." },
      { "mapped", "boolean", "Whether it is pages." },
      { "settled", "boolean", "Whether the GPU is known to have finished with it, so that it can go without a wait." },
    },
  },
  {
    name = "Oom",
    doc = "A refused growth. `attempt` starts at 1.",
    extends = { "Miss" },
    fields = {
      { "refused_by", '"device"|"limit"', "Who refused." },
      { "needed", "integer", "The new bytes that were refused." },
      { "free", "integer", "The bytes that the driver says are free." },
      { "shortfall", "integer", "The bytes to release for those to fit." },
      { "room", "integer", "What a request could have if all pending and idle bytes were recovered." },
      {
        "capturing",
        "boolean",
        "Whether a graph capture may be open. Then nothing is waited for, borrowed or released.",
      },
      { "tried", "Tried", "The remedies so far." },
    },
  },
  {
    name = "Tried",
    doc = "How often each remedy has been applied for this request.",
    fields = {
      { "retry", "integer", "Plain retries." },
      { "wait", "integer", "Waits for pending frees." },
      { "borrow", "integer", "Loans from other streams." },
      { "collect", "integer", "Collections." },
      { "release", "integer", "Releases of the whole cache." },
      { "host", "integer", "Appeals to the program." },
      { "spill", "integer", "Spills that did not serve it." },
      { "ask", "integer", "Asks of other jobs." },
    },
  },
  {
    name = "Ask",
    doc = "What another job asks for, and this job's memory on that card.",
    extends = { "Memory" },
    fields = {
      { "bytes", "integer", "What it lacks." },
      { "pid", "integer", "Its process id." },
      { "asker", "string?", "The first 63 bytes of its run's name, if it was given one." },
      { "waited", "number", "The seconds for which it has been short." },
      { "offered", "Offer[]", "Up to 16 regions that this program has offered, and that are awake." },
      { "clock", "number", "Seconds on a clock that never goes back." },
    },
  },
  {
    name = "Offer",
    doc = "A region that the program will not use until it wakes it.",
    fields = { { "name", "string", "Its name." }, { "size", "integer", "Its bytes on the card." } },
  },
  {
    name = "Run",
    doc = "The job, as an observer finds it.",
    fields = {
      { "run_name", "string", "Its name." },
      { "rank", "integer", "This process's rank." },
      { "world_size", "integer", "The number of ranks." },
      { "step", "integer", "The steps finished so far." },
      { "phase", "string?", "What the program has said that it is doing." },
      { "devices", "integer[]", "The devices in use." },
      { "clock", "number", "Seconds on a clock that never goes back." },
    },
  },
  {
    name = "Tick",
    doc = "The job, as time passes.",
    extends = { "Run" },
    fields = {
      {
        "peaks",
        "table<integer, integer>",
        "By device, the most live and pending bytes since the layer's last tick.",
      },
    },
  },
  { name = "Level", doc = "A device that is filling up.", extends = { "Run", "Memory" }, fields = {} },
  {
    name = "Spill",
    doc = "A request that has got host pages.",
    extends = { "Run", "Memory", "RoundedRequest" },
    fields = {
      { "spilled", "integer", "The bytes of its block that lie in them." },
      { "host_budget", "integer", "The bound on all of the device's." },
      { "site", "string", "Its call site." },
    },
  },
  {
    name = "Failure",
    doc = "A request that has run out of memory.",
    extends = { "Run", "Memory", "RoundedRequest" },
    fields = {
      { "free", "integer", "The bytes that the driver says are free." },
      { "message", "string", "The error that the caller will get, without the path of the dump." },
    },
  },
  {
    name = "Saving",
    doc = "The options of a snapshot's `save` and `dump`.",
    fields = {
      { "overwrite", "boolean?", "Replace files that exist, here and at `remote`." },
      { "device", "integer?", "Keep only this device." },
      { "max_entries", "integer?", "Keep only this many of each trace's last entries." },
      { "after_step", "integer?", "Keep only what came after this step." },
      { "reports", "string[]?", "For `dump`: the reports to write. By default all." },
      { "remote", "string?", "A name for the folder to upload to." },
      { "timeout_s", "number?", "The longest that one upload may take. By default 100." },
      {
        "urgent",
        "boolean?",
        "Go first, and never be dropped. In an observer, the job then waits for the snapshot's file.",
      },
      {
        "when",
        "string?",
        '`"soon"` is like `urgent`, but the job does not wait. `"exit"` keeps it until the job ends, unless a later '
          .. "snapshot has a `when`.",
      },
      {
        "latest",
        "boolean?",
        "For `dump`: remove its files, here and at `remote`, once a later dump with this option has been written.",
      },
      {
        "interval_s",
        "number?",
        "With `latest`: the least time from its reports and upload to those of the next such dump. By default 0.",
      },
    },
  },
  {
    name = "Split",
    doc = "The answer of `split`. `math.huge` is allowed.",
    fields = {
      { "max_block", "number?", "The largest idle block to take. If the best fit is larger, the request is a miss." },
      { "min_remainder", "number?", "The smallest rest that is split off. A smaller one stays with the block." },
      { "plain", "boolean?", "Serve it only from plain segments, as a buffer that is shared or registered needs." },
      {
        "place",
        '"device"|"host"?',
        "Where it lies. It gets the device if it is plain, in a private pool or a capture, or over the budget.",
      },
    },
  },
  {
    name = "Growth",
    doc = "The answer of `grow`: either `segment` or `page`. Sizes are rounded up to what the driver allows. With "
      .. "`stitch` or `borrow`, a mapped hole above `max_block` is used before new pages are.",
    fields = {
      { "segment", "number?", "The size of a plain segment: at least `rounded`." },
      { "page", "number?", "The size of each new page. The last one is shorter if `unit` leaves less." },
      { "unit", "number?", "What the new pages add up to a multiple of. By default `page`." },
      { "stitch", "number|false?", "First stitch together holes that have at least this many bytes in whole pages." },
      { "remember", "number?", "The bound on the bytes of all stitches. By default 32 times `reserved`." },
      {
        "borrow",
        "boolean?",
        "First share the idle memory that has settled among the streams. Until an answer says otherwise, that is then "
          .. "done before `grow` is asked, and whenever a stream has freed nearly all that it holds.",
      },
      {
        "apart",
        "boolean?",
        "Put the new pages in a range of the stream's own, and from now on search shared memory more closely. Both "
          .. "leave fewer holes, at the price of time and stitches.",
      },
    },
  },
  {
    name = "Victims",
    doc = "The answer of `gc`: a list of entries of `idle`.",
    fields = {
      { "[integer]", "Idle", "The victims, in order." },
      { "all", "boolean?", "Release every one of them, even past the target." },
    },
  },
  {
    name = "Remedy",
    doc = "The long form of the answer of `oom`.",
    fields = {
      { "remedy", "RemedyName", "What to do." },
      { "bytes", "number?", 'How much is enough. By default `rounded` for "wait", and `shortfall` for the others.' },
      {
        "timeout_ms",
        "number?",
        'The longest to wait: by default 1000 for "wait", 0 for "ask", and no limit for "collect".',
      },
    },
  },
  {
    name = "Gift",
    doc = "The long form of the answer of `give`.",
    fields = {
      { "trim", "number?", "The idle bytes to release. `math.huge` is all of them." },
      { "sleep", "(string|string[])?", "The regions to put to sleep. One that is not in `offered` stays awake." },
    },
  },
  {
    name = "OwnMistake",
    doc = "An entry of `mistakes`. Its blocks match each of `stack`, `tag` and `kind` that it has. It needs one.",
    fields = {
      { "change", "string", "Its name in JSON." },
      { "advice", "string", "What to do, as a sentence." },
      { "stack", "string?", "Text that a frame of the block's stack has, in either case." },
      { "tag", "string?", "The block's tag." },
      { "kind", "string?", "The block's kind, such as `activations`." },
      { "keeps", "number?", "The share of their bytes that stays after the change. Without it, no saving is given." },
    },
  },
  {
    name = "Option",
    doc = "The long form of an entry of `mp.options`.",
    fields = {
      { "type", '"number"|"integer"|"size"|"boolean"|"string"|"name"?', "By default, that of `default`." },
      { "default", "any", "The value if none is given. Without one, that is nil." },
      { "min", "number?", "The least value allowed." },
      { "max", "number?", "The greatest value allowed." },
    },
  },
}

---The types of each struct's fields by name, inherited ones included.
---@type table<string, table<string, string>>
schema.fields = {}
for _, struct in ipairs(schema.structs) do
  local fields = {}
  for _, parent in ipairs(struct.extends or {}) do
    for name, kind in pairs(schema.fields[parent]) do
      fields[name] = kind
    end
  end
  for _, field in ipairs(struct.fields) do
    fields[field[1]] = field[2]
  end
  schema.fields[struct.name] = fields
end

return schema

-- The services of the C core. In a policy's own state the core supplies this module; elsewhere this file stands in.

---@alias moonpool.LiveStack {key: number, size: integer, count: integer, frames: table?, site: string?}

---The flags of core/alloc/policy/file_writer.h, and whether the job waits for the file.
---@alias moonpool.Sending table<"urgent"|"supersedes"|"at_exit"|"waits", boolean?>

---@class moonpool.Core
---@field guard fun(instructions: number, extra_bytes: number, f: function, ...): boolean, any, any, any, any
---@field log fun(line: string)
---@field getenv fun(name: string): string?
---@field environment table<string, string>? Replaces the process's.
---@field set_limit fun(bytes: number, fraction: number, device: integer?)
---@field forget fun()
---@field count_fault fun()
---@field out string? Replaces MOONPOOL_OUT.
---@field folder string What a relative `out` is under.
---@field replaces boolean Another policy is in charge as this one loads.
---@field run fun(): table<string, any>
---@field run_folder fun(): string? The one that the program has set.
---@field wants_metrics fun(): boolean
---@field next_sequence fun(): integer
---@field stats fun(device: integer): table
---@field memory fun(device: integer): table
---@field live_stacks fun(device: integer, known: table, on_host: boolean): moonpool.LiveStack[]
---@field snapshot fun(for_shipped_layer: boolean): userdata
---@field close_snapshot fun(handle: userdata)
---@field submit fun(task: string, handle: userdata?, how: moonpool.Sending): boolean
---@field trim fun(bytes: number, device: integer?)
---@field set_history fun(max_entries: number, max_bytes: number, stacks: integer)
---@field change_region fun(order_and_name: string)
---@field metrics fun(json: string)
---@field shipped table<string, string> The sources of the shipped policies.
local core = setmetatable({}, {
  __index = function()
    error("this works only in a policy that moonpool loads; in a spec, give the policy to moonpool.spec", 0)
  end,
})

return core

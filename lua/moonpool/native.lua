-- Finds the tools' Lua module for a luajit that runs specs, and describes it. The moonpool program has it built in.

---An allocator on a fake GPU of its own. A method that can fail gives nil, a message and the error's name.
---@class moonpool.Machine
---@field close fun(self)
---@field load fun(self, policy: string, source: string?, env: string[]?, out: string?): boolean?, string?, string?
---@field take_log fun(self): string[]
---@field describe fun(self): string
---@field alloc fun(self, device: integer, size: number, stream: integer): integer?, string?, string?
---@field free fun(self, address: integer): boolean?, string?, string?
---@field record_stream fun(self, address: integer, device: integer, stream: integer): boolean?, string?, string?
---@field empty_cache fun(self, device: integer): boolean?, string?, string?
---@field step fun(self): boolean?, string?, string?
---@field set_limit fun(self, device: integer, bytes: number): boolean?, string?, string?
---@field set_limit_fraction fun(self, device: integer, fraction: number): boolean?, string?, string?
---@field set_reclaim fun(self, reclaim: fun(bytes: integer, device: integer)?): boolean?, string?, string?
---@field set_phase fun(self, phase: string?): boolean?, string?, string?
---@field set_tag fun(self, tag: string?): boolean?, string?, string?
---@field set_max_split fun(self, bytes: integer): boolean?, string?, string?
---@field require_plain fun(self, required: boolean): boolean?, string?, string?
---@field enable_peer fun(self, device: integer, peer: integer): boolean?, string?, string?
---@field pool_retain fun(self, device: integer, pool: integer): boolean?, string?, string?
---@field pool_release fun(self, device: integer, pool: integer): boolean?, string?, string?
---@field pool_configure fun(self, device: integer, pool: integer, no_split?, lend_on_oom?, mapped?): boolean?
---@field pool_empty fun(self, device: integer, pool: integer): boolean?, string?, string?
---@field route_begin fun(self, device: integer, pool: integer, stream: integer?): boolean?, string?, string?
---@field route_end fun(self, device: integer, pool: integer): boolean?, string?, string?
---@field capture_begin fun(self, device: integer): boolean?, string?, string?
---@field capture_end fun(self, device: integer): boolean?, string?, string?
---@field reset_peak_stats fun(self, device: integer): boolean?, string?, string?
---@field reset_accumulated_stats fun(self, device: integer): boolean?, string?, string?
---@field region_begin fun(self, name: string?): boolean?, string?, string?
---@field region_end fun(self): boolean?, string?, string?
---@field sleep fun(self, name: string, keep: boolean): boolean?, string?, string?
---@field wake fun(self, name: string): boolean?, string?, string?
---@field declare_shared fun(self, address: integer): boolean?, string?, string?
---@field check fun(self): boolean?, string?, string?
---@field stats fun(self, device: integer): table
---@field pending_bytes fun(self, device: integer, stream: integer): integer
---@field copy fun(self, device: integer, with_events: boolean?): table
---@field save_snapshot fun(self, path: string): boolean?, string?, string?
---@field pass_time fun(self, seconds: number): number Ticks if that is due by then. Gives the seconds to the next tick.
---@field finish fun(self) As at the end of a process.
---@field await_files fun(self)
---@field log_metrics fun(self) Sends metrics to the log.
---@field launch fun(self, device: integer, stream: integer, address: integer, size: integer)
---@field set_lag fun(self, device: integer, stream: integer, launches: integer)
---@field stall fun(self, device: integer, stream: integer, stalled: boolean)
---@field destroy_stream fun(self, device: integer, stream: integer)
---@field stream_begin_capture fun(self, device: integer, stream: integer)
---@field stream_end_capture fun(self, device: integer, stream: integer): boolean
---@field launch_graph fun(self, device: integer, stream: integer)
---@field delay_queries fun(self, late_bits: integer)
---@field share fun(self, address: integer)
---@field write fun(self, address: integer, bytes: string)
---@field read fun(self, address: integer, size: integer): string
---@field offer fun(self, name: string, keep: boolean): boolean?, string?
---@field ask fun(self, device: integer, bytes: integer, run_name: string?, waited_s: number?): integer
---@field set_neighbour fun(self, device: integer, live: integer, idle: integer, peak_s: number, refuses: boolean?)
---@field neighbour fun(self): table<string, number>
---@field set_foreign fun(self, device: integer, bytes: integer)
---@field fail fun(self, call: string, error: string, skip: integer, times: number)
---@field read_fake fun(self, device: integer): table
---@field take_violation fun(self): string?

---@class moonpool.MachineOptions
---@field devices integer
---@field capacity number
---@field host_memory number?
---@field no_host_pages boolean?
---@field lag integer?
---@field granularity integer?
---@field no_mapping boolean?
---@field old_driver boolean?

---A file's unpacked bytes. What is wrong with them is raised as a string. `head` uses none of them up.
---@class moonpool.Reader
---@field head fun(self): string
---@field text fun(self, progress: fun(fraction: number)?): string
---@field unpickle fun(self, progress: fun(fraction: number)?, kinds: table): any
---@field close fun(self)

---A job that takes all its processes with it, when it ends, is stopped or is closed, or when this program ends.
---@class moonpool.KeptJob
---`wait` gives its status, or -1 if it was stopped, once no process is left; and what it has printed meanwhile.
---@field wait fun(self, seconds: number): integer?, string
---@field keeper_id fun(self): integer The process above all of the job's.
---@field stop fun(self)
---@field close fun(self) Removes its folder too.

---The call at which a thread has stopped. Its arguments count from 1.
---@class moonpool.Tracee
---@field int fun(at: integer): integer
---@field address fun(at: integer): integer
---@field set fun(at: integer, value: integer) For the length of the call.
---@field read fun(address: integer, size: integer?): string? With no size, up to a zero.
---@field write fun(address: integer, bytes: string): boolean
---@field push fun(bytes: string): integer Puts them and a zero below its stack, and gives their address.
---@field patch fun(address: integer, bytes: string) Writes up to 16 once the call has succeeded.
---@field seek fun(offset: integer, result: integer) The call only moves its file's offset, and gives that result.

---They run in the tracer, which is a fork of this process.
---@class moonpool.TraceHandlers
---@field attached fun(job: integer, let_go_of_errors: fun())
---@field call fun(thread: integer, name: string, tracee: moonpool.Tracee): integer? A result, in place of the kernel's.
---@field started fun(thread: integer, parent: integer)
---@field ended fun(thread: integer, status: integer) Before its parent hears of it.
---@field finished fun() No process is left.

---An integer result is 0, or a negative errno. Links are not followed.
---@class moonpool.Disk
---@field type fun(path: string): "file"|"folder"|"link"|"disk"|"other"|nil, integer?
---@field status fun(path: string): {mode: integer, size: integer, seconds: integer, nanoseconds: integer}?
---@field read_link fun(path: string): string?
---@field list fun(folder: string): table<string, string> Each name's inode and type, as getdents64 has them.
---@field copy fun(from: string, to: string, is_empty: boolean?): integer
---@field make_folder fun(path: string, mode: integer): integer
---@field hard_link fun(from: string, to: string, follows: boolean?): integer
---@field rename fun(from: string, to: string): integer
---@field remove fun(path: string): integer
---@field remove_tree fun(folder: string)
---@field touch fun(path: string, seconds: integer?, nanoseconds: integer?): integer
---@field check_writable fun(path: string): integer
---@field hold fun(path: string): integer A descriptor, which stays open.
---@field free_bytes fun(path: string): number?
---@field O_NOFOLLOW integer
---@field O_TMPFILE integer

---@class moonpool.Native
---@field read_file fun(path: string): moonpool.Reader
---@field read_bytes fun(bytes: string): moonpool.Reader
---@field assets table<string, string>
---@field machine fun(options: moonpool.MachineOptions): moonpool.Machine
---@field files table
---@field pickle table
---@field program_path fun(): string
---@field environment fun(): string[] Each is NAME=VALUE.
---@field exec fun(words: string[], variables: table): string Returns only why not.
---@field search_paths fun(): string, string What package.path and package.cpath would be under luajit.
---@field can_write_in fun(folder: string): boolean?, string?
---@field make_folder fun(prefix: string): string?, string? A new and private one.
---@field start_job fun(words: string[], variables: table, folder: string): moonpool.KeptJob?, string?
---@field trace fun(handlers: moonpool.TraceHandlers): boolean, string? This process, and all that it starts.
---@field is_traced fun(): boolean
---@field TRACER_NAME string
---@field disk moonpool.Disk
---@field process_id fun(): integer
---@field signal fun(process: integer, number: integer)
---@field received_bytes fun(): table<integer, {bytes: number, port: integer, peer_port: integer}> TCP, by inode.
---@field shipped fun(): table<string, string>
---@field now fun(): number In seconds.
---@field is_terminal fun(descriptor: integer): boolean
---@field terminal_width fun(descriptor: integer): integer?
---@field write fun(bytes: string) To standard output. Like `flush`, it ends the program if output has been lost.
---@field flush fun()
---@field sleep fun(seconds: number)
---@field interruptible fun(f: function): boolean, any As pcall, but Ctrl-C is the error "interrupted".
---@field open_editor fun(history_path: string): boolean
---@field read_line fun(prompt: string, complete: fun(line: string): string, string?): string|false|nil
---@field find_jobs fun(): integer[]?, string?
---@field socket_folder fun(): string?, string? Makes it, as a job would.
---@field ask_job fun(pid: integer, command: string, arguments: string, timeout_s: number): string?, string?
---@field version string

if not rawget(_G, "jit") then error("moonpool needs LuaJIT: run specs with `moonpool spec`", 0) end

local folder = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local places = {
  (os.getenv("MOONPOOL_LIBRARY") or folder .. "/../../../../lib/"):match("^(.-)[^/]*$"), -- beside it, or installed
  folder .. "/../../build/lib/", -- in the source tree
}
local problems = {}
for _, place in ipairs(places) do
  local open, problem = package.loadlib(place .. "moonpool/native.so", "luaopen_moonpool_native")
  if open then
    ---@type moonpool.Native
    local native = open()
    return native
  end
  problems[#problems + 1] = problem
end
error("cannot load moonpool's native module: " .. table.concat(problems, "; "), 0)

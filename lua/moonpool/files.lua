-- Files, their encodings, and programs. In a job's states C supplies this module; elsewhere this file finds it.

---`write` packs a file whose name ends in .gz.
---@class moonpool.Files
---@field write fun(path: string, bytes: string, overwrite: boolean, temporary: string, no_sync: any): boolean, string?
---@field append fun(path: string, bytes: string): boolean, string?
---@field make_folder_for fun(path: string): boolean, string?
---@field exists fun(path: string): boolean
---@field is_special fun(path: string): boolean It exists, as a link, a folder, a pipe or a device.
---@field has_visible_file fun(folder: string): boolean
---@field current_folder fun(): string
---@field random_number fun(): integer
---@field run fun(words: string[], timeout_s: number): integer?, string Its status and errors, or nil and the cause.
---@field to_utf8 fun(bytes: string, encoding: string, unit_bytes: integer): string, integer? See vm/encoding.h.
local files = require("moonpool.native").files

return files

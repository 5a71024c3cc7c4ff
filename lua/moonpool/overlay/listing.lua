-- Answers getdents64 for a folder whose names lie in both trees. The descriptor's offset tells where a reader is.

local buffer = require("string.buffer")
local errno = require("moonpool.overlay.errno")
local is_merged = require("moonpool.overlay.view").is_merged
local pack = require("moonpool.overlay.pack")

local listing = {}

local FIRST_OFFSET, AT_END, HEADER_BYTES, FOLDER = 2 ^ 30, 2 ^ 31 - 2, 19, "\1\0\0\0\0\0\0\0\4"

---The readers that are part of the way through, by offset. Each goes on with the names that it began with.
---@type table<integer, {path: string, names: string[], facts: table<string, string>, at: integer}>
local readers, last_offset = {}, FIRST_OFFSET

---@param thread integer
---@param descriptor integer
---@return number?
local function offset_of(thread, descriptor)
  local file = io.open(("/proc/%d/fdinfo/%d"):format(thread, descriptor), "rb")
  if not file then return nil end
  local line = file:read("*l")
  file:close()
  return line and tonumber(line:match("%d+"))
end

---@param view moonpool.OverlayView
---@param folder moonpool.OverlayEntry
---@param thread integer
---@param tracee moonpool.Tracee
---@return integer? result
function listing.answer(view, folder, thread, tracee)
  if folder.type ~= "folder" or not is_merged(folder) then return nil end
  local offset = offset_of(thread, tracee.int(1))
  if offset == AT_END then return 0 end
  local reader = readers[offset or 0]
  if offset == 0 then
    reader = { path = folder.path, names = { ".", ".." }, facts = view:list(folder), at = 1 }
    for name in pairs(reader.facts) do
      reader.names[#reader.names + 1] = name
    end
  elseif not reader or reader.path ~= folder.path then
    return nil -- The kernel began this one.
  end

  local records, room, next_offset = buffer.new(), tracee.int(3), last_offset + 1
  while reader.names[reader.at] do
    local name = reader.names[reader.at]
    local facts, size = reader.facts[name] or FOLDER, math.ceil((HEADER_BYTES + #name + 1) / 8) * 8
    if #records + size > room then break end
    records:put(facts:sub(1, 8), pack(next_offset, 8), pack(size, 2), facts:sub(9), name)
    records:put(("\0"):rep(size - HEADER_BYTES - #name))
    reader.at = reader.at + 1
  end
  local size = #records
  if size == 0 then return errno.EINVAL end
  if not tracee.write(tracee.address(2), records:get()) then return errno.EFAULT end
  readers[offset or 0] = nil
  if reader.names[reader.at] then
    readers[next_offset], last_offset = reader, next_offset
  end
  tracee.seek(readers[next_offset] and next_offset or AT_END, size)
  return nil
end

return listing

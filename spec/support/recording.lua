-- Snapshots in PyTorch's form, written by hand. Sizes are in MiB.

local encode = require("moonpool.snapshot.encode")
local kinds = require("moonpool.snapshot.kinds")
local shell = require("spec.support.shell")

local recording = {}

local MiB = 2 ^ 20
local STATES = { live = "active_allocated", pending = "active_pending_free", idle = "inactive" }

-- Innermost first, each as "file:line name".
function recording.frames(...)
  local frames = {}
  for index, frame in ipairs({ ... }) do
    local filename, line, name = frame:match("^(.-):(%d+) (.*)$")
    frames[index] = { filename = filename, line = tonumber(line), name = name }
  end
  return frames
end

-- Each block is { state, MiB, frames }. `more` overrides the segment's keys.
function recording.segment(at, blocks, more)
  local segment = { device = 0, address = 2 ^ 40 + at * MiB, stream = 0, blocks = {} }
  for index, block in ipairs(blocks) do
    segment.blocks[index] = { state = STATES[block[1]], size = block[2] * MiB, frames = block[3] }
    segment.blocks[index].requested_size = (block.requested or block[2]) * MiB
  end
  for key, value in pairs(more or {}) do
    segment[key] = value
  end
  return segment
end

function recording.event(action, at, size, frames, stream)
  return { action = action, addr = 2 ^ 40 + at * MiB, size = size * MiB, stream = stream or 0, frames = frames }
end

function recording.oom(size, free)
  return { action = "oom", size = size * MiB, stream = 0, device_free = free * MiB }
end

function recording.write(path, segments, trace, more)
  local tree = more or {}
  tree.segments, tree.device_traces = segments, { trace or {} }
  kinds.restore(tree)
  return shell.write(path, encode.for_path(tree, path))
end

return recording

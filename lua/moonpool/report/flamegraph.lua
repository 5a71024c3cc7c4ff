-- The two flame graphs, of each device at the last OOM, or else at the snapshot. They show without their script too.

local assets = require("moonpool.report.assets")
local buffer = require("string.buffer")
local markup = require("moonpool.report.markup")
local size = require("moonpool.size")
local stacks = require("moonpool.snapshot.stacks")

local flamegraph = {}

local WIDTH, MARGIN, TOP, ROW, CHARACTER = 1200, 12, 64, 19, 6.7
local LEAST_SHARE, DEEPEST = 1e-5, 60

---@class moonpool.Flame
---@field name string
---@field class string
---@field size integer
---@field children moonpool.Flame[]
---@field by_name table<string, moonpool.Flame>

---@param parent moonpool.Flame
---@param name string
---@param class string
---@param bytes integer
---@return moonpool.Flame
local function grow(parent, name, class, bytes)
  if not parent.by_name[name] then
    parent.by_name[name] = { name = name, class = class, size = 0, children = {}, by_name = {} }
    table.insert(parent.children, parent.by_name[name])
  end
  parent.by_name[name].size = parent.by_name[name].size + bytes
  return parent.by_name[name]
end

---@param parent moonpool.Flame
---@param block moonpool.Block
---@param pool integer
---@param folded table<table, moonpool.Fold[]>
local function add_block(parent, block, pool, folded)
  local node = grow(parent, block.state, block.state, block.size)
  if pool ~= 0 then node = grow(node, ("private pool %.0f"):format(pool), "group", block.size) end
  if block.state == "idle" then return end
  if block.size > block.requested then grow(node, "rounding", "rounding", block.size - block.requested) end
  local key = block.frames or folded
  folded[key] = folded[key] or stacks.fold(block.frames)
  local folds = folded[key]
  if #folds <= 1 and not (folds[1] and folds[1].own) then
    grow(node, stacks.site(block.frames), "library", block.requested)
    return
  end
  for at = math.min(#folds, DEEPEST), 1, -1 do
    local fold = folds[at]
    local class = fold.own and "own" or fold.folded and "folded" or "library"
    node = grow(node, fold.folded and "(" .. fold.text .. ")" or fold.text, class, block.requested)
  end
end

---@param snap moonpool.Snapshot
---@param d moonpool.Diagnosis
---@param by_segment boolean
---@return moonpool.Flame root
---@return string when
local function tree_of(snap, d, by_segment)
  local root, folded = { name = "reserved", class = "group", size = 0, children = {}, by_name = {} }, {}
  local devices = snap:devices()
  local at_oom = d.request and d.index < d.events
  for _, device in ipairs(devices) do
    for _, segment in ipairs(at_oom and device == d.device and d.segments or snap:segments_of(device)) do
      local node = #devices > 1 and grow(root, "device " .. device, "group", segment.size) or root
      root.size = root.size + segment.size
      if by_segment then
        node = grow(node, "stream " .. size.hex(segment.stream), "group", segment.size)
        node = grow(node, "segment " .. size.hex(segment.address), "group", segment.size)
      end
      for _, block in ipairs(segment.blocks) do
        add_block(node, block, segment.pool, folded)
      end
    end
  end
  return root, snap:trace(d.device):column("action")[d.index] == "oom" and "at the OOM" or "at the snapshot"
end

---@param name string
---@param width number
---@return string
local function shorten(name, width)
  local room = math.floor((width - 6) / CHARACTER)
  if room < 3 then return "" end
  return #name <= room and name or name:sub(1, room - 1):gsub("[\194-\244][\128-\191]*$", "") .. "…"
end

---@param out string.buffer
---@param node moonpool.Flame
---@param offset integer The bytes to its left.
---@param depth integer
---@param total integer
---@return integer deepest
local function draw(out, node, offset, depth, total)
  local scale = (WIDTH - 2 * MARGIN) / math.max(total, 1)
  local x, y, width = MARGIN + offset * scale, TOP + depth * ROW, node.size * scale
  local share = 100 * node.size / math.max(total, 1)
  out:putf('<g class="%s" data-at="%.0f" data-size="%.0f" data-depth="%d"', node.class, offset, node.size, depth)
  local label = ("%s: %s"):format(node.name, size.format(node.size))
  out:putf(' data-name="%s"><title>%s, %.1f%%</title>', markup.escape(label), markup.escape(label), share)
  out:putf('<rect x="%.2f" y="%d" width="%.2f" height="%d"/>', x, y, width, ROW - 1)
  out:putf('<text x="%.2f" y="%d">%s</text></g>\n', x + 3, y + 13, markup.escape(shorten(label, width)))
  table.sort(node.children, function(a, b)
    return a.size > b.size or a.size == b.size and a.name < b.name
  end)
  local deepest = depth
  for _, child in ipairs(node.children) do
    if child.size > total * LEAST_SHARE then deepest = math.max(deepest, draw(out, child, offset, depth + 1, total)) end
    offset = offset + child.size
  end
  return deepest
end

---@param snap moonpool.Snapshot
---@param d moonpool.Diagnosis
---@param title string
---@param by_segment boolean
---@return string
local function svg(snap, d, title, by_segment)
  local out, root, when = buffer.new(), tree_of(snap, d, by_segment)
  local depth = draw(out, root, 0, 0, root.size)
  return markup.fill(assets["flamegraph.svg"], {
    height = tostring(TOP + (depth + 1) * ROW + MARGIN),
    title = markup.escape(("%s, %s: %s"):format(title, when, markup.name(snap))),
    flames = out:tostring(),
    script = assets["flamegraph.js"],
  })
end

---@param snap moonpool.Snapshot
---@param d moonpool.Diagnosis
---@return string
function flamegraph.by_segment(snap, d)
  return svg(snap, d, "Memory by segment", true)
end

---@param snap moonpool.Snapshot
---@param d moonpool.Diagnosis
---@return string
function flamegraph.by_state(snap, d)
  return svg(snap, d, "Memory by state", false)
end

return flamegraph

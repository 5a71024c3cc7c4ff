// Segments and their blocks at one moment. They are laid end to end, the largest first, and wrapped like text, so that
// a byte has the same width everywhere and at every moment.

import {
  blocksAt,
  byId,
  canvas,
  describeMoment,
  element,
  formatSize,
  freshContext,
  showSites,
  stackColours,
  start,
} from "./page.js";

const [MARGIN, ROW, BAR, GAP, HEADING, ROWS] = [20, 24, 19, 4, 26, 16];
const [IDLE, PENDING, HOST] = ["#f1f3f6", "#e8a23c", "#6b21a8"];

let device;
/** What was drawn: rectangles, each with a block's number or -1, and a description. */
let shapes = [];

const slider = element("input", { id: "moment", type: "range", min: 0, ariaLabel: "Event" });
const magnifier = element("select", { id: "zoom", ariaLabel: "Zoom" });
const spacer = byId("plot").appendChild(element("div", {}));

/** Mapped stretches that touch are one segment. @param {number} moment */
function segmentsAt(moment) {
  const { address, requested } = device.blocks;
  const ids = blocksAt(device, moment).sort((a, b) => address[a] - address[b]);
  const segments = [];
  let next = 0;
  for (const extent of device.extents.filter(({ born, died }) => born <= moment && moment < died)) {
    const last = segments.at(-1);
    const end = last && last.address + last.size;
    const straddles = last?.ids.length && address[last.ids.at(-1)] + requested[last.ids.at(-1)] > end;
    const alike = last?.mapped && extent.mapped && last.stream === extent.stream && last.pool === extent.pool;
    if (end === extent.address && (alike || straddles)) last.size += extent.size;
    else segments.push({ ...extent, ids: [] });
    for (; next < ids.length && address[ids[next]] < extent.address + extent.size; next++) {
      if (address[ids[next]] >= segments.at(-1).address) segments.at(-1).ids.push(ids[next]);
    }
  }
  return segments.sort((a, b) => a.pool - b.pool || a.stream - b.stream || b.size - a.size || a.address - b.address);
}

const groupName = ({ pool, stream }) => `${pool ? `Private pool ${pool}, stream` : "Stream"} ${device.streams[stream]}`;

/** Gives the headings, and the height of it all. @param {number} moment @param {number} width */
function layOut(moment, width) {
  const { address, requested, died, pending, stack } = device.blocks;
  const scale = (width * ROWS * Number(magnifier.value)) / device.mostReserved;
  const headings = [];
  let [top, cursor] = [0, 0]; // The cursor runs on from row to row.
  const add = (from, length, shape) => {
    for (let at = from; at < from + length - 1e-6; at = (Math.floor(at / width + 1e-9) + 1) * width) {
      const row = Math.floor(at / width + 1e-9);
      const x = Math.max(0, at - row * width);
      shapes.push({ ...shape, x: MARGIN + x, y: top + row * ROW, width: Math.min(width - x, from + length - at) });
    }
  };
  shapes = [];
  for (const segment of segmentsAt(moment)) {
    if (headings.at(-1)?.name !== groupName(segment)) {
      [top, cursor] = [top + Math.ceil(cursor / width) * ROW + HEADING, 0];
      headings.push({ name: groupName(segment), y: top - 7, reserved: 0, used: 0 });
    }
    const length = Math.max(segment.size * scale, 2);
    if ((cursor % width) + length > width && length <= width / 8) cursor = Math.ceil(cursor / width) * width;
    const used = segment.ids.reduce((sum, id) => sum + requested[id], 0);
    const about = `Segment 0x${segment.address.toString(16)}: ${formatSize(used)} in use of ${formatSize(segment.size)}`;
    add(cursor, length, { id: -1, colour: IDLE, about });
    for (const id of segment.ids) {
      const colour = died[id] - pending[id] <= moment ? PENDING : `rgb(${stackColours[stack[id]]})`;
      const offset = ((address[id] - segment.address) / segment.size) * length;
      add(cursor + offset, Math.max((requested[id] / segment.size) * length, 0.7), { id, colour, about });
      const onHost = ((device.blocks.hostBytes.get(id) ?? 0) / segment.size) * length;
      const end = cursor + offset + (requested[id] / segment.size) * length;
      if (onHost) add(end - onHost, onHost, { id, colour: HOST, about: `${about}. Purple is in host memory.` });
    }
    headings.at(-1).reserved += segment.size;
    headings.at(-1).used += used;
    cursor += length + GAP;
  }
  return { headings, height: top + Math.ceil(cursor / width) * ROW + MARGIN };
}

function draw() {
  const moment = Number(slider.value);
  const { context, width, height } = freshContext();
  const layout = layOut(moment, Math.max(width - 2 * MARGIN, 1));
  spacer.style.height = `${Math.max(0, layout.height - height)}px`;
  const scrolled = byId("plot").scrollTop;
  context.translate(0, -scrolled);
  for (const { x, y, width: length, colour, id } of shapes) {
    if (y + BAR < scrolled || y > scrolled + height) continue;
    Object.assign(context, { fillStyle: colour }).fillRect(x, y, length, BAR);
    if (id < 0) Object.assign(context, { strokeStyle: "#aab4c0" }).strokeRect(x, y, length, BAR);
    if (id >= 0 && length > 4) Object.assign(context, { fillStyle: "#16202c33" }).fillRect(x + length - 1, y, 1, BAR);
  }
  context.fillStyle = "#16202c";
  for (const { name, y, reserved, used } of layout.headings) {
    context.fillText(`${name}: ${formatSize(used)} in use, ${formatSize(reserved - used)} idle`, MARGIN, y);
  }
  byId("status").textContent = describeMoment(device, moment);
}

/** @param {number} moment */
function goTo(moment) {
  slider.value = moment;
  showSites(device, Number(slider.value));
  draw();
}

function shapeAt(x, y) {
  const top = y + byId("plot").scrollTop;
  return shapes.findLast(
    (shape) => x >= shape.x - 1 && x <= shape.x + shape.width && top >= shape.y && top < shape.y + BAR,
  );
}

const jump = (id, text, moment) => element("button", { id, onclick: () => goTo(moment()) }, text);
const toOom = jump("oom", "OOM", () => device.ooms.at(-1)[0]);

magnifier.append(...[1, 4, 16, 64].map((times) => new Option(`${times}×`, times)));
magnifier.addEventListener("change", draw);
slider.addEventListener("input", () => goTo(slider.value));
byId("controls").append(
  slider,
  jump("peak", "Peak", () => device.peak),
  toOom,
  jump("end", "End", () => device.count),
  magnifier,
);
byId("plot").addEventListener("scroll", draw);
canvas.addEventListener("mousemove", (event) => {
  canvas.title = shapeAt(event.offsetX, event.offsetY)?.about ?? "";
});

start({
  draw,
  show(chosen) {
    device = chosen;
    device.mostReserved = device.reserved.reduce((most, bytes) => Math.max(most, bytes), 1);
    slider.max = device.count;
    toOom.hidden = device.ooms.length === 0;
    goTo(device.focus);
  },
  blockAt: (x, y) => shapeAt(x, y)?.id ?? -1,
});

// Allocations over time, stacked with the oldest lowest. Each column of pixels shows its busiest moment, so the cost of
// drawing goes by the screen's width and not by the trace's length.

import {
  blocksAt,
  byId,
  canvas,
  commas,
  describeMoment,
  element,
  formatSize,
  freshContext,
  showSites,
  stackColours,
  stackFound,
  start,
} from "./page.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [84, 16, 22, 26];
const [INK, FAINT, ALARM, HOST] = ["#16202c", "#5b6979", "#c62f2f", "#6b21a8"];

let device;
/** What is in sight: moments from x0 to x1, and bytes from y0 to y1. */
let view;
/** The last drawing: its size in pixels, the block at each, and the moment of each column. */
let picture;
/** Where a drag began. */
let anchor;

function wholeView() {
  let most = 1;
  for (let at = 0; at <= device.count; at++) most = Math.max(most, device.reserved[at], device.live[at]);
  for (const [at, size] of device.ooms) most = Math.max(most, Math.min(device.live[at] + size, 1.3 * most));
  return { x0: 0, x1: device.count + 1, y0: 0, y1: most * 1.03 };
}

/** @param {number} width */
function chooseMoments(width) {
  const [moments, tops] = [new Int32Array(width), new Float64Array(width)];
  const at = (x) => Math.min(device.count, Math.floor(view.x0 + (x / width) * (view.x1 - view.x0)));
  for (let x = 0; x < width; x++) {
    moments[x] = at(x);
    for (let moment = at(x), end = Math.max(moment + 1, at(x + 1)); moment < end; moment++) {
      if (device.live[moment] > device.live[moments[x]]) moments[x] = moment;
      tops[x] = Math.max(tops[x], device.reserved[moment]);
    }
  }
  return { moments, tops };
}

/** @param {number} width @param {number} height */
function paint(width, height) {
  const { born, died, requested, stack, count } = device.blocks;
  const image = new ImageData(width, height);
  const [pixels, ids] = [new Uint32Array(image.data.buffer), new Int32Array(width * height).fill(-1)];
  const shades = [1, 0.93].map((shade) =>
    Uint32Array.from(stackColours, ([r, g, b]) => (255 << 24) | ((b * shade) << 16) | ((g * shade) << 8) | (r * shade)),
  );
  const { moments, tops } = chooseMoments(width);
  const [present, scale] = [new Int32Array(count), height / (view.y1 - view.y0)];
  for (let x = 0, next = 0, length = 0; x < width; x++) {
    while (next < count && born[next] <= moments[x]) present[length++] = next++;
    let [kept, bytes, row] = [0, -view.y0, 0];
    for (let at = 0; at < length; at++) {
      const id = present[at];
      if (died[id] <= moments[x]) continue;
      present[kept++] = id;
      bytes += requested[id];
      for (const top = Math.min(height, bytes * scale - 0.5); row < top; row++) {
        ids[(height - 1 - row) * width + x] = id;
        pixels[(height - 1 - row) * width + x] = shades[id % 2][stack[id]];
      }
    }
    length = kept;
  }
  return { image, ids, moments, tops, width, height };
}

/** Round values between two others. @param {number} from @param {number} to @param {boolean} binary */
function ticks(from, to, binary) {
  const rough = Math.max((to - from) / 7, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = binary ? 2 ** Math.ceil(Math.log2(rough)) : power * [1, 2, 5, 10].find((n) => n * power >= rough);
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => (first + at) * step);
}

function drawFrame(context, width, height) {
  const x = (moment) => LEFT + ((moment - view.x0) / (view.x1 - view.x0)) * width;
  const y = (bytes) => TOP + height - ((bytes - view.y0) / (view.y1 - view.y0)) * height;
  const label = (text, left, top, textAlign, fillStyle) =>
    Object.assign(context, { textAlign, fillStyle }).fillText(text, left, top);
  for (const bytes of ticks(view.y0, view.y1, true)) label(formatSize(bytes), LEFT - 8, y(bytes) + 4, "right", FAINT);
  for (const at of ticks(view.x0, view.x1, false)) label(commas(at), x(at), TOP + height + 17, "center", FAINT);
  label("event", LEFT - 24, TOP + height + 17, "right", FAINT);

  context.beginPath();
  context.rect(LEFT, 0, width + RIGHT, TOP + height);
  context.clip();
  let taken = -Infinity;
  for (const at of device.steps) {
    if (x(at) < taken + 44) continue;
    taken = x(at);
    Object.assign(context, { fillStyle: "#16202c55" }).fillRect(Math.round(taken), TOP - 4, 1, height + 4);
    label("step", taken, TOP - 8, "center", FAINT);
  }

  context.beginPath();
  picture.tops.forEach((bytes, column) => {
    context.lineTo(LEFT + (column / picture.width) * width, y(bytes));
  });
  Object.assign(context, { strokeStyle: INK, lineWidth: 1.5 }).stroke();
  context.fillStyle = INK;
  context.fillRect(LEFT + 8, TOP + 5, 22, 1.5);
  label("reserved", LEFT + 36, TOP + 10, "left", INK);

  if (device.blocks.hostBytes.size) {
    context.beginPath();
    picture.moments.forEach((moment, column) => {
      context.lineTo(LEFT + (column / picture.width) * width, y(device.host[moment]));
    });
    Object.assign(context, { strokeStyle: HOST, fillStyle: HOST, lineWidth: 2.5 }).stroke();
    context.fillRect(LEFT + 8, TOP + 21, 22, 2.5);
    label("in host memory", LEFT + 36, TOP + 26, "left", HOST);
  }

  for (const [at, size] of device.ooms.slice(-100)) {
    Object.assign(context, { fillStyle: ALARM }).fillRect(x(at) - 1, TOP - 4, 2, height + 4);
    context.fillRect(x(at) - 4, y(device.live[at] + size), 8, y(0) - y(size));
  }
  for (const [at, size] of device.ooms.slice(-1)) {
    const flip = x(at) > LEFT + width / 2;
    label(`OOM: ${formatSize(size)} asked for`, x(at) + (flip ? -8 : 8), TOP + 10, flip ? "right" : "left", ALARM);
  }
}

function showStatus() {
  const { blocks, focus } = device;
  const found = blocksAt(device, focus).filter((id) => stackFound[blocks.stack[id]]);
  const bytes = found.reduce((sum, id) => sum + blocks.requested[id], 0);
  byId("status").textContent = byId("search").value.trim()
    ? `${formatSize(bytes)} in ${commas(found.length)} matching block${found.length === 1 ? "" : "s"} at event ${commas(focus)}`
    : "Drag a box or scroll to zoom. Hover for a stack, and click to keep it.";
}

function draw() {
  const { context, width: outerWidth, height: outerHeight } = freshContext();
  const [width, height] = [Math.max(1, outerWidth - LEFT - RIGHT), Math.max(1, outerHeight - TOP - BOTTOM)];
  picture = paint(Math.ceil(width * devicePixelRatio), Math.ceil(height * devicePixelRatio));
  context.putImageData(picture.image, LEFT * devicePixelRatio, TOP * devicePixelRatio);
  drawFrame(context, width, height);
  canvas.dataset.view = JSON.stringify(view);
  showStatus();
}

/** The picture's column and row under the pointer, and the moment and bytes there. */
function locate(x, y) {
  const clamp = (value, limit) => Math.max(0, Math.min(limit - 1, Math.floor(value * devicePixelRatio)));
  const [column, row] = [clamp(x - LEFT, picture.width), clamp(y - TOP, picture.height)];
  const moment = view.x0 + (column / picture.width) * (view.x1 - view.x0);
  return { column, row, moment, bytes: view.y1 - (row / picture.height) * (view.y1 - view.y0) };
}

function zoomTo(wanted) {
  view = { ...wanted, x0: Math.max(0, wanted.x0), x1: Math.min(device.count + 1, Math.max(wanted.x1, wanted.x0 + 1)) };
  draw();
}

const box = document.body.appendChild(element("div", { hidden: true }));

canvas.addEventListener("pointerdown", (event) => {
  anchor = event;
  canvas.setPointerCapture(event.pointerId);
});

canvas.addEventListener("pointermove", (event) => {
  const { column } = locate(event.offsetX, event.offsetY);
  byId("status").textContent = describeMoment(device, picture.moments[column]);
  if (!anchor) return;
  const [left, top] = [Math.min(anchor.clientX, event.clientX), Math.min(anchor.clientY, event.clientY)];
  const [width, height] = [Math.abs(anchor.clientX - event.clientX), Math.abs(anchor.clientY - event.clientY)];
  box.hidden = false;
  box.style.cssText = `position: fixed; left: ${left}px; top: ${top}px; width: ${width}px; height: ${height}px;
    background: #3f7fbf33; outline: 1px solid ${INK}; pointer-events: none`;
});

canvas.addEventListener("pointerleave", showStatus);

// A drag that is nearly flat zooms in on time alone.
canvas.addEventListener("pointerup", (event) => {
  const from = anchor ?? event;
  [anchor, box.hidden] = [undefined, true];
  const [a, b] = [locate(from.offsetX, from.offsetY), locate(event.offsetX, event.offsetY)];
  if (Math.abs(a.column - b.column) < 6) return showSites(device, picture.moments[b.column]);
  const bytes = Math.abs(a.row - b.row) < 16 ? {} : { y0: Math.min(a.bytes, b.bytes), y1: Math.max(a.bytes, b.bytes) };
  zoomTo({ ...view, ...bytes, x0: Math.min(a.moment, b.moment), x1: Math.max(a.moment, b.moment) });
});

canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const [{ moment }, factor] = [locate(event.offsetX, event.offsetY), 1.002 ** event.deltaY];
  const shift = (event.deltaX / picture.width) * (view.x1 - view.x0);
  zoomTo({
    ...view,
    x0: moment + shift - (moment - view.x0) * factor,
    x1: moment + shift + (view.x1 - moment) * factor,
  });
});

byId("controls").append(element("button", { id: "reset", onclick: () => zoomTo(wholeView()) }, "Reset zoom"));

start({
  draw,
  show(chosen) {
    device = chosen;
    showSites(device, device.focus);
    zoomTo(wholeView());
  },
  blockAt(x, y) {
    const { column, row } = locate(x, y);
    return picture.ids[row * picture.width + column];
  },
});

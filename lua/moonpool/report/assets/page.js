// What both plots share: the data, the diagnosis on top, the search, and the panel that describes a block.
// Names from the snapshot only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const LISTED_SITES = 8;
const PART_COLOURS = {
  live: "#3f7fbf",
  rounding: "#9b7fc4",
  pending: "#e8a23c",
  split: "#d95f5f",
  other_streams: "#c4639f",
  private_pools: "#d9823f",
  releasable: "#7dbf8e",
  free: "#dfe5ec",
  foreign: "#77828f",
};

export const canvas = document.querySelector("canvas");
export const diagnosis = data.diagnosis;

/** @param {string} id */
export const byId = (id) => document.getElementById(id);

/** @param {string} tag @param {object} properties @param {...(Node|string)} children */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @param {number} number */
export const commas = (number) => Math.round(number).toLocaleString("en-US");

/** @param {number} bytes */
export function formatSize(bytes) {
  if (bytes < 1024) return `${Math.round(bytes)} B`;
  const [value, unit] = bytes < 2 ** 20 ? [bytes / 1024, "KiB"] : [bytes / 2 ** 20, "MiB"];
  return `${value < 100 ? Number(value.toFixed(1)) : commas(value)} ${unit}`;
}

/** Red, green and blue for a call site. Neighbours in the list of strings get hues far apart. @param {number} site */
function siteColour(site) {
  const hue = (205 + siteRanks.get(site) * 137.508) % 360;
  return [0, 8, 4].map((phase) => {
    const k = (phase + hue / 30) % 12;
    return Math.round(255 * (0.62 - 0.19 * Math.max(-1, Math.min(k - 3, 9 - k, 1))));
  });
}

/** @param {string} colour */
function swatch(colour) {
  const made = element("span", { className: "swatch" });
  made.style.background = colour;
  return made;
}

/** The sites in order of the bytes that they hold at the diagnosed moment, so that the largest differ most. */
const siteRanks = new Map();

/** For each stack: its colour, which is pale if the search leaves it out, and whether the search finds it. */
export const stackColours = [];
export const stackFound = [];

/** @param {string} words */
function search(words) {
  const wanted = words.trim().toLowerCase();
  const has = data.strings.map((string) => string.toLowerCase().includes(wanted));
  data.stacks.forEach(([site, ...folds], at) => {
    stackFound[at] =
      has[site] || folds.some(([label, , ...frames]) => has[label] || frames.some((frame) => has[frame]));
    stackColours[at] = stackFound[at] ? siteColour(site) : [208, 214, 222];
  });
}

/** Turns a device's differences into moments. A thing is there from `born` until just before `died`. */
function prepare(device) {
  const blocks = device.blocks;
  if (blocks.died) return device;
  blocks.count = blocks.born.length;
  blocks.died = new Int32Array(blocks.count);
  const [live, reserved] = [new Float64Array(device.count + 2), new Float64Array(device.count + 2)];
  for (let id = 0, born = 0; id < blocks.count; id++) {
    born += blocks.born[id];
    blocks.born[id] = born;
    blocks.died[id] = born + blocks.life[id];
    live[born] += blocks.requested[id];
    live[blocks.died[id]] -= blocks.requested[id];
  }
  const host = new Float64Array(device.count + 2);
  blocks.hostBytes = new Map(device.host);
  for (const [id, bytes] of blocks.hostBytes) {
    host[blocks.born[id]] += bytes;
    host[blocks.died[id]] -= bytes;
  }
  device.extents = device.extents.map(([address, size, born, died, stream, pool, mapped]) => {
    reserved[born] += size;
    reserved[died] -= size;
    return { address, size, born, died, stream, pool, mapped };
  });
  device.peak = 0;
  for (let moment = 1; moment <= device.count; moment++) {
    live[moment] += live[moment - 1];
    reserved[moment] += reserved[moment - 1];
    host[moment] += host[moment - 1];
    if (live[moment] > live[device.peak]) device.peak = moment;
  }
  device.focus = device.device === diagnosis.device ? diagnosis.index : device.peak;
  return Object.assign(device, { live, reserved, host });
}

/** The blocks that are there at a moment, the oldest first. @param {number} moment */
export function blocksAt({ blocks }, moment) {
  const ids = [];
  for (let id = 0; id < blocks.count && blocks.born[id] <= moment; id++) if (blocks.died[id] > moment) ids.push(id);
  return ids;
}

/** @param {number} moment */
export function describeMoment(device, moment) {
  const time = device.times[Math.floor(Math.max(moment - 1, 0) / device.stride)];
  const when = `event ${commas(moment)} of ${commas(device.count)}${time === undefined ? "" : `, ${(time / 1e6).toFixed(3)} s`}`;
  const host = device.host[moment] ? `, ${formatSize(device.host[moment])} in host memory` : "";
  return `${when}: ${formatSize(device.live[moment])} in use${host}, ${formatSize(device.reserved[moment])} reserved`;
}

/** Pairs of a site and its bytes, the largest first. @param {number} moment */
function sitesAt(device, moment) {
  const bytes = new Map();
  for (const id of blocksAt(device, moment)) {
    const site = data.stacks[device.blocks.stack[id]][0];
    bytes.set(site, (bytes.get(site) ?? 0) + device.blocks.requested[id]);
  }
  return [...bytes].sort((a, b) => b[1] - a[1]);
}

/** @param {number} moment */
export function showSites(device, moment) {
  const rows = sitesAt(device, moment)
    .slice(0, LISTED_SITES)
    .map(([site, bytes]) => {
      const [colour, name] = [`rgb(${siteColour(site)})`, data.strings[site]];
      const row = element("button", { className: "site" }, swatch(colour), element("b", {}, formatSize(bytes)), name);
      row.addEventListener("click", () => {
        byId("search").value = byId("search").value === name ? "" : name;
        byId("search").dispatchEvent(new Event("input"));
      });
      return row;
    });
  byId("sites").replaceChildren(element("h2", {}, `Call sites at event ${commas(moment)}`), ...rows);
}

/** @param {number[]} fold */
function foldElement([label, own, ...frames]) {
  const line = (text, more = "") => element("div", { className: `frame ${more}` }, text);
  if (frames.length === 0) return line(data.strings[label], own ? "own" : "");
  const title = `${frames.length} frame${frames.length > 1 ? "s" : ""} in ${data.strings[label]}`;
  return element("details", {}, element("summary", {}, title), ...frames.map((frame) => line(data.strings[frame])));
}

/** @param {number} id or -1 for none */
function showBlock(device, id) {
  if (id < 0) return byId("block").replaceChildren();
  const { blocks } = device;
  const [site, ...folds] = data.stacks[blocks.stack[id]];
  const from = blocks.born[id] ? `From event ${commas(blocks.born[id])}` : "From before the trace";
  const to = blocks.died[id] > device.count ? "its end" : `event ${commas(blocks.died[id])}`;
  const where = `at 0x${blocks.address[id].toString(16)}, stream ${device.streams[blocks.stream[id]]}`;
  const host = blocks.hostBytes.has(id) ? `, ${formatSize(blocks.hostBytes.get(id))} of it in host memory` : "";
  byId("block").replaceChildren(
    element("h2", {}, `A block of ${formatSize(blocks.requested[id])}${host}`),
    element("p", { className: "frame own" }, data.strings[site]),
    element("p", { className: "faint" }, `${from} to ${to}, ${where}`),
    ...folds.map(foldElement),
  );
}

function showDiagnosis() {
  byId("headline").textContent = diagnosis.headline;
  byId("verdict").textContent = [diagnosis.verdict, diagnosis.story].filter(Boolean).join(" ");
  for (const { name, label, bytes } of diagnosis.parts.filter((part) => part.bytes !== 0)) {
    const text = `${label} ${bytes === undefined ? "unknown" : formatSize(bytes)}`;
    const bar = element("span", { title: text });
    bar.style.cssText = `flex: ${bytes ?? 0}; background: ${PART_COLOURS[name]}`;
    byId("parts").append(bar);
    byId("legend").append(element("span", {}, swatch(PART_COLOURS[name]), text));
  }
  const notes = [
    ["What to do", diagnosis.advice],
    ["Live memory by kind", diagnosis.kinds.map(({ label, bytes }) => `${formatSize(bytes)} ${label}`)],
    ...diagnosis.owners.map(({ title, rows }) => [
      title,
      rows.map(([size, name, remark]) => `${size} ${name}, ${remark}`),
    ]),
    ["Unknown", diagnosis.unknown],
  ];
  for (const [title, sentences] of notes) {
    if (sentences.length) byId("notes").append(element("h2", {}, title), ...sentences.map((s) => element("p", {}, s)));
  }
}

/** Fits the canvas to its box, and gives a context whose unit is the CSS pixel. */
export function freshContext() {
  const { clientWidth: width, clientHeight: height } = byId("plot");
  Object.assign(canvas, { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  return { context, width, height };
}

/**
 * Runs a plot. A block is described while the pointer is on it, and a click keeps it there.
 * @param {{show: (device: object) => void, draw: () => void, blockAt: (x: number, y: number) => number}} plot
 */
export function start(plot) {
  const choice = byId("device");
  choice.append(...data.devices.map(({ device }) => new Option(`Device ${device}`, device)));
  choice.selectedIndex = Math.max(
    0,
    data.devices.findIndex(({ device }) => device === diagnosis.device),
  );
  const device = () => prepare(data.devices[choice.selectedIndex]);
  const ranked = [...sitesAt(device(), device().focus).map(([site]) => site), ...data.stacks.map(([site]) => site)];
  for (const site of ranked) if (!siteRanks.has(site)) siteRanks.set(site, siteRanks.size);

  let [kept, shown] = [-1, -1];
  const describe = (id) => {
    if (id !== shown) showBlock(device(), id);
    shown = id;
  };
  const under = (event) => plot.blockAt(event.offsetX, event.offsetY);
  canvas.addEventListener("mousemove", (event) => describe(kept < 0 ? under(event) : kept));
  canvas.addEventListener("click", (event) => {
    kept = under(event) === kept ? -1 : under(event);
    describe(under(event));
  });
  choice.addEventListener("change", () => {
    kept = -1;
    describe(-1);
    plot.show(device());
  });
  byId("search").addEventListener("input", () => {
    search(byId("search").value);
    plot.draw();
  });
  showDiagnosis();
  search("");
  plot.show(device());
  // A notebook's frame may get its size only after this has run, and then with no resize event.
  new ResizeObserver(([{ target }]) => {
    if (canvas.clientWidth !== target.clientWidth || canvas.clientHeight !== target.clientHeight) plot.draw();
  }).observe(byId("plot"), { box: "border-box" });
  document.body.dataset.readyMs = performance.now();
}

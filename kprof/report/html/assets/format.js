// Numbers as kprof/common/units.py writes them, and elements whose text is never markup.

function fixed(value, places) {
  // Python rounds an exact tie to even, and toFixed rounds it up.
  const isTie = (value * 2 ** (places + 1)) % 2 === 1;
  const below = Math.floor(value * 10 ** places);
  return (isTie && below % 2 === 0 ? below / 10 ** places : value).toFixed(places);
}

const digits = (value) => fixed(value, value < 9.995 ? 2 : value < 99.95 ? 1 : 0);
const whole = (number) => number.toLocaleString("en-US");
const plural = (number, one, many) => `${whole(number)} ${number === 1 ? one : many ?? `${one}s`}`;

function scaled(value, units) {
  let step = 0;
  for (; value >= 999.5 && step < units.length - 1; step++) value /= 1000;
  return `${digits(value)} ${units[step]}`;
}

function duration(ns) {
  if (ns == null) return "-";
  if (ns < 999.5) return ns ? `${fixed(ns, 0)} ns` : "0";
  if (ns < 999.5e9) return scaled(ns, ["ns", "us", "ms", "s"]);
  return ns < 6000e9 ? `${digits(ns / 60e9)} min` : `${digits(ns / 3600e9)} h`;
}

function size(bytes) {
  if (bytes == null) return "-";
  return bytes < 1000 ? `${bytes} B` : scaled(bytes, ["B", "kB", "MB", "GB", "TB", "PB"]);
}

function rate(value) {
  if (value < 0.001) return "<0.001";
  return value < 0.9995 ? value.toPrecision(3) : value < 99.95 ? digits(value) : whole(+fixed(value, 0));
}

function percent(share) {
  if (share == null) return "-";
  if (share > 0 && share < 0.0005) return "<0.1%";
  return `${fixed(share * 100, share < 9.9995 ? 1 : 0)}%`;
}

/** A time since the start, with enough digits to tell it from one `step` later. */
function moment(ns, step, reach = ns) {
  const power = reach >= 1e9 ? 9 : reach >= 1e6 ? 6 : reach >= 1e3 ? 3 : 0;
  const places = clamp(power - Math.floor(Math.log10(step) + 1e-9), 0, power);
  return `${(ns / 10 ** power).toFixed(places)} ${["ns", "us", "ms", "s"][power / 3]}`;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const byId = (id) => document.getElementById(id);
const callsText = (row) => (row.calls == null ? "" : whole(row.calls) + (row.unfinished ? "+" : ""));

function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

const KERNEL_HUES = [146, 84, 160, 118, 70];
const HUES = {
  region: [208, 194, 222, 200],
  for: KERNEL_HUES,
  reduce: KERNEL_HUES,
  scan: KERNEL_HUES,
  loop: [178],
  copy: [252, 264],
  fence: [4],
  compile: [42, 34],
  section: [318, 296],
  mark: [24],
};

/** Red, green and blue. The kind sets the hue, and the name a shade of it. */
function colourOf({ name, kind }) {
  const hues = Object.hasOwn(HUES, kind) ? HUES[kind] : null;
  if (!hues) return [165, 172, 183];
  let hash = 7;
  for (let i = 0; i < name.length; i++) hash = Math.imul(hash ^ name.charCodeAt(i), 16777619) >>> 0;
  const hue = hues[(hash >>> 4) % hues.length];
  const light = 0.62 + ((hash >>> 12) % 3) * 0.055;
  const reach = (hue > 60 && hue < 190 ? 0.42 : hue > 270 ? 0.5 : 0.72) * (1 - light);
  return [0, 8, 4].map((offset) => {
    const k = (offset + hue / 30) % 12;
    return Math.round(255 * (light - reach * clamp(Math.min(k - 3, 9 - k), -1, 1)));
  });
}

const paint = (row) => `background:rgb(${colourOf(row)})`;
const swatch = (row) => el("i", { class: "swatch", style: paint(row) });

function shareCell(share, row) {
  const fill = el("i", { style: `width:${clamp(share ?? 0, 0, 1) * 100}%;${paint(row)}` });
  return el("td", { class: "share" }, el("span", null, percent(share)), el("b", null, fill));
}

/** Pointing at a time shows it exactly. */
const timeCell = (ns) => el("td", { title: ns == null ? null : `${whole(ns)} ns` }, duration(ns));

function tableOf(headings, rows) {
  const head = el("tr", null, headings.map((text) => el("th", { scope: "col" }, text)));
  return el("table", null, el("thead", null, head), el("tbody", null, rows));
}

// Formatting numbers, choosing colours and building elements.
// The number formats must match kprof/common/units.py.

/** Like toFixed, but an exact tie is rounded to even, as Python does. */
function toFixedEven(value, decimals) {
  const isTie = (value * 2 ** (decimals + 1)) % 2 === 1;
  const roundedDown = Math.floor(value * 10 ** decimals);
  return (isTie && roundedDown % 2 === 0 ? roundedDown / 10 ** decimals : value).toFixed(decimals);
}

/** Three significant digits, for a value from 1 to 999. */
function threeDigits(value) {
  if (value < 9.995) return toFixedEven(value, 2);
  return toFixedEven(value, value < 99.95 ? 1 : 0);
}

const withCommas = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${withCommas(number)} ${noun}${number === 1 ? "" : "s"}`;

/** The value in the largest of `units` that suits it. Each unit is 1000 times the one before. */
function scaled(value, units) {
  let step = 0;
  for (; value >= 999.5 && step < units.length - 1; step++) value /= 1000;
  return `${threeDigits(value)} ${units[step]}`;
}

function duration(ns) {
  if (ns == null) return "-";
  if (ns < 0) return `-${duration(-ns)}`;
  if (ns < 999.5) return ns ? `${toFixedEven(ns, 0)} ns` : "0";
  if (ns < 999.5e9) return scaled(ns, ["ns", "us", "ms", "s"]);
  return ns < 6000e9 ? `${threeDigits(ns / 60e9)} min` : `${threeDigits(ns / 3600e9)} h`;
}

/** Nanoseconds without rounding, such as "83.612 us" or "1.5 s". */
function exactDuration(ns) {
  return ns ? timestamp(ns, 1).replace(/(\.\d*?)0+ /, "$1 ").replace(". ", " ") : "0";
}

function size(bytes) {
  if (bytes == null) return "-";
  return bytes < 1000 ? `${bytes} B` : scaled(bytes, ["B", "kB", "MB", "GB", "TB", "PB"]);
}

/** A rate such as GB/s, without its unit. */
function rate(value) {
  if (value < 0.001) return "<0.001";
  if (value < 0.9995) return value.toPrecision(3);
  return value < 99.95 ? threeDigits(value) : withCommas(Number(toFixedEven(value, 0)));
}

function percent(share) {
  if (share == null) return "-";
  if (share > 0 && share < 0.0005) return "<0.1%";
  return `${toFixedEven(share * 100, share > -0.9995 && share < 9.9995 ? 1 : 0)}%`;
}

/**
 * A time since the start of the run, with enough digits to tell it from one `stepNs` later.
 * The unit is the one that suits `largestNs`, so that all the labels of a ruler share a unit.
 */
function timestamp(ns, stepNs, largestNs = ns) {
  const exponent = [9, 6, 3].find((power) => largestNs >= 10 ** power) ?? 0;
  const decimals = clamp(exponent - Math.floor(Math.log10(stepNs) + 1e-9), 0, exponent);
  return `${(ns / 10 ** exponent).toFixed(decimals)} ${["ns", "us", "ms", "s"][exponent / 3]}`;
}

/** The number of finished calls, with a plus sign if some others did not finish. */
function callsText(row) {
  if (row.calls == null) return "";
  return withCommas(row.calls) + (row.unfinished ? "+" : "");
}

/** What a row is called in every view. A compilation's `name` is its function's, so it gets "compiling" first. */
function rowTitle({ name, kind }, text = name) {
  return (kind === "compile" && name !== "numba start-up" ? "compiling " : "") + (text || "(no name)");
}

const kindText = (kind) => (isKernel(kind) ? `kernel (${kind})` : kind);

/**
 * The items that match a query, whatever its case and spacing. Each of `textGetters` returns a text of an item,
 * the most telling first. The first text in which some items have the query as a phrase decides. Failing
 * that, an item matches if its last text has each of the query's words.
 */
function search(query, items, ...textGetters) {
  const normalised = (text) => text.toLowerCase().replace(/\s+/g, " ");
  const phrase = normalised(query).trim();
  if (!phrase) return items;
  const having = (parts, getText) =>
    items.filter((item) => {
      const text = normalised(getText(item));
      return parts.every((part) => text.includes(part));
    });
  for (const getText of textGetters) {
    const matches = having([phrase], getText);
    if (matches.length) return matches;
  }
  return having(phrase.split(" "), textGetters.at(-1));
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const byId = (id) => document.getElementById(id);

/**
 * Create an element. An attribute whose value is a function becomes an event listener. Null
 * attributes, and null or false children, are skipped. A string child is text and never markup, so
 * names from the profiled program are safe to pass.
 */
function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

// A number with its sign and its unit, as in kprof/common/cutting.py. A part of one reads as another number.
const NUMBER =
  /(0x[0-9a-f]+|[-+<~:]?[0-9]+(?:,[0-9]{3}|[.:][0-9]+)*(?:e[-+]?[0-9]+)?(?:%| (?:[num]?s|min|h|[kMGTP]?B(?:\/s)?|GFLOP\/s|[kMGTP])\b)?)/g;

/** At most the first `length` characters of a text, without a part of a number. */
function head(text, length) {
  for (const { 0: number, index } of text.slice(0, length + 60).matchAll(NUMBER)) {
    if (index < length && length < index + number.length) return text.slice(0, index);
  }
  return text.slice(0, length);
}

/** A text as nodes, with each number in a box that neither an ellipsis nor a line break divides. */
function withWholeNumbers(text) {
  return text.split(NUMBER).map((part, index) => (index % 2 ? el("span", { class: "number" }, part) : part));
}

// The hues, in degrees, that each kind of span can have.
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
const GREY = [165, 172, 183];

const isKernel = (kind) => HUES[kind] === KERNEL_HUES;

/** A row's colour as [red, green, blue]. Its kind gives the hues, and a hash of its name picks a shade. */
function colourOf({ name, kind }) {
  if (!Object.hasOwn(HUES, kind)) return GREY;
  const hues = HUES[kind];
  let hash = 7;
  for (let i = 0; i < name.length; i++) hash = Math.imul(hash ^ name.charCodeAt(i), 16777619) >>> 0;
  const hue = hues[(hash >>> 4) % hues.length];
  const lightness = 0.62 + ((hash >>> 12) % 3) * 0.055;
  let saturation = 0.72;
  if (hue > 60 && hue < 190) saturation = 0.42; // greens
  else if (hue > 270) saturation = 0.5; // magentas
  // The standard conversion from HSL to RGB.
  const amplitude = saturation * (1 - lightness);
  return [0, 8, 4].map((offset) => {
    const k = (offset + hue / 30) % 12;
    return Math.round(255 * (lightness - amplitude * clamp(Math.min(k - 3, 9 - k), -1, 1)));
  });
}

const backgroundStyle = (row) => `background:rgb(${colourOf(row)})`;
const swatch = (row) => el("i", { class: "swatch", style: backgroundStyle(row) });

/** A table cell with a percentage, and a bar in the colour of `row`. */
function shareCell(share, row) {
  const fill = el("i", { style: `width:${clamp(share ?? 0, 0, 1) * 100}%;${backgroundStyle(row)}` });
  return el("td", { class: "share" }, el("span", null, percent(share)), el("b", null, fill));
}

/** A table cell with a rounded duration, whose tooltip has the exact one. */
const timeCell = (ns) => el("td", { title: ns == null ? null : `${withCommas(ns)} ns` }, duration(ns));

/** A table with the given heading texts and `tr` elements. */
function tableOf(headings, rows) {
  const head = el("tr", null, headings.map((text) => el("th", { scope: "col" }, text)));
  return el("table", null, el("thead", null, head), el("tbody", null, rows));
}

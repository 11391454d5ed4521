// What the timeline and the memory plots share: a scale of time, its ruler, and levels of memory.

const RULER = 24;
const FONT = "11.5px system-ui, sans-serif";
const theme = {};

function readTheme() {
  const style = getComputedStyle(document.documentElement);
  for (const name of ["text", "dim", "line", "panel", "band", "accent", "memory"]) {
    theme[name] = style.getPropertyValue(`--${name}`);
  }
}

/** The times from `from` to `to`, laid between two places on a canvas. */
class Scale {
  constructor(from, to, left, right) {
    Object.assign(this, { from, to, left, right, perNs: (right - left) / (to - from) });
  }

  x(ns) {
    return this.left + (ns - this.from) * this.perNs;
  }

  time(x) {
    return this.from + (x - this.left) / this.perNs;
  }

  ticks() {
    const least = Math.max(Math.min(100, (this.right - this.left) / 3) / this.perNs, 1);
    const power = 10 ** Math.floor(Math.log10(least));
    const step = [1, 2, 5, 10].map((factor) => factor * power).find((one) => one >= least);
    const times = [];
    for (let ns = Math.ceil(this.from / step) * step; ns <= this.to; ns += step) times.push(ns);
    return { step, times };
  }
}

/** Clear a canvas, and return a context that draws in CSS pixels at the screen's sharpness. */
function penFor(canvas, height) {
  canvas.style.height = `${height}px`;
  const ratio = devicePixelRatio;
  const [across, down] = [canvas.clientWidth, height].map((length) => Math.round(length * ratio));
  if (canvas.width !== across || canvas.height !== down) [canvas.width, canvas.height] = [across, down];
  const pen = canvas.getContext("2d");
  pen.setTransform(ratio, 0, 0, ratio, 0, 0);
  pen.clearRect(0, 0, canvas.clientWidth + 1, height + 1);
  Object.assign(pen, { font: FONT, textBaseline: "middle", imageSmoothingEnabled: false });
  return pen;
}

function drawGrid(pen, scale, height) {
  pen.fillStyle = theme.line;
  for (const ns of scale.ticks().times) pen.fillRect(Math.round(scale.x(ns)), 0, 1, height);
}

function drawRuler(pen, scale, height) {
  drawGrid(pen, scale, height);
  const { step, times } = scale.ticks();
  pen.fillStyle = theme.dim;
  for (const ns of times) {
    const text = ns ? moment(ns, step, scale.to) : "0";
    if (scale.x(ns) + 5 + pen.measureText(text).width < scale.right) {
      pen.fillText(text, scale.x(ns) + 5, RULER / 2 + 1);
    }
  }
}

/** Each pixel shows the highest level that it covers, so no peak is lost between two. */
function drawLevels(pen, scale, { levels, step_ns: step }, top, height) {
  const highest = Math.max(...levels, 1);
  const place = (x) => clamp(Math.floor(scale.time(x) / step), 0, levels.length - 1);
  const outline = new Path2D();
  let last = null;
  for (let x = scale.left; x < scale.right; x++) {
    let level = 0;
    for (let i = place(x), stop = place(x + 1); i <= stop; i++) level = Math.max(level, levels[i]);
    const y = top + height * (1 - level / highest);
    if (y === last) continue;
    outline.lineTo(x, last ?? y);
    outline.lineTo(x, (last = y));
  }
  outline.lineTo(scale.right, last);
  pen.strokeStyle = pen.fillStyle = theme.memory;
  pen.stroke(outline);
  outline.lineTo(scale.right, top + height);
  outline.lineTo(scale.left, top + height);
  pen.globalAlpha = 0.25;
  pen.fill(outline);
  Object.assign(pen, { globalAlpha: 1, fillStyle: theme.dim, textAlign: "right" });
  pen.fillText(size(highest), scale.left - 6, top + 3);
  pen.fillText("0", scale.left - 6, top + height - 3);
  pen.textAlign = "left";
}

const widths = new Map();

/** Measuring text is slow, and one frame's texts are mostly those of the frame before. */
function widthOf(pen, text) {
  const key = pen.font + text;
  if (widths.size > 20000) widths.clear();
  if (!widths.has(key)) widths.set(key, pen.measureText(text).width);
  return widths.get(key);
}

/** Write as much of a text as fits. */
function writeWithin(pen, text, x, y, room) {
  let shown = text.slice(0, Math.ceil(room / 3));
  let width = widthOf(pen, shown);
  for (let kept = shown.length; width > room; width = widthOf(pen, shown)) {
    kept = Math.min(Math.floor((kept * room) / width), kept - 1);
    if (kept < 2) return;
    shown = `${text.slice(0, kept).replace(/[\ud800-\udbff]$/, "")}\u2026`;
  }
  pen.fillText(shown, x, y);
}

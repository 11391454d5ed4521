// Canvas drawing that the timeline and the memory plots share: the time axis, live bytes, and text.
// Positions and sizes are in CSS pixels.

const RULER_HEIGHT = 24;
const MIN_AXIS_WIDTH = 60; // the margin that the labels of an axis of bytes need
const FONT = "11.5px system-ui, sans-serif";
const theme = {}; // the current theme's colours, by the names of their CSS variables

function readTheme() {
  const style = getComputedStyle(document.documentElement);
  for (const name of ["text", "dim", "line", "panel", "band", "accent", "memory"]) {
    theme[name] = style.getPropertyValue(`--${name}`);
  }
}

/** Maps the times from `from` to `to`, in nanoseconds, to the x coordinates from `left` to `right`. */
class TimeScale {
  constructor(from, to, left, right) {
    Object.assign(this, { from, to, left, right, pixelsPerNs: (right - left) / (to - from) });
  }

  x(ns) {
    return this.left + (ns - this.from) * this.pixelsPerNs;
  }

  time(x) {
    return this.from + (x - this.left) / this.pixelsPerNs;
  }

  /** Round times for the ruler, about 100 pixels apart or more, and the step between them. */
  ticks() {
    const minStep = Math.max(Math.min(100, (this.right - this.left) / 3) / this.pixelsPerNs, 1);
    const power = 10 ** Math.floor(Math.log10(minStep));
    const step = [1, 2, 5, 10].map((factor) => factor * power).find((candidate) => candidate >= minStep);
    const times = [];
    for (let ns = Math.ceil(this.from / step) * step; ns <= this.to; ns += step) times.push(ns);
    return { step, times };
  }
}

/** Size and clear a canvas. Return a context that takes CSS pixels and draws at the screen's resolution. */
function resetCanvas(canvas, height) {
  canvas.style.height = `${height}px`;
  const ratio = devicePixelRatio;
  const deviceWidth = Math.round(canvas.clientWidth * ratio);
  const deviceHeight = Math.round(height * ratio);
  if (canvas.width !== deviceWidth || canvas.height !== deviceHeight) {
    canvas.width = deviceWidth;
    canvas.height = deviceHeight;
  }
  const context = canvas.getContext("2d");
  context.setTransform(ratio, 0, 0, ratio, 0, 0);
  context.clearRect(0, 0, canvas.clientWidth + 1, height + 1);
  Object.assign(context, { font: FONT, textBaseline: "middle", imageSmoothingEnabled: false });
  return context;
}

function drawGrid(context, scale, height) {
  context.fillStyle = theme.line;
  for (const ns of scale.ticks().times) context.fillRect(Math.round(scale.x(ns)), 0, 1, height);
}

/** Draw the grid, with the time beside the top of each line. */
function drawRuler(context, scale, height) {
  drawGrid(context, scale, height);
  const { step, times } = scale.ticks();
  context.fillStyle = theme.dim;
  for (const ns of times) {
    const text = ns ? timestamp(ns, step, scale.to) : "0";
    if (scale.x(ns) + 5 + context.measureText(text).width < scale.right) {
      context.fillText(text, scale.x(ns) + 5, RULER_HEIGHT / 2 + 1);
    }
  }
}

/** Plot a memory space's live bytes. Each pixel shows the maximum that it covers, so no peak is lost. */
function drawLiveBytes(context, scale, { levels, step_ns: stepNs }, top, height) {
  const peak = Math.max(...levels, 1);
  const indexAt = (x) => clamp(Math.floor(scale.time(x) / stepNs), 0, levels.length - 1);
  const outline = new Path2D();
  let previousY = null;
  for (let x = scale.left; x < scale.right; x++) {
    let bytes = 0;
    for (let i = indexAt(x), last = indexAt(x + 1); i <= last; i++) bytes = Math.max(bytes, levels[i]);
    const y = top + height * (1 - bytes / peak);
    if (y === previousY) continue;
    outline.lineTo(x, previousY ?? y);
    outline.lineTo(x, y);
    previousY = y;
  }
  outline.lineTo(scale.right, previousY);
  context.strokeStyle = context.fillStyle = theme.memory;
  context.stroke(outline);
  outline.lineTo(scale.right, top + height);
  outline.lineTo(scale.left, top + height);
  context.globalAlpha = 0.25;
  context.fill(outline);
  Object.assign(context, { globalAlpha: 1, fillStyle: theme.dim, textAlign: "right" });
  if (scale.left >= MIN_AXIS_WIDTH) {
    context.fillText(size(peak), scale.left - 6, top + 3);
    context.fillText("0", scale.left - 6, top + height - 3);
  }
  context.textAlign = "left";
}

const MAX_CACHED_WIDTHS = 20000;
const cachedWidths = new Map();

/** The width of a text. It is cached, since measuring is slow and each frame has mostly the same texts. */
function textWidth(context, text) {
  const key = context.font + text;
  if (cachedWidths.size > MAX_CACHED_WIDTHS) cachedWidths.clear();
  if (!cachedWidths.has(key)) cachedWidths.set(key, context.measureText(text).width);
  return cachedWidths.get(key);
}

/** Draw as much of a text as fits in `maxWidth`, or nothing if under two characters fit. */
function drawTruncated(context, text, x, y, maxWidth) {
  let truncated = head(text, Math.ceil(maxWidth / 3)); // no character is narrower than about 3 pixels
  let width = textWidth(context, truncated);
  let length = truncated.length;
  while (width > maxWidth) {
    length = Math.min(Math.floor((length * maxWidth) / width), length - 1);
    if (length < 2) return;
    // Do not leave half of a surrogate pair before the ellipsis.
    truncated = `${head(text, length).replace(/[\ud800-\udbff]$/, "")}\u2026`;
    width = textWidth(context, truncated);
  }
  context.fillText(truncated, x, y);
}

/** Draw a text, without its middle if it is wider than `maxWidth`. Similar names often differ only at the end. */
function drawWithBothEnds(context, text, x, y, maxWidth) {
  if (textWidth(context, text) <= maxWidth) return context.fillText(text, x, y);
  // Characters and whole numbers, so that neither is cut.
  const pieces = text.split(NUMBER).flatMap((part, index) => (index % 2 ? [part] : [...part]));
  let end = "";
  while (pieces.length && textWidth(context, pieces.at(-1) + end) < maxWidth * 0.55) end = pieces.pop() + end;
  let start = "";
  while (pieces.length && textWidth(context, `${start}${pieces[0]}\u2026${end}`) <= maxWidth) start += pieces.shift();
  context.fillText(`${start}\u2026${end}`, x, y);
}

/** What a plot of live bytes is of. It adds up all processes, unlike the peak in the summary. */
function liveBytesTitle({ space, processes }) {
  return processes > 1 ? `${space}, sum of ${withCommas(processes)} processes` : `${space} memory`;
}

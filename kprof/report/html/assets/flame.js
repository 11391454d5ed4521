// The flame graph of the sampled stacks. Callers are above their callees, and the widest come first.

const FRAME_HEIGHT = 21;
const MIN_FRAME_WIDTH = 3; // pixels; narrower frames under one caller are drawn as one box
const MIN_LABEL_WIDTH = 26;
const ROWS_ABOVE_ZOOM = 3; // how many callers stay in view above the frame that is zoomed to

// By the kinds of kprof/report/html/flame.py. A kind is also the CSS class of its colour.
const FRAME_KINDS = {
  python: "Your Python",
  library: "Library Python",
  compiled: "Compiled by numba",
  native: "Native",
  other: "Importing, compiling, idle",
  merged: "Several narrow frames",
};
const FLAME_METRICS = { cpu_ns: "CPU time", waiting_ns: "waiting time" };

/**
 * Build the tree to draw from the page's columns, which have a node for each line of each function.
 * A function that calls itself gets one frame. Return the frame of each node; the first is the root.
 */
function buildFrames(flame, metric, byLine) {
  const totals = [...flame[metric]];
  for (let node = totals.length - 1; node > 0; node--) totals[flame.parent[node]] += totals[node];
  const frames = [];
  const childrenByKey = new Map();
  const addLineTime = (frame, line, ns) => frame.lineNs.set(line, (frame.lineNs.get(line) ?? 0) + ns);
  totals.forEach((totalNs, node) => {
    const parent = node ? frames[flame.parent[node]] : null;
    if (parent && !totalNs) return frames.push(parent);
    const func = flame.functions[flame.function[node]];
    const line = byLine ? flame.line[node] : 0;
    let frame = parent;
    if (parent?.func === func && parent.line === line) {
      parent.isRecursive = true;
      addLineTime(parent, flame.line[flame.parent[node]], -totalNs);
    } else {
      const key = `${parent?.node} ${flame.function[node]} ${line}`;
      if (!childrenByKey.has(key)) {
        childrenByKey.set(key, { node, func, line, parent, children: [], totalNs: 0, selfNs: 0, lineNs: new Map() });
        parent?.children.push(childrenByKey.get(key));
      }
      frame = childrenByKey.get(key);
      frame.totalNs += totalNs;
    }
    frame.selfNs += flame[metric][node];
    addLineTime(frame, flame.line[node], totalNs);
    frames.push(frame);
  });
  for (const frame of childrenByKey.values()) frame.children.sort((a, b) => b.totalNs - a.totalNs);
  return frames;
}

/** One box for `frames`, which have the same caller. Zooming to it shows them. */
function groupOfFrames(frames) {
  const [{ parent }] = frames;
  const func = { name: `(${plural(frames.length, "narrow frame")})`, kind: "merged", file: "", library: "" };
  const totalNs = frames.reduce((sum, frame) => sum + frame.totalNs, 0);
  return { node: parent.node, func, parent, children: frames, totalNs, selfNs: 0, lineNs: new Map(), isGroup: true };
}

/** A frame's file, with a line if one is given, or else its library. */
function framePlace({ func }, line) {
  return func.file ? func.file + (line ? `:${line}` : "") : func.library;
}

/** The line in which a frame spent most time, or if that is unknown, the first line of its function. */
function hottestLineOf({ lineNs, func }) {
  const known = [...lineNs].filter(([line]) => line);
  return known.sort((a, b) => b[1] - a[1])[0]?.[0] ?? func.first_line;
}

class FlameGraph {
  /** `source` is the page's SourceView. */
  constructor(flame, source) {
    Object.assign(this, { flame, source, panel: byId("flame-plot"), selected: null, query: "", boxes: new Map() });
    const hasTime = (metric) => flame[metric].some(Boolean);
    this.isEmpty = !hasTime("cpu_ns") && !hasTime("waiting_ns");
    if (this.isEmpty) return;
    for (const option of byId("flame-metric").options) option.disabled = !hasTime(option.value);
    this.firstMetric = hasTime("cpu_ns") ? "cpu_ns" : "waiting_ns";
    const kinds = new Set(flame.functions.slice(1).map((func) => func.kind));
    const entry = ([kind, text]) => kinds.has(kind) && el("span", null, el("i", { class: `swatch ${kind}` }), text);
    byId("flame-legend").append(...Object.entries(FRAME_KINDS).map(entry).filter(Boolean));
    byId("flame-note").textContent = flame.note;
    byId("flame-source-key").hidden = !source.files.length;
    this.build(this.firstMetric, false);
    this.connectControls();
  }

  /** Choose the time that widths stand for, and whether each line has a frame. The zoom is kept. */
  build(metric, byLine) {
    this.metric = byId("flame-metric").value = metric;
    this.byLine = byLine;
    byId("flame-by").value = byLine ? "line" : "function";
    this.frames = buildFrames(this.flame, metric, byLine);
    this.root = this.frames[0];
    this.zoomed = this.frames[this.zoomed?.node ?? 0];
    this.selected = null;
    this.search(this.query);
  }

  /** Mark the frames whose name or place has `query`, and say how much time they and their callees have. */
  search(query) {
    this.query = query;
    if (byId("flame-find").value !== query) byId("flame-find").value = query;
    const wanted = query.trim();
    const frames = [...new Set(this.frames)];
    const textOf = (frame) => `${frame.func.name} ${framePlace(frame, frame.line)}`;
    const matching = new Set(wanted ? search(query, frames.filter((frame) => frame.parent), textOf) : []);
    let matchedNs = 0;
    this.matches = [];
    for (const frame of frames) {
      frame.isMatch = matching.has(frame);
      frame.isUnderMatch = Boolean(frame.parent?.isMatch || frame.parent?.isUnderMatch);
      frame.leadsToMatch = false;
      if (!frame.isMatch) continue;
      this.matches.push(frame);
      if (!frame.isUnderMatch) matchedNs += frame.totalNs; // so no time counts twice
      for (let each = frame; each && !each.leadsToMatch; each = each.parent) each.leadsToMatch = true;
    }
    this.matches.sort((a, b) => b.totalNs - a.totalNs);
    const found = `${plural(this.matches.length, "frame")}: ${this.timeText(matchedNs)}`;
    byId("flame-matched").textContent = !wanted ? "" : this.matches.length ? found : "No frame matches";
    this.panel.classList.toggle("searching", Boolean(wanted));
    this.draw();
  }

  timeText(ns) {
    return `${duration(ns)}, ${percent(ns / this.root.totalNs)} of the ${FLAME_METRICS[this.metric]}`;
  }

  draw() {
    const width = this.panel.clientWidth;
    if (this.isEmpty || !width) return;
    this.boxes = new Map(); // by frame: its element, its row, and the frames that are drawn under it
    const callers = [];
    for (let frame = this.zoomed.parent; frame; frame = frame.parent) callers.unshift(frame);
    callers.forEach((frame, row) => this.addBox(frame, row, 0, 1, width, [callers[row + 1] ?? this.zoomed], true));
    const minNs = (this.zoomed.totalNs * MIN_FRAME_WIDTH) / width;
    const pending = [[this.zoomed, callers.length, 0]];
    let rows = 0;
    while (pending.length) {
      let [frame, row, startNs] = pending.pop();
      const children = this.childrenToDraw(frame, minNs);
      this.addBox(frame, row, startNs / this.zoomed.totalNs, frame.totalNs / this.zoomed.totalNs, width, children);
      rows = Math.max(rows, row + 1);
      for (const child of children) {
        pending.push([child, row + 1, startNs]);
        startNs += child.totalNs;
      }
    }
    const content = el("div", { style: `height:${rows * FRAME_HEIGHT}px` });
    for (const { element } of this.boxes.values()) content.append(element);
    this.panel.replaceChildren(content);
    // Keep the height while zoomed, so that the page does not move under the pointer.
    if (this.zoomed === this.root) this.panel.style.setProperty("--full-height", content.style.height);
    byId("flame-reset").disabled = this.zoomed === this.root;
    this.select(this.boxes.has(this.selected) ? this.selected : null);
  }

  /** A frame's callees, with those under `minNs` replaced by one group. */
  childrenToDraw(frame, minNs) {
    if (frame.isGroup && frame !== this.zoomed) return [];
    const wide = frame.children.filter((child) => child.totalNs >= minNs);
    const narrow = frame.children.slice(wide.length);
    if (!narrow.length) return wide;
    if (frame.isGroup && !wide.length) {
      // All are still too narrow, so divide them, or zooming would show nothing new.
      const half = Math.ceil(narrow.length / 2);
      return [groupOfFrames(narrow.slice(0, half)), groupOfFrames(narrow.slice(half))];
    }
    return [...wide, groupOfFrames(narrow)];
  }

  /** `left` and `share` are fractions of the panel's `width`. */
  addBox(frame, row, left, share, width, children, isCaller = false) {
    const isMatch = frame.isGroup ? frame.children.some((child) => child.leadsToMatch) : frame.isMatch;
    const element = el("div", {
      class: `frame ${frame.func.kind}${isCaller ? " caller" : ""}${isMatch ? " match" : ""}`,
      style: `top:${row * FRAME_HEIGHT}px;left:${left * 100}%;width:${share * 100}%`,
    });
    if (share * width >= MIN_LABEL_WIDTH) {
      const whole = `${duration(frame.totalNs)} of ${FLAME_METRICS[this.metric]}`;
      const details = frame.parent ? [percent(frame.totalNs / this.root.totalNs), framePlace(frame, frame.line)] : [whole];
      const name = el("span", null, withWholeNumbers(frame.func.name));
      element.append(el("div", null, name, details.map((text) => el("small", null, text))));
    }
    element.frame = frame;
    this.boxes.set(frame, { element, row, left, children });
  }

  /** The lines of a frame's tooltip. */
  describe(frame) {
    if (!frame.parent) return [frame.func.name, this.timeText(frame.totalNs)];
    const place = framePlace(frame, hottestLineOf(frame));
    const kind = frame.func.kind === "other" ? "" : FRAME_KINDS[frame.func.kind];
    const lines = [
      [kind, place && frame.lineNs.size > 1 ? `hottest at ${place}` : place].filter(Boolean).join(", "),
      `Total ${this.timeText(frame.totalNs)}`,
      frame.isGroup ? "" : `Self ${this.timeText(frame.selfNs)}`,
      frame.isRecursive ? "It calls itself, and those calls share this frame" : "",
    ];
    return [frame.func.name, ...lines.filter(Boolean)];
  }

  sourcePlace(frame) {
    return { source_id: frame.func.source_id, line: hottestLineOf(frame) };
  }

  /** Outline a frame that is drawn, and describe it under the graph. Null clears the selection. */
  select(frame) {
    this.boxes.get(this.selected)?.element.classList.remove("selected");
    this.selected = frame;
    byId("flame-selected").replaceChildren();
    if (!frame) return;
    this.boxes.get(frame).element.classList.add("selected");
    const [name, ...details] = this.describe(frame);
    const link = this.source.link(this.sourcePlace(frame), "Show the source");
    byId("flame-selected").append(el("b", null, name), ` ${details.join(". ")}. `, link ?? "");
  }

  zoomTo(frame, selected = frame) {
    this.zoomed = frame;
    this.selected = selected;
    this.draw();
    this.panel.scrollTop = ((this.boxes.get(frame)?.row ?? 0) - ROWS_ABOVE_ZOOM) * FRAME_HEIGHT;
  }

  /** Move the selection for an arrow key. */
  moveSelection(key) {
    const from = this.selected ?? this.zoomed;
    const { row, children } = this.boxes.get(from);
    const drawn = [...this.boxes];
    const inRow = drawn.filter(([, box]) => box.row === row).sort((a, b) => a[1].left - b[1].left);
    const index = inRow.findIndex(([frame]) => frame === from);
    const targets = {
      ArrowUp: drawn.find(([, box]) => box.children.includes(from))?.[0],
      ArrowDown: children[0],
      ArrowLeft: inRow[index - 1]?.[0],
      ArrowRight: inRow[index + 1]?.[0],
    };
    this.select(targets[key] ?? from);
    this.boxes.get(this.selected).element.scrollIntoView({ block: "nearest" });
  }

  onKey(event) {
    const { key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const place = this.selected && this.sourcePlace(this.selected);
    if (key.startsWith("Arrow")) this.moveSelection(key);
    else if (key === "Enter" && this.selected) this.zoomTo(this.selected);
    else if (key === "0" || key === "Escape") this.zoomTo(this.root, null);
    else if (key === "/") byId("flame-find").focus();
    else if (key.toLowerCase() === "s" && place && this.source.has(place)) this.source.goTo(place);
    else return;
    hideTooltip();
    event.preventDefault();
  }

  connectControls() {
    const frameAt = (event) => event.target.closest(".frame")?.frame;
    const redraw = () => this.build(byId("flame-metric").value, byId("flame-by").value === "line");
    this.panel.onclick = (event) => {
      if (frameAt(event)) this.zoomTo(frameAt(event));
      hideTooltip();
    };
    this.panel.onpointermove = (event) => showTooltip(event, frameAt(event) ? this.describe(frameAt(event)) : null);
    this.panel.onpointerleave = hideTooltip;
    this.panel.onkeydown = (event) => this.onKey(event);
    byId("flame-metric").oninput = byId("flame-by").oninput = redraw;
    byId("flame-reset").onclick = () => {
      this.zoomTo(this.root, null);
      focusOn(this.panel); // the button is now disabled
    };
    byId("flame-find").oninput = ({ target }) => this.search(target.value);
    byId("flame-find").onkeydown = ({ key }) => {
      // Each Enter goes to the next narrower match.
      const next = this.matches[(this.matches.indexOf(this.zoomed) + 1) % this.matches.length];
      if (key === "Enter" && next) this.zoomTo(next);
    };
    onEscape(() => {
      this.selected = null;
      this.search("");
    });

    const isMetric = (text) => Object.hasOwn(FLAME_METRICS, text) && this.flame[text].some(Boolean);
    keepInUrl(
      "flame-time",
      () => (this.metric === this.firstMetric ? "" : this.metric),
      (text) => this.build(isMetric(text) ? text : this.firstMetric, this.byLine),
    );
    keepInUrl("flame-by", () => (this.byLine ? "line" : ""), (text) => this.build(this.metric, text === "line"));
    keepInUrl("flame-find", () => this.query, (text) => this.search(text));
    keepInUrl(
      "flame",
      () => String(this.zoomed.node || ""),
      (text) => this.zoomTo(this.frames[Number(text)] ?? this.root, null),
    );
  }
}

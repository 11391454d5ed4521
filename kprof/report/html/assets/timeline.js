// The state of the timeline: the visible interval and the selected bar. lanes.js defines lanes and bars.

const MEMORY_TRACK_HEIGHT = 54;
const MAX_MEMORY_TRACKS = 3;
const MIN_VISIBLE_NS = 20;
const HIT_TOLERANCE = 3; // how many pixels from a bar the pointer may be

class Timeline {
  constructor({ timeline, memory }, columns) {
    this.data = timeline;
    this.spaces = memory.slice(0, MAX_MEMORY_TRACKS);
    this.lanes = new Lanes(timeline, columns);
    this.selected = null; // or {lane, bar}
    // The visible interval, in nanoseconds from the start of the run. At first it is what was not folded.
    this.from = Math.max(Math.min(timeline.folded_until_ns, timeline.end_ns - MIN_VISIBLE_NS), 0);
    this.to = timeline.end_ns;
    this.scroller = byId("tracks");
    this.canvas = byId("spans");
    this.frameRequest = 0;
    byId("tracks-height").style.height = `${this.lanes.height}px`;
    byId("levels").hidden = !this.spaces.length;
    showLegend(timeline);
  }

  get scale() {
    const width = this.canvas.clientWidth;
    let namesWidth = 176;
    if (width < 600) namesWidth = 96;
    else if (width < 1000) namesWidth = 140;
    return new TimeScale(this.from, this.to, namesWidth, Math.max(width - 8, 160));
  }

  get visibleNs() {
    return this.to - this.from;
  }

  /** Show the interval of `lengthNs` that starts at `from`, moved and shortened to lie within the run. */
  show(from, lengthNs) {
    const end = this.data.end_ns;
    lengthNs = clamp(lengthNs, Math.min(MIN_VISIBLE_NS, end), end);
    this.from = clamp(from, 0, end - lengthNs);
    this.to = this.from + lengthNs;
    this.redraw();
  }

  /** Multiply the visible interval's length by `factor`. The time `anchorNs` keeps its position. */
  zoom(factor, anchorNs = (this.from + this.to) / 2) {
    const lengthNs = clamp(this.visibleNs * factor, MIN_VISIBLE_NS, this.data.end_ns);
    this.show(anchorNs - ((anchorNs - this.from) * lengthNs) / this.visibleNs, lengthNs);
  }

  pan(ns) {
    this.show(this.from + ns, this.visibleNs);
  }

  zoomToSelected() {
    if (!this.selected) return;
    const start = this.lanes.start[this.selected.bar];
    const length = this.lanes.length[this.selected.bar];
    const lengthNs = length ? Math.max(length * 1.2, MIN_VISIBLE_NS) : this.visibleNs / 10;
    this.show(start + length / 2 - lengthNs / 2, lengthNs);
  }

  /** The {lane, bar} at a point of the canvas, or null. */
  hitTest(x, y) {
    const { scale } = this;
    y += this.scroller.scrollTop;
    const lane = this.lanes.lanes.find((candidate) => candidate.y <= y && y < candidate.y + LANE_HEIGHT);
    if (!lane || x < scale.left) return null;
    const bar = this.lanes.barAt(lane, scale.time(x), HIT_TOLERANCE / scale.pixelsPerNs);
    return bar < 0 ? null : { lane, bar };
  }

  /** Lines of text about a bar, for its tooltip. The first is its title. */
  describe({ lane, bar }) {
    const { lanes } = this;
    const length = lanes.length[bar];
    const { name, kind, space } = lanes.names[lanes.name[bar]];
    const start = timestamp(lanes.start[bar], Math.max(length / 100, 1));
    const kindAndSpace = [isKernel(kind) ? `kernel (${kind})` : kind, space].filter(Boolean).join(" on ");
    const lines = [lanes.title(bar)];
    if (lanes.count[bar] > 1) {
      lines.push(`merged: ${duration(lanes.busy[bar])} in all, within ${duration(length)} from ${start}`);
      lines.push(lanes.flags[bar] & MIXED ? `the longest is ${name}` : kindAndSpace);
    } else {
      const isInstant = kind === "mark" || kind === "pause";
      lines.push(isInstant ? `at ${start}` : `${duration(length)} from ${start}`, kindAndSpace);
    }
    if (lanes.flags[bar] & UNFINISHED) lines.push("unfinished: still open when the trace ends");
    return [...lines.filter(Boolean), `${lane.track.name}, ${lane.track.group}`];
  }

  /** Select a {lane, bar}, or with null, nothing. */
  select(selection) {
    this.selected = selection;
    byId("selected").replaceChildren();
    if (selection) {
      const [title, ...details] = this.describe(selection);
      byId("selected").append(el("b", null, title), ` \u00b7 ${details.join(" \u00b7 ")}`);
    }
    this.redraw();
  }

  /** Select a bar, and pan and scroll to it if it is not visible. */
  reveal(lane, bar) {
    const { scroller, from, to } = this;
    const start = this.lanes.start[bar];
    if (start >= to || start + this.lanes.length[bar] <= from) this.pan(start - from - this.visibleNs / 10);
    const minScroll = lane.y + LANE_HEIGHT + TRACK_GAP - scroller.clientHeight;
    scroller.scrollTop = clamp(scroller.scrollTop, minScroll, lane.y - GROUP_HEIGHT);
    this.select({ lane, bar });
  }

  /** Move the selection `barStep` bars along its lane, or `laneStep` lanes down. */
  moveSelection(barStep, laneStep) {
    const { lanes } = this.lanes;
    if (!lanes.length) return;
    const previous = this.selected;
    const lane = previous
      ? lanes[clamp(lanes.indexOf(previous.lane) + laneStep, 0, lanes.length - 1)]
      : lanes.find(({ y }) => y >= this.scroller.scrollTop) ?? lanes[0];
    const ns = Math.max(previous ? this.lanes.start[previous.bar] + 1 : 0, this.from);
    const bar = lane === previous?.lane ? previous.bar + barStep : this.lanes.firstBarFrom(lane, ns);
    this.reveal(lane, clamp(bar, lane.first, lane.stop - 1));
  }

  highlight(predicate) {
    this.lanes.highlight(predicate);
    this.redraw();
  }

  /** Select the longest highlighted bar, preferring any single span to a merged bar. Return whether there is one. */
  selectLongest() {
    const { lanes } = this;
    const score = (bar) => (lanes.count[bar] > 1 ? -1 : lanes.length[bar]);
    let longest = null;
    for (const lane of lanes.lanes) {
      for (let bar = lane.first; bar < lane.stop; bar++) {
        if (!lanes.isDimmed(bar) && (!longest || score(bar) > score(longest.bar))) longest = { lane, bar };
      }
    }
    if (longest) this.reveal(longest.lane, longest.bar);
    else byId("selected").textContent = "No span in the timeline has that name, unless it is in a merged block.";
    return Boolean(longest);
  }

  /** Draw in the next animation frame, once, however many times this is called before then. */
  redraw() {
    if (!this.frameRequest) this.frameRequest = requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frameRequest = 0;
    const { scale, lanes, visibleNs } = this;
    const { scrollTop: top, clientHeight: height } = this.scroller;
    drawRuler(resetCanvas(byId("ruler"), RULER_HEIGHT), scale, RULER_HEIGHT);
    const context = resetCanvas(this.canvas, height);
    drawGrid(context, scale, height);
    this.shadeFolded(context, scale, height);
    drawTrackNames(context, lanes, scale, top, height);
    drawLanes(context, lanes, scale, top, height);
    if (this.selected) this.outlineSelected(context, scale, top);
    this.drawMemory(scale);
    byId("window").textContent =
      visibleNs < this.data.end_ns
        ? `${duration(visibleNs)} from ${timestamp(this.from, visibleNs / 100)}`
        : "the whole run";
  }

  /** Shade the part of the run whose events were folded into totals. */
  shadeFolded(context, scale, height) {
    const width = Math.min(scale.x(this.data.folded_until_ns), scale.right) - scale.left;
    if (width <= 0) return;
    context.fillStyle = theme.band;
    context.fillRect(scale.left, 0, width, height);
    context.fillStyle = theme.dim;
    drawTruncated(context, "folded into totals", scale.left + 6, GROUP_HEIGHT + LANE_HEIGHT / 2, width - 12);
  }

  outlineSelected(context, scale, top) {
    const { lane, bar } = this.selected;
    const start = this.lanes.start[bar];
    const left = Math.max(scale.x(start), scale.left);
    const right = Math.min(scale.x(start + this.lanes.length[bar]), scale.right);
    Object.assign(context, { strokeStyle: theme.text, lineWidth: 2 });
    if (left <= right) context.strokeRect(left, lane.y - top, Math.max(right - left, 1), LANE_HEIGHT - 1);
  }

  drawMemory(scale) {
    const height = this.spaces.length * MEMORY_TRACK_HEIGHT;
    const context = resetCanvas(byId("levels"), height);
    drawGrid(context, scale, height);
    this.spaces.forEach((space, index) => {
      const top = index * MEMORY_TRACK_HEIGHT;
      drawLiveBytes(context, scale, space, top + 7, MEMORY_TRACK_HEIGHT - 13);
      drawTruncated(context, `${space.space} memory`, 10, top + MEMORY_TRACK_HEIGHT / 2, scale.left - 14);
    });
  }
}

/** List the colour of each kind of span in the timeline. All kinds of kernel share one entry. */
function showLegend({ names, merged }) {
  const kinds = new Set(names.map(({ kind }) => (isKernel(kind) ? "for" : kind)));
  const entry = (kind) => el("span", null, swatch({ name: "", kind }), kind === "for" ? "kernel" : kind);
  byId("legend").append(...[...kinds].filter(Boolean).sort().map(entry));
  if (merged) byId("legend").append(el("span", null, el("i", { class: "swatch merged" }), "merged"));
}

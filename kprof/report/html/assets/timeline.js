// The timeline: which times it shows, what is selected, and what it says of a span.

const LEVELS = 54;
const CLOSEST_NS = 20;

class Timeline {
  constructor({ timeline, memory }, columns) {
    this.data = timeline;
    this.spaces = memory.slice(0, 3);
    this.lanes = new Lanes(timeline, columns);
    this.selected = null; // a lane and a piece of it
    [this.from, this.to] = [0, timeline.end_ns];
    [this.scroller, this.canvas] = [byId("tracks"), byId("spans")];
    byId("tracks-height").style.height = `${this.lanes.height}px`;
    byId("levels").hidden = !this.spaces.length;
    const kinds = new Set(timeline.names.map(({ kind }) => (HUES[kind] === KERNEL_HUES ? "for" : kind)));
    const key = (kind) => el("span", null, swatch({ name: "", kind }), kind === "for" ? "kernel" : kind);
    byId("legend").append(...[...kinds].filter(Boolean).sort().map(key));
    if (timeline.merged) byId("legend").append(el("span", null, el("i", { class: "swatch merged" }), "merged"));
  }

  get scale() {
    const width = this.canvas.clientWidth;
    return new Scale(this.from, this.to, width < 600 ? 96 : width < 1000 ? 140 : 176, Math.max(width - 8, 160));
  }

  /** Show `span` nanoseconds from a time, or as near to that as lies within the run. */
  show(from, span) {
    const end = this.data.end_ns;
    span = clamp(span, Math.min(CLOSEST_NS, end), end);
    this.from = clamp(from, 0, end - span);
    this.to = this.from + span;
    this.redraw();
  }

  /** The time `fixedNs` stays where it is. */
  zoom(factor, fixedNs = (this.from + this.to) / 2) {
    const old = this.to - this.from;
    const span = clamp(old * factor, CLOSEST_NS, this.data.end_ns);
    this.show(fixedNs - ((fixedNs - this.from) * span) / old, span);
  }

  pan(ns) {
    this.show(this.from + ns, this.to - this.from);
  }

  zoomToSelected() {
    if (!this.selected) return;
    const [start, length] = [this.lanes.start[this.selected.i], this.lanes.length[this.selected.i]];
    const span = length ? Math.max(length * 1.2, CLOSEST_NS) : (this.to - this.from) / 10;
    this.show(start + length / 2 - span / 2, span);
  }

  at(x, y) {
    const { scale } = this;
    y += this.scroller.scrollTop;
    const lane = this.lanes.lanes.find((one) => one.y <= y && y < one.y + LANE);
    const i = lane && x >= scale.left ? this.lanes.pieceAt(lane, scale.time(x), 3 / scale.perNs) : -1;
    return i < 0 ? null : { lane, i };
  }

  facts({ lane, i }) {
    const { lanes } = this;
    const [length, flags, { name, kind, space }] = [lanes.length[i], lanes.flags[i], lanes.names[lanes.name[i]]];
    const from = moment(lanes.start[i], Math.max(length / 100, 1));
    const what = [HUES[kind] === KERNEL_HUES ? `kernel (${kind})` : kind, space].filter(Boolean).join(" on ");
    const lines = [lanes.title(i)];
    if (lanes.count[i] > 1) {
      lines.push(`merged: ${duration(lanes.busy[i])} in all, within ${duration(length)} from ${from}`);
      lines.push(flags & MIXED ? `the longest is ${name}` : what);
    } else {
      lines.push(kind === "mark" || kind === "pause" ? `at ${from}` : `${duration(length)} from ${from}`, what);
    }
    if (flags & UNFINISHED) lines.push("unfinished: still open when the trace ends");
    return [...lines.filter(Boolean), `${lane.track.name}, ${lane.track.group}`];
  }

  select(found) {
    this.selected = found;
    const [title, ...lines] = found ? this.facts(found) : [];
    byId("selected").replaceChildren(...(found ? [el("b", null, title), ` \u00b7 ${lines.join(" \u00b7 ")}`] : []));
    this.redraw();
  }

  /** Select a piece, and move just enough to see it. */
  reveal(lane, i) {
    const { scroller, from, to } = this;
    const [start, length] = [this.lanes.start[i], this.lanes.length[i]];
    if (start >= to || start + length <= from) this.pan(start - from - (to - from) / 10);
    scroller.scrollTop = clamp(scroller.scrollTop, lane.y + LANE + GAP - scroller.clientHeight, lane.y - GROUP);
    this.select({ lane, i });
  }

  /** Move the selection along its lane, or to another lane. */
  step(pieces, rows) {
    const { lanes } = this.lanes;
    if (!lanes.length) return;
    const old = this.selected;
    const lane = old
      ? lanes[clamp(lanes.indexOf(old.lane) + rows, 0, lanes.length - 1)]
      : lanes.find(({ y }) => y >= this.scroller.scrollTop) ?? lanes[0];
    const ns = Math.max(old ? this.lanes.start[old.i] + 1 : 0, this.from);
    const i = lane === old?.lane ? old.i + pieces : this.lanes.firstFrom(lane, ns);
    this.reveal(lane, clamp(i, lane.first, lane.stop - 1));
  }

  highlight(test) {
    this.lanes.highlight(test);
    this.redraw();
  }

  /** Select the longest of the highlighted spans. Return whether there is one. */
  selectLongest() {
    const { lanes } = this;
    const weight = (i) => (lanes.count[i] > 1 ? -1 : lanes.length[i]);
    let best = null;
    for (const lane of lanes.lanes) {
      for (let i = lane.first; i < lane.stop; i++) {
        if (lanes.isMatch(i) && (!best || weight(i) > weight(best.i))) best = { lane, i };
      }
    }
    if (best) this.reveal(best.lane, best.i);
    else byId("selected").textContent = "No span in the timeline has that name, unless in a merged block.";
    return Boolean(best);
  }

  redraw() {
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = 0;
    const { scale, lanes, selected } = this;
    const { scrollTop: top, clientHeight: height } = this.scroller;
    drawRuler(penFor(byId("ruler"), RULER), scale, RULER);
    const pen = penFor(this.canvas, height);
    drawGrid(pen, scale, height);
    drawNames(pen, lanes, scale, top, height);
    drawLanes(pen, lanes, scale, top, height);
    if (selected) {
      const left = Math.max(scale.x(lanes.start[selected.i]), scale.left);
      const right = Math.min(scale.x(lanes.start[selected.i] + lanes.length[selected.i]), scale.right);
      Object.assign(pen, { strokeStyle: theme.text, lineWidth: 2 });
      if (left <= right) pen.strokeRect(left, selected.lane.y - top, Math.max(right - left, 1), LANE - 1);
    }
    this.drawMemory(scale);
    const span = this.to - this.from;
    byId("window").textContent =
      span < this.data.end_ns ? `${duration(span)} from ${moment(this.from, span / 100)}` : "the whole run";
  }

  drawMemory(scale) {
    const pen = penFor(byId("levels"), this.spaces.length * LEVELS);
    drawGrid(pen, scale, this.spaces.length * LEVELS);
    this.spaces.forEach((space, row) => {
      drawLevels(pen, scale, space, row * LEVELS + 7, LEVELS - 13);
      writeWithin(pen, `${space.space} memory`, 10, (row + 0.5) * LEVELS, scale.left - 14);
    });
  }
}

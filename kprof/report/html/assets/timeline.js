// The state of the timeline: the visible interval and the selected bar. lanes.js defines lanes and bars.

const MEMORY_TRACK_HEIGHT = 54;
const MAX_MEMORY_TRACKS = 3;
const MIN_VISIBLE_NS = 20;
const HIT_TOLERANCE = 3; // how many pixels from a bar the pointer may be
const MIN_WIDTH_FOR_NAMES_BESIDE = 700; // in a narrower timeline, each track's name is above it
const MIN_NAMES_WIDTH = 110;
const MAX_NAMES_SHARE = 0.25; // of the timeline's width
const MIN_REVEALED_WIDTH = 40; // a jump to a narrower span zooms in

class Timeline {
  constructor({ timeline, memory, rows }, columns) {
    this.data = timeline;
    this.rows = rows;
    this.spaces = memory.slice(0, MAX_MEMORY_TRACKS);
    this.lanes = new Lanes(timeline, columns);
    // Null, or {lane, bar}. After a jump it also has a `row`, and its slowest `call`, which the bar is or holds.
    this.selected = null;
    this.highlightedRow = null; // the row of the latest jump, until the search box changes
    // The visible interval, in nanoseconds from the start of the run. At first it is what was not folded.
    this.from = Math.max(Math.min(timeline.folded_until_ns, timeline.end_ns - MIN_VISIBLE_NS), 0);
    this.to = timeline.end_ns;
    this.scroller = byId("tracks");
    this.canvas = byId("spans");
    this.frameRequest = 0;
    const context = Object.assign(this.canvas.getContext("2d"), { font: FONT });
    const names = [...timeline.tracks.map(({ name }) => name), ...this.spaces.map(liveBytesTitle)];
    this.widestName = names.reduce((widest, name) => Math.max(widest, textWidth(context, name)), 0);
    byId("levels").hidden = !this.spaces.length;
    showLegend(timeline);
  }

  get scale() {
    const width = this.canvas.clientWidth;
    const namesWidth = Math.round(clamp(this.widestName + 20, MIN_NAMES_WIDTH, width * MAX_NAMES_SHARE));
    return new TimeScale(this.from, this.to, this.lanes.hasNamesAbove ? 8 : namesWidth, Math.max(width - 8, 160));
  }

  /** Place the tracks to suit the timeline's width. */
  layOut() {
    const hasNamesAbove = byId("plot").clientWidth < MIN_WIDTH_FOR_NAMES_BESIDE;
    if (hasNamesAbove === this.lanes.hasNamesAbove) return;
    this.lanes.layOut(hasNamesAbove);
    byId("tracks-height").style.height = `${this.lanes.height}px`;
  }

  /** The {start, length} of the selected span. */
  get selectedInterval() {
    const { bar, call } = this.selected;
    const { start, length, count } = this.lanes;
    return call && count[bar] > 1 ? call : { start: start[bar], length: length[bar] };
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
  zoom(factor, anchorNs) {
    const lengthNs = clamp(this.visibleNs * factor, MIN_VISIBLE_NS, this.data.end_ns);
    this.show(anchorNs - ((anchorNs - this.from) * lengthNs) / this.visibleNs, lengthNs);
  }

  /** Zoom about the selected span, which is first brought into view, or else about the middle. */
  zoomAtSelection(factor) {
    if (!this.selected) return this.zoom(factor, (this.from + this.to) / 2);
    const { start, length } = this.selectedInterval;
    if (start > this.to || start + length < this.from) this.centreOn(this.selectedInterval, this.visibleNs);
    this.zoom(factor, (Math.max(start, this.from) + Math.min(start + length, this.to)) / 2);
  }

  centreOn({ start, length }, lengthNs) {
    lengthNs = Math.max(lengthNs, MIN_VISIBLE_NS);
    this.show(start + length / 2 - lengthNs / 2, lengthNs);
  }

  pan(ns) {
    this.show(this.from + ns, this.visibleNs);
  }

  zoomToSelected() {
    if (!this.selected) return;
    const interval = this.selectedInterval;
    this.centreOn(interval, interval.length * 1.2 || this.visibleNs / 10);
  }

  /** The track at a height of the canvas, with its name if that is above it, or undefined. */
  trackAt(y) {
    y += this.scroller.scrollTop;
    const nameHeight = this.lanes.hasNamesAbove ? TRACK_NAME_HEIGHT : 0;
    return this.lanes.tracks.find((track) => track.y - nameHeight <= y && y < track.y + track.lanes.length * LANE_HEIGHT);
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

  /** Lines of text about a bar, or about the `call` of a `row` that it holds. The first is the title. */
  describe({ lane, bar, row, call }) {
    const { lanes } = this;
    const isMerged = lanes.count[bar] > 1;
    const { start, length } = call && isMerged ? call : { start: lanes.start[bar], length: lanes.length[bar] };
    const key = call && isMerged ? row : lanes.names[lanes.name[bar]];
    const interval = `from ${exactDuration(start)} to ${exactDuration(start + length)}`;
    const details = [[kindText(key.kind), key.space].filter(Boolean).join(" on "), key.location];
    let lines;
    if (isMerged && !call) {
      lines = [lanes.title(bar), `merged: ${exactDuration(lanes.busy[bar])} in all`, interval];
      lines.push(...(lanes.flags[bar] & MIXED ? [`the longest is ${rowTitle(key)}`] : details));
    } else if (key.kind === "mark" || key.kind === "pause") {
      lines = [rowTitle(key), `at ${exactDuration(start)}`, ...details];
    } else {
      lines = [rowTitle(key), exactDuration(length), interval, ...details];
    }
    if (lanes.flags[bar] & UNFINISHED && !(call && isMerged)) lines.push("unfinished: still open when the trace ends");
    lines.push(`${lane.track.name}, ${lane.track.group}`);
    if (call) {
      lines.push(this.data.folded_until_ns ? "the slowest call that is still on the timeline" : "the slowest call");
      if (call.counted !== length) {
        lines.push(`${exactDuration(call.counted)} without compilation, pauses and time outside the report`);
      }
      if (isMerged) lines.push("drawn as part of a merged block");
    }
    return lines.filter(Boolean);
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
  reveal(selection) {
    this.select(selection);
    const { scroller, from, to } = this;
    const { start, length } = this.selectedInterval;
    if (start >= to || start + length <= from) this.pan(start - from - this.visibleNs / 10);
    const { y } = selection.lane;
    const minScroll = y + LANE_HEIGHT + TRACK_GAP - scroller.clientHeight;
    scroller.scrollTop = clamp(scroller.scrollTop, minScroll, y - GROUP_HEIGHT);
  }

  /** Select a bar, and if it is narrow or partly hidden, zoom so that it takes a third of the width. */
  bringIntoView(selection) {
    this.reveal(selection);
    const { start, length } = this.selectedInterval;
    const isNarrow = length > 0 && length * this.scale.pixelsPerNs < MIN_REVEALED_WIDTH;
    if (isNarrow || start < this.from || start + length > this.to) this.centreOn({ start, length }, length * 3);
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
    this.reveal({ lane, bar: clamp(bar, lane.first, lane.stop - 1) });
  }

  /** Highlight the spans whose text matches a query, or else those of the tracks whose names do. */
  highlightMatches(query) {
    const { names, tracks } = this.lanes;
    const details = (key) => [rowTitle(key), kindText(key.kind), key.space, key.location].join(" ");
    let chosen = search(query, names, rowTitle, details);
    if (!chosen.length) chosen = search(query, tracks, ({ name, group }) => `${name}, ${group}`);
    this.#highlight(query.trim() ? chosen : null, query, null);
  }

  highlightRow(row) {
    this.#highlight(this.lanes.names.filter((key) => isSameRow(key, row)), rowTitle(row), row);
  }

  /** Highlight names or tracks, show `query` in the search box, and say how much is highlighted. */
  #highlight(chosen, query, row) {
    const { lanes } = this;
    lanes.highlight(chosen && new Set(chosen));
    this.highlightedRow = row;
    if (byId("find").value !== query) byId("find").value = query;
    let spans = 0;
    lanes.highlighted?.forEach((isHighlighted, bar) => (spans += isHighlighted * lanes.count[bar]));
    // A merged block of several names counts as a whole, or not at all.
    const about = this.data.has_mixed_bars ? "about " : "";
    const count = `${about}${withCommas(spans)} ${spans === 1 ? "match" : "matches"}`;
    const none = this.data.has_mixed_bars ? "no match outside the merged blocks" : "no match";
    byId("matches").textContent = chosen ? (spans ? count : none) : "";
    this.redraw();
  }

  /** Select the slowest call of a row, or `call` if that is given. Return whether the timeline has it. */
  selectCall(row, call = row.slowest) {
    const found = call && this.lanes.findCall(row, call);
    if (found) this.bringIntoView({ ...found, row, call });
    return Boolean(found);
  }

  /** Select the slowest call of the highlighted rows, or else the longest highlighted bar, such as a mark. */
  selectSlowestMatch() {
    const { lanes } = this;
    if (!lanes.highlighted) return false;
    const rows = this.rows.filter((row) => row.slowest).sort((a, b) => b.slowest.counted - a.slowest.counted);
    const highlightedNames = new Set();
    const score = (bar) => (lanes.count[bar] > 1 ? -1 : lanes.length[bar]);
    let longest = null;
    for (const lane of lanes.lanes) {
      for (let bar = lane.first; bar < lane.stop; bar++) {
        if (lanes.isDimmed(bar)) continue;
        highlightedNames.add(lanes.names[lanes.name[bar]].name);
        if (!longest || score(bar) > score(longest.bar)) longest = { lane, bar };
      }
    }
    for (const row of rows.filter(({ name }) => highlightedNames.has(name))) {
      const found = lanes.findCall(row, row.slowest);
      if (found && !lanes.isDimmed(found.bar)) return this.selectCall(row);
    }
    if (longest) this.reveal(longest);
    return Boolean(longest);
  }

  /** Draw in the next animation frame, once, however many times this is called before then. */
  redraw() {
    if (!this.frameRequest) this.frameRequest = requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frameRequest = 0;
    this.layOut();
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
    if (width <= 0 || !this.lanes.lanes.length) return;
    context.fillStyle = theme.band;
    context.fillRect(scale.left, 0, width, height);
    context.fillStyle = theme.dim;
    drawTruncated(context, "folded into totals", scale.left + 6, this.lanes.lanes[0].y + LANE_HEIGHT / 2, width - 12);
  }

  outlineSelected(context, scale, top) {
    const { lane } = this.selected;
    const { start, length } = this.selectedInterval;
    const left = Math.max(scale.x(start), scale.left);
    const right = Math.min(scale.x(start + length), scale.right);
    Object.assign(context, { strokeStyle: theme.text, lineWidth: 2 });
    if (left <= right) context.strokeRect(left, lane.y - top, Math.max(right - left, 1), LANE_HEIGHT - 1);
  }

  drawMemory(scale) {
    const height = this.spaces.length * MEMORY_TRACK_HEIGHT;
    const context = resetCanvas(byId("levels"), height);
    drawGrid(context, scale, height);
    this.spaces.forEach((space, index) => {
      const top = index * MEMORY_TRACK_HEIGHT;
      const nameHeight = this.lanes.hasNamesAbove ? TRACK_NAME_HEIGHT : 0;
      drawLiveBytes(context, scale, space, top + 7 + nameHeight, MEMORY_TRACK_HEIGHT - 13 - nameHeight);
      if (nameHeight) {
        const title = `${liveBytesTitle(space)}, up to ${size(Math.max(...space.levels))}`;
        drawWithBothEnds(context, title, 10, top + 12, scale.right - 10);
      } else {
        drawWithBothEnds(context, liveBytesTitle(space), 10, top + MEMORY_TRACK_HEIGHT / 2, scale.left - 14);
      }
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

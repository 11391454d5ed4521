// A chart of each row's mean call over the run, and the links that lead to it from the table.

const INITIAL_HISTORIES = 5;
const MORE_HISTORIES = 50;
const MIN_CALLS_FOR_TREND = 10; // a row with fewer is not listed at first

class HistoryView {
  constructor({ history, history_axis: axis, rows, left_out: leftOut }) {
    Object.assign(this, { history, axis, rows, marked: null });
    this.byRow = new Map(history.map((entry) => [rows[entry.row], entry]));
    const frequent = history.filter((entry) => rows[entry.row].calls >= MIN_CALLS_FOR_TREND);
    this.shown = new Set((frequent.length ? frequent : history).slice(0, INITIAL_HISTORIES));
    byId("history-more").onclick = () => {
      const added = history.filter((entry) => !this.shown.has(entry)).slice(0, MORE_HISTORIES);
      for (const entry of added) this.shown.add(entry);
      this.draw();
      focusOn(byId(`history-${added[0].row}`));
    };
    if (leftOut.history) {
      const text = `The histories of ${plural(leftOut.history, "shorter row")} would not fit in this file.`;
      byId("history").append(el("p", { class: "note" }, text));
    }
    const restore = (text) => this.mark(history.find((entry) => String(entry.row) === text) ?? null);
    keepInUrl("history", () => String(this.marked?.row ?? ""), restore);
    onEscape(() => this.marked && this.mark(null));
    this.draw();
  }

  /** A link to the chart of one of the table's rows, or null if it has none. */
  link(row) {
    const entry = this.byRow.get(row);
    if (!entry) return null;
    const click = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return; // it opens in another tab
      event.preventDefault();
      jumpTo("history", () => this.mark(entry));
      byId(`history-${entry.row}`).scrollIntoView({ block: "nearest" });
      focusOn(byId(`history-${entry.row}`));
    };
    const attributes = { href: `#history?history=${entry.row}`, title: "Show its mean call over the run", click };
    return el("a", { class: "place", ...attributes }, "history");
  }

  mark(entry) {
    this.marked = entry;
    if (entry) this.shown.add(entry);
    this.draw();
  }

  draw() {
    if (!this.history.length) return;
    const { start_ns: startNs, interval_ns: intervalNs } = this.axis;
    const endNs = startNs + intervalNs * this.history[0].calls.length;
    const axis = el("div", { class: "axis" }, el("span", null, duration(startNs)), el("span", null, duration(endNs)));
    const lines = this.history.filter((entry) => this.shown.has(entry)).map((entry) => this.tableRow(entry));
    byId("history-table").replaceChildren(tableOf(["Name", axis, "First 10%", "Last 10%"], lines));
    updateMoreButton(byId("history-more"), this.history.length - this.shown.size);
  }

  tableRow(entry) {
    const row = this.rows[entry.row];
    const name = el("div", { class: "wrapping" }, swatch(row), withWholeNumbers(row.name || "(no name)"));
    const slowest = el("div", { class: "dim wrapping" }, withWholeNumbers(entry.slowest));
    return el(
      "tr",
      { id: `history-${entry.row}`, class: entry === this.marked ? "marked" : null },
      el("td", { class: "name" }, name, slowest),
      el("td", null, this.chart(entry, row)),
      el("td", null, duration(entry.first_ns)),
      el("td", null, duration(entry.last_ns)),
    );
  }

  /** A bar for each interval. One that is taller than the chart is cut off, and has a cap. */
  chart({ calls, total_ns: totals, top_ns: topNs }, row) {
    const bar = (count, index) => {
      const height = count ? clamp(totals[index] / count / (topNs || 1), 0.04, 1) * 100 : 0;
      const isCut = totals[index] / count > topNs * 1.001;
      return el("i", { class: isCut ? "cut" : null, style: `height:${height}%;${backgroundStyle(row)}` });
    };
    const pointermove = (event) => {
      const { left, width } = event.currentTarget.getBoundingClientRect();
      const index = clamp(Math.floor(((event.clientX - left) / width) * calls.length), 0, calls.length - 1);
      const [from, to] = [index, index + 1].map((i) => duration(this.axis.start_ns + i * this.axis.interval_ns));
      const mean = `${plural(calls[index], "call")}, mean ${duration(totals[index] / calls[index])}`;
      showTooltip(event, [row.name, `From ${from} to ${to}`, calls[index] ? mean : "No call ended"]);
    };
    const label = `The mean call over the run, on a scale up to ${duration(topNs)}`;
    const attributes = { class: "chart", role: "img", "aria-label": label, pointermove, pointerleave: hideTooltip };
    return el("div", attributes, calls.map(bar));
  }
}

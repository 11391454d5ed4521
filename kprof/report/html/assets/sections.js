// The simpler sections of the page: the heading, samples, memory, ranks and repeats.

const INITIAL_OPEN_SAMPLE_GROUPS = 3;
const MEMORY_PLOT_HEIGHT = 170;

function showHeading({ headlines, summary }) {
  const item = ([label, value, isError]) =>
    el("div", { class: isError ? "bad" : null }, el("dt", null, label), el("dd", null, value));
  byId("headlines").append(...headlines.map(item));
  byId("incomplete").hidden = summary.complete;
}

/** If `count` items were left out to keep the file small, say so at the end of a section. */
function noteLeftOut(sectionId, count, noun) {
  if (!count) return;
  const text = `${plural(count, `more ${noun}`)} would not fit in this file. --format json has them all.`;
  byId(sectionId).append(el("p", { class: "note" }, text));
}

/** The content of a name's cell, with a small `note` after it. It wraps, so that no line number is hidden. */
function wrappingName(name, note, noteTooltip) {
  const small = note ? el("small", { title: noteTooltip }, withWholeNumbers(note)) : null;
  return el("div", { class: "wrapping" }, withWholeNumbers(name), small);
}

function showSamples({ samples, left_out: leftOut }) {
  function locationAndCaller({ location, caller }) {
    return [location, caller ? `called by ${caller}` : ""].filter(Boolean).join(", ");
  }

  function groupElement(group, index) {
    const row = { name: group.region, kind: group.kind };
    const line = (func) => {
      const name = wrappingName(func.name, locationAndCaller(func), func.file);
      return el(
        "tr",
        null,
        el("td", { class: "name" }, name),
        timeCell(func.total_ns),
        timeCell(func.self_ns),
        shareCell(group.sampled_ns ? func.self_ns / group.sampled_ns : null, row),
      );
    };
    const table = tableOf(["Function", "Total", "Self", "Self, of sampled"], group.functions.map(line));
    const title = [swatch(row), row.name, el("small", null, `${duration(group.sampled_ns)} sampled`)];
    const open = index < INITIAL_OPEN_SAMPLE_GROUPS ? "" : null;
    return el("details", { open }, el("summary", null, title), el("div", { class: "panel" }, table));
  }

  byId("samples").append(...samples.map(groupElement));
  noteLeftOut("samples", leftOut.samples, "region");
}

/** Table rows for memory blocks or allocation sites. Those under 0.1% of `totalBytes` start hidden. */
function memoryLines(items, totalBytes) {
  const line = ({ name, region, allocations, bytes }) =>
    el(
      "tr",
      null,
      el("td", { class: "name" }, wrappingName(name || "(no name)")),
      el("td", { class: "dim region" }, withWholeNumbers(region)),
      allocations == null ? null : el("td", null, withCommas(allocations)),
      el("td", { title: `${withCommas(bytes)} bytes` }, size(bytes)),
      shareCell(bytes / totalBytes || 0, { name: "", kind: "copy" }),
    );
  const isSmall = (item, index) => index > 0 && item.bytes * 1000 < totalBytes;
  const small = items.filter(isSmall);
  if (small.length < 2) return items.map(line);
  function click() {
    const lines = small.map(line);
    buttonLine.replaceWith(...lines);
    focusOnLine(lines[0]);
  }
  const button = el("button", { class: "link dim", click }, `Show ${withCommas(small.length)} more, each under 0.1%`);
  const buttonLine = el("tr", null, el("td", { class: "name", colspan: 5 }, button));
  return [...items.filter((item, index) => !isSmall(item, index)).map(line), buttonLine];
}

/** Add a plot and two tables for each memory space. A function to draw each plot is added to `redraws`. */
function showMemory({ memory, timeline, left_out: leftOut }, redraws) {
  for (const space of memory) {
    const canvas = el("canvas", { role: "img", "aria-label": `Bytes alive over time: ${space.text}` });
    const caption = el("p", { class: "caption" }, `${liveBytesTitle(space)}, up to ${size(Math.max(...space.levels))}`);
    const peakTable = tableOf(
      [space.processes > 1 ? "Alive at one process's peak" : "Alive at the peak", "Allocated in", "Size", "Of peak"],
      memoryLines(space.at_peak, space.peak_bytes),
    );
    const sitesTable = tableOf(
      ["Allocated most", "In", "Times", "Size in all", "Of all"],
      memoryLines(space.sites, space.allocated_bytes),
    );
    byId("memory").append(
      el("h3", null, space.space, el("small", null, space.text)),
      el("div", { class: "panel" }, caption, canvas, space.at_peak.length ? peakTable : null),
      el("div", { class: "panel", hidden: space.sites.length ? null : "" }, sitesTable),
    );
    const scale = () => new TimeScale(0, timeline.end_ns, 64, canvas.clientWidth - 12);
    redraws.push(() => {
      const context = resetCanvas(canvas, MEMORY_PLOT_HEIGHT);
      drawRuler(context, scale(), MEMORY_PLOT_HEIGHT);
      drawLiveBytes(context, scale(), space, RULER_HEIGHT + 10, MEMORY_PLOT_HEIGHT - RULER_HEIGHT - 20);
    });
    canvas.onpointermove = (event) => showTooltip(event, describeLiveBytes(space, scale().time(event.offsetX)));
    canvas.onpointerleave = hideTooltip;
  }
  noteLeftOut("memory", leftOut.memory, "space");
}

/** The tooltip lines for a memory space at a time, or null if the time is outside the run. */
function describeLiveBytes(space, ns) {
  const bytes = space.levels[Math.floor(ns / space.step_ns)];
  if (bytes === undefined) return null;
  return [liveBytesTitle(space), `up to ${size(bytes)} alive near ${timestamp(ns, space.step_ns)}`];
}

/** Show lines of text beside the pointer, with the first in bold. If `lines` is null, hide the tooltip. */
function showTooltip(event, lines) {
  const tooltip = byId("tip");
  tooltip.hidden = !lines;
  if (!lines) return;
  const [title, ...details] = lines;
  tooltip.replaceChildren(el("b", null, title), ...details.map((line) => el("div", null, line)));
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = event.clientY + 18 + tooltip.offsetHeight < clientHeight;
  const left = clamp(event.clientX + 12, 4, clientWidth - tooltip.offsetWidth - 4);
  const top = fitsBelow ? event.clientY + 18 : event.clientY - tooltip.offsetHeight - 8;
  tooltip.style.transform = `translate(${left}px, ${top}px)`;
}

function hideTooltip() {
  byId("tip").hidden = true;
}

/** Add a table of values that are already formatted. Each of `lines` is [name, texts]. */
function showValueTable(sectionId, headings, lines) {
  const line = ([name, texts, note]) =>
    el("tr", null, el("td", { class: "name" }, wrappingName(name, note)), texts.map((text) => el("td", null, text)));
  byId(sectionId).append(el("div", { class: "panel" }, tableOf(["Name", ...headings], lines.map(line))));
}

function showAbout({ about }) {
  byId("about-list").append(...about.flatMap(([label, text]) => [el("dt", null, label), el("dd", null, text)]));
}

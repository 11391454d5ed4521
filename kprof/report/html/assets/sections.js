// The parts of the page that only list what the summary says.

function showHeading({ facts, summary }) {
  const fact = ([label, value, isBad]) =>
    el("div", { class: isBad ? "bad" : null }, el("dt", null, label), el("dd", null, value));
  byId("facts").append(...facts.map(fact));
  byId("incomplete").hidden = summary.complete;
}

function showFindings({ findings, left_out: leftOut }) {
  const item = ({ code, severity, message }) =>
    el("li", { class: severity }, el("b", { title: severity }, code), el("span", null, message));
  const list = (some) => el("ul", { class: "findings" }, some.map(item));
  const [first, rest] = [findings.slice(0, 5), findings.slice(5)];
  byId("findings").append(list(first));
  if (rest.length) {
    byId("findings").append(el("details", null, el("summary", null, `${whole(rest.length)} more`), list(rest)));
  }
  noteLeftOut("findings", leftOut.findings, "finding");
}

function noteLeftOut(section, count, noun) {
  const text = `${plural(count ?? 0, `more ${noun}`)} would not fit in this file. --format json has them all.`;
  if (count) byId(section).append(el("p", { class: "note" }, text));
}

function showSamples({ samples, left_out: leftOut }) {
  const origin = ({ place, caller }) => [place, caller && `called by ${caller}`].filter(Boolean).join(", ");
  const group = (sample, index) => {
    const row = { name: sample.region, kind: sample.kind };
    const line = (one) =>
      el(
        "tr",
        null,
        el("td", { class: "name" }, el("div", null, one.name, el("small", { title: one.file }, origin(one)))),
        timeCell(one.total_ns),
        timeCell(one.self_ns),
        shareCell(sample.sampled_ns ? one.self_ns / sample.sampled_ns : null, row),
      );
    const table = tableOf(["Function", "Total", "Self", "Self, of sampled"], sample.functions.map(line));
    const title = [swatch(row), row.name, el("small", null, `${duration(sample.sampled_ns)} sampled`)];
    const panel = el("div", { class: "panel" }, table);
    return el("details", { open: index < 3 ? "" : null }, el("summary", null, title), panel);
  };
  byId("samples").append(...samples.map(group));
  noteLeftOut("samples", leftOut.samples, "region");
}

/** A line for each block or site. Those under a thousandth of the total wait behind a button. */
function memoryLines(items, total) {
  const line = ({ name, region, allocations, bytes }) =>
    el(
      "tr",
      null,
      el("td", { class: "name" }, el("div", null, name || "(no name)")),
      el("td", { class: "dim" }, region),
      allocations != null && el("td", null, whole(allocations)),
      el("td", { title: `${whole(bytes)} bytes` }, size(bytes)),
      shareCell(bytes / total || 0, { name: "", kind: "copy" }),
    );
  const isSmall = (item, index) => index > 0 && item.bytes * 1000 < total;
  const small = items.filter(isSmall);
  if (small.length < 2) return items.map(line);
  const click = () => fold.replaceWith(...small.map(line));
  const button = el("button", { class: "link dim", click }, `Show ${whole(small.length)} more, each under 0.1%`);
  const fold = el("tr", null, el("td", { class: "name", colspan: 5 }, button));
  return [...items.filter((item, index) => !isSmall(item, index)).map(line), fold];
}

function showMemory({ memory, timeline, left_out: leftOut }, redraws) {
  for (const space of memory) {
    const canvas = el("canvas", { role: "img", "aria-label": `Bytes alive over time: ${space.text}` });
    const blocks = memoryLines(space.at_peak, space.peak_bytes);
    const table = tableOf(["Alive at the peak", "Allocated in", "Size", "Of peak"], blocks);
    const places = memoryLines(space.sites, space.allocated_bytes);
    const sites = tableOf(["Allocated most", "In", "Times", "Size in all", "Of all"], places);
    byId("memory").append(
      el("h3", null, space.space, el("small", null, space.text)),
      el("div", { class: "panel" }, canvas, space.at_peak.length > 0 && table),
      el("div", { class: "panel", hidden: space.sites.length ? null : "" }, sites),
    );
    const scale = () => new Scale(0, timeline.end_ns, 64, canvas.clientWidth - 12);
    redraws.push(() => {
      const pen = penFor(canvas, 170);
      drawRuler(pen, scale(), 170);
      drawLevels(pen, scale(), space, RULER + 10, 170 - RULER - 20);
    });
    canvas.onpointermove = (event) => showTip(event, levelFacts(space, scale().time(event.offsetX)));
    canvas.onpointerleave = () => showTip();
  }
  noteLeftOut("memory", leftOut.memory, "space");
}

function levelFacts(space, ns) {
  const level = space.levels[Math.floor(ns / space.step_ns)];
  if (level === undefined) return null;
  const when = `near ${moment(ns, space.step_ns)}`;
  return [`${space.space} memory`, `up to ${size(level)} alive ${when}${space.processes > 1 ? ", in all processes" : ""}`];
}

/** Show a title and some lines beside the pointer, or with no lines, hide them. */
function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(el("b", null, lines[0]), ...lines.slice(1).map((line) => el("div", null, line)));
  const { clientWidth, clientHeight } = document.documentElement;
  const below = event.clientY + 18 + tip.offsetHeight < clientHeight;
  const left = clamp(event.clientX + 12, 4, clientWidth - tip.offsetWidth - 4);
  const top = below ? event.clientY + 18 : event.clientY - tip.offsetHeight - 8;
  tip.style.transform = `translate(${left}px, ${top}px)`;
}

function showFigures(section, headings, lines) {
  const line = ([name, figures]) =>
    el("tr", null, el("td", { class: "name" }, el("div", null, name)), figures.map((text) => el("td", null, text)));
  byId(section).append(el("div", { class: "panel" }, tableOf(headings, lines.map(line))));
}

function showAbout({ about }) {
  byId("about-list").append(...about.flatMap(([name, text]) => [el("dt", null, name), el("dd", null, text)]));
}

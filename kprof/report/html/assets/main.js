// The entry point: decodes the data that page.py embedded in the file, and fills in the page.

/** The bytes of a data block, which is compressed and then encoded in Base64. */
async function decodeBlock(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

const decodeJson = async (id) => JSON.parse(new TextDecoder().decode(await decodeBlock(id)));

/** The timeline's columns by name. Each is stored as the lowest byte of every value, then the next, and so on. */
function decodeColumns(buffer, { bars: barCount, byte_widths: byteWidths }) {
  const bytes = new Uint8Array(buffer);
  const columns = {};
  let offset = 0;
  for (const [name, byteWidth] of Object.entries(byteWidths)) {
    const column = new Float64Array(barCount);
    for (let byte = 0, weight = 1; byte < byteWidth; byte++, weight *= 256) {
      for (let i = 0; i < barCount; i++) column[i] += bytes[offset++] * weight;
    }
    columns[name] = column;
  }
  return columns;
}

/** Call the functions in `redraws` now, and whenever the theme or the window's size changes. */
function keepCanvasesDrawn(redraws) {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  function redrawAll() {
    readTheme();
    for (const redraw of redraws) redraw();
  }
  let chosenTheme = ""; // or "light" or "dark", which overrides the system's setting
  function applyTheme(name) {
    if (name) root.dataset.theme = name;
    else delete root.dataset.theme;
    redrawAll();
  }
  function chooseTheme(name) {
    chosenTheme = ["light", "dark"].includes(name) ? name : "";
    applyTheme(chosenTheme);
  }
  byId("theme").onclick = () => {
    const isDark = chosenTheme ? chosenTheme === "dark" : prefersDark.matches;
    chooseTheme(isDark ? "light" : "dark");
    savePlace();
  };
  keepInUrl("theme", () => chosenTheme, chooseTheme, { isPreference: true });
  // Paper is light. A canvas does not follow the style sheet, so it has to be drawn again.
  window.onbeforeprint = () => applyTheme("light");
  window.onafterprint = () => applyTheme(chosenTheme);
  prefersDark.onchange = matchMedia("print").onchange = window.onresize = redrawAll;
  redrawAll();
}

/** Hide each section that has nothing to show, and its link in the navigation bar. */
function hideEmptySections(data, flame) {
  const itemsBySection = {
    findings: data.findings,
    lines: data.lines,
    flame: flame.isEmpty ? [] : flame.frames,
    source: data.source ? [data.source] : [],
    timeline: data.timeline.tracks,
    history: data.history,
    tree: data.tree,
    table: data.rows,
    samples: data.samples,
    memory: data.memory,
    ranks: data.ranks,
    signatures: data.signatures,
    compilation: data.compilation,
    repeats: data.repeats,
  };
  for (const [id, items] of Object.entries(itemsBySection)) {
    byId(id).hidden = document.querySelector(`nav a[href="#${id}"]`).hidden = !items.length;
  }
}

/** Give each row the links to its source and its history, which the table shows beside its name. */
function addRowLinks({ rows }, source, histories) {
  const linked = rows.filter((row) => source.has(row) || histories.byRow.has(row));
  for (const row of linked) row.links = el("span", { class: "row-links" }, source.link(row, "source"), histories.link(row));
}

async function main() {
  const data = await decodeJson("summary-data");
  data.source = await decodeJson("source-data");
  const source = new SourceView(data.source, data.findings);
  const flame = new FlameGraph(await decodeJson("flame-data"), source);
  const histories = new HistoryView(data);
  const view = new Timeline(data, decodeColumns(await decodeBlock("timeline-data"), data.timeline));
  connectControls(view);
  const locate = (row) => locateRow(view, row);
  const redraws = [() => view.draw(), () => flame.draw()];
  showHeading(data);
  showFindings(data, source);
  showLines(data, source);
  showTree(data, locate);
  addRowLinks(data, source, histories);
  showTable(data, locate);
  showSamples(data);
  showMemory(data, redraws);
  for (const [id, noun] of [["signatures", "signature"], ["compilation", "compilation"]]) {
    showValueTable(id, data.headings[id], data[id]);
    noteLeftOut(id, data.left_out[id], noun);
  }
  showValueTable("ranks", data.headings.ranks, data.ranks);
  showValueTable("repeats", data.headings.repeats, data.repeats);
  showAbout(data);
  for (const [id, text] of Object.entries(data.notes)) byId(`${id}-note`).textContent = text;
  hideEmptySections(data, flame);
  byId("report").hidden = false;
  keepCanvasesDrawn(redraws);
  source.start();
  startKeepingPlace();
  return { data, view, flame, source, histories };
}

byId("cut-short").hidden = true; // this script comes after the data, so all of that is here
const ready = main(); // the browser tests wait for this promise
ready.catch((error) => {
  byId("failure").hidden = false;
  byId("failure").textContent =
    `This report cannot be shown (${error}). The file may be damaged or cut short, or the browser too old.`;
});

// Unpacks what page.py put in the file, and fills the page.

async function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

/** Each column comes as planes: the lowest byte of every number, then the next byte, and so on. */
function columnsIn(buffer, { pieces, planes }) {
  const bytes = new Uint8Array(buffer);
  const columns = {};
  let offset = 0;
  for (const [name, count] of Object.entries(planes)) {
    const column = (columns[name] = new Float64Array(pieces));
    for (let plane = 0, worth = 1; plane < count; plane++, worth *= 256) {
      for (let i = 0; i < pieces; i++) column[i] += bytes[offset++] * worth;
    }
  }
  return columns;
}

function followTheme(redraws) {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  function redraw() {
    readTheme();
    for (const draw of redraws) draw();
  }
  byId("theme").onclick = () => {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : dark.matches;
    root.dataset.theme = isDark ? "light" : "dark";
    redraw();
  };
  dark.onchange = window.onresize = redraw;
  redraw();
}

async function main() {
  const data = JSON.parse(new TextDecoder().decode(await unpack("summary-data")));
  const view = new Timeline(data, columnsIn(await unpack("timeline-data"), data.timeline));
  const locate = steer(view);
  const redraws = [() => view.draw()];
  showHeading(data);
  showFindings(data);
  showTree(data, locate);
  showTable(data, locate);
  showSamples(data);
  showMemory(data, redraws);
  showFigures("ranks", ["Name", "Min", "Mean", "Max", "Slowest rank", "Imbalance"], data.ranks);
  showFigures("repeats", ["Name", "Least", "Median", "Most", "Spread"], data.repeats);
  showAbout(data);
  for (const [id, text] of Object.entries(data.notes)) byId(`${id}-note`).textContent = text;
  const contents = {
    findings: data.findings,
    timeline: data.timeline.tracks,
    table: data.rows,
    samples: data.samples,
    memory: data.memory,
    ranks: data.ranks,
    repeats: data.repeats,
  };
  for (const [id, items] of Object.entries(contents)) {
    byId(id).hidden = document.querySelector(`nav a[href="#${id}"]`).hidden = !items.length;
  }
  byId("report").hidden = false;
  followTheme(redraws);
  return { data, view };
}

const ready = main();
ready.catch((error) => {
  byId("failure").hidden = false;
  byId("failure").textContent =
    `This report cannot be shown (${error}). The file may be cut short, or the browser too old.`;
});

// The tree, and the table of every row. Both put only some of their rows in the page at a time.

const PAGE = 100;

function nameButton(row, locate) {
  if (!row.kind) return el("span", { class: "dim" }, row.name);
  const attributes = { class: "link", title: row.whole ?? "Find it in the timeline", click: () => locate(row) };
  return el("button", attributes, swatch(row), row.name || "(no name)");
}

function showTree({ tree, summary }, locate) {
  const body = byId("tree-rows");
  const more = byId("tree-more");
  const hasChildren = (index) => tree[index + 1]?.depth > tree[index].depth;
  let limit = 2 * PAGE;
  let open = new Set();
  const isNotable = (node) => node.total_ns * 50 >= summary.wall_ns || tree.length <= 30;
  tree.forEach((node, index) => node.depth < 6 && isNotable(node) && open.add(index));

  function line(node, index) {
    const toggle = el("button", {
      class: "toggle",
      id: `node-${index}`,
      "aria-expanded": open.has(index),
      "aria-label": `What is inside ${node.name}`,
      click() {
        if (!open.delete(index)) open.add(index);
        draw();
        byId(`node-${index}`).focus({ preventScroll: true });
      },
    });
    const lead = hasChildren(index) ? toggle : el("span", { class: "toggle" });
    const indent = `margin-left:${Math.min(node.depth, 16) * 16}px`;
    return el(
      "tr",
      null,
      el("td", { class: "name" }, el("div", { style: indent }, lead, nameButton(node, locate))),
      el("td", null, callsText(node)),
      timeCell(node.total_ns),
      node.self_ns == null ? el("td") : timeCell(node.self_ns),
      shareCell(summary.wall_ns ? node.total_ns / summary.wall_ns : null, node),
    );
  }

  function draw() {
    const shown = [];
    let deepest = Infinity;
    tree.forEach((node, index) => {
      if (node.depth > deepest) return;
      deepest = open.has(index) ? Infinity : node.depth;
      shown.push(index);
    });
    body.replaceChildren(...shown.slice(0, limit).map((index) => line(tree[index], index)));
    more.hidden = shown.length <= limit;
    more.textContent = `Show more (${whole(shown.length - limit)} left)`;
  }

  more.onclick = () => ((limit += 5 * PAGE), draw());
  byId("tree-open").onclick = () => ((open = new Set(tree.keys())), draw());
  byId("tree-close").onclick = () => (open.clear(), draw());
  draw();
}

function columnsFor(rows) {
  const text = (title, key) => ({ title, key, isText: true, cell: (row) => textCell(row[key]) });
  const textCell = (value) => el("td", { class: "text dim" }, value);
  const time = (title, key) => ({ title, key, cell: (row) => timeCell(row[key]) });
  const figure = (title, key, write) => ({
    title,
    key,
    cell: (row) => el("td", { title: row[key] }, row[key] == null ? "-" : write(row[key])),
  });
  const always = [
    text("Kind", "kind"),
    { title: "Calls", key: "calls", cell: (row) => el("td", null, callsText(row)) },
    time("Total", "total_ns"),
    time("Self", "self_ns"),
    { title: "Of wall", key: "share", cell: (row) => shareCell(row.share, row) },
  ];
  const ifKnown = [
    time("Device", "device_ns"),
    time("Mean", "mean_ns"),
    time("Median", "p50_ns"),
    time("p99", "p99_ns"),
    time("Max", "max_ns"),
    time("Compiling", "compile_ns"),
    time("Idle", "idle_ns"),
    figure("Bytes", "bytes", size),
    figure("GB/s", "gb_per_s", rate),
    figure("GFLOP/s", "gflop_per_s", rate),
    figure("Allocated", "allocated_bytes", size),
    ...(rows.some((row) => row.threads > 1) ? [figure("Threads", "threads", whole)] : []),
    text("Space", "space"),
    text("Where", "place"),
    text("Remarks", "remarks"),
  ];
  return [...always, ...ifKnown.filter(({ key }) => rows.some((row) => row[key]))];
}

function showTable({ rows, left_out: leftOut }, locate) {
  const nameCell = (row) => el("td", { class: "name" }, el("div", null, nameButton(row, locate)));
  const columns = [{ title: "Name", key: "name", isText: true, cell: nameCell }, ...columnsFor(rows)];
  const [filter, kinds, more] = ["table-filter", "table-kind", "table-more"].map(byId);
  let sorted = rows;
  let limit = PAGE;

  function sortBy(column, heading) {
    const was = heading.getAttribute("aria-sort");
    const ascending = was ? was === "descending" : Boolean(column.isText);
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    const compare = column.isText ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
    sorted = [...rows].sort(({ [column.key]: a }, { [column.key]: b }) =>
      a == null || b == null ? (a == null) - (b == null) : compare(a, b) * (ascending ? 1 : -1),
    );
    draw();
  }

  function draw() {
    const wanted = filter.value.toLowerCase();
    const matches = (row) => [row.name, row.whole ?? "", row.place].some((text) => text.toLowerCase().includes(wanted));
    const found = sorted.filter((row) => (!kinds.value || row.kind === kinds.value) && matches(row));
    const line = (row) => el("tr", null, columns.map((column) => column.cell(row)));
    byId("table-rows").replaceChildren(...found.slice(0, limit).map(line));
    byId("table-count").textContent =
      (found.length < rows.length ? `${whole(found.length)} of ` : "") + plural(rows.length, "row");
    more.hidden = found.length <= limit;
    more.textContent = `Show more (${whole(found.length - limit)} left)`;
  }

  const headings = columns.map((column) => {
    const button = el("button", { class: "link", click: () => sortBy(column, heading) }, column.title);
    const heading = el("th", { scope: "col", class: column.isText ? "text" : null }, button);
    return heading;
  });
  byId("table-head").append(...headings);
  kinds.append(...[...new Set(rows.map((row) => row.kind))].sort().map((k) => el("option", null, k)));
  filter.oninput = kinds.oninput = () => ((limit = PAGE), draw());
  more.onclick = () => ((limit += 5 * PAGE), draw());
  if (rows.some((row) => (row.gb_per_s || row.gflop_per_s) && row.threads > 1)) {
    byId("table-note").textContent = "The rate of a row that ran on several threads is for each thread.";
  }
  noteLeftOut("table", leftOut.rows, "row");
  draw();
}

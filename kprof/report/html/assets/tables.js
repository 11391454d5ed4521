// The call tree, and the sortable table of all rows. Both can be long, so they start with only
// their first lines in the document, and have a button that adds more.

const INITIAL_TABLE_LINES = 100;
const INITIAL_TREE_LINES = 200;
const MORE_LINES = 500;
const MAX_INDENT_LEVELS = 16;

/** A row's name, as a button that calls `locate` to find the row in the timeline. */
function nameButton(row, locate) {
  if (!row.kind) return el("span", { class: "dim" }, row.name);
  const attributes = { class: "link", title: row.full_name ?? "Find it in the timeline", click: () => locate(row) };
  return el("button", attributes, swatch(row), withWholeNumbers(row.name || "(no name)"));
}

function updateMoreButton(button, remaining) {
  button.hidden = remaining <= 0;
  button.textContent = `Show more (${withCommas(remaining)} left)`;
}

/** Fill in the call tree. `tree` lists its nodes depth first, each with its depth. */
function showTree({ tree, summary }, locate) {
  const hasChildren = (index) => tree[index + 1]?.depth > tree[index].depth;
  let limit = INITIAL_TREE_LINES;
  // At first, expand the upper nodes that have 2% of the wall time, or in a small tree all of them.
  let expanded = new Set();
  tree.forEach((node, index) => {
    if (node.depth < 6 && (node.total_ns * 50 >= summary.wall_ns || tree.length <= 30)) expanded.add(index);
  });

  function toggleButton(index) {
    return el("button", {
      class: "toggle",
      id: `node-${index}`,
      "aria-expanded": expanded.has(index),
      "aria-label": `What is inside ${tree[index].name}`,
      click() {
        if (expanded.has(index)) expanded.delete(index);
        else expanded.add(index);
        draw();
        byId(`node-${index}`).focus({ preventScroll: true });
      },
    });
  }

  function line(index) {
    const node = tree[index];
    const toggle = hasChildren(index) ? toggleButton(index) : el("span", { class: "toggle" });
    const indent = `margin-left:${Math.min(node.depth, MAX_INDENT_LEVELS) * 16}px`;
    return el(
      "tr",
      null,
      el("td", { class: "name" }, el("div", { style: indent }, toggle, nameButton(node, locate))),
      el("td", null, callsText(node)),
      timeCell(node.total_ns),
      node.self_ns == null ? el("td") : timeCell(node.self_ns),
      shareCell(summary.wall_ns ? node.total_ns / summary.wall_ns : null, node),
    );
  }

  function draw() {
    const visible = [];
    let collapsedDepth = Infinity; // the depth of the collapsed node whose descendants are being skipped
    tree.forEach((node, index) => {
      if (node.depth > collapsedDepth) return;
      collapsedDepth = expanded.has(index) ? Infinity : node.depth;
      visible.push(index);
    });
    byId("tree-rows").replaceChildren(...visible.slice(0, limit).map(line));
    updateMoreButton(byId("tree-more"), visible.length - limit);
  }

  byId("tree-more").onclick = () => {
    limit += MORE_LINES;
    draw();
  };
  byId("tree-open").onclick = () => {
    expanded = new Set(tree.keys());
    draw();
  };
  byId("tree-close").onclick = () => {
    expanded.clear();
    draw();
  };
  draw();
}

// By the units of kprof/analysis/columns.py. A column with any other unit arrives as text.
const NUMBER_FORMATS = { time: duration, bytes: size, count: withCommas, fraction: percent, rate };

const isTextColumn = ({ unit }) => !Object.hasOwn(NUMBER_FORMATS, unit);

/** The cell of one row in one of the columns that the page's data lists. */
function cellOf(row, column, locate) {
  const value = row[column.key];
  if (column.key === "name") return el("td", { class: "name" }, el("div", null, nameButton(row, locate)));
  if (column.key === "calls") return el("td", null, callsText(row));
  if (column.key === "share") return shareCell(value, row);
  if (isTextColumn(column)) return el("td", { class: "text dim" }, value);
  if (column.unit === "time") return timeCell(value);
  return el("td", { title: value }, value == null ? "-" : NUMBER_FORMATS[column.unit](value));
}

/** A sorted copy of `rows`. Those with no value in the column go last, in either direction. */
function sortedBy(rows, column, ascending) {
  const compare = isTextColumn(column) ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  return [...rows].sort((first, second) => {
    const a = first[column.key];
    const b = second[column.key];
    if (a == null || b == null) return Number(a == null) - Number(b == null);
    return ascending ? compare(a, b) : compare(b, a);
  });
}

/** Fill in the table of all rows, and connect its controls for sorting and filtering. */
function showTable({ columns, rows, left_out: leftOut }, locate) {
  const filterInput = byId("table-filter");
  const kindSelect = byId("table-kind");
  let sorted = rows;
  let limit = INITIAL_TABLE_LINES;

  /** The first click sorts text up and numbers down. Another click reverses the order. */
  function sortBy(column, heading) {
    const previous = heading.getAttribute("aria-sort");
    const ascending = previous ? previous === "descending" : isTextColumn(column);
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    sorted = sortedBy(rows, column, ascending);
    draw();
  }

  function draw() {
    const query = filterInput.value.toLowerCase();
    const matches = (row) =>
      (!kindSelect.value || row.kind === kindSelect.value) &&
      [row.name, row.full_name ?? "", row.location].some((text) => text.toLowerCase().includes(query));
    const matching = sorted.filter(matches);
    const line = (row) => el("tr", null, columns.map((column) => cellOf(row, column, locate)));
    byId("table-rows").replaceChildren(...matching.slice(0, limit).map(line));
    const total = plural(rows.length, "row");
    byId("table-count").textContent =
      matching.length < rows.length ? `${withCommas(matching.length)} of ${total}` : total;
    updateMoreButton(byId("table-more"), matching.length - limit);
  }

  const headings = columns.map((column) => {
    const button = el("button", { class: "link", click: () => sortBy(column, heading) }, column.title);
    const heading = el("th", { scope: "col", class: isTextColumn(column) ? "text" : null }, button);
    return heading;
  });
  byId("table-head").append(...headings);
  const kinds = [...new Set(rows.map((row) => row.kind))].sort();
  kindSelect.append(...kinds.map((kind) => el("option", null, kind)));
  filterInput.oninput = kindSelect.oninput = () => {
    limit = INITIAL_TABLE_LINES;
    draw();
  };
  byId("table-more").onclick = () => {
    limit += MORE_LINES;
    draw();
  };
  if (rows.some((row) => (row.gb_per_s || row.gflop_per_s) && row.threads > 1)) {
    byId("table-note").textContent = "For a row that ran on several threads, the rates are per thread.";
  }
  noteLeftOut("table", leftOut.rows, "row");
  draw();
}

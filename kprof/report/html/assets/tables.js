// The call tree, and the sortable table of all rows. Both can be long, so they start with only
// their first lines in the document, and have a button that adds more.

const INITIAL_TABLE_LINES = 100;
const INITIAL_TREE_LINES = 200;
const MORE_LINES = 500;
const MAX_INDENT_LEVELS = 16;
const WORKERS_NOTE = "The times inside it are added up over parallel workers, so they exceed its own.";

/** A row's name. If the timeline has the row's slowest call, it is a button that calls `locate`. */
function nameButton(row, locate) {
  if (!row.kind) return el("span", { class: "dim" }, row.name);
  const content = [swatch(row), ...withWholeNumbers(rowTitle(row))];
  if (!row.slowest) return el("span", { class: "title", title: row.full_name }, content);
  const title = row.full_name ?? "Go to its slowest call";
  return el("button", { class: "link title", title, click: () => locate(row) }, content);
}

/**
 * Update the button under a table that has `remaining` lines still to show. If pressing the button has just
 * added lines, move the focus to the first of them, since the button is now out of view or gone.
 */
function updateMoreButton(button, remaining) {
  const added = Number(button.dataset.remaining) - Math.max(remaining, 0);
  if (document.activeElement === button && added > 0) {
    focusOnLine([...button.previousElementSibling.querySelectorAll("tbody > tr")].at(-added));
  }
  button.dataset.remaining = Math.max(remaining, 0);
  button.hidden = remaining <= 0;
  button.textContent = `Show more (${withCommas(remaining)} left)`;
}

/** Move the focus to a table's line: to its first control if it has one. */
function focusOnLine(line) {
  if (line) focusOn(line.querySelector("a, button") ?? line);
}

/** Keep in the URL how many lines a table shows. `get` returns that, and `set` changes it and redraws. */
function keepLimitInUrl(key, initial, get, set) {
  keepInUrl(key, () => (get() === initial ? "" : String(get())), (text) => set(Math.max(Number(text) || 0, initial)));
}

/** Fill in the call tree. `tree` lists its nodes depth first, each with its depth. */
function showTree({ tree, summary }, locate) {
  const hasChildren = (index) => tree[index + 1]?.depth > tree[index].depth;
  let limit = INITIAL_TREE_LINES;
  // How the tree starts out, by name. At first, the upper nodes that have 2% of the wall time are
  // expanded, or in a small tree all of them.
  const presets = new Map([
    ["", (node) => node.depth < 6 && (node.total_ns * 50 >= summary.wall_ns || tree.length <= 30)],
    ["all", () => true],
    ["none", () => false],
  ]);
  let preset = "";
  let toggled = new Set(); // the indexes of the nodes that the reader has changed since
  const isExpanded = (index) => presets.get(preset)(tree[index]) !== toggled.has(index);

  function startFrom(name, toggledIndexes = []) {
    preset = presets.has(name) ? name : "";
    toggled = new Set(toggledIndexes);
    draw();
  }

  // The nodes whose children add up to more than they do, which only workers running at once can cause.
  const exceededByChildren = new Set();
  const ancestors = []; // {index, childrenNs}, by depth
  tree.forEach((node, index) => {
    ancestors[node.depth] = { index, childrenNs: 0 };
    const parent = ancestors[node.depth - 1];
    if (parent && (parent.childrenNs += node.total_ns) > tree[parent.index].total_ns) {
      exceededByChildren.add(parent.index);
    }
  });

  function toggleButton(index) {
    return el("button", {
      class: "toggle",
      id: `node-${index}`,
      "aria-expanded": isExpanded(index),
      "aria-label": `What is inside ${tree[index].name}`,
      click() {
        if (!toggled.delete(index)) toggled.add(index);
        draw();
        byId(`node-${index}`).focus({ preventScroll: true });
      },
    });
  }

  function line(index) {
    const node = tree[index];
    const toggle = hasChildren(index) ? toggleButton(index) : el("span", { class: "toggle" });
    const indent = `--depth:${Math.min(node.depth, MAX_INDENT_LEVELS)}`;
    const note = exceededByChildren.has(index) && isExpanded(index) ? el("div", { class: "remark" }, WORKERS_NOTE) : null;
    const name = el("div", { class: "wrapping" }, nameButton(node, locate), note);
    return el(
      "tr",
      null,
      el("td", { class: "name" }, el("div", { class: "indented", style: indent }, toggle, name)),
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
      collapsedDepth = isExpanded(index) ? Infinity : node.depth;
      visible.push(index);
    });
    byId("tree-rows").replaceChildren(...visible.slice(0, limit).map(line));
    updateMoreButton(byId("tree-more"), visible.length - limit);
  }

  byId("tree-more").onclick = () => {
    limit += MORE_LINES;
    draw();
  };
  byId("tree-open").onclick = () => startFrom("all");
  byId("tree-close").onclick = () => startFrom("none");
  keepInUrl("tree", () => [preset, ...toggled].join("."), (text) => {
    const [name, ...indexes] = text.split(".");
    startFrom(name, indexes.map(Number));
  });
  keepLimitInUrl("tree-lines", INITIAL_TREE_LINES, () => limit, (lines) => {
    limit = lines;
    draw();
  });
  draw();
}

// By the units of kprof/analysis/columns.py. A column with any other unit arrives as text.
const NUMBER_FORMATS = { time: duration, bytes: size, count: withCommas, fraction: percent, rate };

// A row's file and line are in the cell of its name, but have a heading of their own to sort by.
const PLACE_COLUMN = { key: "location", title: "Where", unit: "text" };

const isTextColumn = ({ unit }) => !Object.hasOwn(NUMBER_FORMATS, unit);

/** The text of one row in one of the columns that the page's data lists. */
function cellText(row, { key, unit }) {
  const value = row[key];
  if (key === "name") return [rowTitle(row), row.location, ...row.remarks].join(" ");
  if (key === "kind") return kindText(value);
  if (key === "calls") return callsText(row);
  if (isTextColumn({ unit })) return value ?? "";
  return value == null ? "-" : NUMBER_FORMATS[unit](value);
}

/** The cell with a row's name. Its place in the source is beside the name, and its remarks are under that. */
function nameCell(row, locate) {
  const hasPlace = row.location && !row.name.endsWith(row.location);
  const place = hasPlace ? el("small", { class: "place" }, withWholeNumbers(row.location)) : null;
  const remarks = row.remarks.map((text) => el("div", { class: "remark" }, withWholeNumbers(text)));
  const content = [nameButton(row, locate), place, row.links, ...remarks];
  return el("td", { class: "name" }, el("div", { class: "wrapping" }, content));
}

function cellOf(row, column, locate) {
  const value = row[column.key];
  if (column.key === "name") return nameCell(row, locate);
  if (column.key === "share") return shareCell(value, row);
  if (column.unit === "time") return timeCell(value);
  return el("td", isTextColumn(column) ? { class: "text dim" } : { title: value }, cellText(row, column));
}

/** A sorted copy of `rows`. Those with no value in the column go last, in either direction. */
function sortedBy(rows, column, ascending) {
  const compare = isTextColumn(column) ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  const isMissing = (value) => value == null || value === "";
  return [...rows].sort((first, second) => {
    const a = first[column.key];
    const b = second[column.key];
    if (isMissing(a) || isMissing(b)) return Number(isMissing(a)) - Number(isMissing(b));
    return ascending ? compare(a, b) : compare(b, a);
  });
}

/** Fill in the table of all rows, and connect its controls for sorting and filtering. */
function showTable({ columns, rows, left_out: leftOut }, locate) {
  const filterInput = byId("table-filter");
  const kindSelect = byId("table-kind");
  let sorted = rows;
  let sortOrder = ""; // a column's key, after "-" if the order is descending
  let limit = INITIAL_TABLE_LINES;

  function sortIn(order) {
    const ascending = !order.startsWith("-");
    const column = [...sortButtons.keys()].find(({ key }) => key === order.replace(/^-/, ""));
    for (const heading of headings) heading.removeAttribute("aria-sort");
    for (const [each, button] of sortButtons) button.classList.toggle("sorted", each === column);
    sortButtons.get(column)?.parentElement.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    sortOrder = column ? order : "";
    sorted = column ? sortedBy(rows, column, ascending) : rows;
    draw();
  }

  /** The first click sorts text up and numbers down. Another click reverses the order. */
  function sortBy(column) {
    const [first, second] = isTextColumn(column) ? ["", "-"] : ["-", ""];
    sortIn((sortOrder === first + column.key ? second : first) + column.key);
  }

  const nameAndPlace = (row) => [rowTitle(row), row.full_name, row.location].join(" ");
  const wholeLines = new Map(); // by row; formatting every cell is too slow to repeat for each key
  function wholeLine(row) {
    if (!wholeLines.has(row)) wholeLines.set(row, columns.map((column) => cellText(row, column)).join(" "));
    return wholeLines.get(row);
  }

  function draw() {
    const kind = kindSelect.value;
    const ofKind = sorted.filter((row) => !kind || row.kind === kind || (kind === "kernel" && isKernel(row.kind)));
    const matching = search(filterInput.value, ofKind, nameAndPlace, wholeLine);
    const line = (row) => el("tr", null, columns.map((column) => cellOf(row, column, locate)));
    byId("table-rows").replaceChildren(...matching.slice(0, limit).map(line));
    const total = plural(rows.length, "row");
    byId("table-count").textContent =
      matching.length < rows.length ? `${withCommas(matching.length)} of ${total}` : total;
    updateMoreButton(byId("table-more"), matching.length - limit);
  }

  function setLimit(count) {
    limit = count;
    draw();
  }

  const sortButtons = new Map(); // by column
  function sortButton(column) {
    sortButtons.set(column, el("button", { class: "link", click: () => sortBy(column) }, column.title));
    return sortButtons.get(column);
  }
  const headings = columns.map((column) => {
    const hasPlaces = column.key === "name" && rows.some((row) => row.location);
    const attributes = { scope: "col", class: isTextColumn(column) ? "text" : null };
    return el("th", attributes, sortButton(column), hasPlaces && sortButton(PLACE_COLUMN));
  });
  byId("table-head").append(...headings);
  kindSelect.append(...kindOptions(rows));
  filterInput.oninput = kindSelect.oninput = () => setLimit(INITIAL_TABLE_LINES);
  byId("table-more").onclick = () => setLimit(limit + MORE_LINES);
  for (const [key, control] of [["filter", filterInput], ["kind", kindSelect]]) {
    keepInUrl(key, () => control.value, (text) => {
      control.value = text;
      if (control.value !== text) control.value = ""; // the list has no such kind
      draw();
    });
  }
  keepInUrl("sort", () => sortOrder, sortIn);
  keepLimitInUrl("rows", INITIAL_TABLE_LINES, () => limit, setLimit);
  if (rows.some((row) => (row.gb_per_s || row.gflop_per_s) && row.threads > 1)) {
    byId("table-note").textContent = "For a row that ran on several threads, the rates are per thread.";
  }
  noteLeftOut("table", leftOut.rows, "row");
  draw();
}

/** The choices of the filter by kind. "kernel" covers every kind of kernel, which are listed if there are several. */
function kindOptions(rows) {
  const kinds = [...new Set(rows.map((row) => row.kind))];
  const kernelKinds = kinds.filter(isKernel);
  const choices = kinds.filter((kind) => kernelKinds.length > 1 || !isKernel(kind));
  if (kernelKinds.length) choices.push("kernel");
  choices.sort((a, b) => kindText(a).localeCompare(kindText(b)));
  return choices.map((value) => el("option", { value }, kindText(value)));
}

// Annotated source, and the links that lead to it. A page has it only if it was written with --source.

const SOURCE_CONTEXT_LINES = 8; // shown before and after a line that has a time or a note
const MAX_UNFOLDED_LINES = 300; // in a longer file, the stretches between those lines start folded
const UNFOLD_LINES = 500;

const PYTHON_KEYWORDS =
  "and|as|assert|async|await|break|class|continue|def|del|elif|else|except|finally|for|from|global|if|import|in|is|lambda|nonlocal|not|or|pass|raise|return|try|while|with|yield|None|True|False";
const PYTHON_TOKEN = new RegExp(
  String.raw`(#.*)|("""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?)|\b(?:${PYTHON_KEYWORDS})\b`,
  "g",
);

/** Split Python code into lines, each a list of [CSS class or null, text]. */
function tokenLines(code) {
  const lines = [[]];
  function add(style, text) {
    text.split("\n").forEach((part, index) => {
      if (index) lines.push([]);
      if (part) lines.at(-1).push([style, part]);
    });
  }
  let end = 0;
  for (const { 0: token, 1: comment, 2: string, index } of code.matchAll(PYTHON_TOKEN)) {
    add(null, code.slice(end, index));
    add(comment ? "comment" : string ? "string" : "keyword", token);
    end = index + token.length;
  }
  add(null, code.slice(end));
  return lines;
}

const tokenNodes = (tokens) => tokens.map(([style, text]) => (style ? el("span", { class: style }, text) : text));

/** Python code as nodes, with its keywords, strings and comments coloured. */
const highlightedCode = (code) => tokenLines(code).flatMap((line, index) => [index ? "\n" : "", ...tokenNodes(line)]);

/** Shows one file at a time. A place is an object with a `source_id`, which numbers a file, and a `line`. */
class SourceView {
  /** `source` is null in a page without source. */
  constructor(source, findings) {
    this.files = source?.files ?? [];
    this.findings = findings;
    this.place = null; // the marked line
    this.fileId = this.files.findIndex((file) => file.excerpts.length);
    this.unfolded = new Set(); // the numbers of the lines that are shown
    this.maxSelfNs = 1;
    for (const file of this.files) {
      for (const times of Object.values(file.times)) this.maxSelfNs = Math.max(this.maxSelfNs, times.self_ns);
    }
    byId("source-note").textContent = source?.note ?? "";
    byId("source-table").hidden = byId("source-file").hidden = byId("source-help").hidden = this.fileId < 0;
    if (this.fileId >= 0) this.connectControls();
  }

  connectControls() {
    const select = byId("source-file");
    const label = ({ name, path, share_text: share }) =>
      (this.files.filter((other) => other.name === name).length > 1 ? path : name) + (share ? ` (${share})` : "");
    this.files.forEach((file, id) => file.excerpts.length && select.append(el("option", { value: id }, label(file))));
    select.oninput = () => this.show(Number(select.value), null);
    onEscape(() => {
      byId("source-table").querySelector("tr.marked")?.classList.remove("marked");
      this.place = null;
    });
    const firstId = this.fileId;
    const save = () => (this.place || this.fileId !== firstId ? `${this.fileId}:${this.place?.line ?? ""}` : "");
    keepInUrl("source", save, (text) => {
      const [id, line] = text.split(":").map(Number);
      const isFile = text && this.files[id]?.excerpts.length;
      this.show(isFile ? id : firstId, isFile && this.has({ source_id: id, line }) ? line : null);
    });
  }

  /** Whether the page has the text of a place. */
  has({ source_id: id, line }) {
    return this.files[id]?.excerpts.some(([first, lines]) => first <= line && line < first + lines.length) ?? false;
  }

  /** A link to a place, or null if the page does not have its text. */
  link(place, ...content) {
    if (!this.has(place)) return null;
    const click = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return; // it opens in another tab
      event.preventDefault();
      this.goTo(place);
    };
    const href = `#source?source=${place.source_id}:${place.line}`;
    return el("a", { class: "place", href, title: "Show the source", click }, ...content);
  }

  linkOrText(place, text) {
    return this.link(place, withWholeNumbers(text)) ?? el("span", { class: "place" }, withWholeNumbers(text));
  }

  goTo({ source_id: id, line }) {
    jumpTo("source", () => {
      this.show(id, line);
      focusOn(byId(`line-${line}`));
    });
  }

  /** Show the first file at its hottest line. Call this once the page is visible. */
  start() {
    if (this.fileId >= 0) this.show(this.fileId, null);
  }

  /** Show a file, with `line` marked. If that is null, scroll to the file's hottest line. */
  show(id, line) {
    const file = this.files[id];
    this.fileId = byId("source-file").value = id;
    this.place = line ? { source_id: id, line } : null;
    file.tokens ??= new Map(
      file.excerpts.flatMap(([first, lines]) => tokenLines(lines.join("\n")).map((tokens, i) => [first + i, tokens])),
    );
    const timed = Object.keys(file.times).map(Number);
    const notable = [...timed, ...Object.keys(file.notes).map(Number), ...this.findingsIn(id).map((each) => each.line)];
    this.unfolded = new Set(file.tokens.size <= MAX_UNFOLDED_LINES ? file.tokens.keys() : []);
    const first = file.excerpts[0][0];
    for (const number of [...notable, line ?? first]) {
      for (let i = -SOURCE_CONTEXT_LINES; i <= SOURCE_CONTEXT_LINES; i++) this.unfolded.add(number + i);
    }
    this.draw();
    const hottest = timed.sort((a, b) => file.times[b].self_ns - file.times[a].self_ns)[0];
    const panel = byId("source-table");
    panel.scrollTo(0, byId(`line-${line ?? hottest ?? first}`).offsetTop - panel.clientHeight / 3);
  }

  findingsIn(id) {
    return this.findings.filter((finding) => finding.source_id === id && finding.line);
  }

  draw() {
    const file = this.files[this.fileId];
    const hasWaiting = Object.values(file.times).some(({ cells }) => cells[2]);
    const headings = ["Self", "Total", ...(hasWaiting ? ["Waiting"] : []), "Line", file.name];
    const findings = this.findingsIn(this.fileId);
    const rows = [];
    const stateOf = (number) => (!file.tokens.has(number) ? "absent" : this.unfolded.has(number) ? "shown" : "folded");
    for (let number = 1; number <= file.line_count; ) {
      const state = stateOf(number);
      let next = number + 1;
      while (state !== "shown" && next <= file.line_count && stateOf(next) === state) next++;
      if (state === "shown") rows.push(this.lineRow(file, number, hasWaiting, findings));
      else rows.push(this.gapRow(number, next, state === "folded", headings.length));
      number = next;
    }
    byId("source-table").replaceChildren(tableOf(headings, rows));
  }

  lineRow(file, number, hasWaiting, findings) {
    const { cells, self_ns: selfNs } = file.times[number] ?? { cells: ["", "", ""], self_ns: 0 };
    const tokens = file.tokens.get(number);
    const notes = [...(file.notes[number] ?? [])];
    for (const { line, code, saving_ns: savingNs } of findings) {
      if (line === number) notes.push(["finding", code + (savingNs ? `: could save up to ${duration(savingNs)}` : "")]);
    }
    const indent = `--indent:${Math.min(tokens[0]?.[1].match(/^ */)[0].length ?? 0, 24)}ch`;
    const note = ([style, text]) => el("div", { class: `line-note ${style}` }, el("span", null, text));
    const attributes = {
      id: `line-${number}`,
      class: number === this.place?.line ? "marked" : null,
      style: selfNs ? `--heat:${(4 + (28 * selfNs) / this.maxSelfNs).toFixed(1)}%` : null,
    };
    return el(
      "tr",
      attributes,
      el("td", { title: selfNs ? duration(selfNs) : null }, cells[0]),
      el("td", { class: "dim" }, cells[1]),
      hasWaiting ? el("td", { class: "dim" }, cells[2]) : null,
      el("td", { class: "dim" }, number),
      el("td", { class: "code", style: indent }, el("code", null, tokenNodes(tokens)), notes.map(note)),
    );
  }

  /** A table row in place of the lines from `first` up to `end`. If they are folded, it unfolds them. */
  gapRow(first, end, isFolded, columnCount) {
    const lines = end - first > 1 ? `lines ${first} to ${end - 1}` : `line ${first}`;
    const click = () => {
      for (let number = first; number < Math.min(end, first + UNFOLD_LINES); number++) this.unfolded.add(number);
      const { scrollTop } = byId("source-table");
      this.draw();
      byId("source-table").scrollTop = scrollTop;
      focusOn(byId(`line-${first}`));
    };
    const content = isFolded ? el("button", { class: "link", click }, `Show ${lines}`) : `This page lacks ${lines}`;
    return el("tr", { class: "gap" }, el("td", { class: "code dim", colspan: columnCount }, content));
  }
}

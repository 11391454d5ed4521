// The top of the page, which answers where the time went: the findings, and the hottest lines.

const INITIAL_FINDINGS = 3;

/** List the findings, which come sorted by their saving. `source` is the page's SourceView. */
function showFindings({ findings, summary, left_out: leftOut }, source) {
  function saving(ns) {
    const share = summary.wall_ns ? el("small", null, `${percent(ns / summary.wall_ns)} of the wall time`) : null;
    return el("span", { class: "saving" }, "could save up to ", el("strong", null, duration(ns)), share);
  }

  function item(finding) {
    const heading = el(
      "div",
      { class: "finding-heading" },
      el("b", { title: finding.severity }, finding.code),
      finding.location ? source.linkOrText(finding, finding.location) : null,
      finding.saving_ns ? saving(finding.saving_ns) : null,
    );
    const code = finding.suggestion ? el("pre", null, highlightedCode(finding.suggestion)) : null;
    return el("li", { class: finding.severity }, heading, el("p", null, finding.message), code);
  }

  const list = (items) => el("ul", { class: "findings" }, items.map(item));
  // An error says that the report may mislead, so it is never hidden.
  const shown = findings.filter(({ severity }) => severity === "error").length + INITIAL_FINDINGS;
  byId("findings").append(list(findings.slice(0, shown)));
  const others = findings.slice(shown);
  if (others.length) {
    const label = el("summary", null, plural(others.length, "more finding"));
    byId("findings").append(el("details", null, label, list(others)));
  }
  noteLeftOut("findings", leftOut.findings, "finding");
}

/** Fill in the table of the hottest lines. It starts with those of the text report. */
function showLines({ lines, lines_title: title, left_out: leftOut }, source) {
  /** A line's figures, and under them its source and where its time went, which get the whole width. */
  function rowGroup(line) {
    const share = shareCell(line.share, { name: "", kind: "compile" });
    share.firstChild.textContent = line.share_text; // it has the mark for an uncertain share
    const name = el("small", null, withWholeNumbers(line.function));
    const place = el("div", { class: "wrapping" }, source.linkOrText(line, line.location), name);
    const onlyWaits = !line.total_ns; // and then its details say only that
    const figures = onlyWaits
      ? el("td", { colspan: 3 }, `waited ${duration(line.waiting_ns)}`)
      : [timeCell(line.self_ns), timeCell(line.total_ns), share];
    const notes = [
      line.source && el("code", null, highlightedCode(line.source)),
      !onlyWaits && line.details && el("div", { class: "dim" }, withWholeNumbers(line.details)),
      line.verdict && el("div", { class: line.is_vector ? "vector" : "scalar" }, withWholeNumbers(line.verdict)),
    ].filter(Boolean);
    return el(
      "tbody",
      null,
      el("tr", null, el("td", { class: "name" }, place), figures),
      notes.length ? el("tr", null, el("td", { class: "text", colspan: 4 }, notes)) : null,
    );
  }

  let showsAll = false;
  function draw(all) {
    showsAll = all;
    const shown = lines.filter((line) => all || line.is_top);
    const table = tableOf(["Line", "Self", "Total", "Of CPU time"], []);
    table.tBodies[0].replaceWith(...shown.map(rowGroup));
    byId("lines-table").replaceChildren(table);
    updateMoreButton(byId("lines-more"), lines.length - shown.length);
  }

  byId("lines-title").textContent = title;
  byId("lines-more").onclick = () => {
    draw(true);
    focusOn(byId("lines-table").querySelectorAll("tbody")[lines.findIndex((line) => !line.is_top)]);
  };
  keepInUrl("lines", () => (showsAll ? "all" : ""), (text) => draw(text === "all"));
  draw(false);
  noteLeftOut("lines", leftOut.lines, "line");
}

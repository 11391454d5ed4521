"""The summary as an HTML fragment, for notebooks and for browsers without JavaScript.

It has no script and no style sheet, and inherits the text colour, so it suits any notebook theme.
"""

from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

from kprof.analysis.names.shorten import shortened
from kprof.analysis.schema import KERNEL_KINDS, Finding, Mark, Row, SummaryData, ranked_ns
from kprof.common import units
from kprof.report import compilations, history, hot_lines, tables, usage
from kprof.report.html import content
from kprof.report.html.content import MAX_MESSAGE_LENGTH, display_text
from kprof.report.notebook_cells import with_cell_names
from kprof.report.phrases import (
    block_text,
    comma_separated,
    finding_text,
    folding_sentence,
    loop_split_text,
    marks_text,
    memory_text,
    rates_text,
    sample_title,
    scope_sentences,
)
from kprof.report.tables import TOP_KERNELS, TOP_OTHERS, calls_text

#: By a row's kind or a finding's severity. Each is legible on both white and black.
_COLOURS = {
    **dict.fromkeys((*KERNEL_KINDS, "loop"), "#3fa66b"),
    "region": "#4a97dd",
    "fence": "#e0605a",
    "copy": "#8d78e0",
    "compile": "#d9a520",
    "section": "#d268b4",
    "error": "#e5484d",
    "warning": "#c98200",
    "info": "#3f8fdc",
}
_CELL_STYLE = "padding:2px 10px;border:0;white-space:nowrap"
_LEFT = f"{_CELL_STYLE};text-align:left"
_RIGHT = f"{_CELL_STYLE};text-align:right"
_CODE_STYLE = "white-space:pre;background:none;color:inherit;padding:0"
_OPEN_ROW = '<tr style="background:none">'
_OPEN_TABLE = (
    '<table style="border-collapse:collapse;table-layout:auto;margin:0;border:0;'
    'color:inherit;font:inherit">'
)
_OPEN_SCROLLER = '<div style="overflow-x:auto">'
# The classes stop MathJax from reading a name with dollar signs as a formula.
_OPEN_FRAGMENT = (
    '<div class="tex2jax_ignore mathjax_ignore" style="font:13px/1.4 system-ui,sans-serif">'
)
_OPEN_DETAILS = (
    '<details><summary style="cursor:pointer;margin-top:8px;opacity:.7">'
    "Details of each kernel, loop and compilation</summary>"
)
_SHARE_HEADING = "% of wall time"
_MIN_TREE_NODES = 20
_MAX_INDENT_LEVELS = 12
_MAX_SITES = 3
# In characters: a name in the first column, and a name inside a heading or a note.
_NAME_LENGTH = 100
_TITLE_LENGTH = 100
_SHORT_NAME_LENGTH = 40


class Display:
    """A summary for IPython to display: as HTML in a notebook, and as text in a terminal."""

    def __init__(
        self,
        summary: SummaryData,
        top: int | None = None,
        full: bool = False,
        title: str | None = None,
        how_to_see_more: str | None = None,
    ) -> None:
        """The arguments are those of the text report's `draw_report`."""
        self._summary = with_cell_names(summary)
        self._top, self._full, self._title = top, full, title
        self._how_to_see_more = how_to_see_more

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from kprof.report.canvas import Canvas
        from kprof.report.text.summary import SEE_MORE_IN_PYTHON, draw_report

        summary, top, full, title = self._summary, self._top, self._full, self._title
        more = self._how_to_see_more or SEE_MORE_IN_PYTHON
        text = draw_report(summary, Canvas(), top, full, title=title, how_to_see_more=more).plain()
        top = top or (tables.FULL_ROWS if full else None)
        return {"text/plain": text, "text/html": fragment(summary, top, title, brief=not top)}


def fragment(
    summary: SummaryData, top: int | None = None, title: str | None = None, brief: bool = False
) -> str:
    """Return the summary as HTML. `top` is the number of rows in each table.

    `title` goes in the heading. With `brief`, the tables that list the tree's rows again are
    collapsed, unless they have a GPU's times.
    """
    summary = shortened(summary)
    html = [_OPEN_FRAGMENT, _heading(summary, title), _OPEN_SCROLLER, _OPEN_TABLE]
    if content.has_tree(summary):
        html += _tree(summary, max(top or 0, _MIN_TREE_NODES))
    rankings = [
        line
        for heading, kinds, default_limit in tables.RANKINGS
        if (rows := tables.rows_to_rank(kinds, summary["rows"]))
        for line in _ranking(heading, rows, summary, top or default_limit)
    ]
    is_collapsed = brief and all(row["device_ns"] is None for row in summary["rows"])
    # These sections share one HTML table, so that their columns line up.
    if not is_collapsed:
        html += rankings
    if top:
        html += _value_table(compilations.signature_table(summary, top))
        html += _value_table(compilations.compilation_table(summary, top))
    html += _samples(summary, top or TOP_OTHERS)
    html += _value_table(tables.rank_table(summary, top or TOP_KERNELS))
    spread = tables.spread_table(summary, top or TOP_OTHERS)
    html += _value_table(spread._replace(title="Over the repeats"))
    html += _value_table(tables.process_table(summary, top or TOP_OTHERS))
    html.append("</table></div>")
    if is_collapsed and rankings:
        html += [_OPEN_DETAILS, _OPEN_SCROLLER, _OPEN_TABLE, *rankings, "</table></div></details>"]
    if note := content.tree_note(summary):
        html.append(_paragraph("", note))
    if split := compilations.split_text(summary):
        html.append(_paragraph("Compilation:", split))
    html += _extra_metrics(summary, top or TOP_KERNELS)
    html += _history(summary, top or TOP_OTHERS)
    html += _memory(summary, top or TOP_OTHERS)
    html += _marks(summary["marks"], top or TOP_OTHERS)
    html += _hottest_lines(summary, hot_lines.FULL_LINES if top == tables.FULL_ROWS else top)
    html += _findings(summary["findings"], top or TOP_OTHERS)
    html.append("</div>")
    return "\n".join(html)


def _heading(summary: SummaryData, title: str | None) -> str:
    headlines = (
        f"{escape(label)} {_bold(value, 'error' if is_error else '')}"
        for label, value, is_error in content.headlines(summary)
    )
    if title:
        heading = f"<div><b>kprof: {escape(display_text(title, _TITLE_LENGTH))}</b></div>"
        heading += f"<div>{' &middot; '.join(headlines)}</div>"
    else:
        heading = f"<div><b>kprof</b> &middot; {' &middot; '.join(headlines)}</div>"
    heading += "".join(_paragraph("", sentence) for sentence in scope_sentences(summary))
    if folding := folding_sentence(summary):
        heading += _paragraph("", folding)
    if shortage := usage.shortage_sentence(summary):
        heading += _paragraph("", shortage)
    if not (summary["complete"] or summary["running"]):
        heading += _paragraph("This trace is incomplete:", "see the findings.", "error")
    return heading


def _tree(summary: SummaryData, limit: int) -> Iterator[str]:
    yield _heading_row("Where the time went", [*tables.TREE_HEADINGS, _SHARE_HEADING])
    for line in content.tree_lines(summary, limit):
        cells = (
            "" if line.calls is None else calls_text(line.calls, line.unfinished),
            units.duration(line.total_ns),
            "" if line.self_ns is None else units.duration(line.self_ns),
        )
        yield _time_row(line.name, line.kind, cells, line.total_ns, summary["wall_ns"], line.depth)


def _ranking(title: str, rows: list[Row], summary: SummaryData, limit: int) -> Iterator[str]:
    """Yield the table rows for the first `limit` of `rows`, and one for all the others."""
    columns, wall_ns = tables.main_columns(), summary["wall_ns"]
    yield _heading_row(title, [*(column.heading for column in columns), _SHARE_HEADING])
    for row in rows[:limit]:
        cells = tables.format_cells(row, columns)
        name = tables.distinct_name(row)
        yield _time_row(name, row["kind"], cells, ranked_ns(row), wall_ns, note=_note(summary, row))
    if others := rows[limit:]:
        total_ns = tables.summed_ns(others)
        cells = [units.count(sum(row["calls"] for row in others)), units.duration(total_ns), ""]
        yield _time_row(f"({len(others):,} more)", "", cells, total_ns, wall_ns)


def _note(summary: SummaryData, row: Row) -> str:
    """Return the details that follow a row's name."""
    details = ["device time" if row["device_ns"] is not None else "", rates_text(row)]
    details += [loop_split_text(row), compilations.row_note(summary, row)]
    if row["bytes"] is not None:
        details.append(units.size(row["bytes"]))
    if row["allocated_bytes"]:
        details.append(f"allocates {units.size(row['allocated_bytes'])}")
    return comma_separated(details)


def _samples(summary: SummaryData, limit: int) -> Iterator[str]:
    """Yield up to `limit` regions, and the samples outside spans, with `limit` functions each."""
    groups = summary["samples"]
    for group in groups[:limit] + [group for group in groups[limit:] if group["kind"] != "region"]:
        title = display_text(sample_title(group), _SHORT_NAME_LENGTH)
        yield _heading_row(f"Sampled: {title}", ["", "total", "self", _SHARE_HEADING])
        for function in content.notable_functions(group)[:limit]:
            self_ns, caller = function["self_ns"], function["caller"]
            if self_ns * 100 < group["sampled_ns"]:  # under 1%
                continue
            cells = ("", units.duration(function["total_ns"]), units.duration(self_ns))
            note = f"called by {display_text(caller, _SHORT_NAME_LENGTH)}" if caller else ""
            yield _time_row(
                function["name"], "region", cells, self_ns, summary["wall_ns"], note=note
            )


def _hottest_lines(summary: SummaryData, top: int | None) -> Iterator[str]:
    """Yield a separate table of the hottest lines, and the note that explains it."""
    spots = hot_lines.hottest(summary, hot_lines.hot_spots(summary), top)
    if not spots:
        return
    yield _OPEN_SCROLLER + _OPEN_TABLE
    yield _heading_row(hot_lines.title(summary), ["CPU time", "share"])
    for spot in spots:
        line = content.hot_line(summary, spot)
        code = escape(f"in {line.function}")
        if line.source:
            code = f'<code style="{_CODE_STYLE}">{escape(line.source)}</code>'
        if line.details:
            code += f'<div style="opacity:.7">{escape(line.details)}</div>'
        cells = _value_cells([units.duration(line.self_ns), line.share_text])
        yield (
            f'{_OPEN_ROW}<td style="{_LEFT}">{escape(line.location)}</td>{cells}'
            f'<td style="{_LEFT}">{code}</td></tr>'
        )
    yield "</table></div>"
    yield _paragraph("", content.lines_note(summary, spots))


def _extra_metrics(summary: SummaryData, limit: int) -> Iterator[str]:
    """Yield a separate table of the `ShownIn.EXTRA` columns, if any row has a value for one."""
    if columns := tables.extra_columns(summary["rows"]):
        table = tables.extra_table(summary, columns, limit)
        if table.omitted:
            table.lines.append(tables.TableLine(f"({table.omitted:,} more)", "", []))
        yield _OPEN_SCROLLER + _OPEN_TABLE
        yield from _value_table(table)
        yield "</table></div>"


def _value_table(table: tables.ValueTable) -> Iterator[str]:
    if table.lines:
        yield _heading_row(table.title, table.headings)
    for line in table.lines:
        name = escape(display_text(line.name, _NAME_LENGTH))
        yield f'{_OPEN_ROW}<td style="{_LEFT}">{name}</td>{_value_cells(line.cells)}</tr>'


def _history(summary: SummaryData, limit: int) -> Iterator[str]:
    table, notes = history.history_table(summary, limit)
    if not table.lines:
        return
    yield _OPEN_SCROLLER + _OPEN_TABLE + _heading_row(table.title, [*table.headings, ""])
    for (name, _, (chart, *cells)), note in zip(table.lines, notes, strict=True):
        yield (
            f'{_OPEN_ROW}<td style="{_LEFT}">{escape(display_text(name, _NAME_LENGTH))}</td>'
            f'<td style="font-family:monospace;white-space:pre">{chart}</td>'
            f"{_value_cells([*cells, note])}</tr>"
        )
    yield "</table></div>"


def _memory(summary: SummaryData, limit: int) -> Iterator[str]:
    for memory in summary["memory"][:limit]:
        yield _paragraph(f"{memory['space']} memory:", memory_text(memory, summary["running"]))
        for block in memory["at_peak"][:limit]:
            text = escape(display_text(block_text(block)))
            yield f'<div style="margin-left:16px;opacity:.7">{text}</div>'
        if sites := memory["sites"][:_MAX_SITES]:
            text = ", ".join(
                f"{display_text(site['name'] or '(no name)', _NAME_LENGTH)} "
                f"({units.size(site['bytes'])})"
                for site in sites
            )
            yield f'<div style="margin-left:16px">Most was allocated by {escape(text)}</div>'


def _marks(marks: list[Mark], limit: int) -> Iterator[str]:
    if marks:
        text = marks_text(marks, limit, lambda name: display_text(name, _SHORT_NAME_LENGTH))
        yield _paragraph("Marks:", text)


def _findings(findings: list[Finding], limit: int) -> Iterator[str]:
    shown = tables.shown_findings(findings, limit)
    for finding in shown:
        yield _paragraph(f"{finding['code']}:", finding_text(finding), finding["severity"])
        if code := content.suggestion_text(finding):
            yield f'<pre style="margin:4px 0 0 2em">{escape(code)}</pre>'
    if len(findings) > len(shown):
        yield _paragraph("", f"({units.plural(len(findings) - len(shown), 'more finding')})")


def _bold(text: str, severity: str) -> str:
    """Return `text` in bold, and in the colour of `severity` if it has one."""
    style = f' style="color:{_COLOURS[severity]}"' if severity in _COLOURS else ""
    return f"<b{style}>{escape(text)}</b>"


def _paragraph(label: str, text: str, severity: str = "") -> str:
    """Return a paragraph of `text` that starts with a bold `label`."""
    label = _bold(display_text(label), severity)
    text = escape(display_text(text, MAX_MESSAGE_LENGTH))
    return f'<div style="margin-top:8px;max-width:60em">{label} {text}</div>'


def _heading_row(title: str, headings: Iterable[str]) -> str:
    rule = "padding-top:10px;border-bottom:1px solid #8886"
    cells = [f'<th style="{_LEFT};{rule}">{escape(title)}</th>']
    cells += [
        f'<th style="{_RIGHT};{rule};font-weight:400">{escape(heading)}</th>'
        for heading in headings
    ]
    return f'{_OPEN_ROW}{"".join(cells)}<th style="{_LEFT};{rule}"></th></tr>'


def _value_cells(texts: Iterable[str]) -> str:
    return "".join(f'<td style="{_RIGHT}">{escape(text)}</td>' for text in texts)


def _time_row(
    name: str,
    kind: str,
    cells: Iterable[str],
    time_ns: int,
    wall_ns: int,
    depth: int = 0,
    note: str = "",
) -> str:
    """Return a table row: a name and note, `cells`, and `time_ns` as a share of the wall time."""
    share = time_ns / wall_ns if wall_ns else None
    name_style = f"{_LEFT};padding-left:{10 + 14 * min(depth, _MAX_INDENT_LEVELS)}px"
    if not kind:
        name_style += ";opacity:.7"
    name = escape(display_text(name, _NAME_LENGTH))
    if note := display_text(note, MAX_MESSAGE_LENGTH):
        name += f' <span style="opacity:.7;margin-left:6px">{escape(note)}</span>'
    fill = (
        f"width:{min(max(share or 0, 0), 1):.1%};height:9px;background:{_COLOURS.get(kind, '#999')}"
    )
    bar = f'<div style="width:140px;background:#8882"><div style="{fill}"></div></div>'
    return (
        f'{_OPEN_ROW}<td style="{name_style}">{name}</td>'
        f"{_value_cells([*cells, units.percent(share)])}"
        f'<td style="{_LEFT};vertical-align:middle">{bar}</td></tr>'
    )

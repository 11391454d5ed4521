"""The summary as a fragment for notebooks: no script, no style sheet, and the host's colours."""

from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

from kprof.analysis.names.shorten import shortened
from kprof.analysis.schema import KERNEL_KINDS, Row, SummaryData, mean_ns, ranked_ns
from kprof.common import units
from kprof.report.cells import with_cell_names
from kprof.report.html import content
from kprof.report.html.content import LONGEST_MESSAGE, shown
from kprof.report.text.notes import rate_notes
from kprof.report.text.ranks import HEADINGS, rank_title
from kprof.report.text.repeats import scope_sentences
from kprof.report.text.table import calls_text
from kprof.report.words import block_text, memory_text

# Each can be read on white and on black.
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
_CELL = "padding:2px 10px;border:0;white-space:nowrap;text-align:"
_ROW = '<tr style="background:none">'
_TABLES = {
    "Top kernels": KERNEL_KINDS,
    "Copies": ("copy",),
    "Fences": ("fence",),
    "Parallel loops": ("loop",),
    "Compilation": ("compile",),
    "Sections": ("section",),
}


class Display:
    """A summary as IPython shows it: HTML in a notebook, and text in a terminal."""

    def __init__(self, summary: SummaryData, top: int | None = None) -> None:
        self._summary, self._top = with_cell_names(summary), top

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from kprof.report.canvas import Canvas
        from kprof.report.text.summary import draw_report

        text = draw_report(self._summary, Canvas(), self._top).plain()
        return {"text/plain": text, "text/html": fragment(self._summary, self._top)}


def fragment(summary: SummaryData, top: int | None = None) -> str:
    """`top` is the number of rows in each table."""
    summary = shortened(summary)
    parts = [_heading(summary), '<div style="overflow-x:auto">']
    plain = "table-layout:auto;margin:0;border:0;color:inherit;font:inherit"
    parts.append(f'<table style="border-collapse:collapse;{plain}">')
    parts += _tree(summary, max(top or 0, 20))
    for title, kinds in _TABLES.items():
        rows = [row for row in summary["rows"] if row["kind"] in kinds]
        parts += _ranking(title, rows, summary["wall_ns"], top or (10 if "for" in kinds else 5))
    parts += _samples(summary, top or 5)
    parts += _ranks(summary, top or 10)
    parts += _spread(summary, top or 5)
    parts.append("</table></div>")
    if note := content.tree_note(summary):
        parts.append(_paragraph("", note))
    parts += _remarks(summary, top or 5)
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    opening = (
        '<div class="tex2jax_ignore mathjax_ignore" style="font:13px/1.4 system-ui,sans-serif">'
    )
    return "\n".join([opening, *parts, "</div>"])


def _heading(summary: SummaryData) -> str:
    facts = (
        f"{escape(label)} <b{_tone('error') * is_bad}>{escape(value)}</b>"
        for label, value, is_bad in content.facts(summary)
    )
    heading = f"<div><b>kprof</b> &middot; {' &middot; '.join(facts)}</div>"
    heading += "".join(_paragraph("", sentence) for sentence in scope_sentences(summary))
    if not summary["complete"]:
        heading += _paragraph("This trace is incomplete:", "see the findings.", "error")
    return heading


def _tree(summary: SummaryData, most: int) -> Iterator[str]:
    yield _headings("Where the time went", "calls", "total", "self", "wall")
    for depth, name, kind, calls, unfinished, total_ns, self_ns in content.branches(summary, most):
        figures = (
            "" if calls is None else calls_text(calls, unfinished),
            units.duration(total_ns),
            "" if self_ns is None else units.duration(self_ns),
        )
        yield _line(name, kind, figures, total_ns, summary["wall_ns"], depth)


def _ranking(title: str, rows: list[Row], wall_ns: int, most: int) -> Iterator[str]:
    if rows:
        yield _headings(title, "calls", "total", "mean", "wall")
    for row in rows[:most]:
        times = map(units.duration, (ranked_ns(row), mean_ns(row)))
        figures = (calls_text(row["calls"], row["unfinished"]), *times)
        notes = ["device time" * (row["device_ns"] is not None), rate_notes(row)]
        if row["bytes"] is not None:
            notes.append(units.size(row["bytes"]))
        if row["allocated_bytes"]:
            notes.append(f"allocates {units.size(row['allocated_bytes'])}")
        note = ", ".join(filter(None, notes))
        yield _line(row["name"], row["kind"], figures, ranked_ns(row), wall_ns, note=note)
    if rest := rows[most:]:
        calls, total_ns = units.count(sum(row["calls"] for row in rest)), sum(map(ranked_ns, rest))
        figures = (calls, units.duration(total_ns), "")
        yield _line(f"({len(rest):,} more)", "", figures, total_ns, wall_ns)


def _samples(summary: SummaryData, most: int) -> Iterator[str]:
    groups = summary["samples"]
    for sample in groups[:most] + [one for one in groups[most:] if one["kind"] != "region"]:
        title, functions = content.sampled(sample)
        yield _headings(f"Sampled: {shown(title, 40)}", "", "total", "self", "wall")
        for one in functions[:most]:
            if one["self_ns"] * 100 >= sample["sampled_ns"]:
                figures = ("", units.duration(one["total_ns"]), units.duration(one["self_ns"]))
                note = f"called by {shown(one['caller'], 40)}" if one["caller"] else ""
                yield _line(
                    one["name"], "region", figures, one["self_ns"], summary["wall_ns"], 0, note
                )


def _spread(summary: SummaryData, most: int) -> Iterator[str]:
    if lines := content.spread(summary, most):
        yield _headings("Over the repeats", "least", "median", "most", "spread")
    yield from _plain_lines(lines)


def _ranks(summary: SummaryData, most: int) -> Iterator[str]:
    if lines := content.over_ranks(summary, most):
        yield _headings(rank_title(summary), *HEADINGS)
    yield from _plain_lines(lines)


def _plain_lines(lines: list[tuple[str, list[str]]]) -> Iterator[str]:
    for name, figures in lines:
        cells = "".join(f'<td style="{_CELL}right">{escape(text)}</td>' for text in figures)
        yield f'{_ROW}<td style="{_CELL}left">{escape(shown(name, 60))}</td>{cells}</tr>'


def _remarks(summary: SummaryData, most: int) -> Iterator[str]:
    for memory in summary["memory"][:most]:
        yield _paragraph(f"{memory['space']} memory:", memory_text(memory, "at the end"))
        for block in memory["at_peak"][:most]:
            text = escape(shown(block_text(block)))
            yield f'<div style="margin-left:16px;opacity:.7">{text}</div>'
        if sites := memory["sites"][:3]:
            texts = [
                f"{shown(s['name'] or '(no name)', 60)} ({units.size(s['bytes'])})" for s in sites
            ]
            text = escape(f"Most was allocated by {', '.join(texts)}")
            yield f'<div style="margin-left:16px">{text}</div>'
    if marks := summary["marks"]:
        texts = [f"{shown(mark['name'], 40)} ({mark['count']:,})" for mark in marks[:most]]
        more = f", and {len(marks) - most:,} more" if len(marks) > most else ""
        yield _paragraph("Marks:", ", ".join(texts) + more)
    findings = summary["findings"]
    for finding in findings[:most]:
        yield _paragraph(f"{finding['code']}:", finding["message"], finding["severity"])
    if len(findings) > most:
        yield _paragraph("", f"({units.plural(len(findings) - most, 'more finding')})")


def _tone(name: str) -> str:
    return f' style="color:{_COLOURS[name]}"' if name in _COLOURS else ""


def _paragraph(lead: str, text: str, tone: str = "") -> str:
    lead, text = escape(shown(lead)), escape(shown(text, LONGEST_MESSAGE))
    return f'<div style="margin-top:8px;max-width:60em"><b{_tone(tone)}>{lead}</b> {text}</div>'


def _headings(title: str, *figures: str) -> str:
    rule = "padding-top:10px;border-bottom:1px solid #8886"
    cells = [f'<th style="{_CELL}left;{rule}">{escape(title)}</th>']
    cells += [f'<th style="{_CELL}right;{rule};font-weight:400">{text}</th>' for text in figures]
    return f'{_ROW}{"".join(cells)}<th style="{_CELL}left;{rule}"></th></tr>'


def _line(
    name: str,
    kind: str,
    figures: Iterable[str],
    ns: int,
    whole_ns: int,
    depth: int = 0,
    note: str = "",
) -> str:
    share = ns / whole_ns if whole_ns else None
    style = f"{_CELL}left;padding-left:{10 + 14 * min(depth, 12)}px{';opacity:.7' * (not kind)}"
    note = note and f' <span style="opacity:.7;margin-left:6px">{escape(note)}</span>'
    cells = [f'<td style="{style}">{escape(shown(name, 60))}{note}</td>']
    texts = (*figures, units.percent(share))
    cells += [f'<td style="{_CELL}right">{escape(text)}</td>' for text in texts]
    bar = f"width:{min(share or 0, 1):.1%};height:9px;background:{_COLOURS.get(kind, '#999')}"
    track = f'<div style="width:140px;background:#8882"><div style="{bar}"></div></div>'
    return f'{_ROW}{"".join(cells)}<td style="{_CELL}left;vertical-align:middle">{track}</td></tr>'

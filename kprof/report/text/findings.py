"""The findings in the text report: each in full, or the lesser ones in a line each."""

import re
from collections.abc import Sequence

from rich.cells import cell_len

from kprof.analysis.schema import Finding, SummaryData
from kprof.common.text import location_text
from kprof.report import hot_lines, loop_verdicts, tables
from kprof.report.canvas import Canvas, Segment
from kprof.report.phrases import comma_separated, finding_text, saving_text

_SEVERITY_COLOURS = {"error": "bold red", "warning": "yellow"}
_CODE_INDENT = " " * 6
# Suggested code is there to be copied, so a long line is left to the terminal to wrap.
_MAX_CODE_WIDTH = 400
_MAX_ONE_LINERS = 3
_MIN_MAJOR_SHARE = 0.02  # of the wall time, for a saving
_MIN_SUBJECT_WIDTH = 12  # for a name or a location in a one-line finding
_LOOP_SUFFIX = re.compile(r": (loop at line [0-9]+|parallel loops)$")  # the location says enough
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")


def draw_finding(finding: Finding, canvas: Canvas, max_code_width: int = _MAX_CODE_WIDTH) -> None:
    """Draw a finding's message, and its code in lines of at most `max_code_width` cells."""
    canvas.paragraph(finding_text(finding), prefix=_prefix(finding), indent=2)
    for line in (finding["suggestion"] or "").splitlines():
        code = canvas.fit_source(line, max_code_width - len(_CODE_INDENT))
        canvas.add((_CODE_INDENT + code, "green"))


def draw_findings(findings: list[Finding], canvas: Canvas, limit: int) -> None:
    """Draw the first `limit` findings in full, and count the others."""
    if not findings:
        return
    _draw_title(canvas)
    shown = tables.shown_findings(findings, limit)
    for finding in shown:
        draw_finding(finding, canvas)
    if len(findings) > len(shown):
        canvas.add((f"({len(findings) - len(shown):,} more: use --top or --format json)", "dim"))


def draw_main_findings(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    """Draw the essential findings and `limit` others in full, and a few more in a line each.

    The first finding of each code that is not about speed is essential, since it may say that the
    report is incomplete or wrong. So is the one with the largest saving.
    """
    if not (findings := summary["findings"]):
        return
    essential, others = _essential_indices(findings), _other_indices(summary)
    _draw_title(canvas)
    for index in sorted([*essential, *others[:limit]]):
        draw_finding(findings[index], canvas)
    rest = [findings[index] for index in sorted(others[limit:])]
    listed = rest if len(rest) <= _MAX_ONE_LINERS else rest[: _MAX_ONE_LINERS - 1]
    for finding in listed:
        _draw_one_liner(finding, canvas)
    if unlisted := rest[len(listed) :]:
        codes = comma_separated(dict.fromkeys(finding["code"] for finding in unlisted))
        start = f"({len(unlisted):,} more: "
        canvas.add((f"{start}{canvas.fit_source(codes, canvas.width - len(start) - 1)})", "dim"))


def _essential_indices(findings: Sequence[Finding]) -> set[int]:
    firsts: dict[str, int] = {}
    for index, finding in enumerate(findings):
        firsts.setdefault(finding["code"] if finding["saving_ns"] is None else "", index)
    return set(firsts.values())


def _indices_by_interest(summary: SummaryData) -> list[int]:
    """Order the findings: one about the hottest line or its loop, those about speed, the rest."""
    findings, places = summary["findings"], set()
    for spot in hot_lines.hot_spots(summary)[:1]:
        places.add(spot.location)
        if loop := loop_verdicts.loop_of(summary, spot):
            places.add(location_text(loop["file"], loop["line"]))
    indices = sorted(range(len(findings)), key=lambda index: findings[index]["saving_ns"] is None)
    for index in indices:
        finding = findings[index]
        if finding["file"] and location_text(finding["file"], finding["line"]) in places:
            return [index, *(other for other in indices if other != index)]
    return indices


def has_another_major_finding(summary: SummaryData) -> bool:
    """Whether the next finding to draw in full, after the essential ones, could save much."""
    others = _other_indices(summary)[:1]
    min_ns = summary["wall_ns"] * _MIN_MAJOR_SHARE
    return any((summary["findings"][index]["saving_ns"] or 0) >= min_ns for index in others)


def _other_indices(summary: SummaryData) -> list[int]:
    essential = _essential_indices(summary["findings"])
    return [index for index in _indices_by_interest(summary) if index not in essential]


def _draw_one_liner(finding: Finding, canvas: Canvas) -> None:
    """Draw what a finding is about and its saving, or if it has none, its first sentence."""
    prefix = _prefix(finding)
    width = canvas.width - cell_len(prefix[0])
    if not finding["saving_ns"]:
        sentence = _SENTENCE_END.split(finding["message"], maxsplit=1)[0]
        canvas.add(prefix, (canvas.fit_source(sentence, width), ""))
        return
    saving = saving_text(finding)
    width -= len(f" ({saving})")
    if width < _MIN_SUBJECT_WIDTH:
        canvas.add(prefix, (saving, ""))
        return
    place = canvas.fit_location(location_text(finding["file"], finding["line"]), width)
    name_width = width - cell_len(f'"" at {place}' if place else '""')
    name = _LOOP_SUFFIX.sub("", finding["name"]) if place else finding["name"]
    name = f'"{canvas.fit(name, name_width)}"' if name and name_width >= _MIN_SUBJECT_WIDTH else ""
    subject = " at ".join(filter(None, [name, place]))
    canvas.add(prefix, (f"{subject} ({saving})" if subject else saving, ""))


def _prefix(finding: Finding) -> Segment:
    return f"{finding['code']}: ", _SEVERITY_COLOURS.get(finding["severity"], "cyan")


def _draw_title(canvas: Canvas) -> None:
    canvas.add()
    canvas.add(("Findings", "bold"))

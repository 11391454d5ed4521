"""The data for the top of the page: the findings and the hottest lines."""

from collections.abc import Mapping
from typing import Any

from kprof.analysis.schema import Finding, SummaryData
from kprof.common.text import location_text
from kprof.report import hot_lines, loop_verdicts
from kprof.report.html import content
from kprof.report.html.content import MAX_MESSAGE_LENGTH, display_fields, display_text

_MAX_FINDINGS = 500
_MAX_LINES = 200


def add_answer(
    data: dict[str, Any], summary: SummaryData, limit: int, source_ids: Mapping[str, int]
) -> None:
    """Add at most `limit` findings and `limit` lines to the page's `data`.

    `source_ids` numbers the files that the page has the source of.
    """
    findings = summary["findings"][: min(limit, _MAX_FINDINGS)]
    data["findings"] = [_finding_data(finding, source_ids) for finding in findings]
    data["left_out"]["findings"] = len(summary["findings"]) - len(findings)

    all_spots = hot_lines.hot_spots(summary)
    in_text_report = hot_lines.hottest(summary, all_spots, None)
    spots = all_spots[: min(limit, _MAX_LINES)]
    spots += [spot for spot in in_text_report if spot not in spots]
    data["lines"] = [
        _line_data(summary, spot, source_ids) | {"is_top": spot in in_text_report} for spot in spots
    ]
    data["lines_title"] = hot_lines.title(summary)
    data["left_out"]["lines"] = len(all_spots) - len(spots)
    data["notes"]["lines"] = content.lines_note(summary, spots) if spots else ""


def _finding_data(finding: Finding, source_ids: Mapping[str, int]) -> dict[str, Any]:
    return display_fields(finding, "code", "severity") | {
        "message": display_text(finding["message"], MAX_MESSAGE_LENGTH),
        "suggestion": content.suggestion_text(finding),
        "saving_ns": finding["saving_ns"],
        "location": display_text(location_text(finding["file"], finding["line"])),
        "source_id": source_ids.get(finding["file"] or ""),
        "line": finding["line"],
    }


def _line_data(
    summary: SummaryData, spot: hot_lines.HotSpot, source_ids: Mapping[str, int]
) -> dict[str, Any]:
    loop = loop_verdicts.loop_of(summary, spot)
    return content.hot_line(summary, spot)._asdict() | {
        "details": display_text(hot_lines.details_text(spot)),
        "verdict": display_text(loop_verdicts.verdict_text(loop)) if loop else "",
        "is_vector": bool(loop and loop["vector"]),
        "source_id": source_ids.get(spot.file or ""),
        "line": spot.line,
    }

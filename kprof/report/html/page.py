"""The HTML report: one self-contained file with its script, its styles and its data."""

import base64
import hashlib
import json
import zlib
from html import escape
from importlib import resources
from string import Template

from kprof._version import __version__
from kprof.analysis.names.shorten import short_names_for_rows, with_names_replaced
from kprof.analysis.schema import SummaryData
from kprof.analysis.timeline.downsample import MAX_BARS, MAX_LANES, Overview
from kprof.report.atomic_write import atomic_file, belongs_to_a_trace
from kprof.report.html.content import MAX_MESSAGE_LENGTH, display_text
from kprof.report.html.data import summary_data
from kprof.report.html.inline import fragment
from kprof.report.html.timeline import timeline_data
from kprof.report.notebook_cells import with_cell_names
from kprof.report.phrases import command_text
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read.reader import ProgressCallback
from kprof.tracefile.read.run import Run

# The limits on the two blocks of encoded data. With up to 100 kB of markup, script and styles, they
# keep the file under 10 MB.
MAX_SUMMARY_BYTES = 3_000_000
MAX_TIMELINE_BYTES = 6_500_000
MAX_ROWS = 20_000
_MAX_TITLE_LENGTH = 160
#: The files in assets/, which are concatenated in this order into one script.
_SCRIPTS = (
    "format",
    "place",
    "plot",
    "lanes",
    "paint",
    "timeline",
    "controls",
    "tables",
    "sections",
    "main",
)


def page(
    summary: SummaryData,
    run: Run,
    on_progress: ProgressCallback | None = None,
    source: bool = False,
) -> bytes:
    """Return the page, in ASCII. This reads all of `run` again, for the timeline.

    `on_progress` is called with the number of bytes read, to show progress. The page holds the text
    of the hottest lines, and the findings' code, only if `source` is true.
    """
    if not source:
        summary = _without_source(summary)
    overview = Overview(run, on_progress, MAX_BARS, MAX_LANES)
    encoded_summary, encoded_timeline = _encode_within_limits(summary, run, overview)
    script = '"use strict";\n' + "\n".join(_read_asset(f"{name}.js") for name in _SCRIPTS)
    title = display_text(command_text(summary["meta"]["command"]), _MAX_TITLE_LENGTH)
    text = Template(_read_asset("page.html")).substitute(
        version=__version__,
        title=escape(title or "report"),
        style=_read_asset("page.css"),
        fragment=fragment(summary),
        summary=encoded_summary,
        timeline=encoded_timeline,
        script=script,
        # The page's Content Security Policy allows only the script that has this hash.
        script_hash="sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return text.encode("ascii", "xmlcharrefreplace")


def write_page(summary: SummaryData, run: Run, path: str, source: bool = False) -> None:
    """Write the page to `path` atomically. Raise `TraceError` if `path` is part of a trace."""
    if belongs_to_a_trace(path):
        raise TraceError(f"{path} is part of a trace; choose another file for the report")
    content = page(with_cell_names(summary), run, source=source)
    with atomic_file(path) as file:
        file.write(content)


def _without_source(summary: SummaryData) -> SummaryData:
    """Return a summary that has none of the program's text."""
    findings = [
        item | {"suggestion": None, "message": f"{item['message']} --source shows the new code."}
        if item["suggestion"]
        else item
        for item in summary["findings"]
    ]
    lines = [line | {"source": None} for line in summary["lines"]]
    return summary | {"lines": lines, "findings": findings}


def _encode_within_limits(summary: SummaryData, run: Run, overview: Overview) -> tuple[str, str]:
    """Return the encoded summary data and timeline columns, each reduced until it fits its limit.

    The compressed size is only known by compressing, so this tries again with less until both fit.
    """
    # Include the timeline's names, since the rows of a filtered summary lack some of them.
    short_names = short_names_for_rows(
        [*summary["rows"], *(key._asdict() for key in overview.names)]
    )
    full_names = {
        short: display_text(full, MAX_MESSAGE_LENGTH) for full, short in short_names.items()
    }
    summary = with_names_replaced(summary, short_names)
    max_rows, max_bars, max_lanes = MAX_ROWS, MAX_BARS, MAX_LANES
    while True:
        timeline, columns = timeline_data(run, overview, max_rows, short_names)
        encoded_timeline = _encode(columns)
        if len(encoded_timeline) > MAX_TIMELINE_BYTES:
            max_bars = min(max_bars, timeline["bars"]) * 3 // 4
        else:
            data = summary_data(summary, overview, max_rows)
            data["notes"]["timeline"] = timeline.pop("note")
            data["timeline"] = timeline
            for row in data["rows"]:
                if row["name"] in full_names:
                    row["full_name"] = full_names[row["name"]]
            text = json.dumps(data, separators=(",", ":"), ensure_ascii=False)
            encoded_summary = _encode(text.encode())
            if len(encoded_summary) <= MAX_SUMMARY_BYTES or max_rows == 1:
                return encoded_summary, encoded_timeline
            excess_factor = len(encoded_summary) // MAX_SUMMARY_BYTES + 1
            max_rows = max(max_rows // excess_factor, 1)
            max_lanes //= excess_factor
        overview.shrink(max_bars, max_lanes)


def _encode(data: bytes) -> str:
    """Compress `data` and encode it in Base64, which has no character that is special in HTML."""
    return base64.b64encode(zlib.compress(data, 4)).decode()


def _read_asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text("ascii")

"""One HTML file that holds its script, its styles and its data."""

import base64
import hashlib
import json
import zlib
from html import escape
from importlib import resources
from string import Template
from typing import Any

from kprof._version import __version__
from kprof.analysis.names.shorten import names_for, renamed
from kprof.analysis.schema import SummaryData
from kprof.analysis.timeline.downsample import MOST_LANES, MOST_PIECES, Overview
from kprof.report.atomic_write import belongs_to_a_trace, whole_file
from kprof.report.cells import with_cell_names
from kprof.report.html.content import LONGEST_MESSAGE, shown
from kprof.report.html.data import summary_data
from kprof.report.html.inline import fragment
from kprof.report.html.timeline import timeline_data
from kprof.report.words import command_text
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read.reader import Advance
from kprof.tracefile.read.run import Run

# With the page's own 100 kB, these keep the file under 10 MB.
SUMMARY_BYTES = 3_000_000
TIMELINE_BYTES = 6_500_000
MOST_ROWS = 20_000
_SCRIPTS = "format plot lanes paint timeline controls tables sections main"


def page(summary: SummaryData, run: Run, advance: Advance | None = None) -> bytes:
    """Read the run for its timeline, and return the file, which is all ASCII."""
    described, columns = _fitted(summary, run, Overview(run, advance, MOST_PIECES, MOST_LANES))
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    text = Template(_asset("page.html")).substitute(
        version=__version__,
        title=escape(shown(command_text(summary["meta"]["command"]), 160) or "report"),
        style=_asset("page.css"),
        fragment=fragment(summary),
        summary=described,
        timeline=columns,
        script=script,
        script_hash="sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return text.encode("ascii", "xmlcharrefreplace")


def write_page(summary: SummaryData, run: Run, path: str) -> None:
    if belongs_to_a_trace(path):
        raise TraceError(f"{path} is part of a trace; choose another file for the report")
    content = page(with_cell_names(summary), run)
    with whole_file(path) as file:
        file.write(content)


def _fitted(summary: SummaryData, run: Run, overview: Overview) -> tuple[str, str]:
    """How well the data compresses is known only by trying, so cut it until it fits."""
    # The timeline of a narrowed report has names that its rows lack.
    short = names_for([*summary["rows"], *(key._asdict() for key in overview.names)])
    wholes = {name: shown(whole, LONGEST_MESSAGE) for whole, name in short.items()}
    summary = renamed(summary, short)
    most_rows, most_pieces, most_lanes = MOST_ROWS, MOST_PIECES, MOST_LANES
    while True:
        timeline, columns = timeline_data(run, overview, most_rows, short)
        packed = _packed(columns)
        if len(packed) > TIMELINE_BYTES:
            most_pieces = min(most_pieces, timeline["pieces"]) * 3 // 4
        else:
            data: dict[str, Any] = summary_data(summary, overview, most_rows) | {
                "timeline": timeline
            }
            for row in data["rows"]:
                row |= {"whole": wholes[row["name"]]} if row["name"] in wholes else {}
            data["notes"]["timeline"] = timeline.pop("note")
            described = _packed(
                json.dumps(data, separators=(",", ":"), ensure_ascii=False).encode()
            )
            if len(described) <= SUMMARY_BYTES or most_rows == 1:
                return described, packed
            times = len(described) // SUMMARY_BYTES + 1
            most_rows, most_lanes = max(most_rows // times, 1), most_lanes // times
        overview.shrink(most_pieces, most_lanes)


def _packed(data: bytes) -> str:
    """Base 64 has no character that means anything in HTML, whatever the names hold."""
    return base64.b64encode(zlib.compress(data, 4)).decode()


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text("ascii")

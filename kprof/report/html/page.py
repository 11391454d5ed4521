"""The HTML report: one self-contained file with its script, its styles and its data."""

import base64
import hashlib
import json
import zlib
from html import escape
from importlib import resources
from string import Template
from typing import Any

from kprof._version import __version__
from kprof.analysis.lines.stack_tree import StackTree
from kprof.analysis.names.shorten import short_names_for_rows, with_names_replaced
from kprof.analysis.schema import SummaryData
from kprof.analysis.summary.details import Details
from kprof.analysis.timeline.downsample import MAX_BARS, MAX_LANES, Overview
from kprof.report.atomic_write import atomic_file, belongs_to_a_trace
from kprof.report.html.answer import add_answer
from kprof.report.html.content import MAX_MESSAGE_LENGTH, display_text
from kprof.report.html.data import summary_data
from kprof.report.html.flame import MAX_FRAMES, flame_data
from kprof.report.html.histories import add_histories
from kprof.report.html.inline import fragment
from kprof.report.html.source import MAX_CHARACTERS, AnnotatedSource
from kprof.report.html.timeline import add_slowest_calls, timeline_data
from kprof.report.html.without_source import without_source
from kprof.report.notebook_cells import cell_paths, with_cell_names
from kprof.report.phrases import command_text
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read.reader import ProgressCallback
from kprof.tracefile.read.run import Run

# The limits on the blocks of encoded data. With up to 200 kB of markup, script and styles, they
# keep the file under 10 MB.
MAX_SUMMARY_BYTES = 3_000_000
MAX_TIMELINE_BYTES = 6_500_000  # the flame graph and the source take their part out of this
MAX_FLAME_BYTES = 600_000
MAX_SOURCE_BYTES = 1_500_000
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
    "source",
    "answer",
    "flame",
    "history",
    "main",
)


def page(
    summary: SummaryData,
    details: Details,
    run: Run,
    on_progress: ProgressCallback | None = None,
    source: bool = False,
) -> bytes:
    """Return the page, in ASCII. This reads all of `run` again, for the timeline.

    `on_progress` is called with the number of bytes read, to show progress. The page holds source
    code only if `source` is true. `details` must come from the same pass as `summary`.
    """
    if not source:
        summary = without_source(summary)
    stacks = details.stacks.pruned(MAX_FRAMES)
    annotated = AnnotatedSource(summary, stacks, details.sources) if source else None
    source_ids = annotated.ids if annotated else {}
    encoded_flame = _encode_flame(summary, stacks, source_ids)
    encoded_source = _encode_source(annotated)
    overview = Overview(run, on_progress, MAX_BARS, MAX_LANES, summary["narrowing"])
    encoded_summary, encoded_timeline = _encode_within_limits(
        summary,
        run,
        overview,
        details.interval_ns,
        source_ids,
        MAX_TIMELINE_BYTES - len(encoded_flame) - len(encoded_source),
    )
    script = '"use strict";\n' + "\n".join(_read_asset(f"{name}.js") for name in _SCRIPTS)
    title = display_text(command_text(summary["meta"]["command"]), _MAX_TITLE_LENGTH)
    text = Template(_read_asset("page.html")).substitute(
        version=__version__,
        title=escape(title or "report"),
        style=_read_asset("page.css") + _read_asset("answer.css"),
        fragment=fragment(summary),
        summary=encoded_summary,
        timeline=encoded_timeline,
        flame=encoded_flame,
        source=encoded_source,
        script=script,
        # The page's Content Security Policy allows only the script that has this hash.
        script_hash="sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return text.encode("ascii", "xmlcharrefreplace")


def write_page(
    summary: SummaryData, details: Details, run: Run, path: str, source: bool = False
) -> None:
    """Write the page to `path` atomically. Raise `TraceError` if `path` is part of a trace."""
    if belongs_to_a_trace(path):
        raise TraceError(f"{path} is part of a trace; choose another file for the report")
    details.rename_files(cell_paths(details.files()))
    content = page(with_cell_names(summary), details, run, source=source)
    with atomic_file(path) as file:
        file.write(content)


def _encode_flame(summary: SummaryData, stacks: StackTree, source_ids: dict[str, int]) -> str:
    """Return the encoded flame graph, with as many frames as fit its limit."""
    max_frames = MAX_FRAMES
    while len(encoded := _encode_json(flame_data(summary, stacks, source_ids))) > MAX_FLAME_BYTES:
        max_frames = min(max_frames, len(stacks)) // 2
        stacks = stacks.pruned(max_frames)
    return encoded


def _encode_source(annotated: AnnotatedSource | None) -> str:
    """Return the encoded source, with as many lines as fit its limit."""
    if annotated is None:
        return _encode_json(None)
    max_characters = MAX_CHARACTERS
    while len(encoded := _encode_json(annotated.data(max_characters))) > MAX_SOURCE_BYTES:
        max_characters //= 2
    return encoded


def _encode_within_limits(
    summary: SummaryData,
    run: Run,
    overview: Overview,
    interval_ns: int,
    source_ids: dict[str, int],
    max_timeline_bytes: int,
) -> tuple[str, str]:
    """Return the encoded summary data and timeline columns, each reduced until it fits its limit.

    The compressed size is only known by compressing, so this tries again with less until both fit.
    `interval_ns` is that of the rows' histories, and `source_ids` numbers the page's source files.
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
        if len(encoded_timeline) > max_timeline_bytes:
            max_bars = min(max_bars, timeline["bars"]) * 3 // 4
        else:
            data = summary_data(summary, overview, max_rows)
            data["notes"]["timeline"] = timeline.pop("note")
            data["timeline"] = timeline
            add_slowest_calls(data, summary["rows"], overview, short_names)
            add_answer(data, summary, max_rows, source_ids)
            add_histories(data, summary, interval_ns)
            for shown, row in zip(data["rows"], summary["rows"], strict=False):
                if shown["name"] in full_names:
                    shown["full_name"] = full_names[shown["name"]]
                if row["file"] in source_ids:
                    shown["source_id"] = source_ids[row["file"]]
            encoded_summary = _encode_json(data)
            if len(encoded_summary) <= MAX_SUMMARY_BYTES or max_rows == 1:
                return encoded_summary, encoded_timeline
            excess_factor = len(encoded_summary) // MAX_SUMMARY_BYTES + 1
            max_rows = max(max_rows // excess_factor, 1)
            max_lanes //= excess_factor
        overview.shrink(max_bars, max_lanes)


def _encode_json(data: Any) -> str:
    return _encode(json.dumps(data, separators=(",", ":"), ensure_ascii=False).encode())


def _encode(data: bytes) -> str:
    """Compress `data` and encode it in Base64, which has no character that is special in HTML."""
    return base64.b64encode(zlib.compress(data, 4)).decode()


def _read_asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text("ascii")

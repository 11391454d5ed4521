"""The memory section of the text report."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.cells import cell_len

from kprof.analysis.schema import Block, Row, SummaryData
from kprof.common import units
from kprof.report.canvas import Canvas
from kprof.report.phrases import COLOURS, block_text, memory_text
from kprof.report.tables import distinct_name

_VALUE_WIDTH = 10
_MAX_SPACE_WIDTH = 24
_MAX_BRIEF_SPACES = 3
_MAX_SITES = 3  # listed under each row


def draw_memory(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    """Draw each memory space with what was live at its peak, and the rows that allocated most."""
    if not summary["memory"]:
        return
    canvas.add()
    canvas.add(("Memory", "bold"))
    for memory in summary["memory"]:
        prefix = (f"{canvas.fit(memory['space'], _MAX_SPACE_WIDTH)}: ", COLOURS["memory"])
        canvas.paragraph(memory_text(memory, summary["running"]), prefix=prefix, indent=2)
        for block in memory["at_peak"][:limit]:
            canvas.add(("  " + fit_block(block, canvas, canvas.width - 2), "dim"))
    _draw_allocating_rows(summary, canvas, limit)


def draw_memory_briefly(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    """Draw each memory space, with its `limit` largest blocks at the peak and allocation sites."""
    if summary["memory"]:
        canvas.add()
    for memory in summary["memory"][:_MAX_BRIEF_SPACES]:
        prefix = (f"{canvas.fit(memory['space'], _MAX_SPACE_WIDTH)} memory: ", "bold")
        canvas.paragraph(memory_text(memory, summary["running"]), prefix=prefix, indent=2)
        for block in _notable(memory["at_peak"][:limit]):
            canvas.add(("  " + fit_block(block, canvas, canvas.width - 2), "dim"))
        # If all that was allocated was alive at the peak, the sites would only repeat the blocks.
        is_all_listed = memory["at_peak"] and memory["allocated_bytes"] <= memory["peak_bytes"]
        for site in () if is_all_listed else _notable(memory["sites"][:limit]):
            canvas.add(("  " + fit_block(site, canvas, canvas.width - 2, "allocated"), "dim"))
    if others := summary["memory"][_MAX_BRIEF_SPACES:]:
        canvas.add((f"({units.plural(len(others), 'more memory space')})", "dim"))


def _notable(blocks: Sequence[Block]) -> list[Block]:
    """Return those of `blocks` that are at least 1% of the first, which is the largest."""
    return [block for block in blocks if block["bytes"] * 100 >= blocks[0]["bytes"]]


def fit_block(block: Block, canvas: Canvas, width: int, label: str = "at the peak") -> str:
    """Return `block_text` in at most `width` cells. Its size and its line number stay whole."""
    text = canvas.clean(block_text(block, label))
    if cell_len(text) <= width:
        return text
    available = width - len(block_text(block | {"name": "-", "region": "-"}, label)) + 2
    region = canvas.fit(block["region"], max(available - cell_len(block["name"]), available // 3))
    name = canvas.fit_location(block["name"], available - cell_len(region))
    return block_text(block | {"name": name, "region": region}, label)


def _site_lines(sites: list[tuple[str, int]], canvas: Canvas, width: int) -> list[str]:
    """List sites with their bytes. One that does not fit on a line starts the next."""
    lines: list[str] = []
    for name, size in sites:
        size_text = f" ({units.size(size)})"
        item = canvas.fit_location(name, width - len(size_text)) + size_text
        if lines and cell_len(f"{lines[-1]}, {item}") <= width:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return lines


def _draw_allocating_rows(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    """Draw the rows that allocated the most bytes, each with its largest allocation sites."""
    rows = sorted(filter(_allocated, summary["rows"]), key=_allocated, reverse=True)
    longest = max((cell_len(distinct_name(row)) for row in rows[:limit]), default=0)
    name_width = canvas.name_width(canvas.width - 2 * _VALUE_WIDTH, longest)
    site_bytes: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by region, then by site
    for memory in summary["memory"]:
        for site in memory["sites"]:
            site_bytes[site["region"]][site["name"] or "(no name)"] += site["bytes"]

    def draw_line(name: str, size: int, calls: int, colour: str) -> None:
        per_call = units.size(size // calls) if calls else ""
        values = f"{units.size(size):>{_VALUE_WIDTH}}{per_call:>{_VALUE_WIDTH}}".rstrip()
        canvas.add((canvas.pad(name, name_width), colour), (values, ""))

    def draw_sites(region: str) -> None:
        if sites := site_bytes[region].most_common(_MAX_SITES):
            _, largest = sites[0]
            notable = [(name, size) for name, size in sites if size * 100 >= largest]  # 1% or more
            for text in _site_lines(notable, canvas, canvas.width - 2):
                canvas.add(("  " + text, "dim"))

    canvas.add()
    headings = f"{'bytes':>{_VALUE_WIDTH}}{'per call':>{_VALUE_WIDTH}}"
    canvas.add((canvas.pad("Allocated in", name_width), "bold"), (headings, "dim"))
    for row in rows[:limit]:
        name = distinct_name(row)
        calls = row["calls"] + row["unfinished"]
        draw_line(name, _allocated(row), calls, COLOURS.get(row["kind"], ""))
        draw_sites(name)
    if others := rows[limit:]:
        draw_line(f"({len(others):,} more)", sum(map(_allocated, others)), 0, "dim")
    total_bytes = sum(memory["allocated_bytes"] for memory in summary["memory"])
    untracked_bytes = total_bytes - sum(map(_allocated, rows))
    if untracked_bytes > 0:
        draw_line("(in no span)", untracked_bytes, 0, "dim")
        draw_sites("")


def _allocated(row: Row) -> int:
    return row["allocated_bytes"] or 0

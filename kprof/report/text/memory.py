"""The text report's account of memory."""

from collections import Counter

from kprof.analysis.schema import Row, SummaryData
from kprof.common import units
from kprof.report.canvas import WIDEST_NAME, Canvas
from kprof.report.words import COLOURS, block_text, memory_text

_FIGURE = 10
_SITES = 3


def draw_memory(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    if not (spaces := summary["memory"]):
        return
    canvas.add()
    canvas.add(("Memory", "bold"))
    for memory in spaces:
        lead = (f"{canvas.fit(memory['space'], 24)}: ", COLOURS["memory"])
        canvas.paragraph(memory_text(memory, "at the end"), lead=lead, indent=2)
        for block in memory["at_peak"][:limit]:
            canvas.add(("  " + canvas.fit(block_text(block), canvas.width - 2), "dim"))
    _allocators(summary, canvas, limit)


def _allocators(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    width = min(canvas.width - 2 * _FIGURE, WIDEST_NAME)
    sites: dict[str, Counter[str]] = {}
    for site in (site for memory in summary["memory"] for site in memory["sites"]):
        sites.setdefault(site["region"], Counter())[site["name"] or "(no name)"] += site["bytes"]

    def line(name: str, size: int, calls: int, colour: str, region: str | None) -> None:
        each = units.size(size // calls) if calls else ""
        figures = f"{units.size(size):>{_FIGURE}}{each:>{_FIGURE}}".rstrip()
        canvas.add((canvas.pad(name, width), colour), (figures, ""))
        if region in sites:
            largest = sites[region].most_common(_SITES)
            parts = (f"{site} ({units.size(n)})" for site, n in largest if n * 100 >= largest[0][1])
            canvas.add(("  " + canvas.fit(", ".join(parts), canvas.width - 2), "dim"))

    rows = sorted(filter(_bytes, summary["rows"]), key=lambda row: -_bytes(row))
    canvas.add()
    headings = f"{'bytes':>{_FIGURE}}{'a call':>{_FIGURE}}"
    canvas.add((canvas.pad("Allocated in", width), "bold"), (headings, "dim"))
    for row in rows[:limit]:
        name = "compiling " * (row["kind"] == "compile") + row["name"]
        calls = row["calls"] + row["unfinished"]
        line(name, _bytes(row), calls, COLOURS.get(row["kind"], ""), name)
    if rest := rows[limit:]:
        line(f"({len(rest):,} more)", sum(map(_bytes, rest)), 0, "dim", None)
    total = sum(memory["allocated_bytes"] for memory in summary["memory"])
    if (outside := total - sum(map(_bytes, rows))) > 0:
        line("(untracked)", outside, 0, "dim", "")


def _bytes(row: Row) -> int:
    return row["allocated_bytes"] or 0

"""The table of times over the ranks of a job."""

from kprof.analysis.schema import Row, SummaryData
from kprof.common import units
from kprof.report.canvas import WIDEST_NAME, Canvas
from kprof.report.words import COLOURS

HEADINGS = ("min", "mean", "max", "slowest", "imbalance")
_WIDTHS = (9, 9, 9, 9, 10)


def rank_lines(summary: SummaryData) -> list[tuple[Row, list[str]]]:
    """Return the rows that have figures over ranks, with those as text, by the slowest's time."""
    rows = [r for r in summary["rows"] if r["slowest_rank"] is not None and r["kind"] != "compile"]
    rows.sort(key=lambda row: -(row["rank_max_ns"] or 0))
    return [(row, _figures(row)) for row in rows]


def rank_title(summary: SummaryData) -> str:
    return f"Over {len(summary['ranks']):,} ranks"


def _figures(row: Row) -> list[str]:
    times = (row["rank_min_ns"], row["rank_mean_ns"], row["rank_max_ns"])
    return [*map(units.duration, times), str(row["slowest_rank"]), units.percent(row["imbalance"])]


def draw_ranks(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    if not (lines := rank_lines(summary)):
        return
    width = min(canvas.width - sum(_WIDTHS), WIDEST_NAME)

    def cells(texts: list[str]) -> str:
        return "".join(f" {text}".rjust(size) for text, size in zip(texts, _WIDTHS, strict=True))

    canvas.add()
    canvas.add((canvas.pad(rank_title(summary), width), "bold"), (cells([*HEADINGS]), "dim"))
    for row, figures in lines[:limit]:
        name = canvas.pad(row["name"], width)
        canvas.add((name, COLOURS.get(row["kind"], "")), (cells(figures), ""))
    if len(lines) > limit:
        canvas.add((f"({len(lines) - limit:,} more)", "dim"))
    if any(row["device_ns"] is not None for row, _ in lines[:limit]):
        canvas.add(("  These are the host's times.", "dim"))

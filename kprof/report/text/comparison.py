"""The text of `kprof diff`."""

from collections import Counter

from rich.cells import cell_len

from kprof.analysis.diff.compare import DEFAULT_LIMIT_PERCENT, Comparison, UnmatchedRow
from kprof.analysis.diff.metrics import all_metrics
from kprof.analysis.diff.significance import MIN_MARGIN_PERCENT
from kprof.analysis.diff.verdicts import Change
from kprof.analysis.names.shorten import shortened
from kprof.common import units
from kprof.report.canvas import Canvas
from kprof.report.phrases import comma_separated, filter_sentence
from kprof.report.tables import format_value
from kprof.report.text.findings import draw_finding
from kprof.report.text.table import right_aligned

TOP_ROWS = 20
_HEADINGS = ("old", "new", "change", "noise")
_VALUE_WIDTHS = (9, 9, 8, 7)
_VERDICT_WIDTH = 9
#: For the verdicts on rows, and on the whole comparison.
_VERDICT_STYLES = {
    "worse": "red",
    "better": "green",
    "unsure": "yellow",
    "regressed": "bold red",
    "invalid": "bold red",
    "passed": "green",
}


def draw_comparison(comparison: Comparison, canvas: Canvas, top: int | None = None) -> Canvas:
    """Draw a comparison on `canvas`, and return it. `top` is the number of rows in each table."""
    comparison = shortened(comparison, "rows", "added", "removed")
    for title, info in (("old", comparison["old"]), ("new", comparison["new"])):
        path = canvas.fit(info["path"], canvas.width - 20)
        canvas.add((f"{title}: ", "bold"), (f"{path}, {units.plural(info['runs'], 'run')}", ""))
    if narrowing := comparison["narrowing"]:
        canvas.paragraph(filter_sentence(narrowing), "cyan")
    tables = _ComparisonTables(comparison, canvas, top or TOP_ROWS)
    tables.draw_changes(comparison["rows"])
    tables.draw_unmatched("Added", comparison["added"], under_new=True)
    tables.draw_unmatched("Removed", comparison["removed"], under_new=False)
    if comparison["findings"]:
        canvas.add()
    for finding in comparison["findings"]:
        draw_finding(finding, canvas)
    canvas.add()
    canvas.paragraph(conclusion(comparison), _VERDICT_STYLES[comparison["verdict"]])
    return canvas


class _ComparisonTables:
    """Draws the tables of one comparison, with up to `limit` rows each."""

    def __init__(self, comparison: Comparison, canvas: Canvas, limit: int) -> None:
        self._canvas = canvas
        self._limit = limit
        self._metric = all_metrics()[comparison["metric"]]
        rows: list[Change | UnmatchedRow] = [
            *comparison["rows"],
            *comparison["added"],
            *comparison["removed"],
        ]
        self._name_counts = Counter(row["name"] for row in rows)
        canvas.names = set(map(self._unique_name, rows))
        available = canvas.width - sum(_VALUE_WIDTHS) - _VERDICT_WIDTH
        self._name_width = canvas.name_width(available, max(map(cell_len, canvas.names), default=0))

    def draw_changes(self, changes: list[Change]) -> None:
        """Draw the compared rows. The small ones are only counted, unless all are small."""
        canvas = self._canvas
        listed = [change for change in changes if change["verdict"] != "small"] or changes
        if listed:
            phrase = self._metric.phrase
            canvas.add()
            canvas.add(
                (canvas.pad(phrase[0].upper() + phrase[1:], self._name_width), "bold"),
                (right_aligned(_HEADINGS, _VALUE_WIDTHS), "dim"),
            )
        for change in listed[: self._limit]:
            cells = [
                format_value(change["old"], self._metric.unit),
                format_value(change["new"], self._metric.unit),
                _change_text(change["change"]),
                _noise_text(change),
            ]
            verdict = change["verdict"].upper() if change["past_limit"] else change["verdict"]
            canvas.add(
                (self._name_and_cells(change, cells), ""),
                (f"  {verdict}", _VERDICT_STYLES.get(change["verdict"], "dim")),
            )
            if change["change_by_calls"] and change["verdict"] != "small":
                by_calls = _change_text(change["change_by_calls"])
                canvas.add((f"  {by_calls} by its median and fastest calls", "dim"))
        self._draw_omitted(len(listed))
        if small := len(changes) - len(listed):
            canvas.add((f"({small:,} too small to matter: name any with --only)", "dim"))

    def draw_unmatched(self, title: str, rows: list[UnmatchedRow], under_new: bool) -> None:
        """Draw rows that only one input has, with their values under "new" or under "old"."""
        if not rows:
            return
        self._canvas.add()
        self._canvas.add((title, "bold"))
        for row in rows[: self._limit]:
            value = format_value(row["value"], self._metric.unit)
            self._canvas.add((self._name_and_cells(row, ["", value] if under_new else [value]), ""))
        self._draw_omitted(len(rows))

    def _draw_omitted(self, row_count: int) -> None:
        if row_count > self._limit:
            text = f"({row_count - self._limit:,} more: use --top or --format json)"
            self._canvas.add((text, "dim"))

    def _name_and_cells(self, row: Change | UnmatchedRow, cells: list[str]) -> str:
        name = self._canvas.pad(self._unique_name(row), self._name_width)
        return name + right_aligned(cells, _VALUE_WIDTHS[: len(cells)])

    def _unique_name(self, row: Change | UnmatchedRow) -> str:
        """Return a row's name, with its kind and space if another row has the same name."""
        if self._name_counts[row["name"]] == 1:
            return row["name"]
        return f"{row['name']} ({comma_separated([row['kind'], row['space']])})"


def conclusion(comparison: Comparison) -> str:
    """Return the overall verdict as a sentence or two, with advice if it is "unsure"."""
    changes, verdict = comparison["rows"], comparison["verdict"]
    fail_above = comparison["fail_above"]
    limit = f"{DEFAULT_LIMIT_PERCENT if fail_above is None else fail_above:g}%"
    if verdict == "invalid":
        return "No verdict: these runs cannot be compared."
    if verdict == "regressed":
        failed = [change for change in changes if change["past_limit"]]
        rise = _change_text(failed[0]["change_by_calls"] or failed[0]["change"])
        return (
            f"Regression: {units.plural(len(failed), 'row')} rose by over {limit}, and by more "
            f'than noise explains. The largest rise is in "{failed[0]["name"]}" ({rise}).'
        )
    if verdict == "passed":
        text = f"No row rose by over {limit}."
    elif unsure := sum(change["verdict"] == "unsure" for change in changes):
        rows = units.plural(unsure, "row")
        text = f"Cannot tell whether {rows} rose by over {limit}: {_why_unsure(comparison)}"
    else:
        text = "Cannot tell: every row is too small to time. Give the program more work."
    if added := len(comparison["added"]):
        text += f" Added rows ({added:,}) have nothing to be compared with."
    return text


def _why_unsure(comparison: Comparison) -> str:
    """Return why some rows have no clear verdict, and how to get one."""
    metric, fail_above = all_metrics()[comparison["metric"]], comparison["fail_above"]
    if not metric.exact and fail_above is not None and fail_above < MIN_MARGIN_PERCENT:
        return (
            f"noise can hide a rise of under {MIN_MARGIN_PERCENT}%. Use a higher --fail-above, "
            "or --metric calls, which is exact."
        )
    inputs = (comparison["old"], comparison["new"])
    if single_runs := [info["path"] for info in inputs if info["runs"] < 2]:
        subject = "each side" if len(single_runs) == 2 else single_runs[0]
        return (
            f"{subject} is one run, so its spread is unknown. Record with `kprof run --repeat 5`."
        )
    if metric.exact:
        return "the repeats did different work. Make the program do the same each time."
    steadier_metrics = "p50 or calls" if metric.name in ("total", "self") else "calls"
    return (
        "the runs vary too much. Use more repeats, a quieter machine, a higher --fail-above, "
        f"or --metric {steadier_metrics}."
    )


def _change_text(change: float | None) -> str:
    """Return a relative change in at most 7 characters: "+12.5%", or from tenfold up, "10x"."""
    if change is None:
        return "from 0"
    if change >= 9:
        return f"{change + 1:,.0f}x" if change < 99_998 else ">99999x"
    return f"{change:+.1%}" if change else "0"


def _noise_text(change: Change) -> str:
    """Return a row's noise as a percentage, with "~" if it was assumed and not measured."""
    if change["evidence"] == "exact":
        return "exact"
    if change["noise"] is None or change["noise"] > 9.99:
        return "wide"
    percentage = f"{change['noise']:.0%}"
    return f"~{percentage}" if change["evidence"] == "assumed" else percentage

"""The text of `kprof diff`."""

from collections import Counter
from collections.abc import Callable

from kprof.analysis.diff.compare import DEFAULT_LIMIT, Change, Comparison, Lone
from kprof.analysis.diff.metrics import EXACT, METRICS
from kprof.analysis.diff.significance import LEAST_PERCENT
from kprof.analysis.names.shorten import shortened
from kprof.common import units
from kprof.report.canvas import WIDEST_NAME, Canvas
from kprof.report.text.repeats import narrowing_text
from kprof.report.text.summary import draw_finding

TOP_ROWS = 20
_FIGURES = (9, 9, 8, 7)
_VERDICT = 9
_STYLES = {"worse": "red", "better": "green", "unsure": "yellow"}
_STYLES |= {"regressed": "bold red", "invalid": "bold red", "passed": "green"}


def draw_comparison(comparison: Comparison, canvas: Canvas, top: int | None = None) -> Canvas:
    comparison = shortened(comparison, "rows", "added", "removed")
    metric, rows, limit = comparison["metric"], comparison["rows"], top or TOP_ROWS
    for title, side in (("old", comparison["old"]), ("new", comparison["new"])):
        runs = f", {units.plural(side['runs'], 'run')}"
        canvas.add((f"{title}: ", "bold"), (canvas.fit(side["path"], canvas.width - 20) + runs, ""))
    if narrowing := comparison["narrowing"]:
        canvas.paragraph(narrowing_text(narrowing), "cyan")
    width = min(canvas.width - sum(_FIGURES) - _VERDICT, WIDEST_NAME)
    figure, name_of = (
        _formatter(metric),
        _namer([*rows, *comparison["added"], *comparison["removed"]]),
    )

    canvas.names = {*map(name_of, rows), *map(name_of, comparison["added"] + comparison["removed"])}

    def line(name: str, cells: list[str], verdict: str = "", style: str = "") -> None:
        figures = "".join(f" {c}".rjust(size) for c, size in zip(cells, _FIGURES, strict=False))
        heading = style == "bold"
        canvas.add(
            (canvas.pad(name, width), style * heading),
            (figures, "dim" * heading),
            (f"  {verdict}" * bool(verdict), style),
        )

    def rest(count: int) -> None:
        if count > 0:
            canvas.add((f"({count:,} more: use --top or --format json)", "dim"))

    judged = [row for row in rows if row["verdict"] != "small"]
    shown = judged or rows
    if shown:
        canvas.add()
        line(METRICS[metric].capitalize(), ["old", "new", "change", "noise"], style="bold")
    for row in shown[:limit]:
        cells = [
            figure(row["old"]),
            figure(row["new"]),
            _change_text(row["change"]),
            _noise_text(row),
        ]
        verdict = row["verdict"].upper() if row["past_limit"] else row["verdict"]
        line(name_of(row), cells, verdict, _STYLES.get(row["verdict"], "dim"))
        if (by_calls := row["change_by_calls"]) and row["verdict"] != "small":
            canvas.add((f"  {_change_text(by_calls)} by its median and fastest calls", "dim"))
    rest(len(shown) - limit)
    if small := len(rows) - len(shown):
        canvas.add((f"({small:,} too small to matter: name any with --only)", "dim"))
    for title, lone in (("Added", comparison["added"]), ("Removed", comparison["removed"])):
        if lone:
            canvas.add()
            canvas.add((title, "bold"))
        for one in lone[:limit]:
            value = "-" if one["value"] is None else figure(one["value"])
            line(name_of(one), ["", value] if title == "Added" else [value])
        rest(len(lone) - limit)
    if comparison["findings"]:
        canvas.add()
    for finding in comparison["findings"]:
        draw_finding(finding, canvas)
    canvas.add()
    canvas.paragraph(conclusion(comparison), _STYLES[comparison["verdict"]])
    return canvas


def conclusion(comparison: Comparison) -> str:
    rows, verdict, given = comparison["rows"], comparison["verdict"], comparison["fail_above"]
    limit = f"{DEFAULT_LIMIT if given is None else given:g}%"
    if verdict == "invalid":
        return "No verdict: these runs cannot be compared."
    if verdict == "regressed":
        past = [row for row in rows if row["past_limit"]]
        change = _change_text(past[0]["change_by_calls"] or past[0]["change"])
        return (
            f"Regression: {units.plural(len(past), 'row')} rose by over {limit}, and by more than "
            f'noise explains. The largest rise is in "{past[0]["name"]}" ({change}).'
        )
    added = len(comparison["added"])
    unjudged = f" Added rows ({added:,}) have nothing to be judged against." * bool(added)
    if verdict == "passed":
        return f"No row rose by over {limit}.{unjudged}"
    unsure = sum(row["verdict"] == "unsure" for row in rows)
    if not unsure:
        return f"Cannot tell: every row is too small to time. Give the program more work.{unjudged}"
    lead = f"Cannot tell whether {units.plural(unsure, 'row')} rose by over {limit}"
    if comparison["metric"] not in EXACT and given is not None and given < LEAST_PERCENT:
        why = (
            f"times cannot rule out a rise of under {LEAST_PERCENT}%. Use a higher --fail-above, "
            "or --metric calls, which is exact."
        )
    elif single := [s["path"] for s in (comparison["old"], comparison["new"]) if s["runs"] < 2]:
        who = "each side is" if len(single) == 2 else f"{single[0]} is"
        why = f"{who} one run, so its spread is unknown. Record with `kprof run --repeat 5`."
    elif comparison["metric"] in EXACT:
        why = "the repeats did different work. Make the program do the same each time."
    else:
        why = (
            "the runs vary too much. Use more repeats, a quieter machine, a higher --fail-above, "
            f"or --metric {'p50 or ' * (comparison['metric'] in ('total', 'self'))}calls."
        )
    return f"{lead}: {why}{unjudged}"


def _formatter(metric: str) -> Callable[[int], str]:
    return units.count if metric == "calls" else units.size if metric == "peak" else units.duration


def _namer(rows: list[Change | Lone]) -> Callable[[Change | Lone], str]:
    """Where rows share a name, add what tells them apart."""
    counts = Counter(row["name"] for row in rows)

    def name_of(row: Change | Lone) -> str:
        traits = ", ".join(filter(None, (row["kind"], row["space"])))
        return row["name"] + f" ({traits})" * (counts[row["name"]] > 1)

    return name_of


def _change_text(change: float | None) -> str:
    if change is None:
        return "from 0"
    if change >= 9:
        return f"{change + 1:,.0f}x" if change < 99_998 else ">99999x"
    return f"{change:+.1%}" if change else "0"


def _noise_text(row: Change) -> str:
    if row["evidence"] == "exact":
        return "exact"
    if row["noise"] is None or row["noise"] > 9.99:
        return "wide"
    return f"{'~' * (row['evidence'] == 'assumed')}{row['noise']:.0%}"

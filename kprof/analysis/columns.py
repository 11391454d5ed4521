"""The columns of a row: one table, which the summary, every view and `kprof diff` loop over.

To add a per-row metric, add one entry at the end of `COLUMNS` and the same key at the end of
`schema.Row`. For example:

    Column("thread_ns", "Thread time", Unit.TIME, source="thread_time", metric="thread"),

The metric then appears in JSON, CSV, the text report, the notebook, the HTML page, the live viewer
and `kprof diff --metric thread`. Its value may be None for any row, and the views that people read
leave out a column that is None or zero in every row.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import Flag, StrEnum, auto
from typing import Any, NamedTuple


class Unit(StrEnum):
    """What a column's values measure, which decides how they are formatted."""

    TIME = "time"  # nanoseconds
    BYTES = "bytes"
    COUNT = "count"
    FRACTION = "fraction"  # shown as a percentage: 0.5 is 50%
    RATE = "rate"  # per second, in the unit that the column's title gives
    TEXT = "text"  # names, and numbers that identify something, such as a rank
    BOOLEAN = "boolean"
    LIST = "list"

    @property
    def is_number(self) -> bool:
        return self not in (Unit.TEXT, Unit.BOOLEAN, Unit.LIST)


class ShownIn(Flag):
    """The views that show a column. JSON always has every column."""

    JSON_ONLY = 0
    CSV = auto()
    #: The sortable table of the HTML page.
    PAGE = auto()
    #: Beside every row's name in the text report, the notebook and the live viewer. Their layouts
    #: have no room for more, so use `EXTRA` for a new column.
    MAIN = auto()
    #: In the "Other metrics" table of the text report and the notebook, and after the main
    #: columns in the live viewer.
    EXTRA = auto()
    #: The table that compares the ranks of an MPI job.
    RANKS = auto()
    #: The rows that the summary keeps for each repeat. A column with a `metric` is always kept.
    REPEATS = auto()


class Column(NamedTuple):
    """One column of a row."""

    #: Its key in `schema.Row`, JSON and CSV.
    key: str
    #: Its heading, capitalised as on the HTML page.
    title: str
    unit: Unit
    #: The name of the per-row sum that fills it, or None if the summary's code computes it. For a
    #: counter named "cycles" that end records carry, "cycles" is its total, and "self_cycles" is
    #: its total less that of the row's children.
    source: str | None = None
    views: ShownIn = ShownIn.CSV | ShownIn.PAGE | ShownIn.EXTRA
    #: Its name in `kprof diff --metric`, or None if it cannot be compared. The values of a column
    #: that can be compared must be whole numbers, and a higher value must be worse.
    metric: str | None = None
    #: Whether `kprof diff` takes any change as real. If not, it tests the change against noise.
    exact: bool = False
    #: What `kprof diff` calls it in a sentence. The default is its title.
    phrase: str = ""
    #: What `kprof diff` advises when no row has a value, such as the flag that records it.
    hint: str = ""

    @property
    def heading(self) -> str:
        """Its heading in the text report, the notebook and the live viewer."""
        return uncapitalised(self.title)

    def value(self, row: Mapping[str, object]) -> Any:
        """Return this column's value in `row`, or None if the row has none."""
        return row.get(self.key)


_CSV = ShownIn.CSV
_PAGE = ShownIn.CSV | ShownIn.PAGE
_MAIN = ShownIn.CSV | ShownIn.PAGE | ShownIn.MAIN
_RANKS = ShownIn.CSV | ShownIn.RANKS
_REPEATS = ShownIn.REPEATS

#: In the order of `schema.Row` and of the CSV file. Programs rely on it, so new columns go last.
COLUMNS = [
    Column("name", "Name", Unit.TEXT, views=_PAGE | _REPEATS),
    Column("kind", "Kind", Unit.TEXT, views=_PAGE | _REPEATS),
    Column("space", "Space", Unit.TEXT, views=_PAGE | _REPEATS),
    Column("file", "File", Unit.TEXT, views=_CSV),
    Column("line", "Line", Unit.TEXT, views=_CSV),
    Column("calls", "Calls", Unit.COUNT, "calls", _MAIN, metric="calls", exact=True),
    Column("unfinished", "Unfinished", Unit.COUNT, "unfinished", _CSV),
    Column("total_ns", "Total", Unit.TIME, "total_ns", _MAIN, metric="total", phrase="total time"),
    Column("self_ns", "Self", Unit.TIME, "self_ns", _PAGE, metric="self", phrase="self time"),
    Column("compile_ns", "Compiling", Unit.TIME, "compile_ns", _PAGE),
    Column("share", "Of wall", Unit.FRACTION, views=_PAGE),
    Column("min_ns", "Min", Unit.TIME, views=_CSV | _REPEATS),
    Column("max_ns", "Max", Unit.TIME, views=_PAGE),
    Column("p50_ns", "Median", Unit.TIME, views=_PAGE, metric="p50", phrase="median call"),
    Column("p99_ns", "p99", Unit.TIME, views=_PAGE),
    Column("threads", "Threads", Unit.COUNT, views=_PAGE | _REPEATS),
    Column("per_thread_ns", "Time per thread", Unit.LIST, views=ShownIn.JSON_ONLY),
    Column("per_process_ns", "Time per process", Unit.LIST, views=ShownIn.JSON_ONLY),
    Column("idle_ns", "Idle", Unit.TIME, views=_PAGE),
    Column("overhead_ns", "Overhead", Unit.TIME, views=_CSV),
    Column("cached", "Cached", Unit.COUNT, views=_CSV),
    Column("bytes", "Bytes", Unit.BYTES, views=_PAGE),
    Column("flops", "FLOPs", Unit.COUNT, views=_CSV),
    Column("allocated_bytes", "Allocated", Unit.BYTES, views=_PAGE),
    Column(
        "device_ns",
        "Device",
        Unit.TIME,
        views=_PAGE,
        metric="device",
        phrase="device time",
        hint="only GPU work has one",
    ),
    Column("device_calls", "Device calls", Unit.COUNT, views=_CSV | _REPEATS),
    Column("grid", "Grid", Unit.LIST, views=_CSV),
    Column("block", "Block", Unit.LIST, views=_CSV),
    Column("shapes_vary", "Shapes vary", Unit.BOOLEAN, views=_CSV),
    Column("src_space", "Source space", Unit.TEXT, views=_CSV),
    Column("dst_space", "Destination space", Unit.TEXT, views=_CSV),
    Column("implicit", "Implicit", Unit.BOOLEAN, views=_CSV),
    Column("gb_per_s", "GB/s", Unit.RATE, views=_PAGE),
    Column("gflop_per_s", "GFLOP/s", Unit.RATE, views=_PAGE),
    Column("launch_only", "Launch time only", Unit.BOOLEAN, views=_CSV),
    Column("per_rank_ns", "Time per rank", Unit.LIST, views=ShownIn.JSON_ONLY),
    Column("rank_min_ns", "Min", Unit.TIME, views=_RANKS),
    Column("rank_mean_ns", "Mean", Unit.TIME, views=_RANKS),
    Column("rank_max_ns", "Max", Unit.TIME, views=_RANKS),
    Column("slowest_rank", "Slowest rank", Unit.TEXT, views=_RANKS),
    Column("imbalance", "Imbalance", Unit.FRACTION, views=_RANKS),
    # Nearly every run has this, so as an EXTRA it would add a second table to every text report.
    Column(
        "cpu_ns",
        "CPU (sampled)",
        Unit.TIME,
        views=_PAGE,
        metric="cpu",
        phrase="CPU time",
        hint="record with `kprof run`, and without `--no-lines`",
    ),
    Column("launch_ns", "Launch and join", Unit.TIME, views=_PAGE),
    Column("imbalance_ns", "Loop imbalance", Unit.TIME, views=_PAGE),
    Column("preempted_ns", "Preempted", Unit.TIME, views=_PAGE),
    Column("signatures", "Signatures", Unit.LIST, views=ShownIn.JSON_ONLY),
    Column("slowest_calls", "Slowest calls", Unit.LIST, views=ShownIn.JSON_ONLY),
    Column("history", "History", Unit.LIST, views=ShownIn.JSON_ONLY),
]


def columns_in(view: ShownIn) -> list[Column]:
    """Return the columns that `view` shows, in the table's order."""
    return [column for column in COLUMNS if view in column.views]


def repeat_columns() -> list[Column]:
    """Return the columns that the summary keeps for each repeat, in the order of their JSON."""
    kept = [column for column in COLUMNS if column.metric or ShownIn.REPEATS in column.views]
    return reordered(kept, first=("name", "kind", "space", "calls", "threads"))


def reordered(columns: Iterable[Column], first: Sequence[str]) -> list[Column]:
    """Return the columns whose keys are in `first`, in that order, followed by the others."""
    positions = {key: position for position, key in enumerate(first)}
    return sorted(columns, key=lambda column: positions.get(column.key, len(first)))


def uncapitalised(title: str) -> str:
    """Return `title` with a lower-case first letter, unless it starts with an abbreviation."""
    first_word = title.split()[0]
    if first_word.isalpha() and first_word.istitle():
        return title[0].lower() + title[1:]
    return title

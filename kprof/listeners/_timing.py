"""A timer's results: the running sums, the `Timing` that is made from them, and the table."""

from collections.abc import Iterable, Sequence

import attrs

from kprof.common.devices import HOST_SPACES
from kprof.common.text import visible
from kprof.common.units import duration


@attrs.frozen
class Timing:
    """Statistics of the finished spans of one name, kind and space. Times are in nanoseconds.

    Attributes:
        name: The spans' name. A copy's is "source -> destination".
        kind: "for", "reduce", "scan", "fence", "region", "copy", "section" or "compile".
        space: The execution space of a kernel or a fence, and otherwise "". In `timer[name]`,
            several kinds or spaces are joined with "+".
        calls: The number of finished spans.
        total_ns: Their total time, without any compilation inside them. A recursive call is not
            counted twice. For a GPU kernel, this is the host's time to launch it.
        min_ns, max_ns: The times of the shortest and the longest span, or None with no calls.
        compile_ns: The compilation time that was left out of `total_ns`.
        device_ns: The time that the device spent running them, or None if that is not known.
        device_calls: The number of calls in `device_ns`. Device times are read back later, so
            this may be less than `calls`.
    """

    name: str
    kind: str
    space: str = ""
    calls: int = 0
    total_ns: int = 0
    min_ns: int | None = None
    max_ns: int | None = None
    compile_ns: int = 0
    device_ns: int | None = None
    device_calls: int = 0

    @property
    def mean_ns(self) -> float | None:
        """`total_ns` divided by `calls`, or None if there are no calls."""
        return self.total_ns / self.calls if self.calls else None


class Accumulator:
    """The running sums for one name, kind and space. The fields are those of `Timing`."""

    def __init__(self, name: str, kind: str, space: str = "") -> None:
        self.name = name
        self.kind = kind
        self.space = space
        self.on_device = bool(space) and space not in HOST_SPACES
        self.calls = self.total_ns = self.compile_ns = self.device_ns = self.device_calls = 0
        self.min_ns = self.max_ns = 0

    def add(self, duration_ns: int, compile_ns: int, is_outermost: bool) -> None:
        """Count a finished span. Only the outermost of recursive calls adds to the totals."""
        if not self.calls or duration_ns < self.min_ns:
            self.min_ns = duration_ns
        if duration_ns > self.max_ns:
            self.max_ns = duration_ns
        self.calls += 1
        if is_outermost:
            self.total_ns += duration_ns
            self.compile_ns += compile_ns


def to_timing(accumulators: Sequence[Accumulator]) -> Timing:
    """Merge one or more accumulators into a `Timing`."""

    def join_distinct(values: Iterable[str]) -> str:
        return "+".join(sorted(set(values)))

    device_calls = sum(sums.device_calls for sums in accumulators)
    return Timing(
        name=join_distinct(sums.name for sums in accumulators),
        kind=join_distinct(sums.kind for sums in accumulators),
        space=join_distinct(sums.space for sums in accumulators),
        calls=sum(sums.calls for sums in accumulators),
        total_ns=sum(sums.total_ns for sums in accumulators),
        min_ns=min((sums.min_ns for sums in accumulators if sums.calls), default=None),
        max_ns=max((sums.max_ns for sums in accumulators if sums.calls), default=None),
        compile_ns=sum(sums.compile_ns for sums in accumulators),
        device_ns=sum(sums.device_ns for sums in accumulators) if device_calls else None,
        device_calls=device_calls,
    )


def format_table(timings: Sequence[Timing]) -> list[str]:
    """Return the lines of a table. Empty columns are omitted. Names come last, and are not cut."""
    columns = {
        "calls": [f"{row.calls:,}" for row in timings],
        "total": [duration(row.total_ns) for row in timings],
        "mean": [duration(row.mean_ns) for row in timings],
        "min": [duration(row.min_ns) for row in timings],
        "max": [duration(row.max_ns) for row in timings],
        "device": [duration(row.device_ns) for row in timings],
        "compile": [duration(row.compile_ns or None) for row in timings],
        "kind": [row.kind for row in timings],
        "space": [visible(row.space) or "-" for row in timings],
    }
    shown = [[title, *cells] for title, cells in columns.items() if set(cells) != {"-"}]
    padded = [[cell.rjust(max(map(len, cells))) for cell in cells] for cells in shown]
    names = ["name", *(visible(row.name) for row in timings)]
    return ["  " + "  ".join(cells) for cells in zip(*padded, names, strict=True)]

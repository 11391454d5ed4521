"""A timer's results, and their table."""

from collections.abc import Iterable, Sequence

import attrs

from kprof.common.devices import HOST_SPACES
from kprof.common.text import visible
from kprof.common.units import duration


@attrs.frozen
class Timing:
    """The finished calls of one name, kind and space. Compilation inside them is left out.

    For a GPU kernel, `total_ns` is the host's time to launch it, and `device_ns` the device's
    time to run it, summed over the `device_calls` that have been read back so far.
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
        return self.total_ns / self.calls if self.calls else None


class Tally:
    def __init__(self, name: str, kind: str, space: str = "") -> None:
        self.identity = (name, kind, space)
        self.on_device = bool(space) and space not in HOST_SPACES
        self.calls = self.total_ns = self.compile_ns = self.device_ns = self.device_calls = 0
        self.min_ns = self.max_ns = 0

    def add(self, ns: int, compile_ns: int, outermost: bool) -> None:
        if not self.calls or ns < self.min_ns:
            self.min_ns = ns
        if ns > self.max_ns:
            self.max_ns = ns
        self.calls += 1
        if outermost:
            self.total_ns += ns
            self.compile_ns += compile_ns


def timing_of(tallies: Sequence[Tally]) -> Timing:
    def common(values: Iterable[str]) -> str:
        return "+".join(sorted(set(values)))

    name, kind, space = map(common, zip(*(tally.identity for tally in tallies), strict=True))
    device_calls = sum(tally.device_calls for tally in tallies)
    return Timing(
        name,
        kind,
        space,
        sum(tally.calls for tally in tallies),
        sum(tally.total_ns for tally in tallies),
        min((tally.min_ns for tally in tallies if tally.calls), default=None),
        max((tally.max_ns for tally in tallies if tally.calls), default=None),
        sum(tally.compile_ns for tally in tallies),
        sum(tally.device_ns for tally in tallies) if device_calls else None,
        device_calls,
    )


def table(timings: Sequence[Timing]) -> list[str]:
    """Return the lines of a table, with no column that would be empty. Names come last, whole."""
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

"""What is known of a part of a run, beyond its totals: how long it took, and why it is empty."""

import difflib

from kprof.analysis.filter.selection import holds_spans
from kprof.analysis.intervals import Union
from kprof.analysis.names.shorten import meant, short_names
from kprof.analysis.schema import Finding, Narrowing, finding
from kprof.common.units import plural
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import TraceError
from kprof.tracefile.layout import Label


class EmptySelectionError(TraceError, ValueError):
    """The trace has no such part."""


class FilterResult:
    """A part of a run, over some of its processes."""

    def __init__(self) -> None:
        self.kept, self.covered = Union(), Union()
        self.beside = 0  # spans that began on other tracks while the part ran
        self.most_calls = 0  # that could be chosen, of one row in one process
        self.labels: set[Label] = set()  # of the processes that have no such call

    def merge(self, other: "FilterResult") -> None:
        self.kept.merge(other.kept)
        self.covered.merge(other.covered)
        self.beside += other.beside
        self.most_calls = max(self.most_calls, other.most_calls)
        self.labels |= other.labels

    def times(
        self, narrowing: Narrowing, wall_ns: int, untracked_ns: int, paused_ns: int
    ) -> tuple[int, int, int]:
        """Take the whole run's times, and return the part's."""
        kept_ns = self.kept.length_ns()
        if narrowing["within"] is not None:
            return kept_ns, 0, 0
        outside_ns = max(wall_ns - self.covered.length_ns(), 0)
        return kept_ns + outside_ns, min(untracked_ns, outside_ns), min(paused_ns, outside_ns)

    def findings(self, narrowing: Narrowing) -> list[Finding]:
        name, count = narrowing["within"], self.beside
        if name is None or not count:
            return []
        message = (
            f'{plural(count, "span")} began on other threads or tasks while "{name}" was open, '
            "and are left out. If they are its work, open a region of that name there too."
        )
        return [finding("left-out", "info", name, message, count=count)]

    def whole_name(self, narrowing: Narrowing) -> str | None:
        """Return the name that `within` is short for, if nothing has that name itself."""
        name = narrowing["within"]
        if name is None or self.most_calls:
            return None
        names = {label.name for label in self.labels if holds_spans(label)}
        found = meant(name, names)
        if len(found) > 1:
            short = short_names(names)
            choices = " or ".join(f'"{short.get(one, one)}"' for one in found[:4])
            raise EmptySelectionError(f'"{name}" stands for {len(found):,} names; use {choices}')
        return found[0] if found and found != [name] else None

    def check(self, narrowing: Narrowing, where: str, processes: int) -> None:
        """Raise an error if nothing was chosen."""
        name, skip, most = narrowing["within"], narrowing["skip_first"], self.most_calls
        calls = plural(most, "call") + " in a process" * (processes > 1)
        if most > skip:
            return
        if name is None:
            raise EmptySelectionError(
                f"no row of {where} has more than {calls}; skip fewer than that"
            )
        if most:
            raise EmptySelectionError(
                f'"{name}" has only {calls} in {where}, so skipping {skip:,} leaves nothing; '
                "skip fewer, or name the region that repeats"
            )
        kinds = {label.category for label in self.labels if label.name == name}
        if kinds & {fmt.SECTION, fmt.LOOP}:
            kind = "section" if fmt.SECTION in kinds else "parallel loop"
            raise EmptySelectionError(
                f'"{name}" is a {kind}, so nothing is inside it; name a region'
            )
        names = {label.name for label in self.labels if holds_spans(label)} - {name}
        short = short_names(names)
        names = {short.get(other, other) for other in names}
        hint = f'did you mean "{nearest(name, names)}"?' if names else "it has no regions at all"
        raise EmptySelectionError(f'{where} has no region or kernel named "{name}"; {hint}')


def nearest(name: str, names: set[str]) -> str:
    """Return the most similar name. People often leave out a function's module."""

    def likeness(other: str) -> float:
        forms = (other.lower(), other.lower().rpartition(".")[2])
        return max(difflib.SequenceMatcher(None, name.lower(), form).ratio() for form in forms)

    return max(sorted(names), key=likeness)

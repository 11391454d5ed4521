"""What a filter finds besides the totals: the time that it kept, and why it kept nothing."""

from kprof.analysis.filter.selection import can_be_selected
from kprof.analysis.intervals import Union
from kprof.analysis.names.shorten import resolve_name, short_names
from kprof.analysis.schema import Finding, Narrowing, finding
from kprof.common.units import plural
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import TraceError
from kprof.tracefile.layout import Label

_MAX_SUGGESTIONS = 4


class EmptySelectionError(TraceError, ValueError):
    """The filter selects nothing in the trace, or its name is ambiguous."""


class FilterResult:
    """The result of filtering some of a run's processes."""

    def __init__(self) -> None:
        #: The time in which a kept span was open.
        self.kept = Union()
        #: The time in which any span was open.
        self.covered = Union()
        #: The number of spans that were left out, but began on another track during a kept span.
        self.concurrent_spans = 0
        #: The most calls that could be selected, before skipping, of one row in one process.
        self.max_calls = 0
        #: The labels of the processes that have no such call, from which to suggest a name.
        self.labels: set[Label] = set()

    def merge(self, other: "FilterResult") -> None:
        self.kept.merge(other.kept)
        self.covered.merge(other.covered)
        self.concurrent_spans += other.concurrent_spans
        self.max_calls = max(self.max_calls, other.max_calls)
        self.labels |= other.labels

    def findings(self, narrowing: Narrowing) -> list[Finding]:
        """Return a finding if `within` left out spans that ran at the same time as its region."""
        name, count = narrowing["within"], self.concurrent_spans
        if name is None or not count:
            return []
        message = (
            f'{plural(count, "span")} began on other threads or tasks while "{name}" was open, '
            "and are left out. To include them, open a region of that name on those threads too."
        )
        return [finding("left-out", "info", name, message, count=count)]

    def full_name(self, narrowing: Narrowing) -> str | None:
        """Return the name that `within` is short for, if no span has exactly that name."""
        name = narrowing["within"]
        if name is None or self.max_calls:
            return None
        names = {label.name for label in self.labels if can_be_selected(label)}
        matches = resolve_name(name, names)
        if len(matches) > 1:
            short = short_names(names)
            choices = " or ".join(
                f'"{short.get(match, match)}"' for match in matches[:_MAX_SUGGESTIONS]
            )
            raise EmptySelectionError(f'"{name}" stands for {len(matches):,} names; use {choices}')
        return matches[0] if matches and matches != [name] else None

    def check_not_empty(self, narrowing: Narrowing, path: str, process_count: int) -> None:
        """Raise an error that says why, if the filter selected nothing in the trace at `path`."""
        name, skip = narrowing["within"], narrowing["skip_first"]
        if self.max_calls > skip:
            return
        calls = plural(self.max_calls, "call")
        if "from_ns" in narrowing:
            path = f"that window of {path}"
        if process_count > 1:
            calls += " in a process"
        if name is None:
            raise EmptySelectionError(
                f"no row of {path} has more than {calls}; skip fewer than that"
            )
        if self.max_calls:
            raise EmptySelectionError(
                f'"{name}" has only {calls} in {path}, so skipping {skip:,} leaves nothing; '
                "skip fewer, or name the region that repeats"
            )
        categories = {label.category for label in self.labels if label.name == name}
        if categories & {fmt.SECTION, fmt.LOOP}:
            kind = "section" if fmt.SECTION in categories else "parallel loop"
            raise EmptySelectionError(
                f'"{name}" is a {kind}, so nothing is inside it; name a region'
            )
        if "from_ns" in narrowing and min(categories, default=fmt.LOOP) <= fmt.COPY:
            raise EmptySelectionError(f'"{name}" has no call in {path}; choose another window')
        names = {label.name for label in self.labels if can_be_selected(label)} - {name}
        short = short_names(names)
        names = {short.get(other, other) for other in names}
        hint = (
            f'did you mean "{most_similar_name(name, names)}"?'
            if names
            else "it has no regions at all"
        )
        raise EmptySelectionError(f'{path} has no region or kernel named "{name}"; {hint}')


def most_similar_name(name: str, names: set[str]) -> str:
    """Return the one of `names` that is most similar to `name`, with or without its module."""
    import difflib

    def similarity(other: str) -> float:
        forms = (other.lower(), other.lower().rpartition(".")[2])
        return max(difflib.SequenceMatcher(None, name.lower(), form).ratio() for form in forms)

    return max(sorted(names), key=similarity)

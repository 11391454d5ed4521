"""Telling memory that piles up from a set-up, and from a last stage's output."""

from collections.abc import Sequence
from typing import NamedTuple

from kprof.analysis.process import Life
from kprof.analysis.schema import SummaryData
from kprof.tracefile import layout as fmt

_IMPORTS_NS = 2 * 10**9


class Leak(NamedTuple):
    place: tuple[str, str, str]  # the space, the blocks' name, and the span's that made them
    bytes: int
    blocks: int
    growing_ns: int


def find_leaks(summary: SummaryData, lives: Sequence[Life]) -> list[Leak]:
    """Return the leaks of all processes, largest first."""
    compile_ns = sum(row["total_ns"] for row in summary["rows"] if row["kind"] == "compile")
    last_ns = {life.process.trace: life.end_ns for life in sorted(lives, key=lambda x: x.end_ns)}
    found: dict[tuple[str, str, str], Leak] = {}
    for life in lives:
        process, header = life.process, life.process.header
        if life.damage or header.dropped:
            continue  # the releases may be among what was lost
        begin_ns = header.start_ns + _IMPORTS_NS + compile_ns + life.paused_ns
        # A worker that left no ending may have worked on long after its last event.
        end_ns = last_ns[process.trace] if header.ending == fmt.RUNNING else life.end_ns
        for pile in life.piles:
            middle_ns = pile.late_ns - pile.early_ns
            is_set_up = 4 * (end_ns - process.shift_ns - pile.last_ns) >= middle_ns
            is_last_stage = pile.early_ns - begin_ns > 30 * middle_ns
            if is_set_up or is_last_stage:
                continue
            old = found.get(pile.place, Leak(pile.place, 0, 0, 0))
            growing_ns = max(old.growing_ns, pile.last_ns - pile.first_ns)
            found[pile.place] = Leak(
                pile.place, old.bytes + pile.bytes, old.blocks + pile.blocks, growing_ns
            )
    return sorted(found.values(), key=lambda leak: (-leak.bytes, leak.place))

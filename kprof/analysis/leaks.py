"""Telling memory that piles up from a set-up, a window of results, and a last stage's output."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kprof.analysis.memory import NODE_MASK
from kprof.analysis.process import Life
from kprof.analysis.schema import SummaryData
from kprof.analysis.tree import Tree
from kprof.tracefile import layout as fmt

_FEWEST_BLOCKS = 10
_FEWEST_BYTES = 10**6
_IMPORTS_NS = 2 * 10**9


class Leak(NamedTuple):
    place: tuple[str, str, str]  # the space, the blocks' name, and the span's that made them
    bytes: int
    blocks: int
    growing_ns: int


def find_leaks(summary: SummaryData, lives: Sequence[Life], tree: Tree) -> list[Leak]:
    """Return the leaks of all processes, largest first."""
    compile_ns = sum(row["total_ns"] for row in summary["rows"] if row["kind"] == "compile")
    last_ns = max((life.end_ns for life in lives), default=0)
    found: dict[tuple[str, str, str], Leak] = {}
    for life in lives:
        header = life.process.header
        if life.damage or header.dropped:
            continue  # the releases may be among what was lost
        begin_ns = header.start_ns + _IMPORTS_NS + compile_ns + life.paused_ns
        # A worker that left no ending may have worked on long after its last event.
        end_ns = (last_ns if header.ending == fmt.RUNNING else life.end_ns) - life.process.shift_ns
        for leak in _leaks_of(life, tree, begin_ns, end_ns):
            old = found.get(leak.place, Leak(leak.place, 0, 0, 0))
            found[leak.place] = leak._replace(
                bytes=old.bytes + leak.bytes,
                blocks=old.blocks + leak.blocks,
                growing_ns=max(old.growing_ns, leak.growing_ns),
            )
    return sorted(found.values(), key=lambda leak: -leak.bytes)


def _leaks_of(life: Life, tree: Tree, begin_ns: int, end_ns: int) -> Iterator[Leak]:
    for space, ledger in life.memory.spaces.items():
        if ledger.live_bytes < _FEWEST_BYTES:
            continue
        alive = ledger.alive.all()
        order = np.argsort(alive.site, kind="stable")
        sites, starts, counts = np.unique(alive.site[order], return_index=True, return_counts=True)
        sizes = np.add.reduceat(alive.size[order], starts)
        for index in np.flatnonzero((counts >= _FEWEST_BLOCKS) & (sizes >= _FEWEST_BYTES)):
            site, held = int(sites[index]), int(sizes[index])
            blocks = alive.where(order[starts[index] :][: counts[index]])
            births, made = np.sort(blocks.time_ns), ledger.made[site]
            # Between the deciles, so that a stray array from the same line changes nothing.
            tenth = len(births) // 10
            early_ns, late_ns = int(births[tenth]), int(births[-1 - tenth])
            middle_ns = late_ns - early_ns
            is_set_up = 4 * (end_ns - int(births[-1])) >= middle_ns
            is_last_stage = early_ns - begin_ns > 30 * middle_ns
            is_window = 10 * held < 9 * made.bytes and 3 * (early_ns - made.first_ns) > middle_ns
            if is_set_up or is_last_stage or is_window:
                continue
            labels = np.unique(blocks.label)
            named = int(labels[0]) << 32 | site & NODE_MASK if len(labels) == 1 else site
            place = (space, *life.memory.names(named, tree))
            yield Leak(place, held, len(births), int(births[-1] - births[0]))

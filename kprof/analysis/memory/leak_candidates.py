"""The sites at which one process's blocks piled up. `leaks.py` judges them with the whole run."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof.analysis.memory.totals import NODE_MASK, Ledgers
from kprof.analysis.pairing.call_tree import CallTree

_FEWEST_BLOCKS = 10
_FEWEST_BYTES = 10**6


class LeakCandidate(NamedTuple):
    """Blocks of one site that were alive at the end. Times are the file's."""

    place: tuple[str, str, str]  # the space, the blocks' name, and the span's that made them
    bytes: int
    blocks: int
    first_ns: int
    last_ns: int
    # The deciles, so that a stray array from the same line changes nothing.
    early_ns: int
    late_ns: int


def piles_of(memory: Ledgers, tree: CallTree) -> Iterator[LeakCandidate]:
    for space, ledger in memory.spaces.items():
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
            tenth = len(births) // 10
            first_ns, last_ns, early_ns, late_ns = births[[0, -1, tenth, -1 - tenth]].tolist()
            if 10 * held < 9 * made.bytes and 3 * (early_ns - made.first_ns) > late_ns - early_ns:
                continue  # a window of the latest results
            labels = np.unique(blocks.label)
            named = int(labels[0]) << 32 | site & NODE_MASK if len(labels) == 1 else site
            place = (space, *memory.names(named, tree))
            yield LeakCandidate(place, held, len(births), first_ns, last_ns, early_ns, late_ns)

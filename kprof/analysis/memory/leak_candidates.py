"""The allocation sites of one process whose blocks accumulated, and so may be leaking.

`findings/memory.py` decides which of them are leaks, with knowledge of the whole run.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof.analysis.memory.ledger import site_key, split_site
from kprof.analysis.memory.totals import ProcessMemory
from kprof.analysis.pairing.call_tree import CallTree

_MIN_BLOCKS = 10
_MIN_BYTES = 10**6


class LeakCandidate(NamedTuple):
    """The blocks of one site that were still allocated at the end. Times are the file's."""

    site: tuple[str, str, str]  # the memory space, the blocks' name and the allocating span's name
    bytes: int
    blocks: int
    first_ns: int  # when the first and the last of the blocks were allocated
    last_ns: int
    # The first and last deciles of those times, which a stray array from the same line cannot move.
    early_ns: int
    late_ns: int


def find_leak_candidates(memory: ProcessMemory, tree: CallTree) -> Iterator[LeakCandidate]:
    """Yield the sites that still hold at least _MIN_BLOCKS blocks and _MIN_BYTES bytes."""
    for space, ledger in memory.spaces.items():
        if ledger.live_bytes < _MIN_BYTES:
            continue
        live = ledger.live_blocks.all()
        order = np.argsort(live.site, kind="stable")
        sites, starts, counts = np.unique(live.site[order], return_index=True, return_counts=True)
        sizes = np.add.reduceat(live.size[order], starts)
        for index in np.flatnonzero((counts >= _MIN_BLOCKS) & (sizes >= _MIN_BYTES)):
            site, live_bytes = int(sites[index]), int(sizes[index])
            blocks = live.where(order[starts[index] :][: counts[index]])
            times, allocated = np.sort(blocks.time_ns), ledger.by_site[site]
            tenth = len(times) // 10
            first_ns, last_ns, early_ns, late_ns = times[[0, -1, tenth, -1 - tenth]].tolist()
            # A site that freed over a tenth of its bytes, and whose remaining blocks are recent
            # ones, is keeping a sliding window of its latest results.
            freed_some = 10 * live_bytes < 9 * allocated.bytes
            are_recent = 3 * (early_ns - allocated.first_ns) > late_ns - early_ns
            if freed_some and are_recent:
                continue
            labels = np.unique(blocks.label)
            if len(labels) == 1:  # they all have the same name now, so use that one
                site = site_key(int(labels[0]), split_site(site)[1])
            names = (space, *memory.site_names(site, tree))
            yield LeakCandidate(names, live_bytes, len(times), first_ns, last_ns, early_ns, late_ns)

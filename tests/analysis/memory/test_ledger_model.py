"""The ledger of live memory blocks, compared with a simple model."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kprof.analysis.memory.ledger import Ledger
from kprof.tracefile import layout
from kprof.tracefile.read.batch import Batch

KINDS = (layout.ALLOCATE, layout.ALLOCATE, layout.DEALLOCATE, layout.RENAME)
# A kind, an address and a size. One draw from the product is faster than three draws.
RECORDS = st.sampled_from(list(itertools.product(KINDS, range(1, 13), range(100))))


@given(st.lists(st.lists(RECORDS, min_size=1, max_size=12), min_size=1, max_size=12))
def test_the_ledger_agrees_with_a_simple_model_however_records_are_batched(batches):
    ledger = Ledger()
    alive = {}  # [label, size] by address
    peak, at_peak = 0, []
    name = 0  # each record has a new label
    for batch in batches:
        levels = []
        for kind, address, size in batch:
            name += 1
            if kind == layout.ALLOCATE:
                alive[address] = [name, size]
            elif kind == layout.DEALLOCATE:
                alive.pop(address, None)
            elif address in alive:
                alive[address][0] = name
            levels.append(sum(size for _, size in alive.values()))
            if levels[-1] > peak:
                peak, at_peak = levels[-1], list(alive.values())
        kinds, addresses, sizes = np.array(batch).T
        names = np.arange(name + 1 - len(batch), name + 1)
        fields = {layout.FIELD_ADDRESS: addresses, layout.FIELD_BYTES: sizes}
        columns = Batch(kinds | names << layout.REF_SHIFT, names, names * 0, fields)
        assert ledger.add(columns, names * 0).tolist() == levels
        for blocks, expected in (
            (ledger.at_peak(), at_peak),
            (ledger.live_blocks.all(), alive.values()),
        ):
            assert sorted(np.array([blocks.label, blocks.size]).T.tolist()) == sorted(expected)
    assert ledger.peak_bytes == peak

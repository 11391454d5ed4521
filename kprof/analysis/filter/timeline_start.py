"""The spans, sections and memory blocks that were open when a folded file's timeline starts.

They have lost their first records. Each either has its last record on the timeline, or is still
open in the file's checkpoint.
"""

import numpy as np

from kprof.analysis.pairing.nested import pair_indexes
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import PARENT, Batch, IntArray, concatenate, empty_batch, has_kind
from kprof.tracefile.read.checkpoint import Checkpoint, make_records
from kprof.tracefile.read.reader import Reader


def lost_first_records(reader: Reader, checkpoint: Checkpoint, until_ns: int) -> Batch:
    """Read a timeline that is whole after `until_ns`, and return stand-ins for what it lacks.

    These are begins, starts of sections, allocations, and a pause or a resume. All have that time.
    """
    ends, stops, switches = [], [], []
    still_open = first_uses = empty_batch()
    for batch in reader.batches():
        records = concatenate([still_open, batch[batch.nests]])
        begins, paired_ends, closed = pair_indexes(records)
        is_unpaired = records.kind == fmt.END
        is_unpaired[paired_ends[closed]] = False
        ends.append(records[is_unpaired])
        still_open = records[np.sort(begins[~closed])]
        began_earlier = batch.field(fmt.FIELD_STARTED) <= until_ns
        stops.append(batch[(batch.kind == fmt.SECTION_STOP) & began_earlier])
        switches += batch.kind[has_kind(batch.kind, (fmt.PAUSE, fmt.RESUME))][:1].tolist()
        uses = concatenate(
            [first_uses, batch[has_kind(batch.kind, (fmt.ALLOCATE, fmt.DEALLOCATE))]]
        )
        first_uses = _first_at_each_address(uses, reader)

    was_paused = switches[0] == fmt.RESUME if switches else checkpoint.process["paused"]
    parts = [
        make_records(fmt.PAUSE if was_paused else fmt.RESUME, 0, *np.zeros((2, 1), np.int64)),
        _begins(concatenate([empty_batch(), *ends]), checkpoint, until_ns),
        *(_with_kind(fmt.SECTION_START, each) for each in stops),
        _before(checkpoint.open_section_starts(), until_ns),
        _with_kind(fmt.ALLOCATE, first_uses[first_uses.kind == fmt.DEALLOCATE]),
        _before(_live_allocations(checkpoint), until_ns),
    ]
    records = concatenate(parts)
    records.time = np.full(len(records), until_ns)
    return records


def _begins(ends: Batch, checkpoint: Checkpoint, until_ns: int) -> Batch:
    """Return the begins, outermost first, given the `ends` on the timeline that have none."""
    # Those after the checkpoint end spans that are open in it.
    ends = ends[ends.time <= checkpoint.process["last_ns"]]
    ends = ends[np.arange(len(ends))[::-1]]
    begins = make_records(fmt.BEGIN, 0, ends.label, ends.time)
    begins.context, begins.fields[PARENT] = ends.context, ends.field(PARENT).clip(0)
    return concatenate([_before(checkpoint.open_begins(), until_ns), begins])


def _first_at_each_address(records: Batch, reader: Reader) -> Batch:
    label_ids, index = np.unique(records.label, return_inverse=True)
    names = [reader.labels[label_id].memory_space for label_id in label_ids.tolist()]
    spaces = np.unique(names, return_inverse=True)[1][index]
    addresses = records.field(fmt.FIELD_ADDRESS)
    order = np.lexsort((addresses, spaces))
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(spaces[order]) != 0) | (np.diff(addresses[order]) != 0)
    return records[order[is_first]]


def _live_allocations(checkpoint: Checkpoint) -> Batch:
    blocks = checkpoint[fold.LIVE_BLOCK]
    is_renamed = blocks["new_label"] > 0
    labels = np.where(is_renamed, blocks["new_label"], blocks["label"])
    allocations = make_records(fmt.ALLOCATE, 0, labels, blocks["time_ns"])
    allocations.fields = {
        fmt.FIELD_ADDRESS: blocks["address"],
        fmt.FIELD_BYTES: blocks["size"],
        fmt.FIELD_NATIVE_STACK: blocks["stack"] * ~is_renamed,
    }
    return allocations


def _before(records: Batch, until_ns: int) -> Batch:
    return records[records.time <= until_ns]


def _with_kind(kind: int, records: Batch) -> Batch:
    heads: IntArray = records.head & ~0xFF | kind
    return Batch(heads, records.time, records.context, records.fields)

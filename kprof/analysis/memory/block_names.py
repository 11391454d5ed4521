"""The names of memory blocks: those of their labels, or the lines of compiled code that made them.

The profiled process reads no line tables. It labels a compiled function's array with the line of
the Python caller, and records the calls in compiled code beside that. They are resolved here.
"""

import functools
from typing import TYPE_CHECKING

import numpy as np

from kprof.analysis.sums import distinct_with_index
from kprof.common.text import installed_path
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, IntArray
from kprof.tracefile.read.reader import Reader

if TYPE_CHECKING:
    from kprof.analysis.lines.resolver import StackResolver

_STACK_BITS = 31
_FIRST_COMPILED_ID = 1 << 30  # far above the id of any label that a process writes


class BlockNames:
    """Gives ids to the names of the blocks in the file that `reader` reads.

    A block's id is that of its label, unless it was allocated with a stack of compiled calls. Each
    such pair of a label and a stack has an id of its own.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._ids: dict[tuple[int, int], int] = {}  # by label and stack
        self._labels_and_stacks: dict[int, tuple[int, int]] = {}  # by id

    def ids_of(self, batch: Batch) -> IntArray:
        """Return the id of the name in each of some allocations, deallocations and renames."""
        stacks = batch.fields.get(fmt.FIELD_NATIVE_STACK)
        if stacks is None:
            return batch.label
        return self.ids_with_stacks(batch.label, stacks * (batch.kind == fmt.ALLOCATE))

    def ids_with_stacks(self, labels: IntArray, stacks: IntArray) -> IntArray:
        """Return the id of each block's name, given its label and its stack, or 0 for none."""
        ids = labels.copy()
        has_stack = (stacks > 0) & (stacks < 1 << _STACK_BITS)
        if has_stack.any():
            pairs, index = distinct_with_index(ids[has_stack] << _STACK_BITS | stacks[has_stack])
            pair_ids = [self._id_of(*divmod(pair, 1 << _STACK_BITS)) for pair in pairs.tolist()]
            ids[has_stack] = np.array(pair_ids)[index]
        return ids

    def name(self, name_id: int) -> str:
        """Return the name with this id. It is the label's if no compiled line is known."""
        label_id, stack = self._labels_and_stacks.get(name_id, (name_id, 0))
        if stack:
            for frame in reversed(self._resolver.resolve(0, stack).frames):
                if frame.compiled and frame.file and frame.line:
                    return f"{_short_name(frame.file)}:{frame.line}"
        return self._reader.labels[label_id].name

    def _id_of(self, label_id: int, stack: int) -> int:
        name_id = self._ids.setdefault((label_id, stack), _FIRST_COMPILED_ID + len(self._ids))
        self._labels_and_stacks[name_id] = label_id, stack
        return name_id

    @functools.cached_property
    def _resolver(self) -> "StackResolver":
        # This is slow to import, and most traces do not need it.
        from kprof.analysis.lines.resolver import StackResolver

        return StackResolver(self._reader)


def _short_name(path: str) -> str:
    """Return a file's base name or, for an installed file, its path from its package down.

    This follows `short_name_start` in _native/ext/allocation_sites.c, which names Python's lines.
    """
    return installed_path(path) or path.rpartition("/")[2]

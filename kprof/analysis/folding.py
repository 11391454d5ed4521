"""Pairing in C, for totals: spans that are alike, and about as long, come back folded into one."""

import numpy as np

from kprof.analysis.pairing import Folded, Instants, Paired, Pairer, Spans
from kprof.analysis.tree import Tree
from kprof.tracefile.accelerator import scan
from kprof.tracefile.batch import EVENT_ID, Batch, Column

_FRAME_WORDS, _SPAN_WORDS = 11, 15  # of the structures in `_native/scan/pair.c`
_NONE = np.zeros(0, np.int64)


def fastest_pairer(tree: Tree, fold: bool) -> Pairer:
    """Without `fold`, each span keeps its own times."""
    return _NativePairer(tree, fold) if scan else Pairer(tree)


class _NativePairer(Pairer):
    def __init__(self, tree: Tree, fold: bool) -> None:
        super().__init__(tree)
        self._fold, self._frames = fold, _NONE

    def pair(
        self,
        batch: Batch,
        row_of_label: Column,
        launchers: Column | None = None,
        instants: Instants | None = None,
    ) -> Paired:
        tracks, places = instants or (_NONE, _NONE)
        around, tree = np.empty(len(tracks), np.int64), self._tree
        ended, still_open, orphans = scan.pair(
            _words(batch.head),
            _words(batch.time),
            _words(batch.context),
            _NONE if launchers is None else _words(launchers),
            self._frames,
            row_of_label,
            tree.is_compile,
            _words(tracks),
            _words(places),
            around,
            tree.node,
            self._fold,
        )
        frames = np.frombuffer(still_open, np.int64).reshape(-1, _FRAME_WORDS)
        self._frames = frames[np.lexsort((frames[:, 3].astype(np.uint32), frames[:, 4]))]
        place, head, time, context = self._frames.T[:4]
        ids = {}
        if EVENT_ID in batch.fields or EVENT_ID in self.open.fields:
            ids[EVENT_ID] = np.append(self.open.field(EVENT_ID), batch.field(EVENT_ID))[place]
        self.open = Batch(head, time, context, ids)

        columns = np.frombuffer(ended, np.int64).reshape(-1, _SPAN_WORDS).T.copy()
        head, time, context, flags, end_ns, row, node, total_ns, self_ns = columns[:9]
        compile_ns, is_repeat, adopter, *folded = columns[9:]
        spans = Spans(
            Batch(head, time, context, {}),
            flags.astype(np.uint8),
            end_ns,
            row,
            node,
            total_ns,
            self_ns,
            compile_ns,
            is_repeat > 0,
            adopter,
            Folded(*folded),
        )
        return Paired(spans, np.frombuffer(orphans, np.int64), around)


def _words(column: Column) -> Column:
    return np.ascontiguousarray(column, np.int64)

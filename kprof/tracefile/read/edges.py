"""Turning a trace's records into the edges from which a replay assembles whole spans."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from kprof.events._edges import RowKey, SpanEdge
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import PARENT, Batch
from kprof.tracefile.row_keys import row_key_of

_KINDS = frozenset({fmt.BEGIN, fmt.END, fmt.SECTION_START, fmt.SECTION_STOP, fmt.LOOP_END})
_MAX_LAUNCHERS = fmt.MAX_DEPTH  # in a damaged file, a path could be its own parent


class EdgeMaker:
    """Makes the edges of one process's records, which must be given in order."""

    def __init__(self, labels: Mapping[int, Label], pid: int) -> None:
        self.labels = labels
        self._pid = pid
        self._open: defaultdict[int, list[SpanEdge]] = defaultdict(list)  # begins, by track
        self._launchers_by_path: dict[int, tuple[RowKey, ...]] = {}
        self._last_ns = 0

    def edges_of(
        self, record: tuple[int, ...], event_id: int, batch: Batch, index: int, shift_ns: int
    ) -> Iterator[SpanEdge]:
        """Yield the edges of `batch[index]`, whose columns are `record`.

        `event_id` is that of the record's span. `shift_ns` converts file time to trace time.
        """
        kind, flags, label_id, time_ns, track, _, section_id = record
        if kind not in _KINDS:
            return
        label = self.labels[label_id]
        self._last_ns = time_ns = time_ns + shift_ns
        place = (self._pid, track, int(batch.context[index]) >> 32 & 0xFFFFFFFF)
        named = (label.category, flags, label.name, label.dev_id)
        if kind == fmt.BEGIN:
            path = int(batch.fields[PARENT][index]) if PARENT in batch.fields else 0
            begin = SpanEdge(kind, *named, event_id, time_ns, *place, self._launchers(path))
            self._open[track].append(begin)
            yield begin
        elif kind == fmt.END:
            self._open[track].pop()
            if not self._open[track]:
                del self._open[track]
            yield SpanEdge(kind, *named, event_id, time_ns, *place)
        elif kind == fmt.LOOP_END:  # the one record gives both edges
            has_start = fmt.FIELD_STARTED in batch.fields
            started_ns = int(batch.fields[fmt.FIELD_STARTED][index]) if has_start else -1
            start_ns = time_ns if started_ns < 0 else started_ns + shift_ns
            yield SpanEdge(fmt.BEGIN, *named, 0, start_ns, *place)
            yield SpanEdge(fmt.END, *named, 0, time_ns, *place)
        else:
            yield SpanEdge(kind, *named, section_id, time_ns, *place)

    def abandon_open_spans(self) -> Iterator[SpanEdge]:
        """Yield an end for each span that is open at the end of the file.

        After an `exec`, another file has the same pid, and its spans are not inside these.
        """
        while self._open:
            _, begins = self._open.popitem()
            for begin in reversed(begins):
                yield begin._replace(kind=fmt.END, flags=fmt.END_ABANDONED, time_ns=self._last_ns)

    def _launchers(self, path_id: int) -> tuple[RowKey, ...]:
        """Return the spans of a PATH label, outermost first, or () for any other id."""
        if path_id not in self._launchers_by_path:
            rows: list[RowKey] = []
            path = self.labels.get(path_id)
            while path and path.category == fmt.PATH and len(rows) < _MAX_LAUNCHERS:
                if span := self.labels.get(path.last_label):
                    rows.append(row_key_of(span.category, span.name, span.dev_id))
                    path = self.labels.get(path.parent)
                else:
                    path = None
            self._launchers_by_path[path_id] = tuple(reversed(rows))
        return self._launchers_by_path[path_id]

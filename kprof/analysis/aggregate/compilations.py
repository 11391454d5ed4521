"""The aggregator of numba's signatures and compilations.

It joins the spans with the META records that explain them, which kprof/common/compilations.py
describes. `signatures.py` then builds the summary's keys.
"""

import bisect
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from kprof.analysis.aggregate.aggregator import Aggregator, FileContext, FileEnd, Records
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.aggregate.signatures import (
    NUMBER_BITS,
    UNNUMBERED,
    ProcessCompilations,
    TimedCompilation,
    add_to_summary,
)
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.pairing.nested import PairedSpans, is_call
from kprof.analysis.schema import Row, SummaryData
from kprof.analysis.sums import KeyedSums
from kprof.common.compilations import CompilationRecord, SignatureRecord
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import IntArray

_Record = TypeVar("_Record", CompilationRecord, SignatureRecord)
_MAX_DIGITS = 9  # in a signature's number


class _FileSpans:
    """What one file's spans have shown so far."""

    def __init__(self) -> None:
        # Both are keyed by the row, and in the low NUMBER_BITS the signature's number.
        self.calls, self.times_ns = KeyedSums(), KeyedSums()
        # By name: each compilation's end, start, total time and self time.
        self.compilations: defaultdict[str, list[tuple[int, int, int, int]]] = defaultdict(list)


class CompilationAggregator(Aggregator):
    """Keeps each process's signatures, compilations, and calls by the signature's number."""

    kinds = fmt.NESTING_KINDS

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        self._processes: dict[int, ProcessCompilations] = {}  # by process index

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        checkpoint, state = folded.checkpoint, file.state(_FileSpans)
        columns = ("node", "end_ns", "start_ns", "total_ns", "self_ns")
        for node, end, start, total_ns, self_ns in checkpoint[fold.COMPILATION].tuples(*columns):
            name = file.reader.labels[int(checkpoint.label_of[node])].name
            state.compilations[name].append((end, start, total_ns, self_ns))
        self._add_calls(folded.spans(), state)

    def add(self, records: Records, file: FileContext) -> None:
        spans = records.spans
        if spans is None or not len(spans.row):
            return
        state = file.state(_FileSpans)
        compiled = np.flatnonzero(self.tree.is_compile[spans.row])
        columns = (spans.begin.label, spans.end_ns, spans.begin.time, spans.total_ns, spans.self_ns)
        for label, *times in zip(*(column[compiled].tolist() for column in columns), strict=True):
            state.compilations[file.reader.labels[label].name].append(tuple(times))
        self._add_calls(spans, state)

    def _add_calls(self, spans: PairedSpans, state: _FileSpans) -> None:
        origins = spans.begin.flags & fmt.ORIGIN_MASK
        has_number = (origins == fmt.BEGIN_HOOK) | (origins == fmt.BEGIN_CALL)
        numbers = np.where(has_number, spans.end_flags >> fmt.END_SIGNATURE_SHIFT, UNNUMBERED)
        keys = spans.row << NUMBER_BITS | numbers
        calls = 1 if spans.aggregated is None else spans.aggregated.calls
        is_outermost = ~(spans.is_self_call | self.tree.is_recursive[spans.node])
        state.calls.add(keys, (calls * is_call(spans.end_flags)).astype(np.int64))
        state.times_ns.add(keys, spans.total_ns * is_outermost)

    def finish(self, end: FileEnd, file: FileContext) -> None:
        state, metadata, process = file.state(_FileSpans), file.reader.metadata, file.reader.process
        signatures = {
            key: record
            for key, text in _by_signature(metadata, fmt.SIGNATURE_KEY_PREFIX)
            if (record := _parse(SignatureRecord, text))
        }
        self._processes[file.process_index] = ProcessCompilations(
            host=process.host,
            pid=process.header.pid,
            parent_pid=process.header.ppid,
            signatures=signatures,
            linked={key for key, _ in _by_signature(metadata, fmt.LINKED_KEY_PREFIX)},
            compilations=list(_timed_compilations(metadata, state)),
            calls=state.calls.result(),
            times_ns=state.times_ns.result(),
            is_running=end.running,
        )

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        def renumbered(sums: tuple[IntArray, IntArray]) -> tuple[IntArray, IntArray]:
            keys, amounts = sums
            return rows[keys >> NUMBER_BITS] << NUMBER_BITS | keys % (1 << NUMBER_BITS), amounts

        for index, process in other._processes.items():
            self._processes[index] = process._replace(
                calls=renumbered(process.calls), times_ns=renumbered(process.times_ns)
            )

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        add_to_summary(summary, rows, [self._processes[i] for i in sorted(self._processes)])


def _by_signature(
    metadata: Mapping[str, str], prefix: str
) -> Iterator[tuple[tuple[str, int], str]]:
    """Yield the name and the signature's number in each key with `prefix`, and its value."""
    for key, value in metadata.items():
        if key.startswith(prefix):
            number, _, name = key.removeprefix(prefix).partition(":")
            if number.isascii() and number.isdigit() and len(number) <= _MAX_DIGITS:
                yield (name, int(number)), value


def _parse(record_type: type[_Record], text: str) -> _Record | None:
    """Return the record in a JSON text, or None if it is damaged. Unknown keys are skipped."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(values, dict):
        return None
    defaults = record_type._field_defaults
    known = {key: value for key, value in values.items() if key in defaults}
    is_valid = all(_is_like(value, defaults[key]) for key, value in known.items())
    return record_type(**known) if is_valid else None


def _is_like(value: Any, default: Any) -> bool:
    """Whether a value has the type of a field's default."""
    if isinstance(default, str):
        return isinstance(value, str)
    if isinstance(default, list):
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    return type(value) is type(default) and -1 <= value < 1 << 63


def _timed_compilations(
    metadata: Mapping[str, str], file: _FileSpans
) -> Iterator[TimedCompilation]:
    """Yield the records in order, with the times of their spans. A pause can leave one without."""
    records = [
        record
        for key, text in metadata.items()
        if key.startswith(fmt.COMPILATION_KEY_PREFIX)
        and (record := _parse(CompilationRecord, text))
    ]
    unclaimed = {name: sorted(spans) for name, spans in file.compilations.items()}
    for record in sorted(records, key=lambda record: record.time_ns):
        spans = unclaimed.get(record.name, [])
        index = bisect.bisect_left(spans, (record.time_ns,))
        if index < len(spans) and spans[index][1] <= record.time_ns:
            yield TimedCompilation(record, *spans.pop(index)[2:])
        else:
            yield TimedCompilation(record, None, 0)

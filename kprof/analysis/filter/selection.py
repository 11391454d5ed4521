"""Deciding which spans a filter keeps, a batch at a time.

A filter selects calls: those of the name in `within`, or of any name if there is none, except for
the first `skip_first` of each. A span is kept if it is selected, if it lies inside a selected call,
or if it is run by a worker of a parallel loop that was launched inside one.
"""

from typing import NamedTuple

import numpy as np

from kprof.analysis.intervals import running_sums
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.pairing.labels import LabelTable
from kprof.analysis.pairing.nested import pair_indexes
from kprof.analysis.schema import Narrowing
from kprof.analysis.sums import padded_to
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import PARENT, Batch, IntArray, concatenate, empty_batch

# An extra field of the open begins, which has one of the three values below.
_STATE = -20
_NOT_SELECTED = 0  # though it is still kept if it is inside a selected call
_LAUNCHED_BY_SELECTED = 1
_SELECTED = 2
# The ids of the paths that the filter makes count down from here, above the ids of any writer.
_FIRST_NEW_PATH = 2 * fmt.MAX_LABELS


class Positions(NamedTuple):
    """Where each record of a batch lies among the spans."""

    in_kept_span: IntArray  # it is inside a kept span, or is its begin or end
    outside_spans: IntArray  # it is in no span at all
    kept_since_ns: IntArray  # for a section's stop, when the outermost kept span around it began
    steps: IntArray  # 1 at the begin of any span, -1 at its end, and 0 elsewhere
    kept_steps: IntArray  # the same, for the spans that are selected or launched by a selected call
    paths: IntArray  # for a loop's worker, the path from the selected call to the launch; else 0


def can_be_selected(label: Label) -> bool:
    """Return whether a label is of a region, kernel, fence or copy, which a filter can select."""
    return label.category <= fmt.COPY


class Selection:
    """Selects the calls of one process. `file_labels` is its reader's growing dictionary."""

    def __init__(self, narrowing: Narrowing, file_labels: dict[int, Label]) -> None:
        self._within, self._skip = narrowing["within"], narrowing["skip_first"]
        #: The begins of the spans that are open, whether they are kept or not.
        self.open = empty_batch()
        #: The file's labels, with its paths replaced by ones that start at a selected call.
        self.labels: dict[int, Label] = {}
        #: The calls so far of each row, or with `within`, of that name in the first entry.
        self.calls = np.zeros(1, np.int64)
        self._tree = CallTree()  # used only to number the rows
        self._table = LabelTable(file_labels, self._tree)
        self._eligible = np.zeros(1, bool)  # by label: whether its calls can be selected
        self._path_labels: dict[int, tuple[int, ...]] = {}  # of each path's spans, outermost first
        self._new_paths: dict[tuple[int, int], int] = {}  # by the parent path and the last label

    def update_labels(self) -> None:
        """Add the labels that the file has defined since the last call."""
        new = self._table.update()
        self.calls = padded_to(self.calls, len(self._tree.rows))
        for label_id, label in new.items():
            self._eligible = padded_to(self._eligible, label_id + 1)
            if label.category == fmt.PATH:
                last = (label.last_label,) if label.last_label in self.labels else ()
                self._path_labels[label_id] = self._path_labels.get(label.parent, ()) + last
            else:
                self.labels[label_id] = label
                has_name = self._within in (None, label.name)
                self._eligible[label_id] = can_be_selected(label) and has_name

    def count_calls(self, labels: IntArray, is_call: IntArray) -> IntArray:
        """Count the records that are marked in `is_call` as calls of their `labels`.

        Return, for each record, whether its label's calls so far outnumber those to be skipped.
        """
        groups = self._table.rows[labels] if self._within is None else np.zeros_like(labels)
        calls_so_far: IntArray = self.calls[groups] + running_sums(groups, is_call.astype(np.int64))
        np.add.at(self.calls, groups[is_call], 1)
        return calls_so_far > self._skip

    def locate(self, batch: Batch) -> Positions:
        """Select among the calls that begin in the next batch, and say where each record lies."""
        carried = len(self.open)
        paths = np.append(np.zeros(carried, np.int64), batch.field(PARENT).clip(0))
        records = concatenate([self.open, Batch(batch.head, batch.time, batch.context, {})])
        labels, tracks, state = records.label, records.track, records.field(_STATE)
        nests = records.nests
        nesting = np.flatnonzero(nests)
        begins, ends, closed = pair_indexes(records[nesting])
        begins, ends = nesting[begins], nesting[ends]

        def steps_of(mask: IntArray) -> IntArray:
            """Return 1 at the begins that are in `mask`, -1 at their ends, and 0 elsewhere."""
            result, wanted = np.zeros(len(records), np.int64), mask[begins]
            result[begins[wanted]] = 1
            result[ends[wanted & closed]] = -1
            return result

        steps = steps_of(np.ones(len(records), bool))
        is_new_begin = (steps > 0) & (state < 0)
        eligible = self._eligible.take(labels, mode="clip")
        selected = is_new_begin & eligible
        if self._within is not None:  # a region inside itself belongs to the outer call
            selected &= running_sums(tracks, steps_of(eligible)) == 1
            selected &= ~np.isin(paths, self._paths_through_eligible(paths))
        selected[selected] = self.count_calls(labels[selected], selected[selected])
        state[is_new_begin] = _NOT_SELECTED
        state[selected] = _SELECTED
        new_paths = self._trim_paths(paths, labels, records.time, steps_of(state == _SELECTED))
        state[(new_paths > 0) & is_new_begin & ~selected] = _LAUNCHED_BY_SELECTED

        kept_steps = steps_of(state > _NOT_SELECTED)
        kept_depth = running_sums(tracks, kept_steps)
        in_kept_span = (kept_depth > 0) | (kept_steps < 0) | ((new_paths > 0) & ~nests)
        kept_since_ns = np.zeros(len(records), np.int64)
        if (records.kind == fmt.SECTION_STOP).any():
            # An outermost kept begin adds its time to a running sum, and its end subtracts it.
            outermost_steps = (kept_depth == (kept_steps > 0)) * kept_steps
            kept_since_ns[begins] = records.time[begins]
            kept_since_ns[ends[closed]] = records.time[begins[closed]]
            kept_since_ns = running_sums(tracks, kept_since_ns * outermost_steps)
        outside_spans = (running_sums(tracks, steps) == 0) & (paths == 0)

        records.fields[_STATE] = state
        self.open = records[np.sort(begins[~closed])]
        columns = (in_kept_span, outside_spans, kept_since_ns, steps, kept_steps, new_paths)
        return Positions(*(column[carried:] for column in columns))

    def _paths_through_eligible(self, paths: IntArray) -> list[int]:
        """Return those of the `paths` that include a span that could be selected."""
        used = np.unique(paths[paths > 0]).tolist()
        return [
            path for path in used if self._eligible[list(self._path_labels.get(path, ()))].any()
        ]

    def _trim_paths(
        self, paths: IntArray, labels: IntArray, times: IntArray, steps: IntArray
    ) -> IntArray:
        """Return each record's path from its outermost selected call down, or 0 if it has none.

        `steps` is 1 at the begins of the selected calls, and -1 at their ends.
        """
        trimmed = np.zeros_like(paths)
        for path in np.unique(paths[paths > 0]).tolist():
            path_labels, remaining = self._path_labels.get(path, ()), np.flatnonzero(paths == path)
            for depth, label in enumerate(path_labels):
                if not self._eligible[label]:
                    continue
                # A path names labels and not calls, so check that a selected call was open.
                label_steps, record_times = steps * (labels == label), times[remaining]
                begun = np.sort(times[label_steps > 0]).searchsorted(record_times, "right")
                ended = times[label_steps < 0].searchsorted(record_times)
                in_selected = (begun > ended) | (self._skip == 0)
                if in_selected.any():
                    trimmed[remaining[in_selected]] = self._path_of(path_labels[depth:])
                    remaining = remaining[~in_selected]
        return trimmed

    def _path_of(self, path_labels: tuple[int, ...]) -> int:
        """Return the id of a path through these labels, and define it if it is new."""
        path = 0
        for label in path_labels:
            parent, unused_id = path, _FIRST_NEW_PATH - len(self._new_paths)
            path = self._new_paths.setdefault((parent, label), unused_id)
            self.labels.setdefault(path, Label(fmt.PATH, parent, "", "", label))
        return path

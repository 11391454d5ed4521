"""Choosing the spans of a part of a run, a batch at a time.

Some calls are chosen for themselves. Whatever lies inside a chosen call is kept with it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kprof.analysis.intervals import running_sums
from kprof.analysis.pairing.call_tree import RowKey, row_key
from kprof.analysis.pairing.nested import pair_up
from kprof.analysis.schema import Narrowing
from kprof.analysis.sums import grown
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import PARENT, Batch, Column, concatenate

_STATE = -20  # a field of open begins: one of these
_LEFT_OUT, _ADOPTED, _CHOSEN = range(3)
_FIRST_NEW_PATH = 2 * fmt.MAX_LABELS  # beyond the ids of any writer; they count down


class Places(NamedTuple):
    """Where each record of a batch lies."""

    inside: Column  # in a span that is kept, or one of its two ends
    loose: Column  # in no span at all
    since_ns: Column  # if inside, when the outermost kept span round it began
    steps: Column  # 1 and -1 where any span begins and ends
    kept_steps: Column  # the same, for kept spans
    paths: Column  # for workers of parallel loops, the kept spans above them


def holds_spans(label: Label) -> bool:
    return label.category <= fmt.COPY


class Selection:
    """The calls of one process."""

    def __init__(self, narrowing: Narrowing) -> None:
        self._within, self._skip = narrowing["within"], narrowing["skip_first"]
        none = np.zeros(0, np.int64)
        self.open = Batch(none, none, none, {_STATE: none})
        #: The file's labels, with paths that start at the kept part in place of its own.
        self.labels: dict[int, Label] = {}
        self.calls = np.zeros(1, np.int64)  # so far, in each group whose first are skipped
        self._groups: dict[RowKey, int] = {}
        self._group_of = np.zeros(1, np.int64)  # by label
        self._eligible = np.zeros(1, bool)  # by label: whether its calls can be chosen
        self._chains: dict[int, tuple[int, ...]] = {}  # the labels of each path, outermost first
        self._new_paths: dict[tuple[int, int], int] = {}

    def learn(self, new: Mapping[int, Label]) -> None:
        for label_id, label in new.items():
            self._group_of = grown(self._group_of, label_id + 1)
            self._eligible = grown(self._eligible, label_id + 1)
            if label.category == fmt.PATH:
                chain = self._chains.get(label.dev_id, ())
                self._chains[label_id] = chain + (label.line,) * (label.line in self.labels)
                continue
            self.labels[label_id] = label
            self._eligible[label_id] = holds_spans(label) and self._within in (None, label.name)
            if self._within is None:
                group = self._groups.setdefault(row_key(label), len(self._groups))
                self._group_of[label_id], self.calls = group, grown(self.calls, group + 1)

    def past_the_first(self, labels: Column, is_call: Column) -> Column:
        """Count calls. Return, for each record, whether its group's latest is past the skipped."""
        groups = self._group_of[labels]
        numbers: Column = self.calls[groups] + running_sums(groups, is_call.astype(np.int64))
        np.add.at(self.calls, groups[is_call], 1)
        return numbers > self._skip

    def place(self, batch: Batch) -> Places:
        carried = len(self.open)
        paths = np.append(np.zeros(carried, np.int64), batch.field(PARENT).clip(0))
        both = concatenate([self.open, Batch(batch.head, batch.time, batch.context, {})])
        labels, tracks, state = both.label, both.track, both.field(_STATE)
        nests = np.flatnonzero(both.kind <= fmt.END)
        begins, ends, closed = pair_up(both[nests])
        begins, ends = nests[begins], nests[ends]

        def steps(of: Column) -> Column:
            """Return 1 at the begins that are true in `of`, and -1 at their ends."""
            result, wanted = np.zeros(len(both), np.int64), of[begins]
            result[begins[wanted]], result[ends[wanted & closed]] = 1, -1
            return result

        any_steps = steps(np.ones(len(both), bool))
        fresh = (any_steps > 0) & (state < 0)
        eligible = self._eligible.take(labels, mode="clip")
        calls = fresh & eligible
        if self._within is not None:  # a region inside itself is part of the outer call
            calls &= running_sums(tracks, steps(eligible)) == 1
            calls &= ~np.isin(paths, self._paths_through_the_region(paths))
        calls[calls] = self.past_the_first(labels[calls], calls[calls])
        state[fresh], state[calls] = _LEFT_OUT, _CHOSEN
        new_paths = self._cut(paths, labels, both.time, steps(state == _CHOSEN))
        state[(new_paths > 0) & fresh & ~calls] = _ADOPTED

        kept_steps = steps(state > _LEFT_OUT)
        depth = running_sums(tracks, kept_steps)
        inside = (depth > 0) | (kept_steps < 0) | ((new_paths > 0) & (both.kind > fmt.END))
        outermost = (depth == (kept_steps > 0)) * kept_steps
        # Only sections ask. An outermost begin adds its time to the sum, and its end takes it off.
        since_ns = np.zeros(len(both), np.int64)
        if (both.kind == fmt.SECTION_STOP).any():
            since_ns[begins] = both.time[begins]
            since_ns[ends[closed]] = both.time[begins[closed]]
            since_ns = running_sums(tracks, since_ns * outermost)
        loose = (running_sums(tracks, any_steps) == 0) & (paths == 0)

        still_open = np.sort(begins[~closed])
        both.fields[_STATE] = state
        self.open = both[still_open]
        columns = (inside, loose, since_ns, any_steps, kept_steps, new_paths)
        return Places(*(column[carried:] for column in columns))

    def _paths_through_the_region(self, paths: Column) -> list[int]:
        used = np.unique(paths[paths > 0]).tolist()
        return [path for path in used if self._eligible[list(self._chains.get(path, ()))].any()]

    def _cut(self, paths: Column, labels: Column, times: Column, steps: Column) -> Column:
        """Return each record's path from its outermost chosen call down, or 0 if it has none."""
        result = np.zeros_like(paths)
        for path in np.unique(paths[paths > 0]).tolist():
            chain, rest = self._chains.get(path, ()), np.flatnonzero(paths == path)
            for depth, label in enumerate(chain):
                if not self._eligible[label]:
                    continue
                # A path does not say which call it is of, so see whether a chosen one is open.
                own, at = steps * (labels == label), times[rest]
                begun = np.sort(times[own > 0]).searchsorted(at, "right")
                under = (begun > times[own < 0].searchsorted(at)) | (not self._skip)
                if under.any():
                    result[rest[under]], rest = self._path_of(chain[depth:]), rest[~under]
        return result

    def _path_of(self, chain: tuple[int, ...]) -> int:
        path = 0
        for label in chain:
            above, unused = path, _FIRST_NEW_PATH - len(self._new_paths)
            path = self._new_paths.setdefault((above, label), unused)
            self.labels.setdefault(path, Label(fmt.PATH, above, "", "", label))
        return path

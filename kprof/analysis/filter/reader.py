"""Reading only a part of a run. The analysis is the usual one, of the records that are kept."""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from kprof.analysis.aggregate.file_pass import ProcessResult, ending_of
from kprof.analysis.filter.result import FilterResult
from kprof.analysis.filter.selection import Places, Selection, holds_spans
from kprof.analysis.intervals import Coverage, Stretches
from kprof.analysis.schema import Narrowing
from kprof.common.devices import HOST_SPACES, space_name
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import EVENT_ID, PARENT, Batch, Column, concatenate
from kprof.tracefile.read.decode import labels_after
from kprof.tracefile.read.reader import Advance, Reader
from kprof.tracefile.read.run import Process


def narrowing_of(within: str | None, skip_first: int) -> Narrowing | None:
    if within is not None and not isinstance(within, str):
        raise TypeError(f"within must be a region's name, not {within!r}")
    if isinstance(skip_first, bool) or not isinstance(skip_first, int | np.integer):
        raise TypeError(f"skip_first must be a number of calls, not {skip_first!r}")
    if skip_first < 0:
        raise ValueError(f"skip_first must be 0 or more, not {skip_first}")
    if within is None and not skip_first:
        return None
    return Narrowing(within=within, skip_first=int(skip_first))


class FilteringReader(Reader):
    """Yields the records of the part, as if nothing else had been recorded."""

    def __init__(self, process: Process, narrowing: Narrowing, alone: bool) -> None:
        super().__init__(process, with_ids=True)
        self._by_name = narrowing["within"] is not None
        self.selection = Selection(narrowing)
        self._all_labels, self.labels = self.labels, self.selection.labels
        self._labels_seen = 0
        header = process.header
        self._coverage = Coverage(header.start_ns, bool(header.flags & fmt.FILE_PAUSED))
        self.kept = Stretches(process.shift_ns, not alone)
        self.covered = Stretches(process.shift_ns, not (alone or self._by_name))
        self.beside = 0  # spans that began on other tracks while the part ran
        self._depth = 0
        self._sections: set[int] = set()  # the kept ones that are running
        self._device_labels: list[int] = []
        self._launches: set[int] = set()  # the kept ones that await their device times
        self._copies: defaultdict[int, deque[bool]] = defaultdict(deque)

    def batches(
        self, size: int | None = None, advance: Advance | None = None, growing: bool = False
    ) -> Iterator[Batch]:
        for batch in super().batches(size, advance, growing):
            self._learn_labels()
            places = self.selection.place(batch)
            keep = self._keep(batch, places)
            if PARENT in batch.fields:
                batch.fields[PARENT] = places.paths
            # A record with no effect ends the batch, to say how far the file goes.
            last = Batch(np.array([fmt.RESUME]), batch.time[-1:], batch.context[-1:], {})
            yield concatenate([batch[keep], last])

    def whole(self, life: ProcessResult, exit_ns: int | None) -> tuple[ProcessResult, FilterResult]:
        """Finish, and put back what the pass could not see of the process as a whole."""
        coverage = self._coverage
        ending = ending_of(self, self.selection.open, coverage.last_ns, exit_ns)
        for follower in (coverage, self.kept, self.covered):
            follower.finish(ending.seen_ns)
        part = FilterResult()
        part.kept, part.covered, part.beside = self.kept.union, self.covered.union, self.beside
        part.most_calls = int(self.selection.calls.max())
        if not part.most_calls:
            part.labels = {one for one in self.labels.values() if one.category <= fmt.LOOP}
        life = life._replace(covered_ns=coverage.covered_ns, paused_ns=coverage.paused_ns)
        return life._replace(interrupted=ending.interrupted), part

    def _keep(self, batch: Batch, places: Places) -> Column:
        kinds, steps, kept_steps = batch.kind, places.steps, places.kept_steps
        keep: Column = places.inside.copy()
        starts, stops = kinds == fmt.SECTION_START, kinds == fmt.SECTION_STOP
        if self._by_name:
            keep[starts] = False  # a stop says when it started
            keep[stops] &= batch.field(fmt.FIELD_STARTED)[stops] >= places.since_ns[stops]
            depth = kept_steps.cumsum() + self._depth
            self.beside += int(((depth > 0) & (steps > 0) & ~keep).sum())
            self._depth = int(depth[-1])
        else:
            keep |= places.loose & (kinds > fmt.END)
            loops = ((kinds == fmt.LOOP_END) | (kinds == fmt.LOOP_WORKER)) & places.loose
            is_launch = kinds[loops] == fmt.LOOP_END
            keep[loops] = self.selection.past_the_first(batch.label[loops], is_launch)
            late = self.selection.past_the_first(batch.label[starts], starts[starts])
            keep[starts] = places.inside[starts] | late
            switches = starts | stops
            keep[switches] = self._follow_sections(batch[switches], keep[switches])
            steps = steps + starts - stops
            kept_steps = kept_steps + (starts & keep) - (stops & keep)
        # These have no effect on a block that was not kept.
        keep |= (kinds == fmt.DEALLOCATE) | (kinds == fmt.RENAME) | (kinds == fmt.SAMPLE)
        self._follow_launches(batch, keep)
        self.kept.add(kept_steps, batch.time)
        self.covered.add(steps, batch.time)
        self._coverage.add(kinds * ((kinds != fmt.END) | (steps < 0)), batch.time)
        return keep

    def _follow_sections(self, switches: Batch, keep: Column) -> Column:
        """Keep a stop if its start was kept."""
        columns = (switches.kind, switches.field(fmt.FIELD_SECTION))
        for index, (kind, section) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
            if kind == fmt.SECTION_STOP:
                keep[index] = section in self._sections
                self._sections.discard(section)
            elif keep[index]:
                self._sections.add(section)
        return keep

    def _follow_launches(self, batch: Batch, keep: Column) -> None:
        """Keep a device time, which can come much later, if its launch was kept."""
        kinds, labels = batch.kind, batch.label
        begins = (kinds == fmt.BEGIN) & np.isin(labels, self._device_labels)
        numbered = batch.flags & fmt.BEGIN_NUMBERED > 0
        self._launches.update(batch.field(EVENT_ID)[begins & numbered & keep].tolist())
        for index in np.flatnonzero(begins & ~numbered).tolist():
            self._copies[int(labels[index])].append(bool(keep[index]))
        launches = batch.field(fmt.FIELD_LAUNCH)
        for index in np.flatnonzero(kinds == fmt.DEVICE_TIME).tolist():
            if (launch := int(launches[index])) > 0:
                keep[index] = launch in self._launches
                self._launches.discard(launch)
            else:  # copies have no ids, but a stream finishes them in order
                waiting = self._copies[int(labels[index])]
                keep[index] = bool(waiting) and waiting.popleft()

    def _learn_labels(self) -> None:
        new = labels_after(self._all_labels, self._labels_seen)
        self._labels_seen += len(new)
        self.selection.learn(dict(new))
        self._device_labels += [
            label_id
            for label_id, label in new
            if holds_spans(label) and space_name(label.dev_id) not in HOST_SPACES
        ]

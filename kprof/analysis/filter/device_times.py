"""Keeping a device time, which can come much later than its launch, only if the launch is kept."""

from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import islice

import numpy as np

from kprof.analysis.filter.selection import can_be_selected
from kprof.common.devices import HOST_SPACES, space_name
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import EVENT_ID, Batch, IntArray, has_kind

_LAUNCH_KINDS = fmt.kinds_kept(fmt.KEEP_WITH_LAUNCH)


class LaunchMatcher:
    """Matches one file's device times to its launches. `labels` is its growing dictionary."""

    def __init__(self, labels: Mapping[int, Label]) -> None:
        self._labels = labels
        self._labels_seen = 0
        self._device_labels: list[int] = []  # the labels of work that runs on a device
        self._kept_launches: set[int] = set()  # the event ids of those that await a device time
        # By label, for each copy that awaits its device time: whether it was kept.
        self._pending_copies: defaultdict[int, deque[bool]] = defaultdict(deque)

    def is_on_device(self, label_ids: IntArray) -> IntArray:
        """Return a mask of the labels whose work runs on a device."""
        self._device_labels += [
            label_id
            for label_id, label in islice(self._labels.items(), self._labels_seen, None)
            if can_be_selected(label) and space_name(label.dev_id) not in HOST_SPACES
        ]
        self._labels_seen = len(self._labels)
        return np.isin(label_ids, self._device_labels)

    def match(self, batch: Batch, keep: IntArray) -> None:
        """Change `keep`, the mask of the records to keep, so that device times follow launches."""
        kinds, labels = batch.kind, batch.label
        begins = (kinds == fmt.BEGIN) & self.is_on_device(labels)
        numbered = batch.flags & fmt.BEGIN_NUMBERED > 0
        self._kept_launches.update(batch.field(EVENT_ID)[begins & numbered & keep].tolist())
        for index in np.flatnonzero(begins & ~numbered).tolist():
            self._pending_copies[int(labels[index])].append(bool(keep[index]))
        launches = batch.field(fmt.FIELD_LAUNCH)
        for index in np.flatnonzero(has_kind(kinds, _LAUNCH_KINDS)).tolist():
            if (launch := int(launches[index])) > 0:
                keep[index] = launch in self._kept_launches
                self._kept_launches.discard(launch)
            else:  # copies have no event ids, but a stream finishes them in order
                pending = self._pending_copies[int(labels[index])]
                keep[index] = pending.popleft() if pending else False

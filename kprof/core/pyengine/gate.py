"""Deciding which records a sink takes: not those of excluded names, nor those from a pause.

The pauses here are those of `kprof pause`, which apply to one sink. `_native/lib/selection.c` and
`_native/lib/pause.c` are the C version.
"""

from kprof.common.clock import monotonic_ns
from kprof.core.pyengine import state
from kprof.tracefile import layout as fmt
from kprof.tracefile import pauses, selection
from kprof.tracefile.layout import Label
from kprof.tracefile.selection import Selection
from kprof.tracefile.writer import FileWriter, Record

_MARKER_CHECK_PERIOD_NS = 10**6
# These only complete what an earlier record began, so they are written during a pause too.
_KINDS_NEVER_PAUSED = (fmt.DEALLOCATE, fmt.SECTION_CREATE, fmt.SECTION_DESTROY)


class Gate:
    """The patterns and the pauses of the sink that writes `file`."""

    def __init__(self, file: FileWriter, patterns: Selection) -> None:
        self.file, self.patterns = file, patterns
        #: Whether it takes every record, so that `takes` need not be called.
        self.takes_all = not patterns.patterns
        self.is_paused = False
        self._pauses: list[range] = []  # the epochs of each
        self._next_marker_check_ns = 0
        self._is_included: dict[int, bool] = {}  # by label id
        self._unmatched = set(patterns.patterns)
        self._noted_exclusions = 0

    def takes(self, record: Record, epoch: int) -> bool:
        """Return whether the sink takes a record, whose `upto` is `epoch`."""
        for pause in reversed(self._pauses):
            if epoch >= pause.start:
                if epoch in pause and record.kind not in _KINDS_NEVER_PAUSED:
                    return False
                break
        if record.label is None or record.kind == fmt.STRAY_POP:
            return True
        is_included = self._is_included.get(record.label_id)
        if is_included is None:
            is_included = self._decide(record.label_id, record.label)
        return is_included

    def _decide(self, label_id: int, label: Label) -> bool:
        """Decide whether a label is recorded, and note its name in the trace if that is due."""
        category, name = label.category, label.name
        is_included = self.patterns.includes(category, name)
        if selection.can_be_excluded(category):
            matched = {each for each in self._unmatched if selection.matches(each, category, name)}
            self._unmatched -= matched
            if not is_included:
                self._noted_exclusions += 1
            if matched or (not is_included and self._noted_exclusions <= fmt.MAX_NOTED_EXCLUSIONS):
                self.file.write_meta(selection.note_key(category, label_id), name, create_file=True)
        self._is_included[label_id] = is_included
        return is_included

    def is_asked_to_pause(self) -> bool:
        """Return the header's pause flag. Without a file, look at the marker now and then."""
        if (flag := self.file.pause_flag) is not None:
            return bool(flag[0])
        if not self.file.pause_marker or monotonic_ns() < self._next_marker_check_ns:
            return self.is_paused
        self._next_marker_check_ns = monotonic_ns() + _MARKER_CHECK_PERIOD_NS
        return pauses.marker_says_paused(self.file.pause_marker)

    def set_paused(self, paused: bool) -> None:
        """Begin or end a pause, at a new epoch. The caller holds the sinks' lock."""
        if paused == self.is_paused:
            return
        self.takes_all = False
        # The epoch advances last, so that a span with the new epoch finds `_pauses` up to date.
        next_epoch = state.epoch + 1
        if paused:
            self._pauses += [range(next_epoch, state.ALWAYS)]
        else:
            self._pauses[-1] = range(self._pauses[-1].start, next_epoch)
        self.is_paused = paused
        state.next_epoch()

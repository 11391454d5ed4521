"""`SequenceTimer`, which times regions that run in a given order."""

from typing import Any, TextIO

from kprof import events as ev
from kprof.common.bounded import BoundedDict
from kprof.core.eventset import EventTypes
from kprof.listeners._matchers import MatcherLike, as_matcher
from kprof.listeners._pairs import Track, track_of
from kprof.listeners._timers import OpenSpan, RegionTimer
from kprof.listeners._timing import Accumulator, Timing


class SequenceTimer(RegionTimer):
    """A listener that times a sequence of regions, as in `SequenceTimer("assemble", "solve")`.

    Each of `steps` is a matcher. The timer waits for a region that the first step matches, times
    it, then waits for one that the second step matches, and so on. After the last step it starts
    again from the first. It ignores all other regions, and any that are nested in the one being
    timed. Each track (thread or task) goes through the steps separately. `file` is as for
    `Timer`.
    """

    def __init__(self, *steps: MatcherLike, file: TextIO | None = None) -> None:
        if not steps:
            raise TypeError('give the regions in order, as in SequenceTimer("assemble", "solve")')
        self._step_predicates = [as_matcher(step)._new_predicate() for step in steps]
        self._step_names = [
            step if isinstance(step, str) else repr(as_matcher(step)) for step in steps
        ]
        super().__init__(file=file)

    @property
    def timings(self) -> list[Timing]:
        """A `Timing` for each step, in the order of the steps, including any that has not run."""
        return self._all_timings()

    @property
    def rounds(self) -> int:
        """The number of times that the last step has ended."""
        return self._all_timings()[-1].calls

    @property
    def complete(self) -> bool:
        """Whether the whole sequence has run at least once, and no track is partway through it."""
        return self.rounds > 0 and not self._progress

    def _reset_state(self) -> None:
        super()._reset_state()
        self._accumulators = {
            step: Accumulator(name, "region") for step, name in enumerate(self._step_names)
        }
        # For each track that is partway through: its current step, and whether that is running.
        self._progress: BoundedDict[Track, tuple[int, bool]] = BoundedDict()

    def _required_types(self) -> EventTypes:
        return ()  # the steps' matchers must get every event

    def _handle(self, event: Any, matches: bool) -> None:
        self._step_matches = [predicate(event) for predicate in self._step_predicates]
        super()._handle(event, matches)

    def _accumulator_for(self, event: ev.Event, names: tuple[str, ...]) -> Accumulator | None:
        step, is_running = self._progress.get(track_of(event), (0, False))
        if is_running or not self._step_matches[step]:
            return None
        self._progress.put(track_of(event), (step, True))
        return self._accumulators[step]

    def _end_span(self, event: ev.Event, span: OpenSpan) -> None:
        super()._end_span(event, span)
        progress = self._progress.pop(track_of(event), None)
        if progress is not None:
            next_step = progress[0] + 1
            if next_step < len(self._step_predicates):
                self._progress.put(track_of(event), (next_step, False))

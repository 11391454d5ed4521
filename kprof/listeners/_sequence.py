"""Timing regions that follow one another."""

from typing import Any, TextIO

from kprof import events as ev
from kprof.core.eventset import Types
from kprof.listeners._matchers import MatcherLike, as_matcher
from kprof.listeners._pairs import Bounded, track_of
from kprof.listeners._timers import RegionTimer, _Open
from kprof.listeners._timing import Tally, Timing


class SequenceTimer(RegionTimer):
    """Times a region that the first step matches, then one that the second does, and so on.

    Other regions are ignored, and so are those inside a step. After the last step it starts again.
    Each track goes through the steps on its own.
    """

    def __init__(self, *steps: MatcherLike, file: TextIO | None = None) -> None:
        if not steps:
            raise TypeError('give the regions in order, as in SequenceTimer("assemble", "solve")')
        self._tests = [as_matcher(step)._start() for step in steps]
        self._labels = [s if isinstance(s, str) else repr(as_matcher(s)) for s in steps]
        super().__init__(file=file)

    @property
    def timings(self) -> list[Timing]:
        """One for each step, in their order."""
        return self._rows()

    @property
    def rounds(self) -> int:
        """How many times the last step has ended."""
        return self._rows()[-1].calls

    @property
    def complete(self) -> bool:
        """Whether the sequence has been run, and no track is part of the way through it."""
        return self.rounds > 0 and not self._progress

    def _forget(self) -> None:
        super()._forget()
        self._tallies = {step: Tally(label, "region") for step, label in enumerate(self._labels)}
        self._progress: Bounded[tuple[int, int], tuple[int, bool]] = Bounded()  # step, and if in it

    def _needs(self) -> Types:
        return ()

    def _see(self, event: Any, matches: bool) -> None:
        self._verdicts = [test(event) for test in self._tests]
        super()._see(event, matches)

    def _tally_for(self, event: ev.Event, names: tuple[str, ...]) -> Tally | None:
        step, inside = self._progress.get(track_of(event), (0, False))
        if inside or not self._verdicts[step]:
            return None
        self._progress.put(track_of(event), (step, True))
        return self._tallies[step]

    def _end(self, event: ev.Event, span: _Open) -> None:
        super()._end(event, span)
        step, _ = self._progress.pop(track_of(event), (len(self._tests), True))
        if step + 1 < len(self._tests):
            self._progress.put(track_of(event), (step + 1, False))

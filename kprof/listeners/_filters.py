"""Giving a listener part of the events, with every pair whole."""

import operator
from typing import Any, Generic, TypeVar

from kprof import events as ev
from kprof.core.eventset import Callbacks, Selective, Types, callback_for, callbacks_of, for_types
from kprof.listeners._base import MATCHER_FAILED
from kprof.listeners._locks import Guarded
from kprof.listeners._matchers import Matcher, MatcherLike, Test, as_matcher, of_type
from kprof.listeners._pairs import KERNELS, Bounded, Names
from kprof.listeners._scopes import paired

L = TypeVar("L")


class Filtered(Guarded, Selective, Generic[L]):
    """What `filtered` and `every_nth` return. `listener` is the one inside."""

    def __init__(self, listener: L, matcher: Matcher) -> None:
        super().__init__()
        self.listener = listener
        self._inner = callbacks_of(listener)
        self._test = paired(matcher)._start()
        # {section: its create event while that is held back, then None}
        self._sections: Bounded[tuple[int, int], ev.Event | None] = Bounded()
        self.__qualname__ = getattr(listener, "__qualname__", type(listener).__qualname__)
        self._kprof_live_only = getattr(listener, "_kprof_live_only", None)

    def __call__(self, event: ev.Event) -> None:
        self._forward(self._inner, event)

    def finalize(self) -> None:
        if callable(finalize := getattr(self.listener, "finalize", None)):
            finalize()

    def _callbacks(self, types: Types) -> Callbacks:
        inner = callbacks_of(self.listener, types)
        return for_types(lambda event: self._forward(inner, event), ())

    def _note_loss(self, reason: str, cause: Exception | None = None) -> None:
        if isinstance(self.listener, Selective):
            self.listener._note_loss(reason, cause)

    def _forward(self, callbacks: Callbacks, event: ev.Event) -> None:
        with self._lock:
            try:
                passing = self._choose(event)
            except Exception as error:
                self._note_loss(MATCHER_FAILED, error)
                raise
        for one in passing:
            if (callback := callback_for(callbacks, one)) is not None:
                callback(one)

    def _choose(self, event: Any) -> tuple[ev.Event, ...]:
        passes, kind = self._test(event), type(event)
        # Only its create event names a section, so one that is started must bring that along.
        if kind is ev.CreateProfileSectionEvent:
            self._sections.put((event.pid, event.section_id), None if passes else event)
        elif kind is ev.DestroyProfileSectionEvent:
            passes = self._sections.pop((event.pid, event.section_id), event) is None
        elif kind is ev.StartProfileSectionEvent and passes:
            key = (event.pid, event.section_id)
            if (create := self._sections.get(key)) is not None:
                self._sections[key] = None
                return create, event
        return (event,) if passes else ()


def filtered(listener: L, matcher: MatcherLike) -> Filtered[L]:
    """Wrap any listener so that it gets only the events that match.

    An end, or a kernel's device time, gets through exactly if its begin did.
    """
    return Filtered(listener, as_matcher(matcher))


def every_nth(listener: L, n: int, matcher: MatcherLike | None = None) -> Filtered[L]:
    """Wrap any listener so that it gets the first kernel of each name, and then every nth.

    `matcher` chooses other events to thin out. All the rest get through, and pairs stay whole.
    """
    if (step := operator.index(n)) < 1:
        raise ValueError(f"n must be 1 or more, not {n!r}")
    sampled = of_type(*KERNELS) if matcher is None else as_matcher(matcher)

    def start() -> Test:
        test, names = sampled._start(), Names()
        # By name: one count for all would see only one kernel of a loop of n.
        counts: Bounded[object, int] = Bounded()

        def is_due(event: ev.Event) -> bool:
            key = (event.pid, type(event), names(event))
            if not test(event):
                return True
            count = counts.pop(key, 0)
            if (count + 1) % step:
                counts.put(key, count + 1)
            return count == 0

        return is_due

    return Filtered(listener, Matcher(f"every_nth({step})", start))

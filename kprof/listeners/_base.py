"""What the built-in listeners share."""

import functools

from kprof import events as ev
from kprof.core.eventset import Callbacks, Selective, Types, checked_types, for_types
from kprof.listeners._locks import Guarded
from kprof.listeners._matchers import MatcherLike, as_matcher

MATCHER_FAILED = "missed events, as a matcher failed"


class Matching(Guarded, Selective):
    """A listener whose matcher sees every event, whatever types it is narrowed to."""

    def __init__(self, matcher: MatcherLike | None, types: Types = ()) -> None:
        super().__init__()
        if strays := [value for value in types if not isinstance(value, type)]:
            raise TypeError(f"{strays[0]!r} is not an event type; pass it as matcher=")
        self._types = checked_types(types)
        self._test = None if matcher is None else as_matcher(matcher)._start()

    def __call__(self, event: ev.Event) -> None:
        self._hear((), event)

    def _hear(self, narrowed: Types, event: ev.Event) -> None:
        with self._lock:
            try:
                matches = self._test is None or self._test(event)
            except Exception as error:
                self._note_loss(MATCHER_FAILED, error)
                raise
            self._see(
                event,
                matches
                and (not self._types or isinstance(event, self._types))
                and (not narrowed or isinstance(event, narrowed)),
            )

    def _see(self, event: ev.Event, matches: bool) -> None:
        raise NotImplementedError

    def _needs(self) -> Types:
        """The types that it must get if it has no matcher; none stands for all."""
        return ()

    def _callbacks(self, types: Types) -> Callbacks:
        if type(self).__call__ is not Matching.__call__:  # a subclass is an ordinary callable
            return for_types(self, types)
        needed = () if self._test else self._needs()
        return for_types(functools.partial(self._hear, types), needed)

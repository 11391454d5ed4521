"""The base class of the recorder, the logger and the timers."""

import functools

from kprof import events as ev
from kprof.common.forks import fork_safe_lock
from kprof.core.eventset import (
    Callbacks,
    EventTypes,
    SelfFilteringListener,
    callbacks_for_function,
    checked_types,
)
from kprof.listeners._matchers import MatcherLike, as_matcher

#: A reason for `_on_events_lost`. It completes the sentence "the recorder ...".
MATCHER_FAILED = "missed events, as a matcher failed"


class Matching(SelfFilteringListener):
    """A listener that selects events by a matcher and by type. Subclasses define `_handle`.

    A matcher such as `in_region` depends on earlier events, so it is given every event, even if
    the listener was built or registered for only some types.
    """

    def __init__(self, matcher: MatcherLike | None, types: EventTypes = ()) -> None:
        # Reentrant, since a `__del__` method may emit an event while its thread reads the results.
        self._lock = fork_safe_lock()
        for value in types:
            if not isinstance(value, type):
                raise TypeError(f"{value!r} is not an event type; pass it as matcher=")
        self._types = checked_types(types)
        self._predicate = None if matcher is None else as_matcher(matcher)._new_predicate()

    def __call__(self, event: ev.Event) -> None:
        """Handle one event."""
        self._receive((), event)

    def _receive(self, registered_types: EventTypes, event: ev.Event) -> None:
        """Test an event and pass it to `_handle`. Empty `registered_types` means all types."""
        with self._lock:
            try:
                matches = self._predicate is None or self._predicate(event)
            except Exception as error:
                self._on_events_lost(MATCHER_FAILED, error)
                raise
            self._handle(
                event,
                matches
                and (not self._types or isinstance(event, self._types))
                and (not registered_types or isinstance(event, registered_types)),
            )

    def _handle(self, event: ev.Event, matches: bool) -> None:
        """Process an event, with the lock held. `matches` says whether it was selected."""
        raise NotImplementedError

    def _required_types(self) -> EventTypes:
        """Return the event types that are needed when there is no matcher. Empty means all."""
        return ()

    def _callbacks(self, types: EventTypes) -> Callbacks:
        if type(self).__call__ is not Matching.__call__:
            # A subclass that overrides `__call__` is treated like any other callable.
            return callbacks_for_function(self, types)
        required = () if self._predicate else self._required_types()
        return callbacks_for_function(functools.partial(self._receive, types), required)

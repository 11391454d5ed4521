"""Collecting the events that an assertion checks, and making sure that none is missing."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeAlias

from kprof import events as ev
from kprof.core import registry
from kprof.core.options import RecordingOptions
from kprof.listeners import MatcherLike, Recorder
from kprof.runtime import sources


class _Trace(Protocol):
    def events(self) -> Iterable[ev.Event]: ...


EventSource: TypeAlias = Recorder | _Trace | Iterable[ev.Event]


@contextlib.contextmanager
def capture(
    *types: type[ev.Event], matcher: MatcherLike | None = None, auto: bool = True
) -> Iterator[Recorder]:
    """Record the events of a `with` block, from all threads of this process.

    It yields a `kprof.listeners.Recorder`, which is built with `types` and `matcher`. With `auto`,
    calls to numba functions and their compilations are recorded too, as in `kprof.record`.
    """
    recorder = Recorder(*types, matcher=matcher)
    with contextlib.ExitStack() as stack:
        if auto:
            sources.start(stack, RecordingOptions(auto=True), worker=False, needs_open_file=False)
        registry.flush()  # so that events lost before the block do not count against the recorder
        yield stack.enter_context(registry.register(recorder))


def events_of(source: EventSource) -> list[ev.Event]:
    """Return the events of a recorder, a trace or an iterable, as a new list.

    Raise AssertionError if any events were lost, since a check on the rest could wrongly pass.
    """
    __tracebackhide__ = True
    if isinstance(source, Recorder):
        events = source.events.copy()
        if source._first_loss is not None:
            reason, cause = source._first_loss
            raise AssertionError(f"the recorder {reason}") from cause
        return events
    if callable(read := getattr(source, "events", None)):
        with warnings.catch_warnings():  # a trace warns when it is incomplete
            warnings.simplefilter("error", RuntimeWarning)
            try:
                return list(read())
            except RuntimeWarning as loss:
                raise AssertionError(f"the trace cannot be checked: {loss}") from None
    if isinstance(source, Iterable) and not isinstance(source, str):
        events = list(source)
        if all(isinstance(event, ev.Event) for event in events):
            return events
    raise TypeError(
        f"expected a Recorder, a trace from kprof.load or a list of events, not {source!r:.80}"
    )

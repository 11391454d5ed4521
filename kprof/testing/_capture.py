"""Getting the events that a test is about. None may be missing, or a check could pass in error."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeAlias

from kprof import events as ev
from kprof import integrations
from kprof.core import registry
from kprof.listeners import MatcherLike, Recorder


class _Trace(Protocol):
    def events(self) -> Iterable[ev.Event]: ...


Source: TypeAlias = Recorder | _Trace | Iterable[ev.Event]


@contextlib.contextmanager
def capture(
    *types: type[ev.Event], matcher: MatcherLike | None = None, auto: bool = True
) -> Iterator[Recorder]:
    """Yield a `Recorder` that is registered for the block. It hears all of this process's threads.

    With `auto`, calls into numba and its compilations are events too, as in `kprof.record`.
    """
    recorder = Recorder(*types, matcher=matcher)
    with contextlib.ExitStack() as stack:
        if auto:
            integrations.attach()
            stack.callback(integrations.detach)
        registry.flush()  # what was missed before the block is not its concern
        yield stack.enter_context(registry.register(recorder))


def events_of(source: Source) -> list[ev.Event]:
    __tracebackhide__ = True
    if isinstance(source, Recorder):
        events = source.events.copy()
        if source._loss is not None:
            reason, cause = source._loss
            raise AssertionError(f"the recorder {reason}") from cause
        return events
    if callable(read := getattr(source, "events", None)):
        with warnings.catch_warnings():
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

"""Emitting pending events, such as GPU times, before a listener is removed.

Recordings do the same through `flush` in kprof/runtime/sources.py, which this layer cannot import.
"""

from collections.abc import Callable

from kprof.core.notices import notify

#: Each of these emits the events that one source has pending.
before_stop: list[Callable[[], None]] = []


def settle() -> None:
    """Call everything in `before_stop`. One callback's failure does not stop the rest."""
    for callback in before_stop.copy():
        try:
            callback()
        except Exception as error:
            notify(f"some pending events could not be delivered: {error!r}")

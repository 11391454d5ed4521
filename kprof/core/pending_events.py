"""Emitting pending events, such as GPU times, before a listener is removed.

Recordings do the same through `flush` in kprof/runtime/sources.py, which this layer cannot import.
"""

from collections.abc import Callable

from kprof.common.console import notify

#: Each of these emits the events that one source has pending.
flush_callbacks: list[Callable[[], None]] = []


def flush_pending_events() -> None:
    """Call everything in `flush_callbacks`. One callback's failure does not stop the rest."""
    for callback in flush_callbacks.copy():
        try:
            callback()
        except Exception as error:
            notify(f"some pending events could not be delivered: {error!r}")

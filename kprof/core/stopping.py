"""A last chance for sources of late events, before a recording or a listener stops."""

from collections.abc import Callable

from kprof.core.notices import notify

before_stop: list[Callable[[], None]] = []


def settle() -> None:
    for action in before_stop.copy():
        try:
            action()
        except Exception as error:
            notify(f"some late events are missing: {error!r}")

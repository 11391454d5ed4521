"""Keeps the sampler's signal, SIGURG, from reaching a program that handles it or waits for it.

The sampler notices a new handler or signal mask by itself, but only some milliseconds later. A
program that handles every signal, or blocks them all for `sigwait`, could get one in that time. So
these patches stop the timers during the change. On restarting, the sampler looks before it starts
any timer.
"""

import functools
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from kprof.core.backend import engine
from kprof.integrations.patches import Patches

# The C module that `signal` calls. Patching it also covers the functions that a program has
# imported from `signal` already.
_signal = import_module("_signal")


def install(patches: Patches) -> None:
    """Patch the functions that set a signal's handler and a thread's signal mask."""
    patches.wrap(_signal, "signal", _guard_handler)
    patches.wrap(_signal, "pthread_sigmask", _guard_mask)


def _call_without_timers(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        engine.suspend_sampler()
        return function(*arguments)
    finally:
        engine.resume_sampler()


def _guard_handler(set_handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(set_handler)
    def guarded(number: int, handler: Any) -> Any:
        if number == _signal.SIGURG:
            return _call_without_timers(set_handler, number, handler)
        return set_handler(number, handler)

    return guarded


def _guard_mask(set_mask: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(set_mask)
    def guarded(how: int, mask: Iterable[int]) -> Any:
        numbers = list(mask)
        if how != _signal.SIG_UNBLOCK and _signal.SIGURG in numbers:
            return _call_without_timers(set_mask, how, numbers)
        return set_mask(how, numbers)

    return guarded

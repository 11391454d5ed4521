"""Reporting a listener's exceptions, so that they do not reach the profiled program."""

import functools
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeAlias

from kprof.common.console import notify

#: An exception type to raise and not report, or () for none.
Propagated: TypeAlias = type[BaseException] | tuple[()]


class FaultReporter:
    """Prints one listener's first exception, and ignores its later ones.

    Interrupts, and exceptions of the type `propagate`, are raised again.
    """

    def __init__(self, listener: object, propagate: Propagated = ()) -> None:
        self._name = getattr(listener, "__qualname__", None) or type(listener).__qualname__
        self._propagate = propagate
        self.failed = False

    def handle(self, error: BaseException) -> None:
        """Report, ignore or raise an exception that came out of the listener."""
        if isinstance(error, self._propagate) or _is_interrupt(error):
            raise error
        if not self.failed:
            self.failed = True
            text = "".join(traceback.format_exception(error)).rstrip()
            notify(f"the listener {self._name} failed; its later errors are not shown.\n{text}")

    def call(self, callback: Callable[..., object], *args: object) -> None:
        """Call one of the listener's callbacks, and handle any exception."""
        try:
            callback(*args)
        except BaseException as error:
            self.handle(error)

    def finalize(self, listener: object) -> None:
        """Call the listener's `finalize()`, if it has one."""
        if callable(method := getattr(listener, "finalize", None)):
            self.call(method)


def _is_interrupt(error: BaseException) -> bool:
    """Whether an exception came from Ctrl-C, or from a signal handler that ran in the listener."""
    if isinstance(error, KeyboardInterrupt):
        return True
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    handler_codes = {_code_of(handler) for handler in handlers if callable(handler)}
    return any(frame.f_code in handler_codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> object:
    """Return the code object that runs when a signal handler is called, or None."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(function, "__code__", None)

"""Keeping a listener's exceptions away from the program."""

import functools
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeAlias

from kprof.core.notices import notify

Passing: TypeAlias = type[BaseException] | tuple[()]


class FaultReporter:
    """Reports one listener's first exception, and swallows the rest, except for `passing`."""

    def __init__(self, listener: object, passing: Passing = ()) -> None:
        self._name = getattr(listener, "__qualname__", None) or type(listener).__qualname__
        self._passing = passing
        self.failed = False

    def handle(self, error: BaseException) -> None:
        if isinstance(error, self._passing) or _is_interrupt(error):
            raise error
        if not self.failed:
            self.failed = True
            text = "".join(traceback.format_exception(error)).rstrip()
            notify(f"the listener {self._name} failed; its later errors are not shown.\n{text}")

    def call(self, callback: Callable[..., object], *args: object) -> None:
        try:
            callback(*args)
        except BaseException as error:
            self.handle(error)

    def finalize(self, listener: object) -> None:
        if callable(method := getattr(listener, "finalize", None)):
            self.call(method)


def _is_interrupt(error: BaseException) -> bool:
    """Whether it came from Ctrl-C, or a signal handler that happened to run inside the listener."""
    if isinstance(error, KeyboardInterrupt):
        return True
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {_code_of(handler) for handler in handlers if callable(handler)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(function, "__code__", None)

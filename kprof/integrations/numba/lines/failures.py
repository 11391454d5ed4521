"""Keeps a failure in this package, which relies on numba's private API, from the program."""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from kprof.common.console import notify
from kprof.integrations.patches import Patches

_has_reported = False


def report_failure(error: Exception) -> None:
    """Tell the user that lines may be missing. Only the first failure in a process is reported."""
    global _has_reported
    if not _has_reported:
        _has_reported = True
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        notify(f"some numba code will be reported without its lines ({reason})")


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    """Report an exception from the block, instead of raising it."""
    try:
        yield
    except Exception as error:
        report_failure(error)


def wrap(patches: Patches, owner: type | ModuleType, name: str, make: Callable[[Any], Any]) -> None:
    """Like `patches.wrap`, but raise AttributeError if numba has no such function."""
    patches.put(owner, name, make(getattr(owner, name)))

"""Keeps a change in a library's private names from reaching the program.

kprof sets no upper bound on the versions of numba and the other libraries that programs use, since
pip would then downgrade the program's own. So any of the private names that it uses may be gone.
"""

import contextlib
import sys
from collections.abc import Iterator

from kprof.common.console import notify

_reported: set[str] = set()


@contextlib.contextmanager
def tolerating_mismatch(package: str, consequence: str) -> Iterator[None]:
    """Leave the block if `package` lacks a name that it uses, or takes other arguments.

    `consequence` tells the user what is lost, and is printed once in a process. The block must not
    run the program's own code, whose errors would be hidden.
    """
    try:
        yield
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        if consequence not in _reported:
            _reported.add(consequence)
            version = getattr(sys.modules.get(package), "__version__", "as installed")
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            notify(
                f"{consequence}: this kprof does not support {package} {version} ({reason}); "
                "try a newer kprof"
            )

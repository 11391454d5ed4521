"""Room above the program's recursion limit, for the profile hook's own calls.

The hook runs on the program's stack. If it reached the limit, Python would raise `RecursionError`
in the program. So the real limit is raised while the hook is in use, and the program keeps seeing
and setting its own.
"""

import operator
import sys
from types import BuiltinFunctionType

from kprof.integrations.patches import Patches

#: A sample needs about half as many frames on the Python engine.
HOOK_FRAMES = 30
_MAX_LIMIT = 2**31 - 1  # it is a C int


def reserve(patches: Patches) -> None:
    """Raise the recursion limit by `HOOK_FRAMES`, until `patches.undo()`."""
    get_limit, set_limit = sys.getrecursionlimit, sys.setrecursionlimit
    if not all(isinstance(each, BuiltinFunctionType) for each in (get_limit, set_limit)):
        return  # the program has replaced them, so the higher limit could not be hidden
    program_limits: dict[int, int] = {}  # the limit that the program set, by the real one

    def get_program_limit() -> int:
        return program_limits.get(get_limit(), get_limit())

    def set_program_limit(limit: int, /) -> None:
        limit = operator.index(limit)
        is_raised = bool(patches) and 0 < limit <= _MAX_LIMIT - HOOK_FRAMES
        set_limit(limit + HOOK_FRAMES if is_raised else limit)
        program_limits.clear()
        program_limits[get_limit()] = limit

    patches.on_undo(lambda: set_program_limit(get_program_limit()))
    patches.wrap_builtin(sys, "getrecursionlimit", lambda _: get_program_limit)
    patches.wrap_builtin(sys, "setrecursionlimit", lambda _: set_program_limit)
    set_program_limit(get_limit())

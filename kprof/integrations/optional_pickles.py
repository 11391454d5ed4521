"""Pickling kprof's objects so that they also load where kprof is not installed.

Such an object is pickled as a short program. Where kprof is missing, the program gives a
placeholder that does nothing. The placeholder keeps the program, since it may be pickled again:
into another of numba's cache files, or from a Dask scheduler to a worker.
"""

import pickle
from typing import Any

# Defines `result`. As a decorator it returns its function, and as a `with` block it does nothing.
_PLACEHOLDER = """
class Placeholder:
    def __call__(self, first=None, *rest):
        return first
    def __enter__(self):
        pass
    def __exit__(self, *exception):
        pass
    def __reduce__(self):
        return eval, (expression, dict(expression=expression, program=program, data=data))
result = Placeholder()
"""
_UNPICKLE_IF_INSTALLED = """
import pickle
try:
    result = pickle.loads(data)
except ImportError:
    pass
"""
_EXPRESSION = "exec(program, globals()) or result"


def as_program(program: str, data: object) -> tuple[Any, ...]:
    """Return a value for `__reduce__` that runs `program`, with `data` as a global variable.

    The unpickled object is what the program assigns to `result`, or else the placeholder.
    """
    variables = {"expression": _EXPRESSION, "program": _PLACEHOLDER + program, "data": data}
    return eval, (_EXPRESSION, variables)


def if_installed(value: object) -> tuple[Any, ...]:
    """Return a value for `__reduce__` that loads as `value`, or as the placeholder."""
    return as_program(_UNPICKLE_IF_INSTALLED, pickle.dumps(value))

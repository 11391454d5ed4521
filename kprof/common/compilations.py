"""What a trace says about numba's signatures and compilations, as the JSON of META records.

The recording writes these, and the analysis reads them.
"""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """What was compiled."""

    FUNCTION = "function"  # with @jit or @njit
    UFUNC = "ufunc"  # with @vectorize or @guvectorize
    CFUNC = "cfunc"
    JITCLASS = "jitclass"  # a member of one
    CUDA = "cuda"
    PATTERN = "pattern"  # a kernel that kprof made, as for `parallel_for`
    OTHER = "other"  # a stencil, a lifted loop, or one of numba's own functions


class Miss(StrEnum):
    """Why compiled code was not in numba's cache."""

    FIRST_RUN = "first-run"
    SOURCE_CHANGED = "source-changed"
    NEW_SIGNATURE = "new-signature"
    NUMBA_VERSION = "numba-version"
    PYTHON_VERSION = "python-version"
    CPU = "cpu"
    CAPTURED_VALUES = "captured-values"
    FILE_MISSING = "file-missing"
    FLUSHED = "flushed"
    LINE_TABLES = "line-tables"  # `--recompile` has a cache of its own
    KERNEL_CHANGED = "kernel-changed"  # of a pattern, whose key is one hash
    # With any of the rest, no run will find it there.
    FUNCTION_ARGUMENT = "function-argument"
    CAPTURED_FUNCTION = "captured-function"
    DYNAMIC_GLOBALS = "dynamic-globals"
    LIFTED_CODE = "lifted-code"
    NO_SOURCE_FILE = "no-source-file"
    UNTRACKED_CODE = "untracked-code"  # a pattern uses something whose changes kprof cannot detect
    GPU_PATTERN = "gpu-pattern"


#: The reasons that apply to every run, and so also to a function that is not cached yet.
PERMANENT_MISSES = frozenset(
    {
        Miss.FUNCTION_ARGUMENT,
        Miss.CAPTURED_FUNCTION,
        Miss.DYNAMIC_GLOBALS,
        Miss.LIFTED_CODE,
        Miss.NO_SOURCE_FILE,
        Miss.UNTRACKED_CODE,
        Miss.GPU_PATTERN,
    }
)


class SignatureRecord(NamedTuple):
    """A signature that exists in a process. Its key has its number and its function's name."""

    file: str = ""
    line: int = 0
    types: str = ""
    numbered: bool = False  # the ends of its calls from Python carry its number


class CompilationRecord(NamedTuple):
    """What happened inside one compilation span."""

    name: str = ""
    time_ns: int = 0  # just before the span ended
    kind: str = Kind.OTHER
    library: str = ""  # the package, unless the function is the program's own
    signature: int = -1  # its number, or -1 if the span added none
    arguments: list[str] = []  # noqa: RUF012  # their names
    types: list[str] = []  # noqa: RUF012
    definition: int = 0  # differs between two objects of numba's with one name
    typing_ns: int = 0
    lowering_ns: int = 0
    llvm_ns: int = 0
    eager: bool = False
    calls_recorded: bool = False  # every call from Python is a span
    needed_by: str = ""  # the function that was being compiled
    importing: str = ""
    caller_file: str = ""
    caller_line: int = 0
    cache: str = "off"  # or "hit" or "miss"
    cache_reason: str = ""  # a `Miss`

"""Keeps the LLVM bitcode of the program's functions, from which LLVM's remarks are taken later.

LLVM explains why it did not vectorise a loop only if an option is set for the whole process, and
only on standard error. So the bitcode is saved as it is before optimisation, and another process
optimises it again (kprof/analysis/loops/optimiser.py). It is appended to the object file, which
takes it into the trace and into numba's cache. LLVM's loader ignores it there.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

from numba.core import config
from numba.core.codegen import JITCodeLibrary

from kprof.common.compiled_code import BITCODE_MARKER, MAX_BITCODE_BYTES
from kprof.integrations.numba.lines.failures import reporting_failure, wrap
from kprof.integrations.patches import Patches

Method = Callable[..., Any]

# These are attributes of numba's libraries.
_WANTED_ATTRIBUTE = "_kprof_has_program_code"
_TRAILER_ATTRIBUTE = "_kprof_bitcode"


def install(patches: Patches) -> None:
    """Patch numba's optimisation of a library."""
    wrap(patches, JITCodeLibrary, "_optimize_final_module", _saving_bitcode)


def keep_for(library: Any) -> None:
    """Keep the bitcode of a library that is being built, and of those that will link it."""
    setattr(library, _WANTED_ATTRIBUTE, True)


def take_trailer(library: Any) -> bytes:
    """Return what to append to a library's object file, which may be nothing."""
    trailer: bytes = vars(library).pop(_TRAILER_ATTRIBUTE, b"")
    return trailer


def _saving_bitcode(optimise: Method) -> Method:
    @functools.wraps(optimise)
    def save_and_optimise(library: Any, /, *args: Any, **kwargs: Any) -> Any:
        with reporting_failure():
            libraries = (library, *library._linking_libraries)
            is_wanted = any(hasattr(each, _WANTED_ATTRIBUTE) for each in libraries)
            if is_wanted and _has_usual_passes(library):
                keep_for(library)
                setattr(library, _TRAILER_ATTRIBUTE, _trailer(library))
        return optimise(library, *args, **kwargs)

    return save_and_optimise


def _has_usual_passes(library: Any) -> bool:
    """Whether numba runs its default passes, which are the ones that will be run again."""
    if not hasattr(library.codegen, "_pass_builder"):  # an older numba, on LLVM's legacy passes
        return False
    if config.USING_SVML:  # LLVM then knows vector versions of the math functions
        return False
    is_usual_level = config.OPT == 3 and not config.OPT.is_opt_max
    return bool(is_usual_level and config.LOOP_VECTORIZE and config.LLVM_REFPRUNE_PASS)


def _trailer(library: Any) -> bytes:
    bitcode: bytes = library._final_module.as_bitcode()
    if len(bitcode) > MAX_BITCODE_BYTES:
        return b""
    _triple, cpu, features = library.codegen.magic_tuple()
    header = {"cpu": cpu, "features": features, "size": len(bitcode)}
    return BITCODE_MARKER + json.dumps(header).encode() + b"\0" + bitcode

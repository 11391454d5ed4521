"""Plain words for why a function was compiled, which findings and reports share."""

import re
from collections.abc import Iterable

from kprof.analysis.compilation.causes import Changed
from kprof.analysis.schema import Change, CompileTime
from kprof.common.compilations import Miss
from kprof.common.cutting import head

_MAX_TYPE_LENGTH = 60
_ARRAY = re.compile(r"array\((\w+), ([1-9])d, ([CFA])\)")

#: Why a function was not loaded from numba's cache. Each follows "because".
_MISSES: dict[str, str] = {
    Miss.FIRST_RUN: "this was its first run",
    Miss.SOURCE_CHANGED: "its source file had changed",
    Miss.NEW_SIGNATURE: "these argument types were new",
    Miss.NUMBA_VERSION: "the cache was from another version of numba",
    Miss.PYTHON_VERSION: "the cache was from another version of Python",
    Miss.CPU: "the cache was for another CPU",
    Miss.CAPTURED_VALUES: "it is a closure, and captured other values",
    Miss.FILE_MISSING: "its file in the cache was missing",
    Miss.FLUSHED: "recompile() had emptied the cache",
    Miss.LINE_TABLES: "--recompile has a cache of its own",
    Miss.KERNEL_CHANGED: "its code, options or argument types were not those of a saved kernel",
    Miss.FUNCTION_ARGUMENT: "it takes a compiled function as an argument",
    Miss.CAPTURED_FUNCTION: "it is a closure that captures a compiled function",
    Miss.DYNAMIC_GLOBALS: "it holds an address, as of a large global array or a function",
    Miss.LIFTED_CODE: "part of it runs in object mode",
    Miss.NO_SOURCE_FILE: "it is not defined in a file",
    Miss.UNTRACKED_CODE: "it uses code whose changes kprof cannot detect, such as an @overload",
    Miss.GPU_PATTERN: "kprof does not cache the kernels of a Cuda space",
}
_WHOLE_FUNCTION: dict[str, str] = {
    Changed.DEFINED_AGAIN: "it was defined again",
    Changed.CAPTURED: "its body captured another function or constant, or had other options",
    Changed.FORCED: "recompile() was called",
}


def miss_text(reason: str | None) -> str:
    """Return a clause that says why the cache did not have a function, or cannot."""
    return _MISSES.get(reason or "", "of an unknown cause")


def change_text(change: Change) -> str:
    """Return a clause such as "x was float32, not float64"."""
    if text := _WHOLE_FUNCTION.get(change["what"]):
        return text
    before, after = (_clipped(text or "") for text in (change["before"], change["after"]))
    argument = change["argument"] or ""
    subject = f"argument {argument}" if argument.isdigit() else argument
    if change["what"] == Changed.ARGUMENT_COUNT:
        return f"it had {after} arguments, not {before}"
    if change["what"] == Changed.FUNCTION:
        return f"{subject} was another function"
    if change["what"] == Changed.OMITTED:
        how = "left to its default" if after == "omitted" else "passed, not left to its default"
        return f"{subject} was {how}"
    return f"{subject} was {after}, not {before}"


def changes_text(changes: Iterable[Change]) -> str:
    """Return the clauses for all that differed in one compilation."""
    return ", and ".join(map(change_text, changes))


def as_declared(types: str) -> str:
    """Return argument types as a signature spells them, such as "float64[:, ::1], int64"."""

    def sliced(array: re.Match[str]) -> str:
        axes = [":"] * int(array[2])
        if array[3] != "A":
            axes[-1 if array[3] == "C" else 0] = "::1"
        return f"{array[1]}[{', '.join(axes)}]"

    return _ARRAY.sub(sliced, types)


def phases_text(times: CompileTime) -> str:
    """Return the shares of typing, lowering and LLVM, or "" if nothing was compiled."""
    phases = {"typing": times["typing_ns"], "lowering": times["lowering_ns"]}
    phases["LLVM"] = times["llvm_ns"]
    total_ns = sum(phases.values())
    return ", ".join(f"{ns / total_ns:.0%} {name}" for name, ns in phases.items() if total_ns)


def _clipped(text: str) -> str:
    return text if len(text) <= _MAX_TYPE_LENGTH else f"{head(text, _MAX_TYPE_LENGTH)}..."

"""The advice of `allocation-churn`, chosen by the code that made the arrays."""

import ast
from collections.abc import Callable

import numpy as np

from kprof.analysis.findings.code.syntax import SourceTree, own_expressions, parse
from kprof.analysis.schema import SummaryData
from kprof.common.text import installed_path, location_text

_HOST_COST = "Each new array costs a pass over memory, and a large one may also cause page faults."
_ELEMENTWISE = "write the statement as one loop under @njit, into an array that you reuse"
_CONSTRUCTORS = ("empty", "zeros", "ones", "full")
_OTHER_FUNCTIONS_WITH_OUT = ("clip", "concatenate", "cumsum", "dot", "einsum", "outer", "stack")


def churn_advice(
    summary: SummaryData,
    space: str,
    file: str | None,
    line: int | None,
    source_of: Callable[[str], str],
) -> str:
    """Return how to stop allocating at a line. `source_of` gives a file's saved text, if any."""
    if not file and "kokkos" in summary["meta"]["versions"]:
        return (
            "Each new View is allocated, set to zero and fenced. Create it once, outside the loop. "
            "If a kernel overwrites it, create it with Kokkos::WithoutInitializing."
        )
    if space != "Host":
        return (
            "Allocating device memory can make the host wait for the device. Allocate once, before "
            "the loop, and reuse the arrays."
        )
    tree = parse(source_of(file)) if file else None
    return f"{_HOST_COST} {_host_advice(summary, file or '', line or 0, tree)}"


def _host_advice(summary: SummaryData, file: str, line: int, tree: SourceTree | None) -> str:
    place = location_text(file, line)  # the message may have named several places
    if installed_path(file):
        return f"A library makes those at {place}, so call it less often, or keep its results."
    statements = tree.statements_at(line) if tree else []
    function = tree.function_at(line) if tree else None
    is_compiled = bool(tree and function and tree.jit_decorator(function)) or any(
        each["compiled"] and (each["file"], each["line"]) == (file, line)
        for each in summary["lines"]
    )
    if is_compiled:
        return (
            f"The code at {place} is already compiled. Make the arrays once in the caller and pass "
            "them in, and write array expressions as loops over the elements."
        )
    if not tree or not statements:
        return "Make the arrays once, before the loop, and write each step's results into them."

    expressions = (node for each in own_expressions(statements[-1]) for node in ast.walk(each))
    calls = [node.func for node in expressions if isinstance(node, ast.Call)]
    names = [name for call in calls if (name := tree.full_name(call)).startswith("numpy.")]
    names = [name.removeprefix("numpy.") for name in names]
    if any(name.removesuffix("_like") in _CONSTRUCTORS for name in names):
        return f"Make the array at {place} once, before the loop, and reset it with .fill()."
    if any(ast.unparse(call).endswith(".copy") for call in calls):
        return f"At {place}, swap two arrays at each step, or copy into one with numpy.copyto."
    if len(names) == len(calls) and all(map(_takes_out, names)):
        return (
            f"At {place}, use in-place operators such as +=, and NumPy's functions with out=, as "
            f"in numpy.add(a, b, out=c). Or {_ELEMENTWISE}."
        )
    if "roll" in names:
        return f"numpy.roll always copies. At {place}, use slices such as a[1:], or {_ELEMENTWISE}."
    return f"A function at {place} returns a new array each time. To avoid that, {_ELEMENTWISE}."


def _takes_out(name: str) -> bool:
    return name in _OTHER_FUNCTIONS_WITH_OUT or isinstance(vars(np).get(name), np.ufunc)

"""`not-vectorised` for a `@vectorize` function that ran in numba's loop for any strides.

A ufunc has vector code only for calls in which every argument is a contiguous array. A number is
passed as an array with a stride of zero, so it is enough to make the whole call scalar.
"""

import ast
from collections.abc import Iterable, Iterator

from kprof.analysis.findings.code import loop_nests as nests
from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.loop_nests import LoopNest
from kprof.analysis.findings.code.not_vectorised import scalar_loop_finding, vector_gain
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.schema import Finding
from kprof.common.text import location_text
from kprof.common.units import duration


def scalar_ufuncs(code: HotCode, loops: Iterable[LoopNest]) -> Iterator[Finding]:
    """Yield a finding for each ufunc that only its arguments' strides keep from vector code."""
    for nest in loops:
        if nest.loops or nest.diagnosis.obstacles.keys() != {Obstacle.STRIDE}:
            continue
        gain = vector_gain(nest)
        saving_ns = code.saving_ns(nest.lines, gain * nest.cpu_ns)
        if gain < nests.MIN_GAIN or not saving_ns or not _is_ufunc(nest):
            continue
        name, line = nest.function.name, nest.lines[0]["line"]
        message = (
            f'The ufunc "{name}" at {location_text(nest.key.file, line)} took '
            f"{duration(code.wall_ns(nest.lines, nest.cpu_ns))} in scalar instructions. A ufunc "
            "runs vector code only if all its arguments are contiguous arrays of the same shape, "
            "and here one was a number, was broadcast, or was not contiguous. "
            "For a number, call the ufunc on single elements in a compiled loop. If the result "
            "replaces an argument, use one name for both, or that loop will be scalar too."
        )
        yield scalar_loop_finding(
            nest, message, saving_ns, _explicit_loop(nest), changes_results=False, line=line
        )


def _is_ufunc(nest: LoopNest) -> bool:
    decorators = nest.function.decorator_list
    functions = (each.func if isinstance(each, ast.Call) else each for each in decorators)
    return "numba.vectorize" in map(nest.tree.full_name, functions)


def _explicit_loop(nest: LoopNest) -> str:
    name, parameters = nest.function.name, [each.arg for each in nest.function.args.args]
    out, index = (nests.unused_name(nest.function, each) for each in ("out", "i"))
    elements = ", ".join(f"{each}.flat[{index}]" for each in parameters)
    return (
        f"@{nest.tree.spelling('numba.njit')}\n"
        f"def {name}_loop({', '.join([*parameters, out])}):\n"
        f"    for {index} in range({out}.size):  # leave out .flat[{index}] for each number\n"
        f"        {out}.flat[{index}] = {name}({elements})"
    )

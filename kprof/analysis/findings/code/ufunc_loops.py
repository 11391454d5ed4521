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
from kprof.analysis.findings.code.syntax import names_in
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.schema import Finding
from kprof.common.text import location_text
from kprof.common.units import duration

_ARRAY_MAKERS = frozenset(  # NumPy's functions and methods, without any "_like"
    {"arange", "array", "asarray", "astype", "copy", "empty", "full", "linspace", "ones", "zeros"}
)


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
            f"{duration(code.wall_ns(nest.lines, nest.cpu_ns))} in scalar instructions, because "
            "an argument was a number, or was broadcast or not contiguous. For a number, use a "
            "compiled loop. If the result replaces an argument, use one name for both."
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
    arrays = _array_parameters(nest)
    numbers = [each for each in parameters if each not in arrays] if arrays else []
    if numbers:
        note = f"{' and '.join(numbers)} {'are numbers' if numbers[1:] else 'is a number'}"
    else:
        first = parameters[0] if parameters else "x"
        note = f"if {first} is a number, write {first} for {first}.flat[{index}]"
    elements = (each if each in numbers else f"{each}.flat[{index}]" for each in parameters)
    return (
        f"@{nest.tree.spelling('numba.njit')}\n"
        f"def {name}_loop({', '.join([*parameters, out])}):  # {note}\n"
        f"    for {index} in range({out}.size):\n"
        f"        {out}.flat[{index}] = {name}({', '.join(elements)})"
    )


def _array_parameters(nest: LoopNest) -> set[str]:
    """Return the ufunc's parameters for which a call in its file visibly passes an array."""
    ufunc = nest.function.name

    def makes_array(node: ast.AST) -> bool:
        called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
        return called == ufunc or called.removesuffix("_like") in _ARRAY_MAKERS

    variables = {
        name
        for node in nest.tree.assignments
        if all(map(makes_array, getattr(node.value, "elts", [node.value])))
        for name in names_in(node, ast.Store)
    }
    calls = (node for node in ast.walk(nest.tree.module) if isinstance(node, ast.Call))
    return {
        parameter.arg
        for call in calls
        if ast.unparse(call.func) == ufunc
        for parameter, argument in zip(nest.function.args.args, call.args, strict=False)
        if makes_array(argument) or ast.unparse(argument) in variables
    }

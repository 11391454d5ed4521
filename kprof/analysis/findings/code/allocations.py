"""`allocating-in-loop`: compiled code that spends its time in numba's allocator."""

import ast
import copy
from collections.abc import Iterable, Iterator

from kprof.analysis.findings.code.hot_code import HotCode, HotFile, native_ns, self_ns
from kprof.analysis.findings.code.syntax import Function, SourceTree, header, names_in
from kprof.analysis.schema import Finding, Line, finding
from kprof.common.text import location_text
from kprof.common.units import duration, percent

_MIN_SHARE = 0.25  # of a function's time, or of a line's for it to count as allocating
# The share of an allocating line's other time that goes with the array: checking its size,
# storing its shape, and passing values through memory.
_ARRAY_HANDLING_SHARE = 0.7
_CONSTRUCTORS = {"empty": None, "zeros": "0", "ones": "1"}  # with the value that each fills in
_MAX_OTHER_LINES = 3


def allocating_in_loop(code: HotCode) -> Iterator[Finding]:
    """Yield a finding for each compiled function that creates many short-lived arrays.

    A function that returns such an array has to change with its caller, so the two share a finding.
    """
    for file in code.files:
        groups: list[dict[Function, list[Line]]] = []
        for function, lines in file.compiled_functions().items():
            if _runtime_ns(lines) >= _MIN_SHARE * self_ns(lines):
                linked = [each for each in groups if _is_linked(function, each)]
                groups = [each for each in groups if each not in linked]
                groups.append({f: own for each in linked for f, own in each.items()})
                groups[-1][function] = lines
        for group in groups:
            lines = [line for own in group.values() for line in own]
            if result := _check_functions(code, file, lines):
                yield result


def _is_linked(function: Function, others: Iterable[Function]) -> bool:
    """Whether a function calls one of `others`, or one of them calls it."""
    used = names_in(function)
    return any(other.name in used or function.name in names_in(other) for other in others)


def _check_functions(code: HotCode, file: HotFile, lines: list[Line]) -> Finding | None:
    allocating = [line for line in lines if _runtime_ns([line]) > _MIN_SHARE * line["self_ns"]]
    runtime_ns = _runtime_ns(lines)
    if not allocating:
        return None
    handling_ns = _ARRAY_HANDLING_SHARE * (self_ns(allocating) - _runtime_ns(allocating))
    if not (saving_ns := code.saving_ns(lines, runtime_ns + handling_ns)):
        return None

    # An array is freed on the line that last uses it, so add that time to the line that made it.
    by_origin: dict[int, int] = {}
    for line in allocating:
        origin = _origin(file.tree, line["line"])
        by_origin[origin] = by_origin.get(origin, 0) + _runtime_ns([line])
    number, *others = sorted(by_origin, key=lambda origin: (-by_origin[origin], origin))
    names, place = (
        dict.fromkeys(line["function"] for line in lines),
        location_text(file.path, number),
    )
    subject = " and ".join(f'"{name}"' for name in names)
    counting_ns = native_ns(lines, "numba", ["reference counts"])
    advice, suggestion = _advice(file.tree, number)
    if counting_ns > 0.8 * runtime_ns:
        advice, suggestion = _COUNTING_ADVICE, None
    also = ", ".join(map(str, sorted(others[:_MAX_OTHER_LINES])))
    message = (
        f"{subject} spent {duration(runtime_ns)} ({percent(runtime_ns / self_ns(lines))} of "
        f"{'their' if len(names) > 1 else 'its'} time) allocating and freeing arrays and counting "
        "references to them, most of it for "
        f"{place}{f' (and some at line {also})' if also else ''}. {advice}"
    )
    return finding(
        "allocating-in-loop",
        "warning",
        next(line["function"] for line in allocating if _origin(file.tree, line["line"]) == number),
        message,
        file=file.path,
        line=number,
        saving_ns=saving_ns,
        suggestion=suggestion,
        allocator_ns=runtime_ns - counting_ns,
        reference_count_ns=counting_ns,
    )


_COUNTING_ADVICE = (
    "Each slice or row of an array is a new view, which takes and releases a reference. Index the "
    "whole array instead, as in a[i, k], and pass indices rather than rows to other functions."
)
_SCALAR_ADVICE = (
    "Each array expression, and each function that returns an array, allocates its result. Work "
    "on one element at a time, in scalar variables or in an array made once outside the loop."
)


def _runtime_ns(lines: list[Line]) -> int:
    return native_ns(lines, "numba", ["allocator", "reference counts"]) + native_ns(
        lines, "libc", ["malloc", "free", "cfree", "calloc", "realloc"]
    )


def _origin(tree: SourceTree, line: int) -> int:
    """Return the line that makes the array for which `line` spent time in the allocator.

    That is the line itself, unless it cannot make an array and only uses one from an earlier line.
    """
    *outer, statement = tree.statements_at(line)
    if _may_allocate(statement) or not outer:
        return statement.lineno
    scope = tree.function_at(line)
    used = names_in(statement, ast.Load)
    makers = [
        node
        for node in ast.walk(scope or statement)
        if isinstance(node, ast.Assign) and node.lineno < line and _constructor(tree, node)
        if tree.loops_at(node.lineno) or not tree.loops_at(line)
    ]
    preferred = [node for node in makers if names_in(node, ast.Store)[0] in used] or makers
    return max((node.lineno for node in preferred), default=statement.lineno)


def _may_allocate(statement: ast.stmt) -> bool:
    """Whether a statement has a call, a list or a slice, or assigns to a variable."""
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Expr):
        return False
    nodes = list(ast.walk(statement))
    if any(isinstance(node, ast.Call | ast.List | ast.ListComp | ast.Slice) for node in nodes):
        return True
    return isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)


def _constructor(tree: SourceTree, statement: ast.stmt) -> str | None:
    """For a statement such as `name = np.zeros(3)`, return "zeros". Otherwise return None."""
    match statement:
        case ast.Assign(targets=[ast.Name()], value=ast.Call(func=function)):
            module, _, name = tree.full_name(function).rpartition(".")
            if module == "numpy" and name.removesuffix("_like") in _CONSTRUCTORS:
                return name.removesuffix("_like")
    return None


def _advice(tree: SourceTree, line: int) -> tuple[str, str | None]:
    """Return what to do about the allocation on a line, in words and, if possible, as code."""
    statement, loops = tree.statements_at(line)[-1], tree.loops_at(line)
    # Threads must not share a buffer, so it can move out only as far as the parallel loop's body.
    while any(map(tree.is_prange, loops)):
        del loops[0]
    if not (constructor := _constructor(tree, statement)):
        return _SCALAR_ADVICE, _elementwise(tree, statement)
    if not loops and tree.loops_at(line):
        advice = (
            "Threads must not share one array. Keep a few values in scalar variables, or give each "
            "thread its row of one array, at index numba.get_thread_id()."
        )
        return advice, None
    if not loops:
        return "Make the array once in the caller, and pass it in. Or return a tuple.", None
    assert isinstance(statement, ast.Assign)
    arguments = set(names_in(statement.value))
    invariant = [loop for loop in loops if arguments.isdisjoint(names_in(loop, ast.Store))]
    if not invariant:
        return "Make one array of the largest size before the loop, and use a part of it.", None
    code = [ast.unparse(statement), header(invariant[0]), "    ..."]
    if (fill := _CONSTRUCTORS[constructor]) is not None:
        code.append(f"    {ast.unparse(statement.targets[0])}[:] = {fill}  # at line {line}")
    advice = "Make the array once, before the loop, and reuse it, unless the loop keeps each one."
    return advice, "\n".join(code)


def _elementwise(tree: SourceTree, statement: ast.stmt) -> str | None:
    """Rewrite `d = a[i] - b[j]`, in which each operand is a row, as a loop over the elements."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp() as value):
            operands = _operands(value)
        case _:
            return None
    rows = [node for node in operands if not isinstance(node, ast.Constant)]
    if not rows or not all(isinstance(node, ast.Subscript) for node in rows):
        return None
    # Without types, only parts of one array are known to have the same shape.
    if len({ast.unparse(node.value) for node in rows if isinstance(node, ast.Subscript)}) > 1:
        return None
    # The new loop must not overwrite the counter of a loop around it.
    loops = tree.loops_at(statement.lineno)
    counters = [loop.target for loop in loops if isinstance(loop, ast.For)]
    taken = {variable for node in (statement, *counters) for variable in names_in(node)}
    index = "m" if "k" in taken else "k"
    while index in taken:
        index += "_"
    value = copy.deepcopy(value)
    for node in _operands(value):
        if isinstance(node, ast.Subscript):
            items = list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]
            if ast.unparse(items[-1]) == ":":
                del items[-1]
            if any(isinstance(item, ast.Slice) for item in items):
                return None
            node.slice = ast.Tuple([*items, ast.Name(index)]) if items else ast.Name(index)
    return (
        f"{name} = {tree.spelling('numpy.empty')}(LENGTH)  # once, before the loop\n"
        f"for {index} in range(len({name})):\n"
        f"    {name}[{index}] = {ast.unparse(value)}"
    )


def _operands(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp):
        return _operands(node.left) + _operands(node.right)
    return [node]

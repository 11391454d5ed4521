"""`allocating-in-loop`: compiled code that spends its time in numba's allocator."""

import ast
from collections.abc import Iterable, Iterator

from kprof.analysis.findings.code.elementwise import as_loop, is_kept
from kprof.analysis.findings.code.hot_code import HotCode, HotFile, native_ns, self_ns
from kprof.analysis.findings.code.loop_nests import unused_name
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
        f"{'their' if len(names) > 1 else 'its'} time) allocating and freeing arrays, mostly "
        f"for {place}{f' (also line {also})' if also else ''}. {advice}"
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
    "Each slice or row is a new view, with a reference count. Index the whole array, as in "
    "a[i, k], and pass indices rather than rows to other functions."
)
_SCALAR_ADVICE = (
    "Each array expression, and each function that returns an array, allocates. Work on one "
    "element at a time, in scalars or in an array made before the loop."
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
        if isinstance(node, ast.Assign) and node.lineno < line
        if _constructor(tree, node) or _is_array_arithmetic(node, scope or statement)
        if tree.loops_at(node.lineno) or not tree.loops_at(line)
    ]
    preferred = [node for node in makers if names_in(node, ast.Store)[0] in used] or makers
    return max((node.lineno for node in preferred), default=statement.lineno)


def _is_array_arithmetic(statement: ast.Assign, scope: ast.AST) -> bool:
    """Whether a statement is like `d = a[i] - a[j]`, and `scope` also indexes its result."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.BinOp()):
            subscripts = (node for node in ast.walk(scope) if isinstance(node, ast.Subscript))
            return any(ast.unparse(node.value) == name for node in subscripts)
    return False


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
    statement, function = tree.statements_at(line)[-1], tree.function_at(line)
    if new_statement := _with_tuple(tree, statement):
        advice = "A tuple needs no allocation. Use its elements one at a time: + joins tuples."
        return advice, new_statement
    if function and isinstance(statement, ast.Assign) and _constructor(tree, statement):
        return _reuse_advice(tree, function, statement)
    return _SCALAR_ADVICE, as_loop(tree, statement)


def _with_tuple(tree: SourceTree, statement: ast.stmt) -> str | None:
    """Rewrite a statement such as `return np.array([x, y])` to make a tuple."""
    if not isinstance(statement, ast.Assign | ast.Return):
        return None
    match value := statement.value:
        case ast.Call(function, [ast.List(items) | ast.Tuple(items)], []) if items:
            is_nested = any(isinstance(each, ast.List | ast.Tuple) for each in items)
            if tree.full_name(function) != "numpy.array" or is_nested:
                return None
        case _:
            return None
    scope = tree.function_at(statement.lineno) or statement
    if any(_needs_array(scope, name) for name in names_in(statement, ast.Store)):
        return None
    return ast.unparse(statement).replace(ast.unparse(value), ast.unparse(ast.Tuple(items)))


def _needs_array(scope: ast.AST, name: str) -> bool:
    """Whether code does arithmetic on a whole variable, or assigns to one of its elements."""
    for node in ast.walk(scope):
        match node:
            case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
                operands = [left, right]
            case ast.AugAssign(target, _, value):
                operands = [target, value]
            case ast.UnaryOp(_, operand) | ast.Subscript(operand, _, ast.Store()):
                operands = [operand]
            case _:
                continue
        if name in map(ast.unparse, operands):
            return True
    return False


def _reuse_advice(
    tree: SourceTree, function: Function, statement: ast.Assign
) -> tuple[str, str | None]:
    """Say how to make the array of a statement such as `work = np.zeros(3)` only once."""
    assert isinstance(statement.value, ast.Call)
    line, name, call = statement.lineno, ast.unparse(statement.targets[0]), statement.value
    fill = _CONSTRUCTORS[_constructor(tree, statement) or ""]
    refill = [] if fill is None else [f"{name}[:] = {fill}"]
    # Only for a length, rather than a shape or another array, can a larger array be written out.
    has_length = bool(call.args) and not (
        isinstance(call.args[0], ast.Tuple)
        or ast.unparse(call.args[0]).endswith("shape")
        or "_like" in tree.full_name(call.func)
    )
    length = ast.unparse(call.args[0]) if has_length else ""
    larger = unused_name(function, f"{name}_store")

    def made_with(shape: str) -> str:
        return ast.unparse(ast.Call(call.func, [ast.Name(shape), *call.args[1:]], call.keywords))

    def around(start: str, block: str, inside: list[str]) -> str:
        body = [f"    {each}  # at line {line}" for each in inside]
        return "\n".join([start, block, "    ...", *body])

    if not (all_loops := tree.loops_at(line)):
        parameters = ", ".join([*(each.arg for each in function.args.args), name])
        start = f"{ast.unparse(statement)}  # in the caller, once in each thread"
        advice = "Make the array once in the caller, and pass it in. Or return a tuple."
        return advice, around(start, f"def {function.name}({parameters}):", refill)
    if is_kept(all_loops[0], name):
        return "The loop keeps each array. Make one larger array before it, and use its rows.", None
    # Threads must not share a buffer, so it can move out only as far as the parallel loop's body.
    loops = list(all_loops)
    while any(map(tree.is_prange, loops)):
        del loops[0]
    arguments = set(names_in(call))
    if not loops:
        advice = "Threads must not share an array. Use scalars, or give each thread its own row."
        if not length or not arguments.isdisjoint(names_in(all_loops[0], ast.Store)):
            return advice, None
        threads, thread = map(tree.spelling, ("numba.get_num_threads", "numba.get_thread_id"))
        padded = ast.unparse(ast.BinOp(call.args[0], ast.Add(), ast.Constant(16)))
        start = f"{larger} = {made_with(f'({threads}(), {padded})')}"
        start += "  # padded against false sharing"
        own_row = f"{name} = {larger}[{thread}(), :{length}]"
        return advice, around(start, header(all_loops[0]), [own_row, *refill])
    invariant = [loop for loop in loops if arguments.isdisjoint(names_in(loop, ast.Store))]
    if not invariant:
        advice = "Make one array of the largest size before the loop, and use a part of it."
        start, part = f"{larger} = {made_with('LARGEST')}", f"{name} = {larger}[:{length}]"
        return advice, around(start, header(loops[0]), [part, *refill]) if length else None
    advice = "Make the array once, before the loop, and reuse it, unless the loop keeps each one."
    return advice, around(ast.unparse(statement), header(invariant[0]), refill)

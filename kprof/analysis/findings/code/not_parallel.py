"""`not-parallel`: a function that was written to run in parallel does its work on one thread."""

import ast
import copy
from collections.abc import Iterator

from kprof.analysis.findings.code.hot_code import HotCode, HotFile, self_ns
from kprof.analysis.findings.code.syntax import (
    Function,
    SourceTree,
    header,
    items_of,
    lines_of,
    names_in,
)
from kprof.analysis.schema import Finding, Line, finding
from kprof.common.text import location_text
from kprof.common.units import duration

_MAX_PARALLEL_SHARE = 0.2  # of a function's time; the rest is outside its parallel loops
_MIN_NS_PER_LAUNCH = 50_000  # with less work for each launch, threads gain too little
_REDUCTIONS = (ast.Add, ast.Sub, ast.Mult)  # numba gives each thread its own total for these


def not_parallel(code: HotCode, cores: int) -> Iterator[Finding]:
    """Yield a finding for each hot function that has only one of `parallel=True` and `prange`.

    `cores` is the number of cores that each process can have to itself.
    """
    for file in code.files:
        for function, lines in file.compiled_functions().items():
            if result := _check_function(code, file, function, lines, cores):
                yield result


def _check_function(
    code: HotCode, file: HotFile, function: Function, lines: list[Line], cores: int
) -> Finding | None:
    tree, row, numbers = file.tree, code.row_of(lines[0]), lines_of(function)
    if not (decorator := tree.jit_decorator(function)) or row is None:
        return None
    is_own_row = row["file"] == file.path and row["line"] in numbers
    if row["space"] != "Serial" and not is_own_row:
        return None  # a parallel caller already spreads its calls over the threads
    has_parallel_option = row["space"] == "Threads" or "parallel=True" in ast.unparse(decorator)
    launched = [
        loop
        for loop in code.summary["rows"]
        if loop["kind"] == "loop"
        if loop["name"].startswith(f"{row['name']}: ")
        or (loop["file"] == file.path and loop["line"] in numbers)
    ]
    if sum(loop["total_ns"] for loop in launched) > _MAX_PARALLEL_SHARE * row["total_ns"]:
        return None

    # The time of a loop includes that of the functions that it calls.
    loops = [loop for loop in tree.loops_at(_busiest(lines)["line"]) if isinstance(loop, ast.For)]
    pranges = [loop for loop in loops if tree.is_prange(loop)]
    if not loops or has_parallel_option == bool(pranges):
        return None
    target = pranges[0] if pranges else next((e for e in loops if _is_independent(tree, e)), None)
    in_loop = file.lines_in(lines_of(target or loops[0]))
    cpu_ns = max(self_ns(in_loop), _busiest(in_loop)["total_ns"])
    evidence = [line for line in file.lines if line["compiled"] and code.row_of(line) is row]
    if not (wall_ns := code.saving_ns(evidence, cpu_ns)):
        return None

    name, place = lines[0]["function"], location_text(file.path, (target or loops[0]).lineno)
    what = f'"{name}" has parallel=True, but its loop at {place} ran on one thread'
    suggestion, saving_ns = None, wall_ns - wall_ns // cores
    if target is None:
        saving_ns = 0
        advice = (
            "Only a prange loop runs in parallel, and the iterations here seem to depend on each "
            "other. Unless you can separate them, remove parallel=True, which slows compilation."
        )
    elif pranges:
        what = f'The prange loop at {place} ran on one thread, because "{name}" lacks parallel=True'
        advice = f"Add it, to use {cores} cores."
        suggestion = f"@{ast.unparse(_with_parallel(decorator))}\n{header(function)} ..."
    else:
        advice = f"Only a prange loop runs in parallel. Write prange, to use {cores} cores."
        parallel_loop = copy.deepcopy(target)
        assert isinstance(parallel_loop.iter, ast.Call)
        parallel_loop.iter.func = ast.Name(tree.spelling("numba.prange"))
        suggestion = f"{header(parallel_loop)} ..."
    if target:
        if cores < 2 or (is_own_row and wall_ns < _MIN_NS_PER_LAUNCH * row["calls"]):
            return None
        advice += " Iterations must be independent, and a sum's last digits can change."
    return finding(
        "not-parallel",
        "warning" if target else "info",
        name,
        f"{what} ({duration(wall_ns)}). {advice}",
        file=file.path,
        line=(target or loops[0]).lineno,
        saving_ns=saving_ns or None,
        suggestion=suggestion,
        serial_ns=wall_ns,
        cores=cores,
    )


def _busiest(lines: list[Line]) -> Line:
    return max(lines, key=lambda line: line["total_ns"])


def _with_parallel(decorator: ast.expr) -> ast.Call:
    call = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])
    keywords = [keyword for keyword in call.keywords if keyword.arg != "parallel"]
    return ast.Call(call.func, call.args, [ast.keyword("parallel", ast.Constant(True)), *keywords])


def _is_independent(tree: SourceTree, loop: ast.For) -> bool:
    """Whether a loop is over a range, and no iteration seems to use what another one writes."""
    match loop:
        case ast.For(target=ast.Name(id=index), iter=ast.Call(func=function, args=arguments)):
            if tree.full_name(function) != "range" or len(arguments) > 2:
                return False
        case _:
            return False
    body = ast.Module(loop.body, [])
    if any(isinstance(node, ast.Return) for node in ast.walk(body)) or _has_break(loop.body):
        return False
    private = _private_variables(body)
    shared = set(names_in(body, ast.Store)) - private
    if not all(_is_reduction(body, name) for name in shared):
        return False
    subscripts = [node for node in ast.walk(body) if isinstance(node, ast.Subscript)]
    written = {ast.unparse(node.value) for node in subscripts if isinstance(node.ctx, ast.Store)}
    if not written and not shared:
        return False  # it works through its calls, whose effects are unknown
    # Every use of an array that the loop writes must have the loop's index on the same axis.
    for array in written - private:
        uses = [node for node in subscripts if ast.unparse(node.value) == array]
        axes = [_axes_of_index(node, index) for node in uses]
        if not axes or not set.intersection(*axes):
            return False
    return True


def _has_break(statements: list[ast.stmt]) -> bool:
    """Whether these statements have a `break` that is not inside a further loop."""
    branches = [each.body + each.orelse for each in statements if isinstance(each, ast.If)]
    return any(isinstance(each, ast.Break) for each in statements) or any(map(_has_break, branches))


def _private_variables(body: ast.Module) -> set[str]:
    """Return the variables that each iteration sets before it reads them."""
    updated = {node.target for node in ast.walk(body) if isinstance(node, ast.AugAssign)}
    names = [node for node in ast.walk(body) if isinstance(node, ast.Name)]
    first_is_store: dict[str, bool] = {}
    # On one line, the right-hand side is read before the target is set.
    for name in sorted(names, key=lambda node: (node.lineno, isinstance(node.ctx, ast.Store))):
        first_is_store.setdefault(name.id, isinstance(name.ctx, ast.Store) and name not in updated)
    return {name for name, is_store in first_is_store.items() if is_store}


def _is_reduction(body: ast.Module, variable: str) -> bool:
    """Whether a variable is used only in updates such as `total += x`."""
    totals = {
        node.target
        for node in ast.walk(body)
        if isinstance(node, ast.AugAssign) and isinstance(node.op, _REDUCTIONS)
    }
    uses = (node for node in ast.walk(body) if isinstance(node, ast.Name) and node.id == variable)
    return all(node in totals for node in uses)


def _axes_of_index(subscript: ast.Subscript, index: str) -> set[int]:
    items = items_of(subscript.slice)
    return {axis for axis, item in enumerate(items) if ast.unparse(item) == index}

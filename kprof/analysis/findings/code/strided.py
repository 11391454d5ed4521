"""`strided`: a hot compiled loop jumps through memory, and need not."""

import ast
import copy
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kprof.analysis.findings.code import loop_nests as nests
from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.loop_nests import LoopNest
from kprof.analysis.findings.code.not_vectorised import REMOVABLE, remedy_for, vector_gain
from kprof.analysis.findings.code.quoting import quote
from kprof.analysis.findings.code.syntax import Loop, header, names_in, only_definition
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.schema import Finding, finding
from kprof.common.units import duration, percent

# A loop that reads memory in order waits for its loads for at most about half of its time. With a
# larger share than this, each load must be missing the cache.
_MISSING_LOAD_SHARE = 0.75
_SAVED_WAITING = 0.8  # of the time waiting for such loads; the data must still be read
_GATHER_GAIN = 0.5  # of a vector loop's time, if it could load whole vectors instead
_MAX_NARROW_AXIS = 8  # elements; a loop along a shorter axis would cost more than it saves
_MIN_USES = 3  # of an array, for a copy in another layout to pay
_ARRAY_MAKERS = frozenset(  # NumPy's functions and methods that take a shape
    {"empty", "full", "ones", "reshape", "zeros"}
    | {"integers", "normal", "rand", "randint", "randn", "random", "standard_normal", "uniform"}
)


class _Access(NamedTuple):
    """An element of an array that the hot loop uses."""

    array: str
    layout: str  # "C", "F" or "A"
    axes: list[set[str]]  # the variables in each index, with the adjacent elements' axis last
    is_store: bool

    def jumps_with(self, variables: set[str]) -> bool:
        """Whether a change in `variables` moves it along another axis than the last."""
        return any(variables & axis for axis in self.axes[:-1])


class Change(NamedTuple):
    """A way to make a loop use adjacent elements."""

    cause: str
    advice: str
    code: str | None
    gain: float  # the share of the loop's time that it saves
    arrays: list[str]
    changes_results: bool = False


def strided(code: HotCode, loops: Iterable[LoopNest]) -> Iterator[Finding]:
    """Yield a finding for each loop that walks a slow axis or a non-contiguous array."""
    for nest in loops:
        if not nest.diagnosis.is_strided or not (change := best_change(code, nest)):
            continue
        if not (saving_ns := code.saving_ns(nest.lines, change.gain * nest.cpu_ns)):
            continue
        evidence = f"{nest.description} took {duration(code.wall_ns(nest.lines, nest.cpu_ns))}"
        if _misses_cache(nest):
            evidence += f", {percent(nest.diagnosis.load_share)} of it waiting for memory"
        elif not nest.diagnosis.vector_bytes:
            evidence += " in scalar instructions"
        yield finding(
            "strided",
            "warning",
            nest.key.function,
            f"{evidence}. {change.cause} {change.advice}",
            file=nest.key.file,
            line=nest.line,
            saving_ns=saving_ns,
            suggestion=change.code,
            arrays=change.arrays,
            loop_ns=nest.cpu_ns,
            changes_results=change.changes_results,
        )


def best_change(code: HotCode, nest: LoopNest) -> Change | None:
    """Return the change that makes a strided loop read adjacent elements, if one would pay."""
    accesses = _accesses(nest)
    counters = _counters(nest.loops[-1]) if nest.loops else set[str]()
    if jumping := [each for each in accesses if each.layout != "A" and each.jumps_with(counters)]:
        changes = [
            _reorder_loops(code, nest, accesses, jumping),
            _change_layout(code, nest, jumping),
        ]
        if _may_have_short_rows(nest, jumping):
            # A loop along a short row is slow too. It pays only if it saves passes over memory.
            changes = changes[::-1] if _misses_cache(nest) else changes[1:]
    elif any(layout == "A" for _, layout in nest.diagnosis.layouts):
        changes = [_make_contiguous(code, nest, accesses)]
    else:
        changes = [_change_layout(code, nest, _column_slices(nest))]
    return next((each for each in changes if each and each.gain >= nests.MIN_GAIN), None)


def _misses_cache(nest: LoopNest) -> bool:
    # A vector loop has little but loads to spend its time on, even if they come from the cache.
    return not nest.diagnosis.vector_bytes and nest.diagnosis.load_share >= _MISSING_LOAD_SHARE


def _gain(nest: LoopNest, becomes_vector: bool, may_be_in_order: bool = False) -> float:
    """Return the share of a loop's time that adjacent elements would save.

    With `may_be_in_order`, the stride may be one element already, and then memory is as slow after.
    """
    diagnosis = nest.diagnosis
    if _misses_cache(nest) and not may_be_in_order:
        return _SAVED_WAITING * diagnosis.load_share
    if diagnosis.vector_bytes:
        return 0 if may_be_in_order else _GATHER_GAIN
    if not becomes_vector:
        return 0
    return vector_gain(nest) if may_be_in_order else diagnosis.vector_gain


# What the loop indexes


def _counters(loop: Loop) -> set[str]:
    """Return a loop's counter, and the variables that its body computes from that."""
    counters = set(names_in(loop.target)) if isinstance(loop, ast.For) else set()
    for node in ast.walk(loop):
        is_arithmetic = isinstance(node, ast.Assign) and not nests.element_accesses([node])
        if is_arithmetic and counters.intersection(names_in(node, ast.Load)):
            counters.update(names_in(node, ast.Store))
    return counters


def _accesses(nest: LoopNest) -> list[_Access]:
    accesses = []
    for node in nests.element_accesses(nest.loops[-1].body if nest.loops else []):
        array, indices = nests.indices_of(node)
        if layout := _layout_of(nest, array, len(indices)):
            axes = [set(names_in(index)) for index in indices]
            if len(indices) == 1 and layout != "A":
                axes = _axes_of_flat_index(indices[0])
            is_store = isinstance(node.ctx, ast.Store)
            accesses.append(_Access(array, layout, axes[:: -1 if layout == "F" else 1], is_store))
    return accesses


def _axes_of_flat_index(index: ast.expr) -> list[set[str]]:
    """Return the two axes of an index such as `i * width + j`, or else its one axis."""
    products = [n for n in ast.walk(index) if isinstance(n, ast.BinOp) and type(n.op) is ast.Mult]
    scaled = {name for product in products for name in names_in(product)}
    rest = set(names_in(index)) - scaled
    return [scaled, rest] if scaled and rest else [scaled | rest]


def _layout_of(nest: LoopNest, array: str, dimensions: int) -> str | None:
    """Return an array's layout, from the types in the function's symbol, or None if unknown."""
    function, layouts = nest.function, nest.diagnosis.layouts
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and array in names_in(node, ast.Store):
            is_call = isinstance(node.value, ast.Call) and isinstance(node.targets[0], ast.Name)
            if not is_call:
                return None  # a view, or another name for an argument
            if not any(part in ast.unparse(node.value) for part in ("_like", "fortran", "transp")):
                return "C"
    candidates = {layout for count, layout in layouts if count == dimensions}
    if len(candidates) <= 1:
        return next(iter(candidates), "C")
    # The symbol lists the arrays in the order of the parameters, unless it is a caller's or a
    # parallel loop's. If so, their numbers of dimensions are unlikely to match.
    counts = {a: len(i) for a, i in map(nests.indices_of, nests.element_accesses(function.body))}
    parameters = [each.arg for each in function.args.args if each.arg in counts]
    is_match = [counts[name] for name in parameters] == [count for count, _ in layouts]
    is_parallel = any(map(nest.tree.is_prange, nest.loops))
    if is_match and not is_parallel and array in parameters:
        return layouts[parameters.index(array)][1]
    return None


def _column_slices(nest: LoopNest) -> list[_Access]:
    """Return the function's slices such as `a[:, j]`, whose elements are not adjacent."""
    slices = []
    for array, indices in map(nests.indices_of, nests.element_accesses(nest.function.body)):
        layout = _layout_of(nest, array, len(indices))
        *slow, fast = indices[:: -1 if layout == "F" else 1]
        is_column = any(isinstance(each, ast.Slice) for each in slow)
        if layout in ("C", "F") and is_column and not isinstance(fast, ast.Slice):
            slices.append(_Access(array, layout, [set(names_in(each)) for each in indices], False))
    return slices


def _may_have_short_rows(nest: LoopNest, jumping: Sequence[_Access]) -> bool:
    """Whether the file makes an array with a shape such as (n, 3).

    The trace has no shapes, so this is the only sign that an array has just a few columns.
    """
    if any(each.layout != "C" or len(each.axes) != 2 for each in jumping):
        return False
    for call in (node for node in ast.walk(nest.tree.module) if isinstance(node, ast.Call)):
        name = ast.unparse(call.func).rpartition(".")[2]
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        shapes = [each.elts for each in arguments if isinstance(each, ast.Tuple)]
        if name == "column_stack":
            return True
        if name in ("reshape", "rand", "randn"):
            shapes.append(call.args)
        if name in _ARRAY_MAKERS and any(_is_few(nest, s[-1]) for s in shapes if len(s) > 1):
            return True
    return False


def _is_few(nest: LoopNest, count: ast.expr) -> bool:
    """Whether a count is a small constant, or a variable that is assigned just one."""
    if isinstance(count, ast.Name):
        function = nest.tree.function_at(count.lineno)
        count = only_definition(nest.tree, function, count.id) or count
    match count:
        case ast.Constant(value=int(value)):
            return value <= _MAX_NARROW_AXIS
    return False


def _names(accesses: Iterable[_Access]) -> list[str]:
    return list(dict.fromkeys(each.array for each in accesses))


def _slow_axis_cause(jumping: Sequence[_Access]) -> str:
    arrays = quote(", ".join(_names(jumping)), "an array")
    cause = f"Each iteration jumps to a distant element of {arrays}"
    if jumping[0].layout == "F":
        return f"{cause}. A Fortran-ordered or transposed array is stored column by column."
    return f"{cause}. An array in C order is stored row by row."


# Changing the order of the loops


def _reorder_loops(
    code: HotCode, nest: LoopNest, accesses: Sequence[_Access], jumping: Sequence[_Access]
) -> Change | None:
    """Return the change that makes an outer loop the innermost, if there is a better one."""
    loops = [loop for loop in nest.loops if _counter_of(loop)]
    if loops != nest.loops or nests.reads_own_output(loops[-1]):
        return None
    axes = max((each.axes for each in jumping), key=len)
    outer = next((loop for loop in loops[:-1] if _counter_of(loop) in axes[-1]), None)
    if outer is None or _is_narrow(nest, outer):
        return None
    counter = _counter_of(outer)
    if any(each.jumps_with({counter}) for each in accesses):
        return None  # another array would jump instead, as in a transposition
    moved = loops[loops.index(outer) :]
    bounds = {name for loop in moved if isinstance(loop, ast.For) for name in names_in(loop.iter)}
    if bounds & nests.varying_names(outer):
        return None
    # The old inner loop's sum and stride go. The new one has a sum if it updates a fixed place.
    gone = (Obstacle.STRIDE, Obstacle.SUM, Obstacle.SUM_IN_ARRAY)
    left = {each: at for each, at in nest.diagnosis.obstacles.items() if each not in gone}
    which = quote(f"over {counter}", f"on line {outer.lineno}")
    advice, inner = f"Make the loop {which} the innermost", copy.copy(outer)
    inner.body = moved[-1].body
    if all(loop.body == [inside] for loop, inside in itertools.pairwise(moved)):
        stores = (each for each in accesses if each.is_store)
        is_in_array = any(not any(counter in axis for axis in each.axes) for each in stores)
        is_reordered = is_in_array or bool(_running_totals(moved[-1]))
        new_code = _swapped(nest, moved, axes, accesses)
        if is_reordered and not left.keys() <= {Obstacle.ZERO_CHECK}:
            return None
        left |= {Obstacle.SUM: []} if is_reordered else {}
        left |= {Obstacle.SUM_IN_ARRAY: []} if is_in_array else {}
        advice += "."
    else:
        new_code, is_reordered = _with_array_of_totals(nest, moved), False
        advice += ", with an array of running totals."
    if new_code is None:
        return None
    new_code = nests.shortened(new_code)
    remedy = remedy_for(code, nest.after_change(left, inner)) if left.keys() <= REMOVABLE else None
    if remedy:
        advice += f" {nests.further_advice(remedy.changes, remedy.effects)}"
        new_code += f"\n# and for vector code:\n{remedy.code}" if remedy.code else ""
    elif is_reordered:
        advice += " A sum's last digits can change."
    gain = _gain(nest, becomes_vector=bool(remedy) or not left)
    if not _misses_cache(nest):  # then the stride may be small, and nothing shows the axis's length
        advice += f" This does not pay if {quote(counter, 'its counter')} has only a few values."
    changes_results = is_reordered or bool(remedy and remedy.effects)
    cause = _slow_axis_cause(jumping)
    return Change(cause, advice, new_code, gain, _names(jumping), changes_results)


def _counter_of(loop: Loop) -> str:
    """Return the variable of a loop over `range` or `prange`, or else ""."""
    match loop:
        case ast.For(target=ast.Name(id=name), iter=ast.Call(func=function), orelse=[]):
            return name if ast.unparse(function).endswith("range") else ""
    return ""


def _is_narrow(nest: LoopNest, loop: Loop) -> bool:
    match loop:
        case ast.For(iter=ast.Call(args=[count])):
            return _is_few(nest, count)
    return False


def _running_totals(loop: Loop) -> list[str]:
    """Return the variables that a loop's body updates without having set them."""
    updated = [node.target for node in ast.walk(loop) if isinstance(node, ast.AugAssign)]
    assigned = [node for node in ast.walk(loop) if isinstance(node, ast.Assign)]
    fresh = {n for a in assigned for n in names_in(a, ast.Store) if n not in names_in(a.value)}
    names = [each.id for each in updated if isinstance(each, ast.Name)]
    names += [name for node in assigned for name in names_in(node, ast.Store)]
    return [name for name in dict.fromkeys(names) if name not in fresh]


def _swapped(
    nest: LoopNest, loops: Sequence[Loop], axes: Sequence[set[str]], accesses: Sequence[_Access]
) -> str | None:
    """Return the headers of loops that are directly inside each other, in the order of `axes`."""

    def axis_of(loop: Loop) -> int:
        return max((n for n, axis in enumerate(axes) if _counter_of(loop) in axis), default=-1)

    ordered = [copy.copy(loop) for loop in sorted(loops, key=axis_of)]
    for loop, original in zip(ordered, loops, strict=True):  # a prange stays at its depth
        assert isinstance(loop, ast.For) and isinstance(original, ast.For)
        assert isinstance(loop.iter, ast.Call) and isinstance(original.iter, ast.Call)
        loop.iter = ast.Call(original.iter.func, loop.iter.args, [])
        stores = (set[str]().union(*each.axes) for each in accesses if each.is_store)
        if nest.tree.is_prange(loop) and not all(_counter_of(loop) in names for names in stores):
            return None  # the threads would write the same elements
    lines = [*map(header, ordered), "..."]
    return "\n".join("    " * depth + line for depth, line in enumerate(lines))


def _with_array_of_totals(nest: LoopNest, loops: Sequence[Loop]) -> str | None:
    """Swap two loops of which the outer one sets a total to zero, and the inner one adds to it."""
    match loops:
        case [
            ast.For(
                iter=ast.Call(args=[count]),
                body=[
                    ast.Assign(targets=[ast.Name(id=total)], value=ast.Constant(value=0) as zero),
                    second,
                    *rest,
                ],
            ) as outer,
            inner,
        ] if second is inner and _running_totals(inner) == [total]:
            pass
        case _:
            return None
    if any(map(nest.tree.is_prange, loops)):
        return None
    totals = nests.unused_name(nest.function, "totals")
    element = ast.Subscript(ast.Name(totals), ast.Name(_counter_of(outer)))

    def body(statements: Sequence[ast.stmt], depth: int) -> str:
        def to_element(node: ast.AST) -> ast.AST | None:
            return element if isinstance(node, ast.Name) and node.id == total else None

        text = "\n".join(ast.unparse(nests.rewritten(each, to_element)) for each in statements)
        return textwrap.indent(text, "    " * depth)

    start = f"{totals} = {nest.tree.spelling('numpy.zeros')}({ast.unparse(count)}"
    start += ")" if isinstance(zero.value, float) else ", dtype=...)  # the total's type"
    lines = [start, header(inner), f"    {header(outer)}", body(inner.body, 2)]
    return "\n".join([*lines, header(outer), body(rest, 1)] if rest else lines)


# Changing the arrays


def _change_layout(code: HotCode, nest: LoopNest, jumping: Sequence[_Access]) -> Change | None:
    """Return the change that stores the arrays in the order in which the loop walks them."""
    counters = _counters(nest.loops[-1]) if nest.loops else set[str]()
    arrays = _names(jumping)
    others = (each for each in _accesses(nest) if each.array in arrays and each not in jumping)
    if not jumping or any(counters & each.axes[-1] for each in others):
        return None
    if any(len(each.axes) != 2 for each in jumping) or _has_flat_index(nest, arrays):
        return None  # the reverse order would not put the loop's axis last
    is_fortran = jumping[0].layout == "F"
    order, function = ("C", "ascontiguousarray") if is_fortran else ("Fortran", "asfortranarray")
    advice = f"Store {quote(' and '.join(arrays), 'it')} in {order} order"
    # A loop that uses the columns of each row together, as with x, y and z, reads memory in order.
    is_in_order = bool(nest.loops) and _uses_several_columns(nest.loops[-1], arrays, is_fortran)
    cause = _slow_axis_cause(jumping)
    return _copy_change(code, nest, cause, advice, arrays, function, is_in_order)


def _uses_several_columns(loop: Loop, arrays: Sequence[str], is_fortran: bool) -> bool:
    """Whether an iteration uses several columns of each array's row, as with x, y and z."""
    columns: dict[str, list[ast.expr]] = {array: [] for array in arrays}
    for array, indices in map(nests.indices_of, nests.element_accesses(loop.body)):
        columns.get(array, []).append(indices[0 if is_fortran else -1])
    inside = nests.varying_names(loop)
    return all(
        all(inside.issuperset(names_in(index)) for index in indices)
        and (len(set(map(ast.unparse, indices))) > 1 or any(map(names_in, indices)))
        for indices in columns.values()
    )


def _has_flat_index(nest: LoopNest, arrays: Sequence[str]) -> bool:
    uses = map(nests.indices_of, nests.element_accesses(nest.loops[-1].body if nest.loops else []))
    return any(array in arrays and len(indices) == 1 for array, indices in uses)


def _make_contiguous(code: HotCode, nest: LoopNest, accesses: Sequence[_Access]) -> Change | None:
    counters = _counters(nest.loops[-1]) if nest.loops else set[str]()
    if any(each.jumps_with(counters) for each in accesses):
        return None  # in a contiguous copy, the loop would walk the slow axis
    arrays = _names(each for each in accesses if each.layout == "A" and counters & each.axes[-1])
    subject = quote(" and ".join(arrays), "an argument") if arrays else "an argument"
    cause = (
        f"It was given {subject} as a view that is not contiguous, such as a[:, 0] or a[::2], so "
        "numba cannot assume that the elements are adjacent."
    )
    advice = "Keep that data in an array of its own"
    # The rows of a view such as u[1:-1, 1:-1] are contiguous.
    has_rows = any(count > 1 and layout == "A" for count, layout in nest.diagnosis.layouts)
    decorators = " ".join(map(ast.unparse, nest.function.decorator_list))
    if re.search(r"\[[:, ]+\]", decorators):
        return _declare_contiguous(nest, arrays)
    return _copy_change(code, nest, cause, advice, arrays, "ascontiguousarray", has_rows)


def _declare_contiguous(nest: LoopNest, arrays: list[str]) -> Change | None:
    """Return the change to a signature such as float64[:], which hides its argument's layout."""
    decorator = nest.tree.jit_decorator(nest.function)
    if decorator is None:
        return None  # a generalised ufunc is given views, whatever its signature says
    cause = "Its signature accepts any layout, so numba cannot assume that elements are adjacent."
    advice = "Declare the last axis as ::1, or leave the signature out, and pass contiguous arrays."
    declared = re.sub(r"(\[(?::, ?)*):\]", r"\1::1]", ast.unparse(decorator))
    gain = _gain(nest, nest.diagnosis.obstacles.keys() <= {Obstacle.STRIDE}, may_be_in_order=True)
    return Change(cause, advice, f"@{declared}\n{header(nest.function)} ...", gain, arrays)


def _copy_change(
    code: HotCode,
    nest: LoopNest,
    cause: str,
    advice: str,
    arrays: list[str],
    function: str,
    may_be_in_order: bool,
) -> Change | None:
    """Return a change that copies `arrays` with a NumPy `function`, if they are reused enough."""
    row = code.row_of(nest.lines[0])
    indexed = {
        name
        for each in _accesses(nest)
        if each.array in arrays
        for axis in each.axes
        for name in axis
    }
    is_reused = bool(arrays) and any(indexed.isdisjoint(_counters(loop)) for loop in nest.loops)
    if not is_reused and (row is None or row["calls"] < _MIN_USES):
        return None
    obstacles = nest.diagnosis.obstacles.keys() - {Obstacle.STRIDE}
    spelled = nest.tree.spelling(f"numpy.{function}")
    lines = [f"{array} = {spelled}({array})  # once, not in each call" for array in arrays]
    advice += ": create it so, or copy it once and use only the copy."
    remedy = remedy_for(code, nest) if obstacles and obstacles <= REMOVABLE else None
    if remedy:
        advice += f" {nests.further_advice(remedy.changes, remedy.effects)}"
        lines += filter(None, [remedy.code])
    is_clear = not obstacles and not any(map(nests.reads_own_output, nest.loops[-1:]))
    gain = _gain(nest, bool(remedy) or is_clear, may_be_in_order)
    changes_results = bool(remedy and remedy.effects)
    return Change(cause, advice, "\n".join(lines) or None, gain, arrays, changes_results)

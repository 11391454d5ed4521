"""`not-vectorised` for a loop whose indices wrap around, as in `u[(i + 1) % n]`."""

import ast
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kprof.analysis.findings.code import loop_nests as nests
from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.loop_nests import LoopNest
from kprof.analysis.findings.code.not_vectorised import remedy_for, scalar_loop_finding
from kprof.analysis.findings.code.syntax import names_in, only_definition
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.schema import Finding
from kprof.common.units import duration

# A remainder by a constant is compiled without a division, and then shows only in the index.
_SIGNS = {Obstacle.INTEGER_DIVISION, Obstacle.COMPUTED_INDEX}
_REMOVED = {*_SIGNS, Obstacle.WRAPAROUND}
_REMOVED_BY_OPTIONS = {Obstacle.ZERO_CHECK, Obstacle.SUM}
# The share of the loop's time that is saved, with and without a division instruction. That is
# slower than memory, so the saving is large even if the arrays do not fit in the cache.
_GAIN_WITH_DIVISION, _GAIN = 0.7, 0.5
_MAX_OFFSET = 4


class _Split(NamedTuple):
    """A loop in two parts."""

    middle: ast.For  # the iterations in which no index wraps around
    ends: list[str]  # the counter's other values


def periodic_indices(code: HotCode, loops: Iterable[LoopNest]) -> Iterator[Finding]:
    """Yield a finding for each scalar loop that needs its remainders only at its two ends."""
    for nest in loops:
        obstacles = nest.diagnosis.obstacles.keys()
        if obstacles.isdisjoint(_SIGNS) or not obstacles <= _REMOVED | _REMOVED_BY_OPTIONS:
            continue
        gain = _GAIN_WITH_DIVISION if Obstacle.INTEGER_DIVISION in obstacles else _GAIN
        saving_ns = code.saving_ns(nest.lines, gain * nest.cpu_ns)
        if not saving_ns or not (split := _split(nest)):
            continue
        message = (
            f"{nest.description} took {duration(code.wall_ns(nest.lines, nest.cpu_ns))} in scalar "
            "instructions, because it wraps each index around with %. Only the ends need that, so "
            "give them their own loop."
        )
        if len(split.ends) > 1:
            message += f" The whole loop must have at least {len(split.ends)} iterations."
        ends = ", ".join(split.ends) + "," * (len(split.ends) == 1)
        suggestion = (
            f"{nests.shortened(ast.unparse(split.middle))}\n"
            f"for {ast.unparse(split.middle.target)} in ({ends}):\n"
            "    ...  # the old body, with %"
        )
        left = {each: nest.diagnosis.obstacles[each] for each in obstacles & _REMOVED_BY_OPTIONS}
        if not nests.has_division(split.middle):
            left.pop(Obstacle.ZERO_CHECK, None)  # it was the remainder's
        if remedy := remedy_for(code, nest.after_change(left, split.middle)):
            message += f" {nests.further_advice(remedy.changes, remedy.effects)}"
            if remedy.code:
                suggestion = f"{remedy.code}\n{textwrap.indent(suggestion, '    ')}"
        yield scalar_loop_finding(nest, message, saving_ns, suggestion, changes_results=bool(left))


def _split(nest: LoopNest) -> _Split | None:
    """Split a loop over `range(n)` whose remainders are all like `(i + 1) % n`."""
    match nest.loops[-1:]:
        case [
            ast.For(
                target=ast.Name(id=counter),
                iter=ast.Call(func=function, args=[stop] | [ast.Constant(value=0), stop]),
                orelse=[],
            ) as loop
        ] if ast.unparse(function).endswith("range"):
            pass
        case _:
            return None
    if nests.reads_own_output(loop):
        return None  # the order of the iterations matters
    varying, offsets = nests.varying_names(loop), [0]

    def is_length(node: ast.expr) -> bool:
        return _meaning(nest, node) == _meaning(nest, stop)

    def offset_of(node: ast.expr) -> int | None:
        """Return the constant in `i + 1`, `i - 2 + n` and the like."""
        match node:
            case ast.Name(id=name) if name == counter:
                return 0
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as op, right=right):
                offset = offset_of(left)
                if offset is None or is_length(right):
                    return offset
                if isinstance(right, ast.Constant) and isinstance(right.value, int):
                    return offset + (right.value if isinstance(op, ast.Add) else -right.value)
        return None

    def without_remainder(node: ast.AST) -> ast.AST | None:
        if not _is_remainder(node):
            return None
        assert isinstance(node, ast.BinOp)
        if not is_length(node.right) or (offset := offset_of(node.left)) is None:
            return None
        offsets.append(offset)
        sign = ast.Add() if offset > 0 else ast.Sub()
        index = ast.Name(counter, ast.Load())
        return ast.copy_location(
            ast.BinOp(index, sign, ast.Constant(abs(offset))) if offset else index, node
        )

    middle = ast.fix_missing_locations(nests.rewritten(loop, without_remainder))
    before, after = -min(offsets), max(offsets)
    remaining = (node for node in ast.walk(middle) if _is_remainder(node))
    if any(varying.intersection(names_in(node)) for node in remaining):
        return None
    if not 0 < max(before, after) <= _MAX_OFFSET or not varying.isdisjoint(names_in(stop)):
        return None

    def from_end(count: int) -> ast.expr:
        return ast.BinOp(stop, ast.Sub(), ast.Constant(count)) if count else stop

    assert isinstance(middle, ast.For)
    bounds = [ast.Constant(before), from_end(after)] if before else [from_end(after)]
    middle.iter = ast.Call(function, bounds, [])
    ends = [*map(str, range(before)), *(ast.unparse(from_end(n)) for n in range(after, 0, -1))]
    return _Split(middle, ends)


def _is_remainder(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def _meaning(nest: LoopNest, node: ast.expr) -> str:
    """Return an expression's text, or its definition if it is a variable that is assigned once."""
    if isinstance(node, ast.Name):
        node = only_definition(nest.tree, nest.function, node.id) or node
    return ast.unparse(node)

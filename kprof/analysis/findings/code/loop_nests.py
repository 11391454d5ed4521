"""What the findings about compiled loops share: a hot loop with its lines and its syntax."""

import ast
import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.syntax import (
    JIT_DECORATORS,
    Function,
    Loop,
    SourceTree,
    header,
    items_of,
    lines_of,
    names_in,
)
from kprof.analysis.lines.frames import Frame
from kprof.analysis.lines.hot_loops import Diagnosis, HotLoop, LoopKey
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.schema import KERNEL_KINDS, Line
from kprof.common.text import installed_path, join_with_and, location_text

#: A change must save at least this share of a loop's time, or it could be lost in the noise.
MIN_GAIN = 0.3
_MAX_SUGGESTED_LINES = 12
# In a shorter call than this, a loop cannot read more data than the cache holds.
_MAX_CACHED_CALL_NS = 500_000
_MAX_CACHED_MEMORY_SHARE = 0.5
# Round figures for one core.
_CACHE_BYTES = 16 << 20
_CYCLES_PER_NS = 3
_MEMORY_BYTES_PER_CYCLE = 5


class LoopNest(NamedTuple):
    """A hot loop of the program's own compiled code."""

    key: LoopKey
    cpu_ns: int
    diagnosis: Diagnosis
    lines: list[Line]  # those with samples
    tree: SourceTree
    function: Function
    #: The loop and those around it, outermost first. It is empty if the hot loop is one that numba
    #: made for an array expression, or for a function such as `np.sum`.
    loops: list[Loop]

    @property
    def line(self) -> int:
        """The loop's line. Failing that, its function's."""
        return self.loops[-1].lineno if self.loops else self.key.line or self.function.lineno

    @property
    def description(self) -> str:
        place = location_text(self.key.file, self.line)
        if self.loops or self.key.line:
            return f'The loop at {place} in "{self.key.function}"'
        return f'A loop in "{self.key.function}" ({place})'

    def after_change(
        self, obstacles: Mapping[Obstacle, Sequence[Frame]], loop: Loop | None = None
    ) -> "LoopNest":
        """Return what a change would leave: these `obstacles`, and perhaps a new inner `loop`."""
        return self._replace(
            diagnosis=self.diagnosis._replace(obstacles=obstacles),
            loops=[*self.loops[:-1], loop] if loop else self.loops,
        )


def nests_of(code: HotCode, loops: Iterable[tuple[LoopKey, HotLoop]]) -> Iterator[LoopNest]:
    """Yield those of `loops` whose source is in the trace, and is the user's to change."""
    for key, loop in loops:
        tree = None if installed_path(key.file) else code.tree_of(key.file)
        function = tree and tree.function_at(key.line or key.first_line)
        lines = _sampled_lines(code, key, loop)
        if tree and function and lines:
            source_loops = _source_loops(tree, function, key.line)
            nest = LoopNest(key, loop.cpu_ns, loop.diagnosis, lines, tree, function, source_loops)
            share = _memory_share(code, nest)
            yield nest._replace(diagnosis=loop.diagnosis._replace(memory_share=share))


def _memory_share(code: HotCode, nest: LoopNest) -> float:
    """Return the share of a loop's time that its memory traffic needs, even in vector code.

    The samples give a first estimate. The time of a call then tells how large the arrays can be.
    """
    share, row = nest.diagnosis.memory_share, code.row_of(nest.lines[0])
    if not row or not row["calls"] or row["kind"] not in KERNEL_KINDS:
        return share
    call_ns = nest.cpu_ns / row["calls"]
    if call_ns < _MAX_CACHED_CALL_NS:
        return min(share, _MAX_CACHED_MEMORY_SHARE)
    if row["file"] != nest.key.file or row["line"] not in lines_of(nest.function):
        return share  # the row is a caller's, so the function's own calls were not counted
    # A sum's additions hide its loads from the samples, even if memory can only just keep up.
    bytes_per_cycle = nest.diagnosis.bytes_per_cycle * _share_used_once(nest)
    if bytes_per_cycle * call_ns * _CYCLES_PER_NS < _CACHE_BYTES:
        return share
    return min(max(share, bytes_per_cycle / _MEMORY_BYTES_PER_CYCLE), 1)


def _share_used_once(nest: LoopNest) -> float:
    """Return the share of a loop's arrays in which a call uses each element only once."""
    if len(nest.loops) < 2:
        return float(bool(nest.loops) or not nest.tree.loops_at(nest.line))
    counters = {
        ast.unparse(loop.target) if isinstance(loop, ast.For) else "" for loop in nest.loops
    }
    varying = varying_names(nest.loops[-1])
    moving = [
        (array, counters <= set(map(ast.unparse, indices)))
        for array, indices in map(indices_of, element_accesses(nest.loops[-1].body))
        if any(varying.intersection(names_in(index)) for index in indices)
    ]
    return len({array for array, is_once in moving if is_once}) / max(len(dict(moving)), 1)


def _sampled_lines(code: HotCode, key: LoopKey, loop: HotLoop) -> list[Line]:
    """Return a loop's sampled lines. Without line tables, its whole function stands for one."""
    summary = code.summary
    if key.line:
        lines = (line for line in summary["lines"] if line["compiled"])
        return [line for line in lines if line["file"] == key.file and line["line"] in loop.lines]
    return [
        Line(
            file=key.file,
            line=key.first_line,
            function=key.function,
            compiled=True,
            self_ns=function["self_ns"],
            total_ns=function["total_ns"],
            waiting_ns=0,
            waiting_for_workers_ns=0,
            native=[],
            source=None,
            samples=function["samples"],
            uncertain=function["uncertain"],
            rows=function["rows"],
        )
        for function in summary["functions"]
        if (function["file"], function["line"]) == (key.file, key.first_line)
        if function["compiled"]
    ]


def _source_loops(tree: SourceTree, function: Function, line: int) -> list[Loop]:
    if not line:  # without line tables, the loop is known only if the function has no other
        innermost = [node for node in ast.walk(function) if _is_innermost_loop(node)]
        line = innermost[0].lineno if len(innermost) == 1 and isinstance(innermost[0], Loop) else 0
    loops = tree.loops_at(line)
    return loops if loops and loops[-1].lineno == line else []


def _is_innermost_loop(node: ast.AST) -> bool:
    return isinstance(node, Loop) and sum(isinstance(each, Loop) for each in ast.walk(node)) == 1


def varying_names(loop: Loop) -> set[str]:
    """Return the variables that change from one iteration of a loop to the next."""
    return set(names_in(loop, ast.Store))


def indices_of(subscript: ast.Subscript) -> tuple[str, list[ast.expr]]:
    """Return the array and the indices of `a[i, j]`, or of `a[i][j]`."""
    inner, index = subscript.value, subscript.slice
    array, outer = (
        indices_of(inner) if isinstance(inner, ast.Subscript) else (ast.unparse(inner), [])
    )
    return array, [*outer, *items_of(index)]


def element_accesses(statements: Sequence[ast.stmt]) -> list[ast.Subscript]:
    """Return the whole subscripts in some statements, apart from `a.shape[0]` and `a[()]`."""
    nodes = [n for each in statements for n in ast.walk(each) if isinstance(n, ast.Subscript)]
    partial = {node.value for node in nodes}
    whole = ((node, *indices_of(node)) for node in nodes if node not in partial)
    return [node for node, array, indices in whole if indices and not array.endswith(".shape")]


def reads_own_output(loop: Loop) -> bool:
    """Whether a loop uses an array that it writes at more than one position in an iteration."""
    positions: dict[str, set[str]] = {}
    accesses = element_accesses(loop.body)
    for array, indices in map(indices_of, accesses):
        if any(varying_names(loop).intersection(names_in(index)) for index in indices):
            positions.setdefault(array, set()).add(",".join(map(ast.unparse, indices)))
    written = (indices_of(node)[0] for node in accesses if isinstance(node.ctx, ast.Store))
    return any(len(positions.get(array, ())) > 1 for array in written)


def has_division(node: ast.AST) -> bool:
    """Whether some code divides by anything but a literal, which numba checks for being zero."""
    for each in ast.walk(node):
        if isinstance(each, ast.BinOp | ast.AugAssign) and isinstance(each.op, ast.Div):
            divisor = each.right if isinstance(each, ast.BinOp) else each.value
            if not isinstance(divisor, ast.Constant):
                return True
    return False


def rewritten(node: ast.stmt, replace: Callable[[ast.AST], ast.AST | None]) -> ast.stmt:
    """Return a copy of `node`. Each part is replaced by what `replace` returns, unless None."""

    class Rewriter(ast.NodeTransformer):
        def visit(self, part: ast.AST) -> ast.AST:
            return replace(part) or self.generic_visit(part)

    result = Rewriter().visit(copy.deepcopy(node))
    assert isinstance(result, ast.stmt)
    return result


def unused_name(function: Function, wanted: str) -> str:
    """Return a variable name, like `wanted`, that a function does not use."""
    used = {*names_in(function), *(argument.arg for argument in function.args.args)}
    while wanted in used:
        wanted += "_"
    return wanted


def with_options(
    tree: SourceTree,
    function: Function,
    options: Mapping[str, str],
    decorators: Collection[str] = JIT_DECORATORS,
) -> str | None:
    """Return a function's first lines with `options` added, if it has one of `decorators`.

    The values of `options` are source code.
    """
    if not (decorator := tree.jit_decorator(function, decorators)):
        return None
    call = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])
    kept = [*call.args, *(each for each in call.keywords if each.arg not in options)]
    arguments = [*map(ast.unparse, kept), *(f"{name}={value}" for name, value in options.items())]
    return f"@{ast.unparse(call.func)}({', '.join(arguments)})\n{header(function)}"


def further_advice(changes: Sequence[str], effects: Sequence[str]) -> str:
    """Return the sentences for the changes that make a loop vector code, once another is made."""
    return " ".join([f"To get vector code, also {join_with_and(changes, comma=True)}.", *effects])


def shortened(code: str) -> str:
    """Cut a long suggestion in the middle."""
    lines, half = code.splitlines(), _MAX_SUGGESTED_LINES // 2
    if len(lines) > _MAX_SUGGESTED_LINES:
        indent = lines[half][: len(lines[half]) - len(lines[half].lstrip())]
        lines[half : 1 - half] = [f"{indent}...  # and so on"]
    return "\n".join(lines)

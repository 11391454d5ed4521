"""`python-loop` for many small calls of pandas, scipy.stats or PyTorch.

Each such call has a fixed cost of microseconds or more, whatever the size of its data. The samples
show that cost: it is time in the library's Python code, or in PyTorch's bookkeeping.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from kprof.analysis.findings.code.hot_code import HotFile, native_ns, self_ns
from kprof.analysis.findings.code.syntax import Function, SourceTree, lines_of, names_in
from kprof.analysis.schema import Line, NativeTime

# With large data, a library's Python code has next to none of its time. The rest of a small call's
# time is in NumPy's functions, whose cost is then fixed too.
_MIN_PYTHON_SHARE = 0.3
_MIN_LIBRARY_SHARE = 0.5  # of the time of a loop, or of the function that is called for each group
_TORCH_OVERHEAD = ("operator overhead", "autograd overhead")
_GROUP_METHODS = ("agg", "aggregate", "apply", "filter", "transform")
_DISTRIBUTION_CALL = re.compile(r"rv_\w+\.(?:(?:log)?(?:cdf|sf|pdf|pmf)|ppf|isf|rvs|__call__)")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

_GROUP_ADVICE = (
    "pandas builds a table for each group, and calls your function on it. Compute any new columns "
    'for the whole table first, then use built-in methods such as .sum() or .transform("mean").'
)
_MASK_ADVICE = "Each iteration searches the whole table. Use groupby, which goes through it once."
_CONCAT_ADVICE = (
    "Each concat copies all the rows so far. Collect the parts in a list, and join them once."
)
_PANDAS_ADVICE = (
    "Most of that is pandas's fixed cost for each call. Work on whole columns, or take them with "
    ".to_numpy() before the loop."
)
_DISTRIBUTION_ADVICE = (
    "Most of that is scipy.stats checking its arguments in each call. Call it once with an array, "
    "or call the function of scipy.special, such as ndtr for norm.cdf."
)
_TORCH_ADVICE = (
    "That is PyTorch's fixed cost for each operator, here and in backward(): the tensors are "
    "small. If the iterations are independent, make them a dimension of one tensor. Otherwise use "
    "larger batches."
)


class SmallCalls(NamedTuple):
    """Some lines whose time one call on more data would save."""

    number: int  # of the line to change
    lines: list[Line]  # longest first
    overhead_ns: int
    advice: str


def small_calls(file: HotFile, hot_lines: list[Line]) -> Iterator[SmallCalls]:
    """Yield each loop or statement, among those of `hot_lines`, that makes many small calls."""
    seen = set()
    for line in hot_lines:
        if not (statements := file.tree.statements_at(line["line"])):
            continue
        loops = [*file.tree.loops_at(line["line"]), *_comprehensions(statements[-1])]
        if statements[-1] not in seen and (found := _for_each_group(file, statements[-1])):
            yield found
        if loops and loops[-1] not in seen and (found := _pandas_loop(file, loops[-1])):
            yield found
        seen |= {statements[-1], *loops[-1:]}
    lines = [line for line in hot_lines if line["self_ns"]]
    yield from filter(None, [_distribution_calls(file.tree, lines), _small_tensors(file, lines)])


def _comprehensions(statement: ast.stmt) -> list[ast.expr]:
    """Return the comprehensions of a statement that has no body, outermost first."""
    nodes = [] if hasattr(statement, "body") else ast.walk(statement)
    return [node for node in nodes if isinstance(node, _COMPREHENSIONS)]


def _parts(lines: list[Line], library: str) -> list[NativeTime]:
    return [part for line in lines for part in line["native"] if part["library"] == library]


def _is_fixed_cost(parts: list[NativeTime]) -> bool:
    python_ns = sum(part.get("python_ns", 0) for part in parts)
    return python_ns > _MIN_PYTHON_SHARE * sum(part["ns"] for part in parts)


def _is_in_pandas(lines: list[Line]) -> bool:
    return native_ns(lines, "pandas") > _MIN_LIBRARY_SHARE * self_ns(lines)


def _for_each_group(file: HotFile, statement: ast.stmt) -> SmallCalls | None:
    """Check for a statement such as `table.groupby("key").apply(function)`."""
    for node in [] if hasattr(statement, "body") else ast.walk(statement):
        match node:
            case ast.Call(ast.Attribute(owner, method), [argument, *_]) if method in _GROUP_METHODS:
                function = file.tree.functions.get(ast.unparse(argument))
                if not function and not isinstance(argument, ast.Lambda):
                    continue
                numbers = {*lines_of(statement), *(lines_of(function) if function else ())}
                lines = file.lines_in(numbers)
                is_grouped = ".groupby(" in ast.unparse(owner) or any(
                    "GroupBy." in part["name"] for part in _parts(lines, "pandas")
                )
                if is_grouped and _is_in_pandas(lines) and _is_fixed_cost(_parts(lines, "pandas")):
                    return SmallCalls(statement.lineno, lines, self_ns(lines), _GROUP_ADVICE)
    return None


def _pandas_loop(file: HotFile, loop: ast.stmt | ast.expr) -> SmallCalls | None:
    lines = file.lines_in(lines_of(loop))
    if not _is_in_pandas(lines):
        return None
    pandas_ns = native_ns(lines, "pandas")
    concat_ns = native_ns(lines, "pandas", ["concat"])
    searching = [line for line in lines if _selects_by_key(loop, line["line"])]
    if concat_ns > _MIN_LIBRARY_SHARE * pandas_ns and _grows_table(file.tree, loop):
        return SmallCalls(loop.lineno, lines, concat_ns, _CONCAT_ADVICE)
    if self_ns(searching) > _MIN_LIBRARY_SHARE * self_ns(lines):
        return SmallCalls(loop.lineno, lines, native_ns(searching, "pandas"), _MASK_ADVICE)
    if _is_fixed_cost(_parts(lines, "pandas")):
        return SmallCalls(loop.lineno, lines, pandas_ns, _PANDAS_ADVICE)
    return None


def _grows_table(tree: SourceTree, loop: ast.AST) -> bool:
    """Whether a loop has a statement such as `table = pd.concat([table, part])`."""
    for node in ast.walk(loop):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(function, [parts, *_])):
                if tree.full_name(function) == "pandas.concat" and name in names_in(parts):
                    return True
    return False


def _selects_by_key(loop: ast.AST, number: int) -> bool:
    """Whether a line of a loop has a selection such as `table[table.key == key]`."""
    headers = (node for node in ast.walk(loop) if isinstance(node, ast.For | ast.comprehension))
    keys = {name for node in headers for name in names_in(node.target)}
    for node in ast.walk(loop):
        match node:
            case ast.Subscript(table, ast.Compare(column, [ast.Eq()], [key])) if (
                node.lineno == number and names_in(table) == names_in(column)
            ):
                if keys.intersection(names_in(key)) and keys.isdisjoint(names_in(table)):
                    return True
    return False


def _distribution_calls(tree: SourceTree, hot_lines: list[Line]) -> SmallCalls | None:
    """Check for calls such as `stats.norm.cdf(x)` on single numbers."""
    lines, overhead_ns = [], 0
    for line in hot_lines:
        parts = [p for p in _parts([line], "scipy") if _DISTRIBUTION_CALL.fullmatch(p["name"])]
        if _is_fixed_cost(parts) and _may_repeat(tree, line["line"]):
            lines.append(line)
            overhead_ns += sum(part["ns"] for part in parts)
    return SmallCalls(lines[0]["line"], lines, overhead_ns, _DISTRIBUTION_ADVICE) if lines else None


def _may_repeat(tree: SourceTree, number: int) -> bool:
    """Whether a line is in a loop, a comprehension or a function."""
    statements = tree.statements_at(number)
    is_inside = any(isinstance(each, Function | ast.For | ast.While) for each in statements)
    return is_inside or any(map(_comprehensions, statements[-1:]))


def _small_tensors(file: HotFile, lines: list[Line]) -> SmallCalls | None:
    """Check a whole file, since `backward()` pays for the operators of other lines."""
    python_ns = sum(part.get("python_ns", 0) for part in _parts(lines, "torch"))
    bookkeeping_ns = native_ns(lines, "torch", _TORCH_OVERHEAD)
    overhead_ns = python_ns + bookkeeping_ns
    if not bookkeeping_ns or overhead_ns < _MIN_LIBRARY_SHARE * self_ns(lines):
        return None
    # The loop that calls the most operators is the one to change.
    by_loop: dict[int, int] = {}
    for line in lines:
        for loop in file.tree.loops_at(line["line"])[-1:]:
            forward_ns = native_ns([line], "torch", ["operator overhead"])
            by_loop[loop.lineno] = by_loop.get(loop.lineno, 0) + forward_ns
    number = max(by_loop, key=by_loop.__getitem__, default=lines[0]["line"])
    return SmallCalls(number, lines, overhead_ns, _TORCH_ADVICE)

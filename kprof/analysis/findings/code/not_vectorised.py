"""`not-vectorised`: a hot compiled loop ran scalar code, for reasons that a change would remove."""

import ast
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kprof.analysis.findings.code import loop_nests as nests
from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.loop_nests import LoopNest
from kprof.analysis.findings.code.syntax import Function, SourceTree, names_in
from kprof.analysis.lines.frames import Frame
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.schema import Finding, finding
from kprof.common.text import join_with_and, short_path
from kprof.common.units import duration

#: The obstacles that `remedy_for` can remove.
REMOVABLE = {Obstacle.ZERO_CHECK, Obstacle.SUM, Obstacle.SUM_IN_ARRAY, Obstacle.WRAPAROUND}
# A vector loop takes longer to enter and to leave, so a loop's overhead counts more than once.
_OVERHEAD_FACTOR = 2
_SPECIAL_VALUES = {"nan", "inf", "isnan", "isinf", "isfinite"}


class Remedy(NamedTuple):
    """What lets LLVM vectorise a loop. All but `code` are lists of phrases."""

    causes: list[str]
    changes: list[str]
    effects: list[str]  # on the results, as sentences
    code: str | None


def not_vectorised(code: HotCode, loops: Iterable[LoopNest]) -> Iterator[Finding]:
    """Yield a finding for each scalar loop that a change would make into faster, vector code."""
    for nest in loops:
        diagnosis = nest.diagnosis
        removable = REMOVABLE | ({Obstacle.STRIDE} if _iterated_arrays(nest) else set())
        if diagnosis.vector_bytes or not diagnosis.obstacles.keys() <= removable:
            continue
        gain = vector_gain(nest)
        saving_ns = code.saving_ns(nest.lines, gain * nest.cpu_ns)
        if gain < nests.MIN_GAIN or not saving_ns or not (remedy := remedy_for(code, nest)):
            continue
        changes = join_with_and(remedy.changes, comma=True)
        message = (
            f"{nest.description} took {duration(code.wall_ns(nest.lines, nest.cpu_ns))} in scalar "
            f"instructions, because {join_with_and(remedy.causes, comma=True)}. "
            f"{changes[0].upper()}{changes[1:]}. {' '.join(remedy.effects)}"
        )
        yield scalar_loop_finding(
            nest, message.strip(), saving_ns, remedy.code, changes_results=bool(remedy.effects)
        )


def scalar_loop_finding(
    nest: LoopNest,
    message: str,
    saving_ns: int,
    suggestion: str | None,
    *,
    changes_results: bool,
    line: int | None = None,
) -> Finding:
    """Return a `not-vectorised` finding about `nest`, at `line` or else at the loop's own."""
    return finding(
        "not-vectorised",
        "warning",
        nest.key.function,
        message,
        file=nest.key.file,
        line=nest.line if line is None else line,
        saving_ns=saving_ns,
        suggestion=suggestion,
        reasons=nest.diagnosis.reasons,
        remark=nest.diagnosis.remark,
        loop_ns=nest.cpu_ns,
        changes_results=changes_results,
    )


def vector_gain(nest: LoopNest) -> float:
    """Return the share of a scalar loop's time that vector code would save."""
    diagnosis = nest.diagnosis
    gain = min(diagnosis.vector_gain, 1 - diagnosis.memory_share)
    return gain * (1 - _OVERHEAD_FACTOR * diagnosis.overhead_share)


def remedy_for(code: HotCode, nest: LoopNest) -> Remedy | None:
    """Return what removes all of a loop's `REMOVABLE` obstacles, or None if nothing is known to."""
    obstacles = nest.diagnosis.obstacles
    loop = nest.loops[-1] if nest.loops else None
    if loop and nests.reads_own_output(loop):
        return None  # LLVM stops at the first obstacle, and this would be the next
    if nest.diagnosis.is_numbas and obstacles.keys() & REMOVABLE != {Obstacle.SUM}:
        return None  # of the options, numba passes only `fastmath` on to its own functions
    builder = _RemedyBuilder(code, nest)
    steps = {
        Obstacle.ZERO_CHECK: builder.drop_zero_checks,
        Obstacle.SUM: builder.allow_reordering,
        Obstacle.SUM_IN_ARRAY: builder.sum_in_variable,
        Obstacle.WRAPAROUND: builder.use_unsigned_indices,
    }
    if _iterated_arrays(nest):
        steps[Obstacle.STRIDE] = builder.iterate_by_index
    if not all(step(obstacles[each]) for each, step in steps.items() if each in obstacles):
        return None
    return builder.remedy()


class _RemedyBuilder:
    """Collects the changes to one loop. Each step returns whether it can remove its obstacle."""

    def __init__(self, code: HotCode, nest: LoopNest) -> None:
        self._code, self._nest = code, nest
        self._causes: dict[Obstacle, str] = {}
        self._changes: list[str] = []
        self._effects: list[str] = []
        self._options: dict[tuple[SourceTree, Function], dict[str, str]] = {}
        # The loop with the changes so far, and the statements to put around it.
        self._loop: ast.stmt | None = nest.loops[-1] if nest.loops else None
        self._before: list[str] = []
        self._after: list[str] = []

    def remedy(self) -> Remedy | None:
        changes, blocks = [], []
        for (tree, function), options in self._options.items():
            text = " and ".join(f"{name}={value}" for name, value in options.items())
            changes.append(f'compile "{function.name}" with {text}')
            if start := nests.with_options(tree, function, options):
                blocks.append(f"{start} ...")
        if self._loop and self._changes:
            loop = "\n".join([*self._before, ast.unparse(self._loop), *self._after])
            blocks.append(textwrap.indent(nests.shortened(loop), "    " if blocks else ""))
        changes += self._changes
        code = "\n".join(blocks) or None
        return Remedy(self._ordered_causes(), changes, self._effects, code) if changes else None

    def _ordered_causes(self) -> list[str]:
        """Return the causes in plain words, starting with the one that LLVM's remark names."""
        remarked = self._nest.diagnosis.remarked_obstacle
        return [self._causes[each] for each in sorted(self._causes, key=lambda x: x != remarked)]

    def drop_zero_checks(self, frames: Sequence[Frame]) -> bool:
        for owner in self._owners(frames):
            if not owner or _has_option(*owner, "error_model") is not False:
                return False
            self._options.setdefault(owner, {})["error_model"] = '"numpy"'
        where = self._where(frames)
        self._causes[Obstacle.ZERO_CHECK] = f"numba checks each division{where} for zero"
        self._effects.append("Dividing by zero then gives inf or nan.")
        # Without line tables, the division could be in any function that was inlined.
        tree, function = self._nest.tree, self._nest.function
        return bool(self._nest.key.line) or tree.functions.keys().isdisjoint(names_in(function))

    def allow_reordering(self, frames: Sequence[Frame]) -> bool:
        effect = "The sum's last digits can change"
        values = set()
        for owner in self._owners(frames):
            if not owner:
                return False
            has_fastmath = self._nest.diagnosis.has_fastmath or _has_option(*owner, "fastmath")
            if has_fastmath is not False:
                is_in_array = Obstacle.SUM_IN_ARRAY in self._nest.diagnosis.obstacles
                return bool(has_fastmath) and is_in_array
            # Full fastmath would remove a function's tests for nan and inf.
            is_finite = _SPECIAL_VALUES.isdisjoint(_identifiers(owner[1]))
            values.add(value := "True" if is_finite else '{"reassoc", "nsz"}')
            self._options.setdefault(owner, {})["fastmath"] = value
        if "True" in values:
            effect += ", and no value may be nan or inf"
        where = self._where(frames)
        self._causes[Obstacle.SUM] = f"its sum{where} may not be reordered"
        self._effects.append(f"{effect}.")
        return True

    def sum_in_variable(self, frames: Sequence[Frame]) -> bool:
        if not self._nest.loops or not self._loop:
            return False
        loop = self._nest.loops[-1]
        varying = nests.varying_names(loop)
        elements = dict.fromkeys(
            ast.unparse(node)
            for node in nests.element_accesses(loop.body)
            if isinstance(node.ctx, ast.Store) and varying.isdisjoint(names_in(node))
        )
        variables = {
            element: nests.unused_name(self._nest.function, f"total{number or ''}")
            for number, element in enumerate(elements, len(elements) > 1)
        }

        def to_variable(node: ast.AST) -> ast.AST | None:
            name = variables.get(ast.unparse(node)) if isinstance(node, ast.Subscript) else None
            return ast.Name(name) if name else None

        self._loop = nests.rewritten(self._loop, to_variable)
        self._before += [f"{name} = {element}" for element, name in variables.items()]
        self._after += [f"{element} = {name}" for element, name in variables.items()]
        self._causes[Obstacle.SUM_IN_ARRAY] = "each iteration stores its running total in an array"
        self._changes.append("keep the total in a local variable")
        return bool(variables)

    def use_unsigned_indices(self, frames: Sequence[Frame]) -> bool:
        if not self._nest.loops or not self._loop or _wraps_on_purpose(self._nest.loops[-1]):
            return False
        varying = nests.varying_names(self._nest.loops[-1])
        unsigned = ast.Name(self._nest.tree.spelling("numpy.uint64"))

        def cast(index: ast.expr) -> ast.expr:
            is_fixed = varying.isdisjoint(names_in(index)) or isinstance(index, ast.Slice)
            return index if is_fixed else ast.Call(unsigned, [index], [])

        def cast_indices(node: ast.AST) -> None:
            if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
                node.slice.elts = list(map(cast, node.slice.elts))
            elif isinstance(node, ast.Subscript):
                node.slice = cast(node.slice)

        before, self._loop = ast.unparse(self._loop), nests.rewritten(self._loop, cast_indices)
        self._causes[Obstacle.WRAPAROUND] = "numba checks each index for being negative"
        self._changes.append("make the indices unsigned")
        self._effects.append("No index may then be negative.")
        is_in_callee = any(frame.function != self._nest.key.function for frame in frames)
        return ast.unparse(self._loop) != before and not is_in_callee

    def iterate_by_index(self, frames: Sequence[Frame]) -> bool:
        assert isinstance(self._loop, ast.For)
        arrays, index = _iterated_arrays(self._nest), nests.unused_name(self._nest.function, "i")
        elements = [f"{variable} = {array}[{index}]" for variable, array in arrays.items()]
        start = f"for {index} in range(len({next(iter(arrays.values()))})): {'; '.join(elements)}"
        loop = ast.parse(start).body[0]
        assert isinstance(loop, ast.For)
        loop.body += self._loop.body
        self._loop = loop
        cause = "numba's iterator does not assume that the elements are adjacent"
        self._causes[Obstacle.STRIDE] = cause
        self._changes.append("loop over the indices")
        return True

    def _owners(self, frames: Sequence[Frame]) -> list[tuple[SourceTree, Function] | None]:
        return list(map(self._owner, frames)) or [(self._nest.tree, self._nest.function)]

    def _owner(self, frame: Frame) -> tuple[SourceTree, Function] | None:
        """Return the function whose options apply at `frame`, which may be an inlined callee."""
        tree = self._code.tree_of(frame.file) if frame.own else None
        function = tree and tree.function_at(frame.line or frame.first_line)
        if not tree or not function:
            return None
        # numba itself inlines these, and then compiles them with their caller's options.
        is_merged = "inline='always'" in ast.unparse(tree.jit_decorator(function) or ast.Pass())
        is_closure = not function.decorator_list and function in ast.walk(self._nest.function)
        return (
            (self._nest.tree, self._nest.function) if is_merged or is_closure else (tree, function)
        )

    def _where(self, frames: Sequence[Frame]) -> str:
        """Say where an obstacle is, if it is on one line other than the loop's."""
        frame = frames[0] if len(frames) == 1 else None
        if not frame or not frame.line or (frame.file, frame.line) == self._nest.key[:2]:
            return ""
        if frame.file == self._nest.key.file:
            return f" on line {frame.line}"
        return f" at {short_path(frame.file)}:{frame.line}"


def _iterated_arrays(nest: LoopNest) -> dict[str, str]:
    """For a loop such as `for x in a` over contiguous vectors, return each variable's array."""
    match nest.loops[-1:]:
        case [ast.For(target=ast.Name() as target, iter=ast.Name() as array)]:
            pairs: list[tuple[ast.expr, ast.expr]] = [(target, array)]
        case [
            ast.For(
                target=ast.Tuple(elts=targets), iter=ast.Call(func=ast.Name(id="zip")) as zipped
            )
        ]:
            pairs = list(zip(targets, zipped.args, strict=False))
        case _:
            return {}
    names = {x.id: a.id for x, a in pairs if isinstance(x, ast.Name) and isinstance(a, ast.Name)}
    parameters = {argument.arg for argument in nest.function.args.args}
    is_plain = len(names) == len(pairs) and parameters.issuperset(names.values())
    return names if is_plain and set(nest.diagnosis.layouts) == {(1, "C")} else {}


def _has_option(tree: SourceTree, function: Function, name: str) -> bool | None:
    """Whether a function is compiled with a value other than the default for an option.

    None means that it may be: its decorator hides its options, and the file mentions this one.
    """
    decorator = tree.jit_decorator(function)
    call = decorator if isinstance(decorator, ast.Call) else None
    is_numbas = decorator and tree.full_name(call.func if call else decorator).startswith("numba.")
    if not is_numbas or (call and any(keyword.arg is None for keyword in call.keywords)):
        return None if name in _identifiers(tree.module) else False
    values = [ast.unparse(each.value) for each in call.keywords if each.arg == name] if call else []
    return any(value not in ("False", "'python'") for value in values)


def _identifiers(root: ast.AST) -> set[object]:
    """Return the variables, attributes, keywords and strings in a node."""
    fields = ("id", "attr", "arg", "value")
    values = (getattr(node, field, None) for node in ast.walk(root) for field in fields)
    return {value for value in values if isinstance(value, str)}


def _wraps_on_purpose(loop: ast.For | ast.While) -> bool:
    """Whether a loop from 0 has an index such as `i - 1` or `-i`, which must become negative."""
    match loop:
        case ast.For(iter=ast.Call(args=[_] | [ast.Constant(value=0), *_])):
            pass
        case _:
            return False
    counters = set(names_in(loop.target))
    for node in ast.walk(ast.Module(loop.body, [])):
        match node:
            case ast.BinOp(left=ast.Name(id=name), op=ast.Sub()) if name in counters:
                return True
            case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id=name)) if name in counters:
                return True
    return False

"""`python-loop`: the interpreter, or tiny NumPy calls, take most of a numerical loop's time."""

import ast
import builtins
from collections.abc import Iterator
from typing import NamedTuple

from kprof.analysis.findings.code.hot_code import HotCode, HotFile, native_ns, self_ns
from kprof.analysis.findings.code.library_calls import small_calls
from kprof.analysis.findings.code.syntax import (
    Comprehension,
    Function,
    Loop,
    SourceTree,
    header,
    items_of,
    lines_of,
    names_in,
)
from kprof.analysis.schema import Finding, Line, finding
from kprof.common.text import join_with_and, location_text
from kprof.common.units import duration, percent

# In a loop over large arrays the interpreter has next to no time. Above this share, the arrays
# must be small, and so NumPy's time is mostly the fixed cost of its calls too.
_MIN_INTERPRETER_SHARE = 0.2
_NEARLY_ALL = 0.85
_SAVED_SHARE = 0.9  # compiled code still has to do the arithmetic
_NUMBA_IMPORT_NS = 250 * 10**6
_NUMBA_START_NS = 300 * 10**6  # at the first call, even of a function that is in the cache
_PER_CALL_WORK = (
    "scalar arithmetic",
    "ufunc call",
)  # NumPy's work that does not grow with an array
# NumPy's loops over the elements. Their time is real work, which compiled code has to do too.
_PER_ELEMENT_WORK = frozenset(
    {"absolute", "add", "cos", "divide", "exp", "log", "multiply", "negative", "power", "sin"}
    | {"sqrt", "square", "subtract", "tanh"}
)
_MIN_OVERHEAD_SHARE = 0.4  # of a loop's time

_NUMERIC_MODULES = ("math", "cmath", "random", "numpy")
_UNSUPPORTED = ("numpy.fft.", "numpy.ma.", "numpy.einsum", "numpy.load", "numpy.save", "numpy.pad")
_NUMERIC_BUILTINS = frozenset(
    {"abs", "bool", "complex", "divmod", "enumerate", "float", "int", "len", "max", "min", "pow"}
    | {"list", "print", "range", "round", "sorted", "sum", "zip"}
)
_NUMERIC_METHODS = frozenset(  # of arrays, lists and random generators
    {"all", "any", "append", "argmax", "argmin", "astype", "conjugate", "copy", "dot", "max"}
    | {"mean", "min", "prod", "ravel", "reshape", "std", "sum", "var"}
    | {"argsort", "clip", "cumsum", "fill", "flatten", "item", "pop", "sort", "transpose"}
    | {"exponential", "integers", "normal", "poisson", "random", "standard_normal", "uniform"}
)
_ARRAY_ATTRIBUTES = frozenset({"T", "dtype", "imag", "ndim", "real", "shape", "size"})
_NOT_NUMERIC_NODES = (
    *(ast.Await, ast.ClassDef, ast.Dict, ast.DictComp, ast.Global, ast.Import, ast.ImportFrom),
    *(ast.Lambda, ast.Nonlocal, ast.Set, ast.SetComp, ast.Try, ast.With, ast.Yield, ast.YieldFrom),
)
_ROW_ITERATORS = ("iterrows", "itertuples")
_ROW_INDEXERS = ("at", "iat", "iloc", "loc")


class _Candidate(NamedTuple):
    finding: Finding
    saving_ns: int
    numbers: set[int]  # of the lines that the change would speed up


def python_loops(code: HotCode) -> Iterator[Finding]:
    """Yield a finding for each slow Python loop that could be compiled or use whole arrays."""
    for file in code.files:
        candidates = [
            *filter(None, (_hidden_loop(code, file, line) for line in _hot_python_lines(file))),
            *_written_loops(code, file),
            *_small_calls(code, file),
        ]
        # A loop's lines include those of the functions that it calls, which may have loops of their
        # own. Each line's time is promised once, and a smaller change wins if it saves nearly all.
        candidates.sort(key=lambda each: (-each.saving_ns, each.finding["line"]))
        claimed: set[int] = set()
        for candidate in candidates:
            has_smaller = any(
                other.numbers < candidate.numbers
                and other.saving_ns >= _NEARLY_ALL * candidate.saving_ns
                for other in candidates
            )
            if not has_smaller and candidate.finding["data"]["hottest_line"] not in claimed:
                claimed |= candidate.numbers
                yield candidate.finding


def _hot_python_lines(file: HotFile) -> list[Line]:
    """Return the interpreted lines that have a hundredth of the file's time, with their callees."""
    min_ns = self_ns(file.lines) / 100
    return [line for line in file.lines if not line["compiled"] and line["total_ns"] >= min_ns]


def _written_loops(code: HotCode, file: HotFile) -> Iterator[_Candidate]:
    """Yield a candidate for each outermost loop or comprehension that can be made faster."""
    tree, seen = file.tree, set[Loop | Comprehension]()
    for line in _hot_python_lines(file):
        statements = tree.statements_at(line["line"])
        loops: list[Loop | Comprehension] = [*tree.loops_at(line["line"])]
        if statements and not isinstance(statements[-1], Loop | Function | ast.If | ast.With):
            loops += [node for node in ast.walk(statements[-1]) if isinstance(node, Comprehension)]
        for loop in loops:  # outermost first
            callees: list[Function] = []
            if _is_numeric(tree, loop, callees):
                if loop not in seen and (result := _compilable_loop(code, file, loop, callees)):
                    yield result
            elif _walks_rows(loop) and loop not in seen:
                advice = "pandas is slow for one row or cell at a time. " + _COLUMN_ADVICE
                if result := _library_loop(code, file, loop, loop.lineno, advice, "pandas"):
                    yield result
            else:
                continue
            seen.add(loop)
            break


def _small_calls(code: HotCode, file: HotFile) -> Iterator[_Candidate]:
    for number, lines, overhead_ns, advice in small_calls(file, _hot_python_lines(file)):
        if saving_ns := code.saving_ns(lines, overhead_ns):  # one large call leaves next to none
            message = f"{location_text(file.path, number)} took {duration(overhead_ns)}. {advice}"
            found = _finding(file, lines, number, message, saving_ns, None, overhead_ns)
            yield _Candidate(found, saving_ns, {line["line"] for line in lines})


_COLUMN_ADVICE = (
    "Compute with whole columns, and numpy.where for a condition. If each step needs the one "
    "before, loop over .to_numpy() under @numba.njit."
)


def _compilable_loop(
    code: HotCode, file: HotFile, loop: Loop | Comprehension, callees: list[Function]
) -> _Candidate | None:
    numbers = {number for node in (loop, *callees) for number in lines_of(node)}
    lines = [line for line in file.lines_in(numbers) if not line["compiled"]]
    interpreter_ns = _interpreter_ns(lines)
    if not lines or interpreter_ns < _MIN_INTERPRETER_SHARE * self_ns(lines):
        return None
    known = {*_PER_CALL_WORK, *_PER_ELEMENT_WORK}
    numpy_ns = native_ns(lines, "NumPy") - native_ns(lines, "NumPy", known)
    # Some of NumPy's other time may be real work on larger arrays, so count only so much of it.
    overhead_ns = interpreter_ns + min(numpy_ns, 2 * interpreter_ns)
    saving_ns = code.saving_ns(lines, _SAVED_SHARE * overhead_ns)
    if not saving_ns or overhead_ns < _MIN_OVERHEAD_SHARE * self_ns(lines):
        return None
    called = [name for node in (loop, *callees) for name in _called_names(file.tree, node)]
    has_numpy_calls = native_ns(lines, "NumPy") + native_ns(lines, "numpy") > overhead_ns / 4
    causes = ["the interpreter"]
    if has_numpy_calls:
        causes.append("NumPy's fixed cost for each call")
    if kernels := _compiled_callees(file.tree, called):
        causes.append(f"each call from Python to {' and '.join(kernels)}")
    cause = join_with_and(causes, comma=len(causes) > 2)
    how, suggestion = _compiled_form(file.tree, loop, callees)
    cautions = "There, integers wrap at 64 bits and globals are constants."
    if any(name.startswith(("random.", "numpy.random.")) for name in called):
        cautions += " numba has its own random state: seed it in compiled code."
    start_up_ns = 0 if _has_started_numba(code) else _NUMBA_START_NS
    if not file.tree.imports("numba"):
        start_up_ns += _NUMBA_IMPORT_NS if start_up_ns else 0
        suggestion = f"import numba\n{suggestion}"
    if any(name.startswith("numpy.linalg.") or name.endswith(".dot") for name in called):
        cautions += " numba needs SciPy for linear algebra."
    pays = code.is_worth_saving(saving_ns - start_up_ns)
    if start_up_ns and not pays:
        cautions += (
            f" Starting numba takes {duration(start_up_ns)}, so this pays only in a longer run."
        )
    message = (
        f"The loop at {location_text(file.path, loop.lineno)} spent {duration(overhead_ns)} "
        f"({percent(overhead_ns / self_ns(lines))} of its time) on {cause}. Write it with whole "
        f"arrays, or {how}. {cautions}"
    )
    net_ns = saving_ns - start_up_ns if pays else None
    found = _finding(file, lines, loop.lineno, message, net_ns, suggestion, overhead_ns)
    return _Candidate(found, saving_ns, numbers)


def _has_started_numba(code: HotCode) -> bool:
    """Whether the run compiled a function, or loaded one from the cache."""
    return any(row["kind"] == "compile" for row in code.summary["rows"]) or any(
        line["compiled"] for line in code.summary["lines"]
    )


def _compiled_callees(tree: SourceTree, called: list[str]) -> list[str]:
    """Return the quoted names of the file's compiled functions that are among `called`."""
    functions = (tree.functions.get(name) for name in dict.fromkeys(called))
    return [f'"{each.name}"' for each in functions if each and tree.jit_decorator(each)]


def _hidden_loop(code: HotCode, file: HotFile, line: Line) -> _Candidate | None:
    """Check for a library call that runs a Python function for each element or row."""
    tree, statements = file.tree, file.tree.statements_at(line["line"])
    if not statements or not isinstance(
        statements[-1], ast.Assign | ast.AugAssign | ast.Return | ast.Expr
    ):
        return None
    for call in ast.walk(statements[-1]):
        if not isinstance(call, ast.Call):
            continue
        axes = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg == "axis"]
        is_apply = isinstance(call.func, ast.Attribute) and call.func.attr == "apply"
        if is_apply and axes in (["1"], ["'columns'"]):
            advice, library = f"apply builds a Series for each row. {_COLUMN_ADVICE}", "pandas"
        elif tree.full_name(call.func) == "numpy.apply_along_axis":
            advice, library = _ALONG_AXIS_ADVICE, "numpy"
        elif _calls_vectorized(tree, call):
            advice, library = _VECTORIZE_ADVICE, "numpy"
        else:
            continue
        return _library_loop(code, file, statements[-1], statements[-1].lineno, advice, library)
    return None


_ALONG_AXIS_ADVICE = (
    "numpy.apply_along_axis is a Python loop. Give NumPy's functions the whole array and axis=, "
    "or loop over the rows in a function under @numba.njit."
)
_VECTORIZE_ADVICE = (
    "numpy.vectorize is a Python loop. Use numba.vectorize, which compiles the function, or whole "
    "arrays, with numpy.where for a condition."
)


def _calls_vectorized(tree: SourceTree, call: ast.Call) -> bool:
    """Whether a call is of a function that `numpy.vectorize` made in this file."""

    def is_vectorize(node: ast.expr) -> bool:
        function = node.func if isinstance(node, ast.Call) else node
        return tree.full_name(function) == "numpy.vectorize"

    if not isinstance(call.func, ast.Name):
        return isinstance(call.func, ast.Call) and is_vectorize(call.func)
    name = call.func.id
    decorators = tree.functions[name].decorator_list if name in tree.functions else []
    return any(map(is_vectorize, decorators)) or any(
        is_vectorize(node.value) and names_in(node, ast.Store) == [name]
        for node in tree.assignments
    )


def _library_loop(
    code: HotCode, file: HotFile, node: ast.stmt | ast.expr, number: int, advice: str, library: str
) -> _Candidate | None:
    """Return the finding for a loop that goes through `library`, whose whole time is overhead."""
    lines = [line for line in file.lines_in(lines_of(node)) if not line["compiled"]]
    if not lines:
        return None
    # The time of the function that is called for each element is in the lines' total time.
    total_ns = max(self_ns(lines), max(line["total_ns"] for line in lines))
    overhead_ns = _interpreter_ns(file.lines) + native_ns(file.lines, "pandas")
    if overhead_ns < _MIN_INTERPRETER_SHARE * total_ns:
        return None
    if library == "pandas" and not native_ns(file.lines, "pandas"):
        return None
    evidence = [line for line in file.lines if not line["compiled"]]
    if not (saving_ns := code.saving_ns(evidence, _SAVED_SHARE * total_ns)):
        return None
    message = f"{location_text(file.path, number)} took {duration(total_ns)}. {advice}"
    result = _finding(file, lines, number, message, saving_ns, None, total_ns)
    return _Candidate(result, saving_ns, set(lines_of(node)))


def _finding(
    file: HotFile,
    lines: list[Line],
    number: int,
    message: str,
    saving_ns: int | None,
    suggestion: str | None,
    overhead_ns: int,
) -> Finding:
    function = file.tree.function_at(number)
    return finding(
        "python-loop",
        "warning" if saving_ns else "info",
        function.name if function else "<module>",
        message,
        file=file.path,
        line=number,
        saving_ns=saving_ns,
        suggestion=suggestion,
        overhead_ns=overhead_ns,
        hottest_line=lines[0]["line"],
    )


def _interpreter_ns(lines: list[Line]) -> int:
    """Return the time that lines spent running Python code, or on NumPy's cost for each call."""
    in_libraries_ns = sum(part["ns"] for line in lines for part in line["native"])
    # A package's Python code has its import name as its library, where its C code has "NumPy".
    python_ns = sum(native_ns(lines, library) for library in ("Python", "numpy", "random"))
    calls_ns = native_ns(lines, "NumPy", _PER_CALL_WORK) + native_ns(lines, "numba", ["dispatcher"])
    return self_ns(lines) - in_libraries_ns + python_ns + calls_ns


def _is_numeric(tree: SourceTree, code: ast.AST, callees: list[Function]) -> bool:
    """Whether numba can probably compile some code. Adds the Python functions that it calls."""
    called = {node.func for node in ast.walk(code) if isinstance(node, ast.Call)}
    owners = {node.value for node in ast.walk(code) if isinstance(node, ast.Attribute)}
    for node in ast.walk(code):
        if isinstance(node, _NOT_NUMERIC_NODES):
            return False
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            if isinstance(node.slice.value, str):  # a dictionary or a table
                return False
        elif isinstance(node, ast.Attribute) and node not in called and node not in owners:
            if not _is_numeric_attribute(tree, node):
                return False
        elif isinstance(node, ast.Call) and not _is_numeric_call(tree, node.func, callees):
            return False
    return True


def _is_numeric_attribute(tree: SourceTree, node: ast.Attribute) -> bool:
    """An attribute of `self` can become an argument. Another object's may differ at each step."""
    return tree.is_imported(node) or node.attr in _ARRAY_ATTRIBUTES or names_in(node) == ["self"]


def _is_numeric_call(tree: SourceTree, function: ast.expr, callees: list[Function]) -> bool:
    name = tree.full_name(function)
    if tree.is_imported(function):
        return name.partition(".")[0] in _NUMERIC_MODULES and not name.startswith(_UNSUPPORTED)
    if isinstance(function, ast.Attribute):
        return function.attr in _NUMERIC_METHODS
    if not (callee := tree.functions.get(name)):
        return name in _NUMERIC_BUILTINS
    if callee in callees or tree.jit_decorator(callee):
        return True
    callees.append(callee)
    return not callee.decorator_list and _is_numeric(tree, _body_of(callee), callees)


def _body_of(function: Function) -> ast.Module:
    return ast.Module(function.body, [])


def _walks_rows(loop: Loop | Comprehension) -> bool:
    """Whether a loop reads a pandas table one row or cell at a time."""
    names = {node.attr for node in ast.walk(loop) if isinstance(node, ast.Attribute)}
    if not names.isdisjoint(_ROW_ITERATORS):
        return True
    if not isinstance(loop, ast.For) or not ast.unparse(loop.iter).startswith("range("):
        return False
    for node in ast.walk(loop):
        match node:
            case ast.Subscript(value=ast.Attribute(attr=indexer), slice=index):
                axes = items_of(index)
                if indexer in _ROW_INDEXERS and _is_cell_or_row(axes, ast.unparse(loop.target)):
                    return True
    return False


def _is_cell_or_row(axes: list[ast.expr], counter: str) -> bool:
    """Whether a counter picks a row or a cell. A whole column, as in `[:, i]`, may be large."""
    texts = list(map(ast.unparse, axes))
    return texts[:1] == [counter] or (counter in texts and not isinstance(axes[0], ast.Slice))


def _called_names(tree: SourceTree, code: ast.AST) -> list[str]:
    return [tree.full_name(node.func) for node in ast.walk(code) if isinstance(node, ast.Call)]


def _compiled_form(
    tree: SourceTree, loop: Loop | Comprehension, callees: list[Function]
) -> tuple[str, str]:
    """Return how to compile a loop and the functions that it calls, in words and as code."""
    decorator = f"@{tree.spelling('numba.njit')}(cache=True)"
    function, all_callees = tree.function_at(loop.lineno), list[Function]()
    is_plain = function in tree.functions.values() and function and not function.decorator_list
    if function and is_plain and _is_numeric(tree, _body_of(function), all_callees):
        how = "compile its function with numba"
        callees = [callee for callee in all_callees if callee is not function]
        own_code = f"{header(function)} ..."
    else:
        how = "move it into a function and compile that with numba"
        own_code = _as_function(tree, loop)
    if callees:
        how += ", along with those that it calls"
    definitions = [*(f"{header(callee)} ..." for callee in callees), own_code]
    return how, "\n".join(f"{decorator}\n{definition}" for definition in definitions)


def _as_function(tree: SourceTree, loop: Loop | Comprehension) -> str:
    """Return the outline of a function that has only this loop."""
    inputs = _inputs(tree, loop)
    definition = f"def loop({', '.join(inputs)}):"
    if not isinstance(loop, Loop):  # numba compiles list comprehensions, and no other kind
        return f"{definition}\n    return {ast.unparse(ast.ListComp(loop.elt, loop.generators))}"
    # The caller needs each variable that the loop sets and that is read again, later or next time.
    scope = tree.function_at(loop.lineno) or tree.module
    names = (node for node in ast.walk(scope) if isinstance(node, ast.Name))
    read_later = {name.id for name in names if name.lineno >= lines_of(loop).stop}
    outputs = ", ".join(
        name for name in names_in(loop, ast.Store) if name in {*inputs, *read_later}
    )
    result = f"\n    return {outputs}" if outputs else ""
    call = f"{outputs} = " if outputs else ""
    return f"{definition}\n    {header(loop)} ...{result}\n{call}loop({', '.join(inputs)})"


def _inputs(tree: SourceTree, loop: Loop | Comprehension) -> list[str]:
    """Return the variables that a loop reads before it sets them, and the attributes of `self`."""
    first_set: dict[str, tuple[int, int]] = {}  # the line and column after which each has a value
    for node in ast.walk(loop):
        if isinstance(node, ast.Assign | ast.For | ast.comprehension):
            position = (0, 0)
            if not isinstance(node, ast.comprehension):
                value = node.iter if isinstance(node, ast.For) else node.value
                position = (value.end_lineno or 0, value.end_col_offset or 0)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in names_in(target, ast.Store):
                    first_set[name] = min(position, first_set.get(name, position))
    inputs = []
    for node in sorted(ast.walk(loop), key=lambda node: getattr(node, "lineno", 0)):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=attribute):
                inputs.append(attribute)
            case ast.AugAssign(target=ast.Name(id=name)) | ast.Name(id=name, ctx=ast.Load()):
                is_global = name in tree.functions or hasattr(builtins, name) or name == "self"
                is_set = name in first_set and (node.lineno, node.col_offset) > first_set[name]
                if not (is_global or is_set or tree.is_imported(ast.Name(name))):
                    inputs.append(name)
    return list(dict.fromkeys(inputs))

"""`slow-math`: a line spends its time in a general function for which a cheap formula exists."""

import ast
import copy
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kprof.analysis.findings.code import loop_nests as nests
from kprof.analysis.findings.code.hot_code import HotCode, HotFile, native_ns, self_ns
from kprof.analysis.findings.code.loop_nests import LoopNest
from kprof.analysis.findings.code.not_vectorised import REMOVABLE, remedy_for
from kprof.analysis.findings.code.strided import best_change
from kprof.analysis.findings.code.syntax import (
    Function,
    SourceTree,
    header,
    names_in,
    only_definition,
)
from kprof.analysis.lines.frames import Frame
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.schema import Finding, Line, finding
from kprof.common.text import location_text
from kprof.common.units import duration, percent

_MIN_SHARE = 0.3  # of a statement's time
_MAX_OTHER_CALLS_SHARE = 0.03  # of a loop's time; more in libm means that it has another call
_MAX_EXPONENT = 16  # above this, the multiplications are too many to write out
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return, ast.If, ast.While)
_LAST_DIGITS = "The last digits can change."


class _Rewriter(ast.NodeTransformer):
    """Replaces the slow operations of one statement. Each subclass handles one kind."""

    functions: tuple[str, ...]  # the names that the sampler gives to the slow function
    advice: str
    #: The share of the slow function's time that the formula saves, in compiled code and in NumPy.
    #: In NumPy each operation of the formula is another pass over memory.
    saved_shares = (0.9, 0.7)

    def __init__(self, tree: SourceTree, statement: ast.stmt) -> None:
        self.tree = tree
        self.assignments: list[str] = []  # of the temporaries that the new statement needs
        self.changed = False
        self._function = tree.function_at(statement.lineno)
        self._taken_names = set(names_in(self._function or tree.module))
        self._is_conditional = False

    def formula(self, node: ast.expr) -> str | None:
        """Return the text to replace `node` with, or None to keep it."""
        raise NotImplementedError

    def visit(self, node: ast.AST) -> ast.AST:
        was_conditional = self._is_conditional
        self._is_conditional |= isinstance(node, _CONDITIONAL_NODES)
        self.generic_visit(node)
        text = self.formula(node) if isinstance(node, ast.expr) else None
        self._is_conditional = was_conditional
        if text is None:
            return node
        self.changed = True
        return ast.parse(text, mode="eval").body

    def named(self, node: ast.expr) -> tuple[str, str]:
        """Return how to write an operand the first time, and how to repeat it cheaply."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return ast.unparse(node), ast.unparse(node)
        name = next(
            f"t{n}" for n in range(len(self._taken_names) + 1) if f"t{n}" not in self._taken_names
        )
        self._taken_names.add(name)
        if self._is_conditional:  # it cannot be computed before the statement
            return f"({name} := {ast.unparse(node)})", name
        self.assignments.append(f"{name} = {ast.unparse(node)}")
        return name, name

    def call(self, name: str, argument: str) -> str:
        """Return a call of a NumPy function, which works for both arrays and numbers."""
        return f"{self.tree.spelling(f'numpy.{name}')}({argument})"

    def arguments(self, node: ast.expr, *names: str) -> list[ast.expr]:
        """Return the arguments if `node` calls one of these built-in, math or NumPy functions."""
        if isinstance(node, ast.Call) and not node.keywords:
            module, _, name = self.tree.full_name(node.func).rpartition(".")
            has_star = any(isinstance(argument, ast.Starred) for argument in node.args)
            if module in ("", "math", "numpy") and name in names and not has_star:
                return node.args
        return []

    def value_of(self, node: ast.expr, depth: int = 0) -> float | None:
        """Return the value of a constant expression, or of a variable that is assigned just one."""
        match node:
            case ast.Constant(value=int() | float() as value) if abs(value) < 1e300:
                return float(value)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                inner = self.value_of(operand, depth)
                return None if inner is None else -inner
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                first, second = self.value_of(left, depth), self.value_of(right, depth)
                if first is not None and second:
                    return float(_ARITHMETIC[type(op)](first, second))
            case ast.Name(id=name) if depth < 2:
                if definition := only_definition(self.tree, self._function, name):
                    return self.value_of(definition, depth + 1)
        return None


_CONDITIONAL_NODES = (
    *(ast.IfExp, ast.BoolOp, ast.Lambda, ast.While),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


class _Powers(_Rewriter):
    functions = ("pow", "powf", "power", "float_power")
    advice = f"This power has a cheaper form. {_LAST_DIGITS}"

    def formula(self, node: ast.expr) -> str | None:
        operands = self.arguments(node, "pow", "power", "float_power")
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
            operands = [node.left, node.right]
        if len(operands) != 2:
            return None
        base, exponent = operands
        base_value, value = self.value_of(base), self.value_of(exponent)
        if value is None:
            if self.tree.full_name(base) in ("numpy.e", "math.e"):
                return self.call("exp", ast.unparse(exponent))
            return self.call("exp2", ast.unparse(exponent)) if base_value == 2 else None
        # NumPy and numba already turn a literal square into a multiplication.
        is_square = (
            isinstance(exponent, ast.Constant) and value == 2 and isinstance(node, ast.BinOp)
        )
        if base_value is not None or is_square or not 0 < abs(value) <= _MAX_EXPONENT:
            return None
        whole, quarters = divmod(4 * abs(value), 4)
        if not quarters.is_integer() or value == 1:
            return None
        count = int(whole) + int(quarters).bit_count()
        first, again = self.named(base) if count > 1 else (f"({ast.unparse(base)})", "")
        operand = iter([first, *[again] * count])
        factors = [_by_squaring(operand, int(whole))] if whole else []
        if int(quarters) & 2:
            factors.append(self.call("sqrt", next(operand)))
        if int(quarters) & 1:
            factors.append(self.call("sqrt", self.call("sqrt", next(operand))))
        product = " * ".join(factors)
        return product if value > 0 else f"1.0 / ({product})"


def _by_squaring(operand: Iterator[str], exponent: int) -> str:
    """Return a whole power as products and squares. `operand` gives the text of each factor."""
    if exponent <= 3:
        return " * ".join(next(operand) for _ in range(exponent))
    square = f"({_by_squaring(operand, exponent // 2)}) ** 2"
    return f"{square} * {next(operand)}" if exponent % 2 else square


class _Magnitudes(_Rewriter):
    functions = ("hypot", "hypotf", "cabs", "cabsf")
    advice = (
        "hypot, or abs() of a complex number, guards against overflow. Add the squares yourself, "
        f"if the values are within 1e-150 to 1e150 (1e-18 to 1e18 for float32). {_LAST_DIGITS}"
    )

    def formula(self, node: ast.expr) -> str | None:
        if len(operands := self.arguments(node, "hypot")) == 2:
            squares = ["{} * {}".format(*self.named(operand)) for operand in operands]
            return self.call("sqrt", " + ".join(squares))
        if len(operands := self.arguments(node, "abs", "absolute")) == 1:
            first, again = self.named(operands[0])
            return self.call("sqrt", f"{first}.real ** 2 + {again}.imag ** 2")
        return None


class _Remainders(_Rewriter):
    functions = ("fmod", "fmodf")
    advice = (
        f"An exact remainder is slow: use the floor of the quotient. {_LAST_DIGITS} A result can "
        "then equal the divisor."
    )

    def visit(self, node: ast.AST) -> ast.AST:
        return node if isinstance(node, ast.Subscript) else super().visit(node)  # an index is whole

    def formula(self, node: ast.expr) -> str | None:
        operands = self.arguments(node, "mod", "remainder")
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            operands = [node.left, node.right]
        if len(operands) != 2 or ast.unparse(operands[0]).endswith(("'", '"')):  # or formats text
            return None
        value, value_again = self.named(operands[0])
        divisor = divisor_again = ast.unparse(operands[1])
        if not isinstance(operands[1], ast.Constant):
            divisor, divisor_again = self.named(operands[1])
        return f"{value} - {divisor} * {self.call('floor', f'{value_again} / {divisor_again}')}"


_REWRITERS: tuple[type[_Rewriter], ...] = (_Powers, _Magnitudes, _Remainders)


class _SlowStatement(NamedTuple):
    lines: list[Line]
    number: int  # of its first line
    function_ns: int  # in the slow function
    new_code: str


def slow_math(code: HotCode, loops: Sequence[LoopNest]) -> Iterator[Finding]:
    """Yield a finding for each function and kind of slow operation, if there is a cheaper form.

    A power with any other exponent has no cheaper form, so it gets no finding.
    """
    for file in code.files:
        for rewriter in _REWRITERS:
            by_function: dict[Function | None, list[_SlowStatement]] = {}
            for statement in _slow_statements(file, rewriter):
                by_function.setdefault(file.tree.function_at(statement.number), []).append(
                    statement
                )
            for statements in by_function.values():
                if result := _finding(code, file, rewriter, statements, loops):
                    yield result


def _slow_statements(file: HotFile, rewriter: type[_Rewriter]) -> Iterator[_SlowStatement]:
    """Yield the statements that one kind of slow operation dominates, slowest first."""
    by_statement: dict[ast.stmt, list[Line]] = {}
    for line in file.lines:
        if _time_in(rewriter.functions, [line]) and (
            found := file.tree.statements_at(line["line"])
        ):
            by_statement.setdefault(found[-1], []).append(line)
    for statement, lines in by_statement.items():
        function_ns = _time_in(rewriter.functions, lines)
        if function_ns < _MIN_SHARE * self_ns(lines) or not isinstance(statement, _STATEMENTS):
            continue
        transformer = rewriter(file.tree, statement)
        new_statement = transformer.visit(_copy_to_rewrite(statement))
        if transformer.changed:
            assert isinstance(new_statement, ast.stmt)
            new_code = "\n".join([*transformer.assignments, header(new_statement)])
            yield _SlowStatement(lines, statement.lineno, function_ns, new_code)


def _finding(
    code: HotCode,
    file: HotFile,
    rewriter: type[_Rewriter],
    statements: list[_SlowStatement],
    loops: Sequence[LoopNest],
) -> Finding | None:
    lines = [line for statement in statements for line in statement.lines]
    function_ns = sum(statement.function_ns for statement in statements)
    saved_share = rewriter.saved_shares[0 if lines[0]["compiled"] else 1]
    if not (saving_ns := code.saving_ns(lines, saved_share * function_ns)):
        return None
    slowest = max(statements, key=lambda statement: statement.function_ns)
    parts = (part for line in slowest.lines for part in line["native"])
    function = next(part for part in parts if part["name"] in rewriter.functions)
    place, suggestion = location_text(file.path, slowest.number), slowest.new_code
    if len(statements) > 1:
        place += f" and {len(statements) - 1} more of its function's lines"
        in_order = sorted(statements, key=lambda statement: statement.number)
        suggestion = "\n".join(f"{each.new_code}  # line {each.number}" for each in in_order)
    message = (
        f"{place} spent {duration(function_ns)} ({percent(function_ns / self_ns(lines))} of the "
        f"time there) in {function['library']}'s {function['name']}. {rewriter.advice}"
    )
    nest = next((each for each in loops if slowest.lines[0] in each.lines), None)
    if nest and (further := _vectorising_change(code, nest, statements)):
        advice, further_code = further
        message += f" {advice}"
        suggestion += f"\n# and for vector code:\n{further_code}" if further_code else ""
    return finding(
        "slow-math",
        "warning",
        lines[0]["function"],
        message,
        file=file.path,
        line=slowest.number,
        saving_ns=saving_ns,
        suggestion=suggestion,
        function=function["name"],
        function_ns=function_ns,
    )


def _vectorising_change(
    code: HotCode, nest: LoopNest, statements: list[_SlowStatement]
) -> tuple[str, str | None] | None:
    """Return what else a compiled loop needs to become vector code, in words and as code.

    That is known only if the new statements leave no call in the loop.
    """
    statements = [each for each in statements if each.lines[0] in nest.lines]
    obstacles = dict(nest.diagnosis.obstacles)
    obstacles.pop(Obstacle.CALL, None)
    other_calls_ns = native_ns(nest.lines, "libm") - sum(each.function_ns for each in statements)
    if not nest.loops or other_calls_ns > _MAX_OTHER_CALLS_SHARE * nest.cpu_ns:
        return None
    if not obstacles.keys() <= REMOVABLE | {Obstacle.STRIDE}:
        return None
    new_blocks = {}
    for each in statements:
        is_header = each.new_code.endswith(":")
        block = ast.parse(each.new_code + " ..." * is_header)
        if is_header or _calls_libm(block):
            return None
        new_blocks[each.number] = block
        function = nest.tree.function_at(each.number) or nest.function
        decorator = nest.tree.jit_decorator(function) or ast.Pass()
        if nests.has_division(block) and "error_model" not in ast.unparse(decorator):
            frame = Frame(
                function.name, nest.key.file, function.lineno, each.number, True, True, ""
            )
            obstacles[Obstacle.ZERO_CHECK] = [*obstacles.get(Obstacle.ZERO_CHECK, ()), frame]

    def to_new_block(node: ast.AST) -> ast.AST | None:
        return new_blocks.get(node.lineno) if isinstance(node, _STATEMENTS) else None

    loop = nests.rewritten(nest.loops[-1], to_new_block)
    assert isinstance(loop, ast.For | ast.While)
    nest = nest.after_change(obstacles, loop)
    if Obstacle.STRIDE in obstacles and (change := best_change(code, nest)):
        return f"{change.cause} {change.advice}", change.code
    if Obstacle.STRIDE not in obstacles and (remedy := remedy_for(code, nest)):
        return nests.further_advice(remedy.changes, remedy.effects), remedy.code
    return None


def _calls_libm(code: ast.AST) -> bool:
    """Whether new code still has an exponential, or a power other than a literal whole one."""
    for node in ast.walk(code):
        match node:
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int())):
                pass
            case ast.BinOp(op=ast.Pow()):
                return True
            case ast.Call(func=function) if ast.unparse(function).endswith(("exp", "exp2")):
                return True
    return False


def _time_in(functions: tuple[str, ...], lines: list[Line]) -> int:
    parts = (part for line in lines for part in line["native"])
    return sum(
        p["ns"]
        for p in parts
        if p["name"] in functions and p["library"] in ("libm", "NumPy", "numba")
    )


def _copy_to_rewrite(statement: ast.stmt) -> ast.stmt:
    """Return a copy of a statement without its body, and with `**=` and `%=` written out."""
    statement = copy.deepcopy(statement)
    if isinstance(statement, ast.If | ast.While):
        statement.body, statement.orelse = [ast.Pass()], []
    if isinstance(statement, ast.AugAssign) and isinstance(statement.op, ast.Pow | ast.Mod):
        value = ast.BinOp(statement.target, statement.op, statement.value)
        return ast.copy_location(ast.Assign([statement.target], value), statement)
    return statement

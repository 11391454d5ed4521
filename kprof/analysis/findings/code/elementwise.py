"""Rewriting a statement's array expression as a loop over its elements, which allocates nothing.

The trace has no types for a function's variables, so an operand counts as an array only if the
function's own text shows that. If one is mistaken for a number, numba refuses the new code. The
loop does not broadcast, so it has a comment that says which shapes it needs.
"""

import ast
import itertools

from kprof.analysis.findings.code import loop_nests as nests
from kprof.analysis.findings.code.syntax import Function, SourceTree, header, items_of, names_in

_UFUNCS = {f"numpy.{name}" for name in ("abs", "cos", "exp", "floor", "log", "rint", "sin", "sqrt")}
_UFUNCS |= {"abs", "numpy.maximum", "numpy.minimum", "numpy.square", "numpy.tanh"}
# A part of one of these may run many times or not at all, so it cannot move before its statement.
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension)


def as_loop(tree: SourceTree, statement: ast.stmt) -> str | None:
    """Return a loop that does a statement's work one element at a time, if one is known."""
    if not (function := tree.function_at(statement.lineno)):
        return None
    rewriter = _Rewriter(tree, function, statement)
    return rewriter.reduction() or rewriter.assignment()


def is_kept(scope: ast.AST, name: str) -> bool:
    """Whether code saves an array itself, as `previous = d` or `parts.append(d)` does."""
    for node in ast.walk(scope):
        match node:
            case ast.Assign([ast.Name() | ast.Attribute(), *_], value) | ast.Yield(value):
                saved = [value]
            case ast.Tuple(items, ast.Load()) | ast.List(items, ast.Load()):
                saved = list(items)
            case ast.Call(ast.Attribute(attr="append" | "insert"), items):
                saved = list(items)
            case _:
                continue
        if any(isinstance(each, ast.Name) and each.id == name for each in saved):
            return True
    return False


class _Rewriter:
    def __init__(self, tree: SourceTree, function: Function, statement: ast.stmt) -> None:
        self._tree, self._function, self._statement = tree, function, statement
        self._index = nests.unused_name(function, "m" if "k" in names_in(function) else "k")
        self._dimensions = _dimensions(function)
        self._arrays: list[ast.expr] = []  # the operands that `_element` has indexed

    def reduction(self) -> str | None:
        """Rewrite a statement with a sum or a norm, such as `r = np.sum((a[i] - a[j]) ** 2)`."""
        if not isinstance(self._statement, ast.Assign | ast.AugAssign | ast.Return):
            return None
        if any(isinstance(node, _CONDITIONAL) for node in ast.walk(self._statement)):
            return None
        total = nests.unused_name(self._function, "total")
        for call in ast.walk(self._statement):
            match call:
                case ast.Call(func=function, args=[operand], keywords=[]):
                    name = self._tree.full_name(function)
                case ast.Call(func=ast.Attribute(value=operand, attr="sum"), args=[], keywords=[]):
                    name = "numpy.sum"
                case _:
                    continue
            if name not in ("numpy.sum", "numpy.linalg.norm"):
                continue
            if not (term := self._element(operand)):
                return None
            result = ast.parse(total, mode="eval").body
            if name == "numpy.linalg.norm":
                size = ast.Call(ast.Name("abs"), [term], [])  # it may be complex
                term = ast.BinOp(size, ast.Pow(), ast.Constant(2))
                result = ast.Call(ast.Name(self._tree.spelling("numpy.sqrt")), [result], [])
            loop = self._loop(self._arrays[0], f"{total} += {ast.unparse(term)}")
            # numba gives the total a wider type if the terms need one, so integers stay exact.
            return f"{total} = 0\n{loop}\n{self._replaced(call, result)}"
        return None

    def assignment(self) -> str | None:
        """Rewrite a statement such as `d = a[i] - a[j]` or `force[i] += scale * d`."""
        match self._statement:
            case ast.Assign(targets=[target], value=value) | ast.AugAssign(target, _, value):
                pass
            case _:
                return None
        if not isinstance(value, ast.BinOp | ast.UnaryOp | ast.Call):
            return None
        stored, element = self._indexed(target), self._element(value)
        if not stored or not element or self._reads_other_elements(stored, element):
            return None
        if isinstance(target, ast.Name) and self._dimensions.get(target.id, 0) > 1:
            return None
        if isinstance(self._statement, ast.AugAssign):
            body = ast.unparse(ast.AugAssign(stored, self._statement.op, element))
        else:
            body = f"{ast.unparse(stored)} = {ast.unparse(element)}"
        loop = self._loop(target, body)
        if not (isinstance(self._statement, ast.Assign) and isinstance(target, ast.Name)):
            return loop
        if target.id in names_in(value):
            return None  # writing in place would change an array that others may still use
        if not (place := self._place_for_buffer(target.id)):
            return None
        return (
            f"{target.id} = {self._tree.spelling('numpy.empty')}(LENGTH, DTYPE)  # {place}\n{loop}"
        )

    def _place_for_buffer(self, name: str) -> str | None:
        """Say where to make the array that replaces each new `name`, or None if one cannot."""
        if not (loops := self._tree.loops_at(self._statement.lineno)):
            return "in the caller, once in each thread"
        stores = [
            node
            for node in ast.walk(loops[0])
            if isinstance(node, ast.Assign) and name in names_in(node, ast.Store)
        ]
        if len(stores) > 1 or is_kept(loops[0], name):
            return None
        # Threads must not share it, so it stays inside every parallel loop.
        serial = list(itertools.takewhile(lambda each: not self._tree.is_prange(each), loops[::-1]))
        return f"before the loop at line {serial[-1].lineno}" if serial else None

    def _reads_other_elements(self, stored: ast.Subscript, element: ast.expr) -> bool:
        """Whether a step could read what an earlier one wrote, as in `a[i] -= a[i, j] * a[j]`."""
        aliases = _aliases(self._function, names_in(self._statement)[0])

        def axis_of(node: ast.Subscript) -> tuple[str, list[bool]]:
            is_index = [ast.unparse(each) == self._index for each in items_of(node.slice)]
            return ast.unparse(node.value), is_index

        return any(
            isinstance(node, ast.Subscript)
            and _array_name(node) in aliases
            and axis_of(node) != axis_of(stored)
            for node in (*ast.walk(stored.slice), *ast.walk(element))
        )

    def _loop(self, array: ast.expr, body: str) -> str:
        start = f"for {self._index} in range(len({ast.unparse(array)})):"
        return f"{start}  # for 1-D arrays of one length\n    {body}"

    def _replaced(self, old: ast.AST, new: ast.expr) -> str:
        text = ast.unparse(old)

        def replace(node: ast.AST) -> ast.AST | None:
            return new if isinstance(node, ast.Call) and ast.unparse(node) == text else None

        return header(nests.rewritten(self._statement, replace))

    def _element(self, value: ast.expr) -> ast.expr | None:
        """Return one element of an expression, or None unless it is element-wise over arrays."""
        operands = self._operands(value)
        if operands is None:
            return None
        self._arrays = [each for each in operands if self._is_array(each)]
        parts = [each for each in operands if not isinstance(each, ast.Constant)]
        bases = {ast.unparse(each.value) for each in parts if isinstance(each, ast.Subscript)}
        is_one_array = len(bases) == 1 and all(isinstance(each, ast.Subscript) for each in parts)
        if is_one_array and not self._arrays:
            self._arrays = parts  # one of them is an array, and they have the same shape
        elements = {ast.unparse(each): self._indexed(each) for each in self._arrays}
        if not elements or not all(elements.values()):
            return None

        def to_element(node: ast.expr) -> ast.expr:
            if indexed := elements.get(ast.unparse(node)):
                return indexed
            match node:
                case ast.BinOp(left, op, right):
                    return ast.BinOp(to_element(left), op, to_element(right))
                case ast.UnaryOp(op, operand):
                    return ast.UnaryOp(op, to_element(operand))
                case ast.Call(function, arguments):
                    return ast.Call(function, list(map(to_element, arguments)), [])
            return node

        return to_element(value)

    def _operands(self, node: ast.expr) -> list[ast.expr] | None:
        """Return the operands of an element-wise expression, or None if it is another kind."""
        match node:
            case ast.Name() | ast.Constant() | ast.Subscript(value=ast.Name()):
                return [node]
            case ast.BinOp(left, op, right) if not isinstance(op, ast.MatMult):
                children = [left, right]
            case ast.UnaryOp(operand=operand):
                children = [operand]
            case ast.Call(function, arguments, []) if self._tree.full_name(function) in _UFUNCS:
                children = arguments
            case _:
                return None
        groups = list(map(self._operands, children))
        return None if None in groups else [each for group in groups for each in group or ()]

    def _is_array(self, operand: ast.expr) -> bool:
        if isinstance(operand, ast.Name):
            return operand.id in self._dimensions
        if not isinstance(operand, ast.Subscript):
            return False
        array, indices = nests.indices_of(operand)
        has_slice = any(isinstance(each, ast.Slice) for each in indices)
        return has_slice or len(indices) < self._dimensions.get(array, 0)

    def _indexed(self, array: ast.expr) -> ast.Subscript | None:
        """Return an array's element at the loop's index, or None unless that is one plain axis."""
        index = ast.Name(self._index)
        if isinstance(array, ast.Name):
            return ast.Subscript(array, index)
        if not isinstance(array, ast.Subscript):
            return None
        items = items_of(array.slice)
        slices = [each for each in items if isinstance(each, ast.Slice)]
        if any(ast.unparse(each).endswith(("None", "...", "newaxis")) for each in items):
            return None
        if not slices:
            items.append(index)
        elif list(map(ast.unparse, slices)) == [":"]:
            items[items.index(slices[0])] = index
        else:
            return None
        return ast.Subscript(array.value, ast.Tuple(items) if len(items) > 1 else index)


def _array_name(node: ast.expr) -> str | None:
    """Return the variable that an expression such as `a[i].T` may be a view of."""
    match node:
        case ast.Name(name):
            return name
        case ast.Subscript(owner) | ast.Attribute(owner):
            return _array_name(owner)
        case ast.Call(ast.Attribute(owner, "reshape" | "ravel" | "transpose" | "view")):
            return _array_name(owner)
    return None


def _aliases(function: Function, name: str) -> set[str]:
    """Return the variables that may share memory with one, through statements like `row = a[i]`."""
    links = [
        {target.id, source}
        for node in ast.walk(function)
        if isinstance(node, ast.Assign)
        for targets in node.targets
        for target, value in zip(items_of(targets), items_of(node.value), strict=False)
        if isinstance(target, ast.Name) and (source := _array_name(value))
    ]
    aliases = {name}
    while new := [link for link in links if len(link - aliases) == 1 and link & aliases]:
        aliases.update(*new)
    return aliases


def _dimensions(function: Function) -> dict[str, int]:
    """Return the least number of dimensions of each variable that a function uses as an array."""
    dimensions: dict[str, int] = {}
    for node in ast.walk(function):
        match node:
            case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(int(axis))):
                count = axis + 1
            case ast.Subscript(ast.Name(name), index):
                count = len(items_of(index))
            case ast.Call(ast.Name("len"), [ast.Name(name)]):
                count = 1
            case _:
                continue
        dimensions[name] = max(count, dimensions.get(name, 0))
    return dimensions

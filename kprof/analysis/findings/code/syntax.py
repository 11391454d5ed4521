"""Questions about a saved source file's syntax: which statement, loop and function a line is in.

The source is only parsed, and never run. It is untrusted, so a file may have no tree at all.
"""

import ast
import functools
import warnings
from collections.abc import Collection, Iterator
from typing import TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Loop: TypeAlias = ast.For | ast.While
Comprehension: TypeAlias = ast.ListComp | ast.GeneratorExp

JIT_DECORATORS = ("jit", "njit")

# Deeper trees are left alone, so that the code that walks them can be recursive.
_MAX_DEPTH = 100


class SourceTree:
    """The syntax tree of one file."""

    def __init__(self, module: ast.Module) -> None:
        self.module = module
        #: The functions at the top level of the file, by name.
        self.functions = {node.name: node for node in module.body if isinstance(node, Function)}
        self._imports: dict[str, str] = {}  # the full name of each imported name
        #: Every assignment statement in the file.
        self.assignments: list[ast.Assign] = []
        for node in ast.walk(module):
            if isinstance(node, ast.Assign):
                self.assignments.append(node)
            elif isinstance(node, ast.Import):
                self._imports |= {each.asname or each.name: each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module:
                for each in node.names:
                    self._imports[each.asname or each.name] = f"{node.module}.{each.name}"

    def statements_at(self, line: int) -> list[ast.stmt]:
        """Return the statements that contain a line, outermost first."""
        statements: list[ast.stmt] = []
        node: ast.AST = self.module
        while inner := [each for each in _inner_blocks(node) if line in lines_of(each)]:
            node = inner[0]
            if isinstance(node, ast.stmt):
                statements.append(node)
        return statements

    def function_at(self, line: int) -> Function | None:
        """Return the innermost function that contains a line, or None at the top level."""
        statements = reversed(self.statements_at(line))
        return next((each for each in statements if isinstance(each, Function)), None)

    def loops_at(self, line: int) -> list[Loop]:
        """Return the loops around a line within its own function, outermost first."""
        loops: list[Loop] = []
        for statement in self.statements_at(line):
            if isinstance(statement, Function):
                loops.clear()
            elif isinstance(statement, Loop):
                loops.append(statement)
        return loops

    def full_name(self, node: ast.expr) -> str:
        """Return a dotted name with its import spelled out, as in "numpy.sqrt", or else ""."""
        if isinstance(node, ast.Name):
            return self._imports.get(node.id, node.id)
        if isinstance(node, ast.Attribute) and (owner := self.full_name(node.value)):
            return f"{owner}.{node.attr}"
        return ""

    def is_imported(self, node: ast.expr) -> bool:
        """Whether a dotted name starts with something that the file imports."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in self._imports

    def imports(self, package: str) -> bool:
        """Whether the file imports a package, or anything from it."""
        return any(name.partition(".")[0] == package for name in self._imports.values())

    def spelling(self, full_name: str) -> str:
        """Return how to write a name such as "numpy.sqrt" in this file."""
        local_names = {full: local for local, full in self._imports.items()}
        module, _, name = full_name.rpartition(".")
        return local_names.get(full_name) or f"{local_names.get(module, module)}.{name}"

    def is_prange(self, loop: Loop) -> bool:
        """Whether a loop is over numba's `prange`."""
        iterable = loop.iter if isinstance(loop, ast.For) else None
        return isinstance(iterable, ast.Call) and self.full_name(iterable.func).endswith("prange")

    def jit_decorator(
        self, function: Function, names: Collection[str] = JIT_DECORATORS
    ) -> ast.expr | None:
        """Return a function's decorator, with any arguments, if it has one of numba's `names`."""
        for decorator in function.decorator_list:
            name = self.full_name(decorator.func if isinstance(decorator, ast.Call) else decorator)
            if name.rpartition(".")[2] in names and not name.startswith(("jax", "numpy.")):
                return decorator
        return None


@functools.lru_cache(maxsize=16)  # the live viewer asks again at each refresh
def parse(text: str) -> SourceTree | None:
    """Return the tree of a file's text, or None if it is not Python that can be analysed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
            ast.unparse(module)  # suggestions are made with this, which refuses some trees
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    level: list[ast.AST] = [module]
    for _ in range(_MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return None if level else SourceTree(module)


def lines_of(node: ast.stmt | ast.expr | ast.ExceptHandler) -> range:
    """Return the numbers of a node's lines. Those of a function include its decorators."""
    decorators = getattr(node, "decorator_list", [])
    return range((decorators[0] if decorators else node).lineno, (node.end_lineno or 0) + 1)


def own_expressions(statement: ast.stmt) -> list[ast.expr]:
    """Return a statement's expressions, without those of the statements inside it."""
    return [node for node in ast.iter_child_nodes(statement) if isinstance(node, ast.expr)]


def names_in(node: ast.AST, context: type[ast.expr_context] = ast.expr_context) -> list[str]:
    """Return the variables in a node, in source order. `context` can be ast.Load or ast.Store."""
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    names.sort(key=lambda name: (name.lineno, name.col_offset))
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, context)))


def header(statement: ast.stmt) -> str:
    """Return a statement's text. For one that has a body, that is its line that ends in a colon."""
    lines = ast.unparse(statement).splitlines()
    return next(line for line in lines if not line.startswith("@"))


def only_definition(tree: SourceTree, function: Function | None, name: str) -> ast.expr | None:
    """Return what is assigned to a variable, if it is assigned once and is not an argument."""
    if function and any(
        isinstance(node, ast.arg) and node.arg == name for node in ast.walk(function)
    ):
        return None
    is_local = function and name in names_in(function, ast.Store)
    nodes = list(ast.walk(function if function and is_local else tree.module))
    stores = [
        n
        for n in nodes
        if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store)
    ]
    for node in nodes if len(stores) == 1 else ():
        if isinstance(node, ast.Assign) and node.targets == stores:
            return node.value
    return None


def _inner_blocks(node: ast.AST) -> Iterator[ast.stmt | ast.ExceptHandler]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.match_case):
            yield from child.body
        elif isinstance(child, ast.stmt | ast.ExceptHandler):
            yield child


def items_of(node: ast.expr) -> list[ast.expr]:
    """Return the items of a tuple, or any other expression as the only item."""
    return list(node.elts) if isinstance(node, ast.Tuple) else [node]

"""Finds what a variable in numba's IR holds, as far as that is known before type inference."""

from collections.abc import Iterable
from itertools import chain
from types import ModuleType
from typing import Any

from numba.core import ir

_UNKNOWN = object()
_MAX_ATTRIBUTE_DEPTH = 8  # in a chain such as `package.module.function`


def is_call(value: Any) -> bool:
    return isinstance(value, ir.Expr) and value.op == "call"


def definition_of(func_ir: Any, variable: Any) -> Any:
    """Return the expression that defines a variable, following copies. None unless it is unique."""
    definitions = {}
    pending = [variable.name]
    seen = {variable.name}
    while pending:
        for value in func_ir._definitions.get(pending.pop(), ()):
            if not isinstance(value, ir.Var):
                definitions[id(value)] = value
            elif value.name not in seen:
                seen.add(value.name)
                pending.append(value.name)
    # An inner function can assign to a cell variable, and its statements are not in this IR yet.
    is_shared = not seen.isdisjoint(func_ir.func_id.code.co_cellvars)
    return definitions.popitem()[1] if len(definitions) == 1 and not is_shared else None


def value_of(func_ir: Any, variable: Any, depth: int = 0) -> Any:
    """Return the constant, global or module member that a variable holds, or `_UNKNOWN`.

    No user code is run.
    """
    definition = definition_of(func_ir, variable)
    if isinstance(definition, ir.Const | ir.Global | ir.FreeVar):
        return definition.value
    if (
        isinstance(definition, ir.Expr)
        and definition.op == "getattr"
        and depth < _MAX_ATTRIBUTE_DEPTH
    ):
        owner = value_of(func_ir, definition.value, depth + 1)
        if type(owner) is ModuleType:
            return vars(owner).get(definition.attr, _UNKNOWN)
    return _UNKNOWN


def erase_unused(func_ir: Any, expressions: Iterable[Any]) -> None:
    """Replace with None each of `expressions` whose value no statement needs."""
    candidates = set(map(id, expressions))
    # Assignments that are needed only if their variable is: the candidates, and plain copies.
    optional: dict[str, list[Any]] = {}
    needed = []
    for statement in chain.from_iterable(block.body for block in func_ir.blocks.values()):
        value = statement.value if isinstance(statement, ir.Assign) else None
        if isinstance(value, ir.Var) or id(value) in candidates:
            optional.setdefault(statement.target.name, []).append(statement)
        else:
            needed.append(statement)
    while needed:
        for variable in needed.pop().list_vars():
            needed += optional.pop(variable.name, [])
    for statement in chain.from_iterable(optional.values()):
        if id(statement.value) in candidates:
            statement.value = ir.Const(None, statement.loc)

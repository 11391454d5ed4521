"""What a variable in numba's IR holds, as far as that is known before typing."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from numba.core import ir

_UNKNOWN = object()


def is_call(value: Any) -> bool:
    return isinstance(value, ir.Expr) and value.op == "call"


def definition_of(func_ir: Any, variable: Any) -> Any:
    """Return the one expression that a variable can hold, through any copies, or None."""
    found, names, seen = {}, [variable.name], {variable.name}
    while names:
        for value in func_ir._definitions.get(names.pop(), ()):
            if not isinstance(value, ir.Var):
                found[id(value)] = value
            elif value.name not in seen:
                seen.add(value.name)
                names.append(value.name)
    # An inner function can assign to a cell, and its statements are not here yet.
    is_shared = not seen.isdisjoint(func_ir.func_id.code.co_cellvars)
    return found.popitem()[1] if len(found) == 1 and not is_shared else None


def value_of(func_ir: Any, variable: Any, depth: int = 0) -> Any:
    """Return a constant, a global, or a member of a module, without running any code."""
    definition = definition_of(func_ir, variable)
    if isinstance(definition, ir.Const | ir.Global | ir.FreeVar):
        return definition.value
    if isinstance(definition, ir.Expr) and definition.op == "getattr" and depth < 8:
        owner = value_of(func_ir, definition.value, depth + 1)
        if type(owner) is ModuleType:
            return vars(owner).get(definition.attr, _UNKNOWN)
    return _UNKNOWN


def erase_unused(func_ir: Any, expressions: Iterable[Any]) -> None:
    """Replace with None each of `expressions` whose value no statement needs."""
    candidates = set(map(id, expressions))
    optional: dict[str, list[Any]] = {}  # the candidates, and copies, by the variable assigned
    needed = []
    for statement in (each for block in func_ir.blocks.values() for each in block.body):
        value = statement.value if isinstance(statement, ir.Assign) else None
        if isinstance(value, ir.Var) or id(value) in candidates:
            optional.setdefault(statement.target.name, []).append(statement)
        else:
            needed.append(statement)
    while needed:
        for variable in needed.pop().list_vars():
            needed += optional.pop(variable.name, [])
    for statement in (each for unused in optional.values() for each in unused):
        if id(statement.value) in candidates:
            statement.value = ir.Const(None, statement.loc)

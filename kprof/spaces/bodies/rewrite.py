"""Compiling a body and its helpers, each with the data that it needs as its first arguments."""

import builtins
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from kprof.spaces.bodies.assembly import NULL_COMES_FIRST, Op
from kprof.spaces.bodies.captures import Captures, Unit, Use


class Target(NamedTuple):
    """What differs between the host and a device."""

    #: Takes a function, its own options for numba, its annotation, and whether it is the body.
    jit: Callable[[Any, dict[str, Any], Any, bool], Any]
    #: Takes a constant, and how many arguments it is called with. Returns what to use for it.
    stand_in: Callable[[Any, int | None], Any]


def build(captures: Captures, target: Target) -> Any:
    """Return the body as a lazily compiled function of `captures.data`, then of its own."""
    units = list(_reachable(captures.root, set()))
    needs = {
        unit: sorted(
            {use.data for each in _reachable(unit, set()) for use in each.uses if use.data},
            key=list(captures.data).index,
        )
        for unit in units
    }
    scope: dict[str, Any] = {"__builtins__": builtins}
    helpers: dict[Unit, str] = {}

    def load(use: Use) -> list[Op]:
        if use.data:
            pushed = [Op("PUSH_NULL")] * any(op.pushes_self for op in use.ops)
            value = [Op("LOAD_FAST", 0, f"_kprof_{use.data}")]
            return pushed + value if NULL_COMES_FIRST else value + pushed
        name = helpers.get(use.helper) if use.helper else None
        if name is None:
            name = use.text  # numba's errors show it
            constant = target.stand_in(use.constant, use.calls[0].arg if use.calls else None)
            while name in scope and (use.helper or scope[name] is not constant):
                name += "'"
            scope[name] = constant
        if use.helper:
            helpers[use.helper], scope[name] = name, use.helper
        extra = needs[use.helper] if use.helper else []
        loads = [Op("LOAD_FAST", 0, f"_kprof_{variable}") for variable in extra]
        return [Op("LOAD_GLOBAL", any(op.pushes_self for op in use.ops), name), *loads]

    compiled = {}
    for unit in units:
        code = _rewritten(unit, [f"_kprof_{variable}" for variable in needs[unit]], load)
        cells = tuple(CellType(None) for _ in code.co_freevars)
        function = FunctionType(code, scope, None, unit.defaults or None, cells)
        vars(FunctionType)["__module__"].__set__(function, None)  # marks it as generated
        compiled[unit] = target.jit(function, unit.options, unit.annotation, unit is captures.root)
    scope.update({name: compiled[unit] for unit, name in helpers.items()})
    return compiled[captures.root]


def files_of(captures: Captures) -> set[str]:
    return {unit.listing.code.co_filename for unit in _reachable(captures.root, set())}


def first_raise(captures: Captures) -> tuple[str, int] | None:
    """Return the file and line of a `raise` or an `assert` in the body or its helpers."""
    for unit in _reachable(captures.root, set()):
        for op in unit.listing.ops:
            if op.name == "RAISE_VARARGS":
                return unit.listing.code.co_filename, op.line
    return None


def _reachable(unit: Unit, seen: set[Unit]) -> Iterator[Unit]:
    """Yield a function and each helper that it reaches."""
    if unit not in seen:
        seen.add(unit)
        yield unit
        for use in _uses(unit):
            if use.helper:
                yield from _reachable(use.helper, seen)


def _uses(unit: Unit) -> list[Use]:
    return unit.uses + [use for inner in unit.inner.values() for use in _uses(inner)]


def _rewritten(unit: Unit, extra: list[str] | None, load: Callable[[Use], list[Op]]) -> CodeType:
    """`extra` names the new parameters. It is None for inner code, whose parameters stay."""
    listing = unit.listing.copy()
    code, places = listing.code, {op: at for at, op in enumerate(unit.listing.ops)}
    groups = [[op] for op in listing.ops]
    room = 0
    for use in unit.uses:
        first, *more = (replace(op, line=use.ops[0].line) for op in load(use))
        start, end = places[use.ops[0]], places[use.ops[-1]]
        for op in listing.ops[start : end + 1]:
            op.name, op.arg = "NOP", 0
        groups[start][0].name, groups[start][0].arg = first.name, first.arg
        groups[start][0].value = first.value
        # A helper's extra arguments go after the slot for `self`, wherever that is filled.
        late = use.helper and not NULL_COMES_FIRST and listing.ops[end + 1].name == "PUSH_NULL"
        groups[end + 1 if late else start] += more
        for call in use.calls:
            listing.ops[places[call]].arg += len(more)
        room += len(more)

    constants = list(code.co_consts)
    for index, inner in unit.inner.items():
        constants[index] = _rewritten(inner, None, load)
    changes: dict[str, Any] = {
        "co_consts": tuple(constants),
        "co_stacksize": code.co_stacksize + room,
    }
    if extra is not None:
        starred = bool(code.co_flags & inspect.CO_VARARGS)
        rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :][:starred]
        names = tuple(dict.fromkeys([*extra, *unit.parameters, *rest, *code.co_varnames]))
        changes |= {
            "co_varnames": names,
            "co_nlocals": len(names),
            "co_argcount": len(extra) + len(unit.parameters),
            "co_posonlyargcount": 0,
            "co_kwonlyargcount": 0,
        }
    return listing.assemble([op for group in groups for op in group], **changes)

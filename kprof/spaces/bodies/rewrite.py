"""Rewrites a body and its helpers, so that each takes its captured data as its first arguments."""

import builtins
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from kprof.spaces.bodies.bytecode import NULL_COMES_FIRST, Instruction
from kprof.spaces.bodies.captures import Captures, FunctionInfo, Use


class CompileTarget(NamedTuple):
    """How to compile functions for the host, or for a device."""

    #: Compiles a function. Its other arguments are the function's own options for numba, its
    #: annotation, and whether it is the body.
    jit: Callable[[Any, dict[str, Any], Any, bool], Any]
    #: Returns what to use in place of a constant. Its second argument is the number of arguments
    #: with which the constant is called, or None.
    substitute: Callable[[Any, int | None], Any]


def build(
    captures: Captures, target: CompileTarget, fastmath: bool | frozenset[str] = False
) -> Any:
    """Return the rewritten body, which numba compiles at its first use.

    It takes the values of `captures.data`, and then its original arguments. `fastmath` applies to
    each function that does not set that option itself.
    """
    infos = list(_reachable(captures.root, set()))
    # The data that each function needs, for itself or to pass on to its helpers.
    needed_data = {
        info: sorted(
            {use.data for reached in _reachable(info, set()) for use in reached.uses if use.data},
            key=list(captures.data).index,
        )
        for info in infos
    }
    scope: dict[str, Any] = {"__builtins__": builtins}
    helpers: dict[FunctionInfo, str] = {}

    def load(use: Use) -> list[Instruction]:
        """Return the instructions that replace a use. For a helper they also load its data."""
        if use.data:
            null = [Instruction("PUSH_NULL")] if any(op.pushes_self for op in use.ops) else []
            value = [Instruction("LOAD_FAST", 0, f"_kprof_{use.data}")]
            return null + value if NULL_COMES_FIRST else value + null
        name = helpers.get(use.helper) if use.helper else None
        if name is None:
            name = use.text  # keep the user's name for it, which numba's errors show
            constant = target.substitute(use.constant, use.calls[0].arg if use.calls else None)
            while name in scope and (use.helper or scope[name] is not constant):
                name += "'"
            scope[name] = constant
        if use.helper:
            helpers[use.helper] = name
            scope[name] = use.helper  # reserves the name until the helper is compiled
        extra = needed_data[use.helper] if use.helper else []
        loads = [Instruction("LOAD_FAST", 0, f"_kprof_{variable}") for variable in extra]
        return [Instruction("LOAD_GLOBAL", any(op.pushes_self for op in use.ops), name), *loads]

    shared_options: dict[str, Any] = {}
    if fastmath:
        shared_options["fastmath"] = True if fastmath is True else set(fastmath)
    compiled = {}
    for info in infos:
        code = _rewritten(info, [f"_kprof_{variable}" for variable in needed_data[info]], load)
        cells = tuple(CellType(None) for _ in code.co_freevars)
        function = FunctionType(code, scope, None, info.defaults or None, cells)
        vars(FunctionType)["__module__"].__set__(function, None)  # marks it as generated
        options = shared_options | info.options
        compiled[info] = target.jit(function, options, info.annotation, info is captures.root)
    scope.update({name: compiled[info] for info, name in helpers.items()})
    return compiled[captures.root]


def files_of(captures: Captures) -> set[str]:
    """Return the source files of the body and its helpers."""
    return {info.listing.code.co_filename for info in _reachable(captures.root, set())}


def first_raise(captures: Captures) -> tuple[str, int] | None:
    """Return the file and line of a `raise` or an `assert` in the body or its helpers, or None."""
    for info in _reachable(captures.root, set()):
        for op in info.listing.ops:
            if op.name == "RAISE_VARARGS":
                return info.listing.code.co_filename, op.line
    return None


def _reachable(info: FunctionInfo, seen: set[FunctionInfo]) -> Iterator[FunctionInfo]:
    """Yield a function, and each helper that it calls directly or indirectly."""
    if info not in seen:
        seen.add(info)
        yield info
        for use in _uses(info):
            if use.helper:
                yield from _reachable(use.helper, seen)


def _uses(info: FunctionInfo) -> list[Use]:
    """Return the uses in a function and in its nested functions."""
    return info.uses + [use for inner in info.inner.values() for use in _uses(inner)]


def _rewritten(
    info: FunctionInfo, extra: list[str] | None, load: Callable[[Use], list[Instruction]]
) -> CodeType:
    """Return a function's code, with each use replaced by `load(use)`.

    `extra` names the new parameters. It is None for a nested function, whose parameters do not
    change.
    """
    listing = info.listing.copy()
    code = listing.code
    positions = {op: index for index, op in enumerate(info.listing.ops)}
    groups = [[op] for op in listing.ops]  # each instruction, with any that are inserted after it
    extra_stack = 0
    for use in info.uses:
        first, *inserted = (replace(op, line=use.ops[0].line) for op in load(use))
        start, end = positions[use.ops[0]], positions[use.ops[-1]]
        for op in listing.ops[start : end + 1]:
            op.name, op.arg = "NOP", 0
        # Overwrite the first instruction in place, since a jump may refer to it.
        replaced = listing.ops[start]
        replaced.name, replaced.arg, replaced.value = first.name, first.arg, first.value
        # A helper's extra arguments go after the slot for `self`, wherever that is filled.
        null_follows = (
            use.helper and not NULL_COMES_FIRST and listing.ops[end + 1].name == "PUSH_NULL"
        )
        groups[end + 1 if null_follows else start] += inserted
        for call in use.calls:
            listing.ops[positions[call]].arg += len(inserted)
        extra_stack += len(inserted)

    constants = list(code.co_consts)
    for index, inner in info.inner.items():
        constants[index] = _rewritten(inner, None, load)
    changes: dict[str, Any] = {
        "co_consts": tuple(constants),
        "co_stacksize": code.co_stacksize + extra_stack,
    }
    if extra is not None:
        star_args = []
        if code.co_flags & inspect.CO_VARARGS:
            star_args.append(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        names = tuple(dict.fromkeys([*extra, *info.parameters, *star_args, *code.co_varnames]))
        changes |= {
            "co_varnames": names,
            "co_nlocals": len(names),
            "co_argcount": len(extra) + len(info.parameters),
            "co_posonlyargcount": 0,
            "co_kwonlyargcount": 0,
        }
    return listing.assemble([op for group in groups for op in group], **changes)

"""Finding what a body and its helpers capture."""

import enum
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import numpy as np

from kprof.spaces.bodies import values
from kprof.spaces.bodies.assembly import Listing, Op, calls_of, keywords_of
from kprof.spaces.bodies.binding import Call, bind
from kprof.spaces.bodies.reader import Found, Reader
from kprof.spaces.errors import Unsupported
from kprof.spaces.view import View

_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW")
_TYPED_BY_NUMBA = (str, bytes, enum.Enum, enum.EnumType, np.dtype, np.ufunc, type(None))


@dataclass(eq=False)
class Use:
    """Instructions that load one captured value: data, a helper, or else a constant."""

    ops: list[Op]
    text: str
    data: str | None = None
    helper: "Unit | None" = None
    calls: list[Op] = field(default_factory=list)
    constant: Any = None


@dataclass(eq=False)
class Unit:
    """A function to rewrite. It holds none of the user's data."""

    listing: Listing
    parameters: list[str] = field(default_factory=list)  # those that its callers give
    defaults: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    annotation: Any = None
    uses: list[Use] = field(default_factory=list)
    inner: dict[int, "Unit"] = field(default_factory=dict)  # by index among its constants


class Captures:
    """What `body` captures when called with `count` arguments.

    Data is passed at each launch, except where it is `fixed`: compiled in, and compared instead.
    That is for code whose calls are out of sight, and with `literal` for every integer.
    """

    def __init__(self, body: Any, count: int, literal: bool = False) -> None:
        self.count = count
        self.data: dict[str, str] = {}  # the user's words for each variable that is passed
        self.passes_integers = False
        self._literal = literal
        self._reader = Reader()
        self._seen: dict[tuple[Any, ...], tuple[Unit, str]] = {}
        self.root = self._function(Found("body", body, "it"), Call(count, ()))
        code = self.root.listing.code
        if code.co_flags & (
            inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        ):
            raise Unsupported("it must be a plain function, with no yield or await")
        self.read, self.inlined = self._reader.finish(self.data)
        del self._reader, self._seen

    def _function(self, found: Found, call: Call | None) -> Unit:
        value = found.value
        parts = (value.__func__, value.__self__) if inspect.ismethod(value) else (value,)
        key = (*map(id, parts), call)
        if key in self._seen:
            self._reader.require("{it} == {other}", found, other=self._seen[key][1])
            return self._seen[key][0]
        plain = self._reader.unwrap(found)
        code = plain.function.value.__code__
        unit = Unit(Listing(code), options=plain.options, annotation=plain.annotation)
        self._seen[key] = (unit, found.variable)
        unit.parameters, defaults, bound = bind(self._reader, plain, call)
        unit.defaults = tuple(self._constant(each, code.co_firstlineno, code) for each in defaults)

        ops = unit.listing.ops
        start = next(at for at, op in enumerate(ops) if op.name == "RESUME") + 1
        changed = {op.value for op in ops if op.name.startswith(("STORE_FAST", "DELETE_FAST"))}
        for name in sorted(bound.keys() & {*changed, *code.co_cellvars}):  # these stay variables
            store = "STORE_DEREF" if name in code.co_cellvars else "STORE_FAST"
            line, alias = code.co_firstlineno, f"{name}.0"
            ops[start:start] = [Op("LOAD_FAST", 0, alias, line), Op(store, 0, name, line)]
            bound[alias] = bound.pop(name)
        self._scan(unit, plain.function, code.co_freevars, bound, fixed=call is None)
        return unit

    def _scan(
        self, unit: Unit, function: Found, free: Sequence[str], bound: dict[str, Found], fixed: bool
    ) -> None:
        code, ops = unit.listing.code, unit.listing.ops
        for index, op in enumerate(ops):
            is_free = op.name.endswith("_DEREF") and op.value in free
            try:
                if op.name in _LOADS and op.value in bound:
                    found = bound[op.value]
                elif op.name == "LOAD_GLOBAL" or (is_free and op.name == "LOAD_DEREF"):
                    found = self._variable(function, op.value, is_free)
                elif is_free or op.name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                    raise Unsupported(
                        f"it assigns to the outer variable {op.value!r}. Write to an array, or "
                        "return the value to parallel_reduce"
                    )
                else:
                    continue
                unit.uses.append(self._use(unit, index, found, fixed))
            except Unsupported as error:
                raise error.at(code.co_filename, op.line) from None
        for index, inner in enumerate(code.co_consts):
            if isinstance(inner, CodeType):
                unit.inner[index] = Unit(Listing(inner))
                shared = [name for name in free if name in inner.co_freevars]
                self._scan(unit.inner[index], function, shared, {}, fixed=True)

    def _variable(self, function: Found, name: str, is_free: bool) -> Found:
        if is_free:
            place = function.value.__code__.co_freevars.index(name)
            path = f".__closure__[{place}].cell_contents"
        elif name in function.value.__globals__:
            path = f".__globals__[{name!r}]"
        else:
            self._reader.require("{known} not in {it}.__globals__", function, name)
            path = f".__builtins__[{name!r}]"
        try:
            if path.startswith(".__builtins__"):
                return Found("", function.value.__builtins__[name], name)
            return self._reader.member(function, path, name)
        except (KeyError, ValueError):
            raise Unsupported(f"the name {name!r} is not defined") from None

    def _use(self, unit: Unit, index: int, found: Found, fixed: bool) -> Use:
        ops, end = unit.listing.ops, index + 1
        while (step := _next_step(ops[end : end + 2], found.value)) is not None:
            self._reader.require("type({it}) is {known}", found, type(found.value))
            try:
                found, end = self._reader.member(found, step[0]), end + step[1]
            except (AttributeError, LookupError):
                raise Unsupported(f"{found.text}{step[0]} does not exist") from None
        use, value = Use(ops[index:end], found.text), found.value
        fixed_number = self._literal and values.holds_integers(value)
        if values.is_data(value) and not (values.is_scalar(value) and (fixed or fixed_number)):
            if not fixed:
                self._reader.require_data(found)
                self.passes_integers |= values.holds_integers(value)
                self.data[found.variable] = found.text
                use.data = found.variable
                return use
        elif values.is_helper(value):
            use.calls = [] if fixed else calls_of(ops, end - 1)
            call = None
            if use.calls:
                keywords = keywords_of(unit.listing, use.calls[0])
                call = Call(use.calls[0].arg - len(keywords), keywords)
            use.helper = self._function(found, call)
            return use
        use.calls = calls_of(ops, end - 1) if callable(value) else []
        use.constant = self._constant(found, ops[index].line, unit.listing.code)
        return use

    def _constant(self, found: Found, line: int, code: CodeType) -> Any:
        if problem := values.why_not_constant(found.value, found.text):
            raise Unsupported(problem).at(code.co_filename, line)
        if found.variable:
            self._reader.require("{it} is {known} or is_same({it}, {known})", found, found.value)
        return found.value


def _next_step(ops: list[Op], owner: Any) -> tuple[str, int] | None:
    """Return the lookup in `owner` that comes next, if Python is to do it, and its length."""
    if not ops or ops[0].is_target:
        return None
    first = ops[0]
    if first.name in ("LOAD_ATTR", "LOAD_METHOD"):
        if values.is_library(owner):
            is_ufunc = isinstance(vars(owner).get(first.value), np.ufunc)
            follow = is_ufunc or owner.__name__.startswith("kprof")  # targets replace these
        elif values.is_data(owner):
            follow = isinstance(owner, View) and first.value == "array"
        else:
            follow = not isinstance(owner, _TYPED_BY_NUMBA)
        return (f".{first.value}", 1) if follow else None
    indexing = len(ops) > 1 and not ops[1].is_target and ops[1].is_subscript
    constant = first.name in ("LOAD_CONST", "LOAD_SMALL_INT") and type(first.value) in (int, str)
    if indexing and constant and isinstance(owner, dict | list | tuple):
        return None if values.is_data(owner) else (f"[{first.value!r}]", 2)
    return None

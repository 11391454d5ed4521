"""Finds what a body and its helpers capture, by reading their bytecode.

A captured value is one of three things. Data (arrays and numbers) is passed to the kernel at each
launch. A helper is a function of the user's, which is rewritten like the body. Anything else is a
constant, which is compiled in.
"""

import enum
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import numpy as np

from kprof.spaces.bodies import values
from kprof.spaces.bodies.binding import Call, bind
from kprof.spaces.bodies.bytecode import Instruction, Listing, calls_of, keywords_of
from kprof.spaces.bodies.reader import Captured, ReaderBuilder
from kprof.spaces.errors import Unsupported
from kprof.spaces.view import View

_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW")
# numba handles the attributes of these itself.
_TYPED_BY_NUMBA = (str, bytes, enum.Enum, enum.EnumType, np.dtype, np.ufunc, type(None))


@dataclass(eq=False)
class Use:
    """A run of instructions that loads one captured value, such as `self.field`.

    It has `data` or `helper` set, or else the value is `constant`.
    """

    ops: list[Instruction]
    text: str  # what the user's code calls the value
    data: str | None = None  # the reader's variable for the value
    helper: "FunctionInfo | None" = None
    calls: list[Instruction] = field(default_factory=list)  # the instructions that call the value
    constant: Any = None


@dataclass(eq=False)
class FunctionInfo:
    """The body, a helper, or a function nested in one of them. It holds none of the user's data."""

    listing: Listing
    parameters: list[str] = field(default_factory=list)  # those that its callers pass
    defaults: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    annotation: Any = None
    uses: list[Use] = field(default_factory=list)
    # Its nested functions and comprehensions, by the index of their code in `co_consts`.
    inner: dict[int, "FunctionInfo"] = field(default_factory=dict)


class Captures:
    """What `body` captures when it is called with `argument_count` arguments.

    `read(body)` returns the captured data for a launch, and `reader_source` has the same code for a
    shortcut to inline.

    Extra arguments can be added only to calls that are visible in the bytecode. In other functions,
    numbers are `fixed`: compiled in as constants, and compared at each launch. With `literal`,
    every integer is fixed.
    """

    def __init__(self, body: Any, argument_count: int, literal: bool = False) -> None:
        self.argument_count = argument_count
        # For each of the reader's variables that is passed, what the user's code calls it.
        self.data: dict[str, str] = {}
        self.passes_integers = False
        self._literal = literal
        self._reader = ReaderBuilder()
        self._seen: dict[tuple[Any, ...], tuple[FunctionInfo, str]] = {}
        self.root = self._analyse_function(Captured("body", body, "it"), Call(argument_count, ()))
        code = self.root.listing.code
        if code.co_flags & (
            inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        ):
            raise Unsupported("it must be a plain function, with no yield or await")
        self.read, self.reader_source = self._reader.finish(self.data)
        del self._reader, self._seen

    def _analyse_function(self, captured: Captured, call: Call | None) -> FunctionInfo:
        """Analyse the body or a helper. `call` is None if the calls of it are not visible."""
        value = captured.value
        identity = (value.__func__, value.__self__) if inspect.ismethod(value) else (value,)
        key = (*map(id, identity), call)
        if key in self._seen:
            self._reader.require("{it} == {other}", captured, other=self._seen[key][1])
            return self._seen[key][0]
        unwrapped = self._reader.unwrap(captured)
        code = unwrapped.function.value.__code__
        info = FunctionInfo(
            Listing(code), options=unwrapped.options, annotation=unwrapped.annotation
        )
        self._seen[key] = (info, captured.variable)
        info.parameters, defaults, bound = bind(self._reader, unwrapped, call)
        info.defaults = tuple(
            self._constant(default, code.co_firstlineno, code) for default in defaults
        )

        ops = info.listing.ops
        start = next(index for index, op in enumerate(ops) if op.name == "RESUME") + 1
        changed = {op.value for op in ops if op.name.startswith(("STORE_FAST", "DELETE_FAST"))}
        # A bound parameter that is reassigned, or shared with a nested function, must stay a
        # variable. Initialise it from an alias, and treat the alias as the captured value.
        for name in sorted(bound.keys() & {*changed, *code.co_cellvars}):
            store = "STORE_DEREF" if name in code.co_cellvars else "STORE_FAST"
            line = code.co_firstlineno
            alias = f"{name}.0"
            ops[start:start] = [
                Instruction("LOAD_FAST", 0, alias, line),
                Instruction(store, 0, name, line),
            ]
            bound[alias] = bound.pop(name)
        self._scan(info, unwrapped.function, code.co_freevars, bound, fixed=call is None)
        return info

    def _scan(
        self,
        info: FunctionInfo,
        function: Captured,
        free: Sequence[str],
        bound: dict[str, Captured],
        fixed: bool,
    ) -> None:
        """Add a Use for each captured value that `info` or its nested functions load.

        `free` names the closure variables of `function` that `info` can see. `bound` has the values
        of the parameters that the caller does not pass.
        """
        code, ops = info.listing.code, info.listing.ops
        for index, op in enumerate(ops):
            is_free = op.name.endswith("_DEREF") and op.value in free
            try:
                if op.name in _LOADS and op.value in bound:
                    captured = bound[op.value]
                elif op.name == "LOAD_GLOBAL" or (is_free and op.name == "LOAD_DEREF"):
                    captured = self._look_up(function, op.value, is_free)
                elif is_free or op.name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                    raise Unsupported(
                        f"it assigns to the outer variable {op.value!r}. Write to an array, or "
                        "return the value to parallel_reduce"
                    )
                else:
                    continue
                info.uses.append(self._classify(info, index, captured, fixed))
            except Unsupported as error:
                raise error.at(code.co_filename, op.line) from None
        for index, inner in enumerate(code.co_consts):
            if isinstance(inner, CodeType):
                info.inner[index] = FunctionInfo(Listing(inner))
                shared = [name for name in free if name in inner.co_freevars]
                self._scan(info.inner[index], function, shared, {}, fixed=True)

    def _look_up(self, function: Captured, name: str, is_free: bool) -> Captured:
        """Look up a closure variable, a global or a builtin of `function`."""
        if is_free:
            index = function.value.__code__.co_freevars.index(name)
            path = f".__closure__[{index}].cell_contents"
        elif name in function.value.__globals__:
            path = f".__globals__[{name!r}]"
        else:
            self._reader.require("{known} not in {it}.__globals__", function, name)
            path = f".__builtins__[{name!r}]"
        try:
            if path.startswith(".__builtins__"):
                return Captured("", function.value.__builtins__[name], name)
            return self._reader.member(function, path, name)
        except (KeyError, ValueError):
            raise Unsupported(f"the name {name!r} is not defined") from None

    def _classify(self, info: FunctionInfo, index: int, captured: Captured, fixed: bool) -> Use:
        """Follow the lookups after the load at `index`, and classify the value that they reach."""
        ops = info.listing.ops
        end = index + 1
        while (lookup := _next_lookup(ops[end : end + 2], captured.value)) is not None:
            self._reader.require("type({it}) is {known}", captured, type(captured.value))
            path, length = lookup
            try:
                captured = self._reader.member(captured, path)
            except (AttributeError, LookupError):
                raise Unsupported(f"{captured.text}{path} does not exist") from None
            end += length
        use = Use(ops[index:end], captured.text)
        value = captured.value
        fixed_number = self._literal and values.holds_integers(value)
        if values.is_data(value) and not (values.is_scalar(value) and (fixed or fixed_number)):
            if not fixed:
                self._reader.require_data(captured)
                self.passes_integers |= values.holds_integers(value)
                self.data[captured.variable] = captured.text
                use.data = captured.variable
                return use
        elif values.is_helper(value):
            use.calls = [] if fixed else calls_of(ops, end - 1)
            call = None
            if use.calls:
                keywords = keywords_of(info.listing, use.calls[0])
                call = Call(use.calls[0].arg - len(keywords), keywords)
            use.helper = self._analyse_function(captured, call)
            return use
        use.calls = calls_of(ops, end - 1) if callable(value) else []
        use.constant = self._constant(captured, ops[index].line, info.listing.code)
        return use

    def _constant(self, captured: Captured, line: int, code: CodeType) -> Any:
        """Return a value to compile in, and add a check that it stays the same."""
        if problem := values.why_not_constant(captured.value, captured.text):
            raise Unsupported(problem).at(code.co_filename, line)
        if captured.variable:
            self._reader.require(
                "{it} is {known} or is_same({it}, {known})", captured, captured.value
            )
        return captured.value


def _next_lookup(ops: list[Instruction], owner: Any) -> tuple[str, int] | None:
    """Return the lookup in `owner` that `ops` begin with, and how many instructions it takes.

    Return None if there is none, or if it should be left to compiled code.
    """
    if not ops or ops[0].is_target:
        return None
    first = ops[0]
    if first.name in ("LOAD_ATTR", "LOAD_METHOD"):
        if values.is_library(owner):
            is_ufunc = isinstance(vars(owner).get(first.value), np.ufunc)
            is_rounding = owner.__name__ == "math" and first.value in ("ceil", "floor", "trunc")
            # The back ends substitute their own versions of these, and of kprof's functions.
            follow = is_ufunc or is_rounding or owner.__name__.startswith("kprof")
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

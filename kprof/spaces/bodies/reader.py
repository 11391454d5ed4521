"""Writing the function that reads a body's captures at each launch, and checks the rest."""

import functools
import inspect
from collections.abc import Callable, Collection
from types import MethodType
from typing import Any, NamedTuple

from kprof.core.wrapping import annotated_parts
from kprof.spaces.bodies import values

_DATA_TYPES = "DATA_TYPES"
_KEPT_OPTIONS = ("fastmath", "boundscheck", "error_model", "locals")

#: Returns the data to pass. Returns None, or raises, if the body has changed in any other way.
Read = Callable[[Any], tuple[Any, ...] | None]


class Found(NamedTuple):
    """A value, with the reader's variable for it, and the user's words for it."""

    variable: str
    value: Any
    text: str


class Unwrapped(NamedTuple):
    """A plain function, and what its wrappers add."""

    function: Found
    first: list[Found]  # arguments that are already bound
    named: dict[str, Found]
    options: dict[str, Any]
    annotation: Any


class Inlined(NamedTuple):
    """The reader's statements, for code that has `body` and tests the data's types itself."""

    lines: list[str]  # they return CHANGED
    variables: list[str]
    scope: dict[str, Any]


class Reader:
    """Each value is reached from the body, so the finished function holds none of the data."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._found: dict[str, Found] = {}
        self._scope: dict[str, Any] = {
            _DATA_TYPES: values.DATA_TYPES,
            "CHANGED": None,
            "is_data": values.is_data,
            "is_same": values.is_same,
        }

    def member(self, owner: Found, path: str, text: str | None = None) -> Found:
        """Follow `path`, such as `.shape` or `['key']`, now and at each launch."""
        source = owner.variable + path
        if source not in self._found:
            value = eval(f"owner{path}", {"owner": owner.value})
            self._found[source] = Found(f"v{len(self._found)}", value, text or owner.text + path)
            self._lines[f"{self._found[source].variable} = {source}"] = None
        return self._found[source]

    def require(self, test: str, found: Found, known: Any = None, **more: str) -> None:
        """Add a test, in which `{it}` is the found value and `{known}` is `known`."""
        self._scope[name := f"known{id(known)}"] = known
        test = test.format(it=found.variable, known=name, **more)
        self._lines[f"if not ({test}): return CHANGED"] = None

    def unwrap(self, found: Found) -> Unwrapped:
        first: list[Found] = []
        named: dict[str, Found] = {}
        options, annotation = {}, None
        while True:
            value = found.value
            self.require("type({it}) is {known}", found, type(value))
            if parts := annotated_parts(value):
                annotation, path = parts[0], ".__wrapped__"
            elif isinstance(value, MethodType):
                first.insert(0, self.member(found, ".__self__", "self"))
                path = ".__func__"
            elif isinstance(value, functools.partial):
                count, words = shape = (len(value.args), tuple(value.keywords))
                self.require("(len({it}.args), tuple({it}.keywords)) == {known}", found, shape)
                first[:0] = [self.member(found, f".args[{at}]") for at in range(count)]
                named = {w: self.member(found, f".keywords[{w!r}]", w) for w in words} | named
                path = ".func"
            elif values.is_jitted(value):
                given = {
                    "locals": vars(value).get("locals"),
                    **vars(value).get("targetoptions", {}),
                }
                options = {name: given[name] for name in _KEPT_OPTIONS if given.get(name)}
                path = ".py_func"
            elif not inspect.isfunction(value):  # an object with __call__
                path = ".__call__"
            else:
                self.require("{it}.__code__ is {known}", found, value.__code__)
                return Unwrapped(found, first, named, options, annotation)
            found = self.member(found, path, found.text)

    def require_data(self, found: Found) -> None:
        self.require(f"type({{it}}) in {_DATA_TYPES} or is_data({{it}})", found)

    def finish(self, variables: Collection[str]) -> tuple[Read, Inlined]:
        lines = [*self._lines, f"return ({''.join(f'{name}, ' for name in variables)})"]
        exec("def read(body):\n    " + "\n    ".join(lines), self._scope)
        untyped = [line for line in self._lines if f" in {_DATA_TYPES} or " not in line]
        return self._scope.pop("read"), Inlined(untyped, list(variables), self._scope)

"""Generates the function that reads a body's captured data at each launch.

That function also checks that everything which was compiled in, such as helpers and constants, is
still the same.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from types import MethodType
from typing import Any, NamedTuple

from kprof.core.wrapping import annotated_parts
from kprof.spaces.bodies import values

_DATA_TYPES = "DATA_TYPES"
_KEPT_OPTIONS = ("fastmath", "boundscheck", "error_model", "locals")

#: Takes the body, and returns its captured data. Returns None, or raises, if anything that was
#: compiled in has changed.
Read = Callable[[Any], tuple[Any, ...] | None]


class Captured(NamedTuple):
    """A value that is reached from the body.

    `variable` is its name in the generated code. `text` is what the user's code calls it, for
    errors.
    """

    variable: str
    value: Any
    text: str


class Unwrapped(NamedTuple):
    """A plain function, and what its wrappers (partial, method, jit and annotation) add to it."""

    function: Captured
    bound_args: list[Captured]  # positional arguments that are already bound
    bound_keywords: dict[str, Captured]
    options: dict[str, Any]  # those of its options for numba that are kept
    annotation: Any  # the span of its kprof decorator, or None


class ReaderSource(NamedTuple):
    """The generated function's statements, for inlining in a shortcut.

    They need a variable `body`. They leave out the tests of the data's types, which a shortcut
    makes itself.
    """

    lines: list[str]  # they return CHANGED if a check fails
    variables: list[str]  # those that hold the captured data afterwards
    scope: dict[str, Any]


class ReaderBuilder:
    """Builds the generated function, one statement at a time.

    The function reaches each value from the body, so it keeps none of the data alive.
    """

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}  # an ordered set
        self._captured_by_source: dict[str, Captured] = {}
        self._scope: dict[str, Any] = {
            _DATA_TYPES: values.DATA_TYPES,
            "CHANGED": None,
            "is_data": values.is_data,
            "is_same": values.is_same,
        }

    def member(self, owner: Captured, path: str, text: str | None = None) -> Captured:
        """Look up `path`, such as `.shape` or `['key']`, in `owner`: now, and at each launch."""
        source = owner.variable + path
        if source not in self._captured_by_source:
            value = eval(f"owner{path}", {"owner": owner.value})
            self._captured_by_source[source] = Captured(
                f"v{len(self._captured_by_source)}", value, text or owner.text + path
            )
            self._lines[f"{self._captured_by_source[source].variable} = {source}"] = None
        return self._captured_by_source[source]

    def require(self, test: str, captured: Captured, known: Any = None, **more: str) -> None:
        """Add a check.

        In the source `test`, `{it}` stands for `captured` and `{known}` for `known`.
        """
        name = f"known{id(known)}"
        self._scope[name] = known
        test = test.format(it=captured.variable, known=name, **more)
        self._lines[f"if not ({test}): return CHANGED"] = None

    def unwrap(self, captured: Captured) -> Unwrapped:
        """Remove a callable's wrappers, and add checks that they stay the same."""
        bound_args: list[Captured] = []
        bound_keywords: dict[str, Captured] = {}
        options = {}
        annotation = None
        while True:
            value = captured.value
            self.require("type({it}) is {known}", captured, type(value))
            if span_and_target := annotated_parts(value):
                annotation = span_and_target[0]
                path = ".__wrapped__"
            elif isinstance(value, MethodType):
                bound_args.insert(0, self.member(captured, ".__self__", "self"))
                path = ".__func__"
            elif isinstance(value, functools.partial):
                count, keywords = len(value.args), tuple(value.keywords)
                test = "(len({it}.args), tuple({it}.keywords)) == {known}"
                self.require(test, captured, (count, keywords))
                bound_args[:0] = [self.member(captured, f".args[{k}]") for k in range(count)]
                named = {key: self.member(captured, f".keywords[{key!r}]", key) for key in keywords}
                bound_keywords = named | bound_keywords  # an outer partial overrides an inner one
                path = ".func"
            elif values.is_jitted(value):
                all_options = {
                    "locals": vars(value).get("locals"),
                    **vars(value).get("targetoptions", {}),
                }
                options = {
                    name: all_options[name] for name in _KEPT_OPTIONS if all_options.get(name)
                }
                if all_options.get("fastmath") is False:  # overrides the pattern's `fastmath`
                    options["fastmath"] = False
                for name in sorted(vars(value).keys() & {"locals", "targetoptions"}):
                    test = f"{{it}}.{name} is {{known}} or {{it}}.{name} == {{known}}"
                    self.require(test, captured, vars(value)[name])
                path = ".py_func"
            elif not inspect.isfunction(value):  # an object with __call__
                path = ".__call__"
            else:
                self.require("{it}.__code__ is {known}", captured, value.__code__)
                return Unwrapped(captured, bound_args, bound_keywords, options, annotation)
            captured = self.member(captured, path, captured.text)

    def require_data(self, captured: Captured) -> None:
        """Add a check that the value is still data, of whatever type."""
        self.require(f"type({{it}}) in {_DATA_TYPES} or is_data({{it}})", captured)

    def finish(self, variables: Collection[str]) -> tuple[Read, ReaderSource]:
        """Return the function, which returns a tuple of `variables`, and its source to inline."""
        lines = [*self._lines, f"return ({''.join(f'{name}, ' for name in variables)})"]
        exec("def read(body):\n    " + "\n    ".join(lines), self._scope)
        without_type_tests = [line for line in self._lines if f" in {_DATA_TYPES} or " not in line]
        source = ReaderSource(without_type_tests, list(variables), self._scope)
        return self._scope.pop("read"), source

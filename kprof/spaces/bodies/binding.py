"""Works out which of a function's parameters its caller passes, and where the others come from."""

import inspect
from typing import NamedTuple

from kprof.spaces.bodies.reader import Captured, ReaderBuilder, Unwrapped
from kprof.spaces.errors import Unsupported


class Call(NamedTuple):
    """How a function is called: the number of positional arguments, and the keywords."""

    positional: int
    keywords: tuple[str, ...]


def bind(
    reader: ReaderBuilder, unwrapped: Unwrapped, call: Call | None
) -> tuple[list[str], list[Captured], dict[str, Captured]]:
    """Return the parameters that the caller passes, their defaults, and the others' values.

    `call` is None if the call cannot be seen. If it can, a default that it relies on is treated
    like any other captured value.
    """
    function = unwrapped.function
    code = function.value.__code__
    positional = code.co_varnames[: code.co_argcount]
    keyword_only = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    bound = dict(zip(positional, unwrapped.bound_args, strict=False)) | unwrapped.bound_keywords
    unbound = [name for name in positional if name not in bound]

    def error(problem: str) -> Unsupported:
        return Unsupported(f"{function.text} {problem}").at(code.co_filename, code.co_firstlineno)

    def default(name: str) -> Captured | None:
        """Return a parameter's default value, or None if it has none."""
        try:
            if name in keyword_only:
                return reader.member(function, f".__kwdefaults__[{name!r}]", name)
            index = positional.index(name) - len(positional)
            return reader.member(function, f".__defaults__[{index}]", name)
        except (LookupError, TypeError):
            return None

    if code.co_flags & inspect.CO_VARKEYWORDS or len(unwrapped.bound_args) > len(positional):
        raise error("must name its parameters, and not take them by * or **")
    passed = unbound if call is None else [*unbound[: call.positional], *call.keywords]
    parameters = [name for name in (*unbound, *keyword_only) if name in passed]
    if unknown := [name for name in passed if name not in parameters]:
        raise error(f"has no parameter {unknown[0]!r}")
    count = len(passed) if call is None else call.positional + len(call.keywords)
    noun = "argument" if count == 1 else "arguments"
    wrong_count = f"takes ({', '.join(unbound)}), but is given {count} {noun}"
    if call and call.positional > len(unbound) and not code.co_flags & inspect.CO_VARARGS:
        raise error(wrong_count)
    for name in (*unbound, *keyword_only):
        if name in parameters:
            bound.pop(name, None)
        elif name not in bound:
            if (value := default(name)) is None:
                raise error(wrong_count)
            bound[name] = value
    defaults = [] if call else [value for name in parameters if (value := default(name))]
    return parameters, defaults, bound

"""Which of a function's parameters its caller gives, and where the others come from."""

import inspect
from typing import NamedTuple

from kprof.spaces.bodies.reader import Found, Reader, Unwrapped
from kprof.spaces.errors import Unsupported


class Call(NamedTuple):
    positional: int
    keywords: tuple[str, ...]


def bind(
    reader: Reader, plain: Unwrapped, call: Call | None
) -> tuple[list[str], list[Found], dict[str, Found]]:
    """Return the parameters that are left, their defaults, and the values of the rest.

    If the call is known, a default that it relies on is a captured value like any other.
    """
    function, code = plain.function, plain.function.value.__code__
    positional = code.co_varnames[: code.co_argcount]
    keyword_only = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    bound = dict(zip(positional, plain.first, strict=False)) | plain.named
    unbound = [name for name in positional if name not in bound]

    def refuse(problem: str) -> Unsupported:
        return Unsupported(f"{function.text} {problem}").at(code.co_filename, code.co_firstlineno)

    def default(name: str) -> Found | None:
        try:
            if name in keyword_only:
                return reader.member(function, f".__kwdefaults__[{name!r}]", name)
            place = positional.index(name) - len(positional)
            return reader.member(function, f".__defaults__[{place}]", name)
        except (LookupError, TypeError):
            return None

    if code.co_flags & inspect.CO_VARKEYWORDS or len(plain.first) > len(positional):
        raise refuse("must name its parameters, and not take them by * or **")
    given = unbound if call is None else [*unbound[: call.positional], *call.keywords]
    parameters = [name for name in (*unbound, *keyword_only) if name in given]
    if unknown := [name for name in given if name not in parameters]:
        raise refuse(f"has no parameter {unknown[0]!r}")
    count = len(given) if call is None else call.positional + len(call.keywords)
    takes = f"takes ({', '.join(unbound)}), but is given {count} argument{'s' * (count != 1)}"
    if call and call.positional > len(unbound) and not code.co_flags & inspect.CO_VARARGS:
        raise refuse(takes)
    for name in (*unbound, *keyword_only):
        if name in parameters:
            bound.pop(name, None)
        elif name not in bound:
            if (value := default(name)) is None:
                raise refuse(takes)
            bound[name] = value
    defaults = [] if call else [found for name in parameters if (found := default(name))]
    return parameters, defaults, bound

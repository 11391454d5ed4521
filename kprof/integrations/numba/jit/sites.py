"""`Site`: one annotation in a compiled function, as a constant that the function calls.

numba's caches hold pickles of these objects. Do not rename this module, its classes or their
attributes.
"""

import itertools
from typing import Any, Literal

from numba.core import errors, types
from numba.core.typing.templates import signature
from numba.core.typing.typeof import typeof_impl

from kprof.common.devices import SERIAL
from kprof.core.annotations import Annotation, mark, pop_region, push_region
from kprof.tracefile import layout as fmt

Action = Literal["begin", "end", "push", "pop", "mark"]

_serials = itertools.count()


class Site:
    """The begin or end of a block, or a push, pop or mark, at one place in compiled code.

    It is called as `site(name, bytes, flops)`, with None for an argument that is constant or not
    given. An end is called with the result of its begin. In nopython mode, `lowering` compiles the
    call. In object mode, Python runs `__call__`, which uses the ordinary annotations.
    """

    def __init__(
        self, action: Action, category: int, name: str, file: str, line: int, begin: Any = None
    ) -> None:
        self.action, self.category, self.name = action, category, name
        self.file, self.line = file, line
        self.begin: Site | None = begin  # for an end, the site that begins the block
        # None means the space of the enclosing function.
        self.dev_id: int | None = None
        self.serial = next(_serials)

    def end(self) -> "Site":
        """Return a site that ends the block that this one begins."""
        return Site("end", self.category, self.name, self.file, self.line, self)

    def __call__(self, first: Any = None, *amounts: Any) -> "_Open | None":
        if self.action == "end":
            if first is not None:
                first.close()
            return None
        name = self.name if first is None else first
        if self.action == "begin":
            declared = (-1 if amount is None else int(amount) for amount in amounts)
            dev_id = 0 if self.category == fmt.REGION else SERIAL
            return _Open(Annotation(self.category, name, dev_id, self.file, self.line, *declared))
        if self.action == "pop":
            pop_region()
        elif self.action == "push":
            push_region(name)
        else:
            mark(name)
        return None


class _Open:
    """An open span in object mode.

    After an exception, numba releases the function's variables, and `__del__` ends the span.
    """

    def __init__(self, span: Annotation) -> None:
        self._span = span
        span.__enter__()

    def close(self) -> None:
        self._span.__exit__()  # a second call does nothing

    __del__ = close


class SiteType(types.Dummy, types.Callable):  # type: ignore[misc]
    """numba's type for a site. Each site has its own, through which `lowering` finds the site."""

    def __init__(self, site: Site) -> None:
        self.site = site
        super().__init__(f"kprof.{site.action}#{site.serial}")

    def get_call_type(self, context: Any, args: tuple[Any, ...], kws: Any) -> Any:
        """Check the types of a call's arguments, and return its signature."""
        args = tuple(map(types.unliteral, args))
        if self.site.action != "end" and args:
            name, *amounts = args
            if name not in (types.none, types.unicode_type):
                raise errors.TypingError(f"kprof needs a str for a name, not {name}; use str()")
            for amount in amounts:
                if amount != types.none and not isinstance(amount, types.Integer | types.Float):
                    raise errors.TypingError(f"kprof's bytes and flops are numbers, not {amount}")
        return signature(types.none, *args, recvr=self)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, sig: Any) -> Any:
        return Site


typeof_impl.register(Site)(lambda site, context: SiteType(site))

"""`Site`: one annotation in a compiled function, as a constant that the function calls.

numba's caches hold pickles of these objects. Do not rename this module, its classes or their
attributes.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

from numba.core import errors, types
from numba.core.typing.templates import signature
from numba.core.typing.typeof import typeof_impl

from kprof.common.devices import SERIAL
from kprof.core.annotations import Annotation, mark, pop_region, push_region
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

Action = Literal["begin", "end", "push", "pop", "mark", "enter"]

_serials = itertools.count()


class Site:
    """The begin or end of a block, or a push, pop or mark, at one place in compiled code.

    It is called as `site(name, bytes, flops)`, with None for an argument that is constant or not
    given. A begin may also get the function that it times, whose call then needs no second span. An
    end is called with the result of its begin. In nopython mode, `lowering` compiles the call. In
    object mode, Python runs `__call__`, which uses the ordinary annotations.

    The action "enter" works only in object mode. It is called with a context manager that cannot
    be compiled, such as a `Section`, and its name is the error for nopython mode.
    """

    #: Whether it begins or ends a call of a decorated function that is a global variable. Object
    #: mode looks the variable up at each call, and gets a function that times itself.
    wraps_call = False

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
        site = Site("end", self.category, self.name, self.file, self.line, self)
        site.wraps_call = self.wraps_call
        return site

    def __call__(
        self, first: Any = None, bytes: Any = None, flops: Any = None, function: Any = None
    ) -> "_Open | None":
        if self.action == "end":
            if first is not None:
                first.close()
            return None
        if self.action == "enter":
            return _Open(first)
        name = self.name if first is None else first
        if self.action == "begin":
            if self.wraps_call or not engine.live_epoch():
                return None
            numbers = [-1 if amount is None else int(amount) for amount in (bytes, flops)]
            numbers.append(0 if function is None else id(function))
            dev_id = 0 if self.category == fmt.REGION else SERIAL
            return _Open(Annotation(self.category, name, dev_id, self.file, self.line, *numbers))
        call = _caller_at(self.file, self.line)
        if self.action == "pop":
            call(pop_region)
        else:
            call(push_region if self.action == "push" else mark, name)
        return None


@functools.cache
def _caller_at(file: str, line: int) -> Callable[..., None]:
    """Return a function that calls its first argument with the rest, from this file and line.

    An event is located at its caller's frame, and a function in object mode has no frame.
    """
    call = lambda function, *arguments: function(*arguments)  # noqa: E731
    call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=line)
    return call


class _Open:
    """A `with` block that is open in object mode.

    After an exception, numba releases the function's variables, and `__del__` ends the block.
    Each block refers to the one around it, so that they end from the innermost outwards.
    """

    _thread = threading.local()  # `innermost` is a weak reference to the thread's last open block
    _manager: AbstractContextManager[Any] | None = None

    def __init__(self, manager: AbstractContextManager[Any]) -> None:
        manager.__enter__()
        self._manager = manager
        self._outer = getattr(self._thread, "innermost", lambda: None)()
        self._thread.innermost = weakref.ref(self)

    def close(self) -> None:
        manager, self._manager = self._manager, None
        if manager is not None:
            outer, self._outer = self._outer, None
            self._thread.innermost = weakref.ref(outer) if outer else lambda: None
            manager.__exit__(None, None, None)

    __del__ = close


class SiteType(types.Dummy, types.Callable):  # type: ignore[misc]
    """numba's type for a site. Each site has its own, through which `lowering` finds the site."""

    def __init__(self, site: Site) -> None:
        self.site = site
        super().__init__(f"kprof.{site.action}#{site.serial}")

    def get_call_type(self, context: Any, args: tuple[Any, ...], kws: Any) -> Any:
        """Check the types of a call's arguments, and return its signature."""
        if self.site.action == "enter":
            raise errors.TypingError(self.site.name)
        args = tuple(map(types.unliteral, args))
        if self.site.action != "end" and args:
            name, *amounts = args[:3]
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

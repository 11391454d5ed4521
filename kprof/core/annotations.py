"""The annotations that users write: regions, kernels, fences and marks."""

import operator
import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, SupportsIndex, TypeVar, overload

from kprof.common.devices import SERIAL, THREADS, device_id
from kprof.core.backend import engine
from kprof.core.naming import checked_name, default_name, source_location
from kprof.core.tasks import current_task_track
from kprof.tracefile import layout as fmt

Annotatable = TypeVar(
    "Annotatable",
    bound="Callable[..., Any] | property | cached_property[Any] | classmethod[Any, Any, Any]",
)
KernelKind = Literal["for", "reduce", "scan"]

KERNEL_CATEGORIES = {"for": fmt.FOR, "reduce": fmt.REDUCE, "scan": fmt.SCAN}
_ALL_SERIAL_INSTANCES = device_id("Serial", instance=0)
_NOT_DECLARED = -1  # for a span's bytes or flops

# `kprof.integrations` adds the support for GPUs and other libraries to these lists.
#: Each waits for the work that one library has queued. `fence` calls it inside the host's fence.
library_waits: list[Callable[[], None]] = []
#: Each waits for one kind of device. `fence` calls it with the fence's name, file and line.
device_fences: list[Callable[[str, str, int], None]] = []
#: Each takes a span and a callable. It returns a wrapper if the callable is of a kind that its
#: library defines, such as a GPU kernel, and otherwise None.
library_wrappers: list[Callable[["Annotation", Any], Any]] = []

engine.set_task_finder(current_task_track)
push_region = engine.push_region
pop_region = engine.pop_region
mark = engine.mark


class Annotation(engine.Span):
    """What `region` and `kernel` return: a context manager and a decorator, both reusable."""

    __slots__ = ()
    # Once a library that works asynchronously is loaded, a method that looks at what each timed
    # call returns, before its span ends.
    _check_result: ClassVar[Callable[..., None] | None] = None
    # Whether, as a decorator below numba's, it puts a span in the compiled function.
    _is_compiled: ClassVar[bool] = True

    def __call__(self, function: Annotatable, /) -> Annotatable:
        from kprof.core.wrapping import wrap  # imports inspect, which is slow to load

        wrapped: Annotatable = wrap(self, function)
        return wrapped

    def _for_function(self, function: Any, parallel: bool) -> "Annotation":
        """Return a copy of this annotation for one decorated function.

        `parallel` is whether numba compiles it with `parallel=True`.
        """
        # A region has no device, and must not gain one.
        dev_id = THREADS if parallel and self._dev_id else self._dev_id
        name = default_name(function) if isinstance(self, _Unnamed) else self._name
        file, line = source_location(function)
        return Annotation(
            self._category, name, dev_id, file, line, self._bytes, self._flops, id(function)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        details = (self._dev_id, self._file, self._line, self._bytes, self._flops)
        cls = _Unnamed if isinstance(self, _Unnamed) else Annotation
        return cls, (self._category, self._name, *details)

    def __repr__(self) -> str:
        return f"<kprof {fmt.CATEGORY_NAMES[self._category]} annotation {self._name!r}>"


#: If a library needs one, the subclass for kernels that declare bytes or flops.
declaring_class: type[Annotation] | None = None


class _Unnamed(Annotation):
    """An annotation with no name. It can only decorate a function, whose name it then takes."""

    __slots__ = ()

    def __enter__(self) -> None:
        function_name = "region" if self._category == fmt.REGION else "kernel"
        raise TypeError(f'a with block needs a name: write `with kprof.{function_name}("name"):`')


@overload
def region(name: str | None = None) -> Annotation: ...
@overload
def region(name: Annotatable) -> Annotatable: ...
def region(name: Any = None) -> Any:
    """Time a phase of the program: `@region`, `@region("solve")` or `with region("solve"):`."""
    if isinstance(name, str):
        return Annotation(fmt.REGION, name)
    return _decorate_unnamed(_Unnamed(fmt.REGION, ""), "region", name)


@overload
def kernel(
    name: str | None = None,
    kind: KernelKind = "for",
    bytes: SupportsIndex | float | None = None,
    flops: SupportsIndex | float | None = None,
) -> Annotation: ...
@overload
def kernel(
    name: Annotatable,
    kind: KernelKind = "for",
    bytes: SupportsIndex | float | None = None,
    flops: SupportsIndex | float | None = None,
) -> Annotatable: ...
def kernel(name: Any = None, kind: str = "for", bytes: Any = None, flops: Any = None) -> Any:
    """Time a compute loop, in the same three forms as `region`.

    `kind` says which events it emits. `bytes` and `flops` declare the work of one call.
    """
    category = KERNEL_CATEGORIES.get(kind) if isinstance(kind, str) else None
    if category is None:
        raise ValueError(f"kind must be 'for', 'reduce' or 'scan', not {kind!r}")
    bytes = _NOT_DECLARED if bytes is None else checked_amount("bytes", bytes)
    flops = _NOT_DECLARED if flops is None else checked_amount("flops", flops)
    if isinstance(name, str):
        if declaring_class is not None and max(bytes, flops) >= 0:
            return declaring_class(category, name, SERIAL, *caller_location(), bytes, flops)
        return Annotation(category, name, SERIAL, None, 0, bytes, flops)
    return _decorate_unnamed(_Unnamed(category, "", SERIAL, None, 0, bytes, flops), "kernel", name)


if not TYPE_CHECKING:  # the C engine handles `region("name")` without a Python frame
    region = engine.annotation_shortcut(region, region(""))
    kernel = engine.annotation_shortcut(kernel, kernel(""))


def fence(name: str = "kprof.fence") -> None:
    """Wait for JAX and each execution space. Emits a fence for the host, and one for each GPU."""
    location = caller_location()
    with engine.Span(fmt.FENCE, checked_name("fence", name), _ALL_SERIAL_INSTANCES, *location):
        for wait_for_library in library_waits:  # kprof's own host kernels are synchronous
            wait_for_library()
    for wait in device_fences:
        wait(name, *location)


def caller_location() -> tuple[str, int]:
    """Return the file and line from which the calling function was itself called."""
    frame = sys._getframe(1).f_back
    return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else ("", 0)


def _decorate_unnamed(annotation: Annotation, function_name: str, argument: Any) -> Any:
    """Handle a first argument that is not a str: None, as in `@region()`, or a function."""
    if argument is None:
        return annotation
    if not (callable(argument) or hasattr(argument, "__get__") or hasattr(argument, "__set__")):
        checked_name(function_name, argument)  # raises TypeError
    return annotation(argument)


def checked_amount(parameter: str, value: Any) -> int:
    """Return `value` as a count of bytes or flops, or raise an error that names `parameter`."""
    try:
        amount = round(value) if isinstance(value, float) else operator.index(value)
    except TypeError:
        raise TypeError(f"{parameter} must be a number, not {value!r}") from None
    except (ValueError, OverflowError):  # nan or inf
        amount = -1
    if not 0 <= amount < 1 << 63:
        raise ValueError(f"{parameter} must be from 0 to 2**63 - 1, not {value!r}")
    return amount

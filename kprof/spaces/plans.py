"""What has been compiled for each body, and compiling more. Nothing here holds the user's data."""

import contextlib
import functools
from collections.abc import Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from kprof.core.naming import default_name
from kprof.core.wrapping import annotated_parts
from kprof.integrations.numba.compilation import compiling
from kprof.spaces import arguments, shortcuts
from kprof.spaces.base import Space
from kprof.spaces.bodies import values as kinds
from kprof.spaces.bodies.captures import Captures
from kprof.spaces.bodies.rewrite import files_of
from kprof.spaces.cpu import launches as host_launches
from kprof.spaces.errors import CompileError, Unsupported, compile_error
from kprof.spaces.operations import Job
from kprof.spaces.source import Shape
from kprof.spaces.view import View, is_device_array

MOST_BODIES = 512
MOST_PLANS = 32  # for one body, such as one for each helper that it is given
MOST_KERNELS = 64  # for one plan


class Plan:
    """One body with one set of helpers and constants."""

    def __init__(self, code: CodeType, captures: Captures) -> None:
        self.code = code  # its id is the key, so it must stay alive
        self.captures, self.read = captures, captures.read
        self.kernels: dict[Any, Any] = {}


class Ready(NamedTuple):
    """A launch whose kernel is compiled."""

    plan: Plan
    kernel: Any
    space: Space
    raw: list[Any]  # the outputs, the arguments and the captured data
    values: list[Any]  # the same, as the kernel takes them


#: By the id of the body's code, which a lambda in a loop keeps. The newest plan is first.
plans: dict[int, tuple[Plan, ...]] = {}


class Request:
    """A launch that has no shortcut."""

    def __init__(
        self, job: Job, name: str, bounds: Sequence[int], body: Any, given: Any, space: Any
    ) -> None:
        self.job, self.name = job, name
        self.rank, self.row_start = len(bounds) // 3, bounds[-3]
        self.body, self.given, self.asked = body, given, space
        self.count = self.rank + len(given) - job.outputs
        self.code = _code_of(name, body)
        self.site = (self.code.co_filename, self.code.co_firstlineno)
        for output in given[: job.outputs]:
            if not (isinstance(output, View | np.ndarray) or is_device_array(output)):
                raise TypeError(
                    f"kernel {name!r}: results go to a View or an array, not {output!r}"
                )

    def prepare(self) -> Ready:
        found = self._find()
        if found is None:
            with compiling(self.name, *self.site) as count_it, global_compiler_lock:
                if (found := self._find()) is None:  # else another thread has just compiled it
                    count_it()
                    found = self._compile()
        return found

    def _known_plans(self) -> Any:
        for plan in plans.get(id(self.code), ()):
            with contextlib.suppress(Exception):  # what it captured has gone
                if plan.captures.count == self.count and (data := plan.read(self.body)) is not None:
                    yield plan, data

    def _find(self) -> Ready | None:
        for plan, data in list(self._known_plans()):
            space, values, key = self._place(plan, data)
            if kernel := plan.kernels.get(key):
                return Ready(plan, kernel, space, [*self.given, *data], values)
        return None

    def _place(self, plan: Plan, data: Sequence[Any]) -> tuple[Space, list[Any], Any]:
        """Return the space, the values as it takes them, and the key of the kernel for those."""
        given, outputs = len(self.given) - self.job.outputs, self.job.outputs
        roles = ["out"] * outputs + [f"argument {at + 1}" for at in range(given)]
        roles += [f"the captured {text}" for text in plan.captures.data.values()]
        raw = [*self.given, *data]
        space = arguments.space_of(self.name, raw, self.asked)
        values, types = [], []
        backend = _backend(space)
        for value, role in zip(raw, roles, strict=True):
            values.append(arguments.placed(self.name, value, role, space))
            try:
                types.append(backend.type_of(values[-1]))
            except Unsupported as error:
                raise TypeError(f"kernel {self.name!r} on {space!r}: {role} {error}") from None
        if not all(getattr(each, "mutable", True) for each in types[:outputs]):
            raise ValueError(f"kernel {self.name!r}: out is read-only")
        return space, values, (self.job, self.rank, backend.place_of(space), tuple(types))

    def _compile(self) -> Ready:
        cpu_target.typing_context.refresh()  # so that numba knows which functions it implements
        plan = next((plan for plan, _ in self._known_plans()), None) or self._new_plan(False)
        try:
            return self._compile_plan(plan)
        except CompileError as error:
            if plan.captures.passes_integers:  # numba may need one to be a constant, such as a size
                with contextlib.suppress(CompileError):
                    return self._compile_plan(self._new_plan(True))
            raise error

    def _new_plan(self, literal: bool) -> Plan:
        try:
            return Plan(self.code, Captures(self.body, self.count, literal))
        except Unsupported as error:
            raise self._error(error, set()) from None

    def _compile_plan(self, plan: Plan) -> Ready:
        data = plan.read(self.body)
        if data is None:
            problem = "it captures something that is different each time it is read"
            raise self._error(Unsupported(problem), set())
        space, values, key = self._place(plan, data)
        if self.job.kind == "scan":  # the compiler would explain a wrong rank badly
            outputs = values[: self.job.outputs]
            arguments.check_outputs(self.name, self.job, 1, (0, 0, 1) * self.rank, outputs)
        ranks = tuple(value.ndim for value in values[: self.job.outputs])
        shape = Shape(self.job, self.rank, self.count - self.rank, len(data), ranks, self.row_start)
        try:
            kernel = _backend(space).Kernel(shape, plan.captures, key[-1], space)
        except Unsupported as error:
            raise self._error(error, set()) from None
        except Exception as error:
            if not _backend(space).is_fault_of_body(error):
                raise
            short = self._error(error, files_of(plan.captures))
            short.__suppress_context__ = True
            raise short  # noqa: B904  (numba's error stays, as the hidden context)
        _store(plan.kernels, key, kernel, MOST_KERNELS)
        others = [other for other in plans.get(id(self.code), ()) if other is not plan]
        _store(plans, id(self.code), (plan, *others)[:MOST_PLANS], MOST_BODIES)
        for gone in shortcuts.known.keys() - plans.keys():
            shortcuts.known.pop(gone, None)
        return Ready(plan, kernel, space, [*self.given, *data], values)

    def _error(self, error: Exception, files: set[str]) -> CompileError:
        return compile_error(error, self.name, default_name(self.body), self.site, files)


def _store(cache: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    """Add an entry, dropping the oldest if the cache is full. Hold the compiler's lock."""
    if key not in cache and len(cache) >= most:
        del cache[next(iter(cache))]
    cache[key] = value


def _backend(space: Space) -> ModuleType:
    if space._device is None:
        return host_launches
    from kprof.spaces.gpu import launches

    return launches


def _code_of(name: str, body: Any) -> CodeType:
    inner = body
    while isinstance(inner, functools.partial) or annotated_parts(inner):
        inner = inner.func if isinstance(inner, functools.partial) else inner.__wrapped__
    inner = inner.py_func if kinds.is_jitted(inner) else inner
    for function in (inner, type(inner).__call__):
        if isinstance(code := getattr(function, "__code__", None), CodeType):
            return code
    raise TypeError(
        f"kernel {name!r}: the body must be a Python function, not a {type(body).__name__}. "
        "The order is name, extent, body, arguments"
    )

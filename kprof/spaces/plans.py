"""The cache of compiled kernels, and the slow path of a launch, which compiles them.

A body has a `Plan` for each set of helpers and constants that it has captured. A plan has a kernel
for each combination of options and argument types. Nothing here keeps the user's data alive.
"""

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
from kprof.integrations.numba.explanations import note_signature
from kprof.spaces import arguments, shortcuts
from kprof.spaces.base import Space
from kprof.spaces.bodies.captures import Captures
from kprof.spaces.bodies.rewrite import files_of
from kprof.spaces.bodies.values import is_jitted
from kprof.spaces.codegen import KernelSignature
from kprof.spaces.cpu import launches as host_launches
from kprof.spaces.errors import CompileError, Unsupported, compile_error
from kprof.spaces.options import PatternOptions
from kprof.spaces.view import View, is_device_array

MAX_BODIES = 512
MAX_PLANS = 32  # for one body; a body that is given different helpers has a plan for each
MAX_KERNELS = 64  # for one plan


class Plan:
    """One body with one set of helpers and constants, and the kernels compiled for it."""

    def __init__(self, code: CodeType, captures: Captures) -> None:
        self.code = code  # its id is a key of `plans`, so it must stay alive
        self.captures = captures
        self.read = captures.read
        self.kernels: dict[Any, Any] = {}


class PreparedLaunch(NamedTuple):
    """A launch whose kernel is compiled, and whose values are ready to pass to it."""

    plan: Plan
    kernel: Any
    space: Space
    unconverted: list[Any]  # the outputs, the arguments and the captured data
    values: list[Any]  # the same values, converted for the kernel


#: The plans of each body, newest first. The key is the id of the body's code object, which stays
#: the same for a lambda that is created again in a loop.
plans: dict[int, tuple[Plan, ...]] = {}


class LaunchRequest:
    """A launch for which there is no shortcut.

    `passed` are the outputs, then the body's arguments. `space` is what the caller passed, or None.
    """

    def __init__(
        self,
        options: PatternOptions,
        name: str,
        bounds: Sequence[int],
        body: Any,
        passed: Any,
        space: Any,
    ) -> None:
        self.options = options
        self.name = name
        self.rank = len(bounds) // 3
        self.row_start = bounds[-3]
        self.body = body
        self.passed = passed
        self.requested_space = space
        # The number of arguments that the body is called with, including the indices, and the
        # array that it updates if the result is one.
        self.argument_count = self.rank + bool(options.shape) + len(passed) - options.outputs
        self.code = _code_of(name, body)
        self.site = (self.code.co_filename, self.code.co_firstlineno)
        for output in passed[: options.outputs]:
            if not (isinstance(output, View | np.ndarray) or is_device_array(output)):
                raise TypeError(
                    f"kernel {name!r}: results go to a View or an array, not {output!r}"
                )

    def prepare(self) -> PreparedLaunch:
        """Find or compile the kernel. Raise CompileError if the body cannot be compiled."""
        launch = self._find()
        if launch is None:
            with compiling(self.name, *self.site) as count_compilation, global_compiler_lock:
                if (launch := self._find()) is None:  # another thread may have just compiled it
                    count_compilation()
                    launch = self._compile()
        return launch

    def _matching_plans(self) -> Any:
        """Yield each plan that still matches the body, with the data that the body captures now."""
        for plan in plans.get(id(self.code), ()):
            with contextlib.suppress(Exception):  # something that it captured no longer exists
                if plan.captures.argument_count != self.argument_count:
                    continue
                if (data := plan.read(self.body)) is not None:
                    yield plan, data

    def _find(self) -> PreparedLaunch | None:
        """Return the launch if its kernel is compiled already, or else None."""
        for plan, data in list(self._matching_plans()):
            space, values, key = self._convert_values(plan, data)
            if kernel := plan.kernels.get(key):
                return PreparedLaunch(plan, kernel, space, [*self.passed, *data], values)
        return None

    def _convert_values(self, plan: Plan, data: Sequence[Any]) -> tuple[Space, list[Any], Any]:
        """Return the space, the values converted for it, and the key of the kernel for those.

        `data` is what the body captures.
        """
        outputs = self.options.outputs
        unconverted = [*self.passed, *data]
        space = arguments.space_of(self.name, unconverted, self.requested_space)
        values, types = [], []
        backend = _backend(space)
        for value, role in zip(unconverted, self._roles(plan), strict=True):
            values.append(arguments.convert_for_space(self.name, value, role, space))
            try:
                types.append(backend.type_of(values[-1]))
            except Unsupported as error:
                raise TypeError(f"kernel {self.name!r} on {space!r}: {role} {error}") from None
        if not all(getattr(output_type, "mutable", True) for output_type in types[:outputs]):
            raise ValueError(f"kernel {self.name!r}: out is read-only")
        options = self.options.without_sizes()
        return space, values, (options, self.rank, backend.context_of(space), tuple(types))

    def _roles(self, plan: Plan) -> list[str]:
        """Return what messages call each value that the kernel takes."""
        outputs = self.options.outputs
        roles = ["out"] * outputs
        roles += [f"argument {index + 1}" for index in range(len(self.passed) - outputs)]
        return roles + [f"the captured {text}" for text in plan.captures.data.values()]

    def _compile(self) -> PreparedLaunch:
        """Compile the kernel. If that fails, try again with captured integers as constants."""
        cpu_target.typing_context.refresh()  # so that numba knows which functions it implements
        plan = next((plan for plan, _ in self._matching_plans()), None)
        if plan is None:
            plan = self._new_plan(literal=False)
        try:
            return self._compile_plan(plan)
        except CompileError as error:
            # numba needs some integers, such as a size, to be constants.
            if plan.captures.passes_integers:
                with contextlib.suppress(CompileError):
                    return self._compile_plan(self._new_plan(literal=True))
            raise error

    def _new_plan(self, literal: bool) -> Plan:
        try:
            return Plan(self.code, Captures(self.body, self.argument_count, literal))
        except Unsupported as error:
            raise self._error(error, set()) from None

    def _compile_plan(self, plan: Plan) -> PreparedLaunch:
        """Compile the plan's kernel for this launch, and add both to the cache."""
        data = plan.read(self.body)
        if data is None:
            problem = "it captures something that is different each time it is read"
            raise self._error(Unsupported(problem), set())
        space, values, key = self._convert_values(plan, data)
        # Check an output array now: the compiler's error for a wrong number of axes is unclear.
        if self.options.kind == "scan" or self.options.shape:
            outputs = values[: self.options.outputs]
            arguments.check_outputs(self.name, self.options, 1, (0, 0, 1) * self.rank, outputs)
        ranks = tuple(value.ndim for value in values[: self.options.outputs])
        signature = KernelSignature(
            self.options.without_sizes(),
            self.rank,
            len(self.passed) - self.options.outputs,
            len(data),
            ranks,
            self.row_start,
        )
        try:
            kernel = _backend(space).Kernel(signature, plan.captures, key[-1], space)
        except Unsupported as error:
            raise self._error(error, set()) from None
        except Exception as error:
            if not _backend(space).is_fault_of_body(error):
                raise
            short_error = self._error(error, files_of(plan.captures))
            short_error.__suppress_context__ = True
            raise short_error  # noqa: B904  (numba's error stays, as the hidden context)
        note_signature(self._roles(plan), key[-1])
        _store(plan.kernels, key, kernel, MAX_KERNELS)
        others = [other for other in plans.get(id(self.code), ()) if other is not plan]
        _store(plans, id(self.code), (plan, *others)[:MAX_PLANS], MAX_BODIES)
        for evicted in shortcuts.shortcuts_by_body.keys() - plans.keys():
            shortcuts.shortcuts_by_body.pop(evicted, None)
        return PreparedLaunch(plan, kernel, space, [*self.passed, *data], values)

    def _error(self, error: Exception, files: set[str]) -> CompileError:
        return compile_error(error, self.name, default_name(self.body), self.site, files)


def _store(cache: dict[Any, Any], key: Any, value: Any, max_size: int) -> None:
    """Add an entry, and drop the oldest if the cache is full. Hold numba's compiler lock."""
    if key not in cache and len(cache) >= max_size:
        del cache[next(iter(cache))]
    cache[key] = value


def _backend(space: Space) -> ModuleType:
    """Return the module that compiles and launches kernels for `space`."""
    if space._device is None:
        return host_launches
    from kprof.spaces.gpu import launches

    return launches


def _code_of(name: str, body: Any) -> CodeType:
    """Return the code object of the function inside any wrappers around `body`."""
    inner = body
    while isinstance(inner, functools.partial) or annotated_parts(inner):
        inner = inner.func if isinstance(inner, functools.partial) else inner.__wrapped__
    inner = inner.py_func if is_jitted(inner) else inner
    for function in (inner, type(inner).__call__):
        if isinstance(code := getattr(function, "__code__", None), CodeType):
            return code
    raise TypeError(
        f"kernel {name!r}: the body must be a Python function, not a {type(body).__name__}. "
        "The order is name, extent, body, arguments"
    )

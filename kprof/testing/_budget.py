"""Upper limits on launches, copies, allocations, fences and compilations."""

import contextlib
import difflib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, TypedDict, TypeVar, Unpack

from kprof import events as ev
from kprof.core.backend import engine
from kprof.listeners import MatcherLike, Recorder
from kprof.listeners._matchers import Matcher, as_matcher
from kprof.listeners._pairs import KERNELS
from kprof.testing._capture import Source, capture, events_of
from kprof.testing._failure import explain

F = TypeVar("F", bound=Callable[..., Any])


class Limits(TypedDict, total=False):
    launches: int
    copies: int
    allocations: int
    fences: int
    compilations: int
    copied_bytes: int
    allocated_bytes: int


# {limit: the types that count towards it, and what each event adds}
_COSTS: dict[str, tuple[tuple[type[ev.Event], ...], Callable[[Any], int]]] = {
    "launches": (KERNELS, lambda event: 1),
    "copies": ((ev.BeginDeepCopyEvent,), lambda event: 1),
    "allocations": ((ev.AllocateDataEvent,), lambda event: 1),
    "fences": ((ev.BeginFenceEvent,), lambda event: 1),
    "compilations": ((ev.BeginCompileEvent,), lambda event: 1),
    "copied_bytes": ((ev.BeginDeepCopyEvent,), lambda event: event.src.size),
    "allocated_bytes": ((ev.AllocateDataEvent,), lambda event: event.alloc.size),
}


def assert_budget(
    events: Source, *, matcher: MatcherLike | None = None, **limits: Unpack[Limits]
) -> None:
    """Assert that recorded events stay within each limit. With `matcher`, only its events count."""
    __tracebackhide__ = True
    allowed, recorded = _checked(limits), events_of(events)
    kept = events._types if isinstance(events, Recorder) else ()
    for name in allowed if kept else ():
        if not any(issubclass(kind, kept) for kind in _COSTS[name][0]):
            needed = _COSTS[name][0][0].__name__
            raise TypeError(f"this recorder cannot count {name}; add {needed} to its types")
    test = None if matcher is None else as_matcher(matcher)._start()
    used = dict.fromkeys(allowed, 0)
    notes: dict[int, str] = {}
    exceeded: dict[str, int] = {}  # at which event, and so in that order
    for index, event in enumerate(recorded):
        if test is not None and not test(event):
            continue
        for name, limit in allowed.items():
            types, cost = _COSTS[name]
            if type(event) in types:
                used[name] += cost(event)
                if used[name] > limit:
                    exceeded.setdefault(name, index)
                    notes.setdefault(index, f"over the budget: {name} = {used[name]:,}")
    if exceeded:
        parts = (f"{name} = {used[name]:,} (at most {allowed[name]:,})" for name in exceeded)
        scope = "" if matcher is None else f" for {as_matcher(matcher)}"
        headline = f"over the budget{scope}: {', '.join(parts)}"
        raise AssertionError(explain(headline, recorded, notes, min(exceeded.values())))


class Budget:
    """What `budget` returns: a context manager that yields its `Recorder`, and a decorator."""

    def __init__(self, matcher: Matcher | None, auto: bool, limits: Limits) -> None:
        self._matcher, self._auto, self._limits = matcher, auto, limits
        self._open: list[tuple[contextlib.ExitStack, Recorder]] = []

    def __enter__(self) -> Recorder:
        with contextlib.ExitStack() as stack:
            recorder = stack.enter_context(capture(auto=self._auto))
            if not engine.live_epoch():
                raise RuntimeError("a budget counts nothing during kprof.pause(); call resume()")
            self._open.append((stack.pop_all(), recorder))
        return recorder

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        stack, recorder = self._open.pop()
        stack.close()
        if kind is None:
            assert_budget(recorder, matcher=self._matcher, **self._limits)

    def __call__(self, function: F) -> F:
        deferred = (
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
            inspect.isclass,
        )
        if any(test(function) for test in deferred):
            raise TypeError("a budget can decorate only a plain function; use `with budget(...):`")

        @functools.wraps(function)
        def within_budget(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with Budget(self._matcher, self._auto, self._limits):
                return function(*args, **kwargs)

        return within_budget  # type: ignore[return-value]


def budget(
    *, matcher: MatcherLike | None = None, auto: bool = True, **limits: Unpack[Limits]
) -> Budget:
    """Assert that a block stays within each limit: `with budget(launches=3, copies=0):`.

    The limits are `launches`, `copies`, `allocations`, `fences`, `compilations`, `copied_bytes`
    and `allocated_bytes`. `matcher` narrows what counts, and `auto` is as in `capture`.
    """
    _checked(limits)
    return Budget(None if matcher is None else as_matcher(matcher), auto, limits)


def _checked(limits: Mapping[str, Any]) -> dict[str, int]:
    if not limits:
        raise TypeError(f"a budget needs a limit, such as copies=0; there are {', '.join(_COSTS)}")
    allowed = {}
    for name, value in limits.items():
        if name not in _COSTS:
            (nearest,) = difflib.get_close_matches(name, _COSTS, 1, 0)
            raise TypeError(
                f"no limit is named {name!r}; did you mean {nearest!r}? "
                f"There are {', '.join(_COSTS)}"
            )
        try:
            allowed[name] = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be a whole number, not {value!r}") from None
        if allowed[name] < 0:
            raise ValueError(f"{name} must be 0 or more, not {value!r}")
    return allowed

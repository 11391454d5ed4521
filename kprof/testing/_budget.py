"""`budget` and `assert_budget`: limits on how much a program launches, copies and allocates."""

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
from kprof.listeners._pairs import KERNEL_BEGIN_TYPES
from kprof.testing._capture import EventSource, capture, events_of
from kprof.testing._failure import failure_message

F = TypeVar("F", bound=Callable[..., Any])


class Limits(TypedDict, total=False):
    """The keyword arguments of `budget` and `assert_budget`. Each is an inclusive maximum."""

    launches: int
    copies: int
    allocations: int
    fences: int
    compilations: int
    copied_bytes: int
    allocated_bytes: int


# For each limit: the event types that count towards it, and the amount that one event adds.
_COSTS: dict[str, tuple[tuple[type[ev.Event], ...], Callable[[Any], int]]] = {
    "launches": (KERNEL_BEGIN_TYPES, lambda event: 1),
    "copies": ((ev.BeginDeepCopyEvent,), lambda event: 1),
    "allocations": ((ev.AllocateDataEvent,), lambda event: 1),
    "fences": ((ev.BeginFenceEvent,), lambda event: 1),
    "compilations": ((ev.BeginCompileEvent,), lambda event: 1),
    "copied_bytes": ((ev.BeginDeepCopyEvent,), lambda event: event.src.size),
    "allocated_bytes": ((ev.AllocateDataEvent,), lambda event: event.alloc.size),
}


def assert_budget(
    events: EventSource, *, matcher: MatcherLike | None = None, **limits: Unpack[Limits]
) -> None:
    """Assert that events that were already recorded stay within each limit.

    `events` is a `Recorder`, a trace from `kprof.load`, or a list of events. `matcher` and the
    limits are as for `budget`. On failure, the AssertionError names each limit that was exceeded,
    and lists the events.
    """
    __tracebackhide__ = True
    allowed = _validate_limits(limits)
    recorded = events_of(events)
    if isinstance(events, Recorder) and events._types:
        for name in allowed:
            types, _ = _COSTS[name]
            if not any(issubclass(event_type, events._types) for event_type in types):
                needed = types[0].__name__
                raise TypeError(f"this recorder cannot count {name}; add {needed} to its types")
    predicate = None if matcher is None else as_matcher(matcher)._new_predicate()
    used = dict.fromkeys(allowed, 0)
    comments: dict[int, str] = {}
    exceeded: dict[str, int] = {}  # {limit: the index of the first event that exceeded it}
    for index, event in enumerate(recorded):
        if predicate is not None and not predicate(event):
            continue
        for name, limit in allowed.items():
            types, cost = _COSTS[name]
            if type(event) in types:
                used[name] += cost(event)
                if used[name] > limit:
                    exceeded.setdefault(name, index)
                    comments.setdefault(index, f"over the budget: {name} = {used[name]:,}")
    if exceeded:
        totals = (f"{name} = {used[name]:,} (at most {allowed[name]:,})" for name in exceeded)
        scope = "" if matcher is None else f" for {as_matcher(matcher)}"
        headline = f"over the budget{scope}: {', '.join(totals)}"
        raise AssertionError(failure_message(headline, recorded, comments, min(exceeded.values())))


class Budget:
    """The result of `budget`: a context manager that yields a `Recorder`, and a decorator."""

    def __init__(self, matcher: Matcher | None, auto: bool, limits: Limits) -> None:
        self._matcher = matcher
        self._auto = auto
        self._limits = limits
        # A stack, since the same object may be entered again inside its own block.
        self._open_blocks: list[tuple[contextlib.ExitStack, Recorder]] = []

    def __enter__(self) -> Recorder:
        with contextlib.ExitStack() as stack:
            recorder = stack.enter_context(capture(auto=self._auto))
            if not engine.live_epoch():
                raise RuntimeError("a budget counts nothing during kprof.pause(); call resume()")
            self._open_blocks.append((stack.pop_all(), recorder))
        return recorder

    def __exit__(
        self, error_type: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        stack, recorder = self._open_blocks.pop()
        stack.close()
        if error_type is None:
            assert_budget(recorder, matcher=self._matcher, **self._limits)

    def __call__(self, function: F) -> F:
        """Decorate a function, so that each call is checked against the budget separately."""
        # The body of a coroutine or a generator would run only after the check. A decorated class
        # would no longer be a class.
        unsupported_checks = (
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
            inspect.isclass,
        )
        if any(check(function) for check in unsupported_checks):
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
    """Assert that a block stays within each limit, as in `with budget(launches=3, copies=0):`.

    The limits are `launches`, `copies`, `allocations`, `fences`, `compilations`, `copied_bytes` and
    `allocated_bytes`. Each is an inclusive maximum, and at least one is required. With `matcher`,
    only the events that it matches are counted. `auto` is as for `capture`.

    The check runs when the block ends, unless the block raised an exception. The `with` statement
    yields the `Recorder` of the block's events. The result can also decorate a function.
    """
    _validate_limits(limits)
    return Budget(None if matcher is None else as_matcher(matcher), auto, limits)


def _validate_limits(limits: Mapping[str, Any]) -> dict[str, int]:
    """Return the limits as ints, or raise if there are none or one is invalid."""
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

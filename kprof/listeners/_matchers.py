"""`Matcher`, and the matchers that look at an event's own fields."""

import operator
import re
from collections.abc import Callable
from types import UnionType
from typing import Any, Protocol, TypeAlias

from kprof import events as ev
from kprof.common.devices import SPACES
from kprof.core.eventset import check_callback, checked_types
from kprof.listeners import _fields
from kprof.listeners._locks import Guarded
from kprof.listeners._pairs import Names

Test: TypeAlias = Callable[[Any], bool]


class Matcher(Guarded):
    """Chooses events. Combine matchers with `&`, `|` and `~`; the functions here make them.

    A matcher is a recipe: each listener, and each place in an expression, gets state of its own.
    """

    def __init__(self, text: str, start: Callable[[], Test]) -> None:
        super().__init__()
        self._text = text
        self._start = start  # returns a new test, which must be shown every event, in order
        self._own: Test | None = None

    def __call__(self, event: ev.Event) -> bool:
        """Test an event, as the next of those that this object has been called with."""
        with self._lock:
            self._own = self._own or self._start()
            return self._own(event)

    def __and__(self, other: "MatcherLike") -> "Matcher":
        return _combined(self, "&", operator.and_, as_matcher(other))

    def __rand__(self, other: "MatcherLike") -> "Matcher":
        return as_matcher(other) & self

    def __or__(self, other: "MatcherLike") -> "Matcher":
        return _combined(self, "|", operator.or_, as_matcher(other))

    def __ror__(self, other: "MatcherLike") -> "Matcher":
        return as_matcher(other) | self

    def __invert__(self) -> "Matcher":
        def start() -> Test:
            test = self._start()
            return lambda event: not test(event)

        return Matcher(f"~{self}", start)

    def __bool__(self) -> bool:
        raise TypeError("combine matchers with &, | and ~, in place of `and`, `or` and `not`")

    def __repr__(self) -> str:
        return self._text


MatcherLike: TypeAlias = (
    Matcher
    | str
    | re.Pattern[str]
    | type[ev.Event]
    | UnionType
    | ev.Event
    | Callable[[Any], object]
)


class _Space(Protocol):
    @property
    def dev_id(self) -> int: ...


def as_matcher(value: MatcherLike) -> Matcher:
    if isinstance(value, Matcher):
        return value
    if isinstance(value, str):
        return named(value)
    if isinstance(value, re.Pattern):
        return name_matches(value)
    if isinstance(value, type):
        return of_type(value)
    if isinstance(value, UnionType):  # what `|` makes of two event types
        return of_type(*value.__args__)
    if isinstance(value, ev.Event):
        return of_type(type(value), **_fields.given(value))
    if callable(value):
        return where(value)
    raise TypeError(
        f"{value!r} is not a matcher; pass one from kprof.listeners, a name, a compiled regex, "
        "an event type, an event, or a function of the event"
    )


def _combined(
    left: Matcher, sign: str, join: Callable[[bool, bool], bool], right: Matcher
) -> Matcher:
    def start() -> Test:
        first, second = left._start(), right._start()
        return lambda event: join(first(event), second(event))  # both, as either may keep state

    return Matcher(f"({left} {sign} {right})", start)


def where(predicate: Callable[[Any], object]) -> Matcher:
    """Match the events for which a function is true. It is called with events of every type."""
    check_callback("a matcher", predicate)
    name = getattr(predicate, "__name__", type(predicate).__name__)
    return Matcher(f"where({name})", lambda: lambda event: bool(predicate(event)))


def of_type(*types: type[ev.Event], **fields: object) -> Matcher:
    """Match events of any of these types or traits, whose fields are as given.

    Give a field a value, a compiled regex, a function of the value, or a dict of its own fields.
    The fields of an allocation's block can be given directly.
    """
    if not types:
        raise TypeError("of_type needs an event type, as in of_type(kprof.events.PushRegionEvent)")
    tests = [(kind, _fields.test_for(kind, fields)) for kind in checked_types(types)]

    def test(event: ev.Event) -> bool:
        return isinstance(event, types) and (
            not fields or any(isinstance(event, kind) and fits(event) for kind, fits in tests)
        )

    words = [*map(ev.get_name, types), *(f"{k}={_fields.text(v)}" for k, v in fields.items())]
    return Matcher(f"of_type({', '.join(words)})", lambda: test)


def named(*names: str) -> Matcher:
    """Match events with any of these names. An end has no name; see `paired`."""
    if not (names and all(isinstance(name, str) for name in names)):
        raise TypeError(f"named needs one or more strings, not {names!r}; see name_matches")
    return _by_name(f"named({', '.join(map(repr, names))})", frozenset(names).__contains__)


def name_matches(pattern: str | re.Pattern[str]) -> Matcher:
    """Match events in whose name a regular expression is found, as by `re.search`."""
    regex = re.compile(pattern)
    regex.search("")  # refuses a bytes pattern now, and not inside a listener
    return _by_name(f"name_matches({regex.pattern!r})", regex.search)


def _by_name(text: str, accepts: Callable[[str], object]) -> Matcher:
    def start() -> Test:
        names = Names()
        return lambda event: any(map(accepts, names(event)))

    return Matcher(text, start)


def with_id(event_id: int) -> Matcher:
    """Match the begin, end and device time with this `event_id`. Each process has its own ids."""
    event_id = operator.index(event_id)
    return Matcher(
        f"with_id({event_id})", lambda: lambda event: getattr(event, "event_id", None) == event_id
    )


def on_space(space: str | int | _Space) -> Matcher:
    """Match by a space's name, as in "Threads", "Cuda" or "Host", or by one instance or `dev_id`.

    A name also matches the allocations in that memory space, and the copies to or from it.
    """
    dev_id = getattr(space, "dev_id", space)
    if not isinstance(dev_id, str | int):
        raise TypeError(f"on_space needs a space, its name or its dev_id, not {space!r}")
    for known in ("Host", *SPACES, "Unknown"):
        if dev_id != known and str(dev_id).lower() == known.lower():
            raise ValueError(f"no space is named {space!r}; did you mean {known!r}?")

    def test(event: Any) -> bool:
        if isinstance(event, ev.DataEvent):
            return event.alloc.space == dev_id
        if isinstance(event, ev.BeginDeepCopyEvent):
            return dev_id in (event.src.space, event.dst.space)
        found = getattr(event, "dev_id", None)
        return isinstance(found, int) and dev_id in (found, ev.space_name(found))

    return Matcher(f"on_space({space!r})", lambda: test)

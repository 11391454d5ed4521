"""`Matcher`, and the matchers that test an event's type, name and fields.

The matchers that depend on which spans are open are in `_scopes.py`.
"""

import operator
import re
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any, Protocol, TypeAlias

import attrs

from kprof import events as ev
from kprof.common.devices import SPACES
from kprof.common.forks import fork_safe_lock
from kprof.core.eventset import check_callback, checked_types
from kprof.listeners._pairs import EventNames

#: Says whether an event matches. It may keep state, so it must be given every event, in order.
Predicate: TypeAlias = Callable[[Any], bool]


class Matcher:
    """A rule that selects events. Combine matchers with `&`, `|` and `~`.

    Make one with `named`, `of_type`, `in_region` or another function of `kprof.listeners`.
    Wherever a matcher is expected, a name, a compiled regular expression, an event type, a union
    of event types, an event or a function of the event is accepted too.

    Some matchers keep state, such as which regions are open. Each listener, and each use in an
    expression, gets separate state, so one matcher can safely be used in several places.

    `text` is the matcher's `repr`. `start` takes no arguments, and returns a function that says
    whether an event matches. It is called once for each use, to create that use's state.
    """

    def __init__(self, text: str, start: Callable[[], Predicate]) -> None:
        self._lock = fork_safe_lock()
        self._text = text
        self._new_predicate = start
        self._predicate: Predicate | None = None  # only for `__call__`

    def __call__(self, event: ev.Event) -> bool:
        """Return whether `event` matches, given the events of the earlier calls to this object."""
        with self._lock:
            if self._predicate is None:
                self._predicate = self._new_predicate()
            return self._predicate(event)

    def __and__(self, other: "MatcherLike") -> "Matcher":
        """Match the events that both matchers match."""
        return _combine(self, "&", operator.and_, as_matcher(other))

    def __rand__(self, other: "MatcherLike") -> "Matcher":
        return as_matcher(other) & self

    def __or__(self, other: "MatcherLike") -> "Matcher":
        """Match the events that either matcher matches."""
        return _combine(self, "|", operator.or_, as_matcher(other))

    def __ror__(self, other: "MatcherLike") -> "Matcher":
        return as_matcher(other) | self

    def __invert__(self) -> "Matcher":
        """Match the events that this matcher does not."""

        def new_predicate() -> Predicate:
            predicate = self._new_predicate()
            return lambda event: not predicate(event)

        return Matcher(f"~{self}", new_predicate)

    def __bool__(self) -> bool:
        raise TypeError("combine matchers with &, | and ~, in place of `and`, `or` and `not`")

    def __repr__(self) -> str:
        return self._text


#: Everything that is accepted where a matcher is expected. See `as_matcher`.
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
    """Convert any `MatcherLike` to a `Matcher`. In an event, default fields match anything."""
    if isinstance(value, Matcher):
        return value
    if isinstance(value, str):
        return named(value)
    if isinstance(value, re.Pattern):
        return name_matches(value)
    if isinstance(value, type):
        return of_type(value)
    if isinstance(value, UnionType):  # as in `PushRegionEvent | PopRegionEvent`
        return of_type(*value.__args__)
    if isinstance(value, ev.Event):
        return of_type(type(value), **_non_default_fields(value))
    if callable(value):
        return where(value)
    raise TypeError(
        f"{value!r} is not a matcher; pass one from kprof.listeners, a name, a compiled regex, "
        "an event type, an event, or a function of the event"
    )


def _combine(
    left: Matcher, symbol: str, operation: Callable[[bool, bool], bool], right: Matcher
) -> Matcher:
    def new_predicate() -> Predicate:
        first, second = left._new_predicate(), right._new_predicate()
        # No short-circuiting: either side may keep state, so both must get every event.
        return lambda event: operation(first(event), second(event))

    return Matcher(f"({left} {symbol} {right})", new_predicate)


def _stateless(text: str, predicate: Predicate) -> Matcher:
    """Return a matcher that keeps no state, so that all its uses can share one predicate."""
    return Matcher(text, lambda: predicate)


def where(predicate: Callable[[Any], object]) -> Matcher:
    """Match the events for which `predicate(event)` is true. It gets events of every type."""
    check_callback("a matcher", predicate)
    name = getattr(predicate, "__name__", type(predicate).__name__)
    return _stateless(f"where({name})", lambda event: bool(predicate(event)))


def of_type(*types: type[ev.Event], **fields: object) -> Matcher:
    """Match the events that are instances of any of `types`, and whose fields match `fields`.

    A type may be a trait: a base class such as `BeginEvent`. Each keyword names a field, and gives
    a value to compare it with, a compiled regular expression to search it for, or a function of
    the field's value. An `AllocDescriptor` field also accepts a dict of such conditions. For
    allocations and deallocations, the descriptor's fields can be given directly:

        of_type(BeginDeepCopyEvent, dst={"space": "Cuda"})
        of_type(AllocateDataEvent, size=lambda size: size > 10**6)
    """
    if not types:
        raise TypeError("of_type needs an event type, as in of_type(kprof.events.PushRegionEvent)")
    field_checks = [(cls, _fields_predicate(cls, fields)) for cls in checked_types(types)]

    def predicate(event: ev.Event) -> bool:
        return isinstance(event, types) and (
            not fields
            or any(isinstance(event, cls) and check(event) for cls, check in field_checks)
        )

    arguments = [ev.get_name(cls) for cls in types]
    for name, condition in fields.items():
        arguments.append(f"{name}={getattr(condition, '__name__', None) or repr(condition)}")
    return _stateless(f"of_type({', '.join(arguments)})", predicate)


def named(*names: str) -> Matcher:
    """Match the events that have any of these names.

    An allocation's name is its label, a copy has the names of its source and its destination, and
    a section's start has the section's name. An end event has no name: use `paired` to include it.
    """
    if not (names and all(isinstance(name, str) for name in names)):
        raise TypeError(f"named needs one or more strings, not {names!r}; see name_matches")
    return _by_name(f"named({', '.join(map(repr, names))})", frozenset(names).__contains__)


def name_matches(pattern: str | re.Pattern[str]) -> Matcher:
    """Match the events in whose name `re.search` finds `pattern`. Names are as for `named`."""
    regex = re.compile(pattern)
    regex.search("")  # raises for a bytes pattern here, and not later inside a listener
    return _by_name(f"name_matches({regex.pattern!r})", regex.search)


def _by_name(text: str, accepts_name: Callable[[str], object]) -> Matcher:
    def new_predicate() -> Predicate:
        names_of = EventNames()
        return lambda event: any(map(accepts_name, names_of(event)))

    return Matcher(text, new_predicate)


def with_id(event_id: int) -> Matcher:
    """Match the begin, the end and the device time that have this `event_id`.

    Ids are unique only within a process, so in a replay this may match a span in each process.
    """
    event_id = operator.index(event_id)
    return _stateless(
        f"with_id({event_id})", lambda event: getattr(event, "event_id", None) == event_id
    )


def on_space(space: str | int | _Space) -> Matcher:
    """Match the begins of kernels and fences, and the device times, on an execution space.

    `space` is a name such as "Threads", "Cuda" or "Host", which matches every instance of that
    space; or a space object or a `dev_id`, which matches one instance. A name also matches the
    allocations in the memory space of that name, and the copies to or from it.
    """
    name_or_id = getattr(space, "dev_id", space)
    if not isinstance(name_or_id, str | int):
        raise TypeError(f"on_space needs a space, its name or its dev_id, not {space!r}")
    for known in ("Host", *SPACES, "Unknown"):
        if name_or_id != known and str(name_or_id).lower() == known.lower():
            raise ValueError(f"no space is named {space!r}; did you mean {known!r}?")

    def predicate(event: Any) -> bool:
        if isinstance(event, ev.DataEvent):
            return event.alloc.space == name_or_id
        if isinstance(event, ev.BeginDeepCopyEvent):
            return name_or_id in (event.src.space, event.dst.space)
        dev_id = getattr(event, "dev_id", None)
        return isinstance(dev_id, int) and name_or_id in (dev_id, ev.space_name(dev_id))

    return _stateless(f"on_space({space!r})", predicate)


def _non_default_fields(instance: Any) -> dict[str, object]:
    """Return the fields of an event or an `AllocDescriptor` that differ from their defaults."""
    fields: dict[str, object] = {}
    for field in attrs.fields(type(instance)):
        value = getattr(instance, field.name)
        default = field.default
        if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
            default = default.factory(instance) if default.takes_self else default.factory()
        if field.eq and value != default:
            is_descriptor = isinstance(value, ev.AllocDescriptor)
            fields[field.name] = _non_default_fields(value) if is_descriptor else value
    return fields


def _fields_predicate(cls: type, conditions: Mapping[str, object]) -> Predicate:
    """Return a function that says whether an instance of `cls` meets each field's condition."""
    fields = attrs.fields_dict(cls)
    alloc_fields = attrs.fields_dict(ev.AllocDescriptor) if issubclass(cls, ev.DataEvent) else {}
    checks = []
    for name, condition in conditions.items():
        if name not in fields and name in alloc_fields:
            name, condition = "alloc", {name: condition}
        if name not in fields:
            known = ", ".join(key for key, field in (fields | alloc_fields).items() if field.eq)
            raise TypeError(f"{cls.__name__} has no field {name!r}; it has {known or 'none'}")
        checks.append((name, _value_predicate(condition, fields[name].type)))
    return lambda instance: all(check(getattr(instance, name)) for name, check in checks)


def _value_predicate(condition: object, field_type: object) -> Callable[[Any], object]:
    """Return a function that says whether a field's value meets `condition`. See `of_type`."""
    if isinstance(condition, dict) and field_type is ev.AllocDescriptor:
        return _fields_predicate(ev.AllocDescriptor, condition)
    if isinstance(condition, re.Pattern):
        return lambda value: isinstance(value, str) and condition.search(value)
    if callable(condition) and not isinstance(condition, type):
        return condition
    return lambda value: value == condition

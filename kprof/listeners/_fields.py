"""Matching some of an event's fields."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from kprof import events as ev


def given(value: Any) -> dict[str, object]:
    """Return the fields of an event or a block that are not at their defaults."""
    found: dict[str, object] = {}
    for field in attrs.fields(type(value)):
        own, default = getattr(value, field.name), field.default
        if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
            default = default.factory(*[value] * default.takes_self)
        if field.eq and own != default:
            found[field.name] = given(own) if isinstance(own, ev.AllocDescriptor) else own
    return found


def test_for(owner: type, wanted: Mapping[str, object]) -> Callable[[Any], bool]:
    fields = attrs.fields_dict(owner)
    block = attrs.fields_dict(ev.AllocDescriptor) if issubclass(owner, ev.DataEvent) else {}
    tests = []
    for name, value in wanted.items():
        if name not in fields and name in block:
            name, value = "alloc", {name: value}
        if name not in fields:
            known = ", ".join(key for key, field in (fields | block).items() if field.eq) or "none"
            raise TypeError(f"{owner.__name__} has no field {name!r}; it has {known}")
        tests.append((name, _value_test(value, fields[name].type)))
    return lambda actual: all(test(getattr(actual, name)) for name, test in tests)


def _value_test(wanted: object, kind: object) -> Callable[[Any], object]:
    if isinstance(wanted, dict) and kind is ev.AllocDescriptor:
        return test_for(ev.AllocDescriptor, wanted)
    if isinstance(wanted, re.Pattern):
        return lambda actual: isinstance(actual, str) and wanted.search(actual)
    if callable(wanted) and not isinstance(wanted, type):
        return wanted
    return lambda actual: actual == wanted


def text(value: object) -> str:
    return getattr(value, "__name__", None) or repr(value)

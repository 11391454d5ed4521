"""Works out what made a function's second or later compilation necessary."""

import re
from collections.abc import Iterator, Sequence
from enum import StrEnum

from kprof.analysis.schema import Change
from kprof.common.compilations import CompilationRecord, Kind

_MAX_COMPARED = 50  # a compilation is compared with this many of the latest ones
_ARRAY = re.compile(
    r"(?P<qualifiers>(?:\w+ )*)array\((?P<dtype>.*), (?P<ndim>\d+)d, (?P<layout>[CFA])\)"
)
_LAYOUTS = {"C": "C-contiguous", "F": "Fortran-contiguous", "A": "strided"}


class Changed(StrEnum):
    """What can differ between two compilations of a function."""

    DTYPE = "dtype"
    DIMENSIONS = "dimensions"
    LAYOUT = "layout"
    READ_ONLY = "read-only"
    ALIGNMENT = "alignment"
    OMITTED = "omitted"  # the argument was left to its default in one of them
    FUNCTION = "function"  # the argument is a function, and each is a type of its own
    TUPLE = "tuple"  # a tuple's length, or the types of its items
    TYPE = "type"
    ARGUMENT_COUNT = "argument-count"
    DEFINED_AGAIN = "defined-again"
    CAPTURED = "captured"  # a loop body of kprof's captures another function or constant
    FORCED = "forced"  # by its `recompile` method


def changes_since(earlier: Sequence[CompilationRecord], record: CompilationRecord) -> list[Change]:
    """Return how a compilation differs from the most similar of its function's `earlier` ones."""
    if not earlier:
        return []
    latest = earlier[-_MAX_COMPARED:]
    same_object = [each for each in latest if each.definition == record.definition]
    if not same_object:
        return [_change(Changed.DEFINED_AGAIN)]
    changes = min((list(_differences(each, record)) for each in same_object), key=len)
    if changes:
        return changes
    for index, text in enumerate(record.types):
        if text.startswith("function "):  # another object with the same name
            return [_change(Changed.FUNCTION, _argument_name(record, index), text, text)]
    return [_change(Changed.CAPTURED if record.kind == Kind.PATTERN else Changed.FORCED)]


def _change(
    what: Changed, argument: str | None = None, before: str | None = None, after: str | None = None
) -> Change:
    return Change(what=what.value, argument=argument, before=before, after=after)


def _argument_name(record: CompilationRecord, index: int) -> str:
    """Return an argument's name or, for one of `*args`, its position."""
    return record.arguments[index] if index < len(record.arguments) else str(index + 1)


def _differences(old: CompilationRecord, new: CompilationRecord) -> Iterator[Change]:
    if len(old.types) != len(new.types):
        yield _change(Changed.ARGUMENT_COUNT, None, str(len(old.types)), str(len(new.types)))
        return
    for index, (before, after) in enumerate(zip(old.types, new.types, strict=True)):
        if before != after:
            for what, *values in _type_differences(before, after):
                yield _change(what, _argument_name(new, index), *values)


def _type_differences(before: str, after: str) -> list[tuple[Changed, str, str]]:
    old, new = _ARRAY.fullmatch(before), _ARRAY.fullmatch(after)
    if old and new:
        old_parts, new_parts = _array_parts(old), _array_parts(new)
        different = [what for what in old_parts if old_parts[what] != new_parts[what]]
        if different:
            return [(what, old_parts[what], new_parts[what]) for what in different]
    if any(text.startswith("omitted(") for text in (before, after)):
        old_text, new_text = ("omitted" if t.startswith("omitted(") else t for t in (before, after))
        return [(Changed.OMITTED, old_text, new_text)]
    for what, prefixes in (
        (Changed.FUNCTION, ("function ",)),
        (Changed.TUPLE, ("Tuple(", "UniTuple(")),
    ):
        if before.startswith(prefixes) and after.startswith(prefixes):
            return [(what, before, after)]
    return [(Changed.TYPE, before, after)]


def _array_parts(match: re.Match[str]) -> dict[Changed, str]:
    qualifiers = match["qualifiers"].split()
    return {
        Changed.DTYPE: match["dtype"],
        Changed.DIMENSIONS: f"{match['ndim']}-D",
        Changed.LAYOUT: _LAYOUTS[match["layout"]],
        Changed.READ_ONLY: "read-only" if "readonly" in qualifiers else "writable",
        Changed.ALIGNMENT: "unaligned" if "unaligned" in qualifiers else "aligned",
    }

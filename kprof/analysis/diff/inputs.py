"""Reading and validating one input of `kprof diff`: a trace's summary, or one saved as JSON.

A saved summary may come from an older release, and may have been edited by hand. The summary of a
repeated run holds the shown repeat's values twice: at the top level, and in `repeats`. If the two
disagree, the top-level values are taken as an edit, which is applied to every repeat.
"""

import json
from typing import Any, NamedTuple, cast

from kprof.analysis.columns import Column, Unit, repeat_columns
from kprof.analysis.schema import SCHEMA, Narrowing, Peak, RepeatRow, RepeatSummary, narrowing_of
from kprof.analysis.summary.repeats import successful_repeats
from kprof.tracefile.errors import TraceError
from kprof.tracefile.selection import Selection

_HOW_TO_SAVE = "save one with `kprof report TRACE --format json -o FILE`"
_REQUIRED: Any = object()  # as a default: the key must be present
#: The default for each key of a row that cannot be null. Every other key defaults to None.
_ROW_DEFAULTS = {
    "name": _REQUIRED,
    "kind": _REQUIRED,
    "space": "",
    "calls": _REQUIRED,
    "threads": 1,
    "total_ns": _REQUIRED,
    "self_ns": _REQUIRED,
}
_TYPE_NAMES = {
    int: "a whole number, 0 or more",
    str: "text",
    list: "a list",
    dict: "an object",
    bool: "true or false",
}
_INTEGER_LIMIT = 2**128  # far larger numbers would overflow a float in the statistics
_MIN_EXIT_STATUS = -1000  # a negative status is a signal's number
#: The lists of a run that can be edited, and the keys that identify an entry in each.
_EDITABLE_LISTS = {"rows": ("name", "kind", "space"), "memory": ("space",)}


class DiffInput(NamedTuple):
    """The old or the new input of a comparison."""

    path: str
    runs: list[RepeatSummary]  # the successful repeats, or if there are none, the top-level run
    edited: bool  # whether the top-level values differ from those of the shown repeat
    complete: bool
    exit_status: int | None
    errors: list[str]  # the messages of its error findings, which say why it is incomplete
    short_of_cores: bool  # whether it has that finding
    command: list[str]
    hosts: list[str]
    processes: int
    engines: list[str]
    sampled: bool
    narrowing: Narrowing | None
    selection: Selection  # the patterns that it was recorded with
    missing_columns: set[str]  # the keys that none of its rows has, as in an older release's JSON


def input_from_json(path: str, content: bytes) -> DiffInput:
    """Parse the bytes of a saved summary. `path` is used in messages."""
    try:
        # This detects UTF-8, UTF-16 and UTF-32, with or without a BOM.
        data = json.loads(content, object_hook=_without_long_lists)
    except json.JSONDecodeError as error:
        reason = f"{error.msg}: line {error.lineno}" if content.strip() else "it is empty"
        message = f"{path} is not a trace or a JSON summary ({reason}); {_HOW_TO_SAVE}"
        raise TraceError(message) from None
    except (ValueError, RecursionError):
        raise TraceError(f"{path} is not a trace or a JSON summary; {_HOW_TO_SAVE}") from None
    return input_from_summary(path, data)


def _without_long_lists(item: dict[str, Any]) -> dict[str, Any]:
    """Drop a row's times by process and by rank as it is parsed. No comparison uses them."""
    item.pop("per_process_ns", None)
    item.pop("per_rank_ns", None)
    return item


def input_from_summary(path: str, data: object) -> DiffInput:
    """Validate a summary, and extract what a comparison needs. Raise `TraceError` if it is invalid.

    Keys that older releases did not write may be missing. `path` is used in messages.
    """
    try:
        return _parse_summary(path, _JsonObject(data, ""))
    except _MalformedError as error:
        raise TraceError(f"{path} is not a kprof summary ({error}); {_HOW_TO_SAVE}") from None


class _MalformedError(Exception):
    """A value in a summary is missing or has the wrong type."""


class _JsonObject:
    """A JSON object whose accessors check types.

    `location` is the object's position in the file, such as "rows[0].", for error messages.
    """

    def __init__(self, data: object, location: str) -> None:
        if not isinstance(data, dict):
            raise _MalformedError(f"{location.rstrip('.') or 'it'} is not an object")
        self._data = data
        self._location = location

    def __contains__(self, key: str) -> bool:
        return key in self._data

    def get(self, key: str, expected: type, default: Any = _REQUIRED) -> Any:
        """Return the value of `key`, which must have type `expected`, or `default` if absent."""
        value: Any = self._data.get(key)
        if value is None:
            if default is _REQUIRED:
                raise _MalformedError(f"{self._location}{key} is missing")
            return default
        if expected is int and type(value) is float and abs(value) < _INTEGER_LIMIT:
            value = round(value)  # some tools rewrite large integers as, say, 1.5e9
        minimum = _MIN_EXIT_STATUS if key == "exit_status" else 0
        out_of_range = type(value) is int and not minimum <= value < _INTEGER_LIMIT
        if out_of_range or type(value) is not expected:
            raise _MalformedError(f"{self._location}{key} is not {_TYPE_NAMES[expected]}")
        return value

    def child(self, key: str) -> "_JsonObject":
        """Return the object under `key`, or an empty one if the key is missing."""
        return _JsonObject(self.get(key, dict, {}), f"{self._location}{key}.")

    def children(self, key: str, required: bool = False) -> list["_JsonObject"]:
        """Return the objects in the list under `key`."""
        items = self.get(key, list, _REQUIRED if required else [])
        return [
            _JsonObject(item, f"{self._location}{key}[{index}].")
            for index, item in enumerate(items)
        ]


def _parse_summary(path: str, summary: _JsonObject) -> DiffInput:
    schema = summary.get("schema", int)
    if schema > SCHEMA:
        raise TraceError(
            f"{path} has schema {schema}, but this kprof reads schema {SCHEMA}; upgrade kprof"
        )
    meta = summary.child("meta")
    narrowing = _parse_narrowing(summary.child("narrowing"))
    exit_status = meta.get("exit_status", int, None)
    top_level = _parse_run(summary, exit_status)
    repeats = [
        _parse_run(repeat, repeat.get("exit_status", int, None))
        for repeat in summary.children("repeats")
    ]
    shown = next((repeat for repeat in repeats if repeat["shown"]), top_level)
    edited = any(_entries(top_level, name) != _entries(shown, name) for name in _EDITABLE_LISTS)
    runs = successful_repeats(repeats)
    if not runs:
        runs = [top_level]
    elif edited:
        runs = _apply_edits(top_level, shown, runs)
    rows = summary.children("rows")
    return DiffInput(
        path=path,
        runs=runs,
        edited=edited,
        complete=all(run["complete"] for run in (top_level, *repeats)),
        exit_status=exit_status,
        errors=[
            finding.get("message", str, "")
            for finding in summary.children("findings")
            if finding.get("severity", str, "") == "error"
        ],
        short_of_cores=any(
            finding.get("code", str, "") == "short-of-cores"
            for finding in summary.children("findings")
        ),
        command=list(map(str, meta.get("command", list, []))),
        hosts=list(map(str, meta.get("hosts", list, []))),
        processes=summary.get("processes", int, 1),
        engines=sorted(
            {process.get("engine", str, "") for process in meta.children("processes")} - {""}
        ),
        sampled=bool(summary.get("samples", list, [])),
        narrowing=narrowing,
        selection=Selection(
            *(
                tuple(map(str, summary.child("selection").get(key, list, [])))
                for key in Selection._fields
            )
        ),
        missing_columns={
            column.key for column in repeat_columns() if not any(column.key in row for row in rows)
        },
    )


def _parse_narrowing(narrowing: _JsonObject) -> Narrowing | None:
    return narrowing_of(
        narrowing.get("within", str, None),
        narrowing.get("skip_first", int, 0),
        narrowing.get("from_ns", int, None),
        narrowing.get("to_ns", int, None),
    )


def _parse_run(run: _JsonObject, exit_status: int | None) -> RepeatSummary:
    """Parse one entry of `repeats`, or the top level of a summary, which has the same keys."""
    columns = repeat_columns()
    rows = [_parse_row(row, columns) for row in run.children("rows", required=True)]
    if len({(row["name"], row["kind"], row["space"]) for row in rows}) < len(rows):
        raise _MalformedError("a row occurs twice")
    return RepeatSummary(
        number=run.get("number", int, 1),
        shown=run.get("shown", bool, False),
        complete=run.get("complete", bool),
        exit_status=exit_status,
        wall_ns=run.get("wall_ns", int),
        untracked_ns=run.get("untracked_ns", int, 0),
        reference_ns=run.get("reference_ns", int, None),
        reference_min_ns=run.get("reference_min_ns", int, None),
        memory=[
            Peak(space=memory.get("space", str), peak_bytes=memory.get("peak_bytes", int))
            for memory in run.children("memory")
        ],
        rows=rows,
    )


def _parse_row(row: _JsonObject, columns: list[Column]) -> RepeatRow:
    values = {}
    for column in columns:
        expected = str if column.unit is Unit.TEXT else int
        values[column.key] = row.get(column.key, expected, _ROW_DEFAULTS.get(column.key))
    return cast(RepeatRow, values)


def _apply_edits(
    edited: RepeatSummary, original: RepeatSummary, runs: list[RepeatSummary]
) -> list[RepeatSummary]:
    """Return `runs` with each value scaled by the factor between `original` and `edited`.

    An edit that adds or removes an entry, or changes a value to or from zero, has no such factor.
    The result is then `[edited]`, a single run.
    """
    scaled_runs = [dict(run) for run in runs]
    for list_name in _EDITABLE_LISTS:
        before, after = _entries(original, list_name), _entries(edited, list_name)
        if before.keys() != after.keys():
            return [edited]
        edits = {key: _changed_values(before[key], after[key]) for key in before}
        if not all(old and new for changes in edits.values() for old, new in changes.values()):
            return [edited]
        for run, scaled_run in zip(runs, scaled_runs, strict=True):
            scaled_run[list_name] = [
                _scaled(entry, edits.get(key, {}))
                for key, entry in _entries(run, list_name).items()
            ]
    return cast(list[RepeatSummary], scaled_runs)


def _changed_values(before: dict[str, Any], after: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Return the old and the new value for each key whose value differs."""
    return {key: (before[key], after[key]) for key in before if before[key] != after[key]}


def _scaled(entry: dict[str, Any], changes: dict[str, tuple[int, int]]) -> dict[str, Any]:
    return entry | {
        key: entry[key] * new // old for key, (old, new) in changes.items() if entry[key]
    }


def _entries(run: Any, list_name: str) -> dict[tuple[str, ...], dict[str, Any]]:
    """Return the entries of a run's "rows" or "memory", by the values that identify them."""
    identifying_keys = _EDITABLE_LISTS[list_name]
    return {tuple(entry[key] for key in identifying_keys): entry for entry in run[list_name]}

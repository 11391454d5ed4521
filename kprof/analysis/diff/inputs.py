"""A saved summary of repeats whose plain figures were edited, and not those of each repeat.

One side of a comparison, from a trace's summary or from one that was saved as JSON.
"""

import json
from typing import Any, NamedTuple, cast

from kprof.analysis.schema import SCHEMA, Narrowing, Peak, RepeatFigures, RepeatRow
from kprof.analysis.summary.repeats import sound
from kprof.tracefile.errors import TraceError

_TABLES = {"rows": ("name", "kind", "space"), "memory": ("space",)}


def is_edited(plain: RepeatFigures, shown: RepeatFigures) -> bool:
    return any(_entries(plain, table) != _entries(shown, table) for table in _TABLES)


def carry_over(
    plain: RepeatFigures, shown: RepeatFigures, runs: list[RepeatFigures]
) -> list[RepeatFigures]:
    """Scale each run as `shown` was scaled to `plain`. If that is no scaling, keep only `plain`."""
    scaled = [dict(run) for run in runs]
    for table in _TABLES:
        before, after = _entries(shown, table), _entries(plain, table)
        if before.keys() != after.keys():
            return [plain]
        changes = {
            key: {
                name: (old, new) for name, old in entry.items() if old != (new := after[key][name])
            }
            for key, entry in before.items()
        }
        if not all(old and new for each in changes.values() for old, new in each.values()):
            return [plain]
        for run, result in zip(runs, scaled, strict=True):
            entries = _entries(run, table).items()
            result[table] = [_scale(entry, changes.get(key, {})) for key, entry in entries]
    return cast(list[RepeatFigures], scaled)


def _scale(entry: dict[str, Any], changes: dict[str, tuple[int, int]]) -> dict[str, Any]:
    return entry | {
        name: entry[name] * new // old for name, (old, new) in changes.items() if entry[name]
    }


def _entries(run: Any, table: str) -> dict[tuple[str, ...], dict[str, Any]]:
    return {tuple(entry[key] for key in _TABLES[table]): entry for entry in run[table]}


_REQUIRED: Any = object()
_WORDS = {int: "a whole number, 0 or more", str: "text", list: "a list", dict: "an object"}
_FIX = "save one with `kprof report TRACE --format json -o FILE`"


class DiffInput(NamedTuple):
    path: str
    runs: list[RepeatFigures]  # the sound ones, or else the one that the summary shows
    edited: bool  # its plain figures are not those of the repeat that it shows
    complete: bool
    exit_status: int | None
    losses: list[str]  # why it is not complete
    command: list[str]
    hosts: list[str]
    processes: int
    engines: list[str]
    sampled: bool
    narrowing: Narrowing | None


class _MalformedError(Exception):
    pass


def read_side(path: str, content: bytes) -> DiffInput:
    try:
        data = json.loads(content)  # which knows UTF-8, -16 and -32, with or without a BOM
    except json.JSONDecodeError as error:
        why = f"{error.msg}: line {error.lineno}" if content.strip() else "it is empty"
        raise TraceError(f"{path} is not a trace or a JSON summary ({why}); {_FIX}") from None
    except (ValueError, RecursionError):
        raise TraceError(f"{path} is not a trace or a JSON summary; {_FIX}") from None
    return side_of(path, data)


def side_of(path: str, data: object) -> DiffInput:
    """Check and take what a comparison needs. Keys that older versions lack may be missing."""
    try:
        top = _Object(data, "")
        if (schema := top.get("schema", int)) > SCHEMA:
            raise TraceError(
                f"{path} has schema {schema}, but this kprof reads schema {SCHEMA}; upgrade kprof"
            )
        meta, part = top.part("meta"), top.part("narrowing")
        status = meta.get("exit_status", int, None)
        plain = _run(top, status)
        repeats = [_run(one, one.get("exit_status", int, None)) for one in top.each("repeats")]
        within, skip_first = part.get("within", str, None), part.get("skip_first", int, 0)
        losses = [one for one in top.each("findings") if one.get("severity", str, "") == "error"]
        narrowed = within is not None or skip_first
        runs = sound(repeats) or [plain]
        shown = next((one for one in repeats if one["shown"]), plain)
        edited = is_edited(plain, shown)
        return DiffInput(
            path,
            carry_over(plain, shown, runs) if edited and sound(repeats) else runs,
            edited,
            plain["complete"] and all(one["complete"] for one in repeats),
            status,
            [one.get("message", str, "") for one in losses],
            list(map(str, meta.get("command", list, []))),
            list(map(str, meta.get("hosts", list, []))),
            top.get("processes", int, 1),
            sorted({one.get("engine", str, "") for one in meta.each("processes")} - {""}),
            bool(top.get("samples", list, [])),
            Narrowing(within=within, skip_first=skip_first) if narrowed else None,
        )
    except _MalformedError as error:
        raise TraceError(f"{path} is not a kprof summary ({error}); {_FIX}") from None


class _Object:
    """A JSON object that knows its place in the file."""

    def __init__(self, data: object, place: str) -> None:
        if not isinstance(data, dict):
            raise _MalformedError(f"{place.rstrip('.') or 'it'} is not an object")
        self._data, self._place = data, place

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value: Any = self._data.get(key)
        if value is None:
            if default is _REQUIRED:
                raise _MalformedError(f"{self._place}{key} is missing")
            return default
        if kind is int and type(value) is float and abs(value) < 2**128:
            value = round(value)  # some tools rewrite large numbers as 1.5e9
        is_wild = type(value) is int and not -1000 * (key == "exit_status") <= value < 2**128
        if is_wild or type(value) is not kind:
            raise _MalformedError(f"{self._place}{key} is not {_WORDS.get(kind, 'true or false')}")
        return value

    def part(self, key: str) -> "_Object":
        return _Object(self.get(key, dict, {}), f"{self._place}{key}.")

    def each(self, key: str, required: bool = False) -> list["_Object"]:
        items = self.get(key, list, _REQUIRED if required else [])
        return [_Object(item, f"{self._place}{key}[{n}].") for n, item in enumerate(items)]


def _run(data: _Object, exit_status: int | None) -> RepeatFigures:
    rows = list(map(_row, data.each("rows", required=True)))
    if len({(row["name"], row["kind"], row["space"]) for row in rows}) < len(rows):
        raise _MalformedError("a row occurs twice")
    return RepeatFigures(
        number=data.get("number", int, 1),
        shown=data.get("shown", bool, False),
        complete=data.get("complete", bool),
        exit_status=exit_status,
        wall_ns=data.get("wall_ns", int),
        untracked_ns=data.get("untracked_ns", int, 0),
        reference_ns=data.get("reference_ns", int, None),
        reference_min_ns=data.get("reference_min_ns", int, None),
        memory=[
            Peak(space=one.get("space", str), peak_bytes=one.get("peak_bytes", int))
            for one in data.each("memory")
        ],
        rows=rows,
    )


def _row(data: _Object) -> RepeatRow:
    return RepeatRow(
        name=data.get("name", str),
        kind=data.get("kind", str),
        space=data.get("space", str, ""),
        calls=data.get("calls", int),
        threads=data.get("threads", int, 1),
        total_ns=data.get("total_ns", int),
        self_ns=data.get("self_ns", int),
        min_ns=data.get("min_ns", int, None),
        p50_ns=data.get("p50_ns", int, None),
        device_ns=data.get("device_ns", int, None),
        device_calls=data.get("device_calls", int, None),
    )

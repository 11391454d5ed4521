"""Builds `rows[].signatures`, `compilations` and `compile_time` from what each process recorded."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kprof.analysis.compilation.causes import changes_since
from kprof.analysis.schema import (
    KERNEL_KINDS,
    Compilation,
    CompileTime,
    Row,
    Signature,
    SummaryData,
)
from kprof.common.compilations import CompilationRecord, Kind, SignatureRecord
from kprof.common.compiled_code import NUMBA_STARTUP
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import IntArray

NUMBER_BITS = 5
UNNUMBERED = fmt.MAX_SIGNATURE + 1  # in place of a number, for a span that cannot carry one
_PHASES = ("typing_ns", "lowering_ns", "llvm_ns")


class TimedCompilation(NamedTuple):
    """A compilation's record, with the times of its span."""

    record: CompilationRecord
    total_ns: int | None  # None if the span is not among those that were read
    self_ns: int


class ProcessCompilations(NamedTuple):
    """What one trace file says. A signature is given as its function's name and its number."""

    host: str
    pid: int
    parent_pid: int
    signatures: dict[tuple[str, int], SignatureRecord]
    linked: set[tuple[str, int]]  # the signatures that other compiled code uses
    compilations: list[TimedCompilation]  # in the order in which they ended
    # Keys and sums. A key has the row, and in its low NUMBER_BITS the signature's number.
    calls: tuple[IntArray, IntArray]
    times_ns: tuple[IntArray, IntArray]
    is_running: bool


class _Calls:
    """The calls of one row, by the types of the signature that they ran."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.times_ns: Counter[str] = Counter()
        self.unknown: set[str] = set()  # the signatures that some other calls may have run


def add_to_summary(
    summary: SummaryData, rows: Mapping[int, Row], processes: Sequence[ProcessCompilations]
) -> None:
    """Fill in the summary's keys, and the signatures of its `rows`, which are given by number."""
    if not any(process.signatures or process.compilations for process in processes):
        return
    by_pid = {(process.host, process.pid): process for process in processes}
    tables = [_signature_table(process, by_pid) for process in processes]
    places: dict[str, tuple[str, int]] = {}
    compile_ns: defaultdict[str, dict[str, int]] = defaultdict(dict)  # by name and types
    for process, table in zip(processes, tables, strict=True):
        for name, numbered in table.items():
            for known in numbered.values():
                places.setdefault(name, (known.file, known.line))
                compile_ns[name].setdefault(known.types, 0)
        for compiled, total_ns, _ in process.compilations:
            if signature := table.get(compiled.name, {}).get(compiled.signature):
                compile_ns[compiled.name][signature.types] += total_ns or 0

    functions = _functions_of_rows(rows, places)
    calls = {number: _Calls() for number in functions}
    for process, table in zip(processes, tables, strict=True):
        _add_calls(process, table, functions, calls)
    called: defaultdict[str, set[str]] = defaultdict(set)
    possibly_called: defaultdict[str, set[str]] = defaultdict(set)
    for number, name in functions.items():
        row, counted = rows[number], calls[number]
        called[name].update(counted.times_ns)
        possibly_called[name].update(compile_ns[name] if row["unfinished"] else counted.unknown)
        row["signatures"] = [
            Signature(
                types=types,
                calls=None if types in counted.unknown else counted.calls[types],
                total_ns=None if types in counted.unknown else counted.times_ns[types],
                compile_ns=ns,
            )
            for types, ns in compile_ns[name].items()
        ]
    for process, table in zip(processes, tables, strict=True):
        for name, number in process.linked:
            if linked := table.get(name, {}).get(number):
                called[name].add(linked.types)

    saw_everything = (
        summary["complete"]
        and not (summary["narrowing"] or summary["selection"])
        and not (summary["paused_ns"] or summary["running"])
        and not any(process.is_running for process in processes)
        and not any(row["name"] == fmt.OVERFLOW_NAME for row in rows.values())
    )
    compile_rows = {row["name"]: row for row in rows.values() if row["kind"] == "compile"}
    entries = []
    for record, entry in _entries(processes, compile_rows):
        if entry["types"] in called[record.name]:
            entry["used"] = True
        elif entry["types"] is not None and entry["types"] not in possibly_called[record.name]:
            entry["used"] = False if saw_everything and record.calls_recorded else None
        entries.append(entry)
    summary["compilations"] = _added_up(entries)
    if entries:
        summary["compile_time"] = _compile_time(summary["compilations"], compile_rows)


_Table = dict[str, dict[int, SignatureRecord]]  # a process's signatures, by name and number


def _signature_table(
    process: ProcessCompilations, by_pid: Mapping[tuple[str, int], ProcessCompilations]
) -> _Table:
    """Return a process's signatures. A forked one also has those that its ancestors compiled."""
    lineage = [process]
    while parent := by_pid.get((process.host, lineage[-1].parent_pid)):
        if any(parent is member for member in lineage):  # a pid was used again
            break
        lineage.append(parent)
    table: _Table = {}
    for member in reversed(lineage):
        for (name, number), record in sorted(member.signatures.items()):
            table.setdefault(name, {})[number] = record
    return table


def _functions_of_rows(
    rows: Mapping[int, Row], places: Mapping[str, tuple[str, int]]
) -> dict[int, str]:
    """Return the name of the function whose calls each row has, for the rows that have one.

    An annotation or a ufunc's method gives the row another name, but keeps the function's location.
    """
    by_place = defaultdict(list)
    for name, place in places.items():
        by_place[place].append(name)
    functions = {}
    for number, row in rows.items():
        if row["kind"] in (*KERNEL_KINDS, "region"):
            names = by_place.get((row["file"] or "", row["line"] or 0), [])
            if row["name"] in names or (row["name"] in places and row["kind"] != "region"):
                functions[number] = row["name"]
            elif len(names) == 1 and row["file"]:
                functions[number] = names[0]
    return functions


def _add_calls(
    process: ProcessCompilations,
    table: _Table,
    functions: Mapping[int, str],
    calls: Mapping[int, _Calls],
) -> None:
    """Give each of a process's calls to its signature, or else note those that it may have run."""
    for is_time, (keys, amounts) in enumerate((process.calls, process.times_ns)):
        wanted = np.isin(keys >> NUMBER_BITS, list(functions))
        for key, amount in zip(keys[wanted].tolist(), amounts[wanted].tolist(), strict=True):
            row, number = divmod(key, 1 << NUMBER_BITS)
            candidates = _candidates(table.get(functions[row], {}), number)
            if len(candidates) == 1:
                (calls[row].times_ns if is_time else calls[row].calls)[candidates.pop()] += amount
            else:
                calls[row].unknown |= candidates


def _candidates(signatures: Mapping[int, SignatureRecord], number: int) -> set[str]:
    """Return the types of the signatures that a call whose end has `number` may have run."""
    return {
        record.types
        for other, record in signatures.items()
        if number in (UNNUMBERED, min(other, fmt.MAX_SIGNATURE)) or not (number or record.numbered)
    }


def _entries(
    processes: Sequence[ProcessCompilations], compile_rows: Mapping[str, Row]
) -> Iterator[tuple[CompilationRecord, Compilation]]:
    """Yield an entry for each compilation that has a span, without saying whether it was used."""
    for process in processes:
        earlier: defaultdict[str, list[CompilationRecord]] = defaultdict(list)
        for record, total_ns, self_ns in process.compilations:
            has_signature = record.signature >= 0
            changes = changes_since(earlier[record.name], record) if has_signature else []
            if has_signature:
                earlier[record.name].append(record)
            if total_ns is None or (row := compile_rows.get(record.name)) is None:
                continue
            phases_ns = [max(getattr(record, phase), 0) for phase in _PHASES]
            if sum(phases_ns) > self_ns:  # the compiler ran a span of the program's
                phases_ns = [ns * max(self_ns, 0) // (sum(phases_ns) or 1) for ns in phases_ns]
            yield (
                record,
                Compilation(
                    name=record.name,
                    file=row["file"],
                    line=row["line"],
                    kind=record.kind if record.kind in tuple(Kind) else Kind.OTHER.value,
                    library=record.library or None,
                    types=", ".join(record.types) if has_signature else None,
                    count=1,
                    total_ns=total_ns,
                    self_ns=self_ns,
                    typing_ns=phases_ns[0],
                    lowering_ns=phases_ns[1],
                    llvm_ns=phases_ns[2],
                    eager=record.eager,
                    needed_by=record.needed_by or None,
                    importing=record.importing or None,
                    caller_file=record.caller_file or None,
                    caller_line=max(record.caller_line, 0) or None,
                    changes=changes,
                    cache=record.cache,
                    cache_reason=record.cache_reason or None,
                    used=None,
                ),
            )


def _added_up(entries: Sequence[Compilation]) -> list[Compilation]:
    """Merge the entries that differ only in their times, and sort them longest first."""
    summed = ("count", "total_ns", "self_ns", *_PHASES)
    merged: dict[str, Compilation] = {}
    for entry in entries:
        key = json.dumps([value for name, value in entry.items() if name not in summed])
        if (first := merged.setdefault(key, entry)) is not entry:
            for name in summed:
                first[name] += entry[name]  # type: ignore[literal-required]
    return sorted(merged.values(), key=lambda entry: -entry["self_ns"])


def _compile_time(entries: Sequence[Compilation], rows: Mapping[str, Row]) -> CompileTime:
    compiled = [entry for entry in entries if entry["cache"] != "hit"]
    typing_ns = sum(entry["typing_ns"] for entry in compiled)
    lowering_ns = sum(entry["lowering_ns"] for entry in compiled)
    llvm_ns = sum(entry["llvm_ns"] for entry in compiled)
    cache_load_ns = sum(entry["self_ns"] for entry in entries if entry["cache"] == "hit")
    startup_ns = rows[NUMBA_STARTUP]["self_ns"] if NUMBA_STARTUP in rows else 0
    total_ns = sum(row["self_ns"] for row in rows.values())
    return CompileTime(
        total_ns=total_ns,
        typing_ns=typing_ns,
        lowering_ns=lowering_ns,
        llvm_ns=llvm_ns,
        cache_load_ns=cache_load_ns,
        startup_ns=startup_ns,
        other_ns=total_ns - typing_ns - lowering_ns - llvm_ns - cache_load_ns - startup_ns,
        import_ns=sum(entry["self_ns"] for entry in entries if entry["importing"]),
    )

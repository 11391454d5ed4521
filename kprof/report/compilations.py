"""What every view says about signatures and compilations."""

import re
from collections import Counter
from collections.abc import Sequence

from kprof.analysis.compilation.words import changes_text, miss_text, phases_text
from kprof.analysis.schema import Compilation, Row, Signature, SummaryData
from kprof.common import units
from kprof.common.compilations import PERMANENT_MISSES
from kprof.report.phrases import comma_separated
from kprof.report.tables import TableLine, ValueTable

SIGNATURE_HEADINGS = ("calls", "total", "mean", "compiling")
COMPILATION_HEADINGS = ("self", "typing", "lowering", "LLVM")
_MAX_SIGNATURE_NOTES = 3
_ARRAY = re.compile(r"array\((\w+), (\d+)d, ([CFA])\)")
_LAYOUTS = {"C": "contiguous", "F": "Fortran-order", "A": "strided"}


def split_text(summary: SummaryData) -> str:
    """Say how compilation divides into phases, and how much of it was at import, or return ""."""
    times = summary["compile_time"]
    if times is None or not (phases := phases_text(times)):
        return ""
    compiled = (entry for entry in summary["compilations"] if entry["cache"] != "hit")
    import_ns = sum(entry["self_ns"] for entry in compiled if entry["importing"])
    return f"{phases}; {units.duration(import_ns)} during imports" if import_ns else phases


def signature_notes(row: Row) -> list[str]:
    """Return a line for each of a row's longest signatures, if its calls ran more than one."""
    called = [signature for signature in row["signatures"] or () if signature["calls"]]
    if len(called) < 2:
        return []
    called.sort(key=lambda signature: -(signature["total_ns"] or 0))
    notes = [
        f"{text}: {units.plural(signature['calls'] or 0, 'call')}, "
        f"{units.duration(signature['total_ns'])}"
        for text, signature in zip(_distinguishing_texts(called), called, strict=True)
    ]
    if len(notes) > _MAX_SIGNATURE_NOTES:
        shown = _MAX_SIGNATURE_NOTES - 1
        notes[shown:] = [f"and {len(notes) - shown:,} more signatures"]
    return notes


def _distinguishing_texts(signatures: Sequence[Signature]) -> list[str]:
    """Return the types of each signature in plain words, without those that all of them share."""
    split = [_split_types(signature["types"]) for signature in signatures]
    if len(set(map(len, split))) == 1:
        varies = [len(set(column)) > 1 for column in zip(*split, strict=True)]
        split = [[text for text, keep in zip(each, varies, strict=True) if keep] for each in split]
    return [_plain_types(", ".join(each)) or "no arguments" for each in split]


def _split_types(types: str) -> list[str]:
    """Split a signature at the commas that are outside all brackets."""
    parts: list[str] = []
    for piece in types.split(", "):
        if parts and sum(map(parts[-1].count, "([<")) > sum(map(parts[-1].count, ")]>")):
            parts[-1] += f", {piece}"
        else:
            parts.append(piece)
    return parts


def _plain_types(types: str) -> str:
    return _ARRAY.sub(lambda match: f"{_LAYOUTS[match[3]]} {match[2]}-D {match[1]}", types)


def cache_note(summary: SummaryData, name: str) -> str:
    """Say why the function with this name missed its cache, or return "" if it did not."""
    missed = (each for each in summary["compilations"] if each["cache"] == "miss")
    entry = next((each for each in missed if each["name"] == name and each["cache_reason"]), None)
    return _cache_text(entry) if entry else ""


def _cause_note(summary: SummaryData, name: str) -> str:
    """Say why the function with this name was compiled, if that was not for its first call."""
    entries = [entry for entry in summary["compilations"] if entry["name"] == name]
    entries = [entry for entry in entries if entry["types"] is not None]
    causes: Counter[str] = Counter()
    for entry in entries:
        if entry["changes"] and entry["cache"] != "hit" and not entry["eager"]:
            causes[changes_text(entry["changes"])] += entry["total_ns"]
    details = []
    if entries and all(entry["importing"] for entry in entries):
        details.append("at import")
    if unused := [entry for entry in entries if entry["used"] is False]:
        is_all = len(unused) == len(entries)
        details.append(
            "never used" if is_all else f"{units.plural(len(unused), 'signature')} unused"
        )
    if causes:
        details.append(f"again because {causes.most_common(1)[0][0]}")
    return comma_separated(details)


def compilation_notes(summary: SummaryData, name: str) -> list[str]:
    """Return a line on why this function was compiled, and one on its cache, where there is one."""
    return list(filter(None, [_cause_note(summary, name), cache_note(summary, name)]))


def row_note(summary: SummaryData, row: Row) -> str:
    """Return in one line what is known of a row's signatures, or of why it was compiled."""
    if row["kind"] == "compile":
        return comma_separated(compilation_notes(summary, row["name"]))
    return "; ".join(signature_notes(row))


def reason_text(entry: Compilation) -> str:
    """Say all that is known of why one compilation happened."""
    details = [f"{entry['count']:,} times" if entry["count"] > 1 else ""]
    if entry["needed_by"]:
        details.append(f"called by {entry['needed_by']}")
    if entry["eager"]:
        details.append("declared")
    elif entry["changes"]:
        details.append(changes_text(entry["changes"]))
    if entry["importing"]:
        details.append(f"importing {entry['importing']}")
    if entry["used"] is False:
        details.append("never used")
    return "; ".join(filter(None, [*details, _cache_text(entry)]))


def _cache_text(entry: Compilation) -> str:
    if entry["cache"] == "hit":
        return "loaded from the cache"
    if entry["cache_reason"] in PERMANENT_MISSES:
        return f"cannot be cached: {miss_text(entry['cache_reason'])}"
    return f"missed the cache: {miss_text(entry['cache_reason'])}" if entry["cache_reason"] else ""


def title(entry: Compilation) -> str:
    """Return a compilation's function, with its types if it has any."""
    types = entry["types"]
    return entry["name"] if types is None else f"{entry['name']}({_plain_types(types)})"


def compilation_cells(entry: Compilation) -> list[str]:
    """Return the values under `COMPILATION_HEADINGS`."""
    phases_ns = (entry["typing_ns"], entry["lowering_ns"], entry["llvm_ns"])
    return [units.duration(entry["self_ns"]), *(units.duration(ns or None) for ns in phases_ns)]


def compilation_table(summary: SummaryData, limit: int) -> ValueTable:
    """Return the phases of up to `limit` compilations, in the order of the summary's."""
    entries = summary["compilations"]
    lines = [TableLine(title(each), "compile", compilation_cells(each)) for each in entries[:limit]]
    return ValueTable("Each compilation", COMPILATION_HEADINGS, lines, len(entries) - len(lines))


def signature_table(summary: SummaryData, limit: int) -> ValueTable:
    """Return up to `limit` signatures of the rows that have several, the longest row's first."""
    lines = []
    for row in summary["rows"]:
        if len(signatures := row["signatures"] or []) > 1:
            for text, signature in zip(_distinguishing_texts(signatures), signatures, strict=True):
                cells = _signature_cells(signature)
                lines.append(TableLine(f"{row['name']}: {text}", row["kind"], cells))
    return ValueTable("Signatures", SIGNATURE_HEADINGS, lines[:limit], max(len(lines) - limit, 0))


def _signature_cells(signature: Signature) -> list[str]:
    calls, total_ns = signature["calls"], signature["total_ns"]
    mean_ns = total_ns / calls if calls and total_ns is not None else None
    times_ns = (total_ns, mean_ns, signature["compile_ns"] or None)
    return ["-" if calls is None else units.count(calls), *map(units.duration, times_ns)]

"""`import-heavy`: importing libraries took much of the run, and these lines did it."""

import ast
from collections import Counter
from collections.abc import Iterator, Mapping

from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.quoting import quote
from kprof.analysis.lines.profile import ImportKey
from kprof.analysis.schema import Finding, finding
from kprof.common.text import location_text
from kprof.common.units import duration

_MIN_IMPORT_NS = 2 * 10**9  # in each process
_MIN_SHARE = 0.25  # of the sampled CPU time
_MIN_NAMED_SHARE = 0.1  # of the time in imports
_MAX_NAMED = 3
_UNAVOIDABLE = {"kprof", "numba", "numpy"}


def import_heavy(code: HotCode, import_ns: Mapping[ImportKey, int]) -> Iterator[Finding]:
    """Yield a finding that names the lines with the slowest imports, given each one's CPU time."""
    if not (sampling := code.summary["sampling"]):
        return
    processes = len(code.summary["meta"]["processes"])
    min_ns = max(_MIN_IMPORT_NS * processes, _MIN_SHARE * sampling["cpu_ns"])
    if sum(import_ns.values()) < min_ns:  # so most runs parse no file for this
        return
    by_line: Counter[tuple[str, int]] = Counter()
    causes: dict[tuple[str, int], str] = {}
    for key, cpu_ns in sorted(import_ns.items(), key=lambda item: (-item[1], item[0])):
        modules = _modules_at(code, key)
        if not modules or any(each.partition(".")[0] not in _UNAVOIDABLE for each in modules):
            by_line[key.file, key.line] += cpu_ns
            causes.setdefault((key.file, key.line), _cause(key, modules))
    if by_line.total() < min_ns:
        return
    first, *others = by_line.most_common(_MAX_NAMED)
    slowest = [first, *(each for each in others if each[1] >= _MIN_NAMED_SHARE * by_line.total())]
    texts = (f"{duration(ns)} {causes[place]} ({location_text(*place)})" for place, ns in slowest)
    message = (
        f"Imports took {duration(sampling['import_ns'])} of CPU time: {', '.join(texts)}. Import a "
        "library only where it is needed, or do more work in each run."
    )
    lines = [{"file": file, "line": line, "cpu_ns": ns} for (file, line), ns in slowest]
    (file, line), _ = first
    yield finding("import-heavy", "info", "", message, file=file, line=line, lines=lines)


def _modules_at(code: HotCode, key: ImportKey) -> list[str]:
    """Return the modules that a line names, if it is an import statement."""
    tree = code.tree_of(key.file)
    match tree.statements_at(key.line)[-1:] if tree else []:
        case [ast.Import(names)]:
            return [each.name for each in names]
        case [ast.ImportFrom(module=str(module))]:
            return [module]
    return []


def _cause(key: ImportKey, modules: list[str]) -> str:
    if modules:
        return f"for {quote(' and '.join(modules), 'an import')}"
    # The import system's own functions are private, and would mean nothing to the reader.
    return "for an import" if key.called.startswith("_") else f"inside {key.called}"

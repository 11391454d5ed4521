"""Findings about compilation. docs/guides/compilation.md describes them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from kprof.analysis.compilation.causes import Changed
from kprof.analysis.compilation.words import as_declared, changes_text, miss_text
from kprof.analysis.findings.savings import processes_wall_ns, row_finding, row_wall_ns
from kprof.analysis.schema import Change, Compilation, Finding, Row, SummaryData, finding
from kprof.analysis.sparse import nonzero
from kprof.common.compilations import PERMANENT_MISSES, Kind, Miss
from kprof.common.text import installed_path, join_with_and
from kprof.common.units import duration, plural

_MS = 10**6
_MIN_COMPILE_NS = 100 * _MS
_MIN_COMPILE_SHARE = 0.25  # of the wall time
_MIN_REMEDY_SHARE = 0.1  # of the wall time, for any remedy but the one that covers the most
_MIN_COMPILATIONS = 3  # of one function, in each process
_MIN_UNUSED_NS = 50 * _MS
_MIN_UNUSED_SHARE = 0.05  # of the wall time
_MAX_NAMED = 3  # functions or causes, in one message
_CACHING_DECORATORS = ("jit", "njit", "vectorize", "guvectorize", "cfunc")  # these take cache=True


class Remedy(StrEnum):
    """What would spare the next run a compilation. It is `data["remedy"]` of `compile-heavy`."""

    ADD_CACHE = "add-cache"
    RUN_AGAIN = "run-again"
    MAKE_CACHEABLE = "make-cacheable"
    ENABLE_CACHING = "enable-caching"  # from outside a library
    LIBRARY = "library"  # only its authors can change it
    NONE = "none"


class _Advice(NamedTuple):
    text: str
    suggestion: str | None = None


_HOW_TO_MAKE_CACHEABLE: dict[str | None, str] = {
    Miss.FUNCTION_ARGUMENT: "Call that function by its global name instead, and use cache=True.",
    Miss.CAPTURED_FUNCTION: "Define both at the top level of a module, and use cache=True.",
    Miss.DYNAMIC_GLOBALS: "Pass large arrays and pointers as arguments, and use cache=True.",
    Miss.LIFTED_CODE: "Move the Python part out of it, and use cache=True.",
    Miss.NO_SOURCE_FILE: "Move it into a module, and use cache=True.",
    Miss.UNTRACKED_CODE: "Call only plain or @njit functions from its body, and use cache=True.",
}
_HOW_TO_AVOID: dict[str, str] = {
    Changed.DTYPE: "Create the arrays with one dtype, or convert them with astype.",
    Changed.DIMENSIONS: "Pass arrays with one number of dimensions, as np.atleast_2d gives.",
    Changed.LAYOUT: "Pass arrays with one layout: np.ascontiguousarray copies only if it must.",
    Changed.READ_ONLY: "Pass a copy of a read-only array, or make all of them read-only.",
    Changed.ALIGNMENT: "Pass a copy of an unaligned array.",
    Changed.OMITTED: "Pass an optional argument in every call, or in none.",
    Changed.FUNCTION: "Each compiled function is a type of its own: create it once, or declare the "
    "argument as a numba.types.FunctionType.",
    Changed.TUPLE: "A tuple's length is part of its type: pass an array instead.",
    Changed.TYPE: "Pass the same type in every call, such as 1.0 and never 1.",
    Changed.ARGUMENT_COUNT: "Pass an array in place of a varying number of arguments.",
    Changed.DEFINED_AGAIN: "Apply numba's decorator once, at the top level of a module, and pass "
    "what the function captured as arguments.",
    Changed.CAPTURED: "Define the functions that it calls once, outside the code that launches it.",
    Changed.FORCED: "Pass the values that change as arguments, and not as globals.",
}


def compile_heavy(summary: SummaryData, source_of: Callable[[str], str]) -> Iterator[Finding]:
    """Yield a finding for each main remedy, if compiling took a large share of the run.

    `source_of` gives a file's saved text, if any.
    """
    rows = [row for row in summary["rows"] if row["kind"] == "compile"]
    rows = [row for row in rows if row["cached"] != row["calls"] or row["unfinished"]]
    names = {row["name"] for row in rows}
    entries = [entry for entry in summary["compilations"] if entry["name"] in names]
    compile_ns = sum(row["self_ns"] for row in rows)
    compile_ns -= sum(entry["self_ns"] for entry in entries if entry["cache"] == "hit")
    wall_ns = _wall_ns(summary, names, compile_ns)
    if compile_ns < _MIN_COMPILE_NS or wall_ns < _MIN_COMPILE_SHARE * summary["wall_ns"]:
        return
    opening = f"Compiling took {duration(compile_ns)}"
    # A function's code in the cache includes that of its callees, so only the outermost matter.
    outermost = [each for each in entries if each["cache"] != "hit" and not each["needed_by"]]
    if 2 * _total_ns(outermost) < compile_ns:  # an older trace, or one that ends in a compilation
        message = (
            f'{opening}, and "{rows[0]["name"]}" took the longest. If an @njit function does not '
            "have cache=True yet, add it: then only the first run compiles that function."
        )
        yield row_finding("compile-heavy", "info", rows[0], message, wall_ns, compile_ns=compile_ns)
        return

    remedy_of = _remedies(summary["compilations"])
    groups = _grouped(_with_cacheable_callees(outermost, entries, remedy_of), remedy_of)
    for index, (remedy, group) in enumerate(groups.items()):
        if remedy == Remedy.ENABLE_CACHING:  # the saving is for those that the suggestion has
            group = [each for each in group if each["name"] in _names(group)[:_MAX_NAMED]]
        group_ns = _wall_ns(summary, _names(group), _total_ns(group))
        if index and group_ns < _MIN_REMEDY_SHARE * summary["wall_ns"]:
            return
        first, advice = group[0], _advice(remedy, group, source_of)
        if len(group) == len(outermost) and not any(each["needed_by"] for each in group):
            subject = f"{opening}, for {_names_text(group)}."
        else:
            subject = (
                f"{opening}, of which {duration(_total_ns(group))} was for {_names_text(group)}."
            )
        file, line = _place(first)
        yield finding(
            "compile-heavy",
            "info",
            first["name"],
            f"{subject} {advice.text}",
            file=file,
            line=line,
            saving_ns=None if remedy in (Remedy.LIBRARY, Remedy.NONE) else group_ns,
            suggestion=advice.suggestion,
            compile_ns=compile_ns,
            remedy=remedy,
            functions=_names(group),
        )


def _with_cacheable_callees(
    outermost: list[Compilation],
    entries: Sequence[Compilation],
    remedy_of: Callable[[Compilation], str],
) -> list[Compilation]:
    """Replace a library's functions that cannot be cached by their callees that can.

    That is done only if those callees took most of their time.
    """
    uncacheable = [each for each in outermost if remedy_of(each) == Remedy.LIBRARY]
    callees_of = _grouped(entries, lambda entry: entry["needed_by"] or "")
    callers, cacheable = _names(uncacheable), []
    for caller in callers:  # the list grows as the loop runs
        for callee in callees_of.get(caller, ()):
            if (remedy := remedy_of(callee)) == Remedy.ENABLE_CACHING:
                cacheable.append(callee)
            elif remedy == Remedy.LIBRARY and callee["name"] not in callers:
                callers.append(callee["name"])
    if 2 * _total_ns(cacheable) <= _total_ns(uncacheable):
        return outermost
    return [each for each in outermost if remedy_of(each) != Remedy.LIBRARY] + cacheable


def _remedies(entries: Sequence[Compilation]) -> Callable[[Compilation], str]:
    """Return a function that gives an entry's remedy."""
    # The loop around a ufunc's kernel is an entry with no types, and is cached if the kernel is.
    kernels = {entry["name"]: entry for entry in reversed(entries) if entry["types"] is not None}
    return lambda entry: _remedy(
        kernels.get(entry["name"], entry) if entry["types"] is None else entry
    )


def _remedy(entry: Compilation) -> str:
    is_permanent = entry["cache_reason"] in PERMANENT_MISSES
    if entry["types"] is None or entry["cache"] == "hit":  # it failed, or it is a ufunc's loop
        return Remedy.NONE.value
    if entry["cache"] == "miss" and not is_permanent:
        return Remedy.RUN_AGAIN.value
    if entry["kind"] in (Kind.JITCLASS, Kind.OTHER) or entry["cache_reason"] == Miss.GPU_PATTERN:
        return Remedy.NONE.value
    if not entry["library"]:
        return (Remedy.MAKE_CACHEABLE if is_permanent else Remedy.ADD_CACHE).value
    is_too_late = entry["eager"] or entry["importing"] or entry["kind"] != Kind.FUNCTION
    can_enable = _enabling_code(entry) and not (is_permanent or is_too_late)
    return (Remedy.ENABLE_CACHING if can_enable else Remedy.LIBRARY).value


def _enabling_code(entry: Compilation) -> str | None:
    """Return the code that turns on a library function's cache, or None if it cannot be found."""
    factory, is_closure, name = entry["name"].rpartition(".<locals>.")
    module, _, attribute = (factory or name).rpartition(".")
    if not all(map(str.isidentifier, [*module.split("."), attribute])):
        return None
    if not is_closure:
        return f"from {module} import {attribute}\n{attribute}.enable_caching()"
    if not name.isidentifier() or module != _module_name(entry["file"] or ""):  # as in a method
        return None
    # The module's variable for a closure can have any name, so search for it.
    return (
        f"import numba.extending, {module}\n"
        f"for f in vars({module}).values():\n"
        f'    if numba.extending.is_jitted(f) and f.__name__ == "{name}":\n'
        "        f.enable_caching()"
    )


def _module_name(file: str) -> str:
    return installed_path(file).removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _advice(remedy: str, group: Sequence[Compilation], source_of: Callable[[str], str]) -> _Advice:
    """Say how to avoid compiling the functions of one remedy, of which the longest is first."""
    first, names = group[0], _names(group)
    it, subject = ("it", "It") if len(names) == 1 else ("them", f'"{first["name"]}"')
    reason = miss_text(first["cache_reason"])
    if remedy == Remedy.ADD_CACHE:
        functions = [each for each in group if each["kind"] != Kind.PATTERN]
        places = []
        if functions:
            places.append("its decorator" if len(names) == 1 else "their decorators")
        if len(functions) < len(group):
            calls = "the call that launches it" if len(names) == 1 else "the calls that launch them"
            places.append(f"{calls}, as in parallel_for(..., cache=True)")
        return _Advice(
            f"Add cache=True to {' or to '.join(places)}, and later runs load {it} from disk.",
            _cached_decorators(functions, source_of),
        )
    if remedy == Remedy.RUN_AGAIN:
        text = (
            f"{subject} is cached, but was compiled because {reason}. The next run will load {it}"
        )
        if first["cache_reason"] == Miss.SOURCE_CHANGED and not first["library"]:
            text += (
                ". Any edit of a file discards its cache, so keep kernels in a file of their own"
            )
        elif first["cache_reason"] == Miss.FIRST_RUN:
            text += ". If every run says this, set NUMBA_CACHE_DIR to a folder that is kept"
        elif first["cache_reason"] == Miss.NUMBA_VERSION:
            text += ". Give each environment its own NUMBA_CACHE_DIR"
        return _Advice(f"{text}.")
    if remedy == Remedy.MAKE_CACHEABLE:
        how = _HOW_TO_MAKE_CACHEABLE[first["cache_reason"]]
        if first["cache"] != "off":
            how = how.replace(", and use cache=True.", ".")
        return _Advice(f"{_why_not_loaded(first, subject)} {how}")
    if remedy == Remedy.ENABLE_CACHING:
        text = (
            f"{first['library']} does not cache {it}, but your program can turn that on before "
            "the first call."
        )
        if any("<locals>" in name for name in names):
            text += " For a closure, that works only if its module keeps it in a variable."
        return _Advice(text, "\n".join(filter(None, dict.fromkeys(map(_enabling_code, group)))))
    return _Advice(f"{_why_no_remedy(first, subject)} {_ONCE_IN_EACH_PROCESS}")


def _cached_decorators(group: Sequence[Compilation], source_of: Callable[[str], str]) -> str | None:
    """Return the first few functions' own decorators with cache=True added, if they are known."""
    # These import the parser of source, which most reports do not need.
    from kprof.analysis.findings.code.loop_nests import with_options
    from kprof.analysis.findings.code.syntax import parse

    blocks = []
    places = dict.fromkeys((each["name"], each["file"], each["line"]) for each in group)
    for name, file, line in list(places)[:_MAX_NAMED]:
        tree = parse(source_of(file or ""))
        function = tree.function_at(line or 0) if tree else None
        if tree and function and function.name == name.rpartition(".")[2]:
            blocks.append(with_options(tree, function, {"cache": "True"}, _CACHING_DECORATORS))
    return "\n".join(f"{block} ..." for block in blocks if block) or None


_ONCE_IN_EACH_PROCESS = "Each process pays this once, so do more of the work in one run."


def _why_not_loaded(entry: Compilation, subject: str) -> str:
    cache = "a cache" if entry["kind"] == Kind.PATTERN else "numba's cache"
    return f"{subject} cannot be loaded from {cache}, because {miss_text(entry['cache_reason'])}."


def _why_no_remedy(entry: Compilation, subject: str) -> str:
    if entry["types"] is None and entry["kind"] == Kind.UFUNC:
        return "numba compiles the loop around a ufunc in every run, even if it is cached."
    if entry["types"] is None and entry["kind"] != Kind.OTHER:
        return f"{subject} failed to compile, or waited for another thread that was compiling."
    if entry["kind"] == Kind.JITCLASS:
        return "numba cannot cache the members of a jitclass."
    if entry["cache_reason"] in PERMANENT_MISSES:
        return _why_not_loaded(entry, subject)
    if entry["kind"] == Kind.OTHER:
        return f"{subject} has no cache, unless a cached function calls it."
    when = f" while {entry['importing']} is imported" if entry["importing"] else ""
    return f"{subject} is compiled{when}, and only {entry['library']} can turn on its cache."


def recompiled(summary: SummaryData, rows: list[Row]) -> Iterator[Finding]:
    """Yield a finding for each function that calls made numba compile several times."""
    by_name: defaultdict[str, list[Compilation]] = defaultdict(list)
    for entry in summary["compilations"]:
        by_name[entry["name"]].append(entry)
    repeated = {}
    for row in rows:
        times = row["calls"] - (row["cached"] or 0)
        processes = max(len(nonzero(row["per_process_ns"])), 1)
        if row["kind"] == "compile" and times >= _MIN_COMPILATIONS * processes:
            repeated[row["name"]] = row, times, processes
    for name, (row, times, processes) in repeated.items():
        opening = f'"{name}" was compiled {times:,} times, in {duration(row["total_ns"])}.'
        if not any(entry["types"] is not None for entry in by_name[name]):  # an older trace
            message = (
                f"{opening} numba compiles again for each new combination of dtype, dimensions and "
                "layout, and when a function is defined again. Convert the arguments to the same "
                "types before the call."
            )
            saving_ns = row_wall_ns(summary, row, row["total_ns"] * (1 - processes / times))
            yield row_finding("recompiled", "info", row, message, saving_ns, count=times)
            continue
        # If its caller was compiled again too, then that is where to make the change.
        again = [
            entry
            for entry in by_name[name]
            if _was_avoidable(entry) and entry["needed_by"] not in repeated
        ]
        if sum(entry["count"] for entry in again) >= (_MIN_COMPILATIONS - 1) * processes:
            yield _recompiled(summary, row, again, opening, times)


def _was_avoidable(entry: Compilation) -> bool:
    """Whether it was a second or later compilation that no declared signature asked for."""
    if not entry["changes"] or entry["cache"] == "hit":
        return False
    return not entry["eager"] or entry["changes"][0]["argument"] is None


def _recompiled(
    summary: SummaryData, row: Row, again: Sequence[Compilation], opening: str, times: int
) -> Finding:
    causes = _grouped(again, lambda entry: changes_text(entry["changes"]))
    clauses = []
    for text, group in list(causes.items())[:_MAX_NAMED]:
        count = sum(entry["count"] for entry in group)
        clauses.append(text if count == 1 else f"{text} ({count:,} times)")
    if len(causes) > _MAX_NAMED:
        clauses.append(f"and {plural(len(causes) - _MAX_NAMED, 'other change')}")
    changes = [change for group in causes.values() for change in group[0]["changes"]]
    fixes = list(dict.fromkeys(_HOW_TO_AVOID[change["what"]] for change in changes))[:2]
    first = next(iter(causes.values()))[0]
    # A change of argument is made at the call, and any other at the definition.
    file, line = _place(first, at_call=first["changes"][0]["argument"] is not None)
    return finding(
        "recompiled",
        "info",
        row["name"],
        f"{opening} It was compiled again because {'; '.join(clauses)}. {' '.join(fixes)}",
        file=file,
        line=line,
        saving_ns=row_wall_ns(summary, row, _total_ns(again)),
        suggestion=_conversions(changes),
        count=times,
        changes=changes[: _MAX_NAMED**2],
    )


def _conversions(changes: Iterable[Change]) -> str | None:
    """Return the code that gives the arguments that changed one type, or None if there is none."""
    dtypes: dict[str, str] = {}
    contiguous: dict[str, bool] = {}
    for change in changes:
        name, before = change["argument"] or "", change["before"] or ""
        if not name.isidentifier():
            continue
        if change["what"] == Changed.DTYPE and before.isidentifier():
            dtypes.setdefault(name, f", dtype=np.{before}")
        if change["what"] == Changed.LAYOUT or name in dtypes:
            contiguous[name] = contiguous.get(name, False) or change["what"] == Changed.LAYOUT
    lines = [
        f"{name} = np.{'ascontiguousarray' if copy else 'asarray'}({name}{dtypes.get(name, '')})"
        for name, copy in contiguous.items()
    ]
    return "\n".join(lines[:_MAX_NAMED]) or None


def unused_compile(summary: SummaryData) -> Iterator[Finding]:
    """Yield a finding for the program's, and each library's, declared signatures that never ran."""
    unused = [
        entry
        for entry in summary["compilations"]
        if entry["used"] is False and entry["eager"] and entry["cache"] != "hit"
        if _remedy(entry) != Remedy.RUN_AGAIN  # only this run paid for those
    ]
    for library, group in _grouped(unused, lambda entry: entry["library"] or "").items():
        first, total_ns = group[0], _total_ns(group)
        wall_ns = _wall_ns(summary, _names(group), total_ns)
        if total_ns < _MIN_UNUSED_NS or wall_ns < _MIN_UNUSED_SHARE * summary["wall_ns"]:
            continue
        signatures = list(dict.fromkeys((entry["name"], entry["types"]) for entry in group))
        message = (
            f"Compiling {plural(len(signatures), 'declared signature')} of {_names_text(group)} "
            f"took {duration(total_ns)}, but neither Python nor compiled code called "
            f"{'it' if len(signatures) == 1 else 'any of them'}. "
        )
        if library:
            module = first["importing"] or library
            message += (
                f"Only {library} can remove or cache them. If the program does not need {module}, "
                "avoid importing it."
            )
        else:
            message += (
                f"Remove the signature ({as_declared(first['types'] or '')}) from the decorator of "
                f'"{first["name"]}"{", and the other unused ones" if len(signatures) > 1 else ""}. '
                "A function with no signature is compiled at its first call, for the types that "
                "it is given."
            )
        file, line = _place(first)
        yield finding(
            "unused-compile",
            "info",
            first["name"],
            message,
            file=file,
            line=line,
            saving_ns=None if library else wall_ns,
            compile_ns=total_ns,
            signatures=[{"name": name, "types": types} for name, types in signatures],
        )


def _grouped(
    entries: Iterable[Compilation], key: Callable[[Compilation], str]
) -> dict[str, list[Compilation]]:
    """Return the entries by their keys. Groups, and the entries in each, are longest first."""
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: -entry["total_ns"]):
        groups[key(entry)].append(entry)
    return dict(sorted(groups.items(), key=lambda item: -_total_ns(item[1])))


def _total_ns(entries: Iterable[Compilation]) -> int:
    return sum(entry["total_ns"] for entry in entries)


def _names(entries: Iterable[Compilation]) -> list[str]:
    return list(dict.fromkeys(entry["name"] for entry in entries))


def _names_text(entries: Iterable[Compilation]) -> str:
    """Return the first few names in quotes, and the number of the others."""
    names = [f'"{name}"' for name in _names(entries)]
    if len(names) > _MAX_NAMED:
        names[_MAX_NAMED - 1 :] = [f"{len(names) - _MAX_NAMED + 1:,} others"]
    return join_with_and(names)


def _place(entry: Compilation, at_call: bool = False) -> tuple[str | None, int | None]:
    """Return the program's own line to change: the function's, or else the one that caused this."""
    if entry["caller_file"] and (at_call or entry["library"]):
        return entry["caller_file"], entry["caller_line"]
    return entry["file"], entry["line"]


def _wall_ns(summary: SummaryData, names: Iterable[str], summed_ns: int) -> int:
    """Return the wall time that `summed_ns` of these functions' compilation stands for."""
    wanted = set(names)
    by_process: Counter[int] = Counter()
    for row in summary["rows"]:
        if row["kind"] == "compile" and row["name"] in wanted:
            by_process.update(nonzero(row["per_process_ns"]))
    return processes_wall_ns(summary, by_process, summed_ns)

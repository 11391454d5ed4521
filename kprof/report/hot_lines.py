"""The hottest lines, as the text report, the HTML page, the notebook and the live viewer list them.

This module chooses and describes the lines. The layout is left to each view, which must also
escape the text: file names, function names and source code come from the profiled program.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from kprof.analysis.schema import (
    KERNEL_KINDS,
    Function,
    Line,
    NativeTime,
    Row,
    RowTime,
    Sampling,
    SummaryData,
)
from kprof.common import units
from kprof.common.text import location_text
from kprof.report import overview
from kprof.report.phrases import comma_separated

#: The default number of lines in a table of the hottest lines.
TOP_LINES = 5
FULL_LINES = 20  # in a full report
UNCERTAIN_MARK = "~"
UNCERTAIN_NOTE = f"{UNCERTAIN_MARK} is uncertain: too few samples."
RECOMPILE_HINT = "no line numbers; try kprof run --recompile"
PYTHON_ENGINE_NOTE = "The Python engine cannot sample lines. Add --sample for functions."
_HOW_TO_SAMPLE_FUNCTIONS = "Add --sample to find the Python functions that take the time."
_HOW_TO_SAMPLE_LINES = (
    "To find the lines that take the time, use `kprof run` without --no-lines or --no-auto, or "
    "record(lines=True)."
)
_TOO_SHORT = "The program was too short to sample its lines: give it more work."

_MAX_NATIVE_NAMES = 3
_MIN_NATIVE_SHARE = 0.1  # of the self time, for a native function to be named
_MIN_WAITING_SHARE = 0.1  # of a line's own time or of the wall time, for waiting to be mentioned
_MAX_IDLE_CPU_SHARE = 0.1  # of the wall time, for a program to count as mostly idle
_MIN_SHARE = 0.01  # of the CPU time, for a line to be in a default table
_MIN_EXPLAINED_SHARE = 0.1  # of a wait for workers, for other lines to count as its cause
_MAX_PROCESSES_FOR_SLOWDOWN = 100  # it is computed for each line that waits


class Times(Protocol):
    """What is needed to rank a line or a function. The times are as in `Line`."""

    @property
    def self_ns(self) -> int: ...
    @property
    def waiting_ns(self) -> int: ...
    @property
    def waiting_for_workers_ns(self) -> int: ...


class HotSpot(NamedTuple):
    """A sampled line, or a whole function if its lines are unknown. Times are as in `Line`."""

    location: str  # such as "heat.py:22", or the library of a native function
    function: str
    source: str | None  # without its indentation
    self_ns: int
    total_ns: int
    waiting_ns: int
    uncertain: bool
    native: Sequence[NativeTime]
    rows: Sequence[RowTime]
    lacks_line_tables: bool = False
    is_library: bool = False  # it is a library's function, or a native one
    waiting_for_workers_ns: int = 0
    file: str | None = None  # these two are `location` in full
    line: int | None = None

    @property
    def code(self) -> str:
        """The line's source, or if that is unknown, the name of its function."""
        return self.source or (self.function if self.is_library else f"in {self.function}")

    @property
    def waits(self) -> bool:
        """Whether waiting is a notable part of what it did."""
        return self.waiting_ns > (self.self_ns + self.waiting_ns) * _MIN_WAITING_SHARE


def hot_spots(summary: SummaryData) -> list[HotSpot]:
    """Return every sampled line, and every compiled function without lines, costliest first.

    A program that has neither, such as one in C++, gets its functions instead.
    """
    spots = list(map(_line_spot, all_lines(summary)))
    spots += map(_function_spot, functions_without_line_tables(summary))
    spots = spots or list(map(_function_spot, summary["functions"]))
    spots = [spot for spot in spots if spot.self_ns or spot.waiting_ns]
    return sorted(spots, key=lambda spot: -cost_ns(summary, spot))


def cost_ns(summary: SummaryData, times: Times) -> int:
    """Return the time by which a line or a function is ranked: its CPU time or its waiting.

    A wait for a pool of workers is only the effect of the workers' lines, so it counts only if
    those explain little of it. Other waiting counts only up to the wall time in which no thread
    ran or was ready to. Otherwise an idle thread would rank above the lines that do the work.
    If the program has worker processes or parallel loops, waiting counts only if it hardly ran.
    """
    self_ns, waiting_ns, sampling = times.self_ns, times.waiting_ns, summary["sampling"]
    if waiting_ns <= self_ns or not sampling:
        return self_ns
    slowdown = _slowdown_from_busy_cores(summary)
    other_waiting_ns = sampling["waiting_ns"] - sampling["waiting_for_workers_ns"]
    work_ns = sampling["lines_ns"] * slowdown + other_waiting_ns
    if work_ns >= times.waiting_for_workers_ns * _MIN_EXPLAINED_SHARE:
        waiting_ns -= times.waiting_for_workers_ns
    runnable_ns = round(sampling["cpu_ns"] * slowdown)
    if runnable_ns >= summary["wall_ns"] * _MAX_IDLE_CPU_SHARE and _has_workers(summary):
        return self_ns
    return max(self_ns, min(waiting_ns, summary["wall_ns"] - runnable_ns))


def _slowdown_from_busy_cores(summary: SummaryData) -> float:
    """Return the time that threads ran or waited for a core, as a multiple of their CPU time."""
    cpu_ns = wait_ns = 0
    for process in summary["meta"]["processes"][:_MAX_PROCESSES_FOR_SLOWDOWN]:
        if process["cpu_ns"] and process["cpu_wait_ns"] is not None:
            cpu_ns += process["cpu_ns"]
            wait_ns += process["cpu_wait_ns"]
    return 1 + wait_ns / cpu_ns if cpu_ns else 1


def _has_workers(summary: SummaryData) -> bool:
    return summary["processes"] > 1 or any(row["kind"] == "loop" for row in summary["rows"])


def is_listed_for_waiting(summary: SummaryData, spot: HotSpot) -> bool:
    """Whether a line owes its place in a table to its waiting, and not to its CPU time."""
    if cost_ns(summary, spot) > spot.self_ns:
        return True
    return spot.waiting_ns > spot.self_ns and spot.self_ns <= sampled_cpu_ns(summary) * _MIN_SHARE


def hottest(
    summary: SummaryData, spots: Sequence[HotSpot], top: int | None, limit: int = TOP_LINES
) -> list[HotSpot]:
    """Return the first `top` of `spots`, or by default those of the first `limit` that matter.

    The default leaves out those under 1%, and adds the longest wait if it is notable.
    """
    if top or not spots:
        return list(spots[:top])
    min_ns = sampled_cpu_ns(summary) * _MIN_SHARE
    chosen = [
        spot for spot in spots[:limit] if spot is spots[0] or cost_ns(summary, spot) >= min_ns
    ]
    longest_wait = max(spots, key=lambda spot: spot.waiting_ns)
    is_notable = longest_wait.waiting_ns > summary["wall_ns"] * _MIN_WAITING_SHARE
    return [*chosen, longest_wait] if is_notable and longest_wait not in chosen else chosen


def lacks_line_tables(function: Function) -> bool:
    """Whether it is compiled code whose lines are unknown, as is usual for cached code."""
    return function["compiled"] and not function["has_lines"] and function["library"] is None


def functions_without_line_tables(summary: SummaryData) -> list[Function]:
    """Return the compiled functions whose lines are unknown.

    Their code does not name a file, so each takes the location of the one kernel with its name.
    """
    functions = list(filter(lacks_line_tables, summary["functions"]))
    places: defaultdict[str, set[tuple[str, int | None]]] = defaultdict(set)
    for row in summary["rows"] if functions else ():
        if row["file"] and row["kind"] in KERNEL_KINDS:
            places[row["name"]].add((row["file"], row["line"]))
    for index, function in enumerate(functions):
        if not function["file"] and len(places[function["name"]]) == 1:
            ((file, line),) = places[function["name"]]
            functions[index] = function | {"file": file, "line": line}
    return functions


def all_lines(summary: SummaryData) -> list[Line]:
    """Return the summary's lines, and a line 0 for each compiled function's time on no line.

    The optimiser merges instructions from different lines, and those have no line number.
    """
    lines: defaultdict[tuple[str, str], list[Line]] = defaultdict(list)
    for line in summary["lines"]:
        if line["compiled"]:
            lines[line["file"], line["function"]].append(line)
    functions: defaultdict[tuple[str, str], list[Function]] = defaultdict(list)
    for function in summary["functions"]:
        # A lambda's lines are listed under the function around it.
        if function["compiled"] and function["has_lines"] and not function["name"].endswith(">"):
            functions[function["file"] or "", function["name"]].append(function)
    remainders = (_remainder(functions[key], lines[key]) for key in functions)
    return summary["lines"] + [line for line in remainders if line["self_ns"] > 0]


def _remainder(functions: list[Function], lines: list[Line]) -> Line:
    """Return the self time of `functions`, which share a file and a name, less that of `lines`."""
    # This loads NumPy, which the report of an empty trace must not wait for.
    from kprof.analysis.lines.profile import MIN_CERTAIN_SAMPLES

    self_ns = sum(item["self_ns"] for item in functions) - sum(item["self_ns"] for item in lines)
    samples = sum(item["samples"] for item in functions) - sum(item["samples"] for item in lines)
    by_row = _times_by_row(functions) - _times_by_row(lines)
    return Line(
        file=functions[0]["file"] or "",
        line=0,
        function=functions[0]["name"],
        compiled=True,
        self_ns=self_ns,
        total_ns=self_ns,
        waiting_ns=0,
        waiting_for_workers_ns=0,
        native=[],
        source=None,
        samples=samples,
        uncertain=samples < MIN_CERTAIN_SAMPLES,
        rows=[
            RowTime(name=name, kind=kind, space=space, self_ns=ns)
            for (name, kind, space), ns in by_row.most_common()
        ],
    )


def _times_by_row(items: Iterable[Line | Function]) -> Counter[tuple[str, str, str]]:
    times: Counter[tuple[str, str, str]] = Counter()
    for item in items:
        for row in item["rows"]:
            times[row["name"], row["kind"], row["space"]] += row["self_ns"]
    return times


def _line_spot(line: Line) -> HotSpot:
    return HotSpot(
        location=location_text(line["file"], line["line"]),
        function=line["function"] + ("" if line["line"] else ", on no single line"),
        source=(line["source"] or "").strip() or None,
        self_ns=line["self_ns"],
        total_ns=line["total_ns"],
        waiting_ns=line["waiting_ns"],
        waiting_for_workers_ns=line["waiting_for_workers_ns"],
        uncertain=line["uncertain"] and line["self_ns"] > 0,
        native=line["native"],
        rows=line["rows"],
        file=line["file"],
        line=line["line"],
    )


def _function_spot(function: Function) -> HotSpot:
    return HotSpot(
        location=location_text(function["file"], function["line"]) or function["library"] or "",
        function=function["name"],
        source=None,
        self_ns=function["self_ns"],
        total_ns=function["total_ns"],
        waiting_ns=function["waiting_ns"],
        waiting_for_workers_ns=function["waiting_for_workers_ns"],
        uncertain=function["uncertain"] and function["self_ns"] > 0,
        native=(),
        rows=function["rows"],
        lacks_line_tables=lacks_line_tables(function),
        is_library=function["library"] is not None,
        file=function["file"],
        line=function["line"],
    )


def sampled_cpu_ns(summary: SummaryData) -> int:
    """Return the CPU time of all samples, which is what every line's share is a share of."""
    return summary["sampling"]["cpu_ns"] if summary["sampling"] else 0


def time_in_row(times: Iterable[RowTime], row: Row) -> int:
    """Return the part of a line's or function's `rows` that is in `row`, or its parallel loops."""
    loop_prefix = f"{row['name']}: "
    return sum(
        time["self_ns"]
        for time in times
        if (time["name"], time["kind"], time["space"]) == (row["name"], row["kind"], row["space"])
        or (time["kind"] == "loop" and time["name"].startswith(loop_prefix))
    )


# Phrases


def title(summary: SummaryData) -> str:
    """Return the title of the table of `hot_spots`."""
    has_only_functions = summary["functions"] and not summary["lines"]
    return "Hottest functions" if has_only_functions else "Hottest lines"


def share_text(summary: SummaryData, ns: int, uncertain: bool = False) -> str:
    """Return `ns` as a share of the sampled CPU time, such as "~1.2%", or "" if it is 0."""
    if not ns or not (cpu_ns := sampled_cpu_ns(summary)):
        return ""
    return (UNCERTAIN_MARK if uncertain else "") + units.percent(ns / cpu_ns)


def time_cells(summary: SummaryData, entries: Sequence[Line]) -> tuple[str, str, str]:
    """Return the self share, total share and waiting time of one line of annotated source.

    It has several `entries` if it holds several functions, such as a lambda and its caller.
    """
    self_ns = sum(line["self_ns"] for line in entries)
    total_ns = max([self_ns, *(line["total_ns"] for line in entries)])
    waiting_ns = sum(line["waiting_ns"] for line in entries)
    uncertain = all(line["uncertain"] for line in entries)
    return (
        share_text(summary, self_ns, uncertain),
        share_text(summary, total_ns, uncertain and total_ns == self_ns),
        units.duration(waiting_ns) if waiting_ns else "",
    )


def shares_sentence(summary: SummaryData) -> str:
    """Say what the shares are shares of, and account for all of that time, largest part first."""
    sampling = summary["sampling"]
    if not sampling or not sampling["cpu_ns"]:
        return "No CPU time was sampled."
    parts = {"the program's code": sampling["lines_ns"], **_parts_outside_lines(summary, sampling)}
    shares = ", ".join(
        f"{name} {share_text(summary, ns)}"
        for name, ns in sorted(parts.items(), key=lambda part: -part[1])
        if ns
    )
    cpu_time = units.duration(sampling["cpu_ns"])
    sentence = f"Shares are of {cpu_time} of CPU time, sampled in all threads"
    has_no_parts = sampling["other_ns"] == sampling["cpu_ns"]
    return f"{sentence}." if has_no_parts else f"{sentence}: {shares}."


def scope_text(summary: SummaryData, shown: Sequence[HotSpot]) -> str:
    """Say what the shares are shares of, after the title of a table of the lines `shown`."""
    if not (cpu_ns := sampled_cpu_ns(summary)):
        return "(sampled)"
    legend = f"; {UNCERTAIN_MARK} is uncertain" if any(spot.uncertain for spot in shown) else ""
    return f"(of {units.duration(cpu_ns)} of CPU time, sampled in all threads{legend})"


def elsewhere_text(summary: SummaryData, shown: Sequence[HotSpot]) -> str:
    """List the notable parts of the CPU time that are not in `shown`, largest first, if any."""
    sampling = summary["sampling"]
    if not sampling or not (cpu_ns := sampling["cpu_ns"]):
        return ""
    others = "other lines" if summary["lines"] else "other functions"
    parts = {others: sampling["lines_ns"], **_parts_outside_lines(summary, sampling)}
    # Without any code of the program's own, the table lists the functions of the other code.
    parts[others if sampling["lines_ns"] else "other code"] -= sum(spot.self_ns for spot in shown)
    shares = comma_separated(
        f"{name} {ns / cpu_ns:.0%}"
        for name, ns in sorted(parts.items(), key=lambda part: -part[1])
        if ns >= cpu_ns * _MIN_SHARE
    )
    return shares and f"Elsewhere: {shares}"


def _parts_outside_lines(summary: SummaryData, sampling: Sampling) -> dict[str, int]:
    return {
        **_compiler_shares(summary, sampling["compile_ns"]),
        "imports": sampling["import_ns"],
        "idle workers": sampling["idle_ns"],
        "other code": sampling["other_ns"],
    }


def _compiler_shares(summary: SummaryData, cpu_ns: int) -> dict[str, int]:
    """Divide the CPU time of all the rows of the kind "compile", and name it for what they did."""
    rows = [row for row in summary["rows"] if row["kind"] == "compile"]
    startups = [row for row in rows if overview.part_name(row) == overview.STARTUP]
    startup_ns = min(cpu_ns, sum(row["cpu_ns"] or 0 for row in startups))
    if not any(row["cached"] for row in rows):
        name = "the compiler"
    elif any(overview.part_name(row) == overview.COMPILATION for row in rows):
        name = "the compiler and numba's cache"
    else:
        name = "loading numba's cache"
    return {name: cpu_ns - startup_ns, "starting numba": startup_ns}


def details_text(spot: HotSpot) -> str:
    """Say where a line's time went: to waiting, and to which native functions."""
    waiting = f"waited {units.duration(spot.waiting_ns)}" if spot.waits else ""
    hint = RECOMPILE_HINT if spot.lacks_line_tables else ""
    native = "" if spot.uncertain else native_text(spot.native, spot.self_ns)
    return comma_separated([waiting, native, hint])


def native_text(native: Sequence[NativeTime], self_ns: int) -> str:
    """Name the largest of `native`, with their shares of `self_ns`: "93% dgemm (OpenBLAS)"."""
    return comma_separated(
        f"{item['ns'] / self_ns:.0%} {item['name']}"
        + (f" ({item['library']})" if item["library"] not in ("", item["name"]) else "")
        for item in _with_wrappers_merged(native)[:_MAX_NATIVE_NAMES]
        if self_ns and item["ns"] >= self_ns * _MIN_NATIVE_SHARE
    )


def _with_wrappers_merged(native: Sequence[NativeTime]) -> list[NativeTime]:
    """Add up a C function of "NumPy" and its Python wrapper in "numpy". The longest comes first."""
    merged: dict[tuple[str, str], NativeTime] = {}
    for item in native:
        total = merged.setdefault((item["name"], item["library"].lower()), item | {"ns": 0})
        total["ns"] += item["ns"]
    return sorted(merged.values(), key=lambda item: -item["ns"])


def native_functions_text(summary: SummaryData, row: Row) -> str:
    """Name the native functions that ran in a kernel without lines, as in C++, or return ""."""
    if row["file"] or any(time_in_row(line["rows"], row) for line in summary["lines"]):
        return ""
    native = [
        NativeTime(name=function["name"], library=function["library"] or "", ns=ns)
        for function in summary["functions"]
        if function["library"] is not None and (ns := time_in_row(function["rows"], row))
    ]
    native.sort(key=lambda item: -item["ns"])
    return native_text(native, sum(item["ns"] for item in native))


def no_lines_sentence(summary: SummaryData) -> str:
    """Say why a summary has no `hot_spots`, and what to do about it."""
    if summary["sampling"] is None:
        advice = PYTHON_ENGINE_NOTE if _used_python_engine(summary) else sampling_advice(summary)
        return f"This trace has no samples of lines. {advice}"
    scope = "this part" if summary["narrowing"] else "the program"
    return (
        f"No sample fell on a line of {scope}. It may be too short: give it more work, or raise "
        "--rate."
    )


def sampling_advice(summary: SummaryData) -> str:
    """Say how to get samples of a program whose summary has none."""
    wanted_lines = any(process.get("lines") for process in summary["meta"]["processes"])
    if _used_python_engine(summary):
        return PYTHON_ENGINE_NOTE if wanted_lines else _HOW_TO_SAMPLE_FUNCTIONS
    if any(finding["code"] == "not-sampled" for finding in summary["findings"]):
        return "The sampler could not run: the report's findings say why."
    return _TOO_SHORT if wanted_lines else _HOW_TO_SAMPLE_LINES


def _used_python_engine(summary: SummaryData) -> bool:
    """Whether the Python engine, which has no line sampler, recorded any process."""
    return any(process["engine"] == "python" for process in summary["meta"]["processes"])

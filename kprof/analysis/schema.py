"""The types of the summary, which is also what `kprof report --format json` writes.

docs/reference/summary.md explains each key. Keys that end in `_ns` are whole nanoseconds.
"""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

SCHEMA = 1  # the version of the JSON format
KERNEL_KINDS = ("for", "reduce", "scan")


class Signature(TypedDict):
    """One combination of argument types that a numba function was compiled for."""

    types: str
    calls: int | None  # None if it is not known which signature the row's calls ran
    total_ns: int | None
    compile_ns: int  # compiling or loading it, with the functions that it calls


class SlowCall(TypedDict):
    """One of the slowest calls of a row."""

    start_ns: int  # after the start of the run's first process
    duration_ns: int  # without compilation, like `Row.max_ns`
    pid: int


class History(TypedDict):
    """A row's finished calls, by the interval of `Folding.interval_ns` in which each ended."""

    calls: list[int]
    total_ns: list[int]  # the sum of their durations


class Row(TypedDict):
    """The totals of all spans with one name, kind and space.

    `columns.COLUMNS` describes each key, in the same order. New keys go last in both.
    """

    name: str
    kind: str
    space: str
    file: str | None
    line: int | None
    calls: int
    unfinished: int
    total_ns: int
    self_ns: int
    compile_ns: int
    share: float | None
    min_ns: int | None
    max_ns: int | None
    p50_ns: int | None
    p99_ns: int | None
    threads: int
    per_thread_ns: list[int]
    per_process_ns: Sequence[int]  # a `SparseList`, until the summary is written or copied
    idle_ns: int | None
    overhead_ns: int | None
    cached: int | None
    bytes: int | None
    flops: int | None
    allocated_bytes: int | None
    device_ns: int | None
    device_calls: int | None
    grid: list[int] | None
    block: list[int] | None
    shapes_vary: bool | None
    src_space: str | None
    dst_space: str | None
    implicit: bool | None
    gb_per_s: float | None
    gflop_per_s: float | None
    launch_only: bool | None
    # summary/ranks.py adds these six to every row after the rows have been built.
    per_rank_ns: NotRequired[Sequence[int]]  # likewise a `SparseList`
    rank_min_ns: NotRequired[int | None]
    rank_mean_ns: NotRequired[int | None]
    rank_max_ns: NotRequired[int | None]
    slowest_rank: NotRequired[int | None]
    imbalance: NotRequired[float | None]
    cpu_ns: int | None
    launch_ns: int | None
    imbalance_ns: int | None
    preempted_ns: int | None
    signatures: list[Signature] | None  # None unless it is a numba function's row
    slowest_calls: list[SlowCall] | None  # slowest first; these two are None unless it was folded
    history: History | None


class Node(TypedDict):
    """The totals of a row at one position in the call tree."""

    name: str
    kind: str
    space: str
    calls: int
    unfinished: int
    total_ns: int
    self_ns: int
    compile_ns: int
    children: list["Node"]


class Mark(TypedDict):
    """How many times `kprof.mark` was called with one name."""

    name: str
    count: int


class Block(TypedDict):
    """The bytes that were live at the memory peak under one name, allocated in one region."""

    name: str
    region: str
    bytes: int


class Site(TypedDict):
    """All the allocations with one name in one region, over the whole run."""

    name: str
    region: str
    bytes: int
    allocations: int


class Memory(TypedDict):
    """The allocations in one memory space, such as Host or Cuda."""

    space: str
    peak_bytes: int
    live_bytes: int | None  # None if a process's later records are missing
    allocated_bytes: int
    allocations: int
    processes: int
    at_peak: list[Block]
    sites: list[Site]


class SampledFunction(TypedDict):
    """The time that the sampler attributed to one Python function."""

    name: str
    file: str | None
    line: int | None
    self_ns: int
    total_ns: int
    caller: str | None


class SampleGroup(TypedDict):
    """The samples taken in one region, or outside every span."""

    region: str | None
    kind: str
    sampled_ns: int
    functions: list[SampledFunction]


class NativeTime(TypedDict):
    """The part of a line's self time that went to one native function, or library function."""

    name: str
    library: str  # "" if it is unknown
    ns: int
    python_ns: NotRequired[int]  # of `ns`, the interpreter's time in the library's Python code


class RowTime(TypedDict):
    """The part of a line's or a function's self time in which one row was the innermost span."""

    name: str
    kind: str
    space: str
    self_ns: int


class Line(TypedDict):
    """The sampled time of one line of the program's own files, or of compiled code.

    `self_ns` and `total_ns` are CPU time, summed over threads. `waiting_ns` is time off the CPU.
    """

    file: str
    line: int
    function: str
    compiled: bool
    self_ns: int  # with the libraries that it calls, but without other lines
    total_ns: int
    waiting_ns: int
    native: list[NativeTime]  # longest first
    source: str | None  # the line's text with its indentation, if the trace has the file
    samples: int  # the number of CPU samples that `self_ns` rests on
    uncertain: bool  # there are too few of those
    rows: list[RowTime]  # longest first
    waiting_for_workers_ns: int  # the part of `waiting_ns` in a pool or an executor, or in a join


class Function(TypedDict):
    """The sampled time of one Python, compiled or native function. Times are as in `Line`."""

    name: str
    file: str | None
    line: int | None  # its first line
    compiled: bool
    self_ns: int
    total_ns: int
    waiting_ns: int
    library: str | None  # None for the program's own Python code, and for compiled code
    has_lines: bool  # False for compiled code without line tables, and for a library's function
    samples: int
    uncertain: bool
    rows: list[RowTime]
    waiting_for_workers_ns: int


class CompiledLoop(TypedDict):
    """A hot loop in compiled code, and whether it ran vector or scalar instructions."""

    file: str | None
    line: int | None  # of its `for`, `while` or array expression; None without line tables
    function: str
    vector: bool  # most of its time was in vector instructions
    self_ns: int  # CPU time, without that of the loops inside it
    vector_ns: int  # the part of that in vector code
    samples: int
    lines: list[int]  # its sampled lines in `file`
    vector_bits: int | None  # the size of its vectors
    reasons: list[str]  # why it is scalar: values of `loops.reasons.Obstacle`
    remark: str | None  # why LLVM left it scalar, in LLVM's words
    callee: str | None  # the function that the reason "call" is about, if it is known


class Sampling(TypedDict):
    """The totals of the line sampler. The five times that follow `cpu_ns` add up to it."""

    samples: int  # the number of CPU samples
    cpu_ns: int
    # In the program's own code or in compiled code, with the libraries that they call. In a
    # process without Python, all work counts as the program's own.
    lines_ns: int
    compile_ns: int
    import_ns: int
    idle_ns: int  # a pool's workers were spinning
    other_ns: int  # no line of the program was running
    waiting_ns: int  # the time for which lines of the program were off the CPU
    waiting_for_workers_ns: int  # the part of that in a pool or an executor, or in a join


class Change(TypedDict):
    """One difference between a compilation and the most similar earlier one of its function."""

    what: str  # a value of `compilation.causes.Changed`
    argument: str | None
    before: str | None
    after: str | None


class Compilation(TypedDict):
    """Compiling one signature of a function, or loading it. Those that are alike are added up."""

    name: str
    file: str | None
    line: int | None
    kind: str  # a value of `common.compilations.Kind`
    library: str | None  # None for the program's own functions
    types: str | None  # None if it failed, or only waited or finished an earlier one's work
    count: int  # over all processes
    total_ns: int
    self_ns: int  # without the functions that it calls
    typing_ns: int  # these three are parts of `self_ns`
    lowering_ns: int
    llvm_ns: int
    eager: bool  # a declared signature asked for it, and not a call
    needed_by: str | None  # the function whose compilation asked for it
    importing: str | None  # the module that was being imported
    caller_file: str | None  # the program's line that was running
    caller_line: int | None
    changes: list[Change]  # empty for a function's first compilation in a process
    cache: str  # "off", "hit" or "miss"
    cache_reason: str | None  # why it missed, or could not be cached: a `compilations.Miss`
    used: bool | None  # whether it ran or other compiled code uses it; None if that is unknown


class CompileTime(TypedDict):
    """The self time of all "compile" rows. The six times after the total add up to it."""

    total_ns: int
    typing_ns: int
    lowering_ns: int
    llvm_ns: int
    cache_load_ns: int
    startup_ns: int
    other_ns: int
    import_ns: int  # the part of the total in which a module was being imported


class Finding(TypedDict):
    """An error, a warning or a piece of advice. Programs should use `code` and `data`."""

    code: str
    severity: str
    name: str
    message: str
    data: dict[str, Any]
    file: str | None  # the place in the source to look at, if there is one
    line: int | None
    saving_ns: int | None  # the most wall time that its advice could save; None if not about speed
    suggestion: str | None  # the change as lines of code, which may quote the program's source


class ProcessInfo(TypedDict):
    """What identifies one recorded process, and the resources that it used while recorded."""

    pid: int
    host: str
    rank: int | None
    worker: bool
    engine: str | None
    lines: bool  # whether its recording asked for samples of lines
    start_ns: int  # after the start of the run's first process
    wall_ns: int
    cpu_ns: int | None
    cpu_wait_ns: int | None  # in which a thread could run but had no core, summed over threads
    max_rss_bytes: int | None
    lower_bounds: list[str]  # those of the last three keys whose true value may be higher
    cores: int | None  # how many its affinity mask allowed


class Rank(TypedDict):
    """One rank of a job, and how many processes it had, including its workers."""

    rank: int
    host: str
    processes: int


class Meta(TypedDict):
    """What was run, where, and how it ended."""

    command: list[str]
    exit_status: int | None
    hosts: list[str]
    versions: dict[str, str]
    metadata: dict[str, str]
    processes: list[ProcessInfo]


class Narrowing(TypedDict):
    """The filter that was applied: `--within`, `--skip-first`, `--from` and `--to`."""

    within: str | None
    skip_first: int
    # These two are present only if there is a window. They count from the start of the run.
    from_ns: NotRequired[int]
    to_ns: NotRequired[int | None]


class RecordedSelection(TypedDict):
    """The patterns of `--only` and `--exclude` that a run was recorded with, and their effect."""

    only: list[str]
    exclude: list[str]
    left_out: list[str]  # the first names that each process did not record
    unmatched: list[str]  # the patterns that matched no name


class RepeatRow(TypedDict):
    """A row of one repeat. It has a key for each of `columns.repeat_columns()`.

    Only the keys that code reads by name need to be declared here.
    """

    name: str
    kind: str
    space: str
    calls: int
    threads: int
    total_ns: int
    self_ns: int
    min_ns: int | None
    p50_ns: int | None
    device_ns: int | None
    device_calls: int | None
    cpu_ns: int | None


class Peak(TypedDict):
    """The peak of one memory space in one repeat."""

    space: str
    peak_bytes: int


class RepeatSummary(TypedDict):
    """What `kprof diff` needs of one repeat of `kprof run --repeat`."""

    number: int
    shown: bool  # whether the rest of the summary describes this repeat
    complete: bool
    exit_status: int | None
    wall_ns: int
    untracked_ns: int
    # The mean and minimum time of the reference loop, which measures the machine's speed.
    reference_ns: int | None
    reference_min_ns: int | None
    memory: list[Peak]
    rows: list[RepeatRow]


class Folding(TypedDict):
    """What is left of the timeline of a run that was folded."""

    totals_only: bool  # no process has any timeline
    # After the start of the run's first process. From this time on, every process's timeline is
    # whole. It is None if some process has no timeline.
    timeline_from_ns: int | None
    interval_ns: int  # the length of the intervals in the rows' histories


class SummaryData(TypedDict):
    """Everything that a report shows, apart from the timeline."""

    schema: int
    complete: bool
    wall_ns: int
    untracked_ns: int
    paused_ns: int
    overhead_ns: int | None
    processes: int
    dropped_events: int
    meta: Meta
    rows: list[Row]
    tree: list[Node]
    marks: list[Mark]
    memory: list[Memory]
    samples: list[SampleGroup]
    findings: list[Finding]
    narrowing: Narrowing | None
    repeats: list[RepeatSummary]
    ranks: NotRequired[list[Rank]]  # added by summary/ranks.py
    lines: list[Line]  # longest self time first
    functions: list[Function]  # longest self time first
    sampling: Sampling | None  # None if no process was sampled
    running: bool
    unrecorded_ns: int
    section_only_ns: int
    overlap_ns: int
    compiled_loops: list[CompiledLoop]  # longest self time first
    compile_time: CompileTime | None  # None if the trace explains no compilation
    compilations: list[Compilation]  # longest self time first
    folded_spans: int  # those that are in the totals, but no longer on the timeline
    folding: Folding | None  # None if no process was folded
    selection: RecordedSelection | None  # None if every name was recorded


def narrowing_of(
    within: str | None, skip_first: int, from_ns: int | None, to_ns: int | None
) -> Narrowing | None:
    """Return the filter with these values, or None if it would keep everything."""
    narrowing = Narrowing(within=within, skip_first=skip_first)
    if from_ns or to_ns is not None:
        narrowing["from_ns"], narrowing["to_ns"] = from_ns or 0, to_ns
        return narrowing
    return narrowing if drops_calls(narrowing) else None


def drops_calls(narrowing: Narrowing | None) -> bool:
    """Return whether a filter has `--within` or `--skip-first`, rather than only a window."""
    return narrowing is not None and (
        narrowing["within"] is not None or narrowing["skip_first"] > 0
    )


def finding(
    code: str,
    severity: str,
    name: str,
    message: str,
    /,
    *,
    file: str | None = None,
    line: int | None = None,
    saving_ns: int | None = None,
    suggestion: str | None = None,
    **data: Any,
) -> Finding:
    """Return a finding. `name` is the row that it concerns, or "" for the whole run."""
    return Finding(
        code=code,
        severity=severity,
        name=name,
        message=message,
        data=data,
        file=file,
        line=line,
        saving_ns=saving_ns,
        suggestion=suggestion,
    )


def severity_order(item: Finding) -> int:
    """Return a sort key that puts errors first, then warnings, then information."""
    return ("error", "warning", "info").index(item["severity"])


def finding_order(item: Finding) -> tuple[int, int, int]:
    """Return the sort key of a summary's findings.

    First come the errors and warnings that say that the report is incomplete or may mislead. Then
    come the findings about speed, largest saving first whatever their severity, and then the rest.
    """
    if item["saving_ns"] is not None:
        return 1, -item["saving_ns"], severity_order(item)
    is_about_report = item["severity"] != "info" and item["code"] != "leak"
    return 0 if is_about_report else 2, 0, severity_order(item)


def ranked_ns(row: Row) -> int:
    """Return the time by which rows are ranked: device time if the row has it, else total time."""
    return row["total_ns"] if row["device_ns"] is None else row["device_ns"]


def loop_work_ns(row: Row) -> int:
    """Return the part of a parallel loop's elapsed time in which the mean worker was working."""
    lost_ns = (row["launch_ns"] or 0) + (row["imbalance_ns"] or 0) + (row["preempted_ns"] or 0)
    return max(row["total_ns"] - lost_ns, 0)


def mean_ns(row: Row) -> float | None:
    """Return the mean time of a call, on the device if the row has device time."""
    if row["device_ns"] is not None and row["device_calls"]:
        return row["device_ns"] / row["device_calls"]
    # The total includes unfinished calls and the count does not, so their ratio would be too high.
    return row["total_ns"] / row["calls"] if row["calls"] and not row["unfinished"] else None

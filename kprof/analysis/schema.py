"""The summary's shape, which is also its JSON. docs/reference/summary.md explains each key."""

from typing import Any, NotRequired, TypedDict

SCHEMA = 1
KERNEL_KINDS = ("for", "reduce", "scan")


class Row(TypedDict):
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
    per_process_ns: list[int]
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
    # `ranks.add_to` gives these to every row, once the rest is known.
    per_rank_ns: NotRequired[list[int]]
    rank_min_ns: NotRequired[int | None]
    rank_mean_ns: NotRequired[int | None]
    rank_max_ns: NotRequired[int | None]
    slowest_rank: NotRequired[int | None]
    imbalance: NotRequired[float | None]


class Node(TypedDict):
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
    name: str
    count: int


class Block(TypedDict):
    name: str
    region: str
    bytes: int


class Site(TypedDict):
    name: str
    region: str
    bytes: int
    allocations: int


class Memory(TypedDict):
    space: str
    peak_bytes: int
    live_bytes: int
    allocated_bytes: int
    allocations: int
    processes: int
    at_peak: list[Block]
    sites: list[Site]


class SampledFunction(TypedDict):
    name: str
    file: str | None
    line: int | None
    self_ns: int
    total_ns: int
    caller: str | None


class SampleGroup(TypedDict):
    region: str | None
    kind: str
    sampled_ns: int
    functions: list[SampledFunction]


class Finding(TypedDict):
    code: str
    severity: str
    name: str
    message: str
    data: dict[str, Any]


class ProcessFacts(TypedDict):
    pid: int
    host: str
    rank: int | None
    worker: bool
    engine: str | None


class Rank(TypedDict):
    rank: int
    host: str
    processes: int


class Meta(TypedDict):
    command: list[str]
    exit_status: int | None
    hosts: list[str]
    versions: dict[str, str]
    metadata: dict[str, str]
    processes: list[ProcessFacts]


class Narrowing(TypedDict):
    within: str | None
    skip_first: int


class RepeatRow(TypedDict):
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


class Peak(TypedDict):
    space: str
    peak_bytes: int


class RepeatFigures(TypedDict):
    number: int
    shown: bool
    complete: bool
    exit_status: int | None
    wall_ns: int
    untracked_ns: int
    reference_ns: int | None
    reference_min_ns: int | None
    memory: list[Peak]
    rows: list[RepeatRow]


class SummaryData(TypedDict):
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
    repeats: list[RepeatFigures]
    ranks: NotRequired[list[Rank]]  # likewise from `ranks.add_to`


def finding(code: str, severity: str, name: str, message: str, /, **data: Any) -> Finding:
    return Finding(code=code, severity=severity, name=name, message=message, data=data)


def gravest_first(found: Finding) -> int:
    """A key for sorting."""
    return ("error", "warning", "info").index(found["severity"])


def ranked_ns(row: Row) -> int:
    """Return the time that says what a row cost: the device's, if it has one."""
    return row["total_ns"] if row["device_ns"] is None else row["device_ns"]


def mean_ns(row: Row) -> float | None:
    if row["device_ns"] is not None and row["device_calls"]:
        return row["device_ns"] / row["device_calls"]
    # A mean of all the time over only the finished calls would be too high.
    return row["total_ns"] / row["calls"] if row["calls"] and not row["unfinished"] else None

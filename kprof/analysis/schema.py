"""The summary's shape, which is also its JSON. docs/summary.md explains each key."""

from typing import Any, TypedDict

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


class Meta(TypedDict):
    command: list[str]
    exit_status: int | None
    hosts: list[str]
    versions: dict[str, str]
    processes: list[ProcessFacts]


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
    memory: list[dict[str, Any]]
    findings: list[Finding]

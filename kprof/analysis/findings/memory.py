"""Telling memory that piles up from a set-up, and from a last stage's output.

Findings about memory. docs/guides/memory.md lists the thresholds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.schema import Finding, Memory, Site, SummaryData, finding
from kprof.common.units import duration, percent, plural, size
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import typed

_IMPORTS_NS = 2 * 10**9


class Leak(NamedTuple):
    place: tuple[str, str, str]  # the space, the blocks' name, and the span's that made them
    bytes: int
    blocks: int
    growing_ns: int


def find_leaks(summary: SummaryData, results: Sequence[ProcessResult]) -> list[Leak]:
    """Return the leaks of all processes, largest first."""
    compile_ns = sum(row["total_ns"] for row in summary["rows"] if row["kind"] == "compile")
    last_ns = {life.process.trace: life.end_ns for life in sorted(results, key=lambda x: x.end_ns)}
    found: dict[tuple[str, str, str], Leak] = {}
    for life in results:
        process, header = life.process, life.process.header
        if life.damage or header.dropped:
            continue  # the releases may be among what was lost
        begin_ns = header.start_ns + _IMPORTS_NS + compile_ns + life.paused_ns
        # A worker that left no ending may have worked on long after its last event.
        end_ns = last_ns[process.trace] if header.ending == fmt.RUNNING else life.end_ns
        for pile in life.piles:
            middle_ns = pile.late_ns - pile.early_ns
            is_set_up = 4 * (end_ns - process.shift_ns - pile.last_ns) >= middle_ns
            is_last_stage = pile.early_ns - begin_ns > 30 * middle_ns
            if is_set_up or is_last_stage:
                continue
            old = found.get(pile.place, Leak(pile.place, 0, 0, 0))
            growing_ns = max(old.growing_ns, pile.last_ns - pile.first_ns)
            found[pile.place] = Leak(
                pile.place, old.bytes + pile.bytes, old.blocks + pile.blocks, growing_ns
            )
    return sorted(found.values(), key=lambda leak: (-leak.bytes, leak.place))


MB = 10**6
_MOST = 3
_ON_HOST = (
    "Each temporary is one more pass over memory, and a large one may be faulted in afresh. Reuse "
    "arrays, with out= and in-place operators, or write the expression as one loop under @njit "
    "that allocates nothing."
)
_ON_DEVICE = (
    "Allocating there can make the host wait for the device. Allocate once, before the loop, and "
    "reuse the arrays."
)


def advise(summary: SummaryData, results: Sequence[ProcessResult]) -> list[Finding]:
    churn = [_churn(memory, summary) for memory in summary["memory"]]
    leaks = find_leaks(summary, results)[:_MOST]
    return [*filter(None, churn), *map(_leak, leaks), *_overhead(summary, results)]


def overhead_ns(results: Sequence[ProcessResult]) -> int:
    """Return about what recording NumPy's and numba's arrays cost."""
    total = 0
    for life in results:
        costs = typed(life.process.header.meta, "span_ns", dict) or {}
        total += life.native_blocks * min(max(typed(costs, "array", int) or 0, 0), 10**9)
    return total


def _overhead(summary: SummaryData, results: Sequence[ProcessResult]) -> Iterator[Finding]:
    cost_ns = overhead_ns(results)
    rows = (row for row in summary["rows"] if row["kind"] not in ("compile", "loop", "section"))
    timed_ns = sum(row["self_ns"] for row in rows)
    if cost_ns < 10**7 or cost_ns < 0.05 * (timed_ns + summary["untracked_ns"]):
        return
    count = sum(life.native_blocks for life in results)
    message = (
        f"Recording {count:,} arrays added about {duration(cost_ns)}, so code that makes many "
        "small ones looks slower than it is. The sizes are exact; take times from a run without "
        "--memory."
    )
    yield finding("high-overhead", "warning", "", message, overhead_ns=cost_ns, allocations=count)


def _churn(memory: Memory, summary: SummaryData) -> Finding | None:
    allocated, peak, count = memory["allocated_bytes"], memory["peak_bytes"], memory["allocations"]
    freed = allocated - memory["live_bytes"]
    running_ns = summary["wall_ns"] - summary["paused_ns"]
    # The peak is one process's, so compare it with one's share.
    if (
        freed < max(100 * MB, 10 * peak * memory["processes"], 10 * MB * running_ns // 10**9)
        or count < 100
    ):
        return None
    worst = memory["sites"][0]
    sources = (f"{_origin(site)}, {percent(site['bytes'] / allocated)}" for site in _main(memory))
    message = (
        f"{memory['space']} memory peaked at {size(peak)}, but {size(allocated)} went through "
        f"{count:,} allocations. Most came from {'; '.join(sources)}. "
        f"{_time_taken(worst['region'], summary)}"
        f"{_ON_HOST if memory['space'] == 'Host' else _ON_DEVICE}"
    )
    data = {
        "space": memory["space"],
        "allocated_bytes": allocated,
        "peak_bytes": peak,
        "allocations": count,
        "site": worst["name"],
    }
    name = worst["region"] or worst["name"]
    return finding("allocation-churn", "warning", name, message, **data)


def _time_taken(region: str, summary: SummaryData) -> str:
    """The time that went into the arrays themselves cannot be told from the rest of a row's."""
    rows = [row for row in summary["rows"] if row["name"] == region and row["kind"] != "compile"]
    self_ns = sum(row["self_ns"] for row in rows if row["allocated_bytes"])
    allocated = sum(row["allocated_bytes"] or 0 for row in rows)
    if not self_ns:
        return ""
    return f'"{region}" allocated {size(allocated)} in its own {duration(self_ns)}. '


def _main(memory: Memory) -> list[Site]:
    sites = memory["sites"][:_MOST]
    return [site for site in sites if site["bytes"] * 10 >= sites[0]["bytes"]]


def _origin(site: Site) -> str:
    return _words(site["name"], site["region"])


def _words(name: str, region: str) -> str:
    return (name or "(no name)") + (f' in "{region}"' if region else "")


def _leak(leak: Leak) -> Finding:
    space, name, region = leak.place
    message = (
        f"{plural(leak.blocks, 'block')} from {_words(name, region)} piled up over "
        f"{duration(leak.growing_ns)}, and {size(leak.bytes)} of {space} memory is still held "
        "by them. A longer run would need more. Unless they are results that you mean to keep, "
        "look for a list, dict or cache that keeps each one, or a slice that keeps its whole base "
        "alive; keep a copy of just what you need."
    )
    data = {
        "space": space,
        "site": name,
        "bytes": leak.bytes,
        "blocks": leak.blocks,
        "growing_ns": leak.growing_ns,
    }
    return finding("leak", "warning", region or name, message, **data)

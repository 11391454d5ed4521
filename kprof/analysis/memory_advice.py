"""Findings about memory. docs/memory.md lists the thresholds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kprof.analysis.memory import NODE_MASK
from kprof.analysis.process import Life
from kprof.analysis.schema import Finding, Memory, Site, SummaryData
from kprof.analysis.tree import Tree
from kprof.analysis.units import duration, percent, plural, size
from kprof.tracefile.header import typed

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


class _Leak(NamedTuple):
    bytes: int
    blocks: int
    growing_ns: int


def advise(summary: SummaryData, lives: Sequence[Life], tree: Tree) -> list[Finding]:
    churn = [_churn(memory, summary) for memory in summary["memory"]]
    return [*filter(None, churn), *list(_leaks(lives, tree))[:_MOST], *_overhead(summary, lives)]


def overhead_ns(lives: Sequence[Life]) -> int:
    """Return about what recording NumPy's and numba's arrays cost."""
    total = 0
    for life in lives:
        costs = typed(life.process.header.meta, "span_ns", dict) or {}
        total += life.memory.native_blocks * min(max(typed(costs, "array", int) or 0, 0), 10**9)
    return total


def _overhead(summary: SummaryData, lives: Sequence[Life]) -> Iterator[Finding]:
    cost_ns = overhead_ns(lives)
    rows = (row for row in summary["rows"] if row["kind"] not in ("compile", "loop", "section"))
    timed_ns = sum(row["self_ns"] for row in rows)
    if cost_ns < 10**7 or cost_ns < 0.05 * (timed_ns + summary["untracked_ns"]):
        return
    count = sum(life.memory.native_blocks for life in lives)
    message = (
        f"Recording {count:,} arrays added about {duration(cost_ns)}, so code that makes many "
        "small ones looks slower than it is. The sizes are exact; take times from a run without "
        "--memory."
    )
    data = {"overhead_ns": cost_ns, "allocations": count}
    yield Finding(code="high-overhead", severity="warning", name="", message=message, data=data)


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
    return Finding(
        code="allocation-churn", severity="warning", name=name, message=message, data=data
    )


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


def _leaks(lives: Sequence[Life], tree: Tree) -> Iterator[Finding]:
    found: dict[tuple[str, str, str], _Leak] = {}
    for life in lives:
        if life.damage or life.process.header.dropped:
            continue  # the releases may be among what was lost
        for key, leak in _leaks_of(life, tree):
            old = found.get(key, _Leak(0, 0, 0))
            found[key] = _Leak(
                old.bytes + leak.bytes,
                old.blocks + leak.blocks,
                max(old.growing_ns, leak.growing_ns),
            )
    for (space, name, region), leak in sorted(found.items(), key=lambda item: -item[1].bytes):
        message = (
            f"{plural(leak.blocks, 'block')} from {_words(name, region)} piled up over "
            f"{duration(leak.growing_ns)}, and {size(leak.bytes)} of {space} memory is still held "
            "by them. A longer run would need more. Look for a list, dict or cache that keeps each "
            "one, or a slice that keeps its whole base alive; keep a copy of just what you need."
        )
        data = {"space": space, "site": name, **leak._asdict()}
        yield Finding(
            code="leak", severity="warning", name=region or name, message=message, data=data
        )


def _leaks_of(life: Life, tree: Tree) -> Iterator[tuple[tuple[str, str, str], _Leak]]:
    """A site leaks if what it still holds was made all along: not in a set-up, nor just lately."""
    end_ns = life.end_ns - life.process.shift_ns
    for space, ledger in life.memory.spaces.items():
        if ledger.live_bytes < MB:
            continue
        alive = ledger.alive.all()
        order = np.argsort(alive.site, kind="stable")
        sites, times = alive.site[order], alive.time_ns[order]
        starts = np.append(0, np.flatnonzero(np.diff(sites)) + 1)
        counts = np.diff(starts, append=len(sites))
        sizes = np.add.reduceat(alive.size[order], starts)
        for index in np.flatnonzero((counts >= 10) & (sizes >= MB)).tolist():
            site, part = (
                int(sites[starts[index]]),
                slice(starts[index], starts[index] + counts[index]),
            )
            # Between the deciles, so that one array from the start does not make a ring a leak.
            births = np.sort(times[part])
            tenth = len(births) // 10
            if 5 * int(births[-1 - tenth] - births[tenth]) <= 2 * (
                end_ns - ledger.made[site].first_ns
            ):
                continue
            labels = np.unique(alive.label[order[part]])
            named = int(labels[0]) << 32 | site & NODE_MASK if len(labels) == 1 else site
            leak = _Leak(int(sizes[index]), len(births), int(births[-1] - births[0]))
            yield (space, *life.memory.names(named, tree)), leak

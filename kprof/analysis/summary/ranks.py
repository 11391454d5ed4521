"""Each row's time over the ranks of a job, from the finished rows. Workers count with theirs."""

import os
from collections import Counter
from collections.abc import Iterator

from kprof.analysis.schema import Finding, Rank, Row, SummaryData, finding
from kprof.common.units import duration, percent
from kprof.tracefile.directory import staging
from kprof.tracefile.header import typed
from kprof.tracefile.read.liveness import is_writing
from kprof.tracefile.read.run import Run

_LEAST_LOSS_NS, _LEAST_IMBALANCE, _LEAST_SHARE = 10**7, 0.2, 0.02
_MOST_FINDINGS = 3
_MOST_RANGES = 8


def add_to(summary: SummaryData, run: Run) -> None:
    """Fill in `ranks` and the rows' figures over them, and add the findings."""
    processes = summary["meta"]["processes"]
    counts = Counter(one["rank"] for one in processes if one["rank"] is not None)
    hosts = {one["rank"]: one["host"] for one in reversed(processes)}
    numbers = sorted(counts)
    summary["ranks"] = [
        Rank(rank=rank, host=hosts[rank], processes=counts[rank]) for rank in numbers
    ]
    place_of = {rank: place for place, rank in enumerate(numbers)}
    places = [(i, place_of[r]) for i, one in enumerate(processes) if (r := one["rank"]) is not None]
    for row in summary["rows"]:
        times, per_process = [0] * len(numbers), row["per_process_ns"]
        for index, place in places:
            times[place] += per_process[index]
        _fill(row, numbers, times)
    summary["findings"] += [*_missing(run, numbers), *_ungathered(run), *_imbalances(summary)]


def _fill(row: Row, numbers: list[int], times: list[int]) -> None:
    known, most = len(times) > 1 and any(times), max(times, default=0)
    row["per_rank_ns"] = times
    row["rank_min_ns"] = min(times) if known else None
    row["rank_mean_ns"] = sum(times) // len(times) if known else None
    row["rank_max_ns"] = most if known else None
    row["slowest_rank"] = numbers[times.index(most)] if known else None
    row["imbalance"] = (most * len(times) - sum(times)) / sum(times) if known else None


def _loss_ns(row: Row) -> int:
    return (row["rank_max_ns"] or 0) - (row["rank_mean_ns"] or 0)


def _imbalances(summary: SummaryData) -> Iterator[Finding]:
    least_ns = max(_LEAST_LOSS_NS, _LEAST_SHARE * summary["wall_ns"])
    rows = [
        row
        for row in summary["rows"]
        if row["kind"] not in ("compile", "loop", "fence")
        and (row["imbalance"] or 0) >= _LEAST_IMBALANCE
        and _loss_ns(row) >= least_ns
    ]
    # Of a region and the kernel that is nearly all of it, the kernel says more.
    rows.sort(key=lambda row: -_loss_ns(row) * (1 + row["self_ns"] / max(row["total_ns"], 1) / 10))
    blamed: list[int] = []
    for row in rows:
        times, rank = row["per_rank_ns"], row["slowest_rank"]
        # A blamed rank is slowest again in outer regions, and quickest where others wait for it.
        if any(times[place] in (min(times), max(times)) for place in blamed):
            continue
        blamed.append(times.index(max(times)))
        message = (
            f'Rank {rank} spent {duration(row["rank_max_ns"])} in "{row["name"]}", '
            f"{percent(row['imbalance'])} over the mean of {duration(row['rank_mean_ns'])}; even "
            f"work could save about {duration(_loss_ns(row))}. If it only waits for other ranks "
            "there, look at what those do before it."
        )
        yield finding(
            "imbalance",
            "warning",
            row["name"],
            message,
            rank=rank,
            imbalance=row["imbalance"],
            saving_ns=_loss_ns(row),
        )
        if len(blamed) == _MOST_FINDINGS:
            return


def _missing(run: Run, numbers: list[int]) -> Iterator[Finding]:
    size = max((typed(one.header.meta, "ranks", int) or 0 for one in run.processes), default=0)
    present = [rank for rank in numbers if rank < size]
    if not present or len(present) == size:
        return
    gaps = [
        (a + 1, b - 1) for a, b in zip([-1, *present], [*present, size], strict=True) if b - a > 1
    ]
    words = [str(a) if a == b else f"{a}-{b}" for a, b in gaps[:_MOST_RANGES]]
    words += ["..."] * (len(gaps) > _MOST_RANGES)
    count = size - len(present)
    message = (
        f"The trace lacks {count:,} of the job's {size:,} ranks: {', '.join(words)}. To record "
        "all, put kprof inside the launcher, as in `mpirun kprof run -o TRACE ...`, with TRACE on "
        "a file system that the hosts share."
    )
    yield finding("missing-ranks", "warning", "", message, count=count, ranks=size)


def _ungathered(run: Run) -> Iterator[Finding]:
    staged = [
        one
        for one in run.processes
        if staging.is_stage(os.path.dirname(one.path)) and not staging.is_stage(one.trace)
    ]
    if staged and not any(map(is_writing, staged)):
        message = (
            "Some files are still on this host's own disk, where other hosts cannot read them and "
            "a clean-up may remove them. Run `kprof gather` on the trace."
        )
        yield finding("not-gathered", "info", "", message, files=len(staged))

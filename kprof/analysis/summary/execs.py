"""Counting a process once, although each program that it execs writes a file of its own."""

from collections.abc import Sequence

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.tracefile.usage import UNKNOWN, Usage


def one_per_process(results: Sequence[ProcessResult]) -> list[ProcessResult]:
    """Return the results of a run's files, with those from before and after an exec merged."""
    merged: list[ProcessResult] = []
    index_of_key: dict[object, int] = {}
    for result in results:
        key = result.process.key
        if result.process.follows_exec and key in index_of_key:
            merged[index_of_key[key]] = _merge(merged[index_of_key[key]], result)
        else:
            index_of_key[key] = len(merged)
            merged.append(result)
    return merged


def _merge(before: ProcessResult, after: ProcessResult) -> ProcessResult:
    """Return the result of the file `after` an exec, extended back over the one `before` it."""
    by_thread = before.by_thread.copy()
    for sums, later_sums in zip(by_thread, after.by_thread, strict=True):
        sums.add(*later_sums.result())
    first, last = before.process.header, after.process.header
    header = last._replace(
        start_ns=first.start_ns,
        start_unix_ns=first.start_unix_ns,
        dropped=first.dropped + last.dropped,
        usage=_add_usage(first.usage, last.usage),
    )
    return after._replace(
        process=after.process._replace(header=header),
        covered_ns=before.covered_ns + after.covered_ns,
        section_only_ns=before.section_only_ns + after.section_only_ns,
        paused_ns=before.paused_ns + after.paused_ns,
        unrecorded_ns=before.unrecorded_ns + after.unrecorded_ns,
        by_thread=by_thread,
        array_allocations=before.array_allocations + after.array_allocations,
        metadata=before.metadata | after.metadata,
    )


def _add_usage(before: Usage | None, after: Usage | None) -> Usage | None:
    """Return the usage of both programs, or of the one whose usage is known."""
    if before is None or after is None:
        return after or before
    knows_wait = UNKNOWN not in (before.wait_ns, after.wait_ns)
    return after._replace(
        cpu_ns=before.cpu_ns + after.cpu_ns,
        wait_ns=before.wait_ns + after.wait_ns if knows_wait else UNKNOWN,
        delay_ns=before.delay_ns + after.delay_ns,
        throttled_ns=before.throttled_ns + after.throttled_ns,
        max_rss_bytes=max(before.max_rss_bytes, after.max_rss_bytes),
        max_rss_bound_bytes=max(before.max_rss_bound_bytes, after.max_rss_bound_bytes),
    )

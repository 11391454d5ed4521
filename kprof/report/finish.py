"""Finishing a trace after its run: saving what needs this machine, or a pass over the samples.

Three kinds of file are added to the trace's folder. The symbols of the sampled library functions,
and LLVM's remarks on the hot scalar loops, let the trace stand alone. A recording with `sample`
also gets a pyinstrument session.

`kprof run` does this during the pass for its report. A program that records itself starts
`python -m kprof.report.finish TRACE [RANK]`; see kprof/runtime/finisher.py.

LLVM is not safe on untrusted input. So it is asked for remarks only with `is_own_run`, which says
that the caller has just run the program itself. `kprof gather` can be given anyone's trace.
"""

import contextlib
import glob
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kprof.common.compiled_code import MAX_BITCODE_BYTES
from kprof.common.console import print_notice
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder, host
from kprof.tracefile.header import get_typed
from kprof.tracefile.read.reader import ProgressCallback
from kprof.tracefile.read.run import Process, open_run

if TYPE_CHECKING:
    from kprof.analysis.aggregate.lines import LineAggregator
    from kprof.analysis.parallel.map_reduce import PartialResult, ReadFiles, Task

_MIN_LOOP_NS = 50 * 10**6  # LLVM is not asked about a shorter loop, since asking takes longer


def finishing(read: "ReadFiles", is_own_run: bool = False) -> "ReadFiles":
    """Return a function that reads files as `read` does, and also finishes their traces."""

    def read_and_finish(
        tasks: "Sequence[Task]", on_progress: ProgressCallback | None
    ) -> "PartialResult":
        from kprof.analysis.aggregate.lines import LineAggregator

        merged = read(tasks, on_progress)
        merged.totals[LineAggregator].save_symbols()
        if is_own_run:
            _save_remarks(merged.totals[LineAggregator])
        _save_sessions(merged)
        return merged

    return read_and_finish


def finish_trace(*paths: str, is_own_run: bool = False) -> None:
    """Finish a trace, given its folder or some of its files, in a pass of its own.

    Every repeat is finished. Raises `TraceError` if there is nothing to read.
    """
    run = open_run(*paths)
    repeats = [open_run(repeat.path) for repeat in run.series.repeats] if run.series else [run]
    for repeat in repeats:
        if sampled := list(filter(_may_have_samples, repeat.processes)):
            from kprof.analysis.parallel.map_reduce import read_files, tasks_of

            tasks = tasks_of(repeat._replace(processes=sampled), None)
            finishing(read_files, is_own_run)(tasks, None)


def _may_have_samples(process: Process) -> bool:
    header, meta = process.header, process.header.meta
    was_sampled = bool(meta.get("lines") or meta.get("sample")) and meta.get("engine") != "python"
    return was_sampled and header.size > header.header_size


def _save_remarks(lines: "LineAggregator") -> None:
    """Ask LLVM about the hot scalar loops. Add its remarks to `lines`, and to its trace folders.

    The hottest loops come first, and LLVM gets `MAX_BITCODE_BYTES` in all, which bounds the delay.
    """
    modules, bytes_left = {}, MAX_BITCODE_BYTES
    for _, loop in lines.hot_loops():
        module = loop.diagnosis.bitcode
        if not module or loop.cpu_ns < _MIN_LOOP_NS or module.digest in modules:
            continue
        is_saved = all(module.digest in saved for saved in lines.remarks.values())
        if not is_saved and len(module.data) <= bytes_left:
            modules[module.digest] = module
            bytes_left -= len(module.data)
    if not modules:
        return
    from kprof.analysis.loops import remarks

    found = {}
    try:
        for digest, on_module in remarks.collect(list(modules.values())):
            found[digest] = on_module
    except remarks.RemarksError as error:
        print_notice(f"some scalar loops are explained from their machine code alone, as {error}")
    for trace, saved in lines.remarks.items() if found else ():
        saved |= found
        with contextlib.suppress(OSError):
            remarks.add(trace, found)


def _save_sessions(merged: "PartialResult") -> None:
    from kprof.analysis.aggregate.samples import SampleAggregator

    for process_index, stacks in merged.totals[SampleAggregator].call_stacks.items():
        from kprof.report.export.session import save_session

        result = merged.results[process_index]
        token = get_typed(result.process.header.meta, "token", str)
        if path := folder.session_path(result.process.trace, token):
            try:
                save_session(path, stacks, result)
            except OSError as error:
                print_notice(f"cannot save {path}: {error.strerror}; the trace has the samples")


def _main(trace: str, rank: str | None = None) -> None:
    """Finish a trace. A rank reads only its own files, so that a job reads each file once."""
    if rank is None:
        finish_trace(trace, is_own_run=True)
        return
    host_files = glob.glob(f"{glob.escape(host.file_prefix(trace))}-*{fmt.SUFFIX}")
    if own_files := [path for path in host_files if folder.claim_of(path) == int(rank)]:
        finish_trace(*own_files, is_own_run=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])

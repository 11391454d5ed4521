"""The whole of a profiled run: claim a trace, record the program, and have it reported once."""

import contextlib
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from kprof.common.console import print_notice
from kprof.core import kokkos
from kprof.launcher import mpi, process
from kprof.launcher.options import LaunchOptions, Program
from kprof.launcher.record import record_run
from kprof.tracefile.directory import folder, host, ranks
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError

#: Prints the report. It is given the claim, and the trace's path as the user should see it.
Report = Callable[[Claim, str], None]

_MAX_TEMPORARY_STEM = 40  # characters of the program's name in a temporary folder's name


def profile_program(
    program: Program, options: LaunchOptions, report: Report, preload: Sequence[str]
) -> int:
    """Record the program, call `report`, and return the program's exit status.

    If a signal killed the program, this process then dies by the same signal. In an MPI job, only
    one rank calls `report`. If a core is spare, the modules in `preload` are imported while the
    program starts, for `report` to use.

    Modules that only some options need are imported on demand, so that the program starts sooner.
    """
    if options.repeats > 1:
        from kprof.launcher import repeat

        repeat.check_repeatable(program, options)
    tool_variables = {}
    if options.tools or options.tool_args is not None:
        from kprof.launcher import tools

        tool_variables = tools.prepare(options.tools, options.tool_args, program)

    path = options.output
    if path is None:
        path = default_trace_path(program.name, options.force)
    claim = Claim(path, options.force, "add --force to replace it", options.repeats)
    try:
        finish = functools.partial(_finish_safely, claim, path, options, report)
        if options.repeats > 1:
            status = repeat.record_repeats(program.command, claim, options, tool_variables)
            finish()
        else:
            hooks = _choose_hooks(program, options, claim, path, preload)
            record = functools.partial(
                record_run, program.command, claim, options.recording, tool_variables, hooks
            )
            if claim.rank is not None and claim.size != 1:
                # An MPI launcher kills every rank as soon as one fails, but not the finalizer.
                status = record(report=finish)
            else:
                status = record()
                finish()
    finally:
        claim.unlock()
    return process.propagate_status(status)


def default_trace_path(program_name: str, force: bool) -> str:
    """Create a trace folder for a run that has no `-o`, and return its path.

    It is the first of NAME.kprof, NAME.2.kprof and so on that is free, or that another rank of the
    same job has created. With `force`, it is always NAME.kprof. If the current folder cannot be
    written, it is a temporary folder.
    """
    stem = os.path.basename(os.path.normpath(program_name)).removesuffix(".py")
    stem = re.sub(r"[^\w.-]", "_", stem).strip(".-") or "run"
    rank, size = host.rank_and_size()
    if rank is not None and size is None and host.job_id() is None:
        # A rank number alone does not show which runs form one job, so this run stays separate.
        stem = f"{stem}.rank{rank}"
        rank = None
    for number in itertools.count(1):
        path = f"{stem}.kprof" if number == 1 else f"{stem}.{number}.kprof"
        try:
            if rank is not None and size != 1:
                ranks.make_or_join(path, rank, size, program_name)
            else:
                os.mkdir(path, 0o700)  # atomic, so runs that start together get a folder each
        except FileExistsError:
            if not force:
                continue
        except OSError:
            import tempfile

            return tempfile.mkdtemp(prefix=f"{stem[:_MAX_TEMPORARY_STEM]}-", suffix=".kprof")
        break
    return path


def discard_trace(claim: Claim) -> None:
    """Remove a finished trace, with the files of every repeat and rank. Other files stay."""
    with contextlib.suppress(OSError):
        contents = folder.scan(claim.folder)
        folder.remove_repeats(contents)
        other_manifests = [
            path
            for path, manifest in contents.manifests.items()
            if manifest.get("claim") != claim.rank
        ]
        for path in contents.files + other_manifests:
            os.unlink(path)
    claim.release()


class _Preloader(process.ProgramHooks):
    """Imports the report's modules while the program's interpreter starts."""

    def __init__(self, preload: Sequence[str]) -> None:
        super().__init__()
        self._preload = preload

    def on_start(self, pid: int) -> None:
        with contextlib.suppress(Exception):  # the report will meet the same error, and print it
            for name in self._preload:
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    return  # the program has ended, and its end time must be read now
                import_module(name)


def _choose_hooks(
    program: Program, options: LaunchOptions, claim: Claim, path: str, preload: Sequence[str]
) -> process.ProgramHooks:
    if options.live:
        from kprof.launcher.live import viewer_hooks

        return viewer_hooks(claim, path)
    # Preloading must not take the core of the program or of another rank. Nor must it delay
    # reading the program's end time, as it could for a program that is faster than Python's start.
    has_spare_core = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1
    if has_spare_core and claim.rank is None and program.command[0] == sys.executable:
        return _Preloader(preload)
    return process.ProgramHooks()


def _finish_safely(claim: Claim, path: str, options: LaunchOptions, report: Report) -> None:
    """Finish the run, unless another rank will. No error may replace the program's exit status."""

    def finish() -> None:
        _finish_native_processes(path, options)
        report(claim, path)

    try:
        if claim.rank is None or options.repeats > 1:
            finish()
        else:
            mpi.report_if_last(claim, path, options.force, finish)
    except TraceError as error:
        print_notice(f"no report: {error}")
    except (OSError, KeyboardInterrupt):
        pass
    except Exception as error:
        print_notice(f"the report failed with {error!r}; the trace is in {path}")


def _finish_native_processes(path: str, options: LaunchOptions) -> None:
    """Replay to the tools the processes that had no Python, or say why none could be recorded."""
    from kprof.tracefile.read.run import open_run

    if not kokkos.library() and not open_run(path).processes:
        print_notice(f"{kokkos.NO_ENGINE} programs; `kprof doctor` says more")
    elif options.tools:
        from kprof.launcher.tools import replay_native_processes

        replay_native_processes(open_run(path), options.tools, options.tool_args)

"""kprof run: run a program, record it, and report where its time went."""

import argparse
import contextlib
import functools
import glob
import itertools
import os
import re
import shlex
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from kprof.cli import tools
from kprof.cli.terminal import print_report
from kprof.cli.usage import complain, positive
from kprof.launcher import kokkos, mpi, process, record, repeat
from kprof.tracefile.directory import folder, host
from kprof.tracefile.directory import ranks as job
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError
from kprof.tracefile.layout import SESSION_NAME
from kprof.tracefile.read.run import open_run

if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kprof run [options] (script.py | -m module | -- command) [args]"
    add_options(parser)
    record.add_program_arguments(parser)
    parser.epilog = (
        "kprof's options go before the program: all that follows it is the program's own. "
        "The report goes to stderr, and the exit status is the program's."
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="TRACE", help="the trace folder (default: a new NAME.kprof)")
    add("--force", action="store_true", help="replace an earlier trace at TRACE")
    add("--live", action="store_true", help="watch it in the terminal viewer as it runs")
    add("--repeat", type=positive, default=1, metavar="N", help="run it N times, for kprof diff")
    tools.add_argument(parser)
    record.add_recording_options(parser)


def execute(options: argparse.Namespace) -> int:
    return profile(*record.command_of(options), options)


def profile(command: list[str], name: str, options: argparse.Namespace) -> int:
    """Run a command and report on it. `name` is for a trace that has no `-o`."""
    repeat.check(options)
    variables = tools.variables(options)
    path = _unused_path(name, options.force) if options.output is None else options.output
    claim = Claim(path, options.force, "add --force to replace it", options.repeat)
    report = functools.partial(_try_report, claim, path, options)
    if options.repeat > 1:
        status = repeat.record(command, claim, options, variables)
    else:
        companion = _companion(command, options.live, claim, path)
        # A launcher kills the other ranks as soon as one fails, so theirs is made out of its reach.
        then = report if claim.rank is not None and claim.size != 1 else None
        status = record.record(command, claim, options, variables, companion, then)
        if then:
            return process.end_like(status)
    report()
    return process.end_like(status)


def _try_report(claim: Claim, path: str, options: argparse.Namespace) -> None:
    """Nothing may take the place of the program's own status."""
    try:
        report = functools.partial(_report, claim, path, options)
        if claim.rank is None or options.repeat > 1:
            report()
        else:
            mpi.report_if_last(claim, path, options.force, report)
    except TraceError as error:
        complain(f"no report: {error}")
    except (OSError, KeyboardInterrupt):
        pass
    except Exception as error:
        complain(f"the report failed with {error!r}; the trace is in {path}")


class _Preparing(process.Companion):
    """Loads the report's modules while the program's Python starts, which takes longer."""

    def started(self, pid: int) -> None:
        with contextlib.suppress(Exception):  # the report will say
            for name in ("analysis.summary.headers_only", "cli.report", "report.text.summary"):
                import_module(f"kprof.{name}")


def _companion(command: list[str], live: bool, claim: Claim, path: str) -> process.Companion:
    if not live:
        # Else it could take the program's core, or see its end late.
        has_spare_core = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1
        is_free = has_spare_core and claim.rank is None and command[0] == sys.executable
        return _Preparing() if is_free else process.Companion()
    from kprof.launcher.live import companion

    return companion(claim, path)


def _unused_path(name: str, force: bool) -> str:
    """Return NAME.kprof, or the first of NAME.2.kprof and so on that is free, or this job's."""
    stem = os.path.basename(os.path.normpath(name)).removesuffix(".py")
    stem = re.sub(r"[^\w.-]", "_", stem).strip(".-") or "run"
    rank, size = host.rank_and_size()
    if rank is not None and size is None and host.job_id() is None:
        stem, rank = f"{stem}.rank{rank}", None  # nothing says that it is one job with others
    for number in itertools.count(1):
        path = f"{stem}.kprof" if number == 1 else f"{stem}.{number}.kprof"
        try:
            if rank is not None and size != 1:
                job.make_or_join(path, rank, size, name)
            else:
                os.mkdir(path, 0o700)  # atomic, so runs that start together get a folder each
        except FileExistsError:
            if not force:
                continue
        except OSError:
            import tempfile

            return tempfile.mkdtemp(prefix=f"{stem[:40]}-", suffix=".kprof")
        break
    return path


def _report(claim: Claim, path: str, options: argparse.Namespace) -> None:
    from kprof.analysis.summary.headers_only import if_uneventful
    from kprof.cli.report import read_summary

    kokkos.after_run(path, options)
    # Loading NumPy takes longest.
    summary = if_uneventful(open_run(path)) or read_summary(path, for_text=True)
    keep = options.output is not None or not _is_empty(summary)
    if not keep:
        with contextlib.suppress(OSError):
            contents = folder.scan(claim.folder)
            folder.remove_repeats(contents)
            others = [
                path for path, one in contents.manifests.items() if one.get("claim") != claim.rank
            ]
            for file in contents.files + others:
                os.unlink(file)
        claim.release()
    if sys.stderr is None:
        return
    print(file=sys.stderr)
    print_report(summary, sys.stderr)
    if keep:
        print(file=sys.stderr)
        complain(f"the trace is saved; see it again with `kprof report {shlex.quote(path)}`")
        shown = open_run(path).path  # of several repeats, the one that was reported
        for session in glob.glob(os.path.join(glob.escape(shown), SESSION_NAME.format("*")))[:1]:
            complain(f"for whole call stacks, run `pyinstrument --load {shlex.quote(session)}`")


def _is_empty(summary: "SummaryData") -> bool:
    return not (
        summary["rows"]
        or summary["marks"]
        or summary["samples"]
        or summary["memory"]
        or summary["findings"]
    )

"""kprof run: run a program, record it, and report where its time went."""

import argparse
import contextlib
import itertools
import os
import re
import shlex
import shutil
import sys
import time
from typing import TYPE_CHECKING

from kprof.cli import child
from kprof.cli.report import read_summary
from kprof.cli.terminal import print_report
from kprof.cli.usage import UsageError, complain
from kprof.core.backend import announce_fallback
from kprof.core.sizes import DEFAULT_MAX_SIZE, parse_size
from kprof.recording import LAUNCHED
from kprof.tracefile import folder, origin
from kprof.tracefile.errors import TraceError
from kprof.tracefile.run import open_run

if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kprof run [options] (script.py | -m module | -- command) [args]"
    add = parser.add_argument
    add("-o", "--output", metavar="TRACE", help="the trace folder (default: a new NAME.kprof)")
    add("--force", action="store_true", help="replace an earlier trace at TRACE")
    add("--no-auto", action="store_true", help="record annotations only, and leave numba alone")
    add("--start-paused", action="store_true", help="record nothing until kprof.resume()")
    add(
        "--max-size",
        metavar="SIZE",
        default=DEFAULT_MAX_SIZE,
        help="the limit for each process's file (default: 4GiB)",
    )
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add(
        "program",
        nargs=argparse.REMAINDER,
        help="a script, or -- and a command; then its arguments",
    )


def execute(options: argparse.Namespace) -> int:
    command, name = _command(options)
    try:
        max_size = parse_size(options.max_size)
    except ValueError as error:
        raise UsageError(f"--max-size: {error}") from None
    path = _unused_path(name, options.force) if options.output is None else options.output
    claim = folder.Claim(path, options.force, "add --force to replace it")
    announce_fallback()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")])),
        "KPROF_OUTPUT": claim.folder,
        "KPROF_AUTO": "0" if options.no_auto else "1",
        "KPROF_START_PAUSED": "1" if options.start_paused else "0",
        "KPROF_MAX_SIZE": str(max_size),
        LAUNCHED: "" if claim.rank is None else str(claim.rank),
    }
    facts = {"command": command, "host": origin.host_name(), "clock_domain": origin.clock_domain()}
    clocks = {"start_ns": time.monotonic_ns(), "start_unix_ns": time.time_ns()}
    try:
        status = child.run(
            command, environment, lambda pid: claim.update(pid=pid, **facts, **clocks)
        )
    except OSError as error:
        claim.release()
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
    end_ns = time.monotonic_ns()

    # From here on, nothing may take the place of the program's own status.
    try:
        claim.update(end_ns=end_ns, exit_status=status, files=len(folder.scan(claim.folder).files))
        _report(claim, path, keep_if_empty=options.output is not None)
    except TraceError as error:
        complain(f"no report: {error}")
    except (OSError, KeyboardInterrupt):
        pass
    except Exception as error:
        complain(f"the report failed with {error!r}; the trace is in {path}")
    return child.end_like(status)


def _command(options: argparse.Namespace) -> tuple[list[str], str]:
    """Return what to run, and a name for it."""
    words: list[str] = options.program
    if options.module is not None:
        words = options.module + words
        if not words or words[0].startswith("-"):
            raise UsageError("-m needs a module's name, as in `kprof run -m package.main`")
        return [sys.executable, "-m", *words], words[0]
    if words[:1] == ["--"] and len(words) > 1:
        if shutil.which(words[1]):
            return words[1:], words[1]
        if not (words[1].endswith(".py") and os.path.isfile(words[1])):
            raise UsageError(
                f"{words[1]} is not a program that can be run; check its path and mode"
            )
        words = words[1:]
    if words in ([], ["--"]):
        raise UsageError("give a script to run, as in `kprof run script.py`")
    script = words[0]
    if shutil.which(script) and not _is_python_source(script):
        raise UsageError(f"{script} is a program, not a script; use `kprof run -- {script} ...`")
    if script != "-" and not os.path.exists(script):
        raise UsageError(f"{script} does not exist; for a module, use `kprof run -m NAME`")
    return [sys.executable, *words], script


def _is_python_source(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            line = file.readline(200)
    except OSError:
        return False
    return b"python" in line if line.startswith(b"#!") else b"\0" not in line or line[:2] == b"PK"


def _unused_path(name: str, force: bool) -> str:
    """Return NAME.kprof, or the first of NAME.2.kprof and so on that is free."""
    stem = os.path.basename(os.path.normpath(name)).removesuffix(".py")
    stem = re.sub(r"[^\w.-]", "_", stem).strip(".-") or "run"
    if origin.rank_and_size()[0] is not None:
        stem += f".rank{origin.rank_and_size()[0]}"
    for number in itertools.count(1):
        path = f"{stem}.kprof" if number == 1 else f"{stem}.{number}.kprof"
        try:
            os.mkdir(path, 0o700)  # atomic, so runs that start together get a folder each
        except FileExistsError:
            if not force:
                continue
        except OSError:
            import tempfile

            return tempfile.mkdtemp(prefix=f"{stem[:40]}-", suffix=".kprof")
        break
    return path


def _report(claim: folder.Claim, path: str, keep_if_empty: bool) -> None:
    if claim.rank is not None and any(one.end_ns is None for one in open_run(path).launches):
        return  # the last rank to end reports for all
    summary = read_summary(path)
    keep = keep_if_empty or not _is_empty(summary)
    if not keep:
        with contextlib.suppress(OSError):
            for file in folder.scan(claim.folder).files:
                os.unlink(file)
        claim.release()
    if sys.stderr is None:
        return
    print(file=sys.stderr)
    print_report(summary, sys.stderr)
    if keep:
        print(file=sys.stderr)
        complain(f"the trace is saved; see it again with `kprof report {shlex.quote(path)}`")


def _is_empty(summary: "SummaryData") -> bool:
    return not (summary["rows"] or summary["marks"] or summary["findings"])

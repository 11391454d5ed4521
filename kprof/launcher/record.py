"""Choosing the program from the command line, and recording one run of it."""

import argparse
import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable

from kprof.cli.usage import UsageError
from kprof.core.backend import announce_fallback
from kprof.core.options import DEFAULT_MAX_SIZE, parse_size
from kprof.launcher import finalizer, kokkos, mpi, process
from kprof.runtime.startup import LAUNCHED
from kprof.tracefile.directory import host, staging
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def add_recording_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--no-auto",
        action="store_true",
        help="record annotations only, and leave numba, Kokkos and Dask alone",
    )
    add("--memory", action="store_true", help="record the arrays that NumPy and numba allocate")
    add("--sample", action="store_true", help="find the Python functions that spent the time")
    add("--start-paused", action="store_true", help="record nothing until kprof.resume()")
    add("--fence", action="store_true", help="wait for the GPU after each launch and copy")
    add(
        "--max-size",
        type=_size,
        metavar="SIZE",
        default=DEFAULT_MAX_SIZE,
        help="the limit for each process's file (default: 4GiB)",
    )
    add(
        "--local-dir",
        metavar="DIR",
        help="record under DIR on each host, and gather at the end; auto (the default) does so "
        "on a network file system, and off never does",
    )


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="a module to run, as with python -m; then its arguments",
    )
    add(
        "program",
        nargs=argparse.REMAINDER,
        help="a script, or -- and a command; then its arguments",
    )


def record(
    command: list[str],
    claim: Claim,
    options: argparse.Namespace,
    variables: dict[str, str] | None = None,
    companion: process.Companion | None = None,
    then: Callable[[], None] | None = None,
) -> int:
    """Run a command with recording on, and return its status as `child.run` does.

    Its files are gathered, and `then` is called, in a process that lives on if this one is killed.
    """
    companion = companion or process.Companion()
    try:
        claim.stage = staging.begin(claim.folder, claim.rank, options.local_dir)
    except TraceError:
        with companion:
            claim.release()
            raise
    with finalizer.keeping(claim, then), companion:
        return _run(command, claim, options, variables, companion)


def _run(
    command: list[str],
    claim: Claim,
    options: argparse.Namespace,
    variables: dict[str, str] | None,
    companion: process.Companion,
) -> int:
    announce_fallback()
    environment = {
        **os.environ,
        **(variables or {}),
        **kokkos.variables(command, options),
        "PYTHONPATH": os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")])),
        "KPROF_OUTPUT": claim.folder,
        "KPROF_AUTO": "0" if options.no_auto else "1",
        "KPROF_START_PAUSED": "1" if options.start_paused else "0",
        "KPROF_FENCE": "1" if options.fence else "0",
        "KPROF_MAX_SIZE": str(options.max_size),
        LAUNCHED: "" if claim.rank is None else str(claim.rank),
        staging.STAGE: claim.stage.path if claim.stage else "",
    }
    if options.local_dir:  # for the processes on other hosts
        environment[staging.CHOICE] = staging.choice(options.local_dir)
    for name, wanted in (("KPROF_MEMORY", options.memory), ("KPROF_SAMPLE", options.sample)):
        if wanted:  # else the user's own setting holds
            environment[name] = "1"
    facts = {"command": command, "host": host.host_name(), "clock_domain": host.clock_domain()}
    clocks = {"start_ns": time.monotonic_ns(), "start_unix_ns": time.time_ns()}
    try:
        status = process.run(
            mpi.passing_on(command, environment),
            environment,
            lambda pid: claim.update(pid=pid, **facts, **clocks),
            companion,
        )
    except OSError as error:
        claim.release()
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
    end_ns = time.monotonic_ns()
    with contextlib.suppress(TraceError):  # the program removed its trace; the reader will say so
        claim.update(end_ns=end_ns, exit_status=status, **claim.count_files())
    return status


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def command_of(options: argparse.Namespace) -> tuple[list[str], str]:
    """Return what to run, and a name for it."""
    words: list[str] = options.program
    if options.module is not None:
        words = options.module + words
        if not words or words[0].startswith("-"):
            raise UsageError(
                f"-m needs a module's name, as in `kprof {options.command} -m package.main`"
            )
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
        raise UsageError(f"give a script to run, as in `kprof {options.command} script.py`")
    script = words[0]
    if script.endswith(".ipynb"):  # which Python would run, as one dict literal
        raise UsageError(f"{script} is a notebook; in it, use `%load_ext kprof` and `%%kprof`")
    if shutil.which(script) and not _is_python_source(script):
        raise UsageError(
            f"{script} is a program, not a script; use `kprof {options.command} -- {script} ...`"
        )
    if script != "-" and not os.path.exists(script):
        raise UsageError(
            f"{script} does not exist; for a module, use `kprof {options.command} -m NAME`"
        )
    return [sys.executable, *words], script


def _is_python_source(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            line = file.readline(200)
    except OSError:
        return False
    return b"python" in line if line.startswith(b"#!") else b"\0" not in line or line[:2] == b"PK"

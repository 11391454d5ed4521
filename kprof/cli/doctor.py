"""kprof doctor: show what kprof can use on this machine."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from kprof._version import __version__
from kprof.cli.terminal import tolerant
from kprof.cli.usage import UsageError
from kprof.core import kokkos
from kprof.core.backend import engine, fallback_reason
from kprof.tracefile.directory import staging

_PROBE_SECONDS = 120


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kokkos-library", action="store_true", help="print only the path for KOKKOS_TOOLS_LIBS"
    )
    parser.epilog = "It starts numba's threads and the GPU driver, in a process of their own."


def execute(options: argparse.Namespace) -> int:
    if options.kokkos_library:
        if not (path := kokkos.library()):
            raise UsageError(f"{_why_no_library()}; `kprof doctor` says more")
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")
        return 0
    for topic, text in _facts():
        print(f"{topic:17}{text}", file=tolerant(sys.stdout), flush=True)
    return 0


def _facts() -> Iterator[tuple[str, str]]:
    yield "kprof", __version__
    yield "Python", f"{sys.version.split()[0]} ({sys.executable})"
    if engine.NAME == "c":
        yield "engine", "C"
    elif fallback_reason:
        yield "engine", f"Python (slower): the C engine {fallback_reason}"
        yield "", "install a C compiler and reinstall kprof"
    else:
        yield "engine", "Python (slower), as KPROF_ENGINE asks"
    yield "clock", f"{engine.clock_name()}, {_clock_cost_ns():.0f} ns a reading"
    if path := kokkos.library():
        yield "Kokkos tool", path
    else:
        yield "Kokkos tool", f"none: {_why_no_library()}"
    yield "this folder", staging.describe(os.curdir)
    yield from _tools()
    yield from _probed()


def _why_no_library() -> str:
    return "kprof records Kokkos only on Linux" if engine.NAME == "c" else kokkos.NO_ENGINE


def _tools() -> Iterator[tuple[str, str]]:
    """List the entry points without loading any: a tool may do anything as it starts."""
    from kprof.common.text import visible
    from kprof.listeners.plugins.find import installed

    points = installed()
    width, topic = max(map(len, points), default=0), "tools"
    for name, targets in points.items():
        for target, package in targets.items():
            yield topic, visible(f"{name:{width}}  {target} (from {package})")
            topic = ""
    if not points:
        yield topic, "none: kprof's own are missing, so reinstall it"


def _clock_cost_ns(readings: int = 100_000) -> float:
    rounds = []
    for _ in range(7):
        start = time.perf_counter_ns()
        engine.read_clock(readings)
        rounds.append(time.perf_counter_ns() - start)
    return sorted(rounds)[len(rounds) // 2] / readings


def _probed() -> Iterator[tuple[str, str]]:
    """Ask another process: a broken driver or threading layer can crash or hang the asker."""
    command = [sys.executable, "-P", "-m", "kprof.integrations.numba.probe"]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PROBE_SECONDS, check=False)
        output, failure = done.stdout, f"the check crashed (status {done.returncode})"
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", f"the check hung for {_PROBE_SECONDS} s"
    answers = dict(json.loads(line) for line in output.splitlines() if line.startswith(b'["'))
    for topic in ("NumPy", "numba", "threading layer", "GPU"):
        yield topic, answers.get(topic, f"unknown: {failure}")

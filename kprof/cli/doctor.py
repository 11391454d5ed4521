"""kprof doctor: show what kprof can use on this machine."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from kprof._version import __version__
from kprof.cli.terminal import escaping_stdout
from kprof.cli.usage import UsageError
from kprof.core import kokkos
from kprof.core.backend import engine, fallback_reason
from kprof.tracefile.directory import staging

_TOPIC_WIDTH = 17
_PROBE_TIMEOUT_SECONDS = 120
_CLOCK_ROUNDS = 7
_CLOCK_READINGS = 100_000  # in each round


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kokkos-library",
        action="store_true",
        help="print only the path of kprof's Kokkos tool, for KOKKOS_TOOLS_LIBS",
    )
    parser.epilog = "It starts numba's threads, and runs a kernel on the GPU, in a subprocess."


def execute(arguments: argparse.Namespace) -> int:
    if arguments.kokkos_library:
        path = kokkos.library()
        if not path:
            raise UsageError(f"{_why_no_library()}; `kprof doctor` says more")
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")
        return 0
    output = escaping_stdout()
    for topic, text in _checks():
        print(f"{topic:{_TOPIC_WIDTH}}{text}", file=output, flush=True)
    return 0


def _checks() -> Iterator[tuple[str, str]]:
    """Yield the topic and the text of each line. An empty topic continues the line before."""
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
    yield "Kokkos tool", kokkos.library() or f"none: {_why_no_library()}"
    yield "this folder", staging.describe(os.curdir)
    yield from _installed_tools()
    yield from _probe_libraries()


def _why_no_library() -> str:
    return "kprof records Kokkos only on Linux" if engine.NAME == "c" else kokkos.NO_ENGINE


def _installed_tools() -> Iterator[tuple[str, str]]:
    """List the tools' entry points. None is loaded, because a tool can run any code as it loads."""
    from kprof.common.text import visible
    from kprof.listeners.plugins.find import installed_tools

    entry_points = installed_tools()
    if not entry_points:
        yield "tools", "none: kprof's own are missing, so reinstall it"
        return
    width = max(map(len, entry_points))
    topic = "tools"
    for name, definitions in entry_points.items():
        for reference, package in definitions.items():
            yield topic, visible(f"{name:{width}}  {reference} (from {package})")
            topic = ""


def _clock_cost_ns() -> float:
    """Return the time that one reading of the clock takes, as the median of several rounds."""
    rounds_ns = []
    for _ in range(_CLOCK_ROUNDS):
        start_ns = time.perf_counter_ns()
        engine.read_clock(_CLOCK_READINGS)
        rounds_ns.append(time.perf_counter_ns() - start_ns)
    return sorted(rounds_ns)[_CLOCK_ROUNDS // 2] / _CLOCK_READINGS


def _probe_libraries() -> Iterator[tuple[str, str]]:
    """Check NumPy, numba and the GPU in a subprocess, which a broken driver may crash or hang."""
    command = [sys.executable, "-P", "-m", "kprof.cli.doctor_probe"]
    try:
        probe = subprocess.run(
            command, capture_output=True, timeout=_PROBE_TIMEOUT_SECONDS, check=False
        )
        output = probe.stdout
        failure = f"the check crashed (status {probe.returncode})"
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
        failure = f"the check hung for {_PROBE_TIMEOUT_SECONDS} s"
    # Each answer is a line of JSON, [topic, text]. Libraries may print other lines.
    answers = dict(json.loads(line) for line in output.splitlines() if line.startswith(b'["'))
    for topic in ("NumPy", "numba", "threading layer", "GPU", "GPU kernel"):
        yield topic, answers.get(topic, f"unknown: {failure}")

"""What `kprof run` adds to a whole run, its report included."""

import contextlib
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Result, in_turns, seconds_of

ROUNDS = int(os.environ.get("KPROF_BENCH_ROUNDS", 31))
MAX_TIMES_NUMPY = 2
SCRIPTS = {
    "an empty script": "",
    "a script with one region": "import kprof\nwith kprof.region('x'):\n    pass\n",
}


def running(*words):
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # as for an installed package
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [sys.executable, *words, "script.py"]
    return lambda: seconds_of(lambda: subprocess.run(command, env=environment, check=True, **quiet))


def run():
    for name, source in SCRIPTS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("script.py").write_text(source)
            turns = {
                "plain": running(),
                "kprof": running("-m", "kprof", "run", "--force"),
                "peer": running("-m", "pyinstrument"),
                "numpy": running("-c", "import numpy"),
            }
            rounds = in_turns(turns, ROUNDS)
        seconds = {turn: statistics.median(times) for turn, times in rounds.items()}
        ours, peer = (1e3 * (seconds[one] - seconds["plain"]) for one in ("kprof", "peer"))
        cells = f"+{ours:.0f} ms", f"pyinstrument: +{peer:.0f} ms", f"{ours / peer:.2f}"
        yield Result(f"`kprof run` on {name}", *cells, *(() if source else ("+150 ms", ours < 150)))
        if source:
            yield against_importing_numpy(rounds)


def against_importing_numpy(rounds):
    """Compare a run's fixed cost, which is what kprof adds to a script that records one region."""
    added = [ours - plain for ours, plain in zip(rounds["kprof"], rounds["plain"], strict=True)]
    ratio = statistics.median(map(operator.truediv, added, rounds["numpy"]))
    return Result(
        "a run's fixed cost",
        f"{1e3 * statistics.median(added):.0f} ms",
        f"a Python that imports NumPy: {1e3 * statistics.median(rounds['numpy']):.0f} ms",
        f"{ratio:.2f}",
        f"{MAX_TIMES_NUMPY}",
        ratio < MAX_TIMES_NUMPY,
    )

"""What `kprof run` adds to a whole run, its report included."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Result, medians, seconds_of

ROUNDS = 31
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
            }
            seconds = medians(turns, ROUNDS)
        ours, peer = (1e3 * (seconds[one] - seconds["plain"]) for one in ("kprof", "peer"))
        cells = f"+{ours:.0f} ms", f"pyinstrument: +{peer:.0f} ms", f"{ours / peer:.2f}"
        yield Result(f"`kprof run` on {name}", *cells, *(() if source else ("+150 ms", ours < 150)))

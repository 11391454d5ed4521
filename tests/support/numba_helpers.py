"""Ways to run numba programs in tests without paying for a new process each time.

Importing numba and setting up its compiler takes most of a second in each process.

This file is also the program that `run_scripts` starts.
"""

import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

#: For a child process: idle OpenMP and OpenBLAS threads sleep, where by default they spin.
NO_SPINNING = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
#: For a child process in which LLVM's optimisations are not what is tested.
QUICK = {"NUMBA_OPT": "0", **NO_SPINNING}
#: For a child process that uses numba's CUDA simulator.
SIMULATOR = {"NUMBA_ENABLE_CUDASIM": "1", **QUICK}


class Output(NamedTuple):
    stdout: str
    stderr: str


def run_here(path, *args):
    """Run a script as `__main__` in this process, and return what it printed."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", [str(path), *map(str, args)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        runpy.run_path(os.path.abspath(path), run_name="__main__")
    return Output(stdout.getvalue(), stderr.getvalue())


def write_script(folder, source):
    """Write `source` to script.py in `folder`, which is created. Return the file's path."""
    path = Path(folder, "script.py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def run_scripts(paths, cwd, env):
    """Run scripts one after another in a single new process, with warnings as errors.

    Return a list of their outputs. A script that raises has its traceback in its `stderr`.
    """
    done = subprocess.run(
        [sys.executable, "-P", "-Werror", __file__, *map(str, paths)],
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return [Output(*json.loads(line)) for line in done.stdout.splitlines()]


if __name__ == "__main__":
    for script_path in sys.argv[1:]:
        try:
            output = run_here(script_path)
        except Exception:
            output = Output("", traceback.format_exc())
        print(json.dumps(output), flush=True)

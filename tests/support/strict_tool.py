"""Building the Kokkos tool in strict_tool.c, and reading the calls that it logs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

STARTUP_CALLS = ["init 0 20240906", "settings 1 1", "interface 1"]


def compile_library(source, library):
    """Compile a C file into the shared library `library`, and return that path."""
    if not (compiler := shutil.which(os.environ.get("CC", "cc"))):
        pytest.skip("there is no C compiler")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return str(library)


@pytest.fixture(scope="module")
def strict_library(tmp_path_factory):
    """The path of the compiled tool."""
    source = Path(__file__).with_suffix(".c")
    return compile_library(source, tmp_path_factory.mktemp("tool") / "libstrict.so")


def finished_logs():
    """Delete all the logs in the current folder, and return those of tools that were finalized.

    That leaves out the log of the launcher's check, which loads the tool but never finalizes it.
    """
    logs = []
    for path in Path().glob("tool-*.log"):
        logs.append(path.read_text().splitlines())
        path.unlink()
    return [log for log in logs if log[-1] == "finalize"]


def event_calls(log):
    """Check a log's start-up and finalization calls, and return the calls between them."""
    assert log[:3] == STARTUP_CALLS and log[-1] == "finalize"
    return log[3:-1]


def logged_calls():
    """Return the event calls of the only finalized tool, and delete the logs."""
    (log,) = finished_logs()
    return event_calls(log)

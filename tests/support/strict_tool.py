"""Building strict_tool.c, and reading what it logs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

START = ["init 0 20240906", "settings 1 1", "interface 1"]


def compiled(source, library):
    if not (compiler := shutil.which(os.environ.get("CC", "cc"))):
        pytest.skip("there is no C compiler")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return str(library)


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    source = Path(__file__).with_suffix(".c")
    return compiled(source, tmp_path_factory.mktemp("tool") / "libstrict.so")


def finished_logs():
    """Return and remove each process's log. The launcher's trial of a tool is never finalized."""
    logs = []
    for path in Path().glob("tool-*.log"):
        logs.append(path.read_text().splitlines())
        path.unlink()
    return [log for log in logs if log[-1] == "finalize"]


def between(log):
    assert log[:3] == START and log[-1] == "finalize"
    return log[3:-1]


def heard():
    (log,) = finished_logs()
    return between(log)

import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import Result
from test_native import BUILDS, LIBRARY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("build", BUILDS)
def test_the_kokkos_interface_under_stress(build, monkeypatch):
    compiler, runner = BUILDS[build]
    if missing := [tool for tool in compiler[:1] + runner if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    flags = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-I", LIBRARY]
    sources = [Path(__file__).with_name("kokkos_stress.c"), *LIBRARY.glob("*.c")]
    subprocess.run([*compiler, *flags, *sources, "-o", "stress"], check=True)
    monkeypatch.setenv("KPROF_OUTPUT", "t")
    subprocess.run([*runner, "./stress"], check=True, timeout=120)

    result, steps = Result("t"), 300 + 4 * 3000 + 5
    for kind in ("section", "region", "copy", "for"):
        assert sum(row["calls"] for row in result["rows"] if row["kind"] == kind) == steps
    (memory,) = result["memory"]
    assert (memory["allocations"], memory["live_bytes"]) == (steps, 0)
    assert (result["processes"], result.codes) == (6, [])

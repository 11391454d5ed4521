"""The Kokkos tool with many threads and forks, on Arm and under the sanitizers."""

import pytest

from support.helpers import Result
from support.native_build import BUILDS, run_program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("build", BUILDS)
def test_the_kokkos_interface_under_stress(build, monkeypatch):
    monkeypatch.setenv("KPROF_OUTPUT", "t")
    run_program(build, "kokkos_stress.c")

    result = Result("t")
    steps = 300 + 4 * 3000 + 5  # the main thread's, the four threads' and the five children's
    for kind in ("section", "region", "copy", "for"):
        assert sum(row["calls"] for row in result["rows"] if row["kind"] == kind) == steps
    (memory,) = result["memory"]
    assert (memory["allocations"], memory["live_bytes"]) == (steps, 0)
    assert (result["processes"], result.codes) == (6, [])

import pytest

from support.helpers import Result
from support.native_build import BUILDS, run_program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("build", BUILDS)
def test_the_kokkos_interface_under_stress(build, monkeypatch):
    monkeypatch.setenv("KPROF_OUTPUT", "t")
    run_program(build, "kokkos_stress.c")

    result, steps = Result("t"), 300 + 4 * 3000 + 5
    for kind in ("section", "region", "copy", "for"):
        assert sum(row["calls"] for row in result["rows"] if row["kind"] == kind) == steps
    (memory,) = result["memory"]
    assert (memory["allocations"], memory["live_bytes"]) == (steps, 0)
    assert (result["processes"], result.codes) == (6, [])

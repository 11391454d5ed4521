"""A real program with threads, parallel loops, arrays and samples, recorded folded and whole."""

import pytest

import kprof
from support.folding import differences
from support.helpers import c_engine_only

pytestmark = pytest.mark.slow

PROGRAM = """
    import threading
    import kprof, numba, numpy as np

    @numba.njit(parallel=True)
    def total(values):
        result = 0.0
        for i in numba.prange(values.size):
            with kprof.region("body"):
                result += np.sqrt(values[i])
        return result

    def work():
        for _ in range(500):
            with kprof.region("step"):
                np.sin(np.ones(20_000))
                kprof.mark("m")

    options = {"lines": True, "memory": True, "rate": 1000}
    with (
        kprof.record("totals", totals_only=True, **options),
        kprof.record("limited", max_size="2M", **options),
        kprof.record("whole", **options),
    ):
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(500):
            total(np.ones(150))
        for thread in threads:
            thread.join()
"""


def exact_parts(summary):
    """Return what does not depend on how long the recording lasted before and after the work."""
    rows = [
        row | dict.fromkeys(("share", "cpu_ns", "history", "slowest_calls"))
        for row in summary["rows"]
    ]
    sites = [site for site in summary["memory"][0]["sites"] if site["region"] == "step"]
    return {key: summary[key] for key in ("tree", "marks", "compilations", "complete")} | {
        "rows": rows,
        "sites": sites,
    }


def sampled_ns(summary):
    return sum(line["self_ns"] for line in summary["lines"] if line["function"] == "work")


@c_engine_only
def test_folding_changes_no_total_of_a_threaded_numba_program(script, python):
    done = python(script(PROGRAM), env={"NUMBA_NUM_THREADS": "3"})
    assert (done.returncode, done.stderr) == (0, "")
    whole = kprof.load("whole").summary().to_dict()
    calls = {row["name"]: row["calls"] for row in whole["rows"]}
    assert (calls["body"], calls["step"]) == (75_000, 1500)
    for name in ("totals", "limited"):
        folded = kprof.load(name).summary().to_dict()
        assert folded["folded_spans"] > 0
        assert list(differences(exact_parts(folded), exact_parts(whole))) == []
        assert sampled_ns(folded) >= sampled_ns(whole)  # it ends later, so it may have more

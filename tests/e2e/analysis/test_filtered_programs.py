"""`within` and `skip_first` on programs that are killed, fork, or run parallel loops."""

from support.filtering import filtered
from support.helpers import Result, c_engine_only


def test_a_region_that_was_open_at_a_kill_counts_up_to_then(script, cli):
    source = "import kprof, os\nwith kprof.region('a'), kprof.region('b'): os._exit(0)"
    cli("run", "-o", "t", script(source))
    unfiltered = Result("t")
    kept = filtered(unfiltered, within="b")
    assert (kept["complete"], kept.row("b")["unfinished"]) == (False, 1)
    assert kept["wall_ns"] == unfiltered.row("b")["total_ns"]


def test_processes_skip_their_own_first_calls_and_overlap_in_wall_time(script, cli):
    source = """
        import kprof, os, time
        child = os.fork()
        for _ in range(3):
            with kprof.region("step"):
                time.sleep(0.05)
        os.wait() if child else os._exit(0)
    """
    cli("run", "-o", "t", script(source))
    kept = filtered(Result("t"), within="step", skip_first=1)
    row = kept.row("step")
    assert row["calls"] == 4
    assert max(row["per_process_ns"]) <= kept["wall_ns"] <= row["total_ns"]


@c_engine_only
def test_workers_of_parallel_loops_and_compilation_are_kept_with_the_launching_span(script, cli):
    source = """
        import kprof, numba, numpy as np

        @numba.njit(parallel=True)
        def fill(a):
            for i in numba.prange(len(a)):
                with kprof.region("cell"):
                    a[i] = i

        with kprof.region("main"):
            for name, size in [("step", 10), ("other", 200), ("step", 3000), ("step", 40000)]:
                with kprof.region(name):
                    fill(np.empty(size))
    """
    cli("run", "-o", "t", script(source), env={"NUMBA_NUM_THREADS": "2"})
    unfiltered = Result("t")
    for skip, cells in enumerate([43010, 43000, 40000]):
        kept = filtered(unfiltered, within="step", skip_first=skip)
        assert (kept.shape, kept.calls["cell"]) == ({"step": {"fill": {"cell": {}}}}, cells)
        kinds = {row["kind"]: row["calls"] for row in kept["rows"]}
        assert (kinds["loop"], "compile" in kinds) == (3 - skip, not skip)
    kept = filtered(unfiltered, within="cell")
    assert (kept.shape, kept.calls) == ({"cell": {}}, {"cell": 43210})
    kept = filtered(unfiltered, skip_first=1)
    assert (kept.calls["fill"], kept.calls["cell"]) == (3, 43209)
    assert "main" not in kept.shape

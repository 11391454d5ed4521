"""Jobs whose ranks are simulated with variables. slow/test_mpi.py uses real MPI launchers."""

import os

import kprof
from support import rank_helpers
from support.helpers import Result
from support.rank_helpers import rank_variables

set_rank = rank_helpers.set_rank  # a fixture

SAVED = "the trace is saved"
FENCE = "import kprof; kprof.fence('f')"


def test_a_ranks_workers_are_counted_in_that_rank(set_rank, python):
    for rank in range(2):
        set_rank(rank, 2)
        with kprof.record("t", auto=False):
            kprof.fence("f")
            if rank:
                python("-c", FENCE)
    result = Result("t")
    rank_0, rank_1, worker = result.row("f")["per_process_ns"]
    assert result.row("f")["per_rank_ns"] == [rank_0, rank_1 + worker]
    assert [entry["processes"] for entry in result["ranks"]] == [1, 2]


def test_a_rank_alone_in_a_trace_reports_and_force_replaces_a_whole_unnamed_job(script, cli):
    for fence, expected in (("a", SAVED), ("b", "1 of the 2 ranks have not")):
        program = script(f"import kprof; kprof.fence('{fence}')")
        environments = [rank_variables(rank, 2) for rank in (1, 0)]
        early, late = (
            cli("run", "-o", "t", "--force", program, env=env).stderr for env in environments
        )
        assert (expected in early, early.count(SAVED)) == (True, fence == "a")
        assert (late.count(SAVED), "2 ranks" in late) == (1, True)
        assert (Result("t").calls, Result("t").codes) == ({fence: 2}, [])


def test_a_job_that_recorded_nothing_leaves_no_folder(script, cli):
    for rank in range(2):
        cli("run", script("pass"), env=rank_variables(rank, 2))
    assert os.listdir() == ["script.py"]


def test_the_report_is_printed_even_if_the_last_rank_and_its_kprof_are_killed(script, cli):
    name = script("""
        import os, kprof
        kprof.fence("f")
        if os.environ["RANK"] == "1":
            os.killpg(0, 9)
    """)
    cli("run", "-o", "t", name, env=rank_variables(0, 2))
    done = cli("run", "-o", "t", name, env=rank_variables(1, 2), start_new_session=True)
    assert (done.returncode, done.stderr.count(SAVED)) == (-9, 1)
    assert "(rank 1) was killed" in " ".join(done.stderr.split())
    assert (Result("t").calls, Result("t").codes) == ({"f": 2}, ["killed"])


def test_ranks_that_a_python_program_starts_are_not_workers(script, run_main):
    name = script(f"""
        import os, subprocess, sys
        for rank in "01":
            variables = dict(RANK=rank, WORLD_SIZE="2")
            subprocess.run([sys.executable, "-c", {FENCE!r}], env=os.environ | variables)
    """)
    assert run_main("run", "-o", "t", name).stderr.count(SAVED) == 1
    processes = Result("t")["meta"]["processes"]
    roles = [(process["rank"], process["worker"]) for process in processes]
    assert roles == [(None, False), (0, False), (1, False)]

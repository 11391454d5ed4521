"""Jobs of several ranks, made with launchers' variables. slow/test_mpi.py has real launchers."""

import csv
import io
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kprof
from kprof.cli import main
from kprof.core import sinks
from kprof.launcher import finalizer, mpi
from kprof.launcher.supervisor import default_trace_path
from kprof.listeners import RegionTimer
from kprof.tracefile.directory import host as origin
from kprof.tracefile.directory import ranks as job
from kprof.tracefile.directory import staging
from kprof.tracefile.directory.claim import Claim
from support.helpers import MS, Result

SAVED = "the trace is saved"
FENCE = "import kprof; kprof.fence('f')"


def variables(rank, size, name=None):
    named = {"TORCHELASTIC_RUN_ID": name} if name else {}
    return {"RANK": str(rank), "WORLD_SIZE": str(size), **named}


@pytest.fixture
def become(monkeypatch):
    def become(rank, size, name=None, host=None):
        for key, value in variables(rank, size, name).items():
            monkeypatch.setenv(key, value)
        if host:
            monkeypatch.setattr(origin, "host_name", lambda: host)

    return become


@pytest.fixture
def uneven(clock, become):
    """Rank 2 works for 70 ms and the others for 10, and then wait for it."""
    start = clock.ns
    for rank in (3, 0, 2, 1):
        become(rank, 4)
        clock.advance(ns=start - clock.ns)
        with kprof.record("t", auto=False), kprof.region("step"):
            with kprof.kernel("<work>"):
                clock.advance(70 if rank == 2 else 10)
            with kprof.region("wait"):
                clock.advance(0 if rank == 2 else 60)
    return Result("t")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=0", (1, 4)),
        ("PMI_RANK=2 PMI_SIZE=3", (2, 3)),
        ("PMIX_RANK=2 SLURM_STEP_NUM_TASKS=8", (2, 8)),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", (1, 2)),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8", (None, None)),  # the batch script
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=4294967290 SLURM_PROCID=0", (None, None)),  # salloc's shell
        ("PMIX_RANK=0 RANK=5 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=x", (5, 8)),
        ("RANK=high", (None, None)),
    ],
)
def test_the_rank_is_that_of_the_innermost_launcher(text, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(word.split("=") for word in text.split()))
    assert origin.rank_and_size() == expected


def test_rows_have_min_mean_max_slowest_and_imbalance(uneven):
    keys = ("rank_min_ns", "rank_mean_ns", "rank_max_ns", "slowest_rank", "imbalance")
    assert [uneven.row("<work>")[key] for key in keys] == [10 * MS, 25 * MS, 70 * MS, 2, 1.8]
    assert uneven.row("wait")["per_rank_ns"] == [60 * MS, 60 * MS, 0, 60 * MS]
    assert uneven.row("step")["imbalance"] == 0
    assert [one["rank"] for one in uneven["ranks"]] == [0, 1, 2, 3]


def test_the_work_is_blamed_and_not_the_wait_for_it(uneven):
    (found,) = uneven["findings"]
    assert (found["code"], found["name"]) == ("imbalance", "<work>")
    assert found["data"] == {"rank": 2, "imbalance": 1.8, "saving_ns": 45 * MS}


def test_every_format_shows_the_figures_over_ranks(uneven, capsys):
    lines = [" ".join(line.split()) for line in str(uneven.trace.summary()).splitlines()]
    assert "Over 4 ranks min mean max slowest imbalance" in lines
    assert "<work> 10.0 ms 25.0 ms 70.0 ms 2 180.0%" in lines
    html = uneven.trace.summary()._repr_html_().partition("Over 4 ranks")[2]
    assert ("&lt;work&gt;" in html, "180.0%" in html, "<work>" in html) == (True, True, False)
    main(["report", "t", "--format", "csv"])
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}
    assert (rows["<work>"]["slowest_rank"], rows["<work>"]["imbalance"]) == ("2", "1.8")


def test_without_ranks_their_figures_are_unknown():
    with kprof.record("t", auto=False):
        kprof.fence("f")
    result = Result("t")
    assert (result["ranks"], result.row("f")["imbalance"]) == ([], None)


def test_a_ranks_workers_count_with_it(become, python):
    for rank in range(2):
        become(rank, 2)
        with kprof.record("t", auto=False):
            kprof.fence("f")
            if rank:
                python("-c", FENCE)
    result = Result("t")
    first, main, worker = result.row("f")["per_process_ns"]
    assert result.row("f")["per_rank_ns"] == [first, main + worker]
    assert [one["processes"] for one in result["ranks"]] == [1, 2]


def test_ranks_that_were_not_recorded_are_named(become):
    for rank in (0, 4):
        become(rank, 6)
        with kprof.record("t", auto=False):
            pass
    (found,) = Result("t")["findings"]
    assert found["code"] == "missing-ranks"
    assert "4 of the job's 6 ranks: 1-3, 5." in found["message"]


def test_equal_pids_on_two_hosts_stay_apart_in_a_replay(clock, monkeypatch):
    # The regions overlap without nesting, so pairing them across hosts gives 3 and 1 ms.
    start = clock.ns
    for host, begin, length in (("a", 0, 2), ("b", 1, 2)):
        monkeypatch.setattr(origin, "host_name", lambda host=host: host)
        clock.advance(begin, ns=start - clock.ns)
        with kprof.record(host, auto=False), kprof.region(host):
            clock.advance(length)
    (file,) = Path("b").glob("*.kpt")
    file.rename(Path("a", file.name))
    events = list(kprof.load("a").events())
    assert [event.pid - os.getpid() for event in events] == [0, 10**7, 0, 10**7]
    timer = RegionTimer(file=io.StringIO())
    kprof.load("a").replay(timer)
    assert [timer[name].total_ns for name in "ab"] == [2 * MS, 2 * MS]


def test_of_ranks_that_end_together_just_one_reports(become):
    claims = []
    for rank in range(8):
        become(rank, 8)
        claims.append(Claim("t", False, ""))
        claims[-1].update(start_unix_ns=rank)
    for claim in claims[1:]:
        claim.update(end_ns=1)
        assert not job.standing(claim).is_over
    claims[0].update(end_ns=1)
    with ThreadPoolExecutor(8) as pool:
        taken = pool.map(lambda claim: job.take_report(claim, job.standing(claim), False), claims)
    assert sorted(taken) == [False] * 7 + [True]


def test_a_rank_of_a_new_job_reads_no_more_for_having_more_peers(become, monkeypatch):
    real, counts = open, []

    def counting(*args, **kwargs):
        counts[-1] += 1
        return real(*args, **kwargs)

    monkeypatch.setattr("builtins.open", counting)
    for rank in range(6):
        become(rank, 6, "job", host=f"node{rank}")
        counts.append(0)
        claim = Claim("t", rank > 3, "")
        Path(f"t/node{rank}-1-0.kpt").touch()
        claim.count_files()
    assert counts[1:] == [3] * 5  # a peer's manifest, its own, and its file


def test_no_rank_reports_while_another_is_gathering(become, monkeypatch):
    claims = []
    for rank in range(2):
        become(rank, 2)
        claims.append(Claim("t", False, ""))
    quick, slow = claims
    quick.update(end_ns=1)
    slow.stage, over = staging.begin(slow.folder, 1, "disk"), []

    def look(*_):
        over.append(job.standing(quick).is_over)

    monkeypatch.setattr(staging.Stage, "gather", look)
    monkeypatch.delattr(os, "fork")  # so that the keeper's work is done here
    with finalizer.finalizing(slow, look):
        slow.update(end_ns=1)
    assert over == [False, True]


def test_ranks_that_never_come_are_not_awaited_for_ever(become):
    for rank in range(2):
        become(rank, 3)
        (claim := Claim("t", False, "")).update(start_unix_ns=1, end_ns=1)
    assert job.standing(claim)[:3] == (False, 1, False)
    claim.update(start_unix_ns=time.time_ns() + 10**12)
    assert job.standing(claim).is_early


def test_a_rank_with_a_trace_to_itself_reports_and_a_nameless_job_is_replaced_whole(script, cli):
    for fence, first in (("a", SAVED), ("b", "1 of the 2 ranks have not")):
        program = script(f"import kprof; kprof.fence('{fence}')")
        ranks = [variables(rank, 2) for rank in (1, 0)]
        early, late = (cli("run", "-o", "t", "--force", program, env=env).stderr for env in ranks)
        assert (first in early, early.count(SAVED)) == (True, fence == "a")
        assert (late.count(SAVED), "2 ranks" in late) == (1, True)
        assert (Result("t").calls, Result("t").codes) == ({fence: 2}, [])


def test_no_rank_of_a_larger_or_later_job_joins_an_old_trace(become):
    become(0, 2, "old")
    Claim("t", False, "")
    for rank, size, name in ((3, 4, "old"), (1, 2, "new")):
        become(rank, size, name)
        with pytest.raises(kprof.TraceError, match="already holds a trace"):
            Claim("t", False, "")


def test_a_half_replaced_job_is_not_passed_off_as_one(become):
    for rank, name in ((0, "old"), (1, "old"), (0, "new")):
        become(rank, 2, name)
        with kprof.record("t", auto=False, force=True):
            pass
    assert "earlier job" in Result("t")["findings"][0]["message"]
    claim = Claim("t", True, "")
    claim.update(start_unix_ns=1, end_ns=1)
    assert job.take_report(claim, job.standing(claim), force=True)
    assert [path.name for path in Path("t").glob("[!.]*")] == ["run-0.json"]


def test_without_a_path_each_job_gets_one_folder(become):
    paths = []
    for rank, name in ((0, "a"), (1, "b"), (1, "a"), (0, "b"), (1, "a"), (0, "a")):
        become(rank, 2, name)
        paths.append(default_trace_path("app.py", False))
        Claim(paths[-1], False, "")
    assert paths == ["app.kprof", "app.2.kprof"] * 2 + ["app.3.kprof"] * 2
    assert sorted(os.listdir()) == sorted(set(paths))


def test_without_a_path_runs_that_merely_have_a_rank_stay_apart(monkeypatch):
    for rank in "12":
        monkeypatch.setenv("RANK", rank)
        assert default_trace_path("app.py", False) == f"app.rank{rank}.kprof"


def test_a_nameless_job_joins_neither_its_neighbour_nor_one_that_is_over(become, monkeypatch):
    def path(rank, port):
        become(rank, 2)
        monkeypatch.setenv("MASTER_PORT", port)
        return default_trace_path("app.py", False)

    claim = Claim(path(0, "29500"), False, "")
    assert [path(1, "29501"), path(1, "29500")] == ["app.2.kprof", "app.kprof"]
    claim.update(start_unix_ns=1, end_ns=1)
    assert [path(1, "29500"), path(0, "29500")] == ["app.3.kprof"] * 2


def test_a_job_that_recorded_nothing_leaves_no_folder(script, cli):
    for rank in range(2):
        cli("run", script("pass"), env=variables(rank, 2))
    assert os.listdir() == ["script.py"]


def test_the_report_comes_though_the_last_rank_is_killed_with_its_kprof(script, cli):
    name = script("""
        import os, kprof
        kprof.fence("f")
        if os.environ["RANK"] == "1":
            os.killpg(0, 9)
    """)
    cli("run", "-o", "t", name, env=variables(0, 2))
    done = cli("run", "-o", "t", name, env=variables(1, 2), start_new_session=True)
    assert (done.returncode, done.stderr.count(SAVED)) == (-9, 1)
    assert "(rank 1) was killed" in " ".join(done.stderr.split())
    assert (Result("t").calls, Result("t").codes) == ({"f": 2}, ["killed"])


def test_the_ranks_of_a_python_launcher_are_no_workers(script, cli):
    name = script(f"""
        import os, subprocess, sys
        for rank in "01":
            facts = dict(RANK=rank, WORLD_SIZE="2")
            subprocess.run([sys.executable, "-c", {FENCE!r}], env=os.environ | facts)
    """)
    assert cli("run", "-o", "t", name).stderr.count(SAVED) == 1
    facts = [(one["rank"], one["worker"]) for one in Result("t")["meta"]["processes"]]
    assert facts == [(None, False), (0, False), (1, False)]


def test_a_worker_is_no_rank_though_its_parent_has_made_itself_one(become, monkeypatch):
    description = sinks.describe()
    become(0, 1)
    assert sinks.is_new_rank(description)
    monkeypatch.setattr(sys, "orig_argv", ["python", "-c", "from multiprocessing.spawn import *"])
    assert not sinks.is_new_rank(description)


def test_open_mpi_is_told_which_variables_to_pass_on(tmp_path):
    (tmp_path / "orterun").touch(0o700)
    os.symlink("orterun", "mpirun")
    env = os.environ | {"KPROF_OUTPUT": "t"}
    flags = [w for name in env if name.startswith("KPROF_") for w in ("-x", name)]
    words = mpi.export_variables(["./mpirun", "a", ":", "b"], env)
    assert words == ["./mpirun", *flags, "a", ":", *flags, "b"]
    assert mpi.export_variables([sys.executable, "a"], env) == [sys.executable, "a"]
    env["OMPI_MCA_mca_base_env_list"] = "MINE"
    assert mpi.export_variables(["./mpirun", "a"], env) == ["./mpirun", "a"]
    assert {"MINE", "KPROF_OUTPUT"} <= set(env["OMPI_MCA_mca_base_env_list"].split(";"))

"""How the ranks of a job share one trace, and choose the rank that reports."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kprof
from kprof.tracefile.directory import host, ranks
from kprof.tracefile.directory.claim import Claim
from support import rank_helpers
from support.helpers import Result

set_rank = rank_helpers.set_rank  # a fixture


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
    assert host.rank_and_size() == expected


def test_exactly_one_of_the_ranks_that_end_together_reports(set_rank):
    claims = []
    for rank in range(8):
        set_rank(rank, 8)
        claims.append(Claim("t", False, ""))
        claims[-1].update(start_unix_ns=rank)
    for claim in claims[1:]:
        claim.update(end_ns=1)
        assert not ranks.job_state(claim).is_over
    claims[0].update(end_ns=1)
    with ThreadPoolExecutor(8) as pool:
        taken = pool.map(
            lambda claim: ranks.claim_report(claim, ranks.job_state(claim), False), claims
        )
    assert sorted(taken) == [False] * 7 + [True]


def test_a_rank_opens_the_same_number_of_files_however_many_peers_it_has(set_rank, monkeypatch):
    real_open = open
    counts = []

    def counting_open(*args, **kwargs):
        counts[-1] += 1
        return real_open(*args, **kwargs)

    monkeypatch.setattr("builtins.open", counting_open)
    for rank in range(6):
        set_rank(rank, 6, "job", host_name=f"node{rank}")
        counts.append(0)
        claim = Claim("t", rank > 3, "")
        Path(f"t/node{rank}-1-0.kpt").touch()
        claim.count_files()
    assert counts[1:] == [3] * 5  # a peer's manifest, its own, and its file


def test_ranks_that_never_start_are_not_awaited_for_ever(set_rank):
    for rank in range(2):
        set_rank(rank, 3)
        claim = Claim("t", False, "")
        claim.update(start_unix_ns=1, end_ns=1)
    assert ranks.job_state(claim)[:3] == (False, 1, False)
    claim.update(start_unix_ns=time.time_ns() + 10**12)
    assert ranks.job_state(claim).is_waiting_for_absent


def test_no_rank_of_a_larger_or_later_job_joins_an_old_trace(set_rank):
    set_rank(0, 2, "old")
    Claim("t", False, "")
    for rank, size, name in ((3, 4, "old"), (1, 2, "new")):
        set_rank(rank, size, name)
        with pytest.raises(kprof.TraceError, match="already holds a trace"):
            Claim("t", False, "")


def test_a_trace_that_mixes_two_jobs_is_reported_and_force_removes_the_old_ranks(set_rank):
    for rank, name in ((0, "old"), (1, "old"), (0, "new")):
        set_rank(rank, 2, name)
        with kprof.record("t", auto=False, force=True):
            pass
    assert "earlier job" in Result("t")["findings"][0]["message"]
    claim = Claim("t", True, "")
    claim.update(start_unix_ns=1, end_ns=1)
    assert ranks.claim_report(claim, ranks.job_state(claim), force=True)
    assert [path.name for path in Path("t").glob("[!.]*")] == ["run-0.json"]

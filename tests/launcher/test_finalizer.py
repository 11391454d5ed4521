"""The finalizer's work, done in this process. e2e/launcher/test_ranks.py tests it after a kill."""

import os

from kprof.launcher import finalizer
from kprof.tracefile.directory import ranks, staging
from kprof.tracefile.directory.claim import Claim
from support import rank_helpers

set_rank = rank_helpers.set_rank  # a fixture


def test_no_rank_reports_while_another_is_gathering(set_rank, monkeypatch):
    claims = []
    for rank in range(2):
        set_rank(rank, 2)
        claims.append(Claim("t", False, ""))
    quick, slow = claims
    quick.update(end_ns=1)
    slow.stage = staging.begin(slow.folder, 1, "disk")
    job_was_over = []

    def check_job(*_):
        job_was_over.append(ranks.job_state(quick).is_over)

    monkeypatch.setattr(staging.StagingFolder, "gather", check_job)
    monkeypatch.delattr(os, "fork")  # so that the finalizer's work is done in this process
    with finalizer.finalizing(slow, check_job):
        slow.update(end_ns=1)
    assert job_was_over == [False, True]

"""Simulating the ranks of a job with the environment variables that torchrun sets."""

import pytest

from kprof.tracefile.directory import host


def rank_variables(rank, size, job_name=None):
    variables = {"RANK": str(rank), "WORLD_SIZE": str(size)}
    if job_name:
        variables["TORCHELASTIC_RUN_ID"] = job_name
    return variables


@pytest.fixture
def set_rank(monkeypatch):
    """A function that makes this process a rank of a job, optionally on a host of another name."""

    def set_rank(rank, size, job_name=None, host_name=None):
        for key, value in rank_variables(rank, size, job_name).items():
            monkeypatch.setenv(key, value)
        if host_name:
            monkeypatch.setattr(host, "host_name", lambda: host_name)

    return set_rank

"""Telling a worker from a new rank, when a child process joins a recording."""

import sys

from kprof.core import sinks
from support import rank_helpers

set_rank = rank_helpers.set_rank  # a fixture


def test_a_worker_is_not_a_rank_even_if_its_parent_has_set_rank_variables(set_rank, monkeypatch):
    description = sinks.describe()
    set_rank(0, 1)
    assert sinks.is_new_rank(description)
    monkeypatch.setattr(sys, "orig_argv", ["python", "-c", "from multiprocessing.spawn import *"])
    assert not sinks.is_new_rank(description)

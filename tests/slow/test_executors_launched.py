"""Executors whose workers each start a new interpreter, under `kprof run`."""

import pytest

from support.executor_program import EXECUTOR_PROGRAM
from support.helpers import Result

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["spawn", "loky"])
def test_executors_are_recorded_under_kprof_run(kind, script, cli):
    cli("run", "-o", "t", script(EXECUTOR_PROGRAM), kind)
    assert (Result("t").calls, Result("t").codes) == ({"f": 8}, [])

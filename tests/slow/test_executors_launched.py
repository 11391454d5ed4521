"""Executors whose workers each start a Python of their own, under `kprof run`."""

import pytest
from test_executors import BODY

from support.helpers import Result

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["spawn", "loky"])
def test_executors_are_recorded_under_kprof_run(kind, script, cli):
    cli("run", "-o", "t", script(BODY), kind)
    assert (Result("t").calls, Result("t").codes) == ({"f": 8}, [])

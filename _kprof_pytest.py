"""kprof's pytest plugin. PYTEST_DONT_REWRITE

pytest loads this module in every run, and importing kprof can start a recording. So it is outside
the package, and imports kprof only when a test uses the fixture. The word in capitals stops pytest
from warning that it cannot rewrite the module's assertions.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from kprof.listeners import Recorder


@pytest.fixture
def kprof_events() -> "Iterator[Recorder]":
    """A `kprof.listeners.Recorder` of the test's events, including calls to numba functions."""
    from kprof.testing import capture

    with capture() as recorder:
        yield recorder

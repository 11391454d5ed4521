"""kprof's pytest plugin. PYTEST_DONT_REWRITE

Every pytest run loads it, so it stands outside the package, and imports kprof only in the fixture.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from kprof.listeners import Recorder


@pytest.fixture
def kprof_events() -> "Iterator[Recorder]":
    """A kprof.listeners.Recorder of the test's events, calls into numba included."""
    from kprof.testing import capture

    with capture() as recorder:
        yield recorder

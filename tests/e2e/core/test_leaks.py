"""No kind of event leaks a reference, an object or memory. For longer runs, use leak_check.py."""

import functools

import pytest

from support.helpers import TESTS


@pytest.fixture
def check(python):
    """Runs leak_check.py with the given arguments."""
    return functools.partial(python, "-m", "support.leak_check", env={"PYTHONPATH": str(TESTS)})


def test_no_form_of_event_leaks(check):
    done = check(200)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.slow
def test_a_million_spans_leak_nothing(check):
    done = check(170_000, "decorators", "with_blocks", timeout=1200)  # three spans each
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.slow
def test_the_check_notices_each_kind_of_leak(check):
    output = check(200, "kept_reference", "kept_object", "kept_bytes").stdout
    for words in ("200 references to <kprof region annotation 'reused'>", " objects", " bytes"):
        assert words in output

"""No form of event keeps a reference, an object or memory. leak_check.py takes longer counts."""

from pathlib import Path

import pytest

CHECK = Path(__file__).with_name("leak_check.py")


def test_no_form_of_event_leaks(python):
    done = python(CHECK, 200)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.slow
def test_a_million_spans_leak_nothing(python):
    done = python(CHECK, 170_000, "decorators", "with_blocks", timeout=1200)  # three spans each
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.slow
def test_the_check_notices_each_kind_of_leak(python):
    found = python(CHECK, 200, "kept_reference", "kept_object", "kept_bytes").stdout
    for words in ("200 references to <kprof region annotation 'reused'>", " objects", " bytes"):
        assert words in found

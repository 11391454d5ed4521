"""A killed program loses no event. KPROF_TEST_KILLS sets how many are killed.

Half as many again are killed while they fold.
"""

import json
import os

import pytest

from support.helpers import SUPPORT

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("KPROF_TEST_KILLS", 200))


def kill_programs(python, engine, *arguments):
    """Run kill_check.py on an engine, and return its result."""
    check = SUPPORT / "kill_check.py"
    done = python(check, *arguments, env={"KPROF_ENGINE": engine}, timeout=600 + KILLS)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("engine", ["c", "python"])
def test_a_kill_at_any_moment_loses_no_event(python, engine):
    outcome = kill_programs(python, engine, KILLS)
    assert (outcome["engine"], outcome["faults"]) == (engine, [])
    assert outcome["events"] >= KILLS // 2


@pytest.mark.parametrize("engine", ["c", "python"])
def test_a_kill_while_folding_loses_no_event_and_counts_none_twice(python, engine):
    outcome = kill_programs(python, engine, KILLS // 2, "--folding")
    assert (outcome["engine"], outcome["faults"]) == (engine, [])
    assert outcome["after_folding"] >= KILLS // 8


@pytest.mark.parametrize("options", [[], ["--folding"]])
def test_the_check_notices_events_that_are_missing(python, options):
    assert kill_programs(python, "c", 6, "--overcount", *options)["faults"]

"""ThreadSanitizer on the engine, with no GIL.

A count goes wrong only if two threads meet within a few instructions, which can take hours on busy
cores. The sanitizer needs no such luck. Python itself is not built with it, so it cannot see how
Python hands objects between threads, and what it reports about objects is noise. So only reports
about kprof's own variables, and the memory that libkprof allocates, count.
"""

import re
import subprocess
import sys

import pytest

from support.helpers import SUPPORT
from support.native_build import BUILDS, python_environment

pytestmark = pytest.mark.free_threaded

#: Races to put back: {the variable that has it: (the check that uses it, the change to `ext/`)}.
PLANTED_FAULTS = {
    "pool": (
        "new_and_shared_spans",
        ("spans.c", "#ifdef Py_GIL_DISABLED\n    return allocate", "#if 0\n    return allocate"),
    ),
    "sites": (
        "call_sites",
        ("free_threading.h", "#define ATOMIC_WITHOUT_GIL _Atomic", "#define ATOMIC_WITHOUT_GIL"),
    ),
}


def find_races(*checks, planted_fault=None):
    """Run checks of thread_races.py. Return the process, and the reports on kprof's memory."""
    variables = python_environment("thread", planted_fault)
    options = variables["TSAN_OPTIONS"] + " halt_on_error=0 exitcode=0"
    settings = [
        f"{name}={value}" for name, value in (variables | {"TSAN_OPTIONS": options}).items()
    ]
    program = [sys.executable, SUPPORT / "thread_races.py", "1", *checks]
    command = [*BUILDS["thread"].runner, "env", *settings, *program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    own_memory = re.compile(
        r"Location is global .*\((_engine|_scan|libkprof)\.so"
        r"|Location is heap block .*\n.*\n.*\(libkprof\.so"
    )
    return done, list(filter(own_memory.search, done.stderr.split("==================")))


def test_the_engine_has_no_data_race():
    done, races = find_races()
    assert not races, races[0]
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.mark.parametrize("variable", PLANTED_FAULTS)
def test_a_race_that_is_put_back_is_found(variable):
    check, fault = PLANTED_FAULTS[variable]
    _, races = find_races(check, planted_fault=fault)
    assert any(f"Location is global '{variable}" in race for race in races)

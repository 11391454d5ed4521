"""The C code on Arm and under the sanitizers.

KPROF_STRESS_SECONDS lengthens the stress of the engine, and KPROF_STRESS_SAMPLES that of the
line sampler.
"""

import itertools
import json
import os
import subprocess
import sys

import pytest

from support.helpers import REPOSITORY, SUPPORT, Result
from support.native_build import (
    BUILDS,
    SANITIZER_RUNTIMES,
    python_environment,
    run_program,
    sampler_library,
)
from support.raw_samples import needs_sampler

pytestmark = pytest.mark.slow

SECONDS = float(os.environ.get("KPROF_STRESS_SECONDS", 3))
SAMPLES = int(os.environ.get("KPROF_STRESS_SAMPLES", 20_000))
#: Deliberate bugs that a sanitizer must catch: {its message: (build, Python code)}.
DELIBERATE_BUGS = {
    "heap-buffer-overflow": (
        "address",
        "thing = object(); _engine.have_forms(((object, None, 0, 0),), thing)",
    ),
    "misaligned address": ("address", "_scan.hash(memoryview(bytes(99))[1:], 0)"),
    "data race": (
        "thread",
        """if True:
        libc, track = ctypes.CDLL(None), ctypes.create_string_buffer(100)
        start = ctypes.CDLL("libkprof.so").kprof_track_init
        threads = ctypes.c_ulong(), ctypes.c_ulong()
        for thread in threads:
            libc.pthread_create(ctypes.byref(thread), None, start, track)
        for thread in threads:
            libc.pthread_join(thread, None)
        """,
    ),
}


def run_python(build, *arguments):
    """Run Python on a sanitized build of kprof, or on the engine named "c" or "python"."""
    if build in SANITIZER_RUNTIMES:
        variables = python_environment(build)
        runner = BUILDS[build].runner
    else:
        variables = {"PYTHONPATH": str(REPOSITORY / "tests"), "KPROF_ENGINE": build}
        runner = []
    settings = [f"{name}={value}" for name, value in variables.items()]
    command = [*runner, "env", *settings, sys.executable, *map(str, arguments)]
    timeout = SECONDS + SAMPLES / 500 + 900
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


@pytest.mark.parametrize("build", BUILDS)
def test_libkprof_under_stress(build):
    for folder in ("whole", "folded", "totals", "brief"):
        os.mkdir(folder)
    run_program(build, "stress.c")

    whole, folded, totals = Result("whole"), Result("folded"), Result("totals")
    for result in (whole, folded, totals):
        assert result.calls == {"native": 100_000, "idle": 30_000}
        assert (result["processes"], result.codes) == (2, [])
        assert result.row("native")["allocated_bytes"] == 100 * 100_000
        assert result["memory"][0]["live_bytes"] == 100 * 4096  # the child's last blocks
        for name, key in itertools.product(whole.calls, ("total_ns", "min_ns", "max_ns", "p99_ns")):
            assert result.row(name)[key] == whole.row(name)[key]
    assert 0 == whole["folded_spans"] < folded["folded_spans"] < totals["folded_spans"] == 130_000
    assert set(Result("brief").codes) <= {"dropped", "unfinished"}


@pytest.mark.parametrize("build", ["c", "python", *SANITIZER_RUNTIMES])
def test_the_engine_under_stress_loses_no_span(build):
    done = run_python(build, SUPPORT / "engine_stress.py", SECONDS)
    assert done.returncode == 0, done.stderr

    runs = json.loads(done.stdout)
    whole = Result("whole")
    assert whole.calls["job"] == sum(runs.values())
    assert whole.calls["method"] == sum(
        runs[job] for job in ("every_form", "short_recording", "short_listener")
    )
    assert whole.calls["coroutine"] == 10 * runs["tasks"]
    assert whole.calls["child"] == runs["fork"]
    assert whole["dropped_events"] == 0
    assert Result("totals").calls == whole.calls


@pytest.mark.parametrize("build", ["c", "python"])
def test_threads_that_share_state_get_exact_counts(build):
    rounds = int(SECONDS * (5 if build == "c" else 0.5)) or 1
    done = run_python(build, SUPPORT / "thread_races.py", rounds)
    assert (done.returncode, done.stderr) == (0, "")


@needs_sampler
@pytest.mark.parametrize("build", ["c", *SANITIZER_RUNTIMES])
def test_the_sampler_under_stress_harms_nothing(build):
    # A sanitizer slows everything, and ThreadSanitizer also delays and merges signals.
    samples = SAMPLES if build == "c" else SAMPLES // 5
    done = run_python(build, SUPPORT / "sampler_stress.py", samples, sampler_library())
    assert (done.returncode, done.stderr) == (0, "")

    counts = json.loads(done.stdout)
    assert counts["samples"] >= samples * counts["rate"] / 10_000
    # A thread has no Python stack while it starts or ends, and a sanitizer makes both slow.
    incomplete = counts["cut_short"] + (counts["no_stack"] if build == "c" else 0)
    assert incomplete < counts["samples"] / 10


@needs_sampler
@pytest.mark.parametrize("build", SANITIZER_RUNTIMES)
def test_libraries_may_be_loaded_and_unloaded_while_the_sampler_lists_them(build):
    done = run_python(build, SUPPORT / "loader_stress.py", sampler_library())
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("message", DELIBERATE_BUGS)
def test_each_sanitizer_catches_a_deliberate_bug(message):
    build, code = DELIBERATE_BUGS[message]
    done = run_python(
        build, "-c", f"import ctypes\nfrom kprof._native import _engine, _scan\n{code}"
    )
    assert done.returncode != 0
    assert message in done.stderr

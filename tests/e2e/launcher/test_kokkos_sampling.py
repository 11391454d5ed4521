"""When a Kokkos program without Python is sampled. slow/test_kokkos_samples.py uses real Kokkos."""

import os
import subprocess

import pytest

import kprof
from kprof.core import kokkos
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import PARENT
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import open_run
from support.kokkos_helpers import native_command
from support.line_helpers import needs_sampler

pytestmark = needs_sampler

BUSY_KERNEL = """
import time
with app.span("axpy"):
    end = time.thread_time() + 0.06
    while time.thread_time() < end:
        pass
"""
PRINT_THREAD_COUNT = "print(len(os.listdir('/proc/self/task')))\n"


class NativeProcess:
    """What the one process without Python wrote in a trace."""

    def __init__(self, folder):
        (process,) = (each for each in open_run(folder).processes if each.header.meta.get("native"))
        reader = Reader(process)
        paths = {
            path
            for batch in reader.batches()
            for path in batch.field(PARENT)[batch.kind == fmt.STACK_SAMPLE].tolist()
        }
        labels = reader.labels
        self.sampled_spans = {labels[labels[path].last_label].name for path in paths if path > 0}
        self.has_lines = process.header.meta["lines"]
        self.ending = process.header.ending
        self.metadata = reader.metadata


@pytest.fixture
def run_native(python):
    def run(source, **variables):
        variables = {kokkos.TOOLS_VARIABLE: kokkos.library(), "KPROF_OUTPUT": "t", **variables}
        return python(*native_command(source)[1:], env=variables)

    return run


@pytest.mark.parametrize("lines", [True, False])
def test_the_variable_turns_sampling_on(lines, run_native):
    done = run_native(BUSY_KERNEL, KPROF_LINES=str(int(lines)))
    assert (done.returncode, done.stderr) == (0, "")
    process = NativeProcess("t")
    assert (process.has_lines, process.ending) == (lines, fmt.EXITED)
    assert process.sampled_spans == ({"axpy"} if lines else set())


def test_finalizing_ends_the_samplers_thread(run_native):
    source = f"{PRINT_THREAD_COUNT}app.call('finalize_library')\n{PRINT_THREAD_COUNT}"
    assert run_native(source, KPROF_LINES="1").stdout.split() == ["2", "1"]


def test_a_forked_child_exits_normally(run_native):
    source = "if not os.fork(): sys.exit(3)\nprint(os.waitstatus_to_exitcode(os.wait()[1]))"
    assert run_native(source, KPROF_LINES="1").stdout == "3\n"


@pytest.mark.parametrize("rate", ["0", "10001", "fast"])
def test_a_bad_rate_is_reported(rate, run_native):
    done = run_native("", KPROF_LINES="1", KPROF_RATE=rate)
    assert (done.returncode, os.path.exists("t")) == (0, False)
    assert f"KPROF_RATE is '{rate}'; give a whole number from 1 to 10000" in done.stderr


def test_a_problem_is_written_in_the_trace(python):
    *command, source = native_command(BUSY_KERNEL)[1:]
    source = f"import signal; signal.signal(signal.SIGURG, print)\n{source}"
    variables = {kokkos.TOOLS_VARIABLE: kokkos.library(), "KPROF_OUTPUT": "t", "KPROF_LINES": "1"}
    assert python(*command, source, env=variables).stdout == ""
    process = NativeProcess("t")
    assert "SIGURG" in process.metadata[fmt.SAMPLER_PROBLEM]
    assert not process.sampled_spans


def test_a_child_samples_only_for_the_recordings_that_have_lines():
    # The first path also looks like the list of rates.
    with kprof.record("a rates 250"), kprof.record("b", lines=True):
        subprocess.run(native_command(BUSY_KERNEL), check=True)
    without, with_lines = NativeProcess("a rates 250"), NativeProcess("b")
    assert (without.has_lines, without.sampled_spans) == (False, set())
    assert (with_lines.has_lines, with_lines.sampled_spans) == (True, {"axpy"})


def test_a_child_of_a_version_without_the_sampler_joins_without_samples():
    with kprof.record("t", lines=True):
        recordings, _ = os.environ[kokkos.RECORDINGS].rsplit(" rates ", 1)
        environment = os.environ | {kokkos.RECORDINGS: recordings}
        subprocess.run(native_command(BUSY_KERNEL), env=environment, check=True)
    assert not NativeProcess("t").has_lines

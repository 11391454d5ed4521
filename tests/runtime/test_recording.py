"""`kprof.record()` and `Recording`, within one process."""

import contextlib
import gc
import inspect
import os
import stat
import sys
from pathlib import Path

import pytest

import kprof
from kprof.tracefile import layout
from support.helpers import Result, only_file, recorded


def test_a_recording_can_be_read_while_it_runs_and_after():
    with kprof.record("t", auto=False) as recording:
        kprof.fence("f")
        during = Result(recording)
    assert (during.calls, during["complete"]) == ({"f": 1}, False)
    assert (Result("t").calls, Result("t")["complete"]) == ({"f": 1}, True)
    assert recording.path.samefile("t")
    assert "Where the time went" in str(recording.summary())


def test_the_constructor_takes_the_arguments_that_it_was_released_with():
    *named, _ = inspect.signature(kprof.Recording).parameters.values()
    assert [str(p.replace(annotation=p.empty)) for p in named] == [
        *("path", "auto", "force", "max_size"),
        *("memory=False", "sample=False", "local_dir=None", "client=None"),
    ]
    with kprof.Recording("t", False, False, 1 << 20):
        kprof.fence("first")
    with kprof.Recording("t", False, True, 1 << 20, False, False, "off", None) as recording:
        kprof.fence("second")
    assert Result(recording).calls == {"second": 1}
    assert (recording._options.auto, recording._options.max_size) == (False, 1 << 20)


@pytest.mark.parametrize("name", ["memroy", "fence", "token"])
def test_the_constructor_refuses_a_keyword_that_record_does_not_take(name):
    with pytest.raises(TypeError, match=f"'{name}' is not an option"):
        kprof.Recording("t", True, False, 1 << 20, **{name: True})


def test_a_temporary_trace_lasts_as_long_as_something_can_read_it():
    with kprof.record(auto=False) as recording:
        kprof.mark("m")
    trace, path = recording.trace(), recording.path
    del recording
    gc.collect()
    assert len(list(trace.events())) == 1
    del trace
    assert not path.exists()


def test_an_exception_passes_through_and_the_trace_is_complete():
    with pytest.raises(KeyError), kprof.record("t", auto=False), kprof.region("r"):
        raise KeyError
    assert (Result("t").calls, Result("t")["complete"]) == ({"r": 1}, True)


def test_a_trace_is_replaced_only_with_force():
    with recorded("t"):
        kprof.fence("old")
    with pytest.raises(kprof.TraceError, match="force=True"), kprof.record("t"):
        pass
    with recorded("t", force=True) as result:
        kprof.fence("new")
    assert result.calls == {"new": 1}


def test_misuse_raises_an_error_that_explains_it():
    recording = kprof.record(auto=False)
    with pytest.raises(RuntimeError, match="nothing is recorded yet"):
        recording.summary()
    with recording, pytest.raises(RuntimeError, match="only once"), recording:
        pass
    with contextlib.ExitStack() as stack:
        for _ in range(layout.MAX_SINKS):
            stack.enter_context(kprof.record(auto=False))
        with pytest.raises(kprof.TraceError, match="stop one first"), kprof.record("t"):
            pass
    assert os.listdir() == []


def test_a_recording_leaves_the_process_as_it_found_it():
    def state():
        return dict(os.environ), list(sys.meta_path), sorted(os.listdir("/proc/self/fd"))

    gc.collect()
    before = state()
    with kprof.record("t"):
        kprof.mark("m")
    assert state() == before


def test_a_finished_recording_keeps_nothing_mapped(tmp_path):
    with kprof.record("t", auto=False):
        for _ in range(2000):
            kprof.mark("m")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_trace_is_private_to_its_owner():
    with recorded("t"):
        pass
    assert [stat.S_IMODE(os.stat(p).st_mode) for p in ("t", only_file("t"))] == [0o700, 0o600]


def test_changing_directory_does_not_move_a_recording():
    with kprof.record("t", auto=False) as recording:
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        for _ in range(1000):
            kprof.fence("f")
    assert Result(recording).calls == {"f": 1000}

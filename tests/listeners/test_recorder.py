"""`Recorder` and `Logger`."""

import io
import os

import numba

import kprof
from kprof import events as ev
from kprof import listeners as kl
from support.helpers import c_engine_only, kinds


def test_a_recorder_keeps_its_types_until_cleared():
    with kprof.register(kl.Recorder(ev.BeginEvent, ev.ProfileEvent)) as recorder:
        kprof.mark("early")
        recorder.clear()
        with kprof.region("r"), kprof.kernel("k"):
            kprof.mark("m")
    assert kinds(recorder.events) == ["BeginParallelFor", "Profile"]
    assert str(recorder).splitlines()[::2] == ["2 events:", '  1  ProfileEvent: {name = "m"}']


@c_engine_only
def test_results_include_what_compiled_code_has_queued():
    @numba.njit
    def work():
        with kprof.region("inside"):
            pass

    with kprof.register(kl.Recorder()) as recorder, kprof.register(kl.RegionTimer()) as timer:
        work()
        assert kinds(recorder.events) == ["PushRegion", "PopRegion"]
        work()
        assert timer["inside"].calls == 2


def test_the_logger_indents_and_escapes_control_characters(clock, capsys):
    ascii_file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with kprof.register(kl.Logger()), kprof.register(kl.Logger(ev.ProfileEvent, file=ascii_file)):
        with kprof.region("a"):
            clock.advance(2)
            kprof.mark("\x1b[2J求")
        kprof.mark("z")
    out, err = capsys.readouterr()
    lines = err.splitlines()
    start = lines[0].index("Push")
    assert [(line.split()[0], line[start:]) for line in lines] == [
        ("0.000000", 'PushRegionEvent: {name = "a"}'),
        ("0.002000", '  ProfileEvent: {name = "\\x1b[2J求"}'),
        ("0.002000", "PopRegionEvent: {}"),
        ("0.002000", 'ProfileEvent: {name = "z"}'),
    ]
    assert (out, lines[0].split()[1:3]) == ("", ["pid", str(os.getpid())])
    assert ascii_file.buffer.getvalue().count(b"\n") == 2
    assert b"\\u6c42" in ascii_file.buffer.getvalue()

"""`NvtxTool`, without Nsight. tests/slow/test_plugins.py checks the calls that NVTX receives."""

import sys
from unittest import mock

import numba
import numpy as np
import pytest

import kprof
from kprof import listeners as kl
from kprof.listeners.nvtx import NvtxTool
from support.helpers import assert_one_line_error, c_engine_only


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(ImportError, match="pip install nvtx"):
        NvtxTool()


def test_a_replay_is_refused_as_its_times_would_be_wrong(run_main):
    with kprof.record("t", auto=False):
        kprof.mark("m")
    assert_one_line_error(run_main("events", "t", "--tool", "nvtx"), "cannot replay")
    with pytest.raises(TypeError, match="cannot replay"):
        kprof.load("t").replay(kl.filtered(NvtxTool(), "m"))


@c_engine_only
def test_events_from_compiled_code_are_skipped_but_later_events_are_not(capsys):
    @numba.njit
    def work():
        kprof.mark("compiled")

    tool = NvtxTool()
    tool._nvtx = mock.Mock()
    with kprof.record(auto=False, memory=True), kprof.register(tool), kprof.register(id):
        for _ in range(3):
            np.ones(9)
            with kprof.region("python"):
                work()
    calls = [(name, options.get("message")) for name, _, options in tool._nvtx.mock_calls]
    assert calls == [("push_range", "python"), ("pop_range", None)] * 3
    assert "left out 3 spans and marks" in capsys.readouterr().err


def test_it_is_silent_where_nsight_is_not_attached(capsys):
    with kprof.register(NvtxTool()), kprof.region("r"), kprof.Section("s"):
        kprof.mark("m")
    assert capsys.readouterr() == ("", "")

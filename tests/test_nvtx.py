"""The nvtx tool, without Nsight. tests/slow/test_plugins.py checks what NVTX itself is told."""

import sys

import pytest
from helpers import assert_one_line_error

import kprof
from kprof import listeners as kl
from kprof.listeners.nvtx import NvtxTool


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(ImportError, match=r"kprof\[nvtx\]"):
        NvtxTool()


def test_a_replay_is_refused_as_its_times_would_be_wrong(cli):
    with kprof.record("t", auto=False):
        kprof.mark("m")
    assert_one_line_error(cli("events", "t", "--tool", "nvtx"), "cannot replay")
    with pytest.raises(TypeError, match="cannot replay"):
        kprof.load("t").replay(kl.filtered(NvtxTool(), "m"))


def test_it_is_silent_where_nsight_is_not_attached(capsys):
    with kprof.register(NvtxTool()), kprof.region("r"), kprof.Section("s"):
        kprof.mark("m")
    assert capsys.readouterr() == ("", "")

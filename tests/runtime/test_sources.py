"""How recordings start, flush and stop the sources in the table, shown with fake sources."""

import os

import pytest

import kprof
from kprof.core import sinks
from kprof.integrations.base import BaseSource, LibraryHooks
from kprof.runtime import sources
from kprof.tracefile.errors import TraceError
from support.helpers import Result


class FakeSource(BaseSource):
    """Logs each call, marked with "*" if a trace file is open. The method `failing` raises."""

    def __init__(self, name, log, needs_open_file=False):
        self.name = name
        self.log = log
        self.needs_open_file = needs_open_file
        self.is_wanted = True
        self.failing = None
        self.pending = []

    def wanted(self, options):
        return self.is_wanted

    def prepare(self):
        self._log("prepare")

    def start(self, options, worker):
        self._log("start")

    def flush(self):
        self._log("flush")
        while self.pending:
            kprof.fence(self.pending.pop())

    def stop(self, options):
        self._log("stop")

    def after_fork(self):
        self._log("after_fork")

    def _log(self, method):
        self.log.append(f"{method} {self.name}{'*' if sinks.open_recordings() else ''}")
        if method == self.failing:
            raise RuntimeError(f"{method} failed")


@pytest.fixture
def log():
    return []


@pytest.fixture
def fakes(log, monkeypatch):
    """Replace the table with sources "a" and "b", and between them "s", which needs the file."""
    table = [FakeSource("a", log), FakeSource("s", log, needs_open_file=True), FakeSource("b", log)]
    monkeypatch.setattr(sources, "SOURCES", table)
    yield {source.name: source for source in table}
    assert not sinks.open_recordings()


PREPARE = ["prepare a", "prepare s", "prepare b"]
STOP = ["flush s*", "stop s*", "flush a*", "flush b*", "stop b", "stop a"]


def test_sources_start_in_order_around_the_file_and_stop_in_reverse(fakes, log):
    with kprof.record():
        assert log == [*PREPARE, "start a", "start b", "start s*"]
        log.clear()
    assert log == STOP


def test_a_source_that_is_not_wanted_is_only_flushed(fakes, log):
    fakes["b"].is_wanted = False
    with kprof.record():
        pass
    assert [entry for entry in log if " b" in entry] == ["flush b*"]


@pytest.mark.parametrize(
    ("name", "method", "expected"),
    [
        ("s", "prepare", ["prepare a", "prepare s"]),
        ("b", "start", [*PREPARE, "start a", "start b", "stop a"]),
        ("s", "start", [*PREPARE, "start a", "start b", "start s*", *STOP[2:]]),
    ],
)
def test_a_failure_to_start_undoes_the_earlier_steps(name, method, expected, fakes, log):
    fakes[name].failing = method
    with pytest.raises(RuntimeError, match="failed"), kprof.record():
        pass
    assert log == expected
    assert sinks.INHERITED not in os.environ


def test_a_failure_to_open_the_file_stops_the_sources(fakes, log, monkeypatch):
    def refuse(options, worker):
        raise TraceError("no room")

    monkeypatch.setattr(sinks, "start", refuse)
    with pytest.raises(TraceError, match="no room"), kprof.record():
        pass
    assert log == [*PREPARE, "start a", "start b", "stop b", "stop a"]


def test_a_failure_to_stop_still_stops_the_rest_and_closes_the_file(fakes, log):
    fakes["s"].failing = "stop"
    with pytest.raises(RuntimeError, match="stop failed"), kprof.record("t"):
        log.clear()
    assert (log, Result("t")["complete"]) == (STOP, True)


def test_flushed_events_reach_the_trace_even_if_another_flush_fails(fakes, capsys):
    fakes["a"].failing = "flush"
    with kprof.record("t"):
        fakes["b"].pending.append("from b")
        fakes["s"].pending.append("from s")
    assert Result("t").calls == {"from b": 1, "from s": 1}
    assert "could not be recorded: RuntimeError('flush failed')" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # pytest may have threads
def test_a_forked_child_resets_every_source_and_can_stop_the_recording(fakes, log):
    fakes["b"].is_wanted = False
    read_end, write_end = os.pipe()
    with kprof.record() as recording:
        log.clear()
        child = os.fork()
        if child == 0:
            try:
                recording.__exit__()
                os.write(write_end, ",".join(log).encode())
            finally:
                os._exit(0)
        os.close(write_end)
        with open(read_end) as pipe:
            childs_log = pipe.read().split(",")
        os.waitpid(child, 0)
        assert log == []
    resets = ["after_fork a*", "after_fork s*", "after_fork b*"]
    assert childs_log == [*resets, *(entry for entry in STOP if entry != "stop b")]


def test_overlapping_recordings_share_a_librarys_hooks(log, monkeypatch, script, tmp_path):
    class Hooks(LibraryHooks):
        def wanted(self, options):
            return True

        def import_hooks(self):
            return {"library_to_hook": lambda module: log.append("hook")}

        def unhook(self):
            log.append("unhook")

    script("", "library_to_hook.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sources, "SOURCES", [Hooks()])
    with kprof.record():
        with kprof.record():
            assert log == []
            __import__("library_to_hook")
        assert log == ["hook"]
    assert log == ["hook", "unhook"]


def test_every_source_in_the_table_has_the_whole_interface():
    members = [name for name in vars(sources.Source) if not name.startswith("_")]
    for source in sources.SOURCES:
        assert all(callable(getattr(source, name)) for name in members)
        assert isinstance(source.needs_open_file, bool)

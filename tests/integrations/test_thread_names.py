"""The names that a program gives to its threads are recorded."""

import threading

import kprof
from kprof.analysis.timeline.stream import SpanStream
from kprof.integrations import thread_names
from kprof.tracefile.read.run import open_run


def names_by_mark(trace):
    """Return the recorded name, or None, of the thread that made each mark."""
    stream = SpanStream(open_run(trace))
    marks = [pair for batch in stream for pair in zip(*batch.marks[:2], strict=True)]
    return {
        stream.labels[label].name: stream.thread_names.get((0, stream.tracks[track].number))
        for track, label in marks
    }


def run_thread(mark, name):
    thread = threading.Thread(target=kprof.mark, args=[mark], name=name)
    thread.start()
    thread.join()


def test_threads_that_end_and_threads_that_outlive_the_recording_have_their_names():
    has_marked, may_end = threading.Event(), threading.Event()

    def outlive():
        threading.current_thread().name = "renamed \udc80"
        kprof.mark("outlives")
        has_marked.set()
        may_end.wait()

    original = threading.Thread._delete
    thread = threading.Thread(target=outlive, name="first name")
    try:
        with kprof.record("t", auto=False):
            kprof.mark("main")
            run_thread("ends", "loader")
            run_thread("default", None)
            thread.start()
            has_marked.wait()
    finally:
        may_end.set()
        thread.join()
    expected = {"main": None, "ends": "loader", "default": None, "outlives": "renamed \udc80"}
    assert names_by_mark("t") == expected
    assert threading.Thread._delete is original


def test_the_number_of_names_is_bounded(monkeypatch):
    monkeypatch.setattr(thread_names, "MAX_ENDED_THREADS", 2)
    with kprof.record("t", auto=False):
        for name in "abc":
            run_thread(name, name)
    assert names_by_mark("t") == {"a": "a", "b": "b", "c": None}

"""Listeners that cannot keep up with other threads."""

import threading

import kprof
from kprof.core.backend import engine
from support.helpers import c_engine_only


@c_engine_only
def test_a_thread_is_not_held_for_ever_by_the_events_of_others():
    heard, feeding = [], True

    def listener(event):
        if feeding and len(heard) in range(0, 5000, 1000):  # so the queue is never empty
            thread = threading.Thread(target=engine.emit_native_spans, args=[500])
            thread.start()
            thread.join()
        heard.append(event)

    with kprof.register(listener):
        engine.emit_native_spans(1)
        kprof.mark("own")
        delivered, feeding = len(heard), False
    assert delivered < 2000
    assert len(heard) == 3 + 2000  # what was left came later

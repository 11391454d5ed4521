"""Findings and overhead estimates that involve worker processes."""

import os

from kprof.tracefile import layout
from kprof.tracefile.read.run import open_run
from support.helpers import Result, c_engine_only

MB = 10**6


@c_engine_only
def test_set_up_in_a_worker_that_never_closes_its_file_is_not_a_leak(script, python):
    name = script("""
        import os, time, numpy as np, kprof

        with kprof.record("t", auto=False, memory=True):
            start = time.monotonic()
            if os.fork() == 0:
                kept = [np.empty(100_000) for _ in range(30)]
                os._exit(0)
            os.wait()
            time.sleep(time.monotonic() - start)  # outlasts the set-up, however slow that was
    """)
    python(name)
    result = Result("t")
    assert (result["memory"][0]["live_bytes"], result.advice) == (24 * MB, {})


def test_span_costs_are_measured_without_emitting_events_and_are_passed_to_workers(script, python):
    name = script("""
        import multiprocessing, kprof
        if __name__ == "__main__":
            with kprof.register(print), kprof.record("t"):
                worker = multiprocessing.get_context("spawn").Process(target=kprof.fence)
                worker.start(), worker.join()
    """)
    assert python(name).stdout == ""
    main, worker = (process.header.meta["span_ns"] for process in open_run("t").processes)
    assert main == worker
    assert set(main) == set(layout.ORIGINS)
    assert Result("t")["overhead_ns"] == main["block"] > 0
    assert len(os.listdir("t")) == 3

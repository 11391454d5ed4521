"""Recording NumPy's arrays, in cases that need a process of their own."""

from kprof.core.backend import engine
from support.array_helpers import bytes_by_row, totals
from support.helpers import Result, c_engine_only

MIB = 1 << 20


@c_engine_only
def test_repeated_allocation_is_reported_as_churn_and_does_not_grow_kprofs_memory(script, python):
    name = script("""
        import numpy as np, kprof

        def rss_after_allocating(times):
            for _ in range(times):
                np.empty(1 << 20, np.uint8)
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        with kprof.record("t", memory=True):
            rss_after_allocating(100_000)
        with kprof.record(memory=True):
            before = rss_after_allocating(100_000)
            print(rss_after_allocating(400_000) - before)
    """)
    assert int(python(name).stdout) < 4 * MIB  # the records themselves take 38 MB
    result = Result("t")
    assert totals(result) == (MIB, 0, 100_000 * MIB, 100_000)
    assert "allocation-churn" in result.advice and "leak" not in result.advice
    assert result["overhead_ns"] >= 100_000  # a nanosecond each, at the least


@c_engine_only
def test_a_recording_starts_while_another_thread_walks_the_loaded_libraries(script, python):
    name = script("""
        import ctypes, faulthandler, threading, time, numpy, kprof

        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
        def visit(*_):  # runs under the dynamic loader's lock, as threadpoolctl's callback does
            inside.set()
            time.sleep(0.3)
            return 1

        with kprof.record(auto=False, memory=True):  # does the imports, which need that lock too
            inside = threading.Event()
        faulthandler.dump_traceback_later(30, exit=True)
        threading.Thread(target=ctypes.CDLL(None).dl_iterate_phdr, args=(visit, None)).start()
        inside.wait()
        with kprof.record(auto=False, memory=True):
            print("started")
    """)
    assert python(name).stdout == "started\n"


@c_engine_only
def test_kprof_run_records_workers_arrays_and_arrays_stay_usable_during_shutdown(script, cli):
    name = script("""
        import multiprocessing, sys
        assert not {"numpy", "numba"} & set(sys.modules) or __name__ != "__main__"
        import numpy as np, kprof

        def work(size):
            global kept
            del kept  # the parent's if forked; if spawned, multiprocessing keeps a reference
            with kprof.region("work"):
                np.empty(size, np.uint8)

        class Last:
            def __del__(self, zeros=np.zeros, write=sys.stdout.write):
                write(f"{self.array[-1]} {len(zeros(5000))}")

        kept = np.empty(30_000, np.uint8)
        if __name__ == "__main__":
            for method, size in (("fork", 100), ("spawn", 2000)):
                worker = multiprocessing.get_context(method).Process(target=work, args=[size])
                worker.start()
                worker.join()
            last = Last()
            last.array = np.arange(1000)
    """)
    done = cli("run", "--memory", "-o", "t", name)
    assert (done.returncode, done.stdout) == (0, "999 5000")
    result = Result("t")
    assert (totals(result), bytes_by_row(result)) == ((38_000, 68_000, 70_100, 5), {"work": 2100})
    assert "30.0 kB at the peak: script.py:15" in done.stderr
    report = result.trace.summary().text(full=True)
    assert "Allocated in" in report and "script.py:9 (2.10 kB)" in report


def test_kprof_memory_turns_it_on_and_the_python_engine_says_it_cannot(python, monkeypatch):
    code = "import kprof, numpy\nwith kprof.region('r'): numpy.empty(5)"
    monkeypatch.delenv("_KPROF_MEMORY_ANNOUNCED", raising=False)  # an earlier test may have set it
    done = python("-c", code, env={"KPROF_OUTPUT": "t", "KPROF_MEMORY": "1"})
    if engine.NAME == "c":
        assert (done.stderr, bytes_by_row(Result("t"))) == ("", {"r": 40})
    else:
        assert done.stderr.count("arrays are not recorded, as that needs the C engine") == 1
        assert bytes_by_row(Result("t")) == {"r": None}

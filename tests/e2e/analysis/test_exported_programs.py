"""Exports and span tables that need a program in its own process."""

from collections import Counter

import kprof
from kprof.tracefile.read import reader
from support.export_helpers import FORMATS, exported, without_tracks
from support.helpers import c_engine_only, recorded


def test_ranks_and_a_pid_that_exec_reuses_are_separate_processes_on_one_clock(script, python):
    name = script("""
        import os, sys, kprof
        from kprof.core.backend import engine
        rank = int(os.environ["RANK"])
        engine.set_time(10**9 + 1000 * rank)
        with kprof.record("t", auto=False), kprof.kernel(f"k{rank}"):
            engine.set_time(10**9 + 1000 * rank + 5)
        if not rank:
            os.execve(sys.executable, [sys.executable, __file__], os.environ | {"RANK": "1"})
    """)
    assert python(name, env={"RANK": "0"}).stderr == ""
    for format_name in FORMATS:
        result = exported(format_name)
        first, second = without_tracks(result.slices)
        assert (first[1:4], second.end_ns - second.start_ns) == (("k0", 0, 5), 5)
        assert second.start_ns == 1000
        names = [*result.processes.values()] or [span.track for span in result.slices]
        assert format_name == "parquet" or [name[:6] for name in names] == ["rank 0", "rank 1"]
    table = kprof.load("t").spans()
    assert (list(table["process"]), list(table["rank"]), len({*table["pid"]})) == (
        [0, 1],
        [0, 1],
        1,
    )


def test_spans_needs_neither_pandas_nor_pyarrow(python):
    with recorded("t"), kprof.kernel("k"):
        pass
    code = (
        "import sys, kprof; kprof.load('t').spans(); print({'pandas', 'pyarrow'} & {*sys.modules})"
    )
    assert python("-c", code).stdout == "set()\n"


@c_engine_only
def test_a_parallel_loop_has_a_track_and_so_has_each_worker(script, cli, monkeypatch):
    name = script("""
        import asyncio, kprof, numba
        @numba.njit(parallel=True)
        def f(n):
            for i in numba.prange(n):
                with kprof.region("body"):
                    pass
        f(10)
        @numba.njit
        def g():
            with kprof.region("compiled"):
                pass
        async def task():
            kprof.push_region("open")
            g()
            for _ in range(5000):  # so that the compiled span is read long before its parent ends
                kprof.mark("m")
        g()
        asyncio.run(task())
    """)
    monkeypatch.setattr(reader, "BATCH_SIZE", 100)
    done = cli("run", "--no-auto", "-o", "t", name, env={"NUMBA_NUM_THREADS": "2"})
    assert done.returncode == 0
    table = kprof.load("t").spans()
    kinds = Counter(zip(table["track_kind"], table["kind"], strict=True))
    assert (kinds["worker", "region"], kinds["loop", "loop"]) == (10, 1)
    assert list(table["track_kind"][table["name"] == "compiled"]) == ["thread", "task"]
    assert len(exported("perfetto").slices) == len(table["name"])

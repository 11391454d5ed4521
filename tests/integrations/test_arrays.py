"""NumPy's arrays, from the allocator to the summary."""

import ast
import asyncio
import contextvars
import ctypes
import gc
import os
import threading
import tracemalloc

import attrs
import numpy as np
import pytest

import kprof
from kprof import events as ev
from kprof.core import detailed_events
from kprof.core.backend import engine
from support.helpers import Result, c_engine_only, kinds, next_line, recorded

MIB = 1 << 20
HERE = os.path.basename(__file__)


def block(size):
    return np.empty(size, np.uint8)


def host(result):
    (memory,) = [memory for memory in result["memory"] if memory["space"] == "Host"]
    return memory


def figures(result):
    keys = ("peak_bytes", "live_bytes", "allocated_bytes", "allocations")
    return tuple(host(result)[key] for key in keys)


def charged(result):
    return {row["name"]: row["allocated_bytes"] for row in result["rows"]}


def at_peak(result):
    return {block["name"]: block["bytes"] for block in host(result)["at_peak"]}


@c_engine_only
def test_each_space_has_its_own_peak():
    with recorded(memory=True) as result:
        with kprof.region("set up"):
            a = kprof.label(block(8 * MIB), "a")
        b = kprof.label(block(4 * MIB), "b")
        del a
        with kprof.region("solve"), kprof.kernel("step"):
            c = block(2 * MIB)
        detailed_events.allocated(ev.AllocDescriptor("Cuda", "d", b.ctypes.data, 16 * MIB))
    assert [memory["peak_bytes"] for memory in result["memory"]] == [16 * MIB, 12 * MIB]
    assert figures(result) == (12 * MIB, b.nbytes + c.nbytes, 14 * MIB, 3)
    assert host(result)["at_peak"] == [
        {"name": "a", "region": "set up", "bytes": 8 * MIB},
        {"name": "b", "region": "", "bytes": 4 * MIB},
    ]
    assert charged(result) == {"set up": 8 * MIB, "solve": 0, "step": 2 * MIB}


@c_engine_only
def test_a_block_from_before_the_recording_is_not_the_one_that_takes_its_address():
    old = block(1000)  # small, so that NumPy's own cache hands it out again
    address = old.ctypes.data
    with recorded(memory=True) as result:
        del old
        new = block(1000)
    assert new.ctypes.data == address
    assert figures(result) == (1000, 1000, 1000, 1)
    assert kinds(result.trace.events()) == ["AllocateData"]


@c_engine_only
def test_one_array_made_and_freed_over_and_over_is_churn_and_costs_kprof_no_memory(script, python):
    name = script("""
        import numpy as np, kprof

        def resident(times):
            for _ in range(times):
                np.empty(1 << 20, np.uint8)
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        with kprof.record("t", memory=True):
            resident(100_000)
        with kprof.record(memory=True):
            print(-resident(100_000) + resident(400_000))
    """)
    assert int(python(name).stdout) < 4 * MIB  # the records themselves take 38 MB
    result = Result("t")
    assert figures(result) == (MIB, 0, 100_000 * MIB, 100_000)
    assert "allocation-churn" in result.advice and "leak" not in result.advice
    assert result["overhead_ns"] >= 100_000  # a nanosecond each, at the least


@c_engine_only
@pytest.mark.parametrize("make", [np.empty, np.zeros])
@pytest.mark.parametrize("size", [1, 1023, 1024, 5 * MIB + 1])
def test_sizes_are_exact_in_and_out_of_the_small_block_cache(make, size):
    with recorded(memory=True) as result:
        for _ in range(3):
            make(size, np.uint8)
    assert figures(result) == (size, 0, 3 * size, 3)


@c_engine_only
@pytest.mark.parametrize("size", [4000, 5 * MIB])
def test_a_resized_array_ends_one_block_and_starts_another(size):
    with recorded(memory=True) as result:
        array = block(5000)
        array.resize(size, refcheck=False)
    assert figures(result) == (max(size, 5000), size, 5000 + size, 2)
    assert kinds(result.trace.events()) == ["AllocateData", "DeallocateData", "AllocateData"]


@c_engine_only
def test_an_allocation_that_fails_is_not_recorded_and_still_raises():
    with recorded(memory=True) as result, pytest.raises(MemoryError):
        block(1 << 60)
    assert result["memory"] == []


@c_engine_only
def test_a_block_is_named_after_the_programs_line_and_not_numpys():
    with recorded(memory=True) as result:
        line = next_line()
        np.ones(MIB)
    assert at_peak(result)[f"{HERE}:{line}"] >= 8 * MIB
    assert len(at_peak(result)) == 1


@c_engine_only
@pytest.mark.parametrize(
    ("file", "shown"),
    [
        ("/env/lib/site-packages/one/core.py", "one/core.py"),
        ("/usr/lib/dist-packages/two/deep/core.py", "two/deep/core.py"),
        ("/a/dist-packages/b/site-packages/c/dist-packages/three/core.py", "three/core.py"),
        ("/home/my-site-packages/core.py", "core.py"),
    ],
)
def test_a_line_of_an_installed_library_is_shown_with_its_package(file, shown):
    code = compile("with kprof.kernel('k'): np.ones(MIB)", file, "exec")
    with recorded(memory=True) as result:
        exec(code)
    assert list(at_peak(result)) == [f"{shown}:1"]
    assert f"\n  {shown}:1\n" in str(result.trace.summary())


@c_engine_only
def test_statements_compiled_one_by_one_as_in_a_notebook_each_get_their_own_line():
    cell = ast.parse("\n".join(f"np.empty({line})" for line in range(1, 9)))
    with recorded(memory=True) as result:
        for statement in cell.body:
            exec(compile(ast.Module([statement], []), "cell.py", "exec"))
    sites = {site["name"]: site["bytes"] for site in host(result)["sites"]}
    assert sites == {f"cell.py:{line}": 8 * line for line in range(1, 9)}


@c_engine_only
def test_a_recording_starts_while_another_thread_walks_the_loaded_libraries(script, python):
    name = script("""
        import ctypes, faulthandler, threading, time, numpy, kprof

        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
        def visit(*_):  # under the loader's lock, as threadpoolctl does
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
def test_no_python_code_runs_inside_an_allocator_when_asyncio_is_patched(monkeypatch):
    calls, running_loop = [], asyncio._get_running_loop
    monkeypatch.setattr(asyncio, "_get_running_loop", lambda: calls.append(1) or running_loop())
    with recorded(memory=True) as result:
        calls.clear()
        contextvars.copy_context().run(block, 10)
        assert calls == []
    assert figures(result) == (10, 0, 10, 1)


@c_engine_only
def test_a_thread_from_before_the_recording_is_charged_for_its_own():
    go = threading.Event()

    def work():
        go.wait()
        with kprof.region("worker"):
            block(700)
        block(50)

    (thread := threading.Thread(target=work)).start()
    with recorded(memory=True) as result, kprof.region("main"):
        go.set()
        thread.join()
    assert (charged(result), figures(result)[2]) == ({"main": 0, "worker": 700}, 750)


@c_engine_only
def test_each_task_is_charged_for_what_it_allocates_after_an_await():
    async def task(size):
        with kprof.region(str(size)):
            for _ in range(3):
                await asyncio.sleep(0)
                block(size)

    async def main():
        await asyncio.gather(task(100), task(2000))

    with recorded(memory=True) as result, kprof.region("main"):
        asyncio.run(main())
    assert charged(result) == {"main": 0, "100": 300, "2000": 6000}


@pytest.fixture
def own_handler():
    """Run a function under a NumPy handler of the program's own. Its blocks' sizes are listed."""
    pointer, size, api, sizes = ctypes.c_void_p, ctypes.c_size_t, ctypes.pythonapi, []
    libc = ctypes.CDLL(None)
    malloc = ctypes.CFUNCTYPE(pointer, size)(("malloc", libc))
    free = ctypes.CFUNCTYPE(None, pointer)(("free", libc))
    allocate, release = ctypes.CFUNCTYPE(*[pointer] * 2, size), ctypes.CFUNCTYPE(None, *[size] * 3)

    class Handler(ctypes.Structure):
        _fields_ = (
            *(("name", ctypes.c_char * 127), ("version", ctypes.c_uint8), ("context", pointer)),
            *(("malloc", allocate), ("calloc", pointer), ("realloc", pointer), ("free", release)),
        )

    handler = Handler(b"mine", 1)
    handler.malloc = allocate(lambda _, count: sizes.append(count) or malloc(count))
    handler.free = release(lambda _, address, count: free(address))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[pointer] * 3)(("PyCapsule_New", api))
    read = ctypes.PYFUNCTYPE(ctypes.POINTER(pointer), ctypes.py_object, pointer)
    core = np._core if np.__version__ >= "2" else np.core
    table = read(("PyCapsule_GetPointer", api))(core.multiarray._ARRAY_API, None)
    name, context = ctypes.create_string_buffer(b"mem_handler"), contextvars.copy_context()
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(table[304])
    context.run(set_handler, new(ctypes.addressof(handler), name, None))
    yield context.run, sizes


@c_engine_only
def test_a_programs_own_handler_still_serves_and_is_recorded(own_handler):
    run, sizes = own_handler
    with recorded(memory=True) as result:
        run(block, 3000)
    assert (sizes, figures(result)) == ([3000], (3000, 0, 3000, 1))


@c_engine_only
def test_tracemalloc_and_the_collector_work_as_before():
    tracemalloc.start()
    try:
        with recorded(memory=True) as result:
            array = block(4 * MIB)
            assert tracemalloc.get_traced_memory()[0] > array.nbytes and gc.isenabled()
            del array
            assert tracemalloc.get_traced_memory()[0] < 4 * MIB
    finally:
        tracemalloc.stop()
    assert figures(result) == (4 * MIB, 0, 4 * MIB, 1)


@c_engine_only
def test_a_pause_hides_new_blocks_but_not_the_end_of_old_ones():
    with recorded(memory=True) as result:
        seen = block(10)
        kprof.pause()
        hidden = block(2000)
        del seen
        kprof.resume()
        del hidden
    assert figures(result) == (10, 0, 10, 1)


@c_engine_only
def test_nested_recordings_get_only_what_they_asked_for_and_saw_begin():
    with recorded(memory=True) as outer, recorded() as plain, kprof.region("r"):
        first = block(100)
        with recorded(memory=True) as inner:
            second = block(20)
            del first
        del second
    assert (figures(outer), figures(inner)) == ((120, 0, 120, 2), (20, 20, 20, 1))
    assert (plain["memory"], charged(plain)) == ([], {"r": None})


@c_engine_only
def test_an_array_outlives_its_recording_and_is_a_stranger_to_the_next():
    with recorded(memory=True):
        array = np.arange(1000)
    array.resize(2000, refcheck=False)
    with recorded(memory=True) as later:
        assert array.tolist() == [*range(1000), *[0] * 1000]
        del array
    assert list(later.trace.events()) == []


@c_engine_only
def test_recordings_start_and_stop_while_threads_allocate():
    stop = threading.Event()

    def work():
        while not stop.is_set():
            np.sort(np.zeros(5000))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10):
            with recorded(memory=True) as result:
                block(10)
            assert result["complete"] and 0 <= figures(result)[1] <= figures(result)[0] < MIB
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@c_engine_only
def test_many_live_blocks_are_each_found_again():
    order = np.random.default_rng(0).permutation(20_000).tolist()
    with recorded(memory=True) as result:
        arrays = [block(1 + size % 50) for size in range(20_000)]
        for index in order[:-1]:
            arrays[index] = None
    assert figures(result) == (510_000, arrays[order[-1]].nbytes, 510_000, 20_000)


@c_engine_only
def test_listeners_and_replay_get_the_same_events(heard):
    with recorded(memory=True) as result, kprof.region("r"):
        line = next_line()
        array = np.empty(10)
        address = kprof.label(array, "u\ud800").ctypes.data
        del array
    assert heard == [
        ev.PushRegionEvent("r"),
        ev.AllocateDataEvent(ev.AllocDescriptor("Host", f"{HERE}:{line}", address, 80)),
        ev.DeallocateDataEvent(ev.AllocDescriptor("Host", "u\ud800", address, 80)),
        ev.PopRegionEvent(),
    ]
    assert list(map(attrs.astuple, result.trace.events())) == list(map(attrs.astuple, heard))


@c_engine_only
def test_what_a_listener_allocates_is_recorded_but_not_delivered():
    sizes = []

    def listener(event):
        sizes.append(event.alloc.size)
        block(7)

    with kprof.register(listener, ev.DataEvent), recorded(memory=True) as result:
        block(100)
        kprof.mark("delivers")
    assert (sizes, figures(result)[2]) == ([100, 100], 114)


@c_engine_only
def test_a_full_queue_loses_whole_pairs_and_only_for_those_who_listen_to_blocks(capsys):
    with kprof.register(lambda _: None, ev.ProfileEvent), kprof.record(memory=True, auto=False):
        for _ in range(120_000):
            block(1)
    assert capsys.readouterr().err == ""
    made, freed = [], []
    listener = kprof.EventSet(allocate_data=made.append, deallocate_data=freed.append)
    with kprof.register(listener), kprof.record(memory=True, auto=False):
        for _ in range(120_000):
            block(1)
    assert len(made) == len(freed) < 120_000
    assert f"missed {2 * (120_000 - len(made)):,} events" in capsys.readouterr().err


def test_a_view_is_counted_once():
    view_class = kprof.View
    with recorded(memory=True) as result:
        view_class("x", 1000)
    assert (figures(result), at_peak(result)) == ((8000, 0, 8000, 1), {"x": 8000})


@c_engine_only
def test_a_numpy_that_reports_no_blocks_is_announced(monkeypatch, capsys):
    monkeypatch.setattr(engine, "heard_numpy", lambda: False)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # which notes that it has been said
    with recorded(memory=True):
        pass
    assert "NumPy's arrays are not recorded" in capsys.readouterr().err


@c_engine_only
def test_a_summary_taken_midway_does_not_record_itself():
    with kprof.record(memory=True, auto=False) as recording:
        block(10)
        str(recording.summary())
    assert figures(Result(recording)) == (10, 0, 10, 1)


@c_engine_only
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[10::2].reshape(5, -1).T,
        lambda a: np.lib.stride_tricks.sliding_window_view(a[3:], 4),
        lambda a: np.frombuffer(memoryview(a)[8:], np.uint8),
        lambda a: np.ma.MaskedArray(a)[5:],
    ],
)
def test_a_view_names_its_base(view):
    with recorded(memory=True) as result:
        part = view(np.empty(100))
        assert kprof.label(part, "u") is part
    assert at_peak(result)["u"] == 800


def test_a_label_is_harmless_on_what_was_never_seen():
    array = np.empty(3)
    assert kprof.label(array, "u") is array
    with recorded(memory=True) as result:
        kprof.label(array, "u")
        kprof.label(np.frombuffer(b"12345678"), "v")
    assert (result["memory"], result["complete"]) == ([], True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([1], "u"), "needs a NumPy array, not a list"),
        (("u", np.empty(1)), "put the array first"),
        ((np.empty(1), 3), "needs a str for a name"),
    ],
)
def test_a_label_refuses_what_is_no_array_or_no_name(arguments, words):
    with pytest.raises(TypeError, match=words):
        kprof.label(*arguments)


@c_engine_only
def test_the_command_follows_workers_and_arrays_survive_finalisation(script, cli):
    name = script("""
        import multiprocessing, sys
        assert not {"numpy", "numba"} & set(sys.modules) or __name__ != "__main__"
        import numpy as np, kprof

        def work(size):
            global kept
            del kept  # if forked, the parent's; if spawned, multiprocessing has it too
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
    assert (figures(result), charged(result)) == ((38_000, 68_000, 70_100, 5), {"work": 2100})
    assert "30.0 kB at the peak: script.py:15" in done.stderr
    assert "Allocated in" in done.stderr and "script.py:9 (2.10 kB)" in done.stderr


def test_the_variable_turns_it_on_and_the_python_engine_says_what_it_cannot_do(python):
    code = "import kprof, numpy\nwith kprof.region('r'): numpy.empty(5)"
    os.environ.pop("_KPROF_MEMORY_ANNOUNCED", None)  # by an earlier test in this process
    done = python("-c", code, env={"KPROF_OUTPUT": "t", "KPROF_MEMORY": "1"})
    if engine.NAME == "c":
        assert (done.stderr, charged(Result("t"))) == ("", {"r": 40})
    else:
        assert done.stderr.count("arrays are not recorded, as that needs the C engine") == 1
        assert charged(Result("t")) == {"r": None}

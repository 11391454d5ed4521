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
from support.array_helpers import at_peak, bytes_by_row, host_memory, totals
from support.helpers import Result, c_engine_only, kinds, next_line, recorded

MIB = 1 << 20
SET_HANDLER_INDEX = 304  # of PyDataMem_SetHandler, in NumPy's table of C functions
HERE = os.path.basename(__file__)


def block(size):
    """Allocate `size` bytes."""
    return np.empty(size, np.uint8)


@c_engine_only
def test_each_space_has_its_own_peak():
    with recorded(memory=True) as result:
        with kprof.region("set up"):
            a = kprof.label(block(8 * MIB), "a")
        b = kprof.label(block(4 * MIB), "b")
        del a
        with kprof.region("solve"), kprof.kernel("step"):
            c = block(2 * MIB)
        detailed_events.emit_allocation(ev.AllocDescriptor("Cuda", "d", b.ctypes.data, 16 * MIB))
    assert [memory["peak_bytes"] for memory in result["memory"]] == [16 * MIB, 12 * MIB]
    assert totals(result) == (12 * MIB, b.nbytes + c.nbytes, 14 * MIB, 3)
    assert host_memory(result)["at_peak"] == [
        {"name": "a", "region": "set up", "bytes": 8 * MIB},
        {"name": "b", "region": "", "bytes": 4 * MIB},
    ]
    assert bytes_by_row(result) == {"set up": 8 * MIB, "solve": 0, "step": 2 * MIB}


@c_engine_only
def test_a_block_from_before_the_recording_is_not_confused_with_a_new_one_at_its_address():
    old = block(1000)  # small, so that NumPy's own cache hands it out again
    address = old.ctypes.data
    with recorded(memory=True) as result:
        del old
        new = block(1000)
    assert new.ctypes.data == address
    assert totals(result) == (1000, 1000, 1000, 1)
    assert kinds(result.trace.events()) == ["AllocateData"]


@c_engine_only
@pytest.mark.parametrize("make", [np.empty, np.zeros])
@pytest.mark.parametrize("size", [1, 1023, 1024, 5 * MIB + 1])
def test_sizes_are_exact_in_and_out_of_the_small_block_cache(make, size):
    with recorded(memory=True) as result:
        for _ in range(3):
            make(size, np.uint8)
    assert totals(result) == (size, 0, 3 * size, 3)


@c_engine_only
@pytest.mark.parametrize("size", [4000, 5 * MIB])
def test_a_resized_array_ends_one_block_and_starts_another(size):
    with recorded(memory=True) as result:
        array = block(5000)
        array.resize(size, refcheck=False)
    assert totals(result) == (max(size, 5000), size, 5000 + size, 2)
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
    assert f"at the peak: {shown}:1, from k\n" in str(result.trace.summary())


@c_engine_only
def test_statements_compiled_one_by_one_as_in_a_notebook_each_get_their_own_line():
    cell = ast.parse("\n".join(f"np.empty({line})" for line in range(1, 9)))
    with recorded(memory=True) as result:
        for statement in cell.body:
            exec(compile(ast.Module([statement], []), "cell.py", "exec"))
    sites = {site["name"]: site["bytes"] for site in host_memory(result)["sites"]}
    assert sites == {f"cell.py:{line}": 8 * line for line in range(1, 9)}


@c_engine_only
def test_no_python_code_runs_inside_an_allocator_when_asyncio_is_patched(monkeypatch):
    calls = []
    running_loop = asyncio._get_running_loop

    def patched():
        calls.append(1)
        return running_loop()

    monkeypatch.setattr(asyncio, "_get_running_loop", patched)
    with recorded(memory=True) as result:
        calls.clear()
        contextvars.copy_context().run(block, 10)
        assert calls == []
    assert totals(result) == (10, 0, 10, 1)


@c_engine_only
def test_a_thread_from_before_the_recording_is_charged_for_its_own_allocations():
    go = threading.Event()

    def work():
        go.wait()
        with kprof.region("worker"):
            block(700)
        block(50)

    thread = threading.Thread(target=work)
    thread.start()
    with recorded(memory=True) as result, kprof.region("main"):
        go.set()
        thread.join()
    assert (bytes_by_row(result), totals(result)[2]) == ({"main": 0, "worker": 700}, 750)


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
    assert bytes_by_row(result) == {"main": 0, "100": 300, "2000": 6000}


@pytest.fixture
def custom_allocator():
    """Return a function that calls another under a custom allocator, and the sizes requested."""
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    api = ctypes.pythonapi
    sizes = []
    libc = ctypes.CDLL(None)
    malloc = ctypes.CFUNCTYPE(pointer, size)(("malloc", libc))
    free = ctypes.CFUNCTYPE(None, pointer)(("free", libc))
    malloc_type = ctypes.CFUNCTYPE(pointer, pointer, size)
    free_type = ctypes.CFUNCTYPE(None, size, size, size)

    class Handler(ctypes.Structure):  # NumPy's PyDataMem_Handler
        _fields_ = (
            ("name", ctypes.c_char * 127),
            ("version", ctypes.c_uint8),
            ("context", pointer),
            ("malloc", malloc_type),
            ("calloc", pointer),
            ("realloc", pointer),
            ("free", free_type),
        )

    def allocate(_, count):
        sizes.append(count)
        return malloc(count)

    handler = Handler(b"mine", 1)
    handler.malloc = malloc_type(allocate)
    handler.free = free_type(lambda _, address, count: free(address))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[pointer] * 3)(("PyCapsule_New", api))
    get_pointer_type = ctypes.PYFUNCTYPE(ctypes.POINTER(pointer), ctypes.py_object, pointer)
    core = np._core if np.__version__ >= "2" else np.core
    table = get_pointer_type(("PyCapsule_GetPointer", api))(core.multiarray._ARRAY_API, None)
    name = ctypes.create_string_buffer(b"mem_handler")
    context = contextvars.copy_context()
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(table[SET_HANDLER_INDEX])
    context.run(set_handler, new_capsule(ctypes.addressof(handler), name, None))
    yield context.run, sizes


@c_engine_only
def test_a_custom_allocator_is_still_used_and_is_recorded(custom_allocator):
    run, sizes = custom_allocator
    with recorded(memory=True) as result:
        run(block, 3000)
    assert (sizes, totals(result)) == ([3000], (3000, 0, 3000, 1))


@c_engine_only
def test_tracemalloc_and_the_garbage_collector_work_as_before():
    tracemalloc.start()
    try:
        with recorded(memory=True) as result:
            array = block(4 * MIB)
            assert tracemalloc.get_traced_memory()[0] > array.nbytes and gc.isenabled()
            del array
            assert tracemalloc.get_traced_memory()[0] < 4 * MIB
    finally:
        tracemalloc.stop()
    assert totals(result) == (4 * MIB, 0, 4 * MIB, 1)


@c_engine_only
def test_a_pause_hides_new_blocks_but_not_the_release_of_old_ones():
    with recorded(memory=True) as result:
        seen = block(10)
        kprof.pause()
        hidden = block(2000)
        del seen
        kprof.resume()
        del hidden
    assert totals(result) == (10, 0, 10, 1)


@c_engine_only
def test_nested_recordings_get_only_blocks_that_they_asked_for_and_saw_allocated():
    with recorded(memory=True) as outer, recorded() as plain, kprof.region("r"):
        first = block(100)
        with recorded(memory=True) as inner:
            second = block(20)
            del first
        del second
    assert (totals(outer), totals(inner)) == ((120, 0, 120, 2), (20, 20, 20, 1))
    assert (plain["memory"], bytes_by_row(plain)) == ([], {"r": None})


@c_engine_only
def test_an_array_outlives_its_recording_and_is_ignored_by_the_next():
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
            assert result["complete"] and 0 <= totals(result)[1] <= totals(result)[0] < MIB
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@c_engine_only
def test_many_live_blocks_are_each_matched_with_their_release():
    order = np.random.default_rng(0).permutation(20_000).tolist()
    with recorded(memory=True) as result:
        arrays = [block(1 + size % 50) for size in range(20_000)]
        for index in order[:-1]:
            arrays[index] = None
    assert totals(result) == (510_000, arrays[order[-1]].nbytes, 510_000, 20_000)


@c_engine_only
def test_listeners_and_replay_get_the_same_events(received):
    with recorded(memory=True) as result, kprof.region("r"):
        line = next_line()
        array = np.empty(10)
        address = kprof.label(array, "u\ud800").ctypes.data
        del array
    assert received == [
        ev.PushRegionEvent("r"),
        ev.AllocateDataEvent(ev.AllocDescriptor("Host", f"{HERE}:{line}", address, 80)),
        ev.DeallocateDataEvent(ev.AllocDescriptor("Host", "u\ud800", address, 80)),
        ev.PopRegionEvent(),
    ]
    assert list(map(attrs.astuple, result.trace.events())) == list(map(attrs.astuple, received))


@c_engine_only
def test_what_a_listener_allocates_is_recorded_but_not_delivered():
    sizes = []

    def listener(event):
        sizes.append(event.alloc.size)
        block(7)

    with kprof.register(listener, ev.DataEvent), recorded(memory=True) as result:
        block(100)
        kprof.mark("delivers")
    assert (sizes, totals(result)[2]) == ([100, 100], 114)


@c_engine_only
def test_a_full_queue_drops_whole_pairs_and_affects_only_listeners_to_allocations(capsys):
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
    assert (totals(result), at_peak(result)) == ((8000, 0, 8000, 1), {"x": 8000})


@c_engine_only
def test_a_numpy_that_reports_no_blocks_is_announced(monkeypatch, capsys):
    monkeypatch.setattr(engine, "numpy_has_reported", lambda: False)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # kprof marks the notice as shown there
    with recorded(memory=True):
        pass
    assert "NumPy's arrays are not recorded" in capsys.readouterr().err


@c_engine_only
def test_a_summary_taken_midway_does_not_record_itself():
    with kprof.record(memory=True, auto=False) as recording:
        block(10)
        str(recording.summary())
    assert totals(Result(recording)) == (10, 0, 10, 1)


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
def test_labelling_a_view_names_its_base(view):
    with recorded(memory=True) as result:
        viewed = view(np.empty(100))
        assert kprof.label(viewed, "u") is viewed
    assert at_peak(result)["u"] == 800


def test_a_label_is_harmless_on_an_array_that_was_not_recorded():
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
def test_a_label_needs_an_array_and_a_string(arguments, words):
    with pytest.raises(TypeError, match=words):
        kprof.label(*arguments)

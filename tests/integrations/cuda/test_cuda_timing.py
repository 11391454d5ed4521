"""Device times, measured through numba.cuda's real host code on the stub driver."""

import ctypes
import gc
import logging
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import kprof
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.events import BeginFenceEvent, DeviceTimeEvent, device_id
from kprof.integrations.cuda import (
    collect,
    event_pairs,
    hooks_suppressed,
    stream_dev_id,
    timed_on_device,
    waits,
)
from kprof.tracefile import layout as fmt
from support.cuda_helpers import SCALE, SPIN, prepared_gpu, profiled, quiet_numba, rows_of_kind
from support.cuda_stub.machine import ILLEGAL_ADDRESS
from support.helpers import MS, kinds

pytestmark = [pytest.mark.cuda, quiet_numba]
SECOND = 1000 * MS


@pytest.fixture
def gpu(stub):
    return prepared_gpu(stub)


def launching(name, stream=0):
    return detailed_events.launching(engine.Span(fmt.FOR, name, stream_dev_id(stream), "", 0))


def reported_intervals(result):
    """Return the start and end of each piece of device work, as kprof reported them."""
    return [(event.start_ns, event.start_ns + event.device_ns) for event in result.times]


def true_intervals(stub):
    """Return the start and end of each kernel, as the stub ran them."""
    return [(work.start, work.end) for work in stub.kernels]


def test_two_events_are_recorded_directly_around_a_launch(gpu):
    with profiled():
        gpu.scale[1, 128](np.ones(128), 2.0)
        calls = [name.removesuffix("Ex") for name in gpu.stub.calls]
    index = calls.index("cuLaunchKernel")
    assert calls[index - 1 : index + 2] == ["cuEventRecord", "cuLaunchKernel", "cuEventRecord"]


def test_the_device_does_the_same_work_at_the_same_times_with_and_without_kprof(gpu):
    streams = [0, gpu.cuda.stream(), gpu.cuda.stream()]

    def program():
        gpu.stub.work.clear()
        gpu.stub.calls.clear()
        begin, host = gpu.stub.now, np.zeros(128)
        for step in range(60):
            stream = streams[step % 2 + 1 if step % 20 else 0]
            gpu.spin[1, 1, stream](90 * MS, gpu.x)
            gpu.x.copy_to_host(host, stream)
            gpu.stub.advance(40 * MS)
        gpu.cuda.synchronize()
        work = [(w.kind, w.stream, w.start - begin, w.end - begin) for w in gpu.stub.work]
        return work, gpu.stub.waits

    plain = program()
    with profiled() as result:
        assert program() == plain
    assert len(result.times) == 120


@pytest.mark.parametrize("default", [False, True])
def test_start_times_on_a_busy_stream_are_accurate_at_first_and_hours_later(gpu, default):
    stream = 0 if default else gpu.cuda.stream()
    gpu.stub.advance(2 * SECOND)  # long enough that a new anchor event is needed
    gpu.spin[1, 1, stream](3 * SECOND, gpu.x)
    gpu.stub.work.clear()
    with profiled() as result:
        for _ in range(4):
            gpu.spin[1, 1, stream](MS + 1234, gpu.x)
            gpu.spin[1, 1, stream](MS, gpu.x)
            gpu.stub.advance(3600 * SECOND)
    assert np.abs(np.subtract(reported_intervals(result), true_intervals(gpu.stub))).max() < 500


def test_an_anchor_that_the_device_reaches_late_is_corrected_by_an_idle_stream(gpu):
    idle, busy = gpu.cuda.stream(), gpu.cuda.stream()
    with profiled():
        gpu.spin[1, 1](MS, gpu.x)
    gpu.stub.advance(2 * SECOND)
    for stream in gpu.stub.streams.values():
        # Delay kprof's stream, as can happen when streams share a hardware queue.
        if not stream.blocking:
            stream.free_at = gpu.stub.now + 10 * MS
    gpu.spin[1, 1, busy](50 * MS, gpu.x)
    gpu.stub.work.clear()
    with profiled() as result:
        gpu.spin[1, 1, idle](MS, gpu.x)
        gpu.spin[1, 1, busy](MS, gpu.x)
    assert np.abs(np.subtract(reported_intervals(result), true_intervals(gpu.stub))).max() < 500


@pytest.mark.parametrize("drift", [-1e-4, 1e-4])
def test_drift_between_the_clocks_does_not_build_up(gpu, drift):
    gpu.stub.drift = drift
    with profiled() as result:
        for _ in range(200):
            gpu.spin[1, 1](10 * MS, gpu.x)
            gpu.spin[1, 1](10 * MS, gpu.x)
            gpu.stub.advance(300 * MS)
    # The drift adds up to 6 ms if it is not corrected.
    assert np.abs(np.subtract(reported_intervals(result), true_intervals(gpu.stub))).max() < 150_000


def test_a_slow_stream_does_not_hold_back_the_times_of_another(gpu, received):
    slow, fast = gpu.cuda.stream(), gpu.cuda.stream()
    with profiled():
        gpu.spin[1, 1, slow](SECOND, gpu.x)
        gpu.spin[1, 1, fast](MS, gpu.x)
        fast.synchronize()
        assert [e.device_ns for e in received if isinstance(e, DeviceTimeEvent)] == [MS]


def test_reading_too_early_neither_waits_nor_makes_numba_log_an_error(gpu, caplog):
    with profiled(), caplog.at_level(logging.ERROR, "numba.cuda.cudadrv.driver"):
        gpu.spin[1, 1](SECOND, gpu.x)
        before = gpu.stub.now
        collect()
        assert "cuEventQuery" in gpu.stub.calls
        assert (gpu.stub.now, gpu.stub.waits, caplog.records) == (before, [], [])


def test_events_are_reused_and_finally_destroyed(gpu):
    with profiled() as result:
        for _ in range(500):
            gpu.spin[1, 1](1000, gpu.x)
    assert len(result.times) == 500
    assert gpu.stub.calls.count("cuEventCreate") < 140
    assert gpu.stub.calls.count("cuEventDestroy") >= gpu.stub.calls.count("cuEventCreate") - 1


def test_launches_beyond_the_limit_are_untimed_and_the_row_shows_it(gpu, monkeypatch, capsys):
    monkeypatch.setattr(event_pairs, "MAX_PENDING", 10)
    with profiled() as result:
        for _ in range(25):
            gpu.spin[1, 1](MS, gpu.x)
    row = result.row(SPIN)
    assert (row["calls"], row["device_calls"], row["device_ns"]) == (25, 10, 10 * MS)
    assert capsys.readouterr().err.count("more than 10 kernels") == 1


def test_the_end_of_a_recording_waits_for_pending_times_with_no_fence(gpu):
    with profiled() as result:
        gpu.spin[1, 1](2 * SECOND, gpu.x)
    assert result.row(SPIN)["device_ns"] == 2 * SECOND
    assert gpu.stub.waits == rows_of_kind(result, "fence") == []


# With another thread holding the GIL, each driver call can be slow.
@pytest.mark.parametrize("query_ns", [0, 20 * MS])
def test_a_kernel_that_never_ends_costs_one_bounded_wait_and_a_notice(gpu, query_ns, capsys):
    begin = gpu.stub.now
    gpu.stub.before["cuEventQuery"] = lambda: gpu.stub.advance(query_ns)
    with profiled() as result:
        gpu.spin[1, 1](MS, gpu.x)
        gpu.spin[1, 1](10**15, gpu.x)
    row = result.row(SPIN)
    assert (row["calls"], row["device_calls"], row["device_ns"]) == (2, 1, MS)
    assert 5 * SECOND <= gpu.stub.now - begin < 6 * SECOND
    assert capsys.readouterr().err.count("still queued") == 1


def test_without_a_recording_a_listener_gets_the_last_device_time_before_it_is_removed(gpu):
    events, kernel = [], kprof.kernel("late")(gpu.spin)
    with kprof.register(events.append):
        kernel[1, 1](7 * MS, gpu.x)
    assert kinds(events) == ["BeginParallelFor", "EndParallelFor", "DeviceTime"]
    assert (events[2].name, events[2].device_ns) == ("late", 7 * MS)


def test_device_times_are_delivered_even_if_a_listener_waits_for_the_gpu(gpu):
    waiter = kprof.EventSet(end_parallel_for=lambda event: gpu.cuda.synchronize())
    with profiled() as result, kprof.register(waiter):
        for _ in range(3):
            gpu.spin[1, 1](MS, gpu.x)
    assert len(result.times) == 3


def test_a_new_stream_with_an_old_handle_has_a_new_id(gpu):
    gc.collect()
    gpu.cuda.current_context().deallocations.clear()
    stream = gpu.cuda.stream()
    handle, old_id = int(stream), stream_dev_id(stream)
    del stream
    gpu.cuda.current_context().deallocations.clear()
    stream = gpu.cuda.stream()
    assert int(stream) == handle and stream_dev_id(stream) != old_id
    assert stream_dev_id(gpu.cuda.external_stream(handle)) == stream_dev_id(stream)


def test_every_spelling_of_the_default_stream_is_instance_one(gpu):
    spellings = (0, None, gpu.cuda.default_stream(), gpu.cuda.legacy_default_stream())
    assert {stream_dev_id(stream, 1) for stream in spellings} == {device_id("Cuda", 1, 1)}
    per_thread = gpu.cuda.per_thread_default_stream()
    ids = [stream_dev_id(per_thread)]
    thread = threading.Thread(target=lambda: ids.append(stream_dev_id(per_thread)))
    thread.start()
    thread.join()
    assert len({*ids, stream_dev_id(0)}) == 3


@pytest.mark.parametrize("forced", [False, True])
def test_a_graph_capture_gets_none_of_kprofs_events_and_is_not_broken(
    gpu, forced, monkeypatch, capsys
):
    monkeypatch.setattr(waits, "FENCE_AFTER_EACH_LAUNCH", forced)
    captured, other = gpu.cuda.stream(), gpu.cuda.stream()
    with profiled() as result:
        gpu.spin[1, 1, other](MS, gpu.x)
        with gpu.stub.capturing(captured) as capture:
            gpu.stub.advance(2 * SECOND)
            gpu.scale[1, 128, captured](gpu.x, 2.0)
            gpu.spin[1, 1, other](MS, gpu.x)
            collect()
    assert (len(capture.nodes), capture.events, capture.invalidated) == (1, 0, False)
    assert (result.row(SCALE)["calls"], result.row(SCALE)["device_ns"]) == (1, None)
    assert result.row(SPIN)["device_calls"] == 2
    assert "unrecorded-graph" in result.codes
    assert (gpu.stub.thread.capture_mode, capsys.readouterr().err) == (0, "")


def test_a_stream_keeps_its_id_through_a_capture_without_the_driver_being_asked(gpu):
    used, fresh = gpu.cuda.stream(), gpu.cuda.stream()
    before = stream_dev_id(used)
    with profiled(), gpu.stub.capturing(used), gpu.stub.capturing(fresh):
        gpu.stub.calls.clear()
        gpu.scale[1, 128, used](gpu.x, 2.0)
        gpu.x.copy_to_device(gpu.x, stream=used)
        during = [stream_dev_id(used), stream_dev_id(fresh)]
        assert "cuStreamGetId" not in gpu.stub.calls
    assert during == [before, stream_dev_id(fresh)] and during[0] != during[1]


def test_a_fence_during_a_capture_does_not_wait_and_says_so(gpu, capsys):
    stream = gpu.cuda.stream()
    with gpu.stub.capturing(stream):
        kprof.fence()
        kprof.fence()
    captured_waits = len(gpu.stub.waits)
    kprof.fence()
    assert 2 * (len(gpu.stub.waits) - captured_waits - 1) == captured_waits  # of other devices
    assert capsys.readouterr().err.count("would have invalidated a CUDA graph capture") == 1


def test_only_a_recording_with_captured_work_reports_a_graph(gpu):
    stream = gpu.cuda.stream()
    for captured in (True, False, True):
        with profiled() as result, gpu.stub.capturing(stream if captured else gpu.cuda.stream()):
            gpu.scale[1, 128, stream](gpu.x, 2.0)
        assert ("unrecorded-graph" in result.codes) == captured


@pytest.fixture
def non_blocking(gpu):
    """The handle of a non-blocking stream, as other libraries make."""
    handle = ctypes.c_uint64()
    gpu.stub.call("cuStreamCreate", [ctypes.addressof(handle), 1])
    yield handle.value
    gpu.stub.call("cuStreamDestroy", [handle.value])


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_fence_spares_a_capture_of_another_librarys_current_stream(
    gpu, non_blocking, library, monkeypatch
):
    stream = SimpleNamespace(cuda_stream=non_blocking, ptr=non_blocking)
    stand_in = SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda: stream,
        get_current_stream=lambda: stream,
    )
    for name in (library, f"{library}.cuda"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    with gpu.stub.capturing(non_blocking) as capture:
        kprof.fence()
    assert (capture.invalidated, gpu.stub.waits) == (False, [])
    kprof.fence()
    assert "cuCtxSynchronize" in gpu.stub.waits


def test_a_fence_says_when_it_has_invalidated_a_capture(gpu, non_blocking, capsys):
    with gpu.stub.capturing(non_blocking):
        kprof.fence()
    assert gpu.stub.misuse.pop() == "cuCtxSynchronize broke a capture"
    assert "could not detect, and has invalidated it" in capsys.readouterr().err


@pytest.mark.parametrize(
    "function",
    [
        *("cuEventCreate", "cuEventRecord", "cuEventQuery", "cuEventElapsedTime"),
        *("cuCtxPushCurrent", "cuCtxGetId", "cuStreamIsCapturing"),
    ],
)
def test_an_error_in_kprofs_own_call_loses_the_device_time_with_one_notice(gpu, function, capsys):
    with profiled() as result:
        gpu.stub.failing[function] = ILLEGAL_ADDRESS
        for _ in range(3):
            gpu.spin[1, 1](MS, gpu.x)
        gpu.cuda.synchronize()
        gpu.stub.failing.clear()
        gpu.scale[1, 128](gpu.x, 2.0)
    assert (result.row(SPIN)["calls"], result.row(SPIN)["device_ns"]) == (3, None)
    assert result.row(SCALE)["device_ns"] == 100_000
    assert len(gpu.stub.kernels) == 4
    assert capsys.readouterr().err.count(f"{function} returned CUDA error 700") == 1


def test_a_faulted_kernel_reaches_the_program_at_its_own_wait_and_not_before(gpu, capsys):
    with profiled() as result:
        gpu.spin[1, 1](MS, gpu.x)
        gpu.stub.failing = dict.fromkeys(["cuEventQuery", "cuCtxSynchronize"], ILLEGAL_ADDRESS)
        collect()
        kprof.fence()
        with pytest.raises(Exception, match="cuCtxSynchronize"):
            gpu.cuda.synchronize()
    assert result.row(SPIN)["device_ns"] is None and result.codes == []
    assert "could not wait for the GPU" in capsys.readouterr().err


def test_a_refused_launch_raises_as_it_would_and_has_no_device_time(gpu, capsys):
    with pytest.raises(Exception) as plain:
        gpu.spin[1, 2048](MS, gpu.x)
    with profiled() as result, pytest.raises(plain.type) as recorded_error:
        gpu.spin[1, 2048](MS, gpu.x)
    assert str(recorded_error.value) == str(plain.value)
    assert (result.row(SPIN)["calls"], result.row(SPIN)["device_ns"]) == (1, None)
    assert capsys.readouterr().err == ""


def test_threads_that_share_a_stream_do_not_get_each_others_time(gpu, monkeypatch):
    # Never time out, even on a busy machine.
    monkeypatch.setattr(event_pairs, "_LOCK_TIMEOUT_S", 60)

    def work(ns):
        for _ in range(100):
            gpu.spin[1, 1](ns, gpu.x)

    threads = [threading.Thread(target=work, args=(n * MS,)) for n in (1, 2, 4, 8)]
    with profiled() as result:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        kprof.fence()
    assert sorted(t.device_ns / MS for t in result.times) == sorted([1, 2, 4, 8] * 100)


def test_a_launch_never_waits_for_another_threads_copy_and_neither_gets_a_false_time(gpu, capsys):
    def launch_meanwhile():
        thread = threading.Thread(target=gpu.spin[1, 1], args=(MS, gpu.x))
        thread.start()
        thread.join()

    gpu.stub.before["cuMemcpyDtoH"] = launch_meanwhile
    with profiled() as result:
        gpu.x.copy_to_host()
    assert [(row["calls"], row["device_ns"]) for row in result["rows"]] == [(1, None)] * 2
    assert "another thread" in capsys.readouterr().err


def test_each_device_has_its_own_ids_times_and_fence(gpu):
    def on_second_device():
        gpu.cuda.select_device(1)
        gpu.spin[1, 1](30 * MS, gpu.cuda.device_array(1))

    with profiled() as result:
        gpu.spin[1, 1](MS, gpu.x)
        thread = threading.Thread(target=on_second_device)
        thread.start()
        thread.join()
        kprof.fence("all")
        assert gpu.stub.now == gpu.stub.kernels[1].end
    assert [(t.dev_id, t.device_ns) for t in result.times] == [
        (device_id("Cuda", 0), MS),
        (device_id("Cuda", 1), 30 * MS),
    ]
    assert [(e.name, e.dev_id) for e in result.events if isinstance(e, BeginFenceEvent)] == [
        ("all", dev_id) for dev_id in (0, device_id("Cuda", 0, 0), device_id("Cuda", 1, 0))
    ]
    assert gpu.cuda.get_current_device().id == 0


def test_fence_waits_even_with_no_recording_or_listener(gpu):
    gpu.spin[1, 1](SECOND, gpu.x)
    kprof.fence()
    assert gpu.stub.now == gpu.stub.kernels[0].end


@pytest.mark.parametrize("auto", [True, False])
def test_timed_on_device_sums_its_work_without_compilation_and_is_reported_once(gpu, auto):
    stream, fresh = gpu.cuda.stream(), gpu.cuda.jit(gpu.spin.py_func)
    with profiled(auto=auto) as result, timed_on_device(launching("both", stream), stream):
        gpu.spin[1, 1, stream](MS, gpu.cuda.device_array(1))
        fresh[1, 1, stream](2 * MS, gpu.x)
        gpu.x.copy_to_host(np.empty(128), stream)
        stream.synchronize()
    assert result.calls == {"both": 1} and result["memory"] == []
    assert len(rows_of_kind(result, "compile")) == auto
    assert [(t.dev_id, t.device_ns) for t in result.times] == [(stream_dev_id(stream), 3000102)]


def test_timed_on_device_with_no_work_reports_zero(gpu):
    with profiled() as result, timed_on_device(launching("empty"), 0):
        pass
    assert (result.row("empty")["device_calls"], result.row("empty")["device_ns"]) == (1, 0)


def test_hooks_suppressed_hides_everything_except_compilation(gpu):
    with profiled() as result, hooks_suppressed():
        gpu.cuda.jit(gpu.scale.py_func)[1, 128](np.ones(128), 2.0)
        gpu.cuda.synchronize()
    assert kinds(result.events) == ["BeginCompile", "EndCompile"]


def test_with_no_recording_or_listener_kprof_makes_no_driver_call(gpu):
    gpu.spin[1, 1](MS, gpu.x)
    plain = gpu.stub.calls.copy()
    with timed_on_device(launching("unseen"), 0):
        gpu.spin[1, 1](MS, gpu.x)
    kprof.kernel(gpu.spin)[1, 1](MS, gpu.x)
    assert gpu.stub.calls == plain * 3

"""Device times on a GPU. Each test runs on the stub driver, and as a `gpu` test on a device."""

import statistics

import numpy as np
import pytest

import kprof
from kprof.core.backend import engine
from kprof.events import BeginFenceEvent, BeginParallelForEvent
from kprof.integrations.cuda import stream_dev_id
from support import cuda_stub
from support.cuda_helpers import SCALE, SPIN, prepared_gpu, profiled, quiet_numba, rows_of_kind
from support.helpers import MS

pytestmark = quiet_numba


@pytest.fixture(
    params=[
        pytest.param("stub", marks=pytest.mark.cuda),
        pytest.param("real_gpu", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    driver = request.getfixturevalue(request.param)
    if request.param == "real_gpu" and cuda_stub.is_installed():  # with --stub-gpu
        cuda_stub.install().drive_clock()
    return prepared_gpu(driver if request.param == "stub" else None)


def test_device_times_in_a_long_queue_are_steady_and_exclude_launching_and_waiting(gpu):
    with profiled() as result:
        for _ in range(3000):
            gpu.spin[1, 1](200_000, gpu.x)
        gpu.cuda.synchronize()
    kernel, (wait,) = result.row(SPIN), rows_of_kind(result, "fence")
    times = [event.device_ns for event in result.times]
    assert (kernel["calls"], kernel["device_calls"], kernel["space"]) == (3000, 3000, "Cuda")
    assert kernel["device_ns"] == sum(times)
    first, last = statistics.median(times[500:1000]), statistics.median(times[-500:])
    assert last == pytest.approx(first, rel=0.05)
    # A real driver blocks a launch once its queue is full, so check only the fastest launch.
    assert kernel["min_ns"] < first / 2 and wait["total_ns"] > 50 * first
    if gpu.stub:
        assert set(times) == {200_000}
        assert (kernel["total_ns"], wait["total_ns"]) == (15 * MS, 585 * MS)


def test_kernels_on_two_streams_still_overlap_and_no_fence_is_added(gpu):
    one, two = gpu.cuda.stream(), gpu.cuda.stream()
    with profiled() as result:
        gpu.spin[1, 1, one](20 * MS, gpu.x)
        gpu.spin[1, 1, two](20 * MS, gpu.x[1:])
        one.synchronize()
        two.synchronize()
    a, b = result.times
    assert {a.dev_id, b.dev_id} == {stream_dev_id(one), stream_dev_id(two)}
    assert a.dev_id != b.dev_id
    assert abs(a.start_ns - b.start_ns) < a.device_ns / 2
    fences = [event.dev_id for event in result.events if isinstance(event, BeginFenceEvent)]
    assert fences == [stream_dev_id(one), stream_dev_id(two)]
    if gpu.stub:
        assert gpu.stub.waits == ["cuStreamSynchronize"] * 2
        assert [work.start for work in gpu.stub.kernels] == [a.start_ns, b.start_ns]


def test_a_numpy_argument_shows_both_copies_as_implicit_with_exact_bytes(gpu):
    x = np.ones(100_001)
    with profiled() as result:
        gpu.scale[782, 128](x, 2.0)
    keys = ("name", "bytes", "src_space", "dst_space", "implicit", "device_calls")
    assert sorted([row[key] for key in keys] for row in rows_of_kind(result, "copy")) == [
        [f"{SCALE}: x to device", 800_008, "Host", "Cuda", True, 1],
        [f"{SCALE}: x to host", 800_008, "Cuda", "Host", True, 1],
    ]
    assert [f["name"] for f in result["findings"] if f["code"] == "implicit-copy"] == [SCALE]
    if gpu.stub:
        assert result.row(SCALE)["device_ns"] == 100_000
        assert [row["device_ns"] for row in rows_of_kind(result, "copy")] == [80_000] * 2
    else:
        assert (x == 2).all()


def test_device_times_are_within_five_percent_of_independent_events(gpu):
    stream, start, end = gpu.cuda.stream(), gpu.cuda.event(), gpu.cuda.event()
    with profiled() as result:
        gpu.spin[1, 1, stream](5 * MS, gpu.x)  # keeps the stream busy until `start`
        start.record(stream)
        gpu.spin[1, 1, stream](5 * MS, gpu.x)
        end.record(stream)
        end.synchronize()
    assert result.times[1].device_ns == pytest.approx(start.elapsed_time(end) * MS, rel=0.05)


def test_a_first_launch_has_compilation_in_its_own_row_and_out_of_its_device_time(gpu):
    fresh = gpu.cuda.jit(gpu.spin.py_func)
    if gpu.stub:
        gpu.stub.lazy_ns = 5 * MS
    with profiled() as result:
        for _ in range(2):
            fresh[1, 1](MS, gpu.x)
            kprof.fence()
    compiled, (first, second) = result.row(SPIN, "compile"), result.times
    assert compiled["calls"] == 1
    assert result.row(SPIN)["compile_ns"] == compiled["total_ns"] > 10 * MS
    assert first.device_ns < 2 * second.device_ns


def test_work_lies_on_the_hosts_timeline_between_its_launch_and_the_end_of_the_wait(gpu):
    with profiled() as result:
        for _ in range(5):
            gpu.spin[1, 1](MS, gpu.x)
        kprof.fence()
        after_ns = engine.now()
    launches = [event for event in result.events if isinstance(event, BeginParallelForEvent)]
    assert [event.event_id for event in result.times] == [event.event_id for event in launches]
    end_ns = 0
    for launch, time in zip(launches, result.times, strict=True):
        assert time.start_ns >= max(launch.time_ns, end_ns)
        end_ns = time.start_ns + time.device_ns
    assert end_ns <= after_ns + 50_000


def test_an_annotated_kernel_has_its_name_and_device_time_with_no_automatic_hooks(gpu):
    kernel = kprof.kernel("wait a bit", kind="reduce", bytes=64)(gpu.spin)
    with profiled(auto=False) as result:
        kernel[2, 32](MS, gpu.x)
        gpu.spin[1, 1](MS, gpu.x)
    (row,) = result["rows"]
    assert (row["name"], row["kind"], row["space"]) == ("wait a bit", "reduce", "Cuda")
    assert (row["bytes"], row["grid"], row["block"]) == (64, [2, 1, 1], [32, 1, 1])
    assert row["device_calls"] == 1 and row["device_ns"] >= MS / 2

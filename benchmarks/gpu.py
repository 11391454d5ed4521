"""Cuda beside hand-written numba.cuda, and kprof's device times beside independent CUDA events."""

import functools
import statistics

import numba
import numpy as np
from numba import cuda, float64

import kprof
from benchmarks.harness import Result, medians, seconds_of
from kprof.events import DeviceTimeEvent

N = 1 << 26
BLOCK, DOT_BLOCKS = 256, 1024
ROUNDS, LAUNCHES = 15, 20


def triad(i, a, b, c, s):
    a[i] = b[i] + s * c[i]


def triad_by_hand(a, b, c, s):
    i = cuda.grid(1)
    if i < a.size:
        a[i] = b[i] + s * c[i]


def dot_by_hand(x, y, out):
    shared, t = cuda.shared.array(BLOCK, float64), cuda.threadIdx.x
    total = 0.0
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        total += x[i] * y[i]
    shared[t] = total
    half = BLOCK // 2
    while half > 0:
        cuda.syncthreads()
        if t < half:
            shared[t] += shared[t + half]
        half //= 2
    if t == 0:
        cuda.atomic.add(out, 0, shared[0])


def contests(space, n):
    """Return, for each pattern: kprof's launch, its peer, their output, and the bytes they move."""
    a, b, c = (kprof.View(name, n, space=space) for name in "abc")
    out = kprof.View("out", 1, space=space)
    for view in (b, c):
        kprof.deep_copy(view, np.random.default_rng(0).random(n))
    triad_peer = cuda.jit(triad_by_hand)[-(-n // BLOCK), BLOCK, space.stream]
    dot_peer = cuda.jit(dot_by_hand)[DOT_BLOCKS, BLOCK, space.stream]
    return {
        "triad": (
            lambda: kprof.parallel_for("triad", n, triad, a, b, c, 3.0),
            lambda: triad_peer(a.array, b.array, c.array, 3.0),
            a,
            3 * a.nbytes,
        ),
        "dot": (
            lambda: kprof.parallel_reduce("dot", n, lambda i: b[i] * c[i], out=out),
            lambda: dot_peer(b.array, c.array, out.array),
            out,
            2 * a.nbytes,
        ),
    }


def result_of(launch, output):
    kprof.deep_copy(output, 0)
    launch()
    return np.asarray(output)


def seconds_for_each(launch, space):
    def queue_and_wait():
        for _ in range(LAUNCHES):
            launch()
        space.fence()

    return seconds_of(queue_and_wait) / LAUNCHES


def device_times(launch, space, head_start):
    """Return the median of kprof's device times, and of those between events of our own."""
    pairs = [(cuda.event(), cuda.event()) for _ in range(LAUNCHES)]
    received = []
    with kprof.register(received.append, DeviceTimeEvent):
        for _ in range(10 * LAUNCHES):  # fill the queue, so that no event pair times the host
            head_start()
        for start, end in pairs:
            start.record(space.stream)
            launch()
            end.record(space.stream)
        space.fence()
    ours = statistics.median(event.device_ns for event in received[-LAUNCHES:])
    return ours, statistics.median(start.elapsed_time(end) * 1e6 for start, end in pairs)


def measure(space, n):
    found = contests(space, n)
    for name, (ours, peer, output, moved) in found.items():
        np.testing.assert_allclose(result_of(ours, output), result_of(peer, output))
        launches = {"ours": ours, "peer": peer}
        timers = {who: functools.partial(seconds_for_each, f, space) for who, f in launches.items()}
        took = medians(timers, ROUNDS)
        share = took["peer"] / took["ours"]
        yield Result(
            f"Cuda {name}",
            f"{moved / took['ours'] / 1e9:,.0f} GB/s",
            f"numba.cuda by hand: {moved / took['peer'] / 1e9:,.0f} GB/s",
            f"{share:.0%}",
            "90%",
            share >= 0.9,
        )
        told, seen = device_times(ours, space, head_start=found["triad"][1])
        yield Result(
            f"Cuda {name}, device time",
            f"{told / 1e3:,.1f} us",
            f"CUDA events: {seen / 1e3:,.1f} us",
            f"{told / seen - 1:+.1%}",
            "within 5%",
            abs(told / seen - 1) <= 0.05,
        )


def run():
    if numba.config.ENABLE_CUDASIM or not kprof.Cuda.count():
        yield Result("Cuda triad, dot and device times", "skipped: there is no GPU", "", "")
        return
    free, _ = cuda.current_context().get_memory_info()
    yield from measure(kprof.Cuda(), min(N, free // 48))

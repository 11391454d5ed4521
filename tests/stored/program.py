"""Makes a little of every kind of record that the installed release knows. See `store.py`."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numba
import numpy as np

import kprof
from kprof.core.backend import engine
from kprof.tracefile import layout


@numba.njit(parallel=True)
def double(values):
    for i in numba.prange(len(values)):
        with kprof.region("in a loop"):
            values[i] *= 2


@kprof.kernel("sum", kind="reduce", bytes=800, flops=100)
def total(values):
    return values.sum()


async def task(name):
    with kprof.region(name):
        await asyncio.sleep(0.001)


def everything():
    worker = multiprocessing.get_context("fork").Process(target=total, args=[np.ones(100)])
    worker.start()
    worker.join()
    values = np.ones(4)
    with kprof.region("solve 解 [b]"), kprof.Section("halo"):
        double(values)
        thread = threading.Thread(target=total, args=[values])
        thread.start()
        thread.join()
        kprof.fence("wait")
        kprof.mark("converged")
    asyncio.run(task("task"))
    kprof.pause()
    total(values)
    kprof.resume()
    kprof.pop_region()
    if hasattr(kprof, "View"):
        x, y = kprof.View("x", 100, space=kprof.Serial()), kprof.View("y", 100)
        kprof.deep_copy(y, x)
    kprof.push_region("never popped")


def killed():
    for _ in range(3):
        total(np.ones(100))
    with kprof.region("last"):
        os.kill(os.getpid(), signal.SIGKILL)


def spin():
    end = time.monotonic() + 0.01
    while time.monotonic() < end:
        pass


def detailed():
    """It starts its own recording, so that Kokkos is loaded before that."""
    from kprof.common.devices import device_id
    from kprof.core import detailed_events
    from kprof.core.kokkos import library
    from support.fake_kokkos import Kokkos

    def work():
        with kprof.region("python"):
            spin()
            kprof.View("kept", 1000)

    work()
    kokkos = Kokkos(library())
    with kprof.record(sys.argv[2], memory=True, sample=True):
        work()
        kokkos.initialize()
        kokkos.call("destroy_profile_section", kokkos.section("native"))
        kokkos.kernel("Functor<double, 3>")
        kokkos.call("dual_view_modify", "dual", 4096, False)
        kokkos.call("dual_view_sync", "dual", 4096, True)
        host, device = (kprof.events.AllocDescriptor(s, "a", 4096, 8) for s in ("Host", "Cuda"))
        with detailed_events.copying("a", device, host, device_id("Cuda"), "", 0, implicit=True):
            pass
        span = detailed_events.engine.Span(
            detailed_events.fmt.FOR, "on a device", device_id("Cuda"), "", 0
        )
        with detailed_events.launching(span, (2,), (32,)) as launch:
            pass
        launch.device_time(0, 1000)


@numba.njit
def waves(count):
    total = 0.0
    for i in range(count):
        total += np.sin(i)
    return total


def lines():
    """Samples of Python, compiled code, a library and a wait."""
    with kprof.region("sampled"):
        spin()
        waves(10**7)
        waves(np.int32(10))  # a second signature
        np.sort(np.random.default_rng(0).random(10**7))
        time.sleep(0.1)


def folded():
    """So many calls follow the other records that those are folded into totals."""
    everything()
    values = np.ones(100)
    for _ in range(3000):
        total(values)


def totals():
    lines()
    folded()


@numba.njit
def square(value):
    return value * value


@numba.njit
def calls_square(value):
    return square(value)


def selected():
    """It is recorded with patterns, and `kprof pause` interrupts it."""
    for name in ("step", "step skipped", "other"):
        with kprof.kernel(name, kind="scan"):
            kept = kprof.label(np.ones(1000), "field")
    with kprof.region("step around the pause"):
        for command in ("pause", "resume"):
            unrecorded = {"PATH": os.environ["PATH"]}
            subprocess.run(["kprof", command, sys.argv[2]], check=True, env=unrecorded)
            kprof.mark(f"step after {command}")
    return kept


@numba.njit(parallel=True)
def crowded(count):
    total = 0.0
    for i in numba.prange(count):
        total += np.sin(i)
    return total


def hooked():
    """On the Python engine, pyinstrument's hook takes the samples."""
    with kprof.record(sys.argv[2], sample=True, max_size=64 << 10):
        with kprof.region("spinning"):
            spin()
        fill_file()


def loops():
    """The totals get the launches of a loop, and an open section."""
    for _ in range(2):
        crowded(4 * 10**6)
    kprof.Section("left open").start()
    fill_file()


def fill_file():
    for _ in range(3000):
        kprof.mark("tick")


def preempted():
    """A loop's workers share one core. Another function is linked into its caller."""
    calls_square(2)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    crowded(4 * 10**6)


def notices():
    """Write by hand the metadata that needs another machine or library to come about."""
    total(np.ones(100))
    for key, value in {
        layout.SAMPLER_PROBLEM: "the program set a handler for SIGURG",
        layout.SAMPLER_LOCKSTEP: "1",
        layout.SAMPLER_RATE: "100 250",
        layout.SAMPLING_PROBLEM: "another profiler has the hook",
        layout.SUBINTERPRETERS: "1",
        layout.GPU_LIBRARY_KEY_PREFIX + "CuPy": layout.GPU_USED,
        layout.CUDA_GRAPH: "1",
        layout.LAUNCH_ONLY_KEY_PREFIX + "reduce:sum": layout.JAX_PENDING,
    }.items():
        engine.write_meta(key, value)


def threads():
    thread = threading.Thread(target=total, args=[np.ones(100)], name="loader")
    thread.start()
    thread.join()


def attached():
    """It has a worker already when `kprof attach` comes."""
    from kprof.core import sinks

    with multiprocessing.get_context("fork").Pool(1):
        print("ready", flush=True)
        while not list(sinks.open_recordings()):
            time.sleep(0.01)
        time.sleep(1)  # the recording is still starting
        for _ in range(3):
            total(np.ones(100))


CASES = {"everything": everything, "killed": killed, "details": detailed, "repeats": spin}
CASES |= {"lines": lines, "folded": folded, "totals": totals, "selected": selected, "loops": loops}
CASES |= {"hooked": hooked, "preempted": preempted, "notices": notices, "attached": attached}
CASES |= {"threads": threads}
CASES[sys.argv[1]]()

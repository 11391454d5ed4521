"""Makes a little of every kind of record that the installed release knows. See `store.py`."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading

import numba
import numpy as np

import kprof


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


{"everything": everything, "killed": killed}[sys.argv[1]]()

"""A function for each way of emitting events, for the leak check and the stress test."""

import asyncio
import contextlib
import itertools

import numba
import numpy as np

import kprof

FORMS = {}  # those functions, by name
ARRAY = np.ones(8)
REUSED = kprof.region("reused")
SOURCE, TARGET = kprof.View("source", 8), kprof.View("target", 8)
SERIAL = kprof.Serial()
_numbers = itertools.count()


def form(function):
    """Add a function to FORMS."""
    FORMS[function.__name__] = function
    return function


@kprof.region("decorated")
def decorated(value, keyword=None):
    return [value, keyword]


@kprof.kernel("declared", bytes=1000, flops=2000)
def declared(value):
    return value


@kprof.region("raises")
def raises():
    kprof.push_region("left open")
    raise KeyError(ARRAY)


@kprof.region("generator")
def generator():
    yield ARRAY


@kprof.region("coroutine")
async def coroutine():
    await asyncio.sleep(0)
    decorated(ARRAY.copy())


class Solver:
    @kprof.region("method")
    def step(self):
        return self


@numba.njit(nogil=True)
def annotated_inside(n):
    with kprof.region("compiled"):
        kprof.push_region("compiled push")
        kprof.mark("compiled mark")
        array = np.ones(n)
        kprof.pop_region()
    return len(array)  # numba itself leaks a reference to ndarray with each array it returns


@numba.njit(parallel=True, nogil=True)
def loop(n):
    total = 0.0
    for _ in numba.prange(n):
        with kprof.kernel("in loop"):
            total += annotated_inside(3)
    return total


@numba.vectorize(["float64(float64)"])
def doubled(x):
    return 2 * x


def body(i, array):
    return array[i]


@form
def decorators():
    decorated(ARRAY, keyword=ARRAY)
    declared(ARRAY)
    Solver().step()


@form
def generators():
    list(generator())


@form
def with_blocks():
    with kprof.region("with"), REUSED, kprof.kernel("sum", kind="reduce", bytes=1000):
        pass


@form
def computed_names(name=None):
    with kprof.region(name or f"name {next(_numbers) % 4} \udc80"):
        pass


@form
def push_and_pop():
    kprof.push_region(name="pushed")
    kprof.pop_region()
    kprof.pop_region()  # a stray one


@form
def marks_and_fences():
    kprof.mark("mark")
    kprof.fence("fence")


@form
def sections():
    with kprof.Section("section") as section:
        pass
    section.close()


@form
def copies():
    kprof.deep_copy(TARGET, SOURCE)


@form
def exceptions():
    with contextlib.suppress(KeyError), kprof.region("around a raise"):
        raises()
    with contextlib.suppress(TypeError):
        kprof.mark(ARRAY)


@form
def hooks():
    annotated_inside(3)
    doubled(ARRAY)


@form
def parallel_loops():
    loop(2)


@form
def patterns():
    kprof.parallel_reduce("pattern", 8, body, ARRAY, space=SERIAL)


@form
def arrays():
    kprof.label(ARRAY.copy(), "labelled")


def tasks(count):
    """Run `count` asyncio tasks, ten at a time. It takes a count, so it is not in FORMS."""

    async def main():
        for _ in range(count // 10):
            await asyncio.gather(*[coroutine() for _ in range(10)])

    asyncio.run(main())

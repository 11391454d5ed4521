"""Emits each form of event COUNT times, and prints anything that leaked.

It does so first with a recording, and then with listeners and memory tracking too. The forms are
those of span_forms.py.

PYTHONPATH=tests python -m support.leak_check COUNT [FORM ...]
"""

import contextlib
import ctypes
import gc
import os
import sys
import tempfile
from array import array

os.environ["NUMBA_NUM_THREADS"] = "1"  # waking workers would take most of the time

import kprof
from support import span_forms

# The growth that is allowed, for caches of bounded size: in objects or references, and in bytes.
# A real leak adds at least COUNT, which is 200 in the tests. The Python engine grows by about 90.
TOLERANCE = 160
TOLERANCE_BYTES = 1 << 18
LIBC = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("words", ctypes.c_size_t * 10),)


def heap_bytes():
    """Return the bytes that malloc has handed out, or 0 if the C library does not say."""
    if not hasattr(LIBC, "mallinfo2"):
        return 0
    LIBC.mallinfo2.restype = MallocInfo
    words = LIBC.mallinfo2().words
    return words[4] + words[7]  # hblkhd (mapped blocks) and uordblks (other blocks in use)


def failing_listener(event):
    raise ValueError(event)


def with_recording(stack, **options):
    """Start a recording, which lasts until the ExitStack closes."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    stack.enter_context(kprof.record(f"{folder}/t", max_size=1 << 40, **options))


def with_listeners(stack):
    """Start a recording with memory tracking, a listener, and a listener that raises."""
    with_recording(stack, memory=True)
    stack.enter_context(kprof.register(lambda event: None))
    stack.enter_context(kprof.register(kprof.EventSet(profile_event=failing_listener)))


def measure(objects, counts):
    """Store each object's reference count in `counts`. Return Python's and malloc's usage."""
    kprof.mark("delivers what is queued")
    gc.collect()
    sys._clear_type_cache()
    counts[:] = array("q", map(sys.getrefcount, objects))
    return sys.getallocatedblocks(), heap_bytes()


def fill_the_cache_of_call_sites():
    """Occupy every entry, or computed names that fall on empty ones would look like a leak.

    The C engine chooses among its 512 entries by a name's address. These names are all alive at
    once, and have many sizes, so their addresses reach every entry.
    """
    names = ["x" * (2 + number % 100) for number in range(10_000)]
    for name in names:
        span_forms.computed_names(name)


def find_leaks(uses, count):
    """Call each function in `uses` with `count`, and yield a description of each leak.

    A reference count that falls is reported too, since it means an extra DECREF.
    """
    fill_the_cache_of_call_sites()
    for use in uses:
        use(50)  # warm up: compile, and fill the caches
    objects = gc.get_objects()
    objects = list({id(value): value for value in objects + gc.get_referents(*objects)}.values())
    before, after = array("q", bytes(8 * len(objects))), array("q", bytes(8 * len(objects)))
    blocks, heap = measure(objects, before)
    for use in uses:
        use(count)
    blocks_after, heap_after = measure(objects, after)
    if blocks_after - blocks > TOLERANCE:
        yield f"{blocks_after - blocks} objects"
    if heap_after - heap > TOLERANCE_BYTES:
        yield f"{heap_after - heap} bytes"
    for value, old, new in zip(objects, before, after, strict=True):
        if abs(new - old) > TOLERANCE:
            yield f"{new - old} references to {value!r:.60}"


def repeated(function):
    """Return a function that calls `function` a given number of times."""

    def use(count):
        for _ in range(count):
            function()
            kprof.mark("keeps the queue short")

    return use


def main(count, *names):
    uses = {name: repeated(function) for name, function in span_forms.FORMS.items()}
    uses["tasks"] = span_forms.tasks
    deliberate_leaks = {  # deliberate leaks, to show that the check can fail
        "kept_reference": lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(span_forms.REUSED)),
        "kept_object": lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(object())),
        "kept_bytes": lambda: LIBC.malloc(4096),
    }
    chosen = [uses.get(name) or repeated(deliberate_leaks[name]) for name in names] or uses.values()
    for set_up in (with_recording, with_listeners):
        with contextlib.ExitStack() as stack:
            set_up(stack)
            for leak in find_leaks(chosen, int(count)):
                print(f"{set_up.__name__}: {leak}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

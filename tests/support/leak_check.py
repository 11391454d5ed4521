"""Uses each form COUNT times under each kind of watcher, and prints what stayed behind.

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

NOISE = 100  # objects or references; the caches that are bounded stay below it
NOISE_BYTES = 1 << 18
LIBC = ctypes.CDLL(None)


class HeapFigures(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def heap_bytes():
    if not hasattr(LIBC, "mallinfo2"):
        return 0
    LIBC.mallinfo2.restype = HeapFigures
    words = LIBC.mallinfo2().words
    return words[4] + words[7]  # mapped, and in use


def faulty(event):
    raise ValueError(event)


def recording(stack, **options):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    stack.enter_context(kprof.record(f"{folder}/t", max_size=1 << 40, **options))


def everything(stack):
    recording(stack, memory=True)
    stack.enter_context(kprof.register(lambda event: None))
    stack.enter_context(kprof.register(kprof.EventSet(profile_event=faulty)))


def measure(objects, counts):
    kprof.mark("delivers what is queued")
    gc.collect()
    sys._clear_type_cache()
    counts[:] = array("q", map(sys.getrefcount, objects))
    return sys.getallocatedblocks(), heap_bytes()


def leaks(uses, count):
    """Yield what differs after `count` more of each use. A count that falls is a fault too."""
    for use in uses:
        use(50)
    objects = gc.get_objects()
    objects = list({id(one): one for one in objects + gc.get_referents(*objects)}.values())
    before, after = array("q", bytes(8 * len(objects))), array("q", bytes(8 * len(objects)))
    blocks, heap = measure(objects, before)
    for use in uses:
        use(count)
    blocks_after, heap_after = measure(objects, after)
    if blocks_after - blocks > NOISE:
        yield f"{blocks_after - blocks} objects"
    if heap_after - heap > NOISE_BYTES:
        yield f"{heap_after - heap} bytes"
    for one, old, new in zip(objects, before, after, strict=True):
        if abs(new - old) > NOISE:
            yield f"{new - old} references to {one!r:.60}"


def repeated(function):
    def use(count):
        for _ in range(count):
            function()
            kprof.mark("keeps the queue short")

    return use


def main(count, *names):
    uses = {name: repeated(function) for name, function in span_forms.FORMS.items()}
    uses["tasks"] = span_forms.tasks
    planted = {  # to show that the check can fail
        "kept_reference": lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(span_forms.REUSED)),
        "kept_object": lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(object())),
        "kept_bytes": lambda: LIBC.malloc(4096),
    }
    chosen = [uses.get(name) or repeated(planted[name]) for name in names] or uses.values()
    for watch in (recording, everything):
        with contextlib.ExitStack() as stack:
            watch(stack)
            for leak in leaks(chosen, int(count)):
                print(f"{watch.__name__}: {leak}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

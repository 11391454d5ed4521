"""Memory-mapping part of a file, for the Python writer."""

import ctypes
import functools
import mmap
import os
import sys
import weakref

if sys.platform != "win32":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    # munmap is used as a weakref callback, so it gets the weakref as a third, ignored argument.
    _libc.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t, ctypes.py_object]


def map_file(descriptor: int, offset: int, size: int) -> memoryview:
    """Map `size` bytes at `offset` as a shared, writable view, which is unmapped when it is freed.

    This calls libc directly because, before Python 3.13, `mmap.mmap` keeps a file descriptor open.
    The profiled program could close that descriptor and reuse its number, or the descriptor could
    take the number of a closed stdout. Either way, writes meant for one file would reach the other.
    """
    padding = offset % mmap.ALLOCATIONGRANULARITY  # a mapping must start at a multiple of this
    if sys.platform == "win32":
        return memoryview(mmap.mmap(descriptor, padding + size, offset=offset - padding))[padding:]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc.mmap(
        None, padding + size, access, mmap.MAP_SHARED, descriptor, offset - padding
    )
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address + padding)
    # The callback must run no Python code. Otherwise a Ctrl-C could raise KeyboardInterrupt inside
    # it, and Python discards exceptions from weakref callbacks.
    vars(memory)["unmap"] = weakref.ref(
        memory, functools.partial(_libc.munmap, address, padding + size)
    )
    return memoryview(memory).cast("B")

"""Mapping part of a file, for the Python writer."""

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
    # As a weak reference's callback it is also handed that reference, which it ignores.
    _libc.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t, ctypes.py_object]


def map_file(descriptor: int, offset: int, size: int) -> memoryview:
    """Return a shared, writable view. It is unmapped when the last reference to it goes.

    Before Python 3.13, `mmap.mmap` keeps a descriptor. The program could close that number and
    reuse it, or find it in place of a closed stdout; either way one file would harm the other.
    """
    lead = offset % mmap.ALLOCATIONGRANULARITY
    if sys.platform == "win32":
        return memoryview(mmap.mmap(descriptor, lead + size, offset=offset - lead))[lead:]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc.mmap(None, lead + size, access, mmap.MAP_SHARED, descriptor, offset - lead)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address + lead)
    # No Python code may run here: it could take a Ctrl-C, and a callback's exception is lost.
    vars(memory)["unmap"] = weakref.ref(
        memory, functools.partial(_libc.munmap, address, lead + size)
    )
    return memoryview(memory).cast("B")

"""Loads and unloads libraries while the sampler's thread lists them.

Usage: loader_stress.py LIBRARY

The copies of LIBRARY have names of eight lengths, since ThreadSanitizer tracks memory in words of
eight bytes. After each load and unload, the program does enough that the sanitizer forgets the
stack of that call. No suppression can then match it.
"""

import _ctypes
import ctypes
import shutil
import sys
import time

import kprof
from kprof.runtime import finisher

finisher.is_needed = lambda options: False  # see sampler_stress.py
memory = bytearray(8)


def keep_busy():
    end = time.process_time() + 0.02
    while time.process_time() < end:
        for _ in range(1000):
            bytes(memory)


copies = [shutil.copy(sys.argv[1], f"./{'x' * length}.so") for length in range(1, 9)]
with kprof.record("loader", lines=True):
    for copy in copies * 5:
        library = ctypes.CDLL(copy)
        keep_busy()
        _ctypes.dlclose(library._handle)
        keep_busy()

"""Execution spaces, views and parallel patterns: one Python body, compiled for each space.

A launch starts in `patterns`. If it is like an earlier launch, a function from `shortcuts` calls
the kernel directly. Otherwise `plans` checks it and finds or compiles its kernel: `bodies` turns
what the body captures into arguments, and `cpu` or `gpu` generates the kernel around the body.
"""

from kprof.spaces.atomics import atomic_add
from kprof.spaces.base import Space
from kprof.spaces.copies import deep_copy
from kprof.spaces.cuda import Cuda
from kprof.spaces.errors import CompileError
from kprof.spaces.host import Serial, Threads
from kprof.spaces.patterns import parallel_for, parallel_reduce, parallel_scan
from kprof.spaces.view import View

__all__ = [
    "CompileError",
    "Cuda",
    "Serial",
    "Space",
    "Threads",
    "View",
    "atomic_add",
    "deep_copy",
    "parallel_for",
    "parallel_reduce",
    "parallel_scan",
]

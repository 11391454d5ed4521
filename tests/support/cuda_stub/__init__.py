"""A CUDA driver with no device behind it, on which numba.cuda's real host code runs.

Kernels are compiled but never run. Each takes `stub.kernel_ns` on a fake clock, queued on its
stream, and copies really move their bytes. In a test, use the `stub` fixture. In a script that a
test starts with `env=cuda_stub.ENV`, call `cuda_stub.install()` before importing numba.cuda.
"""

import contextlib
import os
import sys
from functools import cache
from pathlib import Path

from support.cuda_stub import library
from support.cuda_stub.api import Driver

ENV = {"PYTHONPATH": str(Path(__file__).parents[2]), "NUMBA_ENABLE_CUDASIM": "0"}


@cache
def install():
    """Load the stub as this process's libcuda, and return it."""
    stub = Driver()
    path = library.load(stub)
    os.environ["NUMBA_CUDA_DRIVER"] = path
    if module := sys.modules.get("numba.cuda.cudadrv.driver"):  # it has looked, and found none
        module.config.CUDA_DRIVER = path
        module.driver.__init__()
    return stub


def is_installed():
    return bool(install.cache_info().currsize)


def can_install():
    module = sys.modules.get("numba.cuda.cudadrv.driver")
    real = module and "lib" in vars(module.driver)
    return is_installed() or not (real or os.environ.get("NUMBA_ENABLE_CUDASIM") == "1")


@contextlib.contextmanager
def in_use():
    """Yield the stub, idle and with no calls so far. Misusing it fails the test."""
    from kprof.integrations.cuda import collect, state

    stub = install()
    stub.reset()
    stub.drive_clock()
    state._said.clear()
    try:
        yield stub
        assert stub.misuse == []
    finally:
        stub.reset()
        collect()
        stub.drive_clock(False)

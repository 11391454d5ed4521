"""A CUDA driver with no device behind it, on which numba.cuda's real host code runs.

Each kernel is queued on its stream, and takes `stub.kernel_ns` on a fake clock. By default kernels
do not run, and copies move their bytes at once. After `stub.run_kernels()`, kernels run on the CPU,
and no work takes effect before the clock reaches its end, so a missing wait gives wrong data.

In a test, use the `stub` fixture. `pytest -m gpu --stub-gpu` runs the tests that are written for a
real device on the stub. In a script that a test starts with `env=cuda_stub.ENV`, call
`cuda_stub.install()` before importing numba.cuda.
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
    # numba has already searched for a driver and found none, so make it search again.
    if module := sys.modules.get("numba.cuda.cudadrv.driver"):
        module.config.CUDA_DRIVER = path
        module.driver.__init__()
    return stub


def is_installed():
    return bool(install.cache_info().currsize)


def can_install():
    """Whether the stub can be used: this process has no real driver and no simulator."""
    module = sys.modules.get("numba.cuda.cudadrv.driver")
    real = module and "lib" in vars(module.driver)
    return is_installed() or not (real or os.environ.get("NUMBA_ENABLE_CUDASIM") == "1")


@contextlib.contextmanager
def in_use(drive_clock=True):
    """Yield the stub, idle and with no calls logged. The test fails if it misuses the driver."""
    from kprof.integrations.cuda import collect, state

    stub = install()
    stub.reset()
    stub.skip_sleeps()
    if drive_clock:
        stub.drive_clock()
    state._notified_topics.clear()
    try:
        yield stub
        stub.check_memory()
        assert not stub.misuse, "\n".join(stub.misuse)
    finally:
        stub.reset()
        collect()
        stub.drive_clock(False)

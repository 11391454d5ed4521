"""Helpers for tests that run numba.cuda, on the stub driver or on a device."""

import contextlib
import gc
import types

import pytest

import kprof
from kprof.events import DeviceTimeEvent
from support.helpers import recorded

# The names of the rows of the kernels in cuda_kernels.py.
SPIN, SCALE = "support.cuda_kernels.spin", "support.cuda_kernels.scale"
quiet_numba = pytest.mark.filterwarnings("ignore:.*(Grid size|Host array used)")


def prepared_gpu(stub=None):
    """Return a namespace of numba.cuda, the compiled shared kernels, and a device array `x`."""
    from numba import cuda

    from support import cuda_kernels as kernels

    gc.collect()  # so that an earlier test's arrays are not freed during this one
    x = kernels.warmed_up()
    if stub:
        stub.reset()
        stub.kernel_ns = kernels.stub_ns
    return types.SimpleNamespace(cuda=cuda, spin=kernels.spin, scale=kernels.scale, x=x, stub=stub)


@contextlib.contextmanager
def profiled(**options):
    """Record a block, with automatic hooks by default.

    The result also has `events`, all that a listener received, and `times`, the DeviceTimeEvents
    among them.
    """
    events = []
    with kprof.register(events.append), recorded(**{"auto": True, **options}) as result:
        result.events = events
        yield result
    result.times = [event for event in events if isinstance(event, DeviceTimeEvent)]


def rows_of_kind(result, kind):
    return [row for row in result["rows"] if row["kind"] == kind]

import contextlib
import gc
import types

import pytest

import kprof
from kprof.events import DeviceTimeEvent
from support.helpers import recorded

SPIN, SCALE = "cuda_kernels.spin", "cuda_kernels.scale"
quiet_numba = pytest.mark.filterwarnings("ignore:.*(Grid size|Host array used)")


def bench(stub=None):
    """Return numba.cuda, the shared kernels, ready to launch, and a device array `x`."""
    from numba import cuda

    from support import cuda_kernels as kernels

    gc.collect()  # or an earlier test's arrays may be freed in this one
    x = kernels.warmed_up()
    if stub:
        stub.reset()
        stub.kernel_ns = kernels.stub_ns
    return types.SimpleNamespace(cuda=cuda, spin=kernels.spin, scale=kernels.scale, x=x, stub=stub)


@contextlib.contextmanager
def profiled(**options):
    """Record a block. The result also has what a listener heard, and the device times in that."""
    events = []
    with kprof.register(events.append), recorded(**{"auto": True, **options}) as result:
        result.events = events
        yield result
    result.times = [event for event in events if isinstance(event, DeviceTimeEvent)]


def rows(result, kind):
    return [row for row in result["rows"] if row["kind"] == kind]

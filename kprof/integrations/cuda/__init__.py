"""numba.cuda: records launches, copies, allocations and waits, with times from the device.

Nothing here imports numba.cuda, or starts the driver, before the program does.

- `adapter` lists the parts of numba.cuda to patch, and `hooks` patches them.
- `launches`, `copies`, `memory`, `waits` and `compilation` hold the hooks, and `simulator` holds
  those for numba's simulator. `mlir` holds the launch and compile hooks of numba-cuda-mlir, which
  shares the rest.
- `event_pairs` records a CUDA event before and after each kernel or copy. `timing` reads the events
  later, and reports the device times. `contexts` holds the data that both use.
- `graphs` detects graph captures.
"""

from kprof.integrations.cuda.explicit import hooks_suppressed, timed_on_device
from kprof.integrations.cuda.streams import stream_dev_id
from kprof.integrations.cuda.timing import collect

__all__ = ["collect", "hooks_suppressed", "stream_dev_id", "timed_on_device"]

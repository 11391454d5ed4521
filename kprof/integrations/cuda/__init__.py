"""numba.cuda: launches, copies, allocations and waits, with the device's own times.

Nothing here imports numba.cuda, or starts the driver, before the program does.
"""

from kprof.integrations.cuda.explicit import covered, queued
from kprof.integrations.cuda.streams import stream_dev_id
from kprof.integrations.cuda.timing import collect

__all__ = ["collect", "covered", "queued", "stream_dev_id"]

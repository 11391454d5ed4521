"""The system's clocks, for code that runs inside the profiled program.

The program may replace `time.monotonic` and `time.time`, as tests do. freezegun also replaces every
module's own references to them, but it does not look inside a `partial`.
"""

import functools
import sys
import time

if sys.platform == "linux":
    monotonic_ns = functools.partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)
    unix_ns = functools.partial(time.clock_gettime_ns, time.CLOCK_REALTIME)
else:
    monotonic_ns = functools.partial(time.monotonic_ns)
    unix_ns = functools.partial(time.time_ns)

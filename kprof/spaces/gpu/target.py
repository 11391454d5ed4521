"""All that differs between a real device and numba's simulator.

The simulator interprets kernels, by NumPy's rules for types. So there, bodies are compiled for the
host, and arithmetic, atomics and errors are still those of compiled code.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numba
from numba import cuda

from kprof.spaces.bodies.rewrite import Target
from kprof.spaces.cpu import kernels as host_kernels
from kprof.spaces.gpu.functions import stand_in

SIMULATED = bool(numba.config.ENABLE_CUDASIM)

# The simulator starts a Python thread for each of the grid's.
BLOCK = 4 if SIMULATED else 256  # a power of two
MOST_BLOCKS = 3 if SIMULATED else 2**31 - 1
MOST_PARTIALS = 3 if SIMULATED else 1024  # blocks of a reduction or a scan
FEWEST_BLOCKS = 1 if SIMULATED else 128  # numba warns of fewer; blocks with no work cost little

#: Held round a launch: the simulator cannot run two at once.
launch_lock = threading.RLock() if SIMULATED else contextlib.nullcontext()


def _jit(function: Any, options: dict[str, Any], annotation: Any, is_body: bool) -> Any:
    return cuda.jit(device=True, fastmath=options.get("fastmath") is True)(function)


BODIES = host_kernels.TARGET if SIMULATED else Target(_jit, stand_in)


def returned_type(body: Any, types: Sequence[Any]) -> Any:
    """Compile a body, and return the type of its result."""
    signature = body.get_call_template(tuple(types), {})[0].cases[-1]
    return signature.return_type


def device_function(function: Any, types: Sequence[Any]) -> Any:
    if not SIMULATED:
        return _jit(function, {}, None, False)
    dispatcher = numba.njit(error_model="numpy")(function)
    dispatcher.compile(tuple(types))
    (compiled,) = dispatcher.overloads.values()
    return lambda *args, _alive=dispatcher: compiled.entry_point(*map(plain, args))


def plain(value: Any) -> Any:
    """Return the NumPy array behind one of the simulator's, also inside a tuple."""
    if isinstance(value, tuple):
        parts = [plain(part) for part in value]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    members = getattr(value, "__dict__", {})
    return plain(members["_item"]) if "_item" in members else members.get("_ary", value)


def load(function: Any, types: Sequence[Any]) -> Callable[..., None]:
    """Compile a kernel and load it. Return a function of a grid, a stream and its arguments."""
    kernel = cuda.jit(function)
    if not SIMULATED:
        kernel.compile(tuple(types))

    def launch(blocks: int, stream: Any, *args: Any) -> None:
        with launch_lock:
            kernel[blocks, BLOCK, stream](*args)

    return launch


def blocks_for(count: int, most: int) -> int:
    return max(FEWEST_BLOCKS, min(-(-count // BLOCK), most))

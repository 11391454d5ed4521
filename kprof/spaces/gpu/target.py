"""Compiles and launches kernels, on a real device or on numba's simulator.

The simulator interprets kernels in Python, with NumPy's rules for types. So under it, bodies are
compiled for the host, and their arithmetic, atomics and errors are still those of compiled code.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numba

from kprof.spaces.bodies.rewrite import CompileTarget
from kprof.spaces.cpu import kernels as host_kernels
from kprof.spaces.gpu.package import cuda, numba_type, package_type, prepare_compiler
from kprof.spaces.gpu.substitutes import substitute

SIMULATED = bool(numba.config.ENABLE_CUDASIM)

# The simulator starts a Python thread for each thread of the grid, so its grids are kept tiny.
BLOCK = 4 if SIMULATED else 256  # threads in a block; a power of two
MAX_BLOCKS = 3 if SIMULATED else 2**31 - 1
MAX_REDUCTION_BLOCKS = 3 if SIMULATED else 1024  # blocks in a reduction or a scan
# numba warns about a smaller grid, and blocks with no work cost little.
MIN_BLOCKS = 1 if SIMULATED else 128

#: Held around a launch, because the simulator cannot run two at once.
launch_lock = threading.RLock() if SIMULATED else contextlib.nullcontext()


def _jit(function: Any, options: dict[str, Any], annotation: Any, is_body: bool) -> Any:
    return cuda.jit(device=True, fastmath=options.get("fastmath") is True)(function)


TARGET = host_kernels.TARGET if SIMULATED else CompileTarget(_jit, substitute)


def returned_type(body: Any, types: Sequence[Any]) -> Any:
    """Compile a body, and return the type of its result."""
    prepare_compiler()
    signature = body.get_call_template(tuple(map(package_type, types)), {})[0].cases[-1]
    return numba_type(signature.return_type)


def device_function(function: Any, types: Sequence[Any]) -> Any:
    """Return `function` in a form that a kernel can call with arguments of these types."""
    if not SIMULATED:
        return _jit(function, {}, None, False)
    dispatcher = numba.njit(error_model="numpy")(function)
    dispatcher.compile(tuple(types))
    (compiled,) = dispatcher.overloads.values()
    # The default argument keeps the dispatcher, and so its code, alive.
    return lambda *args, _alive=dispatcher: compiled.entry_point(*map(unwrap_simulated, args))


def unwrap_simulated(value: Any) -> Any:
    """Return the NumPy array inside a simulated device array. Tuples are converted item by item."""
    if isinstance(value, tuple):
        items = [unwrap_simulated(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    members = getattr(value, "__dict__", {})
    return unwrap_simulated(members["_item"]) if "_item" in members else members.get("_ary", value)


def load(function: Any, types: Sequence[Any], fastmath: bool = False) -> Callable[..., None]:
    """Compile and load a kernel. Return a function of a block count, a stream and its arguments."""
    kernel = cuda.jit(fastmath=fastmath)(function)
    if not SIMULATED:
        kernel.compile(tuple(map(package_type, types)))

    def launch(blocks: int, stream: Any, *args: Any) -> None:
        with launch_lock:
            kernel[blocks, BLOCK, stream](*args)

    return launch


def blocks_for(count: int, max_blocks: int) -> int:
    """Return the number of blocks to launch for `count` iterations."""
    needed = (count + BLOCK - 1) // BLOCK
    return max(MIN_BLOCKS, min(needed, max_blocks))

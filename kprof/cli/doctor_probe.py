"""A program that prints what numba finds on this machine, for `kprof doctor`.

Each line of its output is a JSON list of a topic and an answer.
"""

import json
from importlib import import_module
from typing import Any

_KERNEL_SIZE = 1000


def _threading_layer() -> str:
    numba = import_module("numba")
    threads = numba.get_num_threads()  # this starts the layer
    noun = "thread" if threads == 1 else "threads"
    return f"{numba.threading_layer()}, {threads} {noun}"


def _gpu() -> str:
    """Return the names of the CUDA devices, or why there are none."""
    if import_module("numba").config.ENABLE_CUDASIM:
        return "none: numba's simulator is on (NUMBA_ENABLE_CUDASIM)"
    from kprof.spaces.gpu.package import cuda

    if not cuda.is_available():
        return f"none that {cuda.__name__} can use"
    names = (device.name for device in cuda.list_devices())
    return ", ".join(name.decode() if isinstance(name, bytes) else name for name in names)


def _store_square(i: int, squares: Any) -> None:
    squares[i] = i * i


def _gpu_kernel() -> str:
    """Compile a kernel, run it on the first device, and check its result."""
    if _gpu().startswith("none"):
        return "not tried, as there is no GPU"
    import numpy as np

    from kprof import spaces
    from kprof.spaces.gpu import package

    squares = spaces.View("squares", _KERNEL_SIZE, np.int64, spaces.Cuda())
    spaces.parallel_for("squares", _KERNEL_SIZE, _store_square, squares)
    result = np.empty(_KERNEL_SIZE, np.int64)
    spaces.deep_copy(result, squares)
    if not np.array_equal(result, np.arange(_KERNEL_SIZE) ** 2):
        return f"compiled with {package.NAME}, but its result is wrong"
    answer = f"compiled with {package.NAME}, and ran correctly"
    if package.LACKED_ROW_STACK:
        answer += (
            ". If your own kernels fail for lack of np.row_stack, which this NumPy has removed, "
            "set `np.row_stack = np.vstack` before them"
        )
    return answer


def main() -> None:
    """Print each answer as soon as it is known, in case a later check crashes or hangs."""
    checks = {
        "NumPy": lambda: import_module("numpy").__version__,
        "numba": lambda: import_module("numba").__version__,
        "threading layer": _threading_layer,
        "GPU": _gpu,
        "GPU kernel": _gpu_kernel,
    }
    for topic, check in checks.items():
        try:
            answer = check()
        except Exception as error:
            answer = f"not usable: {' '.join(str(error).split())}"
        print(json.dumps([topic, answer]), flush=True)


if __name__ == "__main__":
    main()

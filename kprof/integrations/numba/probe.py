"""A program that prints what numba finds on this machine, for `kprof doctor`.

Each line of its output is a JSON list of a topic and an answer.
"""

import json
from importlib import import_module


def _threading_layer() -> str:
    numba = import_module("numba")
    threads = numba.get_num_threads()  # this starts the layer
    noun = "thread" if threads == 1 else "threads"
    return f"{numba.threading_layer()}, {threads} {noun}"


def _gpu() -> str:
    """Return the names of the CUDA devices, or why there are none."""
    cuda = import_module("numba.cuda")
    if import_module("numba").config.ENABLE_CUDASIM:
        return "none: numba's simulator is on (NUMBA_ENABLE_CUDASIM)"
    if not cuda.is_available():
        return "none that numba.cuda can use"
    names = (device.name for device in cuda.list_devices())
    return ", ".join(name.decode() if isinstance(name, bytes) else name for name in names)


def main() -> None:
    """Print each answer as soon as it is known, in case a later check crashes or hangs."""
    checks = {
        "NumPy": lambda: import_module("numpy").__version__,
        "numba": lambda: import_module("numba").__version__,
        "threading layer": _threading_layer,
        "GPU": _gpu,
    }
    for topic, check in checks.items():
        try:
            answer = check()
        except Exception as error:
            answer = f"not usable: {' '.join(str(error).split())}"
        print(json.dumps([topic, answer]), flush=True)


if __name__ == "__main__":
    main()

"""Prints what numba finds on this machine, one JSON pair a line, for `kprof doctor`."""

import json
from importlib import import_module


def _threading_layer() -> str:
    numba = import_module("numba")
    threads = numba.get_num_threads()  # this starts the layer
    return f"{numba.threading_layer()}, {threads} thread{'s' * (threads != 1)}"


def _gpu() -> str:
    cuda = import_module("numba.cuda")
    if import_module("numba").config.ENABLE_CUDASIM:
        return "none: numba's simulator is on (NUMBA_ENABLE_CUDASIM)"
    if not cuda.is_available():
        return "none that numba.cuda can use"
    names = (device.name for device in cuda.list_devices())
    return ", ".join(name.decode() if isinstance(name, bytes) else name for name in names)


def main() -> None:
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

"""Builds a libcuda.so.1 in which each function calls a method of a Python object."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
import traceback
from pathlib import Path

# No function of the stub takes a float or a struct, or more than 11 arguments.
_WORDS = [f"a{i}" for i in range(11)]
_HEAD = """
typedef unsigned long long word;
int (*stub_handler)(int, word *);
int (*stub_alive)(void);
#define ENTRY(name, number) int name(%s) { \\
    word args[] = {%s}; \\
    return stub_alive() ? stub_handler(number, args) : 0; \\
}
""" % (", ".join(f"word {a}" for a in _WORDS), ", ".join(_WORDS))  # noqa: UP031
_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
_UNKNOWN_ERROR = 999
_SPARE_FUNCTIONS = 1000


def load(stub):
    """Build the library, load it so that a later dlopen finds it, and return its path."""
    names = sorted(name for name in dir(stub) if name.startswith("cu"))
    entries = [f"ENTRY({n}{v}, {i})" for i, n in enumerate(names) for v in ("", "_v2")]
    # cuda.core wants an address for every function, even those that it never calls.
    entries += [f"ENTRY(spare{i}, {len(names) + i})" for i in range(_SPARE_FUNCTIONS)]
    path = build(_HEAD + "\n".join(entries) + "\n", "libcuda.so.1")
    lib = ctypes.CDLL(path)
    counts = [getattr(stub, name).__code__.co_argcount - 1 for name in names]

    def address_of(name):
        if name not in names:
            names.append(name)
        number = names.index(name) - len(counts)
        function = lib[name if number < 0 else f"spare{number}"]
        return ctypes.cast(function, ctypes.c_void_p).value

    def handle(number, args):
        if number >= len(counts):
            stub.misuse.append(f"the stub lacks {names[number]}")
            return _UNKNOWN_ERROR
        try:
            return stub.call(names[number], args[: counts[number]])
        except Exception:
            traceback.print_exc()
            stub.misuse.append(f"the stub failed in {names[number]}")
            return _UNKNOWN_ERROR

    stub.address_of = address_of
    stub.handler = _Handler(handle)
    for symbol, function in (
        ("stub_handler", stub.handler),
        ("stub_alive", ctypes.pythonapi.Py_IsInitialized),
    ):
        ctypes.c_void_p.in_dll(lib, symbol).value = ctypes.cast(function, ctypes.c_void_p).value
    return path


def build(source, name, *flags):
    """Compile C source into a shared library, unless that is cached, and return its path."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    path = Path(__file__).parents[3] / "build" / "cuda-stub" / digest / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", *flags, "-xc", "-", "-o"]
            subprocess.run([*command, f"{folder}/lib"], input=source, text=True, check=True)
            os.replace(f"{folder}/lib", path)
    return str(path)

"""Loading a Kokkos Tools library with ctypes, and initializing it as Kokkos would.

The entry points and structures are those of Kokkos_Profiling_C_Interface.h.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from kprof.common.text import visible
from kprof.core import annotations
from kprof.core.kokkos import TOOLS_VARIABLE

INTERFACE_VERSION = 20240906
_SPACE_NAME_SIZE = 64  # bytes, including the terminating NUL
_SETTINGS_SIZE = 256  # bytes of Kokkos_Tools_ToolSettings; the first is `requires_global_fencing`
_DEVICE_SPACE_PREFIXES = ("Cuda", "HIP", "SYCL", "OpenMPTarget")
_FenceFunction = ctypes.CFUNCTYPE(None, c_uint32)


class SpaceHandle(ctypes.Structure):
    """Kokkos_Profiling_SpaceHandle: the name of a memory space."""

    _fields_ = (("name", ctypes.c_char * _SPACE_NAME_SIZE),)


class _ToolInterface(ctypes.Structure):
    """Kokkos_Tools_ToolProgrammingInterface: the functions that a tool may call."""

    _fields_ = (("fence", _FenceFunction), ("reserved", c_void_p * 31))


_ALLOCATION = (SpaceHandle, c_char_p, c_void_p)  # memory space, label, address
_KINDS_WITH_IDS = ("parallel_for", "parallel_reduce", "parallel_scan", "fence")
# The argument types of each entry point, by its name without the prefix `kokkosp_`.
_EVENT_SIGNATURES: dict[str, tuple[Any, ...]] = {
    **{f"begin_{kind}": (c_char_p, c_uint32, c_void_p) for kind in _KINDS_WITH_IDS},
    **{f"end_{kind}": (c_uint64,) for kind in _KINDS_WITH_IDS},
    **{f"{verb}_profile_section": (c_uint32,) for verb in ("start", "stop", "destroy")},
    **{f"dual_view_{verb}": (c_char_p, c_void_p, c_bool) for verb in ("sync", "modify")},
    "create_profile_section": (c_char_p, POINTER(c_uint32)),
    "push_profile_region": (c_char_p,),
    "pop_profile_region": (),
    "profile_event": (c_char_p,),
    "declare_metadata": (c_char_p, c_char_p),
    "allocate_data": (*_ALLOCATION, c_uint64),
    "deallocate_data": (*_ALLOCATION, c_uint64),
    "begin_deep_copy": (*_ALLOCATION, *_ALLOCATION, c_uint64),
    "end_deep_copy": (),
}
_LIFECYCLE_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init_library": (c_int, c_uint64, c_uint32, c_void_p),
    "request_tool_settings": (c_uint32, c_void_p),
    # Kokkos passes the struct by value, but some tools expect a pointer. Passing both suits either
    # kind: the struct goes on the stack, and the pointer in the second argument's register.
    "provide_tool_programming_interface": (c_uint32, _ToolInterface, POINTER(_ToolInterface)),
    "parse_args": (c_int, POINTER(c_char_p)),
    "finalize_library": (),
}

_preloaded: dict[str, ctypes.CDLL] = {}  # by path; loaded by `preload`, but not yet initialized
_keep_alive: list[object] = []  # buffers that were passed to a tool, which may keep the pointers


@functools.lru_cache(maxsize=4096)
def encode_name(name: str) -> bytes:
    """Return a name as a printable C string. It is never empty, since some tools abort on that."""
    return visible(name).encode() or b"(no name)"


@functools.lru_cache(maxsize=64)
def space_handle(name: str) -> SpaceHandle:
    """Return a memory space's handle. Some tools abort on unknown spaces, so those become Host."""
    is_device = name.startswith(_DEVICE_SPACE_PREFIXES) and name.isascii() and name.isalnum()
    return SpaceHandle(name.encode()[: _SPACE_NAME_SIZE - 1] if is_device else b"Host")


def _fence_devices(_dev_id: int) -> None:
    """Wait for all devices. A tool calls this through `_ToolInterface`."""
    with contextlib.suppress(Exception):  # an exception cannot propagate through the tool's C code
        for fence in annotations.device_fences:
            fence("a Kokkos tool's fence", "", 0)


_tool_interface = _ToolInterface(_FenceFunction(_fence_devices))


def _undefined(*_: object) -> None:
    """Do nothing. This replaces each entry point that a tool does not define."""


class Library:
    """A loaded and initialized Kokkos tool.

    `paths` is a chain of libraries. Only the first is called from here; a filter tool then loads
    and calls the next itself. `args` is the `argv` that the tool gets.

    Attributes:
        event_functions: The tool's entry point for each name in `_EVENT_SIGNATURES`.
        wants_fencing: Whether the tool asks for a device fence around each kernel.
    """

    def __init__(self, paths: Sequence[str], args: Sequence[str]) -> None:
        with contextlib.ExitStack() as temporary_copies:
            files = [_uninitialized_file(path, temporary_copies) for path in paths]
            handle = _preloaded.pop(paths[0], None) or _dlopen(files[0])
            for path, file in zip(paths[1:], files[1:], strict=True):
                # A filter opens the next tool with RTLD_GLOBAL. A later copy of that tool would
                # then use the original's variables, unless it is opened with RTLD_DEEPBIND.
                if not _preloaded.pop(path, None):
                    _dlopen(file, getattr(os, "RTLD_DEEPBIND", 0) if file != path else 0)
            # PYFUNCTYPE holds the GIL during a call. Releasing it for each event would be slow,
            # since acquiring it again can take a whole switch interval.
            self.event_functions = _bind(handle, _EVENT_SIGNATURES, ctypes.PYFUNCTYPE)
            self._lifecycle = _bind(handle, _LIFECYCLE_SIGNATURES, ctypes.CFUNCTYPE)
            functions = self.event_functions | self._lifecycle
            if all(function is _undefined for function in functions.values()):
                raise ValueError(
                    f"{paths[0]} is not a Kokkos Tools library: it exports no kokkosp_ function. "
                    'In C++, they must be extern "C"'
                )
            with _chain_in_environment(files):
                self._lifecycle["init_library"](0, INTERFACE_VERSION, 0, None)
        settings = (c_bool * _SETTINGS_SIZE)(True)
        argv = (c_char_p * (len(args) + 1))(*map(os.fsencode, args))
        _keep_alive.append((settings, argv))
        self._lifecycle["request_tool_settings"](1, settings)
        self._lifecycle["provide_tool_programming_interface"](1, _tool_interface, _tool_interface)
        self._lifecycle["parse_args"](len(args), argv)
        self.wants_fencing = bool(settings[0])
        _flush_c_stdout()

    def defines(self, *names: str) -> bool:
        """Return whether the tool defines any of these event entry points."""
        return any(self.event_functions[name] is not _undefined for name in names)

    def finalize(self) -> None:
        """Finalize the tool, which usually prints its report."""
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()  # so that the tool's report comes after the program's output
        self._lifecycle["finalize_library"]()
        _flush_c_stdout()


def preload(path: str) -> None:
    """Load a library now without initializing it, for a `Library` that may be made later."""
    if not _is_loaded(path):
        _preloaded[path] = _dlopen(path)


def _bind(
    handle: ctypes.CDLL, signatures: dict[str, tuple[Any, ...]], prototype: Callable[..., Any]
) -> dict[str, Callable[..., None]]:
    """Return the library's function for each name in `signatures`, or else `_undefined`."""
    functions: dict[str, Callable[..., None]] = {}
    for name, argument_types in signatures.items():
        symbol = f"kokkosp_{name}"
        if hasattr(handle, symbol):
            functions[name] = prototype(None, *argument_types)((symbol, handle))
        else:
            functions[name] = _undefined
    return functions


def _dlopen(path: str, flags: int = 0) -> ctypes.CDLL:
    return ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL | flags)


def _is_loaded(path: str) -> bool:
    try:
        _dlopen(path, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _uninitialized_file(path: str, temporary_copies: contextlib.ExitStack) -> str:
    """Return `path`, or a temporary copy of it if that library is already in use.

    A tool keeps its state in global variables, and can be initialized only once. Loading a copy of
    its file gives a second, independent instance.
    """
    if path in _preloaded or not _is_loaded(path):
        return path
    folder = temporary_copies.enter_context(tempfile.TemporaryDirectory(prefix="kprof-tool-"))
    return shutil.copy(path, folder)


@contextlib.contextmanager
def _chain_in_environment(files: Sequence[str]) -> Iterator[None]:
    """Set KOKKOS_TOOLS_LIBS for C code in this block. A filter reads it to find the next tool."""
    os.putenv(TOOLS_VARIABLE, ";".join(files))
    try:
        yield
    finally:
        if TOOLS_VARIABLE in os.environ:
            os.putenv(TOOLS_VARIABLE, os.environ[TOOLS_VARIABLE])
        else:
            os.unsetenv(TOOLS_VARIABLE)


def _flush_c_stdout() -> None:
    """Flush C's stdout. `os._exit` would lose the buffered text, and a fork would duplicate it."""
    libc = ctypes.CDLL(None)
    with contextlib.suppress(ValueError):
        libc.fflush(c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout"))


os.register_at_fork(before=_flush_c_stdout)

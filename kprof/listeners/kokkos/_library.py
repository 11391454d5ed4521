"""A Kokkos Tools library, loaded and started as Kokkos would (Kokkos_Profiling_C_Interface.h)."""

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from kprof.core import annotations
from kprof.core.kokkos import TOOLS

VERSION = 20240906
_Fence = ctypes.CFUNCTYPE(None, c_uint32)


class Space(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 64),)


class _Interface(ctypes.Structure):
    _fields_ = (("fence", _Fence), ("reserved", c_void_p * 31))


_BLOCK = (Space, c_char_p, c_void_p)
_NUMBERED = ("parallel_for", "parallel_reduce", "parallel_scan", "fence")
_EVENTS: dict[str, tuple[Any, ...]] = {
    **{f"begin_{kind}": (c_char_p, c_uint32, c_void_p) for kind in _NUMBERED},
    **{f"end_{kind}": (c_uint64,) for kind in _NUMBERED},
    **{f"{verb}_profile_section": (c_uint32,) for verb in ("start", "stop", "destroy")},
    **{f"dual_view_{verb}": (c_char_p, c_void_p, c_bool) for verb in ("sync", "modify")},
    "create_profile_section": (c_char_p, POINTER(c_uint32)),
    "push_profile_region": (c_char_p,),
    "pop_profile_region": (),
    "profile_event": (c_char_p,),
    "declare_metadata": (c_char_p, c_char_p),
    "allocate_data": (*_BLOCK, c_uint64),
    "deallocate_data": (*_BLOCK, c_uint64),
    "begin_deep_copy": (*_BLOCK, *_BLOCK, c_uint64),
    "end_deep_copy": (),
}
_STEPS: dict[str, tuple[Any, ...]] = {
    "init_library": (c_int, c_uint64, c_uint32, c_void_p),
    "request_tool_settings": (c_uint32, c_void_p),
    # Kokkos passes the struct by value, and some tools expect a pointer. This serves both.
    "provide_tool_programming_interface": (c_uint32, _Interface, POINTER(_Interface)),
    "parse_args": (c_int, POINTER(c_char_p)),
    "finalize_library": (),
}

_unused: dict[str, ctypes.CDLL] = {}  # loaded by `reserve`, and not yet started
_kept: list[object] = []  # a tool may hold on to its arguments


def _fence(_dev_id: int) -> None:
    with contextlib.suppress(Exception):  # nothing can be raised through the tool
        for wait in annotations.device_fences:
            wait("a Kokkos tool's fence", "", 0)


_interface = _Interface(_Fence(_fence))


def _absent(*_: object) -> None:
    """Stands in for an entry point that the tool does not define."""


class Library:
    """`paths` are the tool, and those that it is to load in turn, as a filter does."""

    def __init__(self, paths: Sequence[str], args: Sequence[str]) -> None:
        with contextlib.ExitStack() as copies:
            files = [_with_new_state(path, copies) for path in paths]
            handle = _unused.pop(paths[0], None) or _open(files[0])
            for path, file in zip(paths[1:], files[1:], strict=True):
                # The tool before it makes it global, and a copy must not bind to the original.
                if not _unused.pop(path, None):
                    _open(file, getattr(os, "RTLD_DEEPBIND", 0) if file != path else 0)
            # An event keeps the GIL: getting it back can take a whole switch interval.
            self.events = _bind(handle, _EVENTS, ctypes.PYFUNCTYPE)
            self._steps = _bind(handle, _STEPS, ctypes.CFUNCTYPE)
            if all(call is _absent for call in (self.events | self._steps).values()):
                raise ValueError(
                    f"{paths[0]} is not a Kokkos Tools library: it exports no kokkosp_ function. "
                    'In C++, they must be extern "C"'
                )
            with _chain(files):
                self._steps["init_library"](0, VERSION, 0, None)
        settings = (c_bool * 256)(True)
        argv = (c_char_p * (len(args) + 1))(*map(os.fsencode, args))
        _kept.append((settings, argv))
        self._steps["request_tool_settings"](1, settings)
        self._steps["provide_tool_programming_interface"](1, _interface, _interface)
        self._steps["parse_args"](len(args), argv)
        self.wants_fencing = bool(settings[0])
        _flush()

    def defines(self, *names: str) -> bool:
        return any(self.events[name] is not _absent for name in names)

    def finalize(self) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()  # so that the tool's report comes after the program's output
        self._steps["finalize_library"]()
        _flush()


def reserve(path: str) -> None:
    """Load a library now, for a `Library` that may be made later."""
    if not _is_loaded(path):
        _unused[path] = _open(path)


def _bind(
    handle: ctypes.CDLL, table: dict[str, tuple[Any, ...]], prototype: Callable[..., Any]
) -> dict[str, Callable[..., None]]:
    return {
        name: prototype(None, *types)((f"kokkosp_{name}", handle))
        if hasattr(handle, f"kokkosp_{name}")
        else _absent
        for name, types in table.items()
    }


def _open(path: str, mode: int = 0) -> ctypes.CDLL:
    return ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL | mode)


def _is_loaded(path: str) -> bool:
    try:
        _open(path, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _with_new_state(path: str, copies: contextlib.ExitStack) -> str:
    """A tool's state is global, and it starts only once. So a second use needs a second file."""
    if path in _unused or not _is_loaded(path):
        return path
    folder = copies.enter_context(tempfile.TemporaryDirectory(prefix="kprof-tool-"))
    return shutil.copy(path, folder)


@contextlib.contextmanager
def _chain(files: Sequence[str]) -> Iterator[None]:
    """A filter finds the next tool in this variable, as it starts."""
    os.putenv(TOOLS, ";".join(files))
    try:
        yield
    finally:
        if TOOLS in os.environ:
            os.putenv(TOOLS, os.environ[TOOLS])
        else:
            os.unsetenv(TOOLS)


def _flush() -> None:
    """Empty C's stdout, which `os._exit` would lose and a fork would double."""
    libc = ctypes.CDLL(None)
    with contextlib.suppress(ValueError):
        libc.fflush(c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout"))


os.register_at_fork(before=_flush)

"""Calls a Kokkos Tools library in the way that Kokkos does.

This module does not import kprof, so under `python -S` it can simulate a C++ program.
"""

import contextlib
import ctypes as c
import os

# Device ids: the type of execution space is in the top byte, and the instance in the low bits.
SERIAL, OPENMP, CUDA, HIP = (space << 24 | 1 for space in range(4))
_INTERFACE_VERSION = 20240906


class Space(c.Structure):
    """Kokkos's handle for a memory space."""

    _fields_ = (("name", c.c_char * 64),)


class Actions(c.Structure):
    """The table of functions that Kokkos offers to a tool. The first one fences."""

    _fields_ = (("functions", c.c_void_p * 32),)


def _as_c_argument(value):
    if isinstance(value, str):
        return value.encode()
    return c.c_uint64(value) if type(value) is int else value


class Kokkos:
    """Loads the tool at `path`, or else the first in KOKKOS_TOOLS_LIBS, and calls its hooks."""

    def __init__(self, path=None):
        self.library = c.CDLL(path or os.environ["KOKKOS_TOOLS_LIBS"].split(";")[0], c.RTLD_GLOBAL)

    def call(self, name, *args):
        """Call `kokkosp_NAME`. An int is passed as 64 bits, and a str as UTF-8."""
        getattr(self.library, f"kokkosp_{name}")(*map(_as_c_argument, args))

    def initialize(self):
        """Make the calls of `Kokkos::initialize`, and set `fencing` to what the tool asks for."""
        self.call("init_library", 0, _INTERFACE_VERSION, 0, None)
        settings = (c.c_bool * 256)(True)
        self.call("request_tool_settings", 1, settings)
        self.fencing = settings[0]
        self.call("declare_metadata", "Kokkos Version", "9.8.7")
        return self

    def begin(self, name, pattern="parallel_for", dev_id=OPENMP):
        event_id = c.c_uint64()
        self.call(f"begin_{pattern}", name, dev_id, c.byref(event_id))
        return event_id.value

    @contextlib.contextmanager
    def span(self, name, pattern="parallel_for", dev_id=OPENMP):
        event_id = self.begin(name, pattern, dev_id)
        yield event_id
        self.call(f"end_{pattern}", event_id)

    def kernel(self, *args, **options):
        with self.span(*args, **options) as event_id:
            return event_id

    def section(self, name):
        section_id = c.c_uint32(0xDEAD)  # Kokkos passes it uninitialized
        self.call("create_profile_section", name, c.byref(section_id))
        return section_id.value

    def allocate(self, space, *block):
        """`block` is the allocation's name, address and size in bytes."""
        self.call("allocate_data", Space(space.encode()), *block)

    def deallocate(self, space, *block):
        self.call("deallocate_data", Space(space.encode()), *block)

    @contextlib.contextmanager
    def copy(self, dst, src, size):
        """`dst` and `src` are each a tuple of a memory space, a name and an address."""
        ends = [(Space(space.encode()), name, ptr) for space, name, ptr in (dst, src)]
        self.call("begin_deep_copy", *ends[0], *ends[1], size)
        yield
        self.call("end_deep_copy")

"""Names and memory spaces, in the forms that no Kokkos tool aborts on."""

import functools

from kprof.common.text import visible
from kprof.listeners.kokkos._library import Space

_DEVICE_SPACES = ("Cuda", "HIP", "SYCL", "OpenMPTarget")


@functools.lru_cache(maxsize=4096)
def text(name: str) -> bytes:
    return visible(name).encode() or b"(no name)"


@functools.lru_cache(maxsize=64)
def space_of(name: str) -> Space:
    is_known = name.startswith(_DEVICE_SPACES) and name.isascii() and name.isalnum()
    return Space(name.encode()[:63] if is_known else b"Host")

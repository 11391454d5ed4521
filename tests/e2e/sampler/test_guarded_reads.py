"""The sampler's reads of memory that may not be mapped, and their cache of pages."""

import ctypes
import mmap
import threading
from pathlib import Path

import pytest

import kprof
from support.raw_samples import needs_sampler

pytestmark = needs_sampler

PAGE = mmap.PAGESIZE
PROT_NONE = 0


class Pages:
    """Pages that each start with their own number, and a `kp_memory` through which to read them."""

    def __init__(self, count):
        self.mapping = mmap.mmap(-1, count * PAGE)
        self.mapping[::PAGE] = bytes(range(count))
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))
        self._library = ctypes.CDLL(str(Path(kprof.__file__).parent / "_native/libkprof.so"))
        self._library.kprof_memory_read.restype = ctypes.c_bool
        self._memory = ctypes.create_string_buffer(1 << 20)  # zeroed, as in a new thread's state
        self.prefetch()

    def prefetch(self):
        self._library.kprof_memory_prefetch(self._memory, threading.get_native_id())

    def read(self, numbers):
        """Return the first byte of each of these pages, or None if it cannot be read."""
        found, byte = [], ctypes.c_ubyte()
        for number in numbers:
            arguments = self._address(number), ctypes.byref(byte), ctypes.c_size_t(1)
            is_read = self._library.kprof_memory_read(self._memory, *arguments)
            found.append(byte.value if is_read else None)
        return found

    def forbid(self, number):
        mprotect = ctypes.CDLL(None).mprotect
        assert mprotect(self._address(number), ctypes.c_size_t(PAGE), PROT_NONE) == 0

    def _address(self, number):
        return ctypes.c_void_p(self._start + number * PAGE)


@pytest.mark.parametrize("count", [1, 3, 12, 13, 40])  # the cache holds 12
def test_after_a_prefetch_no_page_has_its_earlier_contents(count):
    pages = Pages(count)
    assert pages.read(range(count)) == list(range(count))
    pages.mapping[::PAGE] = bytes(range(100, 100 + count))
    pages.prefetch()
    assert pages.read(reversed(range(count))) == list(reversed(range(100, 100 + count)))


def test_only_the_pages_used_since_the_last_prefetch_are_copied_ahead():
    pages = Pages(2)
    pages.read([0, 1])
    pages.prefetch()
    pages.read([1])
    pages.prefetch()
    pages.mapping[::PAGE] = bytes([100, 101])
    assert pages.read([0, 1]) == [100, 1]


@pytest.mark.parametrize("lost", range(3))
def test_a_page_that_can_no_longer_be_read_does_not_affect_the_others(lost):
    pages = Pages(3)
    pages.read(range(3))
    pages.forbid(lost)
    pages.prefetch()
    assert pages.read(range(3)) == [None if number == lost else number for number in range(3)]

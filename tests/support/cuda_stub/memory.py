"""The stub's driver functions for allocations, copies and fills."""

import ctypes
from functools import partial

from support.cuda_stub.machine import Machine, put

POISON = 0xA5  # fills memory that a program must not read: new, freed, or outside an allocation
_ALIGNMENT = _GUARD_BYTES = 256


class Allocation:
    """Memory with a poisoned guard zone on each side."""

    def __init__(self, size):
        self._buffer = ctypes.create_string_buffer(size + 2 * _GUARD_BYTES + _ALIGNMENT)
        ctypes.memset(self._buffer, POISON, len(self._buffer))
        first = ctypes.addressof(self._buffer) + _GUARD_BYTES
        self.address, self.size = first + -first % _ALIGNMENT, size

    def is_overrun(self):
        guards = (self.address - _GUARD_BYTES, self.address + self.size)
        return not all(_is_poisoned(guard, _GUARD_BYTES) for guard in guards)


def _is_poisoned(address, size):
    return ctypes.string_at(address, size).count(POISON) == size


class Memory(Machine):
    def check_memory(self):
        """Finish all work, and report writes outside an allocation, or to one that was freed."""
        self.finish_work()
        freed, self.freed = self.freed, []
        for block in [*self.memory.values(), *freed]:
            if block.is_overrun():
                self._report(block, "a write outside an allocation")
        for block in freed:
            if not _is_poisoned(block.address, block.size):
                self._report(block, "a write to a freed allocation")

    def _report(self, block, fault):
        """Report a block once, and keep it for good, since the program may go on using it."""
        self.misuse.append(f"{fault} of {block.size} bytes")
        self.memory.pop(block.address, None)
        self.damaged.append(block)

    def cuMemAlloc(self, out, size):
        self.refuse_if_unsafe_in_capture()
        self.cuMemAllocAsync(out, size)

    def cuMemAllocAsync(self, out, size):
        block = Allocation(size)
        self.memory[block.address] = block
        put(out, block.address)

    def cuMemFree(self, address):
        """Work that is already queued may still use the memory, as on a real driver."""
        self.refuse_if_unsafe_in_capture()
        self._free(address, self.idle_at())

    def cuMemFreeAsync(self, address, stream):
        self._free(address, self.enqueue(self.stream(stream), 0))

    def _free(self, address, when):
        block = self.memory.pop(address, None)

        def poison():
            ctypes.memset(address, POISON, block.size)
            self.freed.append(block)

        if block and self.runs_kernels:
            self.schedule(when, poison)

    def cuMemHostGetDevicePointer(self, out, address):
        put(out, address)

    def cuMemHostRegister(self):
        pass

    def _transfer(self, kind, name, size, stream, action):
        """Queue a copy or a fill, and return the time at which it ends."""
        ns = self.copy_ns + size // self.bytes_per_ns
        return self.enqueue(self.stream(stream), ns, kind, name, action)

    def _copy(self, name, dst, src, size, stream, blocks):
        end = self._transfer("copy", name, size, stream, partial(ctypes.memmove, dst, src, size))
        self.advance(end - self.now if blocks else self.launch_ns)
        return end

    def cuMemcpyHtoD(self, dst, src, size):
        self._copy("HtoD", dst, src, size, 0, True)

    def cuMemcpyDtoH(self, dst, src, size):
        self._copy("DtoH", dst, src, size, 0, True)

    def cuMemcpyDtoD(self, dst, src, size):
        self._copy("DtoD", dst, src, size, 0, False)

    def cuMemcpyHtoDAsync(self, dst, src, size, stream):
        """A real driver has read pageable memory when it returns, and numba may then free it.

        Pinned memory is read when the copy runs. So is memory that a queued copy may yet write.
        """
        pinned = any(0 <= src - each.address < each.size for each in list(self.memory.values()))
        if not pinned and self.downloads_end <= self.now:
            src = ctypes.string_at(src, size)
        self._copy("HtoD", dst, src, size, stream, False)

    def cuMemcpyDtoHAsync(self, dst, src, size, stream):
        end = self._copy("DtoH", dst, src, size, stream, False)
        self.downloads_end = max(self.downloads_end, end)

    def cuMemcpyDtoDAsync(self, dst, src, size, stream):
        self._copy("DtoD", dst, src, size, stream, False)

    def cuMemsetD8(self, dst, value, size):
        self.cuMemsetD8Async(dst, value, size, 0)

    def cuMemsetD8Async(self, dst, value, size, stream):
        fill = partial(ctypes.memset, dst, value & 0xFF, size)
        self._transfer("fill", "memset", size, stream, fill)

    cuMemAllocManaged = cuMemHostAlloc = cuMemAlloc
    cuMemAllocFromPoolAsync = cuMemAllocAsync
    cuMemFreeHost = cuMemFree
    cuMemHostUnregister = cuMemHostRegister

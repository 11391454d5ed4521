"""The stub's driver functions for devices, contexts and modules. It has two sm_90 devices."""

import ctypes
import os
from ctypes import c_int

from support.cuda_stub.graphs import Graphs
from support.cuda_stub.kernels import Kernel
from support.cuda_stub.machine import (
    CONTEXT_IS_DESTROYED,
    NOT_INITIALIZED,
    NOT_SUPPORTED,
    Context,
    low_32_bits,
    put,
)
from support.cuda_stub.memory import Memory
from support.cuda_stub.queues import Queues

_POINTER_CONTEXT = 1  # a CUpointer_attribute
# By CUdevice_attribute. Every other attribute is 0.
_ATTRIBUTES = {
    1: 1024,  # MAX_THREADS_PER_BLOCK
    2: 1024,  # MAX_BLOCK_DIM_X
    3: 1024,  # MAX_BLOCK_DIM_Y
    4: 64,  # MAX_BLOCK_DIM_Z
    5: 2**31 - 1,  # MAX_GRID_DIM_X
    6: 65535,  # MAX_GRID_DIM_Y
    7: 65535,  # MAX_GRID_DIM_Z
    8: 49152,  # MAX_SHARED_MEMORY_PER_BLOCK
    10: 32,  # WARP_SIZE
    16: 132,  # MULTIPROCESSOR_COUNT
    19: 1,  # CAN_MAP_HOST_MEMORY
    39: 2048,  # MAX_THREADS_PER_MULTIPROCESSOR
    41: 1,  # UNIFIED_ADDRESSING
    75: 9,  # COMPUTE_CAPABILITY_MAJOR
    76: 0,  # COMPUTE_CAPABILITY_MINOR
    83: 1,  # MANAGED_MEMORY
    115: 1,  # MEMORY_POOLS_SUPPORTED
}
_TEXT = ctypes.create_string_buffer(b"an error of the stub driver")


class Driver(Queues, Memory, Graphs):
    """The whole stub. Each `cu*` method implements the driver function of that name.

    A method gets its arguments as 64-bit integers, and may leave out the last ones. It returns an
    error code, or None for success.
    """

    def cuInit(self):
        if self.pid not in (None, os.getpid()):
            return NOT_INITIALIZED
        self.pid = os.getpid()
        return 0

    def cuGetProcAddress(self, name, out):
        put(out, self.address_of(ctypes.string_at(name).decode()))

    def cuGetExportTable(self):
        return NOT_SUPPORTED

    def cuGetErrorName(self, code, out):
        put(out, ctypes.addressof(_TEXT))

    def cuDriverGetVersion(self, out):
        put(out, 13050, c_int)

    def cuDeviceGetCount(self, out):
        put(out, len(self.contexts), c_int)

    def cuDeviceGet(self, out, number):
        put(out, low_32_bits(number), c_int)

    def cuDeviceGetName(self, out):
        ctypes.memmove(out, b"Stub\0", 5)

    def cuDeviceGetUuid(self, out, device):
        ctypes.memset(out, low_32_bits(device), 16)

    def cuDeviceGetAttribute(self, out, attribute):
        put(out, _ATTRIBUTES.get(low_32_bits(attribute), 0), c_int)

    def cuDeviceComputeCapability(self, major, minor):
        put(major, 9, c_int)
        put(minor, 0, c_int)

    def cuMemGetInfo(self, free, total):
        put(free, 1 << 34)
        put(total, 1 << 34)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self.contexts[low_32_bits(device)].active = True
        put(out, self.contexts[low_32_bits(device)].handle)

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        put(active, self.contexts[low_32_bits(device)].active, c_int)

    def cuDevicePrimaryCtxReset(self, device):
        """The next context has the same handle, as on a real driver."""
        old = self.contexts[low_32_bits(device)]
        for table in (self.streams, self.events):
            for handle in [handle for handle, item in table.items() if item.context is old]:
                del table[handle]
        self.contexts[old.device] = Context(old.device)

    def cuCtxGetCurrent(self, out):
        put(out, self.context().handle if self.thread.stack else 0)

    def cuCtxGetDevice(self, out):
        put(out, self.context().device, c_int)

    def cuCtxGetId(self, handle, out):
        context = self.contexts[handle & 1] if handle else self.context()
        return put(out, context.id) if context.active else CONTEXT_IS_DESTROYED

    def cuCtxPushCurrent(self, handle):
        self.contexts[handle & 1].active = True
        self.thread.stack.append(handle & 1)

    def cuCtxPopCurrent(self, out):
        put(out, self.context().handle)
        self.thread.stack.pop()

    def cuCtxSetCurrent(self, handle):
        del self.thread.stack[-1:]
        if handle:
            self.cuCtxPushCurrent(handle)

    def _new_named_handle(self, out):
        self.names[handle := 0x4000000 + len(self.names)] = ""
        put(out, handle)
        return handle

    def cuModuleLoadDataEx(self, out):
        self._new_named_handle(out)
        self.advance(self.load_ns)

    def cuModuleGetFunction(self, out, module, name):
        handle = self._new_named_handle(out)
        self.names[handle] = ctypes.string_at(name).decode()
        self.loaded_kernels[handle] = Kernel(self.names[handle])

    def cuModuleGetGlobal(self, out, size):
        variable = ctypes.c_uint64()
        self.cuMemAllocAsync(ctypes.addressof(variable), 4)
        put(variable.value, 0, c_int)
        put(out, variable.value)
        put(size, 4)

    def cuFuncGetAttribute(self, out, attribute):
        put(out, 256 if low_32_bits(attribute) == 0 else 0, c_int)  # 0 asks for the largest block

    def cuOccupancyMaxPotentialBlockSize(self, grid, block):
        put(grid, 264, c_int)
        put(block, 256, c_int)

    def cuPointerGetAttribute(self, out, attribute):
        """numba-cuda-mlir asks for each array's context. The stub gives the current one."""
        if low_32_bits(attribute) != _POINTER_CONTEXT:
            return NOT_SUPPORTED
        return put(out, self.context().handle)

    def cuLinkCreate(self, count, keys, values, out):
        self._new_named_handle(out)

    def cuLinkComplete(self, state, out, size):
        put(out, ctypes.addressof(_TEXT))
        put(size, len(_TEXT))

    def cuDeviceGetMemPool(self, out):
        self._new_named_handle(out)

    def cuMemPoolGetAttribute(self, pool, attribute, out):
        put(out, 0)

    def cuModuleUnload(self):
        pass

    cuGetErrorString = cuGetErrorName
    cuLibraryLoadData = cuModuleLoadDataEx
    cuLibraryGetKernel = cuModuleGetFunction
    cuLibraryGetGlobal = cuModuleGetGlobal
    cuKernelGetAttribute = cuFuncGetAttribute
    cuIpcOpenMemHandle = cuGetExportTable
    cuLibraryUnload = cuLinkAddData = cuLinkAddFile = cuLinkDestroy = cuModuleUnload
    cuDevicePrimaryCtxRelease = cuMemPoolSetAttribute = cuModuleUnload

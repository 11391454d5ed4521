"""The rest of the stub's driver API: two sm_90 devices, their contexts, and modules."""

import ctypes
import os
from ctypes import c_int

from support.cuda_stub.machine import CONTEXT_IS_DESTROYED, NOT_INITIALIZED, Context
from support.cuda_stub.queues import Queues, low, put

_NOT_SUPPORTED = 801
# Threads in a block, block and grid sizes, warp size, processors, mapping, threads in a processor,
# unified addresses, capability, managed memory, pools.
_ATTRIBUTES = {1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535, 8: 49152}
_ATTRIBUTES |= {10: 32, 16: 132, 19: 1, 39: 2048, 41: 1, 75: 9, 76: 0, 83: 1, 115: 1}
_TEXT = ctypes.create_string_buffer(b"an error of the stub driver")


class Driver(Queues):
    def cuInit(self):
        if self.pid not in (None, os.getpid()):
            return NOT_INITIALIZED
        self.pid = os.getpid()
        return 0

    def cuGetProcAddress(self, name, out):
        put(out, self.address_of(ctypes.string_at(name).decode()))

    def cuGetExportTable(self):
        return _NOT_SUPPORTED

    def cuGetErrorName(self, code, out):
        put(out, ctypes.addressof(_TEXT))

    def cuDriverGetVersion(self, out):
        put(out, 13050, c_int)

    def cuDeviceGetCount(self, out):
        put(out, len(self.contexts), c_int)

    def cuDeviceGet(self, out, number):
        put(out, low(number), c_int)

    def cuDeviceGetName(self, out):
        ctypes.memmove(out, b"Stub\0", 5)

    def cuDeviceGetUuid(self, out, device):
        ctypes.memset(out, low(device), 16)

    def cuDeviceGetAttribute(self, out, attribute):
        put(out, _ATTRIBUTES.get(low(attribute), 0), c_int)

    def cuDeviceComputeCapability(self, major, minor):
        put(major, 9, c_int)
        put(minor, 0, c_int)

    def cuMemGetInfo(self, free, total):
        put(free, 1 << 34)
        put(total, 1 << 34)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self.contexts[low(device)].active = True
        put(out, self.contexts[low(device)].handle)

    def cuDevicePrimaryCtxReset(self, device):
        """The next context has the same handle, as on a real driver."""
        old = self.contexts[low(device)]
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

    def _give_handle(self, out):
        self.names[handle := 0x4000000 + len(self.names)] = ""
        put(out, handle)
        return handle

    def cuModuleLoadDataEx(self, out):
        self._give_handle(out)
        self.advance(self.load_ns)

    def cuModuleGetFunction(self, out, module, name):
        self.names[self._give_handle(out)] = ctypes.string_at(name).decode()

    def cuModuleGetGlobal(self, out, size):
        self.cuMemAlloc(out, 4)
        put(size, 4)

    def cuFuncGetAttribute(self, out, attribute):
        put(out, 256 if low(attribute) == 0 else 0, c_int)  # 0 asks for the largest block

    def cuOccupancyMaxPotentialBlockSize(self, grid, block):
        put(grid, 264, c_int)
        put(block, 256, c_int)

    def cuLinkCreate(self, count, keys, values, out):
        self._give_handle(out)

    def cuLinkComplete(self, state, out, size):
        put(out, ctypes.addressof(_TEXT))
        put(size, len(_TEXT))

    def cuDeviceGetMemPool(self, out):
        self._give_handle(out)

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

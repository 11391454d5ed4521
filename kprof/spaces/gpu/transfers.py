"""Copies to, from and on a device.

Only the array's own bytes cross the bus, in one transfer. Gaps are removed on the host, and layouts
are changed by a kernel on the device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from kprof.common.devices import device_id
from kprof.core.backend import engine
from kprof.integrations.cuda import collect, timed_on_device
from kprof.integrations.numba.compilation import compiling
from kprof.spaces import layouts
from kprof.spaces.gpu import kernels, launches, memory, target
from kprof.spaces.gpu.package import driver
from kprof.spaces.host import Serial
from kprof.spaces.view import View, scratch
from kprof.tracefile import layout as fmt

Step = Callable[[], object]

# The loaded `assign` kernels, by context and argument types.
_loaded: dict[Any, Callable[..., None]] = {}


class _Transfer:
    """The steps of one copy. Constructing it allocates and compiles, but copies nothing.

    No step may refer to this object: that reference cycle would keep the source and the destination
    alive until the next garbage collection.
    """

    def __init__(self, dst: View, src: Any, space: Any, site: tuple[str, int]) -> None:
        self._space, self._raw, self._site = space, space.stream, site
        self.before: list[Step] = []  # on the host
        self.queued: list[Step] = []
        self.after: list[Step] = []  # on the host, once the queued steps have finished
        self.buffers: list[Any] = [dst, src]
        if not dst.size:
            return
        if not isinstance(src, View):
            self._fill(dst, src)
        elif src.space._device is None:
            self._upload(dst, src)
        elif dst.space._device is None:
            self._download(dst, src)
        else:
            self._copy_on_device(dst, src)

    def _upload(self, dst: View, src: View) -> None:
        """Plan a copy from the host to the device."""
        packed_src = src if _is_packed(src, src) else self._scratch(dst, Serial())
        packed_dst = dst if _is_packed(dst, packed_src) else self._scratch(packed_src, self._space)
        if packed_src is not src:
            self.before.append(lambda: np.copyto(packed_src.array, src.array))
        self._copy_bytes(driver.host_to_device, packed_dst, packed_src)
        if packed_dst is not dst:
            self._assign(dst, packed_dst)

    def _download(self, dst: View, src: View) -> None:
        """Plan a copy from the device to the host."""
        packed_dst = dst if _is_packed(dst, dst) else self._scratch(src, Serial())
        packed_src = src if _is_packed(src, packed_dst) else self._scratch(packed_dst, self._space)
        if packed_src is not src:
            self._assign(packed_src, src)
        self._copy_bytes(driver.device_to_host, packed_dst, packed_src)
        if packed_dst is not dst:
            self.after.append(lambda: np.copyto(dst.array, packed_dst.array))

    def _copy_on_device(self, dst: View, src: View) -> None:
        """Plan a copy within the device. If the two overlap, it goes through a scratch view."""
        written = layouts.address_range(dst.array, memory.address_of(dst.array))
        read = layouts.address_range(src.array, memory.address_of(src.array))
        if written.start < read.stop and read.start < written.stop:
            temporary = self._scratch(dst, self._space)
            self._copy_on_device(temporary, src)
            self._copy_on_device(dst, temporary)
        elif _is_packed(dst, dst) and _is_packed(src, dst):
            self._copy_bytes(driver.device_to_device, dst, src)
        else:
            self._assign(dst, src)

    def _fill(self, dst: View, value: Any) -> None:
        """Plan a fill: a memset if every byte is the same, or else a kernel."""
        if _is_packed(dst, dst) and len(set(value.tobytes())) == 1:
            block, byte = memory.as_bytes(dst.array), value.tobytes()[0]
            self.queued.append(partial(driver.device_memset, block, byte, dst.nbytes, self._raw))
        else:
            self._assign(dst, value.view(memory.word_of(dst.dtype))[()])

    def _scratch(self, like: View, space: Any) -> View:
        self.buffers.append(view := scratch(like, space, like._order))
        return view

    def _copy_bytes(self, transfer: Any, dst: View, src: View) -> None:
        """Plan a call of the driver's function `transfer`, for two packed views of one layout."""
        blocks = (memory.as_bytes(dst.array), memory.as_bytes(src.array))
        self.queued.append(partial(transfer, *blocks, dst.nbytes, self._raw))

    def _assign(self, dst: View, src: Any) -> None:
        """Plan a kernel that assigns `src`, a device view or a scalar, to `dst`."""
        from_scalar = not isinstance(src, View)
        # Use the axis order of `dst`, so that neighbouring threads write to neighbouring addresses.
        destination = memory.as_words(dst.array, dst._order)
        source = src if from_scalar else memory.as_words(src.array, dst._order)
        types = (launches.type_of(destination), launches.type_of(source))
        key = (launches.context_of(self._space), types)
        if key not in _loaded:
            with compiling("deep_copy", *self._site) as count_compilation, global_compiler_lock:
                count_compilation()
                _loaded[key] = target.load(kernels.assign(dst.ndim, from_scalar), types)
        blocks = target.blocks_for(dst.size, target.MAX_BLOCKS)
        self.queued.append(partial(_loaded[key], blocks, self._raw, destination, source))


def _is_packed(view: View, like: View) -> bool:
    """Whether `view` is packed in the axis order of `like`."""
    return layouts.is_packed(view.array, like._order)


def copy(
    dst: View, src: Any, space: Any, manager: Any, site: tuple[str, int], blocking: bool
) -> None:
    """Copy on `space`, inside `manager`, which records the copy's events.

    If `blocking`, wait for the whole device first, and for the copy afterwards.
    """
    stream = space._stream
    with stream.current():
        transfer = _Transfer(dst, src, space, site)
        if blocking:  # work on any stream may still be using either side
            whole_device_id = device_id("Cuda", space.device, 0)
            with engine.Span(fmt.FENCE, "deep_copy: wait for earlier work", whole_device_id, *site):
                stream.wait(whole_device=True)
        elif transfer.before:  # a copy that is queued here may still be filling the source
            with engine.Span(fmt.FENCE, "deep_copy: wait to pack", space.dev_id, *site):
                stream.wait()
        stream.before_queueing()
        with timed_on_device(manager, stream.raw):
            for step in transfer.before + transfer.queued:
                step()
            if blocking or transfer.after:
                stream.wait()
            else:
                stream.hold(transfer.buffers)
            for step in transfer.after:
                step()
        collect()

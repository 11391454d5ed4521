"""Copies that touch a device. Only the array's own bytes cross the bus, in one transfer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import driver

from kprof.common.devices import device_id
from kprof.core.backend import engine
from kprof.integrations import cuda as profiling
from kprof.integrations.numba.compilation import compiling
from kprof.spaces import layouts
from kprof.spaces.gpu import kernels, launches, memory, target
from kprof.spaces.host import Serial
from kprof.spaces.view import View, scratch
from kprof.tracefile import layout as fmt

Step = Callable[[], object]

_loaded: dict[Any, Callable[..., None]] = {}  # one for each rank, word and kind of strides


class _Transfer:
    """The steps of one copy. Planning allocates and compiles; it writes nothing.

    No step may refer to the transfer: that cycle would keep both sides' memory until a collection.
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
            self._move(dst, src)

    def _upload(self, dst: View, src: View) -> None:
        staged = src if _is_packed(src, src) else self._scratch(dst, Serial())
        landing = dst if _is_packed(dst, staged) else self._scratch(staged, self._space)
        if staged is not src:
            self.before.append(lambda: np.copyto(staged.array, src.array))
        self._bytes(driver.host_to_device, landing, staged)
        if landing is not dst:
            self._assign(dst, landing)

    def _download(self, dst: View, src: View) -> None:
        landing = dst if _is_packed(dst, dst) else self._scratch(src, Serial())
        staged = src if _is_packed(src, landing) else self._scratch(landing, self._space)
        if staged is not src:
            self._assign(staged, src)
        self._bytes(driver.device_to_host, landing, staged)
        if landing is not dst:
            self.after.append(lambda: np.copyto(dst.array, landing.array))

    def _move(self, dst: View, src: View) -> None:
        one, other = (layouts.extent_of(v.array, memory.address_of(v.array)) for v in (dst, src))
        if one.start < other.stop and other.start < one.stop:
            between = self._scratch(dst, self._space)
            self._move(between, src)
            self._move(dst, between)
        elif _is_packed(dst, dst) and _is_packed(src, dst):
            self._bytes(driver.device_to_device, dst, src)
        else:
            self._assign(dst, src)

    def _fill(self, dst: View, value: Any) -> None:
        if _is_packed(dst, dst) and len(set(value.tobytes())) == 1:
            block, byte = memory.as_bytes(dst.array), value.tobytes()[0]
            self.queued.append(partial(driver.device_memset, block, byte, dst.nbytes, self._raw))
        else:
            self._assign(dst, value.view(memory.word_of(dst.dtype))[()])

    def _scratch(self, like: View, space: Any) -> View:
        self.buffers.append(view := scratch(like, space, like._order))
        return view

    def _bytes(self, transfer: Any, dst: View, src: View) -> None:
        blocks = (memory.as_bytes(dst.array), memory.as_bytes(src.array))
        self.queued.append(partial(transfer, *blocks, dst.nbytes, self._raw))

    def _assign(self, dst: View, src: Any) -> None:
        from_scalar = not isinstance(src, View)
        # In the order of `dst`, so that neighbouring threads write to neighbouring addresses.
        to = memory.as_words(dst.array, dst._order)
        source = src if from_scalar else memory.as_words(src.array, dst._order)
        types = (launches.type_of(to), launches.type_of(source))
        key = (launches.place_of(self._space), types)
        if key not in _loaded:
            with compiling("deep_copy", *self._site) as count_it, global_compiler_lock:
                count_it()
                _loaded[key] = target.load(kernels.assign(dst.ndim, from_scalar), types)
        blocks = target.blocks_for(dst.size, target.MOST_BLOCKS)
        self.queued.append(partial(_loaded[key], blocks, self._raw, to, source))


def _is_packed(view: View, like: View) -> bool:
    return layouts.is_packed(view.array, like._order)


def copy(
    dst: View, src: Any, space: Any, manager: Any, site: tuple[str, int], blocking: bool
) -> None:
    """Copy on `space`, inside `manager`, which emits the copy's events."""
    stream = space._stream
    with stream.current():
        transfer = _Transfer(dst, src, space, site)
        if blocking:  # work on any stream may still be using either side
            everywhere = device_id("Cuda", space.device, 0)
            with engine.Span(fmt.FENCE, "deep_copy: wait for earlier work", everywhere, *site):
                stream.wait(whole_device=True)
        elif transfer.before:  # a copy that is queued here may still be filling the source
            with engine.Span(fmt.FENCE, "deep_copy: wait to pack", space.dev_id, *site):
                stream.wait()
        stream.make_way()
        with profiling.queued(manager, stream.raw):
            for step in transfer.before + transfer.queued:
                step()
            if blocking or transfer.after:
                stream.wait()
            else:
                stream.hold(transfer.buffers)
            for step in transfer.after:
                step()
        profiling.collect()

"""`deep_copy`, which copies between any two spaces and layouts, or fills with a scalar."""

import contextlib
from typing import Any

import numpy as np

from kprof.core import detailed_events
from kprof.core.annotations import caller_location
from kprof.events import AllocDescriptor
from kprof.spaces.base import Space, checked_space, memory_of
from kprof.spaces.host import Serial
from kprof.spaces.view import View, is_device_array, scratch

_SERIAL = Serial()


def deep_copy(dst: Any, src: Any, space: Space | None = None) -> None:
    """Copy a view, an array or a scalar into a view or an array.

    Without `space`, wait for earlier work on the device, and then for the copy. With `space`, queue
    the copy on that space: do not use `dst` or `src` until its next fence.
    """
    target = _as_view("dst", dst)
    source = src if np.isscalar(src) else _as_view("src", src)
    copy(target, source, None if space is None else checked_space(space), caller_location())


def copy(dst: View, src: Any, space: Space | None, site: tuple[str, int]) -> None:
    """Implement `deep_copy`. `src` is a view or a scalar; `site` is the caller's file and line."""
    src = _checked(dst, src, space)
    views = [dst, src] if isinstance(src, View) else [dst]
    device_spaces = [view.space for view in views if view.space._device is not None]
    # A copy between two devices goes through the host.
    if len({device_space._device for device_space in device_spaces}) > 1:
        on_host = scratch(src, _SERIAL, src._order)
        copy(on_host, src, None, site)
        return copy(dst, on_host, None, site)

    destination = dst._block()
    if isinstance(src, View):
        source = src._block()
    else:
        # A fill moves nothing between memory spaces, so its source is in the destination's.
        source = AllocDescriptor(destination.space, "Scalar", 0, destination.size)
    copy_space = space
    if copy_space is None:
        copy_space = device_spaces[0] if device_spaces else _SERIAL
    name = f"{source.name} -> {destination.name}"
    manager = detailed_events.copying(name, destination, source, copy_space.dev_id, *site)
    if device_spaces:
        from kprof.spaces.gpu import transfers

        return transfers.copy(dst, src, copy_space, manager, site, blocking=space is None)
    with manager:
        np.copyto(dst.array, src.array if isinstance(src, View) else src)
    return None


def _as_view(role: str, value: Any) -> View:
    """Return `value` as a view. `role` is "src" or "dst", for the error message."""
    if isinstance(value, View):
        return value
    if isinstance(value, np.ndarray) or is_device_array(value):
        return View.wrap("array", value)
    scalar = ", or a scalar" if role == "src" else ""
    raise TypeError(
        f"deep_copy: {role} must be a View or an array{scalar}, not a {type(value).__name__}"
    )


def _checked(dst: View, src: Any, space: Space | None) -> Any:
    """Check that the copy is possible. Return `src`, with a scalar converted to `dst`'s dtype."""
    is_view = isinstance(src, View)
    views = [dst, src] if is_view else [dst]
    prefix = f"cannot copy {src.label if is_view else src!r} into {dst.label!r}"
    for view in views:
        if view.array is None:
            raise ValueError(f"{prefix}: {view.label!r} has no storage")
    if is_view and src.shape != dst.shape:
        raise ValueError(f"{prefix}: their shapes differ, {src.shape} and {dst.shape}")
    if is_view and src.dtype != dst.dtype:
        raise TypeError(
            f"{prefix}: their dtypes differ, {src.dtype} and {dst.dtype}. Convert in a parallel_for"
        )
    if dst.space._device is None and not dst.array.flags.writeable:
        raise ValueError(f"{prefix}: {dst.label!r} is read-only")
    devices = {view.space._device for view in views}
    if space is not None and (space._device not in devices or devices - {None, space._device}):
        locations = " and ".join(
            f"{v.label!r} is in {memory_of(v.space._device)}" for v in views[::-1]
        )
        raise ValueError(
            f"{prefix} on {space!r}: {locations}. Leave out space=, or give the space of either one"
        )
    if is_view:
        return src
    if not isinstance(src, str | bytes) and (dst.dtype.kind == "c" or not np.iscomplexobj(src)):
        with (
            contextlib.suppress(ArithmeticError, TypeError, ValueError),
            np.errstate(all="raise", under="ignore"),
        ):
            value = np.array(src).astype(dst.dtype)
            if dst.dtype.kind not in "biu" or value.item() == src:
                return value
    raise TypeError(f"{prefix}: {dst.dtype} cannot hold that value")

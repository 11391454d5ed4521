"""`deep_copy`: between any two spaces and layouts, or from a scalar."""

import contextlib
from typing import Any

import numpy as np

from kprof.core import detailed_events
from kprof.core.annotations import caller_site
from kprof.events import AllocDescriptor
from kprof.spaces.base import Space, checked_space, memory_of
from kprof.spaces.host import Serial
from kprof.spaces.view import View, is_device_array, scratch

_SERIAL = Serial()


def deep_copy(dst: Any, src: Any, space: Space | None = None) -> None:
    """Copy a view, an array or a scalar into a view or an array.

    With no `space`, wait for earlier work on the device and then for the copy. With one, queue the
    copy there: leave both sides alone until its next fence.
    """
    target = _as_view("dst", dst)
    source = src if np.isscalar(src) else _as_view("src", src)
    copy(target, source, None if space is None else checked_space(space), caller_site())


def copy(dst: View, src: Any, space: Space | None, site: tuple[str, int]) -> None:
    """`src` is a view or a scalar. `site` is the user's file and line."""
    src = _checked(dst, src, space)
    views = [dst, src] if isinstance(src, View) else [dst]
    devices = [view.space for view in views if view.space._device is not None]
    if len({each._device for each in devices}) > 1:
        between = scratch(src, _SERIAL, src._order)
        copy(between, src, None, site)
        return copy(dst, between, None, site)

    to = dst._block()
    # A fill moves nothing between spaces, so its source is in the same one.
    source = src._block() if len(views) > 1 else AllocDescriptor(to.space, "Scalar", 0, to.size)
    runner = space or (devices[0] if devices else _SERIAL)
    name = f"{source.name} -> {to.name}"
    manager = detailed_events.copying(name, to, source, runner.dev_id, *site)
    if devices:
        from kprof.spaces.gpu import transfers

        return transfers.copy(dst, src, runner, manager, site, blocking=space is None)
    with manager:
        np.copyto(dst.array, src.array if len(views) > 1 else src)
    return None


def _as_view(role: str, value: Any) -> View:
    if isinstance(value, View):
        return value
    if isinstance(value, np.ndarray) or is_device_array(value):
        return View.wrap("array", value)
    scalar = ", or a scalar" * (role == "src")
    raise TypeError(
        f"deep_copy: {role} must be a View or an array{scalar}, not a {type(value).__name__}"
    )


def _checked(dst: View, src: Any, space: Space | None) -> Any:
    """Return the source, with a scalar converted. Raise if anything is wrong."""
    is_view = isinstance(src, View)
    views = [dst, src] if is_view else [dst]
    start = f"cannot copy {src.label if is_view else src!r} into {dst.label!r}"
    for view in views:
        if view.array is None:
            raise ValueError(f"{start}: {view.label!r} has no storage")
    if is_view and src.shape != dst.shape:
        raise ValueError(f"{start}: their shapes differ, {src.shape} and {dst.shape}")
    if is_view and src.dtype != dst.dtype:
        raise TypeError(
            f"{start}: their dtypes differ, {src.dtype} and {dst.dtype}. Convert in a parallel_for"
        )
    if dst.space._device is None and not dst.array.flags.writeable:
        raise ValueError(f"{start}: {dst.label!r} is read-only")
    places = {view.space._device for view in views}
    if space is not None and (space._device not in places or places - {None, space._device}):
        where = " and ".join(f"{v.label!r} is in {memory_of(v.space._device)}" for v in views[::-1])
        raise ValueError(f"{start} on {space!r}: {where}. Leave out space=, or give one of theirs")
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
    raise TypeError(f"{start}: {dst.dtype} cannot hold that value")

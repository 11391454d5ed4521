"""JAX: waiting for its arrays, noticing spans that do not, and keeping annotated pytrees whole.

This is imported only once the program has imported JAX.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax

# These are imported by name so that a JAX without one fails here, once, and not inside a span.
from jax._src.core import trace_state_clean
from jax._src.xla_bridge import backends, backends_are_initialized
from jax.core import Tracer

from kprof.core import annotations
from kprof.core.annotations import Annotation
from kprof.core.backend import engine
from kprof.core.options import fences_are_forced
from kprof.integrations import lazy_results
from kprof.tracefile import layout as fmt

# Checking a `with` block means looking at every live array. So after this many entries, a block is
# checked only when the number of its entries is a power of two.
_ALWAYS_CHECKED_ENTRIES = 8
_entries: Counter[tuple[int, str]] = Counter()  # by epoch and name


def install() -> None:
    """Hook `kprof.fence`, the annotations and the decorator."""
    annotations.library_waits.append(lambda: _wait(_pending_arrays()))
    annotations.library_wrappers.append(_wrap_pytree)
    annotations.declaring_class = _CheckedKernel
    lazy_results.add_check(_check_value)


def _pending_arrays() -> list[Any]:
    """Return the arrays that JAX has not finished computing."""
    if not backends_are_initialized():
        return []  # asking for the arrays would start JAX's threads, and claim its devices
    arrays = (array for backend in backends().values() for array in backend.live_arrays())
    return list(filter(_is_pending, arrays))


def _is_pending(array: Any) -> bool:
    try:
        return not (array.is_deleted() or array.is_ready())
    except RuntimeError:  # another thread has just deleted it, or its computation failed
        return False


def _wait(arrays: Iterable[Any]) -> None:
    for array in arrays:
        # A failed computation raises its error again when the program reads the array.
        with contextlib.suppress(RuntimeError):
            array.block_until_ready()


def _check_value(span: Annotation, value: Any) -> str | None:
    """Return why a value that `span`'s call returned is not yet computed, or None if it is."""
    if issubclass(type(value), Tracer):
        return fmt.JAX_TRACED
    if not (issubclass(type(value), jax.Array) and _is_pending(value)):
        return None
    if not fences_are_forced():
        return fmt.JAX_PENDING
    _wait(_pending_arrays())
    return None


class _CheckedKernel(Annotation):
    """A kernel that declares bytes or flops. As a `with` block, it notices work that it leaves.

    A block has no result to look at, so this compares the arrays that are pending before and after.
    """

    __slots__ = ("_pending_before",)
    _pending_before: set[int] | None

    def __enter__(self) -> None:
        self._pending_before = None
        if epoch := engine.live_epoch():
            if len(_entries) >= lazy_results.MAX_NAMES:
                _entries.clear()
            _entries[epoch, self._name] = count = _entries[epoch, self._name] + 1
            if fences_are_forced():
                _wait(_pending_arrays())
            elif count <= _ALWAYS_CHECKED_ENTRIES or count.bit_count() == 1:
                self._pending_before = set(map(id, _pending_arrays()))
        super().__enter__()

    def __exit__(self, *exception: object) -> None:
        is_recording = engine.live_epoch()
        try:
            if is_recording and fences_are_forced():
                _wait(_pending_arrays())
        finally:
            super().__exit__(*exception)
        before = self._pending_before
        if is_recording and not trace_state_clean():
            lazy_results.note(self, fmt.JAX_TRACED)
        elif is_recording and before is not None and set(map(id, _pending_arrays())) - before:
            lazy_results.note(self, fmt.JAX_PENDING)


def _wrap_pytree(span: Annotation, target: Any) -> Any:
    """Return a proxy that is a pytree too, if `target` is one, and otherwise None."""
    from kprof.core.wrapping import wrap_object

    if isinstance(target, type) or jax.tree_util.all_leaves([target]):
        return None
    proxy = wrap_object(span, target)
    proxy_class: Any = type(proxy)
    _register_pytree(proxy_class)
    return proxy


@functools.cache
def _register_pytree(proxy_class: Any) -> None:
    from kprof.core.wrapping import wrap_object

    def flatten(proxy: Any) -> tuple[list[Any], Any]:
        target = proxy.__wrapped__
        children, node = jax.tree_util.tree_flatten(target, lambda value: value is not target)
        return children, (proxy._kprof_span, node)

    def unflatten(details: Any, children: Any) -> Any:
        span, node = details
        return wrap_object(span, node.unflatten(children))

    jax.tree_util.register_pytree_node(proxy_class, flatten, unflatten)

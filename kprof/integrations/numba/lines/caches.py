"""Watches numba's cache of compiled functions, and keeps a second one for `--recompile`.

A function that an ordinary run has cached has no line tables. The second cache lies in the same
folder, with `.kprof` in each file's name, and numba decides in its usual way when it is stale.
"""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

from numba.core.caching import Cache, IndexDataCacheFile
from numba.core.registry import CPUDispatcher

from kprof.integrations.numba.lines import sources
from kprof.integrations.numba.lines.failures import reporting_failure, wrap
from kprof.integrations.patches import Patches

Method = Callable[..., Any]

_SUFFIX = ".kprof"
_installed: list[bool] = []  # whether each installation has `recompile`


def install(patches: Patches, recompile: bool) -> None:
    """Patch numba's caches. With `recompile`, they read and write kprof's files instead."""
    _installed.append(recompile)
    patches.on_undo(lambda: _installed.remove(recompile))
    wrap(patches, Cache, "_load_overload", _saving_source)
    if recompile:
        wrap(patches, Cache, "_save_overload", _using_own_files)
        wrap(patches, Cache, "_load_overload", _using_own_files)
        wrap(patches, Cache, "flush", _flushing_both)


def is_recompiling() -> bool:
    """Whether a recording has `--recompile`, and so must not load code from an ordinary run."""
    return any(_installed)


def save_source(path: str) -> None:
    """Save the source of code that came from a cache, if lines are being recorded."""
    if _installed:
        with reporting_failure():
            sources.save(path)


def cached_objects() -> Iterator[bytes]:
    """Yield the object file of each function that came from numba's cache.

    numba discards an object once it is loaded, so this reads the cache again.
    """
    for dispatcher in [each for each in gc.get_objects() if type(each) is CPUDispatcher]:
        for signature in dispatcher.stats.cache_hits:
            cache = dispatcher._cache
            codegen = dispatcher.targetctx.codegen()
            if entry := cache._cache_file.load(cache._index_key(signature, codegen)):
                _name, _format, (data, _bitcode) = entry[0]
                sources.save(dispatcher.py_func.__code__.co_filename)
                yield data


def _saving_source(load: Method) -> Method:
    @functools.wraps(load)
    def load_and_save_source(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = load(cache, *args, **kwargs)
        if result is not None:
            with reporting_failure():
                save_source(cache._py_func.__code__.co_filename)
        return result

    return load_and_save_source


def _own_files(cache: Any) -> Any:
    """Return the object that reads and writes kprof's files for a function's cache."""
    return IndexDataCacheFile(
        cache_path=cache.cache_path,
        filename_base=cache._impl.filename_base + _SUFFIX,
        source_stamp=cache._cache_file._source_stamp,
    )


def _using_own_files(method: Method) -> Method:
    """Wrap a cache's method. numba's compiler lock keeps other threads from seeing the swap."""

    @functools.wraps(method)
    def with_own_files(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        users_files = None
        with reporting_failure():
            users_files, cache._cache_file = cache._cache_file, _own_files(cache)
        try:
            return method(cache, *args, **kwargs)
        finally:
            if users_files is not None:
                cache._cache_file = users_files

    return with_own_files


def _flushing_both(flush: Method) -> Method:
    """Wrap `flush`, which a function's `recompile()` calls to discard what is cached."""

    @functools.wraps(flush)
    def flush_both(cache: Any, /, *args: Any, **kwargs: Any) -> None:
        flush(cache, *args, **kwargs)
        with reporting_failure():
            _own_files(cache).flush()

    return flush_both

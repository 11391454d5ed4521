"""Receiving the ranges and marks that a program sends through NVTX.

NVTX loads the library that `VARIABLE` names, and kprof/_native/lib/nvtx.c does the recording. This
module sets the variable, and keeps the `nvtx` package from changing the program: the package does
nothing without a tool, but with one it checks its arguments, and wraps what it decorates.
"""

import copyreg
import functools
import operator
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from kprof.common.console import notify
from kprof.core import kokkos
from kprof.core.annotations import Annotation
from kprof.core.naming import default_name
from kprof.integrations.imports import when_imported
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

#: Names the one tool that gets a process's NVTX calls.
VARIABLE = "NVTX_INJECTION64_PATH"
_NO_TOOL = "./."  # NVTX's own value for turning injection off
#: How many registered messages the `nvtx` package may keep. By itself it would keep every one.
MAX_CACHED_MESSAGES = 4096
_MAKE_REGION_IF_INSTALLED = """
try:
    from kprof.integrations.nvtx import _DecoratorRegion
    result = _DecoratorRegion(*data)
except ImportError:
    pass
"""


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that makes NVTX load kprof, unless `environment` has another tool's."""
    path = kokkos.library()
    is_free = VARIABLE not in environment or kokkos.is_kprof(environment[VARIABLE])
    return {VARIABLE: path} if path and is_free else {}


def start(is_expected: bool) -> None:
    """Prepare this process for NVTX calls, if the variable names kprof's library.

    If it does not, and `is_expected` is true, importing `nvtx` prints why its ranges are missing.
    """
    if _names_kprof():
        # The parent may have had another installation or engine, whose library would start a
        # second recording of this process.
        del os.environ[VARIABLE]
        os.environ.update(variables(os.environ))
    if is_expected or _names_kprof():
        when_imported("nvtx", lambda package: _on_import(package, is_expected))


def _names_kprof() -> bool:
    return kokkos.is_kprof(os.environ.get(VARIABLE, ""))


def _on_import(package: ModuleType, is_expected: bool) -> None:
    if _names_kprof():
        # Releases without `DummyDomain` behave in the same way with and without a tool.
        depends_on_tool = hasattr(sys.modules.get("nvtx._lib"), "DummyDomain")
        if depends_on_tool and package.enabled() and not _has_preloaded_tool():
            _patch_package(package)
    # With `--tool nvtx`, it may be kprof that imports the package.
    elif is_expected and "kprof.listeners.nvtx" not in sys.modules:
        tool = os.environ.get(VARIABLE)
        if tool is None and not kokkos.library():
            notify("NVTX ranges are not recorded without the C engine; `kprof doctor` says more")
        elif tool and tool != _NO_TOOL:
            notify(f"NVTX ranges go to the tool in {VARIABLE}, so they are not in this trace")


def _has_preloaded_tool() -> bool:
    """Whether another tool is in the process, in which case nvtx.c hands NVTX over to it."""
    import ctypes

    return hasattr(ctypes.CDLL(None), "InitializeInjectionNvtx2Preinject")


def _patch_package(package: ModuleType) -> None:
    patches = Patches()  # never undone, since NVTX cannot detach from its tool
    library = sys.modules["nvtx._lib"]
    domain_class = library.Domain
    patches.wrap(domain_class, "get_event_attributes", _getting_only_the_message)
    patches.wrap(domain_class, "get_registered_string", _with_bounded_cache)
    if hasattr(domain_class, "set_event_attributes"):  # older releases lack this, and counters
        patches.wrap(domain_class, "set_event_attributes", _setting_only_the_message)
    for name in ("get_category_id", "get_counter"):
        if hasattr(domain_class, name):
            patches.put(domain_class, name, getattr(library.dummy_domain, name))
    patches.wrap(package.annotate, "__init__", _without_payload)
    patches.wrap(package.annotate, "__call__", lambda _: _decorate)
    _make_picklable(package, library)


def _make_picklable(package: ModuleType, library: ModuleType) -> None:
    """Let a program pickle or copy an object that holds a domain, a message or attributes.

    Without a tool those are plain values, but with one they hold C pointers.
    """

    def reduce_message(message: Any, method: str = "get_registered_string") -> tuple[Any, ...]:
        name, text = (message.domain.name or None, message.string) if message else (None, None)
        return operator.methodcaller(method, text), (package.get_domain(name),)

    copyreg.pickle(library.Domain, lambda domain: (package.get_domain, (domain.name,)))
    copyreg.pickle(library.lib.RegisteredString, reduce_message)
    copyreg.pickle(
        library.lib.EventAttributes,
        lambda attributes: reduce_message(attributes.message, "get_event_attributes"),
    )


def _with_bounded_cache(cached: Any) -> Callable[..., Any]:
    """Wrap `get_registered_string`, which would keep a message for each step of a long loop."""
    register = cached.__wrapped__

    @functools.lru_cache(MAX_CACHED_MESSAGES, typed=True)
    def get_registered_string(domain: Any, string: Any) -> Any:
        return register(domain, None if string is None else _text_of(string))

    return get_registered_string


def _getting_only_the_message(get_attributes: Callable[..., Any]) -> Callable[..., Any]:
    """Drop the colour, category and payload, which kprof does not record.

    The package would import matplotlib for most colours, or raise an error, and would copy arrays.
    """

    def get_event_attributes(domain: Any, message: Any = None, *_: Any, **__: Any) -> Any:
        is_usual = message is None or (type(message) is str and message.isascii())
        return get_attributes(domain, message if is_usual else _text_of(message))

    return get_event_attributes


def _setting_only_the_message(set_attributes: Callable[..., Any]) -> Callable[..., Any]:
    def set_event_attributes(domain: Any, attributes: Any, **values: Any) -> None:
        if "message" in values:
            message = domain.get_event_attributes(values["message"]).message
            set_attributes(domain, attributes, message=message)

    return set_event_attributes


def _without_payload(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wrap `annotate.__init__`, which keeps a mutable payload to convert it at each push."""

    @functools.wraps(initialize)
    def initialize_without_payload(annotate: Any, *args: Any, **kwargs: Any) -> None:
        initialize(annotate, *args, **kwargs)
        annotate.mutable_payload = None

    return initialize_without_payload


def _text_of(message: Any) -> str:
    """Return any object as a message that the package can encode."""
    if type(message).__name__ == "RegisteredString":
        message = message.string
    if isinstance(message, bytes):
        return message.decode(errors="replace")
    try:
        return str(message).encode(errors="replace").decode()
    except Exception:
        return type(message).__name__


class _DecoratorRegion(Annotation):
    """The region of an `@nvtx.annotate`. numba compiles the function as if it were not there."""

    __slots__ = ()
    _is_compiled = False

    def _for_function(self, function: Any, parallel: bool) -> Annotation:
        span = super()._for_function(function, parallel)
        details = (span._dev_id, span._file, span._line, span._bytes, span._flops, id(function))
        return _DecoratorRegion(fmt.REGION, span._name, *details)

    def __reduce__(self) -> tuple[Any, ...]:
        """The program does not use kprof, so it may send the function where kprof is missing."""
        from kprof.integrations.optional_pickles import as_program

        return as_program(_MAKE_REGION_IF_INSTALLED, super().__reduce__()[1])


def _decorate(annotate: Any, func: Any) -> Any:
    """Replace `annotate.__call__`, whose wrapper hides what kind of callable `func` is."""
    # Compiled code cannot call a wrapper, and kprof times numba's functions anyway.
    is_from_numba = str(type(func).__module__).startswith("numba")
    if is_from_numba or isinstance(func, type) or not callable(func):
        return func
    message, _, domain, *_ = annotate.init_args
    name = default_name(func) if message is None else _text_of(message)
    prefix = "" if domain is None else f"{_text_of(domain)}:"
    return _DecoratorRegion(fmt.REGION, prefix + name)(func)

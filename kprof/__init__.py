"""kprof shows where a numerical Python program spends its time.

Run `kprof run script.py`, or name parts of the program with `region` and `kernel`.

PYTEST_DONT_REWRITE stops pytest from warning that kprof was imported before it could rewrite
kprof's asserts, as happens under `kprof run`.
"""

from typing import TYPE_CHECKING

from kprof._version import __version__
from kprof.core.annotations import Annotation, fence, kernel, mark, pop_region, push_region, region
from kprof.core.foreign import copying, waiting
from kprof.core.sections import Section
from kprof.core.sinks import pause, resume
from kprof.integrations.arrays import label
from kprof.runtime import startup
from kprof.tracefile.errors import TraceError

if TYPE_CHECKING:
    from kprof import events as events
    from kprof import listeners as listeners
    from kprof import testing as testing
    from kprof.core.eventset import EventSet, get_callback_from_eventset
    from kprof.core.registry import (
        Registration,
        emit,
        get_callback_setter,
        get_callbacks,
        register,
        set_callbacks,
    )
    from kprof.recording import Recording, record
    from kprof.spaces import (
        CompileError,
        Cuda,
        Serial,
        Space,
        Threads,
        View,
        atomic_add,
        deep_copy,
        parallel_for,
        parallel_reduce,
        parallel_scan,
    )
    from kprof.trace import Summary, Trace, load
else:
    # Every process of a profiled program imports kprof, so these names are imported on first use.
    # Each value is the module, within kprof, that defines the name.
    _LAZY_NAMES = {
        "EventSet": "core.eventset",
        "get_callback_from_eventset": "core.eventset",
        "Registration": "core.registry",
        "emit": "core.registry",
        "get_callback_setter": "core.registry",
        "get_callbacks": "core.registry",
        "register": "core.registry",
        "set_callbacks": "core.registry",
        "Recording": "recording",
        "record": "recording",
        "Summary": "trace",
        "Trace": "trace",
        "load": "trace",
        "CompileError": "spaces",
        "Cuda": "spaces",
        "Serial": "spaces",
        "Space": "spaces",
        "Threads": "spaces",
        "View": "spaces",
        "atomic_add": "spaces",
        "deep_copy": "spaces",
        "parallel_for": "spaces",
        "parallel_reduce": "spaces",
        "parallel_scan": "spaces",
    }
    _SUBMODULES = ("events", "listeners", "testing")

    def __getattr__(name):
        from importlib import import_module

        if name in _SUBMODULES:
            return import_module(f"kprof.{name}")
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module 'kprof' has no attribute {name!r}")
        value = getattr(import_module(f"kprof.{_LAZY_NAMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *_LAZY_NAMES, *_SUBMODULES})


def load_ipython_extension(shell: object) -> None:
    """Add the `%%kprof` and `%kprof` magics. IPython calls this for `%load_ext kprof`."""
    from kprof import notebook

    notebook.load(shell)


def unload_ipython_extension(shell: object) -> None:
    """Remove the magics. IPython calls this for `%unload_ext kprof`."""
    from kprof import notebook

    notebook.unload(shell)


__all__ = [
    "Annotation",
    "CompileError",
    "Cuda",
    "EventSet",
    "Recording",
    "Registration",
    "Section",
    "Serial",
    "Space",
    "Summary",
    "Threads",
    "Trace",
    "TraceError",
    "View",
    "__version__",
    "atomic_add",
    "copying",
    "deep_copy",
    "emit",
    "fence",
    "get_callback_from_eventset",
    "get_callback_setter",
    "get_callbacks",
    "kernel",
    "label",
    "load",
    "mark",
    "parallel_for",
    "parallel_reduce",
    "parallel_scan",
    "pause",
    "pop_region",
    "push_region",
    "record",
    "region",
    "register",
    "resume",
    "set_callbacks",
    "waiting",
]

startup.start_from_environment()

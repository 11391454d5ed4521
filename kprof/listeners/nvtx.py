"""Forwarding regions, kernels and marks to NVIDIA's Nsight tools, through the `nvtx` package."""

import importlib.util
import sys
import threading
from typing import Any, NamedTuple

from kprof import events as ev
from kprof.common.text import visible
from kprof.core.backend import engine
from kprof.core.eventset import Callbacks, Selective, Types, for_types
from kprof.core.notices import notify
from kprof.core.tasks import current_task_track
from kprof.listeners._locks import Guarded
from kprof.listeners._pairs import CLOSERS, Names, Pairs

__all__ = ["NvtxTool"]

_KERNEL = ("kernel", 0xFF2E8B57)
_STYLES: dict[type[ev.Event], tuple[str, int]] = {  # category and ARGB colour
    ev.PushRegionEvent: ("region", 0xFF3572A5),
    ev.BeginParallelForEvent: _KERNEL,
    ev.BeginParallelReduceEvent: _KERNEL,
    ev.BeginParallelScanEvent: _KERNEL,
    ev.BeginFenceEvent: ("fence", 0xFFC0392B),
    ev.BeginDeepCopyEvent: ("copy", 0xFFE08E0B),
    ev.BeginCompileEvent: ("compile", 0xFF7F8C8D),
    ev.StartProfileSectionEvent: ("section", 0xFF8E44AD),
    ev.ProfileEvent: ("mark", 0xFF222222),
}
_SPANS = (*_STYLES.keys() - {ev.ProfileEvent}, ev.CreateProfileSectionEvent)
_NEEDED = (*_SPANS, *map(ev.paired_event, _SPANS), ev.ProfileEvent)


class _Thread:
    owed = 0  # pops, of ranges whose ends another thread was given


class _Threads(threading.local):
    def __init__(self) -> None:
        self.here = _Thread()


class _Range(NamedTuple):
    thread: _Thread
    pushed: bool
    id: object


class NvtxTool(Guarded, Selective):
    """A listener that makes each span an NVTX range, and each mark an NVTX mark, in `domain`.

    NVTX stamps a call with the time at which it is made. So this cannot replay a trace, and it
    leaves out the events of compiled code, which reach listeners late.
    """

    _kprof_live_only = (
        "the nvtx tool cannot replay a trace, as NVTX would give each event the time of the "
        "replay; use `nsys profile kprof run --tool nvtx ...`"
    )

    def __init__(self, domain: str | None = "kprof") -> None:
        super().__init__()
        if importlib.util.find_spec("nvtx") is None:
            raise ImportError("the nvtx package is missing; run `pip install nvtx`")
        self._domain = domain
        self._names = Names()
        self._open: Pairs[_Range] = Pairs()
        self._threads = _Threads()
        self._left_out = 0
        self._nvtx: Any = None
        # nvtx imports NumPy, which must not come before the program has set its thread variables.
        if "numpy" in sys.modules:
            self._load()

    def __call__(self, event: ev.Event) -> None:
        kind, here = type(event), self._threads.here
        with self._lock:
            while here.owed:
                here.owed -= 1
                self._nvtx.pop_range(domain=self._domain)
            name = visible(" -> ".join(self._names(event)))
            if kind in _STYLES:
                self._begin(event, name, here)
            elif kind in CLOSERS and (opened := self._open.close(event)) is not None:
                self._end(opened, here)

    def finalize(self) -> None:
        if self._left_out:
            notify(
                f"the nvtx tool left out {self._left_out:,} spans and marks that reached it late, "
                "as those of compiled code do; kprof's own report has them"
            )

    def _callbacks(self, types: Types) -> Callbacks:
        return for_types(self, types or _NEEDED)

    def _begin(self, event: ev.Event, name: str, here: _Thread) -> None:
        kind, opened = type(event), None
        category, color = _STYLES[kind]
        details = {"message": name, "color": color, "domain": self._domain, "category": category}
        if engine.delivering_late():
            self._left_out += 1
        elif kind is ev.ProfileEvent:
            self._load().mark(**details)
        elif kind is ev.StartProfileSectionEvent or current_task_track() is not None:
            # These overlap, which the ranges on a thread's stack cannot.
            opened = _Range(here, False, self._load().start_range(**details))
        else:
            self._load().push_range(**details)
            opened = _Range(here, True, None)
        if kind is not ev.ProfileEvent:
            self._open.open(event, opened)

    def _end(self, opened: _Range, here: _Thread) -> None:
        if not opened.pushed:
            self._nvtx.end_range(opened.id)
        elif opened.thread is here:
            self._nvtx.pop_range(domain=self._domain)
        else:
            opened.thread.owed += 1  # only that thread can pop it

    def _load(self) -> Any:
        if self._nvtx is None:
            self._nvtx = importlib.import_module("nvtx")
        return self._nvtx

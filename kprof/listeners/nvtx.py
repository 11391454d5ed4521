"""Forwarding regions, kernels and marks to NVIDIA's Nsight tools, through the `nvtx` package."""

import importlib.util
import sys
import threading
from typing import Any, NamedTuple

from kprof import events as ev
from kprof.common.console import notify
from kprof.common.forks import fork_safe_lock
from kprof.common.text import visible
from kprof.core.backend import engine
from kprof.core.eventset import Callbacks, EventTypes, SelfFilteringListener, callbacks_for_function
from kprof.core.tasks import current_task_track
from kprof.listeners._pairs import END_TYPES, EventNames, OpenPairs

__all__ = ["NvtxTool"]

_KERNEL_STYLE = ("kernel", 0xFF2E8B57)
#: The NVTX category and ARGB colour for marks, and for each type of begin event.
_STYLES: dict[type[ev.Event], tuple[str, int]] = {
    ev.PushRegionEvent: ("region", 0xFF3572A5),
    ev.BeginParallelForEvent: _KERNEL_STYLE,
    ev.BeginParallelReduceEvent: _KERNEL_STYLE,
    ev.BeginParallelScanEvent: _KERNEL_STYLE,
    ev.BeginFenceEvent: ("fence", 0xFFC0392B),
    ev.BeginDeepCopyEvent: ("copy", 0xFFE08E0B),
    ev.BeginCompileEvent: ("compile", 0xFF7F8C8D),
    ev.StartProfileSectionEvent: ("section", 0xFF8E44AD),
    ev.ProfileEvent: ("mark", 0xFF222222),
}
_BEGIN_TYPES = (*_STYLES.keys() - {ev.ProfileEvent}, ev.CreateProfileSectionEvent)
_REQUIRED_TYPES = (*_BEGIN_TYPES, *map(ev.paired_event, _BEGIN_TYPES), ev.ProfileEvent)


class _ThreadState:
    """One thread's state, in an object that other threads can refer to."""

    # Ranges that this thread pushed, but whose end events were delivered on another thread. NVTX
    # keeps a stack for each thread, so this thread pops them at its next event.
    pending_pops = 0


class _ThreadLocal(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()


class _Range(NamedTuple):
    """An open NVTX range."""

    thread: _ThreadState  # the thread that opened it
    is_pushed: bool  # whether it came from `push_range`, and not from `start_range`
    id: object  # the result of `start_range`


class NvtxTool(SelfFilteringListener):
    """A listener that reports each span as an NVTX range, and each mark as an NVTX mark.

    `domain` is the NVTX domain's name, or None for the default domain. The `nvtx` package must be
    installed.

    NVTX takes its own timestamp at each call. So this listener cannot replay a trace, and it skips
    the events of compiled code, which are queued and reach listeners late.
    """

    _kprof_live_only = (
        "the nvtx tool cannot replay a trace, as NVTX would give each event the time of the "
        "replay; use `nsys profile kprof run --tool nvtx ...`"
    )

    def __init__(self, domain: str | None = "kprof") -> None:
        self._lock = fork_safe_lock()
        if importlib.util.find_spec("nvtx") is None:
            raise ImportError("the nvtx package is missing; run `pip install nvtx`")
        self._domain = domain
        self._names_of = EventNames()
        self._open_ranges: OpenPairs[_Range] = OpenPairs()
        self._local = _ThreadLocal()
        self._skipped_count = 0
        self._nvtx: Any = None
        # Importing nvtx imports NumPy, which reads variables such as OMP_NUM_THREADS. The program
        # may not have set those yet, so unless NumPy is already loaded, wait for the first event.
        if "numpy" in sys.modules:
            self._import_nvtx()

    def __call__(self, event: ev.Event) -> None:
        """Report one event to NVTX."""
        event_type = type(event)
        thread = self._local.state
        with self._lock:
            while thread.pending_pops:
                thread.pending_pops -= 1
                self._nvtx.pop_range(domain=self._domain)
            name = visible(" -> ".join(self._names_of(event)))
            if event_type in _STYLES:
                self._begin(event, name, thread)
            elif event_type in END_TYPES:
                nvtx_range = self._open_ranges.close(event)
                if nvtx_range is not None:
                    self._end(nvtx_range, thread)

    def finalize(self) -> None:
        """Print a notice if any spans or marks were skipped because they arrived late."""
        if self._skipped_count:
            notify(
                f"the nvtx tool left out {self._skipped_count:,} spans and marks that reached it "
                "late, as those of compiled code do; kprof's own report has them"
            )

    def _callbacks(self, types: EventTypes) -> Callbacks:
        return callbacks_for_function(self, types or _REQUIRED_TYPES)

    def _begin(self, event: ev.Event, name: str, thread: _ThreadState) -> None:
        """Open a range for a begin event, or report a mark."""
        event_type = type(event)
        category, color = _STYLES[event_type]
        options = {"message": name, "color": color, "domain": self._domain, "category": category}
        nvtx_range = None
        if engine.is_delivering_queued():
            self._skipped_count += 1
        elif event_type is ev.ProfileEvent:
            self._import_nvtx().mark(**options)
        elif event_type is ev.StartProfileSectionEvent or current_task_track() is not None:
            # Sections and the spans of tasks may overlap, but pushed ranges must nest.
            nvtx_range = _Range(thread, False, self._import_nvtx().start_range(**options))
        else:
            self._import_nvtx().push_range(**options)
            nvtx_range = _Range(thread, True, None)
        if event_type is not ev.ProfileEvent:
            self._open_ranges.open(event, nvtx_range)

    def _end(self, nvtx_range: _Range, thread: _ThreadState) -> None:
        if not nvtx_range.is_pushed:
            self._nvtx.end_range(nvtx_range.id)
        elif nvtx_range.thread is thread:
            self._nvtx.pop_range(domain=self._domain)
        else:
            nvtx_range.thread.pending_pops += 1

    def _import_nvtx(self) -> Any:
        if self._nvtx is None:
            self._nvtx = importlib.import_module("nvtx")
        return self._nvtx

"""`KokkosTool`, which sends kprof's events to a library that was written for Kokkos Tools.

Such a library expects the calls that Kokkos makes from one thread, and may abort on anything else.
`_library` loads it. `_spans` turns begin and end events into its calls, `_compilation` keeps
compilation outside kernels, and `_stack` orders the calls so that they nest. `_resources` handles
sections and allocations.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from kprof import events as ev
from kprof.common.console import notify
from kprof.common.forks import fork_safe_lock
from kprof.common.text import visible
from kprof.common.units import plural
from kprof.core.backend import engine
from kprof.core.eventset import Callbacks, EventTypes, SelfFilteringListener
from kprof.core.options import fences_are_forced
from kprof.listeners._pairs import BEGIN_TYPE_OF, KERNEL_BEGIN_TYPES
from kprof.listeners.kokkos._library import Library, encode_name
from kprof.listeners.kokkos._resources import Allocations, Sections
from kprof.listeners.kokkos._spans import MAX_DEPTH, SPAN_KINDS, SpanTranslator, entry_points
from kprof.listeners.kokkos._stack import KERNEL_KINDS
from kprof.listeners.plugins.find import library_paths

__all__ = ["KokkosTool"]

_Handler: TypeAlias = Callable[[Any], None]

_SPAN_TYPES = frozenset([*SPAN_KINDS, *map(ev.paired_event, SPAN_KINDS)])
_SECTION_TYPES = {
    "create": ev.CreateProfileSectionEvent,
    "start": ev.StartProfileSectionEvent,
    "stop": ev.StopProfileSectionEvent,
    "destroy": ev.DestroyProfileSectionEvent,
}


class KokkosTool(SelfFilteringListener):
    """A listener that loads and initializes a Kokkos Tools library, and sends events to it.

    `path` is the library's file, or a chain of files separated by ";" as in KOKKOS_TOOLS_LIBS.
    `args` is the list of the tool's arguments, without a program name. By default they are read
    from KOKKOS_TOOLS_ARGS. Once it has been finalized, a `KokkosTool` cannot be registered again.

    The library reads its own clock, so its times are right only for spans that are delivered as
    they happen. They are wrong for spans in compiled code, for spans that overlap on several
    threads, and in a replay. Its counts are still right in those cases. It gets compilation as a
    region outside the kernel that caused it.
    """

    _kprof_takes_startup = True  # numba's, which is kept out of kernels as a compilation is

    def __init__(self, path: str | os.PathLike[str], args: Sequence[str] | None = None) -> None:
        self._lock = fork_safe_lock()
        if isinstance(args, str | bytes):
            raise TypeError(f"args must be a list of words, as in {args.split()!r}")
        program = sys.argv[0] if getattr(sys, "argv", None) and sys.argv[0] else "python"
        if args is None:  # Kokkos puts no program name before this variable's words
            argv = os.environ.get("KOKKOS_TOOLS_ARGS", "").split() or [program]
        else:
            argv = [program, *args]
        paths = library_paths(os.fsdecode(path))
        self.__qualname__ = visible(os.path.basename(paths[0]))
        self._pid = os.getpid()
        self._finalized = False
        self._is_live: bool | None = None  # False in a replay, and None before the first event
        self._library = Library(paths, argv)
        self._spans = SpanTranslator(self._library, fences_are_forced())
        self._sections = Sections(self._library)
        self._handlers = self._make_handlers()

    def __call__(self, event: ev.Event) -> None:
        """Send one event to the library, if it has an entry point for it."""
        if handler := self._handlers.get(type(event)):
            self._receive(handler, event)

    def finalize(self) -> None:
        """End all open spans and sections, and finalize the library, which then reports.

        This also prints a notice if the library's results are inexact. It does nothing on a second
        call, or in a forked child.
        """
        with self._lock:
            if self._finalized or self._pid != os.getpid():
                return
            self._finalized = True
            self._spans.mover.close()
            self._sections.close()
            self._library.finalize()
        for warning in self._warnings():
            notify(f"{self.__qualname__} {warning}")

    def _callbacks(self, types: EventTypes) -> Callbacks:
        if self._finalized:
            raise TypeError(f"{self.__qualname__} has been finalized; make a new KokkosTool")

        def group_of(event_type: type[ev.Event]) -> object:
            if event_type in _SECTION_TYPES.values():
                return "section"
            return BEGIN_TYPE_OF.get(event_type, event_type)

        # Begins without ends would corrupt the tool's stack. So asking for either type of a pair
        # selects both, and asking for any type of section event selects all four.
        selected_groups = {
            group_of(event_type)
            for event_type in self._handlers
            if not types or issubclass(event_type, types)
        }
        self._spans.shows_compilations = ev.BeginCompileEvent in selected_groups
        if not selected_groups.isdisjoint(KERNEL_BEGIN_TYPES):
            selected_groups.add(ev.BeginCompileEvent)  # to keep compilation out of the kernels
        return {
            event_type: functools.partial(self._receive, handler)
            for event_type, handler in self._handlers.items()
            if group_of(event_type) in selected_groups
        }

    def _receive(self, handler: _Handler, event: ev.Event) -> None:
        with self._lock:
            if self._is_live is None:
                # The engine mutes a thread while it delivers live events on it, and a replay does
                # not. The only way to read that flag is to set it, and then to restore it.
                self._is_live = engine.set_muted(True)
                engine.set_muted(self._is_live)
            # A forked child inherits the tool with the parent's open spans, and must not call it.
            if not self._finalized and (event.pid == self._pid or not self._is_live):
                if type(event) not in _SPAN_TYPES:
                    self._spans.mover.release()
                handler(event)

    def _begin_span(self, event: ev.Event) -> None:
        self._spans.begin(event, not self._is_live or engine.is_delivering_queued())

    def _make_handlers(self) -> dict[type[ev.Event], _Handler]:
        """Return a handler for each event type that the tool uses. kprof builds no other events."""
        defines = self._library.defines
        handlers: dict[type[ev.Event], _Handler] = {}
        uses_kernels = any(defines(*entry_points(kind)) for kind in KERNEL_KINDS)
        for begin_type, kind in SPAN_KINDS.items():
            # With `--fence`, a GPU kernel ends when its fence does, so fences are needed too.
            ends_kernels = kind == "fence" and uses_kernels and self._spans.waits_for_fences
            interrupts_kernels = begin_type is ev.BeginCompileEvent and uses_kernels
            if defines(*entry_points(kind)) or ends_kernels or interrupts_kernels:
                handlers[begin_type] = self._begin_span
                handlers[ev.paired_event(begin_type)] = self._spans.end
        if defines(*(f"{verb}_profile_section" for verb in _SECTION_TYPES)):
            for verb, event_type in _SECTION_TYPES.items():
                handlers[event_type] = getattr(self._sections, verb)
        if defines("allocate_data", "deallocate_data"):
            allocations = Allocations(self._library)
            handlers[ev.AllocateDataEvent] = allocations.allocate
            handlers[ev.DeallocateDataEvent] = allocations.deallocate

        def add_direct_call(
            event_type: type[ev.Event], name: str, get_args: Callable[[Any], tuple[Any, ...]]
        ) -> None:
            if defines(name):
                entry_point = self._library.event_functions[name]
                handlers[event_type] = lambda event: entry_point(*get_args(event))

        def dual_view_args(event: ev.DualViewEvent) -> tuple[Any, ...]:
            return encode_name(event.name), event.ptr, event.on_device

        def metadata_args(event: ev.DeclareMetadataEvent) -> tuple[Any, ...]:
            return encode_name(event.key), visible(event.value).encode()

        add_direct_call(ev.ProfileEvent, "profile_event", lambda event: (encode_name(event.name),))
        add_direct_call(ev.DualViewModifyEvent, "dual_view_modify", dual_view_args)
        add_direct_call(ev.DualViewSyncEvent, "dual_view_sync", dual_view_args)
        add_direct_call(ev.DeclareMetadataEvent, "declare_metadata", metadata_args)
        return handlers

    def _warnings(self) -> list[str]:
        """Return the ways in which the tool's results are inexact. Each follows the tool's name."""
        spans = self._spans
        warnings = []
        if self._is_live is False:
            warnings.append(
                "reads its own clock, so any times that it gives are those of the replay"
            )
        elif spans.stack.late_count:
            warnings.append(
                f"got {plural(spans.stack.late_count, 'span')} late, from compiled code or from "
                "threads that overlap. Its counts are right, but for times see kprof's own report"
            )
        if spans.mover.split_count:
            warnings.append(
                f"counted {plural(spans.mover.split_count, 'call')} too many: a kernel that "
                "compiles midway is ended and begun again, to keep compilation out of its time"
            )
        if spans.unfenced_launch_count and self._library.wants_fencing:
            warnings.append(
                "asks for fences, and saw only the launch of "
                f"{plural(spans.unfenced_launch_count, 'GPU kernel')}; add --fence to wait for each"
            )
        if spans.too_deep_count:
            warnings.append(
                f"was not told of {plural(spans.too_deep_count, 'span')} over {MAX_DEPTH} deep"
            )
        return warnings

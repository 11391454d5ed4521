"""Giving kprof's events to a library that was written for Kokkos Tools."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kprof import events as ev
from kprof.common.text import visible
from kprof.common.units import plural
from kprof.core.backend import engine
from kprof.core.eventset import Callbacks, Selective, Types
from kprof.core.notices import notify
from kprof.listeners._locks import Guarded
from kprof.listeners._pairs import FAMILY
from kprof.listeners.kokkos._ledgers import Blocks, Sections
from kprof.listeners.kokkos._library import Library
from kprof.listeners.kokkos._spans import DEEPEST, KINDS, Spans, entry_points
from kprof.listeners.kokkos._values import text
from kprof.listeners.plugins.find import library_paths

__all__ = ["KokkosTool"]

_SECTIONS = {
    "create": ev.CreateProfileSectionEvent,
    "start": ev.StartProfileSectionEvent,
    "stop": ev.StopProfileSectionEvent,
    "destroy": ev.DestroyProfileSectionEvent,
}


class KokkosTool(Guarded, Selective):
    """A listener that loads and starts a Kokkos Tools library, and finalizes it at the end.

    `args` are the tool's arguments, without a program's name; by default, KOKKOS_TOOLS_ARGS.
    The tool reads its own clock, so its times hold only for spans that reach it as they happen.
    """

    def __init__(self, path: str | os.PathLike[str], args: Sequence[str] | None = None) -> None:
        super().__init__()
        if isinstance(args, str | bytes):
            raise TypeError(f"args must be a list of words, as in {args.split()!r}")
        program = (getattr(sys, "argv", None) or [""])[0] or "python"
        if args is None:  # as Kokkos passes these: with no program's name in front
            argv = os.environ.get("KOKKOS_TOOLS_ARGS", "").split() or [program]
        else:
            argv = [program, *args]
        paths = library_paths(os.fsdecode(path))
        self.__qualname__ = visible(os.path.basename(paths[0]))
        self._pid, self._finalized = os.getpid(), False
        self._live: bool | None = None
        self._library = Library(paths, argv)
        self._spans = Spans(self._library, fenced=os.environ.get("KPROF_FENCE") == "1")
        self._sections = Sections(self._library)
        self._handlers = self._wanted()

    def __call__(self, event: ev.Event) -> None:
        if handler := self._handlers.get(type(event)):
            self._hear(handler, event)

    def finalize(self) -> None:
        with self._lock:
            if self._finalized or self._pid != os.getpid():
                return
            self._finalized = True
            self._spans.stack.close()
            self._sections.close()
            self._library.finalize()
        for caveat in self._caveats():
            notify(f"{self.__qualname__} {caveat}")

    def _callbacks(self, types: Types) -> Callbacks:
        if self._finalized:
            raise TypeError(f"{self.__qualname__} has been finalized; make a new KokkosTool")

        def family(kind: type[ev.Event]) -> object:
            return "section" if kind in _SECTIONS.values() else FAMILY.get(kind, kind)

        # Half of a pair would unbalance the tool, so either half brings the other.
        chosen = {family(kind) for kind in self._handlers if not types or issubclass(kind, types)}
        return {
            kind: functools.partial(self._hear, handler)
            for kind, handler in self._handlers.items()
            if family(kind) in chosen
        }

    def _hear(self, handler: Callable[[Any], None], event: ev.Event) -> None:
        with self._lock:
            if self._live is None:  # the engine mutes the thread on which it delivers
                self._live = engine.set_muted(True)
                engine.set_muted(self._live)
            # A forked child has its parent's spans, and must leave them to the parent.
            if not self._finalized and (event.pid == self._pid or not self._live):
                handler(event)

    def _begin(self, event: ev.Event) -> None:
        self._spans.begin(event, not self._live or engine.delivering_late())

    def _wanted(self) -> dict[type[ev.Event], Callable[[Any], None]]:
        """Return handlers for only what the tool defines, so that no other event is built."""
        defines, calls = self._library.defines, self._library.events
        wanted: dict[type[ev.Event], Callable[[Any], None]] = {}
        has_kernels = any(defines(*entry_points(k)) for k in KINDS.values() if "parallel" in k)
        for opener, kind in KINDS.items():
            if defines(*entry_points(kind)) or (
                kind == "fence" and has_kernels and self._spans.fenced
            ):
                wanted |= {opener: self._begin, ev.paired_event(opener): self._spans.end}
        if defines(*(f"{verb}_profile_section" for verb in _SECTIONS)):
            wanted |= {kind: getattr(self._sections, verb) for verb, kind in _SECTIONS.items()}
        if defines("allocate_data", "deallocate_data"):
            blocks = Blocks(self._library)
            wanted[ev.AllocateDataEvent] = blocks.allocate
            wanted[ev.DeallocateDataEvent] = blocks.deallocate

        def plain(kind: type[ev.Event], name: str, args: Callable[[Any], tuple[Any, ...]]) -> None:
            if defines(name):
                wanted[kind] = lambda event: calls[name](*args(event))

        def side(event: ev.DualViewEvent) -> tuple[Any, ...]:
            return text(event.name), event.ptr, event.on_device

        def fact(event: ev.DeclareMetadataEvent) -> tuple[Any, ...]:
            return text(event.key), visible(event.value).encode()

        plain(ev.ProfileEvent, "profile_event", lambda event: (text(event.name),))
        plain(ev.DualViewModifyEvent, "dual_view_modify", side)
        plain(ev.DualViewSyncEvent, "dual_view_sync", side)
        plain(ev.DeclareMetadataEvent, "declare_metadata", fact)
        return wanted

    def _caveats(self) -> list[str]:
        spans, found = self._spans, []
        if self._live is False:
            found.append("reads its own clock, so any times that it gives are those of the replay")
        elif spans.stack.mistimed:
            found.append(
                f"got {plural(spans.stack.mistimed, 'span')} late, from compiled code or from "
                "threads that overlap. Its counts hold, but for times see kprof's own report"
            )
        if spans.launches and self._library.wants_fencing:
            found.append(
                "asks for fences, and saw only the launch of "
                f"{plural(spans.launches, 'GPU kernel')}; add --fence to wait for each"
            )
        if spans.too_deep:
            found.append(f"was not told of {plural(spans.too_deep, 'span')} over {DEEPEST} deep")
        return found

"""`Span`, and assembling one from each begin and end for a listener's `on_span`.

The same code serves live events and replays. It follows the report's rules, which are in
`analysis/pairing/`, and tests/core/test_on_span.py holds the two equal.
"""

import bisect
from collections.abc import Callable, Collection
from typing import TypeAlias

import attrs

from kprof.common.bounded import BoundedDict
from kprof.common.forks import fork_safe_lock
from kprof.events._edges import RowKey, SpanEdge
from kprof.tracefile import layout as fmt
from kprof.tracefile.row_keys import row_key_of

_Id: TypeAlias = tuple[int, int]  # a pid, and the id of something in that process


@attrs.frozen
class Span:
    """A finished span, as a listener's `on_span` gets it. Times are in nanoseconds.

    Attributes:
        name, kind, space: Those of its row in the report. `kind` is "region", "for", "reduce",
            "scan", "fence", "copy", "compile", "section" or "loop". `space` may be "".
        duration_ns: Its time, without the compilation inside it. For a kernel on a GPU, this is
            the host's time to launch it.
        compile_ns: The compilation that `duration_ns` leaves out. It is 0 for a compilation.
        start_ns: When it began, on the same clock as an event's `time_ns`.
        path: The names of the spans around it, outermost first, and then its own. In a parallel
            loop's worker, the path starts with the spans that launched the loop.
        pid, track_id: Its process, and its thread or task, as for an event.
        recursive: Whether it is inside another span of its row, whose time includes this one's.
        continued: Whether it adds time to its row but is not counted as a call, such as a wait
            for another thread's compilation.
    """

    name: str = ""
    kind: str = ""
    space: str = ""
    duration_ns: int = 0
    compile_ns: int = 0
    start_ns: int = 0
    path: tuple[str, ...] = ()
    pid: int = 0
    track_id: int = 0
    recursive: bool = False
    continued: bool = False


class _Frame:
    """An open span."""

    __slots__ = ("begin", "children_ns", "compiled_before_ns", "recursive")

    def __init__(self, begin: SpanEdge, recursive: bool, compiled_before_ns: int) -> None:
        self.begin = begin
        self.recursive = recursive
        self.compiled_before_ns = compiled_before_ns  # its stack's `compiled_ns` at the begin
        self.children_ns = 0  # the time of the spans that have ended directly inside it


class _Stack:
    """The open spans of one track. `launchers` are the spans above a parallel loop's worker."""

    __slots__ = ("compiled_ns", "counts", "frames", "names", "rows")

    def __init__(self, launchers: tuple[RowKey, ...]) -> None:
        self.frames: list[_Frame] = []
        self.compiled_ns = 0  # the self time of the compilations that have ended
        # These three describe the launchers, and then the frames.
        self.rows = list(launchers)
        self.names = [name for name, _, _ in launchers]
        self.counts: dict[RowKey, int] = {}
        for row in launchers:
            self.counts[row] = self.counts.get(row, 0) + 1

    def push(self, begin: SpanEdge) -> None:
        row = row_key_of(begin.category, begin.name, begin.dev_id)
        count = self.counts.get(row, 0)
        self.counts[row] = count + 1
        self.rows.append(row)
        self.names.append(begin.name)
        self.frames.append(_Frame(begin, count > 0, self.compiled_ns))

    def pop(self) -> tuple[_Frame, RowKey]:
        row = self.rows.pop()
        self.names.pop()
        if count := self.counts.pop(row) - 1:
            self.counts[row] = count
        return self.frames.pop(), row

    def pop_until_begin_of(self, end: SpanEdge) -> bool:
        """Make the span that `end` ends the innermost. Return False if it is not open.

        It nearly always is the innermost. But an end that a listener causes is not delivered.
        """
        for depth in range(len(self.frames), 0, -1):
            begin = self.frames[depth - 1].begin
            if begin.category == end.category and (
                begin.event_id == end.event_id or not fmt.is_numbered(end.category)
            ):
                while len(self.frames) > depth:
                    self.pop()
                return True
        return False


class SpanAssembler:
    """Pairs the edges of any number of tracks and processes, and calls `on_span` for each span.

    It passes on only the spans whose category is in `categories`.
    """

    def __init__(self, on_span: Callable[[Span], object], categories: Collection[int]) -> None:
        self._on_span = on_span
        self._categories = categories
        self._lock = fork_safe_lock()
        self._stacks: BoundedDict[_Id, _Stack] = BoundedDict()  # of the tracks with open spans
        # Sections and loops do not nest. These are their begins, by category, pid and id.
        self._running: BoundedDict[tuple[int, int, int], SpanEdge] = BoundedDict()
        self._launchers: BoundedDict[_Id, tuple[RowKey, ...]] = BoundedDict()  # by running loop
        # For each thread: the time at which each compilation ended, and the total up to then.
        self._compilations: BoundedDict[_Id, list[tuple[int, int]]] = BoundedDict()

    def add(self, edge: SpanEdge) -> None:
        """Handle the next edge."""
        with self._lock:
            if edge.category in (fmt.SECTION, fmt.LOOP):
                span = self._add_unnested(edge)
            elif edge.kind == fmt.BEGIN:
                track = (edge.pid, edge.track_id)
                stack = self._stacks.get(track)
                if stack is None:
                    stack = self._stacks.put(track, _Stack(self._launchers_of(edge)))
                stack.push(edge)
                return
            else:
                span = self._end(edge)
        if span is not None:
            self._on_span(span)

    def _launchers_of(self, edge: SpanEdge) -> tuple[RowKey, ...]:
        if isinstance(edge.launch, tuple):
            return edge.launch
        return self._launchers.get((edge.pid, edge.launch), ())

    def _is_wanted(self, begin: SpanEdge, end: SpanEdge) -> bool:
        is_finished = not end.flags & fmt.END_ABANDONED
        return is_finished and begin.selected and begin.category in self._categories

    def _end(self, end: SpanEdge) -> Span | None:
        """Close a track's innermost span. Return it, if the listener should get it."""
        track = (end.pid, end.track_id)
        stack = self._stacks.get(track)
        if stack is None or not stack.pop_until_begin_of(end):
            return None
        frame, row = stack.pop()
        begin = frame.begin
        elapsed_ns = end.time_ns - begin.time_ns
        if stack.frames:
            stack.frames[-1].children_ns += elapsed_ns
        else:
            del self._stacks[track]
        if begin.category == fmt.COMPILE:
            compile_ns = 0
            self_ns = elapsed_ns - frame.children_ns
            stack.compiled_ns += self_ns
            self._add_compilation((begin.pid, begin.thread_id), end.time_ns, self_ns)
        else:
            compile_ns = stack.compiled_ns - frame.compiled_before_ns
        if not self._is_wanted(begin, end):
            return None
        path = (*stack.names, begin.name)
        continued = bool(end.flags & fmt.END_CONTINUED)
        times = (elapsed_ns - compile_ns, compile_ns, begin.time_ns)
        return Span(*row, *times, path, *track, frame.recursive, continued)

    def _add_unnested(self, edge: SpanEdge) -> Span | None:
        """Begin or end a section or a loop. Return one that has ended, if it is wanted."""
        key = (edge.category, edge.pid, edge.event_id)
        if edge.kind in (fmt.BEGIN, fmt.SECTION_START):
            self._running.put(key, edge)
            if edge.category == fmt.LOOP:
                stack = self._stacks.get((edge.pid, edge.track_id))
                launchers = self._launchers_of(edge) if stack is None else tuple(stack.rows)
                self._launchers.put((edge.pid, edge.event_id), launchers)
            return None
        if edge.category == fmt.LOOP:
            self._launchers.pop((edge.pid, edge.event_id), None)
        begin = self._running.pop(key, None)
        if begin is None or not self._is_wanted(begin, edge):
            return None
        # A section can stop on another thread, whose clock may be slightly behind.
        start_ns = min(begin.time_ns, edge.time_ns)
        elapsed_ns = edge.time_ns - start_ns
        thread = (edge.pid, edge.thread_id)
        compiled_ns = self._compiled_ns(thread, edge.time_ns) - self._compiled_ns(thread, start_ns)
        compile_ns = min(compiled_ns, elapsed_ns)
        row = row_key_of(begin.category, begin.name, begin.dev_id)
        times = (elapsed_ns - compile_ns, compile_ns, start_ns)
        return Span(*row, *times, (begin.name,), edge.pid, edge.track_id)

    def _add_compilation(self, thread: _Id, end_ns: int, self_ns: int) -> None:
        ended = self._compilations.get(thread) or self._compilations.put(thread, [(0, 0)])
        ended.append((end_ns, ended[-1][1] + self_ns))

    def _compiled_ns(self, thread: _Id, until_ns: int) -> int:
        """Return the self time of a thread's compilations that ended up to `until_ns`."""
        ended = self._compilations.get(thread, ())
        count = bisect.bisect_right(ended, until_ns, key=lambda compilation: compilation[0])
        return ended[count - 1][1] if count else 0

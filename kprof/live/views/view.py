"""The base class of the viewer's tabs, with their filter, sort order and scroll position."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from kprof.analysis.live.snapshot import Snapshot
from kprof.common.text import visible
from kprof.report.canvas import Canvas

T = TypeVar("T")
TO_THE_END = 1 << 40  # a number of lines to move that reaches the end, or if negated, the start


class SnapshotCache:
    """Caches one value computed from a snapshot, so that a key press need not recompute it."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._settings: object = None
        self._value: Any = None

    def get(self, snapshot: Snapshot, compute: Callable[[Snapshot], T], *settings: object) -> T:
        """Return `compute(snapshot)`. It is only called if `snapshot` or `settings` has changed."""
        if snapshot is not self._snapshot or settings != self._settings:
            self._value = compute(snapshot)
            self._snapshot = snapshot
            self._settings = settings
        value: T = self._value
        return value


class View(ABC):
    """One tab of the viewer."""

    title: ClassVar[str]
    #: The names of the orders that the "s" key cycles through. The first is the default.
    sorts: Sequence[str] = ()

    def __init__(self) -> None:
        self.filter = ""
        self.sort = self.sorts[0] if self.sorts else ""
        #: Text for the header, such as "1-20 of 62". It is empty if all lines are visible.
        self.position = ""
        self._top = 0  # the index of the first visible line
        self._cache = SnapshotCache()

    @abstractmethod
    def draw(self, snapshot: Snapshot, canvas: Canvas, height: int) -> None:
        """Add at most `height` lines to `canvas`."""

    def move(self, lines: int) -> None:
        """Scroll or move the selection down by `lines`, or up if it is negative."""
        self._top = max(self._top + lines, 0)

    def next_sort(self) -> None:
        if self.sorts:
            self.sort = self.sorts[(self.sorts.index(self.sort) + 1) % len(self.sorts)]

    def matches(self, *texts: str) -> bool:
        """Whether any of `texts` contains the filter, ignoring case. An empty filter matches."""
        query = self.filter.casefold()
        return not query or any(query in visible(text).casefold() for text in texts)

    def visible_items(self, items: Sequence[T], height: int) -> Sequence[T]:
        """Return the `height` items at the scroll position, and update `position`."""
        height = max(height, 1)
        self._top = min(self._top, max(len(items) - height, 0))
        shown = items[self._top : self._top + height]
        self.position = ""
        if len(shown) < len(items):
            self.position = f"{self._top + 1}-{self._top + len(shown)} of {len(items):,}"
        return shown

    def draw_empty(self, canvas: Canvas, message: str) -> None:
        """Say why there is nothing to show: because of the filter, or else with `message`."""
        self.position = ""
        if self.filter:
            message = f'Nothing matches "{self.filter}". Esc clears the filter.'
        canvas.add()
        canvas.paragraph(message, "dim", prefix=("  ", ""), indent=2)

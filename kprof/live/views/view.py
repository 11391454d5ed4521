"""What every view has: a filter, an order and a place to which it is scrolled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from kprof.analysis.live.snapshot import Snapshot
from kprof.common.text import visible
from kprof.report.canvas import Canvas

T = TypeVar("T")
FAR = 1 << 40  # a move to the start or the end


class Kept:
    """What was worked out from a picture, so that a key need not go through every name again."""

    def __init__(self) -> None:
        self._picture: Snapshot | None = None
        self._settings: object = None
        self._value: Any = None

    def get(self, picture: Snapshot, make: Callable[[Snapshot], T], *settings: object) -> T:
        if picture is not self._picture or settings != self._settings:
            self._value, self._picture, self._settings = make(picture), picture, settings
        value: T = self._value
        return value


class View(ABC):
    title: ClassVar[str]
    sorts: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self.filter = ""
        self.sort = self.sorts[0] if self.sorts else ""
        #: Which lines are shown, if not all are.
        self.position = ""
        self._top = 0
        self._kept = Kept()

    @abstractmethod
    def draw(self, picture: Snapshot, canvas: Canvas, height: int) -> None:
        """Add at most `height` lines."""

    def move(self, lines: int) -> None:
        self._top = max(self._top + lines, 0)

    def next_sort(self) -> None:
        if self.sorts:
            self.sort = self.sorts[(self.sorts.index(self.sort) + 1) % len(self.sorts)]

    def matches(self, *texts: str) -> bool:
        wanted = self.filter.casefold()
        return not wanted or any(wanted in visible(text).casefold() for text in texts)

    def window(self, items: Sequence[T], height: int) -> Sequence[T]:
        """Return the items that are scrolled into sight."""
        height = max(height, 1)
        self._top = min(self._top, max(len(items) - height, 0))
        shown = items[self._top : self._top + height]
        fits = len(shown) == len(items)
        self.position = (
            "" if fits else f"{self._top + 1}-{self._top + len(shown)} of {len(items):,}"
        )
        return shown

    def say_empty(self, canvas: Canvas, text: str) -> None:
        self.position = ""
        canvas.add()
        text = f'Nothing matches "{self.filter}". Esc clears the filter.' if self.filter else text
        canvas.paragraph(text, "dim", lead=("  ", ""), indent=2)

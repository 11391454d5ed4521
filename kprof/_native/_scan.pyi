"""Columns are contiguous arrays of 64-bit words, unless said otherwise."""

from collections.abc import Callable

from kprof.tracefile.read.batch import Column

def hash(words: Column, so_far: int, /) -> int: ...
def decode(
    slots: Column, defined: Column, is_timed: Column, last_tag: int, out: Column, /
) -> tuple[int, dict[int, bytearray], bytes, bool] | None:
    """Fill `out` with heads, times and contexts. None means that NumPy must do it.

    Return their number, columns by field (0 has the parents), the slots at which texts start, and
    whether any record's label is not in `defined`.
    """

def merge(columns: tuple[Column, ...], width: int, out: Column, /) -> None:
    """Fill `out`'s rows, in time order. Each part has `width` columns, with its times first."""

def declare(head: Column, amounts: Column, row_of_label: Column, sums: Column, /) -> None:
    """Add to each row's three sums: its begins that have an amount, and the amounts' two halves."""

def cover(
    kinds: Column, times: Column, open: int, last_ns: int, paused: bool, /
) -> tuple[int, int, int, int, bool]:
    """Return the covered and the paused time, and then the last three arguments' new values."""

def pair(
    head: Column,
    time: Column,
    context: Column,
    launchers: Column,
    frames: Column,
    row_of_label: Column,
    is_compile: Column,
    instant_tracks: Column,
    instant_places: Column,
    around: Column,
    node_of: Callable[[int, int], int],
    fold: bool,
    /,
) -> tuple[bytes, bytes, bytes]:
    """Fill `around`. Return the spans that ended, the frames still open, and the orphans."""

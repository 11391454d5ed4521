"""The C versions of the analysis's loops over every record. The source is in `scan/`.

Unless stated otherwise, a column is a contiguous array of 64-bit words.
"""

from collections.abc import Callable

from kprof.tracefile.read.batch import IntArray

#: The sizes, in words, of the structures `frame`, `span` and `counter_sums` in `scan/pair.c`.
FRAME_WORDS: int
SPAN_WORDS: int
SUM_WORDS: int

def hash(words: IntArray, so_far: int, /) -> int:
    """Return a chunk's hash after `words`, given the hash `so_far` of the words before them."""

def decode(
    slots: IntArray,
    is_defined: IntArray,
    is_timed: IntArray,
    is_known_tag: IntArray,
    out: IntArray,
    /,
) -> tuple[int, dict[int, bytearray], bytes, bool] | None:
    """Fill the three rows of `out` with the heads, times and contexts of the timed records.

    `is_defined`, `is_timed` and `is_known_tag` are boolean tables, by label, kind and tag. Return
    the number of timed records, a column for each field by its tag (0 has the parent paths), the
    indexes of the slots at which LABEL and META records start, and whether any record's label is
    not yet defined. Return None if the slots have anything unusual, which NumPy must then decode.
    """

def merge(columns: tuple[IntArray, ...], width: int, out: IntArray, /) -> None:
    """Merge batches by time into the rows of `out`.

    `columns` has `width` columns for each batch in turn, and the first of each is its times.
    """

def declare(heads: IntArray, amounts: IntArray, row_of_label: IntArray, sums: IntArray, /) -> None:
    """Add up the `amounts`, other than negative ones, of the begins among some records.

    `sums` has three words for each row: the number of such begins, and the sums of the low and of
    the high 32 bits of their amounts.
    """

def cover(
    kinds: IntArray, times: IntArray, open_count: int, last_ns: int, paused: bool, /
) -> tuple[int, int, int, int, bool]:
    """Return the time inside spans, the paused time, and the last three arguments' new values.

    `kinds` has one byte for each record.
    """

def pair(
    head: IntArray,
    time: IntArray,
    context: IntArray,
    launching_nodes: IntArray,
    frames: IntArray,
    row_of_label: IntArray,
    is_compile: IntArray,
    instant_tracks: IntArray,
    records_before: IntArray,
    amounts: IntArray,
    open_counts: IntArray,
    enclosing_nodes: IntArray,
    node_of: Callable[[int, int], int],
    counter_count: int,
    aggregate: bool,
    /,
) -> tuple[bytes, bytes, bytes, bytes, bytes]:
    """Pair a batch of begins and ends, as `nested.Pairer.pair` does, and fill `enclosing_nodes`.

    `launching_nodes` may be empty. `is_compile` has one byte for each row. `amounts` has one column
    for each counter in turn. `frames` and `open_counts` are from the previous call, with outer
    spans first. `node_of` returns the node for a parent node and a row.

    Return the spans that ended, the frames that are still open, the indexes of the ends that have
    no begin, the counters' sums for each of those spans, and the counts for each of those frames.
    """

"""The definition of a folded trace file (format 2): its special streams, and its kinds of entry.

docs/internals/folded-format.md describes the format. These constants are apart from layout.py
because a profiled process loads them only if it folds. After a change here, run
`python -m kprof.tracefile.c_header`.
"""

from typing import Final, NamedTuple

from kprof.tracefile import layout as fmt

LOG_STREAM: Final = 0xFFFFFFFF  # has the totals, as ENTRY and CHECKPOINT records
KEPT_STREAM: Final = 0xFFFFFFFE  # has the labels, metadata and attachments, and is never reused
SPECIAL_STREAMS: Final = (LOG_STREAM, KEPT_STREAM)

# Two nodes of the call tree that have no entry. The others are numbered from FIRST_NODE.
ROOT_NODE: Final = 0  # the parent of the outermost spans
OUTSIDE_NODE: Final = 1  # the parent of sections and parallel loops, which do not nest
FIRST_NODE: Final = 2

MAX_FOLDED_THREADS: Final = 512  # with totals of their own; later threads share OTHER_THREADS
OTHER_THREADS: Final = 0x7FFFFFFF
MAX_FIELD_VALUES: Final = 64  # distinct values that are counted for one field of one node
MAX_OPEN_LAUNCHES: Final = 256
MAX_SAMPLE_WEIGHT_NS: Final = 10**15  # 11 days; a sample that claims more is ignored
SLOWEST_CALLS: Final = 3  # for each node
# A duration's histogram bucket is its float32's bits, shifted down by BUCKET_SHIFT.
BUCKET_SHIFT: Final = 17
BUCKETS_PER_ENTRY: Final = 8
# A history has at most this many intervals, each of 2**shift nanoseconds from the file's start.
HISTORY_INTERVALS: Final = 64
MIN_HISTORY_SHIFT: Final = 20


def history_shift(elapsed_ns: int) -> int:
    """Return the smallest shift with which a history's intervals reach `elapsed_ns`."""
    return max((elapsed_ns // HISTORY_INTERVALS).bit_length(), MIN_HISTORY_SHIFT)


class EntryType(NamedTuple):
    """One line of the table of entries. An entry is a list of integers: its key, then its values.

    Each integer is a signed 64-bit number, except that a sum named `X_low` is unsigned and carries
    into `X_high`.
    """

    number: int
    name: str  # C has the number as KP_ENTRY_<NAME>, and the columns as kp_<name>_entry
    key: tuple[str, ...]
    values: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.key + self.values


def _entry_type(number: int, name: str, key: str, values: str) -> EntryType:
    return EntryType(number, name, tuple(key.split()), tuple(values.split()))


def _counter_columns(*parts: str) -> str:
    return "".join(f" {counter.name}_{part}" for counter in fmt.COUNTERS for part in parts)


EMPTY_ENTRY: Final = 0  # the type of an entry that has been freed
PROCESS: Final = _entry_type(
    1,
    "process",
    "",
    "covered_ns section_only_ns paused_ns last_ns open_count open_sections paused last_sample_ns "
    "array_allocations released_spans released_until_ns",
)
STREAM: Final = _entry_type(2, "stream", "stream", "chunk slot released_below")
NODE: Final = _entry_type(3, "node", "parent label", "node")
SPANS: Final = _entry_type(
    4,
    "spans",
    "node thread begin_flags end_flags",
    "count total_ns self_ns compile_ns min_ns max_ns" + _counter_columns("total", "self", "spans"),
)
HISTOGRAM: Final = _entry_type(
    5, "histogram", "node first_bucket", " ".join(f"count{i}" for i in range(BUCKETS_PER_ENTRY))
)
SLOW_CALL: Final = _entry_type(6, "slow_call", "node place", "total_ns start_ns thread")
HISTORY: Final = _entry_type(7, "history", "node shift interval", "calls total_ns")
TALLY: Final = _entry_type(8, "tally", "node kind tag value", "count sum_low sum_high")
COMPILATION: Final = _entry_type(
    9, "compilation", "serial", "node thread start_ns end_ns total_ns self_ns"
)
LOOP: Final = _entry_type(10, "loop", "node", "idle_ns slowest_ns slowest_work_ns mean_work_ns")
OPEN_SPAN: Final = _entry_type(
    11,
    "open_span",
    "track depth",
    "node begin_flags start_ns thread child_ns compile_ns"
    + _counter_columns("children", "compilations"),
)
OPEN_SECTION: Final = _entry_type(
    12, "open_section", "section", "label flags start_ns track thread"
)
OPEN_LAUNCH: Final = _entry_type(
    13, "open_launch", "track", "node idle_ns busy_ns work_ns slowest_ns slowest_work_ns"
)
STACK_SAMPLES: Final = _entry_type(
    14, "stack_samples", "stack native_stack path flags", "count weight_ns"
)
HOOK_TIME: Final = _entry_type(15, "hook_time", "stack node thread", "sampled_ns")
HOOK_THREAD: Final = _entry_type(16, "hook_thread", "thread", "last_sample_ns divided_ns")
SPACE: Final = _entry_type(17, "space", "space", "live_bytes peak_bytes records peak_serial")
SITE: Final = _entry_type(
    18, "site", "label stack node", "allocations bytes_low bytes_high first_ns"
)
LIVE_BLOCK: Final = _entry_type(
    19, "live_block", "space address", "size label stack node serial time_ns new_label"
)
FREED_SINCE_PEAK: Final = _entry_type(
    20, "freed_since_peak", "label stack node", "bytes peak_serial"
)
MEMORY_HISTORY: Final = _entry_type(
    21, "memory_history", "space shift interval", "time_ns highest last"
)

#: The table of entries. A reader skips the types, and the columns, that it does not know.
ENTRY_TYPES: Final = (
    PROCESS,
    STREAM,
    NODE,
    SPANS,
    HISTOGRAM,
    SLOW_CALL,
    HISTORY,
    TALLY,
    COMPILATION,
    LOOP,
    OPEN_SPAN,
    OPEN_SECTION,
    OPEN_LAUNCH,
    STACK_SAMPLES,
    HOOK_TIME,
    HOOK_THREAD,
    SPACE,
    SITE,
    LIVE_BLOCK,
    FREED_SINCE_PEAK,
    MEMORY_HISTORY,
)
MAX_KEY_COLUMNS: Final = max(len(entry_type.key) for entry_type in ENTRY_TYPES)
MAX_COLUMNS: Final = max(len(entry_type.columns) for entry_type in ENTRY_TYPES)

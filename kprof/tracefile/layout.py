"""The numbers of trace format 1. `_native/lib/format.h` repeats them for C."""

import struct
from collections.abc import Sequence
from typing import Final, NamedTuple

MAGIC: Final = b"\x89KPROF\r\n"
VERSION: Final = 1
SUFFIX: Final = ".kpt"

# The file header: a part that never changes, a part updated in place, then JSON.
PREAMBLE: Final = struct.Struct("<8sII")  # magic, version, CRC of IDENTITY and the JSON
IDENTITY: Final = struct.Struct("<IIIII4xqq8x")  # header and JSON sizes, pid, ppid, flags, clocks
# Size, dropped, loss time, loss causes, ending, end time; then both times negated, as a check.
STATE: Final = struct.Struct("<QQqIIqqq")
STATE_OFFSET: Final = PREAMBLE.size + IDENTITY.size
META_OFFSET: Final = 128

FILE_WORKER: Final = 1
FILE_PAUSED: Final = 2

LOSS_SIZE_LIMIT: Final = 1
LOSS_WRITE_FAILED: Final = 2
LOSS_TOO_DEEP: Final = 4
# Only in the copy of a file that another machine writes.
LOSS_UNSENT: Final = 8  # its end has not come
LOSS_CUT_OFF: Final = 16  # and is no longer expected

RUNNING: Final = 0
STOPPED: Final = 1
EXITED: Final = 2

CHUNK_MAGIC: Final = b"CHNK"
CHUNK_PREAMBLE: Final = struct.Struct("<4sI")  # magic, CRC of CHUNK
CHUNK: Final = struct.Struct("<III4xqqq")  # size, number, stream, first time, the two clocks
COMMIT_OFFSET: Final = CHUNK_PREAMBLE.size + CHUNK.size
CHUNK_HEADER_SIZE: Final = 64
# The commit word: the count of published slots, under the high bits of their hash.
COUNT_MASK: Final = 0xFFFFF
HASH_FACTOR: Final = 0x9E3779B97F4A7C15
BLOCK: Final = 4096
MAX_CHUNK: Final = 2 << 20

# A slot is two words. The first is kind:8, flags:8, length:16, ref:32, lowest bits first.
SLOT: Final = struct.Struct("<QQ")
FLAGS_SHIFT: Final = 8
LENGTH_SHIFT: Final = 16
REF_SHIFT: Final = 32
TEXT_PER_SLOT: Final = 15
TEXT_SIZES: Final = struct.Struct("<II")

# Kinds that describe the records after them.
CONTEXT: Final = 1
NEXT_ID: Final = 2
LABEL: Final = 3
META: Final = 4
# Kinds whose second word is a time.
BEGIN: Final = 16
END: Final = 17
MARK: Final = 18
SECTION_CREATE: Final = 19
SECTION_START: Final = 20
SECTION_STOP: Final = 21
SECTION_DESTROY: Final = 22
STRAY_POP: Final = 23
PAUSE: Final = 24
RESUME: Final = 25
LOOP_END: Final = 26
LOOP_WORKER: Final = 27
ALLOCATE: Final = 28
DEALLOCATE: Final = 29
DEVICE_TIME: Final = 30
RENAME: Final = 31  # the block at an address has this label from now on
SAMPLE: Final = 32  # the thread's stack; an empty name only restarts its clock
CALLER: Final = 33  # nothing but a use of its label, so that a file has each stack's callers
DUAL_VIEW_MODIFY: Final = 34
DUAL_VIEW_SYNC: Final = 35
METADATA: Final = 36
# The route of users' own events to listeners. It is never written.
CUSTOM: Final = 239
# Kinds that continue a record.
FIRST_CONTINUATION: Final = 240
FIELD: Final = 254
TEXT: Final = 255

BEGIN_PUSHED: Final = 1
BEGIN_NUMBERED: Final = 2
# Two bits of a begin or a mark say how it was emitted, which decides what it cost.
BEGIN_CALL: Final = 4
BEGIN_HOOK: Final = 8
BEGIN_NATIVE: Final = 12
ORIGINS: Final = ("block", "call", "hook", "native")
END_FORCED: Final = 1
END_ABANDONED: Final = 2
END_CACHED: Final = 4
END_CONTINUED: Final = 8
DUAL_VIEW_ON_DEVICE: Final = 1

FIELD_BYTES: Final = 1
FIELD_FLOPS: Final = 2
FIELD_SECTION: Final = 3
FIELD_STARTED: Final = 4
FIELD_IDLE: Final = 5
FIELD_THREAD: Final = 6
FIELD_BUSY: Final = 7
FIELD_DST: Final = 8  # these two hold labels
FIELD_SRC: Final = 9
FIELD_ADDRESS: Final = 10
FIELD_SRC_ADDRESS: Final = 11
FIELD_IMPLICIT: Final = 12
FIELD_GRID: Final = 13
FIELD_BLOCK: Final = 14
FIELD_LAUNCH: Final = 15

# What a label names.
REGION: Final = 0
FOR: Final = 1
REDUCE: Final = 2
SCAN: Final = 3
FENCE: Final = 4
COPY: Final = 5
COMPILE: Final = 6
SECTION: Final = 7
INSTANT: Final = 8
LOOP: Final = 9
PATH: Final = 10  # a chain of open spans: `dev_id` is the path above, and `line` the last label
MEMORY: Final = 11  # a block: `file` is its memory space
FRAME: Final = 12  # a stack: "NUMBER own|library FUNCTION"; `dev_id` is its caller's number
FACT: Final = 13  # of metadata: `name` is the key, and `file` the value
CATEGORY_NAMES: Final = (
    "region",
    "for",
    "reduce",
    "scan",
    "fence",
    "copy",
    "compile",
    "section",
    "mark",
    "loop",
)

# The order in which the engines and the reader offer values to an event class.
EVENT_ATTRIBUTES: Final = ("time_ns", "pid", "track_id", "name", "dev_id", "event_id", "section_id")

SAMPLE_INTERVAL_NS: Final = 10**6
SAMPLING_PROBLEM: Final = "sampling-problem"  # the key of a note
METADATA_NOTE: Final = "metadata:"  # how the key of a note that repeats a fact starts
KOKKOS_FENCING: Final = "kokkos-fencing"  # the key of a note: "1" if Kokkos fences each kernel
SESSION_NAME: Final = "samples-{}.pyisession"  # with the recording's token

MAX_NAME_BYTES: Final = 32768
MAX_FILE_BYTES: Final = 4096
MAX_LABELS: Final = 1 << 20
PRINTED_LABELS: Final = 100_000  # of each file, that the text report tells apart
MAX_DEPTH: Final = 16384
MAX_SINKS: Final = 8
OVERFLOW_NAME: Final = "(too many names)"


class Label(NamedTuple):
    """A name, with what it names and where in the source."""

    category: int
    dev_id: int
    name: str
    file: str
    line: int

    def overflowed(self) -> "Label":
        """Return the label that stands for this one past the limit on names."""
        space = self.file if self.category == MEMORY else ""
        return self._replace(name=OVERFLOW_NAME, file=space, line=0)


def category_name(category: int) -> str:
    if category < len(CATEGORY_NAMES):
        return CATEGORY_NAMES[category]
    return "memory" if category == MEMORY else "other"


def is_numbered(category: int) -> bool:
    """Whether spans of this category have a `dev_id` and an `event_id`."""
    return FOR <= category <= FENCE


def is_event(kind: int, flags: int) -> bool:
    """Whether a record is an event that listeners get, and not the recorder's own note."""
    if kind == END:
        return not flags & END_ABANDONED
    return (
        BEGIN <= kind <= SECTION_DESTROY
        or ALLOCATE <= kind <= DEVICE_TIME
        or DUAL_VIEW_MODIFY <= kind <= METADATA
    )


def pack_shape(shape: Sequence[int]) -> int:
    """Return a grid or a block as a field's value. CUDA's limits fit: 31, 16 and 16 bits."""
    x, y, z = (*map(int, shape), 1, 1, 1)[:3]
    return (x & 0x7FFFFFFF) << 32 | (y & 0xFFFF) << 16 | z & 0xFFFF


def unpack_shape(value: int) -> list[int]:
    return [value >> 32, value >> 16 & 0xFFFF, value & 0xFFFF]

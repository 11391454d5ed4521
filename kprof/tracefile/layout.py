"""The definition of trace format 1: its constants, and the tables of records, fields and counters.

docs/reference/trace-format.md describes the format. Every profiled process imports this module,
so it uses only the standard library. `_native/lib/format.h` is generated from it: after a change
here, run `python -m kprof.tracefile.c_header`.
"""

import struct
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

MAGIC: Final = b"\x89KPROF\r\n"
VERSION: Final = 1
FOLDED_VERSION: Final = 2  # of a file that has totals; see fold_layout.py
SUFFIX: Final = ".kpt"

# The file header is PREAMBLE and IDENTITY, which never change, then STATE, which is updated in
# place, and then JSON metadata at META_OFFSET.
PREAMBLE: Final = struct.Struct("<8sII")  # magic, version, CRC of IDENTITY and the JSON
# Header size, JSON size, pid, parent's pid, flags, and the start as monotonic and as Unix time.
IDENTITY: Final = struct.Struct("<IIIII4xqq8x")
# File size, number of dropped events, time and causes (LOSS_*) of that loss, how the recording
# ended, and when. The two times are then repeated, negated, so that a reader can detect damage.
STATE: Final = struct.Struct("<QQqIIqqq")
STATE_OFFSET: Final = PREAMBLE.size + IDENTITY.size
# Eight bytes that only the launcher writes: the last time at which it saw the process running.
HEARTBEAT_OFFSET: Final = STATE_OFFSET + STATE.size
META_OFFSET: Final = 128
# The header's last USAGE_SIZE bytes are also updated in place. They hold the process's resource
# usage (see `usage.Usage`), and then its CRC in 8 bytes.
AFFINITY_BYTES: Final = 128
USAGE: Final = struct.Struct(f"<10q{AFFINITY_BYTES}s")
USAGE_SIZE: Final = USAGE.size + 8
# The bytes before those are the pause flag, which `kprof pause` writes, and at
# PAUSE_COUNT_OFFSET in them, the number of pauses in the log. See pauses.py.
PAUSE_FLAG_SIZE: Final = 8
PAUSE_COUNT_OFFSET: Final = 4

# The flags of a file.
FILE_WORKER: Final = 1  # the process joined a recording that another process started
FILE_PAUSED: Final = 2  # the recording started paused
FILE_TOTALS_ONLY: Final = 4  # the file is folded from the start, and offers no timeline

# The causes of lost events, as bits.
LOSS_SIZE_LIMIT: Final = 1
LOSS_WRITE_FAILED: Final = 2
LOSS_TOO_DEEP: Final = 4
# These two occur only in the local copy of a file that is written on another machine.
LOSS_UNSENT: Final = 8  # the end of the file has not arrived
LOSS_CUT_OFF: Final = 16  # the end of the file is no longer expected to arrive
# The file is full, but the threads' own chunks have had room for all their timed records so far.
LOSS_ONLY_SAMPLES: Final = 32
LOSS_ERRNO_SHIFT: Final = 16  # with LOSS_WRITE_FAILED, the bits from here up hold the errno

# How the recording of a file ended.
RUNNING: Final = 0  # it has not ended, or the process died without saying so
STOPPED: Final = 1
EXITED: Final = 2

CHUNK_MAGIC: Final = b"CHNK"
FREE_MAGIC: Final = b"FREE"  # replaces it while a folded file's chunk is prepared for reuse
CHUNK_PREAMBLE: Final = struct.Struct("<4sI")  # magic, CRC of CHUNK
# Size, the low half of the number, stream, the high half of the number, time of the first record,
# and the creation as monotonic and as Unix time. Only a folded file's numbers need the high half.
CHUNK: Final = struct.Struct("<IIIIqqq")
COMMIT_OFFSET: Final = CHUNK_PREAMBLE.size + CHUNK.size
CHUNK_HEADER_SIZE: Final = 64
# The low bits of a chunk's commit word count its published slots. The rest are from their hash.
COUNT_MASK: Final = 0xFFFFF
HASH_FACTOR: Final = 0x9E3779B97F4A7C15
BLOCK: Final = 4096  # the sizes of the header and of chunks are multiples of this many bytes
MAX_CHUNK: Final = 2 << 20

# A slot is two 64-bit words: a head and a value. From its lowest bits, the head holds the kind
# (8 bits), the flags (8), the record's length in slots (16) and a reference (32), usually a label.
SLOT: Final = struct.Struct("<QQ")
FLAGS_SHIFT: Final = 8
LENGTH_SHIFT: Final = 16
REF_SHIFT: Final = 32
KIND_COUNT: Final = 256
TAG_COUNT: Final = 256  # the tables of fields and counters use tags from 1 to below this
TEXT_PER_SLOT: Final = 15  # bytes
TEXT_SIZES: Final = struct.Struct("<II")  # the sizes of the two strings that follow
FRAME_ID_BYTES: Final = 3  # the size of an id in the TEXT slots of a STACKS record

# The kinds of record. Each needs a line in KINDS. The first six define what later records mean.
CONTEXT: Final = 1
NEXT_ID: Final = 2
LABEL: Final = 3
META: Final = 4
ATTACHMENT: Final = 5  # part of a file that is saved in the trace; the value is the part's offset
# Defines STACK labels with consecutive ids, each the caller of the next. Its first slot is like the
# first one's LABEL record. Its TEXT slots hold the ids of the others' frames, and then zeros.
STACKS: Final = 6
BEGIN: Final = 16
END: Final = 17
MARK: Final = 18
SECTION_CREATE: Final = 19
SECTION_START: Final = 20
SECTION_STOP: Final = 21
SECTION_DESTROY: Final = 22
STRAY_POP: Final = 23  # a pop with no pushed region to end
PAUSE: Final = 24
RESUME: Final = 25
LOOP_END: Final = 26
LOOP_WORKER: Final = 27
ALLOCATE: Final = 28
DEALLOCATE: Final = 29
DEVICE_TIME: Final = 30
RENAME: Final = 31  # the memory block at an address has this label from now on
SAMPLE: Final = 32  # a thread's stack; one with an empty name only restarts the thread's interval
CALLER: Final = 33  # written only so that the file defines the label of a sampled stack's caller
DUAL_VIEW_MODIFY: Final = 34
DUAL_VIEW_SYNC: Final = 35
METADATA: Final = 36
# A sample from the line sampler. Its label is the Python STACK. Its context has the path of the
# open spans, track 0, and the thread's id in the operating system.
STACK_SAMPLE: Final = 37
# These two occur only in the log of a folded file.
ENTRY: Final = 40
CHECKPOINT: Final = 41
# The kind under which user-defined events reach listeners. It is never written to a file.
CUSTOM: Final = 239
# The kinds of the slots that continue a record. The format reserves the whole range for these.
FIRST_CONTINUATION: Final = 240
FIELD: Final = 254
TEXT: Final = 255

# How a filter (`--within`, `--skip-first`) decides whether to keep a record.
KEEP_WITH_SPAN: Final = "span"  # if it begins or ends a kept span
# If it lies inside a kept span, or, without `--within`, outside all spans.
KEEP_BY_POSITION: Final = "position"
KEEP_WITH_SECTION: Final = "section"  # if that interval of the section, start to stop, is kept
KEEP_WITH_LOOP: Final = "loop"  # by position, but outside all spans the first launches are skipped
KEEP_WITH_LAUNCH: Final = "launch"  # if the launch or copy that it reports on was kept
KEEP_ALWAYS: Final = "always"  # it affects the results only through other records that were kept


class RecordKind(NamedTuple):
    """One line of the table of records."""

    number: int
    name: str  # C has the number as KP_<NAME>
    timed: bool = True  # its value is a time, and the reader puts it in batches
    event: bool = False  # listeners receive it, and losing it counts as a dropped event
    nests: bool = False  # it begins or ends a span on its track
    has_label: bool = True  # if timed, its reference is a label that the file must have defined
    keep: str = KEEP_BY_POSITION  # if timed, how a filter treats it


#: The table of records. A reader skips every kind that is not listed here.
KINDS: Final = (
    RecordKind(CONTEXT, "context", timed=False),
    RecordKind(NEXT_ID, "next_id", timed=False),
    RecordKind(LABEL, "label", timed=False),
    RecordKind(META, "meta", timed=False),
    RecordKind(ATTACHMENT, "attachment", timed=False),
    RecordKind(STACKS, "stacks", timed=False),
    RecordKind(BEGIN, "begin", event=True, nests=True, keep=KEEP_WITH_SPAN),
    RecordKind(END, "end", event=True, nests=True, keep=KEEP_WITH_SPAN),
    RecordKind(MARK, "mark", event=True),
    RecordKind(SECTION_CREATE, "section_create", event=True),
    RecordKind(SECTION_START, "section_start", event=True, keep=KEEP_WITH_SECTION),
    RecordKind(SECTION_STOP, "section_stop", event=True, keep=KEEP_WITH_SECTION),
    RecordKind(SECTION_DESTROY, "section_destroy", event=True),
    RecordKind(STRAY_POP, "stray_pop"),
    RecordKind(PAUSE, "pause", has_label=False),
    RecordKind(RESUME, "resume", has_label=False),
    RecordKind(LOOP_END, "loop_end", keep=KEEP_WITH_LOOP),
    RecordKind(LOOP_WORKER, "loop_worker", keep=KEEP_WITH_LOOP),
    RecordKind(ALLOCATE, "allocate", event=True),
    RecordKind(DEALLOCATE, "deallocate", event=True, keep=KEEP_ALWAYS),
    RecordKind(DEVICE_TIME, "device_time", event=True, keep=KEEP_WITH_LAUNCH),
    RecordKind(RENAME, "rename", keep=KEEP_ALWAYS),
    RecordKind(SAMPLE, "sample", keep=KEEP_ALWAYS),
    RecordKind(CALLER, "caller", timed=False),
    RecordKind(DUAL_VIEW_MODIFY, "dual_view_modify", event=True),
    RecordKind(DUAL_VIEW_SYNC, "dual_view_sync", event=True),
    RecordKind(METADATA, "metadata", event=True),
    RecordKind(STACK_SAMPLE, "stack_sample"),
    RecordKind(ENTRY, "entry", timed=False),
    RecordKind(CHECKPOINT, "checkpoint", timed=False),
)
TIMED_KINDS: Final = frozenset(kind.number for kind in KINDS if kind.timed)
EVENT_KINDS: Final = frozenset(kind.number for kind in KINDS if kind.event)
NESTING_KINDS: Final = frozenset(kind.number for kind in KINDS if kind.nests)

# The flags of a begin.
BEGIN_PUSHED: Final = 1  # by `push_region`, so the program may forget to pop it
BEGIN_NUMBERED: Final = 2  # the span has an event id
# Two bits of a begin's or a mark's flags are its origin: how it was emitted, which decides its
# overhead. Shifted down, they are an index into ORIGINS.
BEGIN_CALL: Final = 4
BEGIN_HOOK: Final = 8
BEGIN_NATIVE: Final = 12
ORIGIN_MASK: Final = 12
ORIGIN_SHIFT: Final = 2
ORIGINS: Final = ("block", "call", "hook", "native")
# The flags of an end.
END_FORCED: Final = 1  # the span was closed because its parent ended
END_ABANDONED: Final = 2  # the span was still open when its track or its process ended
END_CACHED: Final = 4  # the compilation was loaded from a cache
END_CONTINUED: Final = 8  # the span adds time to its row, but no call
# The high bits of an end's flags are the number of the signature that a call of a numba function
# ran. The highest number also stands for every signature after it.
END_SIGNATURE_SHIFT: Final = 4
MAX_SIGNATURE: Final = 15
# The flag of a DualView record.
DUAL_VIEW_ON_DEVICE: Final = 1
# The flags of a stack sample.
SAMPLE_WAITING: Final = 1  # the thread was blocked, so the weight is wall time and not CPU time
SAMPLE_BORROWED: Final = 2  # a pool's worker: the Python stack is that of the launching thread
SAMPLE_MAIN_THREAD: Final = 4
SAMPLE_TRUNCATED: Final = 8  # the outermost Python frames are missing
# The flags of an attachment say what it is. Its texts are a name, and the bytes.
ATTACHMENT_SOURCE: Final = 1  # a source file; the name is its path
ATTACHMENT_OBJECT: Final = 2  # compiled code, as an ELF file; the reference is its MODULE label

# The tags of fields. Each needs a line in FIELDS.
FIELD_BYTES: Final = 1
FIELD_FLOPS: Final = 2
FIELD_SECTION: Final = 3  # a section's id
FIELD_STARTED: Final = 4  # the start time of what the record ends
FIELD_IDLE: Final = 5  # the nanoseconds for which a parallel loop's workers were idle
FIELD_THREAD: Final = 6
FIELD_BUSY: Final = 7  # the nanoseconds for which a worker or a device was busy
FIELD_DST: Final = 8  # the label of a copy's destination
FIELD_SRC: Final = 9  # the label of a copy's source
FIELD_ADDRESS: Final = 10
FIELD_SRC_ADDRESS: Final = 11
FIELD_IMPLICIT: Final = 12  # present if the program did not ask for the copy itself
FIELD_GRID: Final = 13  # see `pack_shape`
FIELD_BLOCK: Final = 14
FIELD_LAUNCH: Final = 15  # the event id of the launch that a device time belongs to
FIELD_WEIGHT: Final = 16  # the nanoseconds that a stack sample stands for
# A STACK. In a sample, the native frames inside the innermost Python frame. In an allocation, the
# innermost calls in compiled code that led to it.
FIELD_NATIVE_STACK: Final = 17
FIELD_PREEMPTED: Final = 18  # the part of a worker's busy time in which it had lost its core


class Field(NamedTuple):
    """One line of the table of fields, or of the table of counters."""

    tag: int
    name: str  # C has the tag as KP_FIELD_<NAME> or KP_COUNTER_<NAME>
    holds_label: bool = False  # its value is a label, which the writer must define first


#: The table of fields. A reader skips every tag that is neither here nor in COUNTERS.
FIELDS: Final = (
    Field(FIELD_BYTES, "bytes"),
    Field(FIELD_FLOPS, "flops"),
    Field(FIELD_SECTION, "section"),
    Field(FIELD_STARTED, "started"),
    Field(FIELD_IDLE, "idle"),
    Field(FIELD_THREAD, "thread"),
    Field(FIELD_BUSY, "busy"),
    Field(FIELD_DST, "dst", holds_label=True),
    Field(FIELD_SRC, "src", holds_label=True),
    Field(FIELD_ADDRESS, "address"),
    Field(FIELD_SRC_ADDRESS, "src_address"),
    Field(FIELD_IMPLICIT, "implicit"),
    Field(FIELD_GRID, "grid"),
    Field(FIELD_BLOCK, "block"),
    Field(FIELD_LAUNCH, "launch"),
    Field(FIELD_WEIGHT, "weight"),
    Field(FIELD_NATIVE_STACK, "native_stack", holds_label=True),
    Field(FIELD_PREEMPTED, "preempted"),
)

#: The table of counters. A counter is a field of an END record that holds the amount, 0 or more,
#: counted during the span, such as CPU time or cycles. Give counters tags from 64 to 255.
#: With the line `Field(64, "cycles")`, each row has the sums "cycles" (with nested spans) and
#: "self_cycles" (without them), which a column in analysis/columns.py can name as its source.
COUNTERS: tuple[Field, ...] = ()

# The categories of label.
REGION: Final = 0
FOR: Final = 1
REDUCE: Final = 2
SCAN: Final = 3
FENCE: Final = 4
COPY: Final = 5
COMPILE: Final = 6
SECTION: Final = 7
INSTANT: Final = 8  # a mark
LOOP: Final = 9  # a parallel loop
PATH: Final = 10  # a chain of open spans; see `Label.parent` and `Label.last_label`
MEMORY: Final = 11  # a memory block; see `Label.memory_space`
FRAME: Final = 12  # a sampled stack, named "NUMBER own|library FUNCTION"; see `Label.parent`
METADATA_ITEM: Final = 13  # an item of metadata, whose name is the key; see `Label.value`
# The line sampler's labels. Each is defined after those that it refers to.
STACK: Final = 14  # a chain of frames, like a PATH. With no `last_label`, it is the empty stack.
PYTHON_FRAME: Final = 15  # `parent` is its FUNCTION, and `line` the line that was running
FUNCTION: Final = 16  # a Python function: its qualified name, file, first line and `Label.flags`
# `parent` is its MODULE, or 0 for unknown code. `offset` is the address in a library's file at
# which the function starts (without unwinding tables, the instruction), or an instruction's offset
# in the code section of a compiled object.
NATIVE_FRAME: Final = 17
# A library or an executable: `name` is its build id and `file` its path. A compiled object has
# neither, and an ATTACHMENT holds it.
MODULE: Final = 18
SOURCE_FILE: Final = 19  # `file` is a path, which its functions then need not repeat
SAMPLER_CATEGORIES: Final = frozenset(range(STACK, SOURCE_FILE + 1))
# The flags of a FUNCTION.
FUNCTION_OWN: Final = 1  # it is in one of the program's own files, and not in a library
FUNCTION_IMPORTS: Final = 2  # it is part of Python's import system
# In a file, the bits above the flags may be the id of a SOURCE_FILE, which stands for the
# function's `file`. The reader puts the path back, and clears those bits.
FUNCTION_FILE_SHIFT: Final = 8
#: The names of the categories up to LOOP, which are the kinds of a summary's rows.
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

#: The order in which the engines and the reader list the values for an event's attributes.
EVENT_ATTRIBUTES: Final = ("time_ns", "pid", "track_id", "name", "dev_id", "event_id", "section_id")

SAMPLE_INTERVAL_NS: Final = 10**6
SESSION_NAME: Final = "samples-{}.pyisession"  # formatted with the recording's token
SYMBOLS_NAME: Final = "library-symbols.json"  # the symbols of the sampled library functions
PAUSE_MARKER_PREFIX: Final = ".paused-"  # followed by the host's name; see pauses.py

# The keys of META records.
VERSION_KEY_PREFIX: Final = "version:"  # followed by the name of a library that was loaded
# Followed by the recording's token. The value counts the workers that started too early to join.
EARLIER_WORKERS_KEY_PREFIX: Final = "earlier-workers:"
SAMPLING_PROBLEM: Final = "sampling-problem"  # the value says why samples are missing
METADATA_KEY_PREFIX: Final = "metadata:"  # the prefix of a key that repeats a METADATA record's
SAMPLER_PROBLEM: Final = "sampler-problem"  # the value says why the line sampler could not run
SAMPLER_LOCKSTEP: Final = "sampler-lockstep"  # present if the timer kept missing a paced line
SAMPLER_RATE: Final = "sampler-rate"  # "REACHED WANTED", in hertz, if the rate was out of reach
SUBINTERPRETERS: Final = "subinterpreters"  # present if the process had any
# The prefix of a key that ends in the name of a GPU library whose work is not recorded, or in
# nothing if the name is unknown. The last value counts, and is one of the three below.
GPU_LIBRARY_KEY_PREFIX: Final = "gpu-library:"
GPU_IMPORTED: Final = "imported"  # the recording did not end, so its use of a GPU is unknown
GPU_USED: Final = "used"
GPU_UNUSED: Final = "unused"
CUDA_GRAPH: Final = "cuda-graph"  # present if a launch or a copy was captured into a graph
# The prefix of a key that ends in "KIND:NAME", of spans that ended before their work was done. The
# value is one of the three reasons below.
LAUNCH_ONLY_KEY_PREFIX: Final = "launch-only:"
JAX_PENDING: Final = "jax-pending"  # JAX was still computing
JAX_TRACED: Final = "jax-traced"  # JAX was only tracing
DASK_GRAPH: Final = "dask-graph"  # the result was a Dask collection
# The prefixes of keys about numba's functions. kprof/common/compilations.py has their values.
SIGNATURE_KEY_PREFIX: Final = "signature:"  # followed by "NUMBER:NAME"
LINKED_KEY_PREFIX: Final = "linked:"  # likewise; present if other compiled code uses the signature
COMPILATION_KEY_PREFIX: Final = "compilation:"  # followed by a serial number
KOKKOS_FENCING: Final = "kokkos-fencing"  # the value is "1" if Kokkos fences each kernel
KOKKOS_NEXT_TOOL: Final = "kokkos-next-tool"  # the path of the tool that kprof forwards to
# Followed by "CATEGORY:LABEL". The value is a name that a pattern matched, or left out.
SELECTION_KEY_PREFIX: Final = "selection:"
THREAD_NAME_KEY_PREFIX: Final = "thread-name:"  # followed by the thread's number

MAX_NAME_BYTES: Final = 32768
MAX_FILE_BYTES: Final = 4096
MAX_LABELS: Final = 1 << 20
PRINTED_LABELS: Final = 100_000  # how many of each file's labels the text report tells apart
MAX_DEPTH: Final = 16384
MAX_SINKS: Final = 8
MIN_FOLDED_SIZE: Final = 64 << 10  # under a smaller size limit, there is no room for totals
MAX_NOTED_EXCLUSIONS: Final = 100  # how many of the names that it leaves out a process lists
OVERFLOW_NAME: Final = "(too many names)"
#: The `file` of a label that came through NVTX, which gives no source location.
NVTX_FILE: Final = "<nvtx>"


class Label(NamedTuple):
    """An interned name, with its category, device and source location.

    Some categories store other values in `dev_id`, `file` and `line`. The properties name those.
    """

    category: int
    dev_id: int
    name: str
    file: str
    line: int

    @property
    def parent(self) -> int:
        """For a PATH, the id of the path above it; for a FRAME, its caller's number. 0 is none."""
        return self.dev_id

    @property
    def last_label(self) -> int:
        """For a PATH, the id of the label of its innermost span."""
        return self.line

    @property
    def flags(self) -> int:
        """For a FUNCTION, its FUNCTION_ flags."""
        return self.dev_id

    @property
    def offset(self) -> int:
        """For a NATIVE_FRAME, its position in its module."""
        return self.line

    @property
    def memory_space(self) -> str:
        """For a MEMORY label, the memory space of the block, such as "Host"."""
        return self.file

    @property
    def value(self) -> str:
        """For a METADATA_ITEM, the value of the item of metadata."""
        return self.file

    def overflowed(self) -> "Label":
        """Return the shared label that replaces this one once there are too many names."""
        memory_space = self.memory_space if self.category == MEMORY else ""
        return self._replace(name=OVERFLOW_NAME, file=memory_space, line=0)


def category_name(category: int) -> str:
    """Return the name of a label's category, or "other" if it has none."""
    if category < len(CATEGORY_NAMES):
        return CATEGORY_NAMES[category]
    return "memory" if category == MEMORY else "other"


def is_numbered(category: int) -> bool:
    """Return whether spans of this category have a `dev_id` and an `event_id`."""
    return FOR <= category <= FENCE


def is_event(kind: int, flags: int) -> bool:
    """Return whether a record is an event that listeners receive, rather than bookkeeping."""
    if kind == END:
        return not flags & END_ABANDONED
    return kind in EVENT_KINDS


def starts_record(kind: Any) -> Any:
    """Return whether a slot of this kind starts a record. `kind` is an int or a NumPy array."""
    return kind < FIRST_CONTINUATION


def kinds_kept(rule: str) -> frozenset[int]:
    """Return the timed kinds that a filter treats by `rule`, one of the KEEP_ constants."""
    return frozenset(kind.number for kind in KINDS if kind.timed and kind.keep == rule)


def counter_tag(name: str) -> int:
    """Return the tag under which an END record carries the counter called `name`."""
    for counter in COUNTERS:
        if counter.name == name:
            return counter.tag
    raise KeyError(f"there is no counter {name!r}; add it to COUNTERS in kprof/tracefile/layout.py")


def pack_shape(shape: Sequence[int]) -> int:
    """Pack a CUDA grid or block into a field's value. CUDA's limits fit in 31, 16 and 16 bits."""
    x, y, z = (*map(int, shape), 1, 1, 1)[:3]
    return (x & 0x7FFFFFFF) << 32 | (y & 0xFFFF) << 16 | z & 0xFFFF


def unpack_shape(value: int) -> list[int]:
    """Return the x, y and z of a grid or block that `pack_shape` packed."""
    return [value >> 32, value >> 16 & 0xFFFF, value & 0xFFFF]

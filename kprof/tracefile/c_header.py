"""Generates `_native/lib/format.h` from layout.py. Run `python -m kprof.tracefile.c_header`."""

from collections.abc import Iterable
from pathlib import Path
from string import Template

from kprof.common.devices import THREADS
from kprof.common.files import PACKAGE_DIRECTORY
from kprof.tracefile import fold_layout
from kprof.tracefile import layout as fmt

HEADER_PATH = Path(PACKAGE_DIRECTORY, "_native", "lib", "format.h")

#: The constants of layout.py that C needs besides those in its tables, under their headings.
_CONSTANTS = {
    "Files": "VERSION FILE_WORKER FILE_PAUSED LOSS_SIZE_LIMIT LOSS_WRITE_FAILED LOSS_TOO_DEEP "
    "LOSS_ONLY_SAMPLES LOSS_ERRNO_SHIFT STOPPED EXITED FOLDED_VERSION FILE_TOTALS_ONLY "
    "MIN_FOLDED_SIZE PAUSE_FLAG_SIZE PAUSE_COUNT_OFFSET",
    "Chunks and slots": "BLOCK MAX_CHUNK COUNT_MASK FLAGS_SHIFT LENGTH_SHIFT REF_SHIFT "
    "KIND_COUNT TAG_COUNT TEXT_PER_SLOT FRAME_ID_BYTES",
    "Kinds of the slots that continue a record": "FIELD TEXT",
    "Flags of records": "BEGIN_PUSHED BEGIN_NUMBERED BEGIN_CALL BEGIN_HOOK BEGIN_NATIVE "
    "ORIGIN_MASK END_FORCED END_ABANDONED END_CONTINUED END_SIGNATURE_SHIFT DUAL_VIEW_ON_DEVICE "
    "SAMPLE_WAITING SAMPLE_BORROWED SAMPLE_MAIN_THREAD SAMPLE_TRUNCATED ATTACHMENT_SOURCE "
    "ATTACHMENT_OBJECT",
    "Categories of label": "REGION FOR REDUCE SCAN FENCE COPY COMPILE SECTION INSTANT LOOP PATH "
    "MEMORY METADATA_ITEM STACK PYTHON_FRAME FUNCTION NATIVE_FRAME MODULE SOURCE_FILE",
    "Flags of functions": "FUNCTION_OWN FUNCTION_IMPORTS FUNCTION_FILE_SHIFT",
    "Limits": "MAX_NAME_BYTES MAX_FILE_BYTES MAX_LABELS MAX_DEPTH MAX_SINKS MAX_SIGNATURE "
    "MAX_NOTED_EXCLUSIONS",
    "Samples from pyinstrument's hook": "SAMPLE_INTERVAL_NS",
}
#: The same for fold_layout.py.
_FOLD_CONSTANTS = (
    "ROOT_NODE OUTSIDE_NODE FIRST_NODE MAX_FOLDED_THREADS OTHER_THREADS MAX_FIELD_VALUES "
    "MAX_OPEN_LAUNCHES SLOWEST_CALLS BUCKET_SHIFT BUCKETS_PER_ENTRY HISTORY_INTERVALS "
    "MIN_HISTORY_SHIFT EMPTY_ENTRY MAX_KEY_COLUMNS MAX_COLUMNS"
)
_METADATA_KEYS = ("SAMPLER_PROBLEM", "SAMPLER_LOCKSTEP", "SAMPLER_RATE", "SELECTION_KEY_PREFIX")

_TEMPLATE = Template("""\
/* The constants and structures of trace formats 1 and 2.
 *
 * This file is generated from layout.py and fold_layout.py in kprof/tracefile/, which explain it.
 * Do not edit it: change those files, and run `python -m kprof.tracefile.c_header`. */
#ifndef KPROF_FORMAT_H
#define KPROF_FORMAT_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The C engine writes little-endian words; this machine must use the Python engine."
#endif

#define KP_THREADS_DEV_ID $threads_dev_id
#define KP_HASH_FACTOR UINT64_C($hash_factor)
#define KP_NVTX_FILE "$nvtx_file"
#define KP_PAUSE_MARKER_PREFIX "$pause_marker_prefix"
#define KP_COUNTER_COUNT $counter_count
#define KP_COUNTER_TAGS$counter_tags
#define KP_LOG_STREAM UINT32_C($log_stream)
#define KP_KEPT_STREAM UINT32_C($kept_stream)
#define KP_MAX_SAMPLE_WEIGHT_NS INT64_C($max_sample_weight_ns)

/* Keys of metadata */
$metadata_keys

enum {
$constants
};

/* Returns whether listeners receive records of this kind. An abandoned end is an exception. */
static inline bool kp_kind_is_event(unsigned kind) {
    switch (kind) {
$event_cases
        return true;
    default:
        return false;
    }
}

/* Returns whether the value of a record of this kind is its time. */
static inline bool kp_kind_is_timed(unsigned kind) {
    switch (kind) {
$untimed_cases
        return false;
    default:
        return true;
    }
}

/* Returns whether the value of a field with this tag is a label. */
static inline bool kp_field_holds_label(uint32_t tag) {
    return $label_tests;
}

typedef struct {
    char magic[8];
    uint32_t version, crc;
    uint32_t header_size, meta_size, pid, ppid, flags, unused0;
    int64_t start_ns, start_unix_ns, unused1;
    /* The rest is updated in place. */
    uint64_t size, dropped;
    int64_t loss_ns;
    uint32_t loss_causes, ending;
    int64_t end_ns, minus_loss_ns, minus_end_ns;
    uint64_t heartbeat; /* only the launcher writes it */
} kp_file_header;

/* The last bytes of a file's header. kprof/tracefile/usage.py explains the fields. */
typedef struct {
    int64_t time_ns, cpu_ns, wait_ns, delay_ns, busy_threads, max_rss_bytes, max_rss_bound_bytes;
    int64_t machine_cores, quota_millicores, throttled_ns;
    uint8_t affinity[$affinity_bytes];
    uint64_t crc;
} kp_usage;

typedef struct {
    char magic[4];
    uint32_t crc, size, number, stream, number_high;
    int64_t first_ns, clock_ns, clock_unix_ns;
    uint64_t commit, unused1;
} kp_chunk_header;

typedef struct {
    uint64_t head, value;
} kp_slot;

/* The columns of each type of entry. The first KP_<TYPE>_KEY_COLUMNS of them are its key. */
$entry_structs

_Static_assert(sizeof(kp_file_header) == $file_header_size, "file header layout");
_Static_assert(sizeof(kp_usage) == $usage_size, "usage layout");
_Static_assert(sizeof(kp_chunk_header) == $chunk_header_size, "chunk header layout");

#endif
""")


def generate() -> str:
    """Return the text that format.h should have."""
    groups = {
        heading: [(name, getattr(fmt, name)) for name in names.split()]
        for heading, names in _CONSTANTS.items()
    }
    groups["Kinds of record"] = [(kind.name, kind.number) for kind in fmt.KINDS]
    groups["Tags of fields"] = [(f"field_{field.name}", field.tag) for field in fmt.FIELDS]
    groups["Tags of counters"] = [(f"counter_{field.name}", field.tag) for field in fmt.COUNTERS]
    groups["Folding"] = [(name, getattr(fold_layout, name)) for name in _FOLD_CONSTANTS.split()]
    entry_types = fold_layout.ENTRY_TYPES
    groups["Types of entry"] = [(f"entry_{each.name}", each.number) for each in entry_types]
    groups["Sizes of keys"] = [(f"{each.name}_key_columns", len(each.key)) for each in entry_types]
    return _TEMPLATE.substitute(
        log_stream=f"0x{fold_layout.LOG_STREAM:X}",
        kept_stream=f"0x{fold_layout.KEPT_STREAM:X}",
        max_sample_weight_ns=fold_layout.MAX_SAMPLE_WEIGHT_NS,
        entry_structs="\n".join(map(_entry_struct, entry_types)),
        threads_dev_id=f"0x{THREADS:08X}",
        hash_factor=f"0x{fmt.HASH_FACTOR:X}",
        nvtx_file=fmt.NVTX_FILE,
        pause_marker_prefix=fmt.PAUSE_MARKER_PREFIX,
        counter_count=len(fmt.COUNTERS),
        counter_tags="".join(f" {counter.tag}," for counter in fmt.COUNTERS),
        metadata_keys="\n".join(
            f'#define KP_META_{name} "{getattr(fmt, name)}"' for name in _METADATA_KEYS
        ),
        constants="\n\n".join(_enum_lines(*group) for group in groups.items()),
        event_cases="\n".join(
            f"    case KP_{kind.name.upper()}:" for kind in fmt.KINDS if kind.event
        ),
        untimed_cases="\n".join(
            f"    case KP_{kind.name.upper()}:" for kind in fmt.KINDS if not kind.timed
        ),
        label_tests=" || ".join(
            f"tag == KP_FIELD_{field.name.upper()}" for field in fmt.FIELDS if field.holds_label
        ),
        file_header_size=fmt.META_OFFSET,
        affinity_bytes=fmt.AFFINITY_BYTES,
        usage_size=fmt.USAGE_SIZE,
        chunk_header_size=fmt.CHUNK_HEADER_SIZE,
    )


def _enum_lines(heading: str, constants: Iterable[tuple[str, int]]) -> str:
    lines = [f"    KP_{name.upper()} = {value}," for name, value in constants]
    return "\n".join([f"    /* {heading} */", *lines])


def _entry_struct(entry_type: fold_layout.EntryType) -> str:
    members = "".join(f"    int64_t {column};\n" for column in entry_type.columns)
    return f"typedef struct {{\n{members}}} kp_{entry_type.name}_entry;"


if __name__ == "__main__":
    HEADER_PATH.write_text(generate())

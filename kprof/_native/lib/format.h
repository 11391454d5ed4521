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

#define KP_THREADS_DEV_ID 0x06000001
#define KP_HASH_FACTOR UINT64_C(0x9E3779B97F4A7C15)
#define KP_NVTX_FILE "<nvtx>"
#define KP_PAUSE_MARKER_PREFIX ".paused-"
#define KP_COUNTER_COUNT 0
#define KP_COUNTER_TAGS
#define KP_LOG_STREAM UINT32_C(0xFFFFFFFF)
#define KP_KEPT_STREAM UINT32_C(0xFFFFFFFE)
#define KP_MAX_SAMPLE_WEIGHT_NS INT64_C(1000000000000000)

/* Keys of metadata */
#define KP_META_SAMPLER_PROBLEM "sampler-problem"
#define KP_META_SAMPLER_LOCKSTEP "sampler-lockstep"
#define KP_META_SAMPLER_RATE "sampler-rate"
#define KP_META_SELECTION_KEY_PREFIX "selection:"

enum {
    /* Files */
    KP_VERSION = 1,
    KP_FILE_WORKER = 1,
    KP_FILE_PAUSED = 2,
    KP_LOSS_SIZE_LIMIT = 1,
    KP_LOSS_WRITE_FAILED = 2,
    KP_LOSS_TOO_DEEP = 4,
    KP_LOSS_ONLY_SAMPLES = 32,
    KP_LOSS_ERRNO_SHIFT = 16,
    KP_STOPPED = 1,
    KP_EXITED = 2,
    KP_FOLDED_VERSION = 2,
    KP_FILE_TOTALS_ONLY = 4,
    KP_MIN_FOLDED_SIZE = 65536,
    KP_PAUSE_FLAG_SIZE = 8,
    KP_PAUSE_COUNT_OFFSET = 4,

    /* Chunks and slots */
    KP_BLOCK = 4096,
    KP_MAX_CHUNK = 2097152,
    KP_COUNT_MASK = 1048575,
    KP_FLAGS_SHIFT = 8,
    KP_LENGTH_SHIFT = 16,
    KP_REF_SHIFT = 32,
    KP_KIND_COUNT = 256,
    KP_TAG_COUNT = 256,
    KP_TEXT_PER_SLOT = 15,
    KP_FRAME_ID_BYTES = 3,

    /* Kinds of the slots that continue a record */
    KP_FIELD = 254,
    KP_TEXT = 255,

    /* Flags of records */
    KP_BEGIN_PUSHED = 1,
    KP_BEGIN_NUMBERED = 2,
    KP_BEGIN_CALL = 4,
    KP_BEGIN_HOOK = 8,
    KP_BEGIN_NATIVE = 12,
    KP_ORIGIN_MASK = 12,
    KP_END_FORCED = 1,
    KP_END_ABANDONED = 2,
    KP_END_CONTINUED = 8,
    KP_END_SIGNATURE_SHIFT = 4,
    KP_DUAL_VIEW_ON_DEVICE = 1,
    KP_SAMPLE_WAITING = 1,
    KP_SAMPLE_BORROWED = 2,
    KP_SAMPLE_MAIN_THREAD = 4,
    KP_SAMPLE_TRUNCATED = 8,
    KP_ATTACHMENT_SOURCE = 1,
    KP_ATTACHMENT_OBJECT = 2,

    /* Categories of label */
    KP_REGION = 0,
    KP_FOR = 1,
    KP_REDUCE = 2,
    KP_SCAN = 3,
    KP_FENCE = 4,
    KP_COPY = 5,
    KP_COMPILE = 6,
    KP_SECTION = 7,
    KP_INSTANT = 8,
    KP_LOOP = 9,
    KP_PATH = 10,
    KP_MEMORY = 11,
    KP_METADATA_ITEM = 13,
    KP_STACK = 14,
    KP_PYTHON_FRAME = 15,
    KP_FUNCTION = 16,
    KP_NATIVE_FRAME = 17,
    KP_MODULE = 18,
    KP_SOURCE_FILE = 19,

    /* Flags of functions */
    KP_FUNCTION_OWN = 1,
    KP_FUNCTION_IMPORTS = 2,
    KP_FUNCTION_FILE_SHIFT = 8,

    /* Limits */
    KP_MAX_NAME_BYTES = 32768,
    KP_MAX_FILE_BYTES = 4096,
    KP_MAX_LABELS = 1048576,
    KP_MAX_DEPTH = 16384,
    KP_MAX_SINKS = 8,
    KP_MAX_SIGNATURE = 15,
    KP_MAX_NOTED_EXCLUSIONS = 100,

    /* Samples from pyinstrument's hook */
    KP_SAMPLE_INTERVAL_NS = 1000000,

    /* Kinds of record */
    KP_CONTEXT = 1,
    KP_NEXT_ID = 2,
    KP_LABEL = 3,
    KP_META = 4,
    KP_ATTACHMENT = 5,
    KP_STACKS = 6,
    KP_BEGIN = 16,
    KP_END = 17,
    KP_MARK = 18,
    KP_SECTION_CREATE = 19,
    KP_SECTION_START = 20,
    KP_SECTION_STOP = 21,
    KP_SECTION_DESTROY = 22,
    KP_STRAY_POP = 23,
    KP_PAUSE = 24,
    KP_RESUME = 25,
    KP_LOOP_END = 26,
    KP_LOOP_WORKER = 27,
    KP_ALLOCATE = 28,
    KP_DEALLOCATE = 29,
    KP_DEVICE_TIME = 30,
    KP_RENAME = 31,
    KP_SAMPLE = 32,
    KP_CALLER = 33,
    KP_DUAL_VIEW_MODIFY = 34,
    KP_DUAL_VIEW_SYNC = 35,
    KP_METADATA = 36,
    KP_STACK_SAMPLE = 37,
    KP_ENTRY = 40,
    KP_CHECKPOINT = 41,

    /* Tags of fields */
    KP_FIELD_BYTES = 1,
    KP_FIELD_FLOPS = 2,
    KP_FIELD_SECTION = 3,
    KP_FIELD_STARTED = 4,
    KP_FIELD_IDLE = 5,
    KP_FIELD_THREAD = 6,
    KP_FIELD_BUSY = 7,
    KP_FIELD_DST = 8,
    KP_FIELD_SRC = 9,
    KP_FIELD_ADDRESS = 10,
    KP_FIELD_SRC_ADDRESS = 11,
    KP_FIELD_IMPLICIT = 12,
    KP_FIELD_GRID = 13,
    KP_FIELD_BLOCK = 14,
    KP_FIELD_LAUNCH = 15,
    KP_FIELD_WEIGHT = 16,
    KP_FIELD_NATIVE_STACK = 17,
    KP_FIELD_PREEMPTED = 18,

    /* Tags of counters */

    /* Folding */
    KP_ROOT_NODE = 0,
    KP_OUTSIDE_NODE = 1,
    KP_FIRST_NODE = 2,
    KP_MAX_FOLDED_THREADS = 512,
    KP_OTHER_THREADS = 2147483647,
    KP_MAX_FIELD_VALUES = 64,
    KP_MAX_OPEN_LAUNCHES = 256,
    KP_SLOWEST_CALLS = 3,
    KP_BUCKET_SHIFT = 17,
    KP_BUCKETS_PER_ENTRY = 8,
    KP_HISTORY_INTERVALS = 64,
    KP_MIN_HISTORY_SHIFT = 20,
    KP_EMPTY_ENTRY = 0,
    KP_MAX_KEY_COLUMNS = 4,
    KP_MAX_COLUMNS = 11,

    /* Types of entry */
    KP_ENTRY_PROCESS = 1,
    KP_ENTRY_STREAM = 2,
    KP_ENTRY_NODE = 3,
    KP_ENTRY_SPANS = 4,
    KP_ENTRY_HISTOGRAM = 5,
    KP_ENTRY_SLOW_CALL = 6,
    KP_ENTRY_HISTORY = 7,
    KP_ENTRY_TALLY = 8,
    KP_ENTRY_COMPILATION = 9,
    KP_ENTRY_LOOP = 10,
    KP_ENTRY_OPEN_SPAN = 11,
    KP_ENTRY_OPEN_SECTION = 12,
    KP_ENTRY_OPEN_LAUNCH = 13,
    KP_ENTRY_STACK_SAMPLES = 14,
    KP_ENTRY_HOOK_TIME = 15,
    KP_ENTRY_HOOK_THREAD = 16,
    KP_ENTRY_SPACE = 17,
    KP_ENTRY_SITE = 18,
    KP_ENTRY_LIVE_BLOCK = 19,
    KP_ENTRY_FREED_SINCE_PEAK = 20,
    KP_ENTRY_MEMORY_HISTORY = 21,

    /* Sizes of keys */
    KP_PROCESS_KEY_COLUMNS = 0,
    KP_STREAM_KEY_COLUMNS = 1,
    KP_NODE_KEY_COLUMNS = 2,
    KP_SPANS_KEY_COLUMNS = 4,
    KP_HISTOGRAM_KEY_COLUMNS = 2,
    KP_SLOW_CALL_KEY_COLUMNS = 2,
    KP_HISTORY_KEY_COLUMNS = 3,
    KP_TALLY_KEY_COLUMNS = 4,
    KP_COMPILATION_KEY_COLUMNS = 1,
    KP_LOOP_KEY_COLUMNS = 1,
    KP_OPEN_SPAN_KEY_COLUMNS = 2,
    KP_OPEN_SECTION_KEY_COLUMNS = 1,
    KP_OPEN_LAUNCH_KEY_COLUMNS = 1,
    KP_STACK_SAMPLES_KEY_COLUMNS = 4,
    KP_HOOK_TIME_KEY_COLUMNS = 3,
    KP_HOOK_THREAD_KEY_COLUMNS = 1,
    KP_SPACE_KEY_COLUMNS = 1,
    KP_SITE_KEY_COLUMNS = 3,
    KP_LIVE_BLOCK_KEY_COLUMNS = 2,
    KP_FREED_SINCE_PEAK_KEY_COLUMNS = 3,
    KP_MEMORY_HISTORY_KEY_COLUMNS = 3,
};

/* Returns whether listeners receive records of this kind. An abandoned end is an exception. */
static inline bool kp_kind_is_event(unsigned kind) {
    switch (kind) {
    case KP_BEGIN:
    case KP_END:
    case KP_MARK:
    case KP_SECTION_CREATE:
    case KP_SECTION_START:
    case KP_SECTION_STOP:
    case KP_SECTION_DESTROY:
    case KP_ALLOCATE:
    case KP_DEALLOCATE:
    case KP_DEVICE_TIME:
    case KP_DUAL_VIEW_MODIFY:
    case KP_DUAL_VIEW_SYNC:
    case KP_METADATA:
        return true;
    default:
        return false;
    }
}

/* Returns whether the value of a record of this kind is its time. */
static inline bool kp_kind_is_timed(unsigned kind) {
    switch (kind) {
    case KP_CONTEXT:
    case KP_NEXT_ID:
    case KP_LABEL:
    case KP_META:
    case KP_ATTACHMENT:
    case KP_STACKS:
    case KP_CALLER:
    case KP_ENTRY:
    case KP_CHECKPOINT:
        return false;
    default:
        return true;
    }
}

/* Returns whether the value of a field with this tag is a label. */
static inline bool kp_field_holds_label(uint32_t tag) {
    return tag == KP_FIELD_DST || tag == KP_FIELD_SRC || tag == KP_FIELD_NATIVE_STACK;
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
    uint8_t affinity[128];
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
typedef struct {
    int64_t covered_ns;
    int64_t section_only_ns;
    int64_t paused_ns;
    int64_t last_ns;
    int64_t open_count;
    int64_t open_sections;
    int64_t paused;
    int64_t last_sample_ns;
    int64_t array_allocations;
    int64_t released_spans;
    int64_t released_until_ns;
} kp_process_entry;
typedef struct {
    int64_t stream;
    int64_t chunk;
    int64_t slot;
    int64_t released_below;
} kp_stream_entry;
typedef struct {
    int64_t parent;
    int64_t label;
    int64_t node;
} kp_node_entry;
typedef struct {
    int64_t node;
    int64_t thread;
    int64_t begin_flags;
    int64_t end_flags;
    int64_t count;
    int64_t total_ns;
    int64_t self_ns;
    int64_t compile_ns;
    int64_t min_ns;
    int64_t max_ns;
} kp_spans_entry;
typedef struct {
    int64_t node;
    int64_t first_bucket;
    int64_t count0;
    int64_t count1;
    int64_t count2;
    int64_t count3;
    int64_t count4;
    int64_t count5;
    int64_t count6;
    int64_t count7;
} kp_histogram_entry;
typedef struct {
    int64_t node;
    int64_t place;
    int64_t total_ns;
    int64_t start_ns;
    int64_t thread;
} kp_slow_call_entry;
typedef struct {
    int64_t node;
    int64_t shift;
    int64_t interval;
    int64_t calls;
    int64_t total_ns;
} kp_history_entry;
typedef struct {
    int64_t node;
    int64_t kind;
    int64_t tag;
    int64_t value;
    int64_t count;
    int64_t sum_low;
    int64_t sum_high;
} kp_tally_entry;
typedef struct {
    int64_t serial;
    int64_t node;
    int64_t thread;
    int64_t start_ns;
    int64_t end_ns;
    int64_t total_ns;
    int64_t self_ns;
} kp_compilation_entry;
typedef struct {
    int64_t node;
    int64_t idle_ns;
    int64_t slowest_ns;
    int64_t slowest_work_ns;
    int64_t mean_work_ns;
} kp_loop_entry;
typedef struct {
    int64_t track;
    int64_t depth;
    int64_t node;
    int64_t begin_flags;
    int64_t start_ns;
    int64_t thread;
    int64_t child_ns;
    int64_t compile_ns;
} kp_open_span_entry;
typedef struct {
    int64_t section;
    int64_t label;
    int64_t flags;
    int64_t start_ns;
    int64_t track;
    int64_t thread;
} kp_open_section_entry;
typedef struct {
    int64_t track;
    int64_t node;
    int64_t idle_ns;
    int64_t busy_ns;
    int64_t work_ns;
    int64_t slowest_ns;
    int64_t slowest_work_ns;
} kp_open_launch_entry;
typedef struct {
    int64_t stack;
    int64_t native_stack;
    int64_t path;
    int64_t flags;
    int64_t count;
    int64_t weight_ns;
} kp_stack_samples_entry;
typedef struct {
    int64_t stack;
    int64_t node;
    int64_t thread;
    int64_t sampled_ns;
} kp_hook_time_entry;
typedef struct {
    int64_t thread;
    int64_t last_sample_ns;
    int64_t divided_ns;
} kp_hook_thread_entry;
typedef struct {
    int64_t space;
    int64_t live_bytes;
    int64_t peak_bytes;
    int64_t records;
    int64_t peak_serial;
} kp_space_entry;
typedef struct {
    int64_t label;
    int64_t stack;
    int64_t node;
    int64_t allocations;
    int64_t bytes_low;
    int64_t bytes_high;
    int64_t first_ns;
} kp_site_entry;
typedef struct {
    int64_t space;
    int64_t address;
    int64_t size;
    int64_t label;
    int64_t stack;
    int64_t node;
    int64_t serial;
    int64_t time_ns;
    int64_t new_label;
} kp_live_block_entry;
typedef struct {
    int64_t label;
    int64_t stack;
    int64_t node;
    int64_t bytes;
    int64_t peak_serial;
} kp_freed_since_peak_entry;
typedef struct {
    int64_t space;
    int64_t shift;
    int64_t interval;
    int64_t time_ns;
    int64_t highest;
    int64_t last;
} kp_memory_history_entry;

_Static_assert(sizeof(kp_file_header) == 128, "file header layout");
_Static_assert(sizeof(kp_usage) == 216, "usage layout");
_Static_assert(sizeof(kp_chunk_header) == 64, "chunk header layout");

#endif

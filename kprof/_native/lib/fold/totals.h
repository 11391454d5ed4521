/* Adding records to the totals. This is the C version of `RecordFolder` and its parts, in
 * kprof/tracefile/fold/. docs/internals/folded-format.md has the rules. */
#ifndef KPROF_FOLD_TOTALS_H
#define KPROF_FOLD_TOTALS_H

#include "table.h"

typedef struct kp_node kp_node;
typedef struct kp_open_spans kp_open_spans;

enum { KP_NODE_CACHE_SIZE = 4096 };

/* What the fold knows of a label. */
typedef struct {
    uint32_t space;  /* of a memory block: the first label that had its memory space */
    bool is_compile; /* whether its category is KP_COMPILE */
    bool is_kept;    /* whether the kept stream has it */
} kp_label_facts;

/* The ids that were used most recently, oldest first. */
typedef struct {
    uint32_t count;
    uint32_t ids[KP_MAX_FOLDED_THREADS];
} kp_recent_ids;

typedef struct {
    int64_t start_ns, end_ns;
} kp_pause;

/* The pauses of `kprof pause`, as the log had them when it was last read. */
typedef struct {
    int64_t last_end_ns; /* 0 if there are none */
    kp_pause *list;      /* oldest first */
    uint32_t count, capacity;
    bool is_current; /* whether the list holds while the header's count is `read_at_count` */
    uint32_t read_at_count;
} kp_pause_times;

typedef struct {
    kp_table table;
    kp_pause_times pauses;
    int64_t start_ns; /* the file's */
    kp_process_entry *process;
    kp_label_facts *labels; /* by id */
    uint32_t label_capacity;
    kp_recent_ids launching_tracks; /* those with an `open_launch` entry */
    kp_recent_ids hooked_threads;   /* those with a `hook_thread` entry */

    /* These belong to spans.c. */
    kp_node **nodes; /* by number */
    uint32_t node_count, node_capacity, thread_count;
    int64_t compilation_count;
    kp_open_spans *used_tracks; /* a list of those that were used since the last checkpoint */
    uint32_t used_track_count;
    kp_node *node_cache[KP_NODE_CACHE_SIZE]; /* by a hash of the parent and the label */
} kp_totals;

/* What is in force at a place in a stream. */
typedef struct {
    int64_t time_ns; /* of the latest record. As for a reader, it never runs backwards */
    uint32_t track, thread, path;
    kp_open_spans *open_spans; /* the track's, or NULL. A checkpoint makes this invalid */
    int64_t ended_spans;       /* in this chunk so far */
} kp_fold_context;

static inline uint8_t kp_kind_of(const kp_slot *record) { return (uint8_t)record->head; }

static inline uint8_t kp_flags_of(const kp_slot *record) {
    return (uint8_t)(record->head >> KP_FLAGS_SHIFT);
}

/* Returns the number of slots in a record. */
static inline uint16_t kp_length_of(const kp_slot *record) {
    return (uint16_t)(record->head >> KP_LENGTH_SHIFT);
}

/* Returns a record's label, or a field's tag. */
static inline uint32_t kp_ref_of(const kp_slot *slot) {
    return (uint32_t)(slot->head >> KP_REF_SHIFT);
}

/* Returns the value of a timed record's field, or -1 if it has none with this tag. */
static inline int64_t kp_field_of(const kp_slot *record, uint32_t tag) {
    for (unsigned i = 1; i < kp_length_of(record); i++)
        if (kp_ref_of(&record[i]) == tag) return (int64_t)record[i].value;
    return -1;
}

static inline int64_t kp_max(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t kp_min(int64_t a, int64_t b) { return a < b ? a : b; }

/* Adds `amount`, which is not negative, to a sum of 128 bits. */
static inline void kp_add_wide(int64_t *low, int64_t *high, int64_t amount) {
    uint64_t sum = (uint64_t)*low + (uint64_t)amount;
    *high += sum < (uint64_t)amount;
    *low = (int64_t)sum;
}

/* Returns the smallest shift with which a history's intervals reach `elapsed_ns`. */
static inline int64_t kp_history_shift(int64_t elapsed_ns) {
    int64_t shift = KP_MIN_HISTORY_SHIFT;
    while (elapsed_ns >> shift >= KP_HISTORY_INTERVALS) shift++;
    return shift;
}

static inline kp_label_facts kp_facts_of(const kp_totals *totals, uint64_t label) {
    return label < totals->label_capacity ? totals->labels[label] : (kp_label_facts){0};
}

/* pause_times.c */

/* Reads the log of pauses, if it may have changed. `marker` is the sink's, or NULL. */
void kp_refresh_pauses(kp_totals *totals, const kp_file_header *header, const char *marker);
int64_t kp_paused_between(const kp_pause_times *self, int64_t start_ns, int64_t end_ns);

/* Returns the length of a span, or of a gap between two records, without its paused parts. */
static inline int64_t kp_time_between(const kp_totals *totals, int64_t start_ns, int64_t end_ns) {
    if (KP_UNLIKELY(start_ns < totals->pauses.last_end_ns))
        return end_ns - start_ns - kp_paused_between(&totals->pauses, start_ns, end_ns);
    return end_ns - start_ns;
}

/* Counts the time since the previous record as covered, paused or neither. */
static inline void kp_cover_until(kp_totals *totals, int64_t time_ns) {
    kp_process_entry *process = totals->process;
    if (KP_UNLIKELY(time_ns < process->last_ns)) return;
    int64_t gap_ns = kp_time_between(totals, process->last_ns, time_ns);
    process->last_ns = time_ns;
    if (process->open_count > 0) {
        process->covered_ns += gap_ns;
        if (process->open_sections >= process->open_count) process->section_only_ns += gap_ns;
    } else if (process->paused) {
        process->paused_ns += gap_ns;
    }
}

/* records.c */

/* Prepares totals that are all zeros. Returns false if memory ran out. */
bool kp_totals_init(kp_totals *totals, int64_t start_ns, bool paused);
void kp_totals_free(kp_totals *totals);
/* Adds a timed record, whose time is `context->time_ns`. */
void kp_fold_timed(kp_totals *totals, kp_fold_context *context, const kp_slot *record);
/* Takes note of a record that has no time. Returns whether the kept stream needs a copy of it. */
bool kp_fold_untimed(kp_totals *totals, kp_fold_context *context, const kp_slot *record);
/* Makes `id` the most recent. If the list had `limit` others, removes the oldest and returns it.
 * Otherwise returns -1. */
int64_t kp_use_id(kp_recent_ids *recent, uint32_t id, uint32_t limit);

/* spans.c. These take and return nodes by their numbers. */

bool kp_spans_init(kp_totals *totals);
void kp_spans_free(kp_totals *totals);
/* The fast path. Folds the begins and ends without fields from `slot` on. It stops at any other
 * record, at `stop`, or at a time after `until_ns`, and returns the first unfolded slot. */
const kp_slot *kp_fold_plain_spans(kp_totals *totals, kp_fold_context *context, const kp_slot *slot,
                                   const kp_slot *stop, int64_t until_ns);
/* Opens a span, and returns its node. */
uint32_t kp_fold_begin(kp_totals *totals, kp_fold_context *context, const kp_slot *record);
void kp_fold_end(kp_totals *totals, kp_fold_context *context, const kp_slot *record);
/* Adds the span that a section's stop or a loop's end stands for. */
void kp_fold_unnested_span(kp_totals *totals, kp_fold_context *context, const kp_slot *record);
/* Returns the node of a section's or a loop's label. */
uint32_t kp_unnested_node(kp_totals *totals, uint32_t label);
/* Returns the node of the track's innermost open span, or else of `path`, or else the root. */
uint32_t kp_enclosing_node(kp_totals *totals, kp_fold_context *context, uint32_t path);
/* Returns the id under which a thread's totals are kept. */
uint32_t kp_thread_key(kp_totals *totals, uint32_t thread);
/* Brings the `open_span` entries up to date. This makes every context's `open_spans` invalid. */
void kp_update_open_span_entries(kp_totals *totals);

/* memory.c */

/* Adds an allocation, a deallocation or a rename, which lies in a span of `node`. */
void kp_fold_block(kp_totals *totals, const kp_slot *record, uint32_t node, int64_t time_ns);

/* samples.c */

void kp_fold_stack_sample(kp_totals *totals, const kp_fold_context *context, const kp_slot *record);
void kp_fold_hook_sample(kp_totals *totals, kp_fold_context *context, uint32_t stack);
/* Before a begin or an end, gives the time that the hook has sampled to the span that is open. */
void kp_divide_hook_time(kp_totals *totals, kp_fold_context *context);

#endif

/* Folding spans: pairing them, numbering their nodes, and adding up their times.
 *
 * Nearly every record comes through here, so the usual case needs no look-up in the table. Each
 * node caches the entries that it used last, and open spans become entries only at a checkpoint. */
#include "totals.h"

#include <stdlib.h>
#include <string.h>

#include "../hot.h"

#define NOINLINE static __attribute__((noinline))

enum {
    KEPT_BEGIN_FLAGS = KP_ORIGIN_MASK | KP_BEGIN_PUSHED,
    NOT_A_CALL = KP_END_ABANDONED | KP_END_CONTINUED,
    CACHED_HISTOGRAM_ENTRIES = 16, /* they span a factor of 4 in duration */
};

/* A position in the call tree. */
struct kp_node {
    kp_node *parent;
    uint32_t label, number;
    bool is_compile;
    uint8_t history_shift, slow_call_count;
    int64_t slow_ns; /* a call must take longer than this to be among the slowest */

    /* The cached entries, each with its key. A key of -1 means that there is none. */
    int64_t sums_key, interval_key;
    kp_spans_entry *sums;
    kp_history_entry *interval;
    int16_t histogram_keys[CACHED_HISTOGRAM_ENTRIES];
    kp_histogram_entry *histograms[CACHED_HISTOGRAM_ENTRIES];
};

/* An open span. Its members are those of an `open_span` entry. */
typedef struct {
    kp_node *node;
    int64_t start_ns, child_ns, compile_ns;
    uint32_t thread, begin_flags;
#if KP_COUNTER_COUNT
    struct {
        int64_t children, compilations;
    } counters[KP_COUNTER_COUNT];
#endif
} frame;

/* One track's stack. The spans are in `frames[1]` to `frames[depth]`. `frames[0]` stands for their
 * parent, so that the outermost span is no special case. */
struct kp_open_spans {
    frame *frames;
    uint32_t track, depth, capacity;
    uint32_t saved_depth; /* the number of its `open_span` entries */
    bool is_used;         /* since the last checkpoint */
    kp_open_spans *next_used;
};

/* The columns of a KP_ENTRY_TRACK. */
typedef struct {
    int64_t track, address_of_open_spans;
} track_entry;

/* Adds a node. If memory runs out, returns the root, or NULL if there is none. */
static kp_node *add_node(kp_totals *totals, kp_node *parent, uint32_t label) {
    kp_node **nodes = kp_grow_array(&totals->table, totals->nodes, &totals->node_capacity,
                                    totals->node_count + 1, sizeof *nodes);
    if (nodes) totals->nodes = nodes;
    kp_node *node = nodes ? malloc(sizeof *node) : NULL;
    if (!node) {
        totals->table.is_out_of_memory = true;
        return totals->node_count ? totals->nodes[KP_ROOT_NODE] : NULL;
    }
    *node = (kp_node){
        .parent = parent, .label = label, .number = totals->node_count,
        .is_compile = kp_facts_of(totals, label).is_compile, .history_shift = KP_MIN_HISTORY_SHIFT,
        .slow_ns = INT64_MIN, .sums_key = -1, .interval_key = -1,
    };
    memset(node->histogram_keys, -1, sizeof node->histogram_keys);
    return nodes[totals->node_count++] = node;
}

bool kp_spans_init(kp_totals *totals) {
    for (int i = 0; i < KP_FIRST_NODE; i++) add_node(totals, NULL, 0);
    if (totals->table.is_out_of_memory) return false;
    /* The root is no node's child, so it marks an empty place in the cache. */
    for (int i = 0; i < KP_NODE_CACHE_SIZE; i++)
        totals->node_cache[i] = totals->nodes[KP_ROOT_NODE];
    return true;
}

static kp_open_spans *open_spans_in(const track_entry *entry) {
    return (kp_open_spans *)(intptr_t)entry->address_of_open_spans;
}

static void free_open_spans(kp_open_spans *open) {
    if (open) free(open->frames);
    free(open);
}

void kp_spans_free(kp_totals *totals) {
    for (uint32_t i = 0; i < totals->node_count; i++) free(totals->nodes[i]);
    free(totals->nodes);
    for (uint32_t number = 0; number < totals->table.count; number++) {
        kp_entry_header *header = kp_table_at(&totals->table, number);
        if (header->type == KP_ENTRY_TRACK) free_open_spans(open_spans_in((void *)(header + 1)));
    }
}

NOINLINE kp_node *look_up_child(kp_totals *totals, kp_node *parent, uint32_t label) {
    kp_table *table = &totals->table;
    kp_node_entry *entry = kp_entry_find(table, KP_ENTRY_NODE, KP_KEY(parent->number, label));
    if (entry) return totals->nodes[entry->node];
    kp_node *node = add_node(totals, parent, label);
    entry = kp_entry_get(table, KP_ENTRY_NODE, KP_KEY(parent->number, label));
    entry->node = node->number;
    return node;
}

/* Returns the node for `label` under `parent`, adding it if it is new. */
KP_INLINE kp_node *child_of(kp_totals *totals, kp_node *parent, uint32_t label) {
    kp_node **cached = &totals->node_cache[(parent->number * 37 + label) % KP_NODE_CACHE_SIZE];
    if (KP_UNLIKELY((*cached)->parent != parent || (*cached)->label != label))
        *cached = look_up_child(totals, parent, label);
    return *cached;
}

static kp_node *node_of_path(kp_totals *totals, uint32_t path) {
    kp_node *root = totals->nodes[KP_ROOT_NODE];
    return path ? child_of(totals, root, path) : root;
}

uint32_t kp_unnested_node(kp_totals *totals, uint32_t label) {
    return child_of(totals, totals->nodes[KP_OUTSIDE_NODE], label)->number;
}

/* Makes room for the frames up to `frames[depth]`. Returns false if memory ran out. */
NOINLINE bool reserve_frames(kp_totals *totals, kp_open_spans *open, uint32_t depth) {
    frame *frames =
        kp_grow_array(&totals->table, open->frames, &open->capacity, depth + 1, sizeof *frames);
    if (frames) open->frames = frames;
    return frames;
}

/* Sets `context->open_spans`, ready for a begin or an end. Returns false if memory ran out. */
NOINLINE bool use_track(kp_totals *totals, kp_fold_context *context) {
    track_entry *entry = kp_entry_get(&totals->table, KP_ENTRY_TRACK, KP_KEY(context->track));
    if (totals->table.is_out_of_memory) return false;
    kp_open_spans *open = open_spans_in(entry);
    if (!open) {
        open = calloc(1, sizeof *open);
        if (!open || !reserve_frames(totals, open, 0)) {
            free(open);
            totals->table.is_out_of_memory = true;
            return false;
        }
        open->track = context->track;
        entry->address_of_open_spans = (intptr_t)open;
    }
    if (!open->is_used) {
        open->is_used = true;
        open->next_used = totals->used_tracks;
        totals->used_tracks = open;
        totals->used_track_count++;
    }
    open->frames[0] = (frame){.node = node_of_path(totals, context->path)};
    context->open_spans = open;
    return true;
}

uint32_t kp_enclosing_node(kp_totals *totals, kp_fold_context *context, uint32_t path) {
    const kp_open_spans *open = context->open_spans;
    if (!open) {
        track_entry *entry = kp_entry_find(&totals->table, KP_ENTRY_TRACK, KP_KEY(context->track));
        if (entry) open = open_spans_in(entry);
    }
    if (open && open->depth) return open->frames[open->depth].node->number;
    return node_of_path(totals, path)->number;
}

uint32_t kp_thread_key(kp_totals *totals, uint32_t thread) {
    if (kp_entry_find(&totals->table, KP_ENTRY_THREAD, KP_KEY(thread))) return thread;
    if (totals->thread_count == KP_MAX_FOLDED_THREADS) return KP_OTHER_THREADS;
    totals->thread_count++;
    kp_entry_get(&totals->table, KP_ENTRY_THREAD, KP_KEY(thread));
    return thread;
}

NOINLINE kp_spans_entry *look_up_sums(kp_totals *totals, uint32_t node, uint32_t thread,
                                      uint32_t begin_flags, uint32_t end_flags) {
    kp_table *table = &totals->table;
    kp_spans_entry *sums =
        kp_entry_find(table, KP_ENTRY_SPANS, KP_KEY(node, thread, begin_flags, end_flags));
    if (sums) return sums;
    thread = kp_thread_key(totals, thread);
    sums = kp_entry_get(table, KP_ENTRY_SPANS, KP_KEY(node, thread, begin_flags, end_flags));
    if (!sums->count) sums->min_ns = INT64_MAX;
    return sums;
}

NOINLINE void cache_histogram(kp_totals *totals, kp_node *node, unsigned key) {
    node->histogram_keys[key % CACHED_HISTOGRAM_ENTRIES] = (int16_t)key;
    node->histograms[key % CACHED_HISTOGRAM_ENTRIES] = kp_entry_get(
        &totals->table, KP_ENTRY_HISTOGRAM, KP_KEY(node->number, key * KP_BUCKETS_PER_ENTRY));
}

/* Puts a call among its node's slowest, in a new place or in that of the fastest. */
NOINLINE void keep_slow_call(kp_totals *totals, kp_node *node, int64_t total_ns, int64_t start_ns,
                             uint32_t thread) {
    bool was_full = node->slow_call_count == KP_SLOWEST_CALLS;
    node->slow_call_count += !was_full;
    kp_slow_call_entry *calls[KP_SLOWEST_CALLS], *replaced = NULL;
    for (int place = 0; place < node->slow_call_count; place++) {
        kp_slow_call_entry *call = calls[place] =
            kp_entry_get(&totals->table, KP_ENTRY_SLOW_CALL, KP_KEY(node->number, place));
        if (!was_full || !replaced || call->total_ns < replaced->total_ns ||
            (call->total_ns == replaced->total_ns && call->start_ns > replaced->start_ns))
            replaced = call;
    }
    replaced->total_ns = total_ns;
    replaced->start_ns = start_ns;
    replaced->thread = thread;
    if (node->slow_call_count < KP_SLOWEST_CALLS) return;
    node->slow_ns = total_ns;
    for (int place = 0; place < KP_SLOWEST_CALLS; place++)
        node->slow_ns = kp_min(node->slow_ns, calls[place]->total_ns);
}

/* Merges a node's intervals into the longer ones of `shift`. */
static void coarsen_history(kp_table *table, kp_node *node, int64_t shift) {
    for (int64_t index = 0; index < KP_HISTORY_INTERVALS; index++) {
        kp_history_entry *old = kp_entry_find(table, KP_ENTRY_HISTORY,
                                              KP_KEY(node->number, node->history_shift, index));
        if (!old) continue;
        int64_t new_index = index >> (shift - node->history_shift);
        kp_history_entry *merged =
            kp_entry_get(table, KP_ENTRY_HISTORY, KP_KEY(node->number, shift, new_index));
        merged->calls += old->calls;
        merged->total_ns += old->total_ns;
        kp_entry_remove(table, old);
    }
    node->history_shift = (uint8_t)shift;
}

NOINLINE void cache_interval(kp_totals *totals, kp_node *node, int64_t elapsed_ns) {
    if (elapsed_ns >> node->history_shift >= KP_HISTORY_INTERVALS)
        coarsen_history(&totals->table, node, kp_history_shift(elapsed_ns));
    node->interval_key = elapsed_ns >> node->history_shift;
    node->interval = kp_entry_get(&totals->table, KP_ENTRY_HISTORY,
                                  KP_KEY(node->number, node->history_shift, node->interval_key));
}

/* Adds a call to its node's histogram, slowest calls and history. */
KP_INLINE void count_call(kp_totals *totals, const frame *span, int64_t end_ns, int64_t total_ns) {
    kp_node *node = span->node;
    union { float number; uint32_t bits; } as = {(float)total_ns};
    unsigned bucket = as.bits >> KP_BUCKET_SHIFT, key = bucket / KP_BUCKETS_PER_ENTRY;
    if (KP_UNLIKELY(node->histogram_keys[key % CACHED_HISTOGRAM_ENTRIES] != (int)key))
        cache_histogram(totals, node, key);
    int64_t *columns = (int64_t *)node->histograms[key % CACHED_HISTOGRAM_ENTRIES];
    kp_entry_touch(&totals->table, columns);
    columns[KP_HISTOGRAM_KEY_COLUMNS + bucket % KP_BUCKETS_PER_ENTRY]++;

    if (KP_UNLIKELY(total_ns > node->slow_ns))
        keep_slow_call(totals, node, total_ns, span->start_ns, span->thread);

    int64_t elapsed_ns = end_ns - totals->start_ns;
    if (KP_UNLIKELY(elapsed_ns >> node->history_shift != node->interval_key))
        cache_interval(totals, node, elapsed_ns);
    kp_history_entry *interval = node->interval;
    kp_entry_touch(&totals->table, interval);
    interval->calls++;
    interval->total_ns += total_ns;
}

/* Counts a span that has ended, and returns the entry for the sums of its times. */
KP_INLINE kp_spans_entry *count_span(kp_totals *totals, const frame *span, uint32_t end_flags,
                                     int64_t end_ns, int64_t total_ns) {
    if (!KP_UNLIKELY(end_flags & NOT_A_CALL)) count_call(totals, span, end_ns, total_ns);
    kp_node *node = span->node;
    uint32_t begin_flags = span->begin_flags & KEPT_BEGIN_FLAGS;
    int64_t key = (int64_t)span->thread << 16 | begin_flags << 8 | end_flags;
    if (KP_UNLIKELY(node->sums_key != key)) {
        node->sums_key = key;
        node->sums = look_up_sums(totals, node->number, span->thread, begin_flags, end_flags);
    }
    kp_spans_entry *sums = node->sums;
    kp_entry_touch(&totals->table, sums);
    sums->count++;
    if (KP_UNLIKELY(total_ns < sums->min_ns)) sums->min_ns = total_ns;
    if (KP_UNLIKELY(total_ns > sums->max_ns)) sums->max_ns = total_ns;
    return sums;
}

NOINLINE void add_compilation(kp_totals *totals, const frame *span, int64_t end_ns,
                              int64_t total_ns) {
    int64_t serial = totals->compilation_count++;
    kp_compilation_entry *entry =
        kp_entry_get(&totals->table, KP_ENTRY_COMPILATION, KP_KEY(serial));
    *entry = (kp_compilation_entry){
        .serial = serial, .node = span->node->number, .thread = span->thread,
        .start_ns = span->start_ns, .end_ns = end_ns, .total_ns = total_ns,
        .self_ns = total_ns - span->child_ns,
    };
}

#if KP_COUNTER_COUNT
/* Adds what a span has counted, by the rules for its times. */
static void add_counters(const frame *span, frame *parent, kp_spans_entry *sums,
                         const kp_slot *record) {
    enum { TOTAL, SELF, SPANS, COLUMNS_PER_COUNTER };
    int64_t *columns = (int64_t *)sums + offsetof(kp_spans_entry, max_ns) / sizeof(int64_t) + 1;
    bool is_compile = span->node->is_compile;
    for (int i = 0; i < KP_COUNTER_COUNT; i++, columns += COLUMNS_PER_COUNTER) {
        int64_t amount = kp_field_of(record, kp_counter_tags[i]);
        int64_t in_children = span->counters[i].children;
        int64_t in_compilations = span->counters[i].compilations;
        int64_t counted = amount >= 0 ? amount : in_children;
        if (parent->node != span->node)
            columns[TOTAL] += counted - (is_compile ? 0 : in_compilations);
        columns[SELF] += counted - in_children;
        columns[SPANS] += amount >= 0;
        parent->counters[i].children += counted;
        parent->counters[i].compilations +=
            in_compilations + (is_compile ? counted - in_children : 0);
    }
}
#endif

/* Opens a span in the frame above `parent`, which must exist. */
KP_INLINE void begin_span(kp_totals *totals, frame *parent, const kp_slot *record, uint32_t thread,
                          int64_t time_ns) {
    frame *span = parent + 1;
    uint32_t label = kp_ref_of(record);
    bool is_self_call = parent->node->label == label;
    span->node = KP_UNLIKELY(is_self_call) ? parent->node : child_of(totals, parent->node, label);
    span->start_ns = time_ns;
    span->child_ns = span->compile_ns = 0;
    span->thread = thread;
    span->begin_flags = kp_flags_of(record);
#if KP_COUNTER_COUNT
    memset(span->counters, 0, sizeof span->counters);
#endif
}

KP_INLINE void end_span(kp_totals *totals, frame *span, const kp_slot *record, int64_t time_ns) {
    frame *parent = span - 1;
    int64_t duration_ns = kp_time_between(totals, span->start_ns, time_ns);
    int64_t self_ns = duration_ns - span->child_ns, left_out_ns = span->compile_ns;
    parent->child_ns += duration_ns;
    if (KP_UNLIKELY(left_out_ns)) parent->compile_ns += left_out_ns;
    if (KP_UNLIKELY(span->node->is_compile)) {
        parent->compile_ns += self_ns;
        left_out_ns = 0;
        add_compilation(totals, span, time_ns, duration_ns);
    }
    int64_t total_ns = duration_ns - left_out_ns;
    kp_spans_entry *sums = count_span(totals, span, kp_flags_of(record), time_ns, total_ns);
    sums->self_ns += self_ns;
    /* A self call shares the node of its parent, whose total includes it. */
    if (!KP_UNLIKELY(parent->node == span->node)) {
        sums->total_ns += total_ns;
        if (KP_UNLIKELY(left_out_ns)) sums->compile_ns += left_out_ns;
    }
#if KP_COUNTER_COUNT
    add_counters(span, parent, sums, record);
#endif
}

uint32_t kp_fold_begin(kp_totals *totals, kp_fold_context *context, const kp_slot *record) {
    if (!context->open_spans && !use_track(totals, context)) return KP_ROOT_NODE;
    kp_open_spans *open = context->open_spans;
    if (!reserve_frames(totals, open, open->depth + 1)) return KP_ROOT_NODE;
    begin_span(totals, &open->frames[open->depth++], record, context->thread, context->time_ns);
    totals->process->open_count++;
    return open->frames[open->depth].node->number;
}

void kp_fold_end(kp_totals *totals, kp_fold_context *context, const kp_slot *record) {
    context->ended_spans++;
    if (!context->open_spans && !use_track(totals, context)) return;
    kp_open_spans *open = context->open_spans;
    if (!open->depth) return;
    end_span(totals, &open->frames[open->depth--], record, context->time_ns);
    totals->process->open_count--;
}

const kp_slot *kp_fold_plain_spans(kp_totals *totals, kp_fold_context *context, const kp_slot *slot,
                                   const kp_slot *stop, int64_t until_ns) {
    const uint32_t kind_and_length = 0xFF | UINT32_C(0xFFFF) << KP_LENGTH_SHIFT;
    const uint32_t plain_begin = (uint32_t)kp_slot_head(KP_BEGIN, 0, 1, 0);
    const uint32_t plain_end = (uint32_t)kp_slot_head(KP_END, 0, 1, 0);
    kp_open_spans *open = context->open_spans;
    if (!open || totals->hooked_threads.count) return slot;
    kp_process_entry *process = totals->process;
    frame *bottom = open->frames, *top = bottom + open->depth, *last = bottom + open->capacity - 1;
    const kp_slot *first = slot;
    int64_t time_ns = context->time_ns;
    /* While this track has an open span, all the time is covered. So the coverage is brought up to
     * date only at the track's outermost begins and ends, and after the loop. */
    int64_t counted_depth = open->depth;
    for (; slot < stop; slot++) {
        int64_t next_ns = (int64_t)slot->value;
        uint32_t form = (uint32_t)slot->head & kind_and_length;
        if (KP_UNLIKELY(next_ns < time_ns || next_ns > until_ns)) break;
        if (form == plain_begin && top < last) {
            if (top == bottom) {
                kp_cover_until(totals, next_ns);
                process->open_count += counted_depth = 1;
            }
            begin_span(totals, top++, slot, context->thread, next_ns);
        } else if (form == plain_end && top > bottom) {
            end_span(totals, top--, slot, next_ns);
            if (top == bottom) {
                kp_cover_until(totals, next_ns);
                process->open_count -= counted_depth;
                counted_depth = 0;
            }
        } else {
            break;
        }
        time_ns = next_ns;
    }
    if (slot == first) return slot;
    kp_cover_until(totals, time_ns);
    int64_t depth = top - bottom;
    process->open_count += depth - counted_depth;
    context->ended_spans += (slot - first - (depth - open->depth)) / 2;
    context->time_ns = time_ns;
    open->depth = (uint32_t)depth;
    return slot;
}

void kp_fold_unnested_span(kp_totals *totals, kp_fold_context *context, const kp_slot *record) {
    int64_t end_ns = context->time_ns, start_ns = kp_field_of(record, KP_FIELD_STARTED);
    if (start_ns < 0 || start_ns > end_ns) start_ns = end_ns;
    int64_t duration_ns = kp_time_between(totals, start_ns, end_ns), compile_ns = 0;
    for (int64_t serial = totals->compilation_count - 1; serial >= 0; serial--) {
        const kp_compilation_entry *compilation =
            kp_entry_find(&totals->table, KP_ENTRY_COMPILATION, KP_KEY(serial));
        if (!compilation || compilation->end_ns <= start_ns) break;
        if (compilation->thread == context->thread) compile_ns += compilation->self_ns;
    }
    compile_ns = kp_min(compile_ns, duration_ns);
    frame span = {
        .node = child_of(totals, totals->nodes[KP_OUTSIDE_NODE], kp_ref_of(record)),
        .start_ns = start_ns, .thread = context->thread, .begin_flags = kp_flags_of(record),
    };
    kp_spans_entry *sums = count_span(totals, &span, 0, end_ns, duration_ns - compile_ns);
    sums->total_ns += duration_ns - compile_ns;
    sums->self_ns += duration_ns - compile_ns;
    sums->compile_ns += compile_ns;
    context->ended_spans++;
}

/* Makes the `open_span` entry at `depth`, counted from 0, match the track's frame. */
static void update_open_span_entry(kp_table *table, const kp_open_spans *open, uint32_t depth) {
    const frame *span = &open->frames[depth + 1];
    kp_open_span_entry current = {
        .track = open->track, .depth = depth, .node = span->node->number,
        .begin_flags = span->begin_flags, .start_ns = span->start_ns, .thread = span->thread,
        .child_ns = span->child_ns, .compile_ns = span->compile_ns,
    };
#if KP_COUNTER_COUNT
    memcpy((char *)&current + sizeof current - sizeof span->counters, span->counters,
           sizeof span->counters);
#endif
    kp_open_span_entry *entry =
        kp_entry_find(table, KP_ENTRY_OPEN_SPAN, KP_KEY(open->track, depth));
    if (entry && memcmp(entry, &current, sizeof current) == 0) return;
    entry = kp_entry_get(table, KP_ENTRY_OPEN_SPAN, KP_KEY(open->track, depth));
    *entry = current;
}

void kp_update_open_span_entries(kp_totals *totals) {
    kp_table *table = &totals->table;
    for (kp_open_spans *open; !table->is_out_of_memory && (open = totals->used_tracks);) {
        totals->used_tracks = open->next_used;
        open->is_used = false;
        for (uint32_t depth = open->depth; depth < open->saved_depth; depth++)
            kp_entry_remove(table,
                            kp_entry_find(table, KP_ENTRY_OPEN_SPAN, KP_KEY(open->track, depth)));
        for (uint32_t depth = 0; depth < open->depth; depth++)
            update_open_span_entry(table, open, depth);
        open->saved_depth = open->depth;
        if (open->depth) continue;
        /* A program can have any number of tasks over time, and each has a track. */
        kp_entry_remove(table, kp_entry_find(table, KP_ENTRY_TRACK, KP_KEY(open->track)));
        free_open_spans(open);
    }
    totals->used_track_count = 0;
}

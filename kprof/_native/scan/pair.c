/* The C version of `Pairer.pair` in analysis/pairing/nested.py. It keeps a stack for each track.
 * It can also aggregate spans that are alike, and about equally long, into one entry.
 *
 * Frames, sites and aggregated entries are referred to by numbers that start at 1, so 0 is none. */
#include "scan.h"

/* Python reads the next four structures as rows of 64-bit words, in the order of their members. */

/* A span that is open. */
typedef struct {
    uint64_t index; /* of its begin, counting the carried frames and then the batch's records */
    uint64_t head, time, context, depth, node, child_ns, compile_ns, launching_node;
    uint64_t site;  /* 0 if the span is not to be aggregated */
    uint64_t below; /* the next frame down its stack, or for a free frame, the next free one */
} frame;

/* A span that has ended, or several that were aggregated. See `PairedSpans`. */
typedef struct {
    uint64_t head, time, context, end_flags, end_ns, row, node, total_ns, self_ns, compile_ns;
    uint64_t is_self_call, launching_node, calls;
    int64_t min_ns, max_ns;
} span;

/* What one counter has counted so far inside a frame: in its children, and in compilations. */
typedef struct {
    uint64_t in_children, in_compilations;
} open_count;

/* One counter's sums for a `span`. See `CounterSums`. */
typedef struct {
    uint64_t total, self_amount, spans;
} counter_sums;

const size_t kp_frame_words = sizeof(frame) / 8;
const size_t kp_span_words = sizeof(span) / 8;
const size_t kp_sum_words = sizeof(counter_sums) / 8;

/* A span that has ended, and is queued to be aggregated. */
typedef struct {
    uint64_t site, self_ns, compile_ns;
    uint64_t group; /* the entry of `spans` that it is added to, once that has been looked up */
    int64_t total_ns;
} queued_span;

typedef struct {
    const int64_t *row_of_label;
    const uint8_t *is_compile; /* by row */
    size_t label_count, row_count;
    PyObject *node_of;
    bool aggregate;
    kp_list frames, spans, orphans;
    kp_list tops; /* for each track, the number of its innermost frame */
    /* A site is one kind of begin on one thread under one node. This list has a `span` for each,
     * which is the initial value of its aggregated entries. Its `calls` is 0 if it may have any. */
    kp_list sites;
    kp_map track_numbers, site_numbers;
    kp_map groups; /* from a site and a duration bucket to an aggregated entry */
    uint64_t free_frame, last_track, *last_top;
    size_t queued;
    queued_span queue[256];
    /* Counters are kept apart from frames and spans, so that a file with none pays nothing. */
    size_t counter_count;
    kp_list open_counts; /* for each frame, an `open_count` for each counter; zeros if it is free */
    kp_list sums;        /* for each entry of `spans`, a `counter_sums` for each counter */
} pairer;

static inline frame *frame_at(const pairer *p, uint64_t number) {
    return (frame *)p->frames.items + (number - 1);
}

/* Returns where the number of a track's innermost frame is stored, or NULL with an error set.
 * The pointer is valid until the next call. */
static inline uint64_t *top_of(pairer *p, uint32_t track) {
    if (p->last_track == track) return p->last_top;
    kp_entry *entry = kp_find(&p->track_numbers, track, 0);
    size_t number = entry->value;
    if (KP_RARE(!number)) {
        uint64_t *top = kp_append(&p->tops, sizeof *top);
        number = p->tops.count;
        if (!top || !kp_insert(&p->track_numbers, entry, (kp_entry){track, 0, number})) return NULL;
        *top = 0;
    }
    p->last_track = track;
    return p->last_top = (uint64_t *)p->tops.items + (number - 1);
}

/* Pushes a frame, of which only `below` is set. Returns it, or NULL with an error set. */
static inline frame *push(pairer *p, uint64_t *top) {
    uint64_t number = p->free_frame;
    if (number) p->free_frame = frame_at(p, number)->below;
    else if (kp_append(&p->frames, sizeof(frame))) number = p->frames.count;
    else return NULL;
    frame *pushed = frame_at(p, number);
    pushed->below = *top;
    *top = number;
    return pushed;
}

/* Returns the row of a begin's label, or -1 with an error set. */
static int64_t row_of(const pairer *p, uint64_t head) {
    uint64_t label = head >> KP_REF_SHIFT;
    if (label < p->label_count && (uint64_t)p->row_of_label[label] < p->row_count)
        return p->row_of_label[label];
    PyErr_SetString(PyExc_IndexError, "a span's label has no row");
    return -1;
}

/* Adds a site, at the `empty` entry of the map. Returns its number, or 0 with an error set. */
static size_t new_site(pairer *p, kp_entry *empty, uint64_t key, uint64_t head, uint64_t parent_node) {
    int64_t row = row_of(p, head);
    PyObject *number = row < 0 ? NULL : PyObject_CallFunction(p->node_of, "KL", parent_node, row);
    if (!number) return 0;
    uint64_t node = PyLong_AsUnsignedLongLong(number);
    Py_DECREF(number);
    span *site = PyErr_Occurred() ? NULL : kp_append(&p->sites, sizeof *site);
    if (!site) return 0;
    bool is_nested = key >> 32 & 1;
    *site = (span){
        .head = head, .context = key << 32, .row = (uint64_t)row, .node = node,
        .is_self_call = is_nested && node == parent_node,
        .launching_node = is_nested ? 0 : parent_node,
        .min_ns = INT64_MAX, .max_ns = INT64_MIN,
        /* Compilations are never aggregated, since sections need the end time of each. */
        .calls = !p->aggregate || p->is_compile[row],
    };
    return kp_insert(&p->site_numbers, empty, (kp_entry){key, head, p->sites.count}) ? p->sites.count : 0;
}

/* Returns the number of a begin's site, or 0 with an error set. `top` is the enclosing frame. */
static inline size_t site_of(pairer *p, uint64_t top, uint64_t head, uint64_t context,
                             uint64_t launching_node) {
    uint64_t parent_node = top ? frame_at(p, top)->node : launching_node;
    /* From its lowest bits, the key has the thread (32), whether it is nested (1), and the node. */
    uint64_t key = (parent_node << 1 | (top != 0)) << 32 | context >> 32;
    kp_entry *entry = kp_find(&p->site_numbers, key, head);
    return entry->value ? entry->value : new_site(p, entry, key, head, parent_node);
}

static inline bool is_aggregated(const pairer *p, size_t site) {
    return ((span *)p->sites.items)[site - 1].calls == 0;
}

/* Opens a span. This and the later functions that return a bool return false with an error set. */
static inline bool begin(pairer *p, uint64_t *top, uint64_t index, uint64_t head, uint64_t time,
                         uint64_t context, size_t site_number) {
    uint64_t depth = *top ? frame_at(p, *top)->depth + 1 : 0;
    frame *pushed = push(p, top);
    if (KP_RARE(!pushed)) return false;
    const span *site = (span *)p->sites.items + (site_number - 1);
    /* Member by member: a compound literal is first zeroed by a slow string instruction. */
    pushed->index = index;
    pushed->head = head;
    pushed->time = time;
    pushed->context = context;
    pushed->depth = depth;
    pushed->node = site->node;
    pushed->launching_node = site->launching_node;
    pushed->child_ns = pushed->compile_ns = 0;
    pushed->site = is_aggregated(p, site_number) ? site_number : 0;
    return true;
}

/* Returns a duration's histogram bucket, which must match `bucket_keys` in analysis/sums.py. */
static inline uint32_t bucket_of(int64_t ns) {
    union { float number; uint32_t bits; } as = {(float)ns};
    return as.bits >> KP_BUCKET_SHIFT;
}

/* Adds each queued span to its aggregated entry, and empties the queue. The hash lookups have a
 * loop of their own, so that the CPU can overlap them. */
static bool aggregate_queue(pairer *p) {
    queued_span *last = p->queue + p->queued;
    p->queued = 0;
    for (queued_span *ended = p->queue; ended < last; ended++) {
        kp_entry *entry = kp_find(&p->groups, ended->site, bucket_of(ended->total_ns));
        ended->group = entry->value;
        if (KP_RARE(!ended->group)) {
            span *group = kp_append(&p->spans, sizeof *group);
            ended->group = p->spans.count;
            kp_entry new = {ended->site, bucket_of(ended->total_ns), ended->group};
            if (!group || !kp_insert(&p->groups, entry, new)) return false;
            *group = ((span *)p->sites.items)[ended->site - 1];
        }
    }
    for (queued_span *ended = p->queue; ended < last; ended++) {
        span *group = (span *)p->spans.items + (ended->group - 1);
        group->calls++;
        group->total_ns += (uint64_t)ended->total_ns;
        group->self_ns += ended->self_ns;
        group->compile_ns += ended->compile_ns;
        group->min_ns = Py_MIN(group->min_ns, ended->total_ns);
        group->max_ns = Py_MAX(group->max_ns, ended->total_ns);
    }
    return true;
}

static inline bool enqueue(pairer *p, uint64_t site, uint64_t self_ns, uint64_t compile_ns,
                           uint64_t total_ns) {
    p->queue[p->queued++] = (queued_span){site, self_ns, compile_ns, 0, (int64_t)total_ns};
    return p->queued < Py_ARRAY_LENGTH(p->queue) || aggregate_queue(p);
}

/* Ends a track's innermost span, which is either queued or appended to `spans`. */
static inline bool end(pairer *p, uint64_t *top, uint8_t flags, uint64_t time) {
    uint64_t number = *top;
    frame *ended = frame_at(p, number), *parent = ended->below ? frame_at(p, ended->below) : NULL;
    *top = ended->below;
    ended->below = p->free_frame;
    p->free_frame = number;

    uint64_t duration = time - ended->time, self_ns = duration - ended->child_ns;
    uint64_t left_out_ns = ended->compile_ns;
    if (parent) {
        parent->child_ns += duration;
        parent->compile_ns += left_out_ns;
    }
    if (ended->site && !flags)
        return enqueue(p, ended->site, self_ns, left_out_ns, duration - left_out_ns);

    int64_t row = row_of(p, ended->head);
    span *single = row < 0 ? NULL : kp_append(&p->spans, sizeof *single);
    if (!single) return false;
    if (p->is_compile[row]) {
        if (parent) parent->compile_ns += self_ns;
        left_out_ns = 0;
    }
    uint64_t total_ns = duration - left_out_ns;
    *single = (span){
        ended->head, ended->time, ended->context, flags, time, (uint64_t)row, ended->node, total_ns,
        self_ns, left_out_ns, parent && parent->node == ended->node, ended->launching_node,
        1, (int64_t)total_ns, (int64_t)total_ns,
    };
    return true;
}

/* Appends items of `size` zero bytes until a list has `count` items. */
static bool pad_with_zeros(kp_list *list, size_t count, size_t size) {
    while (list->count < count) {
        void *item = kp_append(list, size);
        if (!item) return false;
        memset(item, 0, size);
    }
    return true;
}

/* Returns a frame's counts, one for each counter. */
static open_count *counts_of(const pairer *p, uint64_t frame_number) {
    return (open_count *)p->open_counts.items + (frame_number - 1) * p->counter_count;
}

static bool give_every_frame_counts(pairer *p) {
    return pad_with_zeros(&p->open_counts, p->frames.count, p->counter_count * sizeof(open_count));
}

/* Adds up the counters of the span that `end` has just ended, whose frame was `number`.
 * The amount of counter `c` is `amounts[c * stride]`, which is negative if the end lacks it. */
static bool add_counters(pairer *p, uint64_t number, uint64_t parent_number, const int64_t *amounts,
                         size_t stride) {
    /* The queue is emptied after every span here, to learn which entry the span is added to. */
    bool was_queued = p->queued;
    if (!aggregate_queue(p) || !give_every_frame_counts(p) ||
        !pad_with_zeros(&p->sums, p->spans.count, p->counter_count * sizeof(counter_sums)))
        return false;
    size_t entry = (was_queued ? p->queue[0].group : p->spans.count) - 1;
    bool is_compile = p->is_compile[((span *)p->spans.items)[entry].row];
    counter_sums *sums = (counter_sums *)p->sums.items + entry * p->counter_count;
    open_count *counts = counts_of(p, number);
    for (size_t c = 0; c < p->counter_count; c++) {
        open_count inside = counts[c];
        counts[c] = (open_count){0}; /* for the next span that uses this frame */
        bool carries = amounts[c * stride] >= 0;
        uint64_t inclusive = carries ? (uint64_t)amounts[c * stride] : inside.in_children;
        uint64_t self_amount = inclusive - inside.in_children;
        sums[c].total += inclusive - (is_compile ? 0 : inside.in_compilations);
        sums[c].self_amount += self_amount;
        sums[c].spans += carries;
        if (parent_number) {
            open_count *parent = counts_of(p, parent_number) + c;
            parent->in_children += inclusive;
            parent->in_compilations += inside.in_compilations + (is_compile ? self_amount : 0);
        }
    }
    return true;
}

/* The arguments of `pair` that are buffers, in order. `_scan.pyi` describes them. */
enum {
    HEAD, TIME, CONTEXT, LAUNCHING_NODES, FRAMES, ROW_OF_LABEL, IS_COMPILE, INSTANT_TRACKS,
    RECORDS_BEFORE, AMOUNTS, OPEN_COUNTS, ENCLOSING_NODES, BUFFERS
};

/* Pushes the frames that were still open after the previous batch. */
static bool restore_frames(pairer *p, const Py_buffer *in) {
    size_t count = (size_t)in[FRAMES].len / sizeof(frame);
    for (size_t i = 0; i < count; i++) {
        frame restored = ((const frame *)in[FRAMES].buf)[i];
        uint64_t *top = top_of(p, (uint32_t)restored.context);
        frame *pushed = top ? push(p, top) : NULL;
        if (!pushed) return false;
        restored.index = i;
        restored.site = 0; /* sites are numbered afresh in each batch */
        restored.below = pushed->below;
        *pushed = restored;
    }
    if (!in[OPEN_COUNTS].len) return true;
    if (!give_every_frame_counts(p)) return false;
    /* No frame was free, so the frames are numbered in the order in which they were given. */
    memcpy(p->open_counts.items, in[OPEN_COUNTS].buf, (size_t)in[OPEN_COUNTS].len);
    return true;
}

/* Pairs the batch's records, and finds the enclosing node of each instant. */
static bool pair_records(pairer *p, const Py_buffer *in) {
    const uint64_t *heads = in[HEAD].buf, *times = in[TIME].buf, *contexts = in[CONTEXT].buf;
    const uint64_t *launching_nodes = in[LAUNCHING_NODES].len ? in[LAUNCHING_NODES].buf : NULL;
    const uint64_t *instant_tracks = in[INSTANT_TRACKS].buf, *records_before = in[RECORDS_BEFORE].buf;
    uint64_t *enclosing_nodes = in[ENCLOSING_NODES].buf, *top;
    size_t carried = p->frames.count, count = kp_words(&in[HEAD]);
    size_t shortcut_limit = p->counter_count ? 0 : count; /* the shortcut below ignores counters */
    for (size_t i = 0, instant = 0, instants = kp_words(&in[ENCLOSING_NODES]);; i++) {
        for (; KP_RARE(instant < instants) && records_before[instant] <= i; instant++) {
            if (!(top = top_of(p, (uint32_t)instant_tracks[instant]))) return false;
            enclosing_nodes[instant] = *top ? frame_at(p, *top)->node : 0;
        }
        if (i == count) return aggregate_queue(p);
        if (KP_RARE(!(top = top_of(p, (uint32_t)contexts[i])))) return false;
        if ((uint8_t)heads[i] == KP_BEGIN) {
            size_t site = site_of(p, *top, heads[i], contexts[i], launching_nodes ? launching_nodes[i] : 0);
            if (KP_RARE(!site)) return false;
            /* A shortcut: most spans are ended by the next record, with no flags, and need no frame. */
            bool has_next = i + 1 < shortcut_limit && (instant == instants || records_before[instant] > i + 1);
            if (has_next && (uint16_t)heads[i + 1] == KP_END && contexts[i + 1] == contexts[i] &&
                is_aggregated(p, site)) {
                uint64_t duration = times[i + 1] - times[i];
                if (*top) frame_at(p, *top)->child_ns += duration;
                if (!enqueue(p, site, duration, 0, duration)) return false;
                i++;
            } else if (!begin(p, top, carried + i, heads[i], times[i], contexts[i], site)) {
                return false;
            }
        } else if (KP_RARE(!*top)) {
            uint64_t *orphan = kp_append(&p->orphans, sizeof *orphan);
            if (!orphan) return false;
            *orphan = i;
        } else {
            uint64_t number = *top;
            if (!end(p, top, (uint8_t)(heads[i] >> KP_FLAGS_SHIFT), times[i])) return false;
            if (KP_RARE(p->counter_count) &&
                !add_counters(p, number, *top, (const int64_t *)in[AMOUNTS].buf + i, count))
                return false;
        }
    }
}

/* Appends each frame that is still open to `frames`, and its counts to `counts`. */
static bool list_open_frames(pairer *p, kp_list *frames, kp_list *counts) {
    size_t counts_size = p->counter_count * sizeof(open_count);
    if (counts_size && !give_every_frame_counts(p)) return false;
    for (size_t track = 0; track < p->tops.count; track++) {
        uint64_t top = ((uint64_t *)p->tops.items)[track];
        for (uint64_t number = top; number; number = frame_at(p, number)->below) {
            frame *frame_copy = kp_append(frames, sizeof *frame_copy);
            if (!frame_copy) return false;
            *frame_copy = *frame_at(p, number);
            if (!counts_size) continue;
            void *counts_copy = kp_append(counts, counts_size);
            if (!counts_copy) return false;
            memcpy(counts_copy, counts_of(p, number), counts_size);
        }
    }
    return true;
}

static PyObject *build_result(pairer *p) {
    kp_list frames = {0}, counts = {0};
    PyObject *result = NULL;
    if (list_open_frames(p, &frames, &counts))
        result = Py_BuildValue("NNNNN", kp_bytes(&p->spans, sizeof(span)),
                               kp_bytes(&frames, sizeof(frame)), kp_bytes(&p->orphans, 8),
                               kp_bytes(&p->sums, p->counter_count * sizeof(counter_sums)),
                               kp_bytes(&counts, p->counter_count * sizeof(open_count)));
    PyMem_Free(frames.items);
    PyMem_Free(counts.items);
    return result;
}

static bool lengths_agree(const Py_buffer *in, size_t counter_count) {
    size_t frame_count = (size_t)in[FRAMES].len / sizeof(frame);
    return in[TIME].len == in[HEAD].len && in[CONTEXT].len == in[HEAD].len &&
           (!in[LAUNCHING_NODES].len || in[LAUNCHING_NODES].len == in[HEAD].len) &&
           in[INSTANT_TRACKS].len == in[ENCLOSING_NODES].len &&
           in[RECORDS_BEFORE].len == in[ENCLOSING_NODES].len && counter_count <= KP_TAG_COUNT &&
           (size_t)in[AMOUNTS].len == counter_count * (size_t)in[HEAD].len &&
           (size_t)in[OPEN_COUNTS].len == counter_count * frame_count * sizeof(open_count);
}

PyObject *kp_pair(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer in[BUFFERS];
    pairer p = {.last_track = UINT64_MAX};
    Py_ssize_t counter_count;
    int aggregate;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*y*y*y*y*y*y*w*Onp", &in[HEAD], &in[TIME], &in[CONTEXT],
                          &in[LAUNCHING_NODES], &in[FRAMES], &in[ROW_OF_LABEL], &in[IS_COMPILE],
                          &in[INSTANT_TRACKS], &in[RECORDS_BEFORE], &in[AMOUNTS], &in[OPEN_COUNTS],
                          &in[ENCLOSING_NODES], &p.node_of, &counter_count, &aggregate))
        return NULL;
    p.row_of_label = in[ROW_OF_LABEL].buf;
    p.label_count = kp_words(&in[ROW_OF_LABEL]);
    p.is_compile = in[IS_COMPILE].buf;
    p.row_count = (size_t)in[IS_COMPILE].len;
    p.counter_count = (size_t)counter_count;
    p.aggregate = aggregate;
    PyObject *result = NULL;
    if (!lengths_agree(in, p.counter_count))
        PyErr_SetString(PyExc_ValueError, "the columns differ in length");
    else if (kp_map_grow(&p.track_numbers) && kp_map_grow(&p.site_numbers) && kp_map_grow(&p.groups) &&
             restore_frames(&p, in) && pair_records(&p, in))
        result = build_result(&p);

    void *owned[] = {p.frames.items, p.spans.items, p.tops.items, p.sites.items, p.orphans.items,
                     p.open_counts.items, p.sums.items, p.track_numbers.entries, p.groups.entries,
                     p.site_numbers.entries};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(owned); i++) PyMem_Free(owned[i]);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&in[i]);
    return result;
}

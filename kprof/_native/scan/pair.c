/* The twin of `Pairer.pair`: a stack for each track. It also folds like spans into one. */
#include "scan.h"

/* These two are rows of 64-bit words, which `folding.py` takes apart. */
typedef struct {
    uint64_t place, head, time, context, level, node, child_ns, compile_ns, adopter;
    uint64_t site;  /* from 1; 0 if it is not to be folded */
    uint64_t below; /* the next frame down its stack, or the next free one; from 1 */
} frame;

typedef struct {
    uint64_t head, time, context, end_flags, end_ns, row, node, total_ns, self_ns, compile_ns;
    uint64_t is_repeat, adopter, calls;
    int64_t min_ns, max_ns;
} span;

/* A span that waits to be folded. */
typedef struct {
    uint64_t site, self_ns, compile_ns, group;
    int64_t total_ns;
} ended_span;

typedef struct {
    const int64_t *row_of_label;
    const uint8_t *is_compile;
    size_t label_count, row_count;
    PyObject *node_of;
    bool fold;
    kp_list frames, spans, tops, orphans;
    kp_list sites; /* for each label on one thread under one node, a span; with no calls if it folds */
    kp_map tracks, site_numbers, groups;
    uint64_t free_frame, last_track, *last_top;
    size_t waiting;
    ended_span ended[256];
} pairer;

static inline frame *frame_at(const pairer *p, uint64_t number) {
    return (frame *)p->frames.items + (number - 1);
}

/* Returns where the number of a track's innermost frame is kept, until the next call. */
static inline uint64_t *top_of(pairer *p, uint32_t track) {
    if (p->last_track == track) return p->last_top;
    kp_entry *entry = kp_find(&p->tracks, track, 0);
    size_t number = entry->value;
    if (KP_RARE(!number)) {
        uint64_t *top = kp_append(&p->tops, sizeof *top);
        number = p->tops.count;
        if (!top || !kp_insert(&p->tracks, entry, (kp_entry){track, 0, number})) return NULL;
        *top = 0;
    }
    p->last_track = track;
    return p->last_top = (uint64_t *)p->tops.items + (number - 1);
}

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

/* Returns the new site's number, or 0 with an error set. */
static size_t new_site(pairer *p, kp_entry *empty, uint64_t key, uint64_t head, uint64_t above) {
    int64_t row = row_of(p, head);
    PyObject *number = row < 0 ? NULL : PyObject_CallFunction(p->node_of, "KL", above, row);
    if (!number) return 0;
    uint64_t node = PyLong_AsUnsignedLongLong(number);
    Py_DECREF(number);
    span *site = PyErr_Occurred() ? NULL : kp_append(&p->sites, sizeof *site);
    if (!site) return 0;
    bool nested = key >> 32 & 1;
    *site = (span){
        .head = head, .context = key << 32, .row = (uint64_t)row, .node = node,
        .is_repeat = nested && node == above, .adopter = nested ? 0 : above,
        .min_ns = INT64_MAX, .max_ns = INT64_MIN,
        .calls = !p->fold || p->is_compile[row], /* sections need each compilation */
    };
    return kp_insert(&p->site_numbers, empty, (kp_entry){key, head, p->sites.count}) ? p->sites.count : 0;
}

/* Returns the number of a begin's site, or 0 with an error set. */
static inline size_t site_of(pairer *p, uint64_t top, uint64_t head, uint64_t context, uint64_t launcher) {
    uint64_t above = top ? frame_at(p, top)->node : launcher;
    uint64_t key = (above << 1 | !!top) << 32 | context >> 32;
    kp_entry *entry = kp_find(&p->site_numbers, key, head);
    return entry->value ? entry->value : new_site(p, entry, key, head, above);
}

static inline bool folds(const pairer *p, size_t site) {
    return ((span *)p->sites.items)[site - 1].calls == 0;
}

static inline bool begin(pairer *p, uint64_t *top, uint64_t place, uint64_t head, uint64_t time,
                         uint64_t context, size_t number) {
    uint64_t level = *top ? frame_at(p, *top)->level + 1 : 0;
    frame *pushed = push(p, top);
    if (KP_RARE(!pushed)) return false;
    const span *site = (span *)p->sites.items + (number - 1);
    /* Field by field: a compound literal is first zeroed by a slow string instruction. */
    pushed->place = place, pushed->head = head, pushed->time = time, pushed->context = context;
    pushed->level = level, pushed->node = site->node, pushed->adopter = site->adopter;
    pushed->child_ns = pushed->compile_ns = 0;
    pushed->site = folds(p, number) ? number : 0;
    return true;
}

static inline uint32_t bucket_of(int64_t ns) {
    union { float number; uint32_t bits; } as = {(float)ns};
    return as.bits >> 17; /* as `tally.bucket_keys` has it */
}

/* In loops of their own, the searches for the groups overlap. */
static bool fold_waiting(pairer *p) {
    ended_span *last = p->ended + p->waiting;
    p->waiting = 0;
    for (ended_span *one = p->ended; one < last; one++) {
        kp_entry *entry = kp_find(&p->groups, one->site, bucket_of(one->total_ns));
        if (KP_RARE(!(one->group = entry->value))) {
            span *group = kp_append(&p->spans, sizeof *group);
            kp_entry new = {one->site, bucket_of(one->total_ns), one->group = p->spans.count};
            if (!group || !kp_insert(&p->groups, entry, new)) return false;
            *group = ((span *)p->sites.items)[one->site - 1];
        }
    }
    for (ended_span *one = p->ended; one < last; one++) {
        span *group = (span *)p->spans.items + (one->group - 1);
        group->calls++;
        group->total_ns += (uint64_t)one->total_ns;
        group->self_ns += one->self_ns;
        group->compile_ns += one->compile_ns;
        group->min_ns = Py_MIN(group->min_ns, one->total_ns);
        group->max_ns = Py_MAX(group->max_ns, one->total_ns);
    }
    return true;
}

static inline bool fold(pairer *p, uint64_t site, uint64_t self_ns, uint64_t compile_ns, uint64_t total_ns) {
    p->ended[p->waiting++] = (ended_span){site, self_ns, compile_ns, 0, (int64_t)total_ns};
    return p->waiting < Py_ARRAY_LENGTH(p->ended) || fold_waiting(p);
}

static inline bool end(pairer *p, uint64_t *top, uint8_t flags, uint64_t time) {
    uint64_t number = *top;
    frame *ended = frame_at(p, number), *parent = ended->below ? frame_at(p, ended->below) : NULL;
    *top = ended->below;
    ended->below = p->free_frame;
    p->free_frame = number;

    uint64_t duration = time - ended->time, self_ns = duration - ended->child_ns;
    uint64_t left_out = ended->compile_ns;
    if (parent) parent->child_ns += duration, parent->compile_ns += left_out;
    if (ended->site && !flags) return fold(p, ended->site, self_ns, left_out, duration - left_out);

    int64_t row = row_of(p, ended->head);
    span *alone = row < 0 ? NULL : kp_append(&p->spans, sizeof *alone);
    if (!alone) return false;
    if (p->is_compile[row]) {
        if (parent) parent->compile_ns += self_ns;
        left_out = 0;
    }
    uint64_t total_ns = duration - left_out;
    *alone = (span){
        ended->head, ended->time, ended->context, flags, time, (uint64_t)row, ended->node, total_ns,
        self_ns, left_out, parent && parent->node == ended->node, ended->adopter,
        1, (int64_t)total_ns, (int64_t)total_ns,
    };
    return true;
}

enum { HEAD, TIME, CONTEXT, LAUNCHERS, OPEN, ROWS, COMPILES, TRACKS, PLACES, AROUND, BUFFERS };

static bool walk(pairer *p, const Py_buffer *in) {
    const uint64_t *heads = in[HEAD].buf, *times = in[TIME].buf, *contexts = in[CONTEXT].buf;
    const uint64_t *launchers = in[LAUNCHERS].len ? in[LAUNCHERS].buf : NULL;
    const uint64_t *tracks = in[TRACKS].buf, *places = in[PLACES].buf;
    uint64_t *around = in[AROUND].buf, *top;
    size_t carried = (size_t)in[OPEN].len / sizeof(frame), count = kp_words(&in[HEAD]);
    for (size_t i = 0; i < carried; i++) {
        frame was = ((const frame *)in[OPEN].buf)[i], *pushed;
        if (!(top = top_of(p, (uint32_t)was.context)) || !(pushed = push(p, top))) return false;
        was.place = i, was.site = 0, was.below = pushed->below;
        *pushed = was;
    }
    for (size_t i = 0, instant = 0, instants = kp_words(&in[AROUND]);; i++) {
        for (; KP_RARE(instant < instants) && places[instant] <= i; instant++) {
            if (!(top = top_of(p, (uint32_t)tracks[instant]))) return false;
            around[instant] = *top ? frame_at(p, *top)->node : 0;
        }
        if (i == count) return fold_waiting(p);
        if (KP_RARE(!(top = top_of(p, (uint32_t)contexts[i])))) return false;
        if ((uint8_t)heads[i] == KP_BEGIN) {
            size_t site = site_of(p, *top, heads[i], contexts[i], launchers ? launchers[i] : 0);
            if (KP_RARE(!site)) return false;
            /* Most spans end with the next record, and with no flags. Those need no frame. */
            bool has_next = i + 1 < count && (instant == instants || places[instant] > i + 1);
            if (has_next && (uint16_t)heads[i + 1] == KP_END && contexts[i + 1] == contexts[i] && folds(p, site)) {
                uint64_t duration = times[i + 1] - times[i];
                if (*top) frame_at(p, *top)->child_ns += duration;
                if (!fold(p, site, duration, 0, duration)) return false;
                i++;
            } else if (!begin(p, top, carried + i, heads[i], times[i], contexts[i], site)) {
                return false;
            }
        } else if (KP_RARE(!*top)) {
            uint64_t *orphan = kp_append(&p->orphans, sizeof *orphan);
            if (!orphan) return false;
            *orphan = i;
        } else if (!end(p, top, (uint8_t)(heads[i] >> KP_FLAGS_SHIFT), times[i])) {
            return false;
        }
    }
}

static PyObject *results(pairer *p) {
    kp_list open = {0};
    for (size_t track = 0; track < p->tops.count; track++)
        for (uint64_t n = ((uint64_t *)p->tops.items)[track]; n; n = frame_at(p, n)->below) {
            frame *copy = kp_append(&open, sizeof *copy);
            if (!copy) return PyMem_Free(open.items), NULL;
            *copy = *frame_at(p, n);
        }
    PyObject *result = Py_BuildValue("NNN", kp_bytes(&p->spans, sizeof(span)),
                                     kp_bytes(&open, sizeof(frame)), kp_bytes(&p->orphans, 8));
    PyMem_Free(open.items);
    return result;
}

PyObject *kp_pair(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer in[BUFFERS];
    pairer p = {.last_track = UINT64_MAX};
    int fold;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*y*y*y*y*w*Op", &in[HEAD], &in[TIME], &in[CONTEXT],
                          &in[LAUNCHERS], &in[OPEN], &in[ROWS], &in[COMPILES], &in[TRACKS],
                          &in[PLACES], &in[AROUND], &p.node_of, &fold))
        return NULL;
    p.row_of_label = in[ROWS].buf, p.label_count = kp_words(&in[ROWS]);
    p.is_compile = in[COMPILES].buf, p.row_count = (size_t)in[COMPILES].len;
    p.fold = fold;
    PyObject *result = NULL;
    if (in[TIME].len != in[HEAD].len || in[CONTEXT].len != in[HEAD].len ||
        (in[LAUNCHERS].len && in[LAUNCHERS].len != in[HEAD].len) ||
        in[TRACKS].len != in[AROUND].len || in[PLACES].len != in[AROUND].len)
        PyErr_SetString(PyExc_ValueError, "the columns differ in length");
    else if (kp_map_grow(&p.tracks) && kp_map_grow(&p.site_numbers) && kp_map_grow(&p.groups) && walk(&p, in))
        result = results(&p);

    void *owned[] = {p.frames.items,  p.spans.items,    p.tops.items,    p.sites.items,
                     p.orphans.items, p.tracks.entries, p.groups.entries, p.site_numbers.entries};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(owned); i++) PyMem_Free(owned[i]);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&in[i]);
    return result;
}

/* Watching numba's parallel loops from outside: compiled code is the same with and without this. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "compiled.h"

enum { BUCKETS = 256, MOST_WORKERS = 1024, LONGEST_PATH = 256 };

typedef struct named_loop {
    uintptr_t body;
    uint32_t label;
    struct named_loop *next;
} named_loop;

typedef struct {
    _Atomic int64_t busy_ns;
    _Atomic uint32_t thread;
} worker;

typedef struct {
    kp_loop_body *body;
    void *data;
    uint64_t serial;
    uint32_t parents[KP_MAX_SINKS];
    bool muted;
    _Atomic bool annotated;
    _Atomic uint32_t arrived;
    uint32_t worker_count;
    worker *workers;
} launch;

static kp_parallel_for *original;
static named_loop *named[BUCKETS];
static _Atomic bool all_loops;
static kp_thread_number *pool_thread; /* set only for a layer that takes one loop at a time */
static atomic_flag pool_taken = ATOMIC_FLAG_INIT;

void kprof_record_all_loops(bool all) { all_loops = all; }

void kprof_name_loop(uintptr_t body, uint32_t label) {
    named_loop *loop = malloc(sizeof *loop), **bucket = &named[body / 16 % BUCKETS];
    if (!loop) return;
    pthread_mutex_lock(&kp_lock);
    *loop = (named_loop){body, label, *bucket};
    *bucket = loop;
    pthread_mutex_unlock(&kp_lock);
}

/* A loop that nobody has named is called after the span that launched it. */
static uint32_t loop_label(uintptr_t body, const kp_track *track) {
    pthread_mutex_lock(&kp_lock);
    const named_loop *loop = named[body / 16 % BUCKETS];
    while (loop && loop->body != body) loop = loop->next;
    pthread_mutex_unlock(&kp_lock);
    if (loop) return loop->label;

    uint32_t inside = track->depth ? track->frames[track->depth - 1].label : 0;
    kp_label place = inside ? *kprof_label_get(inside) : (kp_label){.name = {"", 0}, .file = {"", 0}};
    char name[300];
    kp_text start = kp_text_clip(place.name, 256);
    memcpy(name, start.bytes, start.size);
    start.size += (size_t)sprintf(name + start.size, "%sparallel loops", inside ? ": " : "");
    return kprof_label(KP_LOOP, KP_THREADS_DEV_ID, (kp_text){name, start.size}, place.file, place.line);
}

/* The spans that a sink has open on a track, as a chain of labels. */
static uint32_t path_of(const kp_track *track, uint32_t path, uint32_t since) {
    for (uint32_t i = 0; i < track->depth && i < LONGEST_PATH; i++) {
        const kp_frame *frame = &track->frames[i];
        if (frame->label && frame->epoch >= since)
            path = kprof_label(KP_PATH, path, (kp_text){"", 0}, (kp_text){"", 0}, frame->label);
    }
    return path;
}

/* Each worker, the launcher included, runs its chunks on a track that is kept for loops. */
static void run_chunk(char **args, size_t *dimensions, size_t *steps, void *data) {
    launch *loop = data;
    kp_thread *thread = kprof_thread();
    if (!thread) {
        loop->body(args, dimensions, steps, loop->data);
        return;
    }
    if (thread->launch != loop->serial) {
        thread->launch = loop->serial;
        thread->seat = loop->arrived++ % loop->worker_count;
        loop->workers[thread->seat].thread = thread->track.id;
    }
    uint32_t seat = thread->seat;
    bool nested = thread->in_loop, was_muted = thread->muted;
    if (!nested) {
        if (!thread->loop_track.id) kprof_track_init(&thread->loop_track);
        memcpy(thread->parents, loop->parents, sizeof thread->parents);
    }
    thread->in_loop = true;
    thread->muted = loop->muted;
    uint64_t records = thread->records;

    int64_t start_ns = kp_clock_now(&thread->clock);
    loop->body(args, dimensions, steps, loop->data);
    loop->workers[seat].busy_ns += kp_clock_now(&thread->clock) - start_ns;

    while (!nested && thread->loop_track.depth)
        kp_native_end(thread, &thread->loop_track, KP_END_FORCED);
    if (thread->records != records) loop->annotated = true;
    thread->launch = loop->serial; /* a loop inside the body has changed both */
    thread->seat = seat;
    thread->in_loop = nested;
    thread->muted = was_muted;
}

static void write_loop(kp_thread *thread, kp_track *track, const launch *loop, kp_record record) {
    int64_t started_ns = record.time_ns, longest = 0, sum = 0;
    for (uint32_t i = 0; i < loop->worker_count; i++) {
        sum += loop->workers[i].busy_ns;
        if (loop->workers[i].busy_ns > longest) longest = loop->workers[i].busy_ns;
    }
    kp_field fields[2] = {{KP_FIELD_STARTED, (uint64_t)started_ns},
                          {KP_FIELD_IDLE, (uint64_t)(longest * loop->worker_count - sum)}};
    record.time_ns = kp_clock_now(&thread->clock);
    record.label = loop_label((uintptr_t)loop->body, track);
    record.fields = fields;
    record.field_count = 2;
    if (!record.label) return;
    kp_write(thread, track, &record);

    record.kind = KP_LOOP_WORKER;
    for (uint32_t i = 0; i < loop->worker_count && loop->workers[i].thread; i++) {
        fields[0] = (kp_field){KP_FIELD_THREAD, loop->workers[i].thread};
        fields[1] = (kp_field){KP_FIELD_BUSY, (uint64_t)loop->workers[i].busy_ns};
        kp_write(thread, track, &record);
    }
}

static void free_pool(void) { atomic_flag_clear(&pool_taken); }

/* The workqueue layer aborts if it is entered twice, and waiting for it could hang a loop that is
 * inside another. So the caller runs a second loop by itself. */
static void share_out(kp_loop_body *body, char **args, size_t *dimensions, size_t *steps,
                      void *data, size_t inner_ndim, size_t array_count, int threads) {
    bool taken = pool_thread && atomic_flag_test_and_set(&pool_taken);
    /* A reduction has a cell for each of `threads`, and finds its own by this number. */
    if (taken && pool_thread() < threads) {
        body(args, dimensions, steps, data);
        return;
    }
    original(body, args, dimensions, steps, data, inner_ndim, array_count, threads);
    if (pool_thread && !taken) free_pool();
}

static void parallel_for(kp_loop_body *body, char **args, size_t *dimensions, size_t *steps,
                         void *data, size_t inner_ndim, size_t array_count, int threads) {
    static _Atomic uint64_t last_serial;
    kp_thread *thread = kp_watchers() && threads > 0 ? kprof_thread() : NULL;
    if (!thread) {
        share_out(body, args, dimensions, steps, data, inner_ndim, array_count, threads);
        return;
    }
    uint32_t count = threads < MOST_WORKERS ? (uint32_t)threads : MOST_WORKERS;
    worker workers[count];
    memset(workers, 0, sizeof workers);
    launch loop = {.body = body, .data = data, .worker_count = count, .workers = workers};
    loop.serial = ++last_serial;
    loop.muted = thread->muted;
    kp_track *track = kp_native_track(thread);
    for (int index = 0; index < KP_MAX_SINKS; index++) {
        uint32_t since = kp_sink_since[index], above = thread->in_loop ? thread->parents[index] : 0;
        if (since) loop.parents[index] = path_of(track, above, since);
    }
    kp_record record = {.kind = KP_LOOP_END, .upto = kp_live_epoch()};
    record.time_ns = kp_clock_now(&thread->clock);
    share_out(run_chunk, args, dimensions, steps, &loop, inner_ndim, array_count, threads);
    if (kp_watchers() & KP_WATCH_SINKS && (all_loops || loop.annotated))
        write_loop(thread, track, &loop, record);
}

kp_parallel_for *kprof_watch_parallel_for(kp_parallel_for *layer, kp_thread_number *exclusive) {
    if (layer == parallel_for) return parallel_for;
    original = layer;
    pool_thread = exclusive;
    if (exclusive) pthread_atfork(NULL, NULL, free_pool);
    return parallel_for;
}

/* Timing numba's parallel loops by wrapping the threading layer's `parallel_for`. The compiled code
 * is the same with and without the wrapper. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "compiled.h"
#include "selection.h"
#include "usage.h"

enum { BUCKETS = 256, MAX_WORKERS = 1024, MAX_PATH_DEPTH = 256 };
/* Reading the scheduler takes system calls. A worker does so before a chunk only if its last
 * reading is this old, and after it only if the chunk took this long. So the cost stays small. */
enum { MIN_PREEMPTION_NS = 500000 };

/* An entry in the hash table from the address of a loop's body to its label. */
typedef struct named_loop {
    uintptr_t body;
    uint32_t label;
    struct named_loop *next;
} named_loop;

/* One thread's share of a launch. */
typedef struct {
    _Atomic int64_t busy_ns; /* time spent in the loop's body */
    /* The part of that in which the thread had lost its core. */
    _Atomic int64_t preempted_ns;
    _Atomic uint32_t thread; /* the id of the thread's track, or 0 if no thread has this entry */
} worker;

/* One run of a parallel loop. It lives on the launching thread's stack. */
typedef struct {
    kp_loop_body *body; /* with `data`, what numba asked the layer to run */
    void *data;
    pid_t launching_thread_id;      /* in the operating system */
    uint64_t serial;                /* distinguishes this launch from all others */
    uint32_t parents[KP_MAX_SINKS]; /* for each sink, the launching span's call path, as a label */
    bool muted;                     /* the launching thread's setting, which workers inherit */
    _Atomic bool annotated;         /* whether the body wrote any record */
    _Atomic uint32_t started_workers;
    uint32_t worker_count;
    worker *workers;
} launch;

static kp_parallel_for *original; /* the threading layer's own function */
static _Thread_local kp_scheduler_reading latest_reading KP_FAST_TLS;
static named_loop *named_loops[BUCKETS];
static _Atomic bool all_loops; /* whether loops with no annotation inside are recorded */
/* These two are used only with a layer that can run one loop at a time. */
static kp_thread_number *get_thread_id;
static atomic_flag pool_busy = ATOMIC_FLAG_INIT;

void kprof_record_all_loops(bool all) { all_loops = all; }

void kprof_name_loop(uintptr_t body, uint32_t label) {
    named_loop *loop = malloc(sizeof *loop);
    named_loop **bucket = &named_loops[body / 16 % BUCKETS];
    if (!loop) return;
    pthread_mutex_lock(&kp_lock);
    *loop = (named_loop){body, label, *bucket};
    *bucket = loop;
    pthread_mutex_unlock(&kp_lock);
}

/* Returns a loop's label. A loop that was not given one is named after its launching span. */
static uint32_t loop_label(uintptr_t body, const kp_track *track) {
    pthread_mutex_lock(&kp_lock);
    const named_loop *loop = named_loops[body / 16 % BUCKETS];
    while (loop && loop->body != body) loop = loop->next;
    pthread_mutex_unlock(&kp_lock);
    if (loop) return loop->label;

    uint32_t parent_id = track->depth ? track->frames[track->depth - 1].label : 0;
    static const kp_label no_parent = {.name = {"", 0}, .file = {"", 0}};
    kp_label parent = parent_id ? *kprof_label_get(parent_id) : no_parent;
    enum { MAX_PREFIX = 256 };
    char name[MAX_PREFIX + sizeof ": parallel loops"];
    kp_text prefix = kp_text_clip(parent.name, MAX_PREFIX);
    memcpy(name, prefix.bytes, prefix.size);
    prefix.size += (size_t)sprintf(name + prefix.size, "%sparallel loops", parent_id ? ": " : "");
    return kprof_label(KP_LOOP, KP_THREADS_DEV_ID, (kp_text){name, prefix.size}, parent.file,
                       parent.line);
}

/* Extends the call path `path` with the track's open spans that a sink has recorded, and returns
 * the result. A path is a KP_PATH label that holds the parent path in its `dev_id`, and the span's
 * label in its `line`. */
static uint32_t extend_path(const kp_track *track, uint32_t path, int sink) {
    for (uint32_t i = 0; i < track->depth && i < MAX_PATH_DEPTH; i++) {
        const kp_frame *frame = &track->frames[i];
        if (kp_sink_has_span(sink, frame->label, frame->epoch))
            path = kprof_label(KP_PATH, path, KP_NO_TEXT, KP_NO_TEXT, frame->label);
    }
    return path;
}

/* Replaces the loop's body, and times one chunk of iterations. Every worker, the launching thread
 * included, puts the body's spans on its `loop_track`. */
static void run_chunk(char **args, size_t *dimensions, size_t *steps, void *data) {
    launch *loop = data;
    kp_thread *thread = kprof_thread();
    if (!thread) {
        loop->body(args, dimensions, steps, loop->data);
        return;
    }
    /* At its first chunk of this launch, the thread takes the next entry of `workers`. */
    if (thread->launch_serial != loop->serial) {
        thread->launch_serial = loop->serial;
        thread->worker_index = loop->started_workers++ % loop->worker_count;
        loop->workers[thread->worker_index].thread = thread->track.id;
    }
    uint32_t worker_index = thread->worker_index;
    bool nested = thread->in_loop;
    bool was_muted = thread->muted;
    if (!nested) {
        if (!thread->loop_track.id) kprof_track_init(&thread->loop_track);
        memcpy(thread->parents, loop->parents, sizeof thread->parents);
    }
    thread->launching_thread_id = loop->launching_thread_id;
    atomic_signal_fence(memory_order_release); /* for the sampler, which reads all of these */
    thread->in_loop = true;
    thread->muted = loop->muted;
    uint64_t record_count = thread->record_count;

    int64_t start_ns = kp_clock_now(&thread->clock);
    if (start_ns - latest_reading.time_ns >= MIN_PREEMPTION_NS) {
        latest_reading = kp_read_scheduler(start_ns);
        start_ns = kp_clock_now(&thread->clock);
    }
    kp_scheduler_reading before = latest_reading;
    loop->body(args, dimensions, steps, loop->data);
    int64_t end_ns = kp_clock_now(&thread->clock);
    loop->workers[worker_index].busy_ns += end_ns - start_ns;
    if (end_ns - start_ns >= MIN_PREEMPTION_NS) {
        latest_reading = kp_read_scheduler(end_ns);
        loop->workers[worker_index].preempted_ns += kp_preempted_ns(before, latest_reading);
    }

    while (!nested && thread->loop_track.depth)
        kp_native_end(thread, &thread->loop_track, KP_END_FORCED);
    if (thread->record_count != record_count) loop->annotated = true;
    /* A nested loop in the body may have overwritten these two. */
    thread->launch_serial = loop->serial;
    thread->worker_index = worker_index;
    thread->in_loop = nested;
    thread->muted = was_muted;
}

/* Writes a finished loop's KP_LOOP_END record, and a KP_LOOP_WORKER record for each worker. On
 * entry, `record` has the time at which the loop ended. */
static void write_loop(kp_thread *thread, kp_track *track, const launch *loop, kp_record record,
                       int64_t started_ns) {
    int64_t max_busy_ns = 0, total_busy_ns = 0;
    for (uint32_t i = 0; i < loop->worker_count; i++) {
        total_busy_ns += loop->workers[i].busy_ns;
        if (loop->workers[i].busy_ns > max_busy_ns) max_busy_ns = loop->workers[i].busy_ns;
    }
    int64_t idle_ns = max_busy_ns * loop->worker_count - total_busy_ns;
    kp_field fields[3] = {{KP_FIELD_STARTED, (uint64_t)started_ns},
                          {KP_FIELD_IDLE, (uint64_t)idle_ns}};
    record.label = loop_label((uintptr_t)loop->body, track);
    record.fields = fields;
    record.field_count = 2;
    if (!record.label) return;
    kp_write(thread, track, &record);

    record.kind = KP_LOOP_WORKER;
    for (uint32_t i = 0; i < loop->worker_count && loop->workers[i].thread; i++) {
        fields[0] = (kp_field){KP_FIELD_THREAD, loop->workers[i].thread};
        fields[1] = (kp_field){KP_FIELD_BUSY, (uint64_t)loop->workers[i].busy_ns};
        fields[2] = (kp_field){KP_FIELD_PREEMPTED, (uint64_t)loop->workers[i].preempted_ns};
        record.field_count = fields[2].value ? 3 : 2;
        kp_write(thread, track, &record);
    }
}

/* Queues the begin or the end of a loop for listeners that take whole spans, and returns whether it
 * fitted. Other listeners get no event for a loop. `record` has the time and the epoch. */
static bool queue_edge(const kp_track *track, const launch *loop, kp_record record, uint8_t kind) {
    record.kind = kind;
    record.event_id = (uint32_t)loop->serial;
    if (kind == KP_BEGIN && !(record.label = loop_label((uintptr_t)loop->body, track)))
        return false;
    /* A loop that is not recorded is no span, although its workers' spans are. */
    if (kind == KP_END && !all_loops && !loop->annotated) record.flags = KP_END_ABANDONED;
    kp_event event = kp_event_of(&record, track, KP_LOOP);
    return kprof_enqueue(&event);
}

static void release_pool(void) { atomic_flag_clear(&pool_busy); }

/* Runs a loop on the threading layer. The workqueue layer aborts if it is entered twice at once,
 * and waiting for it could deadlock a nested loop. So while the layer is busy, the calling thread
 * runs the whole loop itself. */
static void run_loop(kp_loop_body *body, char **args, size_t *dimensions, size_t *steps,
                     void *data, size_t inner_ndim, size_t array_count, int threads) {
    bool busy = get_thread_id && atomic_flag_test_and_set(&pool_busy);
    /* A reduction has `threads` accumulators, indexed by the thread id, which must be in range. */
    if (busy && get_thread_id() < threads) {
        body(args, dimensions, steps, data);
        return;
    }
    original(body, args, dimensions, steps, data, inner_ndim, array_count, threads);
    if (get_thread_id && !busy) release_pool();
}

/* The wrapper that numba calls in place of the layer's function. */
static void parallel_for(kp_loop_body *body, char **args, size_t *dimensions, size_t *steps,
                         void *data, size_t inner_ndim, size_t array_count, int threads) {
    static _Atomic uint64_t last_serial;
    kp_thread *thread = kp_watchers() && threads > 0 ? kprof_thread() : NULL;
    if (!thread) {
        run_loop(body, args, dimensions, steps, data, inner_ndim, array_count, threads);
        return;
    }
    uint32_t count = threads < MAX_WORKERS ? (uint32_t)threads : MAX_WORKERS;
    worker workers[count];
    memset(workers, 0, sizeof workers);
    launch loop = {.body = body, .data = data, .worker_count = count, .workers = workers};
    loop.serial = ++last_serial;
    loop.launching_thread_id = thread->in_loop ? thread->launching_thread_id : thread->id;
    loop.muted = thread->muted;
    kp_track *track = kp_native_track(thread);
    for (int index = 0; index < KP_MAX_SINKS; index++) {
        uint32_t outer_path = thread->in_loop ? thread->parents[index] : 0;
        if (kp_sink_since[index]) loop.parents[index] = extend_path(track, outer_path, index);
    }
    kp_record record = {.kind = KP_LOOP_END, .upto = kp_live_epoch()};
    int64_t started_ns = record.time_ns = kp_clock_now(&thread->clock);
    bool delivered = KP_UNLIKELY(kprof_state.edges_wanted) && record.upto && !thread->muted &&
                     queue_edge(track, &loop, record, KP_BEGIN);
    run_loop(run_chunk, args, dimensions, steps, &loop, inner_ndim, array_count, threads);
    bool is_written = kp_watchers() & KP_WATCH_SINKS && (all_loops || loop.annotated);
    if (is_written || delivered) record.time_ns = kp_clock_now(&thread->clock);
    if (delivered) queue_edge(track, &loop, record, KP_END);
    if (is_written) write_loop(thread, track, &loop, record, started_ns);
}

kp_parallel_for *kprof_watch_parallel_for(kp_parallel_for *layer, kp_thread_number *exclusive) {
    if (layer == parallel_for) return parallel_for;
    original = layer;
    get_thread_id = exclusive;
    if (exclusive) pthread_atfork(NULL, NULL, release_pool);
    return parallel_for;
}

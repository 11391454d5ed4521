/* libkprof: all of the recorder's state. It knows nothing of Python.
 *
 * Every sink and listener has a `since`: the epoch at which it began to watch. A span remembers
 * the epoch of its begin, and its end goes only to those who were watching then. That is why
 * starting, stopping, pausing and forking inside a span never leave half a pair. */
#ifndef KPROF_H
#define KPROF_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "format.h"

#define KP_API __attribute__((visibility("default")))
#define KP_UNLIKELY(x) __builtin_expect(!!(x), 0)

#ifdef __GLIBC__ /* which keeps room for a few such words in libraries that are loaded late */
#define KP_FAST_TLS __attribute__((tls_model("initial-exec")))
#else
#define KP_FAST_TLS
#endif

typedef struct {
    const char *bytes;
    size_t size;
} kp_text;

typedef struct {
    uint32_t tag;
    uint64_t value;
} kp_field;

typedef struct {
    uint8_t kind, flags;
    uint8_t left_out; /* a bit for each sink that must not get it */
    uint32_t label;
    uint32_t after, upto; /* for those with after < since <= upto */
    int64_t time_ns;
    uint64_t event_id;
    unsigned field_count;
    const kp_field *fields;
} kp_record;

/* An open span. */
typedef struct {
    uint64_t owner;   /* who may close it; 0 for a pushed region */
    uint64_t subject; /* the callable that it times, if any */
    uint64_t event_id;
    uint64_t silent_below;
    uint32_t label; /* 0 if no sink was open */
    uint32_t epoch; /* 0 if it began during a pause */
    uint8_t category, origin;
    bool heard; /* whether listeners could get its begin */
} kp_frame;

/* What spans nest on: a thread, or an asyncio task. */
typedef struct {
    kp_frame *frames;
    uint32_t id, depth, capacity;
    uint64_t silent;   /* pushed regions above the top frame that have no frame of their own */
    uint64_t overflow; /* other spans above it that were too deep for one */
} kp_track;

typedef struct {
    uint64_t hash;
    uint32_t id, dev_id, line;
    uint8_t category;
    kp_text name, file; /* a zero follows the name */
} kp_label;

/* What listeners are told of a record. */
typedef struct {
    int64_t time_ns;
    uint64_t event_id, size; /* for a block, its address and its size */
    void *name; /* a Python string or builder; if NULL, the label has the name and `dev_id` */
    uint64_t src_address; /* of a native copy, whose destination stands where a block would */
    uint32_t label, src_label, dev_id, track, after, upto;
    uint8_t kind, category, flags;
} kp_event;

typedef struct kp_thread kp_thread;

enum { KP_WATCH_SINKS = (1 << KP_MAX_SINKS) - 1, KP_WATCH_LISTENERS = 1 << KP_MAX_SINKS };

typedef struct {
    _Atomic uint32_t watchers; /* a bit for each open sink, and one for listeners */
    _Atomic uint32_t epoch;
    _Atomic uint32_t memory_sinks; /* a bit for each sink that gets NumPy's and numba's blocks */
    _Atomic bool paused;
    _Atomic bool blocks_wanted; /* by a listener */
    uint32_t pid;
    _Alignas(64) _Atomic uint32_t queued; /* on a cache line of its own, as it changes often */
} kp_state;

KP_API extern kp_state kprof_state;

static inline uint32_t kp_watchers(void) {
    return atomic_load_explicit(&kprof_state.watchers, memory_order_relaxed);
}

/* The epoch of an event that happens now: 0, which reaches nobody, during a pause. */
static inline uint32_t kp_live_epoch(void) {
    if (atomic_load_explicit(&kprof_state.paused, memory_order_relaxed)) return 0;
    return atomic_load_explicit(&kprof_state.epoch, memory_order_acquire);
}

static inline kp_event kp_event_of(const kp_record *record, const kp_track *track, uint8_t category) {
    return (kp_event){
        .time_ns = record->time_ns, .event_id = record->event_id, .label = record->label,
        .track = track->id, .after = record->after, .upto = record->upto,
        .kind = record->kind, .category = category, .flags = record->flags,
    };
}

/* The calling thread's state, or NULL if memory ran out. */
KP_API kp_thread *kprof_thread(void);
KP_API kp_track *kprof_thread_track(kp_thread *thread);
/* While it is true, listeners are not told of this thread's events. */
KP_API bool *kprof_thread_muted(kp_thread *thread);
/* Tells native code how to find the running task's track, or NULL if the thread is in no task. */
KP_API void kprof_thread_set_task(kp_thread *thread, kp_track *(*task_track)(void));
KP_API void kprof_track_init(kp_track *track);
/* Marks what is still open as abandoned, and frees the frames. */
KP_API void kprof_track_finish(kp_thread *thread, kp_track *track);

/* The id of a name at a place in the source, or 0 if memory ran out. */
KP_API uint32_t kprof_label(uint8_t category, uint32_t dev_id, kp_text name, kp_text file,
                            uint32_t line);

KP_API const kp_label *kprof_label_get(uint32_t id);

/* Opens a span from the owner, subject, label, category, origin and `heard` of `frame`, and the fields of
 * `record`. Both calls fill `record` in. Begin returns false if the span is too deep for a frame. */
KP_API bool kprof_begin(kp_thread *thread, kp_track *track, const kp_frame *frame,
                        kp_record *record);
KP_API void kprof_end(kp_thread *thread, kp_track *track, uint8_t flags, kp_record *record);
/* The same for a span that has no fields and that no listener hears, with all in registers. */
KP_API void kprof_begin_plain(kp_thread *thread, kp_track *track, uint64_t owner, uint64_t subject,
                              uint32_t label, unsigned category_and_origin);
KP_API void kprof_end_plain(kp_thread *thread, kp_track *track);
/* Stamps a record with the time, and writes it. */
KP_API void kprof_emit(kp_thread *thread, kp_track *track, kp_record *record);
KP_API void kprof_meta(kp_thread *thread, kp_text key, kp_text value);

/* The bounded queue to listeners. The last returns the native events that did not fit. */
KP_API bool kprof_enqueue(const kp_event *event);
KP_API bool kprof_dequeue(kp_event *event);
KP_API uint64_t kprof_take_missed(void);

KP_API uint32_t kprof_next_epoch(void);
KP_API void kprof_set_paused(kp_thread *thread, bool paused);

/* Returns a sink's index, or minus an errno. A worker's file is made at its first event. */
KP_API int kprof_sink_open(const char *prefix, kp_text meta, uint64_t max_size, bool worker);
KP_API void kprof_sink_set_ending(int index, uint32_t ending);
KP_API void kprof_sink_close(int index);

KP_API uint32_t kprof_next_section_id(void);

/* Says that Python starts and stops this process's recordings, so that Kokkos's start does not. */
KP_API void kprof_kokkos_host(void);
/* Whether Kokkos has loaded this library as its tool. */
KP_API bool kprof_kokkos_connected(void);
/* Gives Kokkos's metadata to a recording that began after Kokkos did. */
KP_API void kprof_kokkos_repeat_notes(void);

KP_API int64_t kprof_now(kp_thread *thread);
/* Holds the clock at `ns`; a negative value lets it run again. */
KP_API void kprof_set_time(int64_t ns);
KP_API const char *kprof_clock_name(void);

#endif

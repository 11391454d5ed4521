/* The interface of libkprof, which holds all of the recorder's state and does not use Python.
 *
 * A sink is an open trace file, and a listener is a Python callback. Both are called watchers.
 *
 * Epochs decide which watchers get a record. The epoch is a counter that goes up whenever a watcher
 * is added, and the watcher's `since` is its value at that moment. A record goes to the watchers
 * with `after < since <= upto`. A span's end uses the epoch of its begin as `upto`, so it reaches
 * only the watchers that got the begin. Starting, stopping, pausing or forking inside a span
 * therefore never gives a watcher an end without its begin. */
#ifndef KPROF_H
#define KPROF_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "format.h"

#define KP_API __attribute__((visibility("default")))
#define KP_UNLIKELY(x) __builtin_expect(!!(x), 0)

/* The fastest form of thread-local variable. A library that is loaded with dlopen can use it only
 * under glibc, which reserves space for a few such variables. */
#ifdef __GLIBC__
#define KP_FAST_TLS __attribute__((tls_model("initial-exec")))
#else
#define KP_FAST_TLS
#endif

/* These go around reads of the dynamic loader's memory in a dl_iterate_phdr callback. The loader
 * holds one lock during the callback, while it adds a library to its list, and while it unmaps and
 * frees one. ThreadSanitizer cannot see that lock, so it is told to ignore these reads. */
#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#define KP_BEGIN_LOADER_READS() AnnotateIgnoreReadsBegin(__FILE__, __LINE__)
#define KP_END_LOADER_READS() AnnotateIgnoreReadsEnd(__FILE__, __LINE__)
#else
#define KP_BEGIN_LOADER_READS() ((void)0)
#define KP_END_LOADER_READS() ((void)0)
#endif

/* A string, normally UTF-8. It need not end in a zero byte. */
typedef struct {
    const char *bytes;
    size_t size;
} kp_text;

#define KP_NO_TEXT ((kp_text){"", 0})

static inline kp_text kp_text_of(const char *string) {
    return string ? (kp_text){string, strlen(string)} : KP_NO_TEXT;
}

/* An extra value that a record carries. */
typedef struct {
    uint32_t tag; /* a KP_FIELD_* */
    uint64_t value;
} kp_field;

/* A record that is about to be written. */
typedef struct {
    uint8_t kind, flags;
    uint8_t excluded_sinks; /* a bit for each sink that must not get the record */
    uint32_t label;
    uint32_t after, upto; /* it goes to the watchers with after < since <= upto */
    int64_t time_ns;
    uint64_t event_id; /* a kernel's, fence's or section's id, or a memory block's address */
    unsigned field_count;
    const kp_field *fields;
} kp_record;

/* An open span: one entry in a track's stack. */
typedef struct {
    uint64_t owner;       /* the token that closes the span; 0 for a pushed region */
    uint64_t callable_id; /* the address of the Python callable that the span times, or 0 */
    uint64_t event_id;
    uint64_t unrecorded_pushes_below; /* the track's count at the begin, restored at the end */
    uint32_t label;                   /* 0 if no sink was open */
    uint32_t epoch;                   /* at the begin; 0 if no watcher got that */
    uint8_t category;
    uint8_t origin; /* KP_BEGIN_CALL, KP_BEGIN_HOOK, KP_BEGIN_NATIVE, or 0 for a `with` block */
    bool delivered; /* whether the begin went to listeners, so that the end must too */
#if KP_COUNTER_COUNT
    int64_t counters[KP_COUNTER_COUNT]; /* their values at the begin; see counters.h */
#endif
} kp_frame;

/* The stack of open spans of a thread or a task. */
typedef struct {
    kp_frame *frames;
    uint32_t id, depth, capacity;
    /* Regions that were pushed after the top frame and got no frame, because nothing was watching
     * or the stack was full. Their pops only lower this count. */
    uint64_t unrecorded_pushes;
    uint64_t too_deep_spans; /* other open spans that got no frame because the stack was full */
} kp_track;

/* An interned name, with its category and source location. It is never changed, moved or freed. */
typedef struct {
    uint64_t hash;
    uint32_t id, dev_id, line;
    uint8_t category;
    kp_text name, file; /* a zero byte follows the name */
} kp_label;

/* The data from which an event object is built for listeners. */
typedef struct {
    int64_t time_ns;
    /* For a memory block, or the destination of a native copy: its address, and its bytes. */
    uint64_t event_id, size;
    /* A Python string, or a callable that builds the event. It is NULL for an event from native
     * code, whose name and `dev_id` are those of its label. */
    void *name;
    uint64_t src_address; /* with `src_label`, the source of a native copy */
    union {
        uint32_t dev_id;     /* of an event from Python */
        uint32_t copy_label; /* of a native copy, whose `label` is that of its destination */
    };
    uint32_t label, src_label, track, after, upto;
    /* These two are set only while `edges_wanted`; see SpanEdge in kprof/events/_edges.py. */
    uint32_t thread, launch;
    uint8_t kind, category, flags;
} kp_event;

typedef struct kp_thread kp_thread;

/* The bits of `kp_state.watchers`. */
enum { KP_WATCH_SINKS = (1 << KP_MAX_SINKS) - 1, KP_WATCH_LISTENERS = 1 << KP_MAX_SINKS };

/* The process-wide state that is read for every event. */
typedef struct {
    _Atomic uint32_t watchers; /* a bit for each open sink, and one for listeners */
    _Atomic uint32_t epoch;
    _Atomic uint32_t memory_sinks; /* a bit for each sink that records NumPy and numba arrays */
    _Atomic bool paused;
    _Atomic bool blocks_wanted; /* whether a listener wants allocations or deallocations */
    _Atomic bool edges_wanted;  /* whether a listener has `on_span` */
    uint32_t pid;
    /* Points to 0 if no pause needs attention. With one recording, that is its file's pause flag. */
    const volatile uint32_t *_Atomic pause_flag;
    /* The length of the listeners' queue. It changes often, so it has its own cache line. */
    _Alignas(64) _Atomic uint32_t queued;
} kp_state;

KP_API extern kp_state kprof_state;

/* Returns `kprof_state.watchers`, which is 0 if no sink is open and no listener is registered. */
static inline uint32_t kp_watchers(void) {
    return atomic_load_explicit(&kprof_state.watchers, memory_order_relaxed);
}

/* Reads a pause flag. ThreadSanitizer would take the remapping of its page for a write. */
#ifdef __SANITIZE_THREAD__
__attribute__((no_sanitize_thread))
#endif
static inline bool kp_read_flag(const volatile uint32_t *flag) { return *flag; }

/* The slow path of kp_live_epoch. It also pauses and resumes sinks, as `kprof pause` asks. */
KP_API uint32_t kprof_epoch_unless_paused(void);

/* Returns the epoch of an event that happens now. During a pause it is 0, which no watcher gets. */
static inline uint32_t kp_live_epoch(void) {
    const volatile uint32_t *flag =
        atomic_load_explicit(&kprof_state.pause_flag, memory_order_acquire);
    if (KP_UNLIKELY(kp_read_flag(flag))) return kprof_epoch_unless_paused();
    return atomic_load_explicit(&kprof_state.epoch, memory_order_acquire);
}

/* Returns the listeners' form of a record. */
static inline kp_event kp_event_of(const kp_record *record, const kp_track *track,
                                   uint8_t category) {
    return (kp_event){
        .time_ns = record->time_ns, .event_id = record->event_id, .label = record->label,
        .track = track->id, .after = record->after, .upto = record->upto,
        .kind = record->kind, .category = category, .flags = record->flags,
    };
}

/* Returns the calling thread's state, creating it at first use, or NULL if memory ran out. */
KP_API kp_thread *kprof_thread(void);
KP_API kp_track *kprof_thread_track(kp_thread *thread);
/* Returns the number in traces of a live thread, given its id in the operating system, or 0. */
KP_API uint32_t kprof_thread_number(int id);
/* Returns the thread's mute flag. While that is true, listeners get none of the thread's events. */
KP_API bool *kprof_thread_muted(kp_thread *thread);
/* Sets the function with which native code finds the running task's track. Pass NULL if the thread
 * is not running a task. */
KP_API void kprof_thread_set_task(kp_thread *thread, kp_track *(*task_track)(void));
KP_API void kprof_track_init(kp_track *track);
/* Ends the track's open spans as abandoned, and frees its frames. */
KP_API void kprof_track_finish(kp_thread *thread, kp_track *track);

/* Interns a label. Returns its id, or 0 if memory ran out. */
KP_API uint32_t kprof_label(uint8_t category, uint32_t dev_id, kp_text name, kp_text file,
                            uint32_t line);

KP_API const kp_label *kprof_label_get(uint32_t id);
/* Encodes one code point, for a label's text. Returns the number of bytes written, at most 4. */
KP_API size_t kprof_put_utf8(char *out, uint32_t code_point);

/* Opens a span on a track, and writes its begin. The caller sets the owner, callable_id, label,
 * category, origin and `delivered` of `frame`, and the fields of `record`; this fills in the rest
 * of `record`. Returns false if the track's stack is full. */
KP_API bool kprof_begin(kp_thread *thread, kp_track *track, const kp_frame *frame,
                        kp_record *record);
/* Closes the track's innermost span, writes its end, and fills in `record`. */
KP_API void kprof_end(kp_thread *thread, kp_track *track, uint8_t flags, kp_record *record);
/* Faster forms of those two, for a span that has no fields and goes to no listener. All their
 * arguments fit in registers. `category_and_origin` is `category | origin << 8`. */
KP_API void kprof_begin_plain(kp_thread *thread, kp_track *track, uint64_t owner,
                              uint64_t callable_id, uint32_t label, unsigned category_and_origin);
KP_API void kprof_end_plain(kp_thread *thread, kp_track *track);
/* Pops the latest pushed region of kprof's or Kokkos's, if only NVTX ranges are open inside it.
 * NVTX has stacks of its own, so those stay open. Returns false if there is no such region. */
KP_API bool kprof_pop_below_nvtx(kp_thread *thread, kp_track *track);
/* Stamps a record with the time, and writes it if it has a label. */
KP_API void kprof_emit(kp_thread *thread, kp_track *track, kp_record *record);
/* Writes a metadata key and value to each sink that has a file. */
KP_API void kprof_meta(kp_thread *thread, kp_text key, kp_text value);

/* The bounded queue of events for listeners. These return false if it is full, or empty. */
KP_API bool kprof_enqueue(const kp_event *event);
KP_API bool kprof_dequeue(kp_event *event);
/* Returns how many native events did not fit in the queue, and resets that count. */
KP_API uint64_t kprof_take_missed(void);

/* Starts a new epoch, and returns it. */
KP_API uint32_t kprof_next_epoch(void);
KP_API void kprof_set_paused(kp_thread *thread, bool paused);

/* Opens a sink whose file is PREFIX-PID-NONCE.kpt, with the JSON `meta` in its header. A worker's
 * file is not created until its first event. Returns the sink's index, or minus an errno.
 * Keep it exported: if Kokkos has loaded this library, an earlier release's engine binds to it. */
KP_API int kprof_sink_open(const char *prefix, kp_text meta, uint64_t max_size, bool worker);

/* What keeps records out of a sink. Each string may be NULL. */
typedef struct {
    const char *only, *exclude; /* the patterns of those options, one on each line */
    const char *pause_marker;   /* the path of the file that exists during a `kprof pause` */
    bool totals_only;           /* whether the file keeps no timeline */
} kp_sink_filters;

/* Like kprof_sink_open, for a sink with filters. */
KP_API int kprof_sink_open_filtered(const char *prefix, kp_text meta, uint64_t max_size,
                                    bool worker, const kp_sink_filters *filters);
/* Writes in the header when and how the recording ended: KP_STOPPED or KP_EXITED. */
KP_API void kprof_sink_set_ending(int index, uint32_t ending);
KP_API void kprof_sink_close(int index);

/* Returns a new section id. Python's and Kokkos's sections share one series. */
KP_API uint32_t kprof_next_section_id(void);

/* Declares that Python starts and stops this process's recordings, so that the Kokkos tool does not
 * start one of its own. */
KP_API void kprof_kokkos_host(void);
/* Whether Kokkos has loaded this library as its tool. */
KP_API bool kprof_kokkos_connected(void);
/* Writes Kokkos's metadata again, for a recording that started after Kokkos did. */
KP_API void kprof_kokkos_repeat_notes(void);

KP_API int64_t kprof_now(kp_thread *thread);
/* Freezes the clock at `ns`, for tests. A negative value lets it run again. */
KP_API void kprof_set_time(int64_t ns);
KP_API const char *kprof_clock_name(void);

#endif

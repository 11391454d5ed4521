/* Declarations that libkprof's files share. Include it first, since it defines _GNU_SOURCE. */
#ifndef KPROF_INTERNAL_H
#define KPROF_INTERNAL_H

#define _GNU_SOURCE
#include <pthread.h>
#include <sys/stat.h>

#include "clock.h"
#include "kprof.h"

/* The chunks that one thread writes in one sink. A stream defines every label that it uses. */
typedef struct {
    kp_chunk_header *chunk; /* the chunk that is being filled */
    kp_slot *next, *end;    /* its free slots, or in a folded file, those until the next fold */
    uint64_t hash;          /* of its slots before `next` */
    void *map;              /* the memory mapping that holds it */
    size_t map_size;
    uint64_t written; /* the bytes of all the stream's chunks */
    /* What a reader will assume for the next record: its track and thread, its event id, and the
     * call path of its launching span. A record that differs needs an extra slot before it. */
    uint64_t context, next_id;
    uint32_t parent;
    uint32_t since;   /* the sink's; a mismatch means that the stream is from a closed sink */
    uint32_t number;  /* of the stream in its file, from 1 */
    uint8_t *defined; /* a bit for each label id: whether the stream has defined it */
    uint32_t defined_size;
} kp_stream;

enum { KP_PREDICTION_BITS = 10 };

/* One thread's state. */
struct kp_thread {
    kp_clock clock;
    kp_track track;
    uint64_t next_id, id_limit;    /* the range of event ids that the thread has reserved */
    uint64_t last_token;           /* the owner of its latest span from compiled code */
    uint64_t record_count;         /* how many it has written; shows if a loop is annotated */
    pid_t id;                      /* in the operating system; 0 once the thread has ended */
    bool muted;                    /* whether its events are kept from listeners */
    kp_track *(*task_track)(void); /* see kprof_thread_set_task */

    /* These apply while the thread is a worker of a parallel loop. */
    bool in_loop;
    kp_track loop_track;            /* holds the spans of the loop's body */
    pid_t launching_thread_id;      /* in the operating system */
    uint64_t launch_serial;         /* identifies the launch of the loop */
    uint32_t worker_index;          /* the thread's index among that launch's workers */
    uint32_t parents[KP_MAX_SINKS]; /* for each sink, the launching span's call path, as a label */

#if KP_COUNTER_COUNT
    kp_field counter_fields[KP_COUNTER_COUNT]; /* those of its latest end record */
#endif
    struct kp_caller_cache *callers; /* see sampler/compiled_callers.c; NULL until it is needed */

    /* Its pushed NVTX ranges, of all domains, oldest first; see nvtx.c. */
    struct kp_nvtx_range *nvtx_ranges;
    size_t nvtx_depth, nvtx_capacity;

    kp_stream streams[KP_MAX_SINKS];
    kp_thread *next;      /* links the states of all threads */
    kp_thread *next_idle; /* links the states of finished threads */

    /* These predict the label of the next Kokkos span; see kokkos/spans.c. */
    uint32_t label_history; /* a hash of the last four labels */
    const kp_label *predicted_labels[1 << KP_PREDICTION_BITS];
};

/* The calling thread's state, or NULL if it has none yet. */
extern _Thread_local kp_thread *kp_current KP_FAST_TLS;

/* Whether the calling thread has a table of file descriptors apart from the program's. */
extern _Thread_local bool kp_has_own_descriptors KP_FAST_TLS;

/* Returns the calling thread's id in the operating system, or 0 where there is no sampler. */
pid_t kp_thread_id(void);
/* Returns the state of the thread with this id, or NULL if it has none. */
kp_thread *kp_thread_with_id(pid_t id);

static inline kp_thread *kp_current_thread(void) {
    return KP_UNLIKELY(!kp_current) ? kprof_thread() : kp_current;
}

/* Returns the track for a span from native code: the loop's, the task's or else the thread's. */
static inline kp_track *kp_native_track(kp_thread *thread) {
    if (thread->in_loop) return &thread->loop_track;
    kp_track *task = KP_UNLIKELY(thread->task_track) ? thread->task_track() : NULL;
    return task ? task : &thread->track;
}

/* Whether this thread's events should go to listeners. */
static inline bool kp_should_deliver(const kp_thread *thread) {
    return kp_watchers() & KP_WATCH_LISTENERS && !thread->muted;
}

/* Guards the labels, the sinks, the listeners' queue and the idle threads. Writing a record takes
 * it only for a new chunk, a fold or a new label. */
extern pthread_mutex_t kp_lock;
/* For each sink, the epoch at which it opened, or 0. */
extern _Atomic uint32_t kp_sink_since[KP_MAX_SINKS];

/* A memory block that has been allocated and not yet freed. */
typedef struct {
    uintptr_t address;
    uint64_t size;
    int64_t time_ns; /* of the allocation */
    uint32_t epoch;  /* of the allocation */
    uint32_t label : 31;
    uint32_t delivered : 1; /* whether the allocation went to listeners */
} kp_block;

/* Who allocated a block. NumPy's and numba's arrays are forgotten when no sink records them any
 * longer. Kokkos's blocks are kept until they are freed. */
typedef enum { KP_ARRAY_BLOCKS, KP_KOKKOS_BLOCKS, KP_BLOCK_SOURCES } kp_source;

/* Adds a block to the table of live blocks. `replaced` receives the block that had the same
 * address, or an address of 0. Returns false if memory ran out. */
bool kp_blocks_add(kp_source source, const kp_block *block, kp_block *replaced);
/* Moves the block at `address` from the table into `block`. Returns false if there is none. */
bool kp_blocks_remove(kp_source source, uintptr_t address, kp_block *block);
/* Gives the array at `address` a new label, and copies it into `block`. Returns false if there is
 * no such array, or if it had that label already. */
bool kp_blocks_rename_array(uintptr_t address, uint32_t label, kp_block *block);
void kp_blocks_clear_arrays(void);
/* Returns the time now, adjusted if necessary to come after the block's allocation. */
int64_t kp_time_after(kp_thread *thread, const kp_block *block);

/* Returns the id of the label with these two numbers and no text, or 0 if there is none yet. */
uint32_t kp_label_find(uint8_t category, uint32_t dev_id, uint32_t line);
/* Returns a label's category, or UINT8_MAX if there is no label with this id. */
uint8_t kp_label_category(uint32_t id);
/* Shortens a text to at most `limit` bytes, without splitting a UTF-8 character. */
kp_text kp_text_clip(kp_text text, size_t limit);

/* Gives the stream room for `slots`, usually in a new chunk. It also does any folding that is due.
 * Once it fails for a sink, it always does. */
bool kp_sink_grow(int index, kp_stream *stream, size_t slots, int64_t time_ns);
/* Does what `kp_stream_release` does, for a stream whose sink may still be open. */
void kp_sink_end_stream(int index, kp_stream *stream);
/* Counts lost events in the header, if the sink is still the one that opened at epoch `since`.
 * `cause` is a KP_LOSS_* flag, or 0. */
void kp_sink_drop(int index, uint32_t since, unsigned count, uint32_t cause);
/* Notes that a timed record other than a sample did not fit in the sink's file. The header keeps
 * the time of the first, and counts those that are events. */
void kp_sink_drop_record(int index, uint32_t since, bool is_event, int64_t time_ns);
/* Prints to stderr, as fprintf does, but a closed pipe does not kill the program. */
__attribute__((format(printf, 1, 2))) void kp_notify(const char *format, ...);
/* Says on stderr that this process's file can take no more. `error` is an errno, or 0 at the size
 * limit. `expected` identifies stderr. Returns false if the calling thread cannot reach stderr. */
bool kp_notify_full(int error, const struct stat *expected);
bool kp_sink_has_file(int index);
bool kp_sink_has_records(int index);
bool kp_sink_is_workers(int index);
/* In a forked child: makes each sink a worker's, which will create a file of its own. */
void kp_sinks_after_fork(void);

/* Writes a record to each sink that should get it. */
void kp_write(kp_thread *thread, const kp_track *track, const kp_record *record);
/* Writes metadata. A worker's sink that has no file yet creates one only if `create_file`. */
void kp_write_metadata(kp_thread *thread, kp_text key, kp_text value, bool create_file);

/* Saves a file's bytes in the sinks whose bits are set. `type` is a KP_ATTACHMENT_*. */
void kp_attach(kp_thread *thread, uint32_t sinks, uint8_t type, uint32_t label, kp_text name,
               kp_text bytes, int64_t time_ns);

/* Returns a STACK label for the calls in compiled code that led to the calling function, and saves
 * their objects in the trace. `frame` is that function's frame address. Returns 0 if the sampler
 * is off, or does not know the caller. */
uint32_t kp_compiled_callers(kp_thread *thread, const void *frame);

/* For native code. Each of these writes records, and queues their events for listeners. */

/* Ends the track's innermost span. */
void kp_native_end(kp_thread *thread, kp_track *track, uint8_t flags);
/* Ends the innermost span with this owner, and first any spans that are open inside it. */
void kp_native_close(kp_thread *thread, uint64_t owner);
/* Emits a record that is not part of a span. */
void kp_native_emit(kp_thread *thread, kp_record *record, uint8_t category);
void kp_native_mark(kp_thread *thread, uint32_t label);

/* In a forked child: discards the events that the parent had queued. */
void kp_queue_after_fork(void);
/* Unmaps the stream's chunk, and resets the stream. Its sink must be closed. */
void kp_stream_release(kp_stream *stream);
/* Releases a closed sink's streams in the calling thread and in finished threads. Other threads
 * may still be writing to theirs. */
void kp_threads_release(int index);

#endif

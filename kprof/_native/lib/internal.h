/* What libkprof's files share. Include it first. */
#ifndef KPROF_INTERNAL_H
#define KPROF_INTERNAL_H

#define _GNU_SOURCE
#include <pthread.h>

#include "clock.h"
#include "kprof.h"

/* One thread's run of chunks in one sink. It defines every label that it uses. */
typedef struct {
    kp_chunk_header *chunk;
    kp_slot *next, *end;
    uint64_t hash; /* of the slots before `next` */
    void *map;
    size_t map_size;
    uint64_t written;          /* bytes of all its chunks */
    uint64_t context, next_id; /* what a reader believes at `next` */
    uint32_t parent, since, number;
    uint8_t *defined; /* a bit for each label */
    uint32_t defined_size;
} kp_stream;

enum { KP_GUESS_BITS = 10 };

struct kp_thread {
    kp_clock clock;
    kp_track track;
    uint64_t next_id, id_limit, last_token, records;
    bool muted;
    kp_track *(*task_track)(void);
    /* While it works for a parallel loop: which, in what seat, and under which path in each sink. */
    bool in_loop;
    kp_track loop_track;
    uint64_t launch;
    uint32_t seat, parents[KP_MAX_SINKS];
    kp_stream streams[KP_MAX_SINKS];
    kp_thread *next_idle;
    /* The labels of its last few Kokkos spans, and by that, the label that came next before. */
    uint32_t history;
    const kp_label *guesses[1 << KP_GUESS_BITS];
};

extern _Thread_local kp_thread *kp_current KP_FAST_TLS;

static inline kp_thread *kp_current_thread(void) {
    return KP_UNLIKELY(!kp_current) ? kprof_thread() : kp_current;
}

/* The track on which native code nests. */
static inline kp_track *kp_native_track(kp_thread *thread) {
    if (thread->in_loop) return &thread->loop_track;
    kp_track *task = KP_UNLIKELY(thread->task_track) ? thread->task_track() : NULL;
    return task ? task : &thread->track;
}

static inline bool kp_listeners_can_hear(const kp_thread *thread) {
    return kp_watchers() & KP_WATCH_LISTENERS && !thread->muted;
}

/* Guards labels, sinks and idle threads. No event takes it, short of a new chunk or name. */
extern pthread_mutex_t kp_lock;
/* For each sink, the epoch at which it opened, or 0. */
extern _Atomic uint32_t kp_sink_since[KP_MAX_SINKS];

/* A block that is alive. */
typedef struct {
    uintptr_t address;
    uint64_t size;
    int64_t time_ns;
    uint32_t epoch, label : 31, heard : 1;
} kp_block;

/* NumPy's and numba's are forgotten when nobody watches them; Kokkos's never are. */
typedef enum { KP_ARRAY_BLOCKS, KP_KOKKOS_BLOCKS, KP_BLOCK_SOURCES } kp_source;

/* `replaced` gets the block that was at the address, or an address of 0. */
bool kp_alive_put(kp_source source, const kp_block *block, kp_block *replaced);
bool kp_alive_take(kp_source source, uintptr_t address, kp_block *block);
/* These two are for arrays. Returns whether there is such a block, and it had another label. */
bool kp_alive_rename(uintptr_t address, uint32_t label, kp_block *block);
void kp_alive_clear(void);
/* The time at which a block ends now, which is never before its start. */
int64_t kp_time_after(kp_thread *thread, const kp_block *block);

kp_text kp_text_clip(kp_text text, size_t limit);

/* Moves the stream to a new chunk with room for `slots`. After one failure, it always fails. */
bool kp_sink_grow(int index, kp_stream *stream, size_t slots, int64_t time_ns);
void kp_sink_drop(int index, uint32_t since, unsigned count, uint32_t cause);
bool kp_sink_has_file(int index);
void kp_sinks_after_fork(void);

void kp_write(kp_thread *thread, const kp_track *track, const kp_record *record);
/* Unless it is `urgent`, a note does not make a worker's file. */
void kp_meta(kp_thread *thread, kp_text key, kp_text value, bool urgent);

/* For native code: each writes a record, and queues its event for listeners. */
void kp_native_end(kp_thread *thread, kp_track *track, uint8_t flags);
/* Ends the owner's innermost span, and those inside it. */
void kp_native_close(kp_thread *thread, uint64_t owner);
void kp_native_emit(kp_thread *thread, kp_record *record, uint8_t category);
void kp_native_mark(kp_thread *thread, uint32_t label);

void kp_queue_after_fork(void);
void kp_stream_release(kp_stream *stream);
/* Unmaps a closed sink's chunks where no other thread can be writing. */
void kp_threads_release(int index);

#endif

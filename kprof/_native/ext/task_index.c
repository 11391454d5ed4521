/* Finding the track of a thread's running task without running Python code, which neither the
 * sampler nor an allocator may do.
 *
 * A task is recognised by a key in its thread's state. Each task of asyncio or trio has its own
 * contextvars context. A greenlet may have none, but it has its own stack of Python frames. The
 * index maps each key to the track that was last seen with it. */
#include "engine.h"

#include <pthread.h>

#include "sampler_module.h"
#include "task_index.h"

enum { BUCKET_BITS = 13, MAX_STEPS = 1024 };

/* Guards the index. No Python code runs while it is held, so a fork never finds it taken. The
 * sampler reads the index without it, as untrusted memory. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Track *_Atomic buckets[1 << BUCKET_BITS];
static _Atomic size_t indexed_count;

static Track *_Atomic *bucket_of(uintptr_t key) {
    return &buckets[key * KP_HASH_FACTOR >> (64 - BUCKET_BITS)];
}

/* Returns the link that points to the track with this key, or to NULL. The caller holds `lock`. */
static Track *_Atomic *link_to(uintptr_t key) {
    Track *_Atomic *link = bucket_of(key);
    while (*link && (*link)->key != key) link = &(*link)->next;
    return link;
}

/* Removes the track with this key, if there is one. The caller holds `lock`. */
static void remove_key(uintptr_t key) {
    Track *_Atomic *link = link_to(key);
    Track *track = *link;
    if (!track) return;
    *link = track->next;
    track->key = 0;
    indexed_count--;
}

/* Returns the address of the first chunk of the running greenlet's stack of frames, or 0. */
static uintptr_t stack_key(const PyThreadState *state) {
    const _PyStackChunk *chunk = state->datastack_chunk;
    while (chunk && chunk->previous) chunk = chunk->previous;
    return (uintptr_t)chunk;
}

void index_running_track(Track *track, const PyThreadState *state) {
    if (!track && !indexed_count) return;
    uintptr_t key = state->context ? (uintptr_t)state->context : stack_key(state);
    if (track && track->key == key) return;
    pthread_mutex_lock(&lock);
    remove_key(key);
    if (!track) {
        remove_key(stack_key(state)); /* the thread may have gained its context since */
    } else if (key) {
        remove_key(track->key);
        track->key = key;
        track->next = *bucket_of(key);
        *bucket_of(key) = track;
        indexed_count++;
    }
    pthread_mutex_unlock(&lock);
}

void unindex_track(Track *track) {
    pthread_mutex_lock(&lock);
    remove_key(track->key);
    pthread_mutex_unlock(&lock);
}

uint32_t indexed_track_id(const PyThreadState *state) {
    if (!indexed_count || caller_is_valid(&cached_caller, state)) return 0;
    pthread_mutex_lock(&lock);
    const Track *track = *link_to((uintptr_t)state->context);
    if (!track) track = *link_to(stack_key(state));
    uint32_t id = track ? track->track.id : 0;
    pthread_mutex_unlock(&lock);
    return id;
}

#if KP_CAN_SAMPLE_PYTHON

/* Returns the word at `address`, or 0 if it cannot be read. */
static uintptr_t read_word(kp_memory *memory, uintptr_t address) {
    uintptr_t word;
    return kprof_memory_read(memory, address, &word, sizeof word) ? word : 0;
}

/* Returns the address of the `kp_track` with this key, or 0. */
static uintptr_t read_track_with(kp_memory *memory, uintptr_t key) {
    uintptr_t track = key ? (uintptr_t)*bucket_of(key) : 0;
    for (int step = 0; track && step < MAX_STEPS; step++) {
        if (read_word(memory, track + offsetof(Track, key)) == key)
            return track + offsetof(Track, track);
        track = read_word(memory, track + offsetof(Track, next));
    }
    return 0;
}

uintptr_t read_indexed_track(kp_memory *memory, uintptr_t state) {
    if (!indexed_count) return 0;
    uintptr_t context = read_word(memory, state + offsetof(PyThreadState, context));
    uintptr_t track = read_track_with(memory, context);
    if (track) return track;
    uintptr_t chunk = 0;
    uintptr_t previous = read_word(memory, state + offsetof(PyThreadState, datastack_chunk));
    for (int step = 0; previous && step < MAX_STEPS; step++) {
        chunk = previous;
        previous = read_word(memory, chunk + offsetof(_PyStackChunk, previous));
    }
    return read_track_with(memory, chunk);
}

#endif

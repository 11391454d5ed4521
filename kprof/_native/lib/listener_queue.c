/* The queue of events for Python listeners. Native code queues its events because it must never
 * take the GIL: the thread that launched a parallel loop may hold the GIL while it waits for the
 * workers. */
#include "internal.h"

#include <stdlib.h>

/* The last entries are reserved for ends, so that a begin that was queued also gets its end.
 * Deallocations and sections' stops and destructions may use half of the reserve. */
enum { CAPACITY = 1 << 18, RESERVED_FOR_ENDS = 1 << 15 };

static kp_event *ring;  /* allocated at first use; `kprof_state.queued` is its length */
static uint32_t first;  /* the index of the oldest event */
static uint64_t missed; /* the native events that did not fit */

/* Adds what whole spans need to an event of the calling thread: where it happened. */
static void add_thread_and_launch(kp_event *event) {
    const kp_thread *thread = kp_current;
    if (!thread) return;
    event->thread = thread->track.id;
    if (event->track == thread->loop_track.id) event->launch = (uint32_t)thread->launch_serial;
}

bool kprof_enqueue(const kp_event *event) {
    uint32_t limit = event->kind == KP_END ? CAPACITY : CAPACITY - RESERVED_FOR_ENDS;
    if (event->kind == KP_DEALLOCATE || event->kind == KP_SECTION_STOP ||
        event->kind == KP_SECTION_DESTROY)
        limit += RESERVED_FOR_ENDS / 2;
    pthread_mutex_lock(&kp_lock);
    if (!ring) ring = malloc(CAPACITY * sizeof *ring);
    bool fits = ring && kprof_state.queued < limit;
    if (fits) {
        kp_event *entry = &ring[(first + kprof_state.queued++) % CAPACITY];
        *entry = *event;
        if (KP_UNLIKELY(kprof_state.edges_wanted)) add_thread_and_launch(entry);
    } else if (!event->name) { /* an event from Python is not lost: the caller delivers it */
        /* Losing the first event of a pair loses the second too. */
        missed += event->kind == KP_BEGIN || event->kind == KP_ALLOCATE ? 2 : 1;
    }
    pthread_mutex_unlock(&kp_lock);
    return fits;
}

bool kprof_dequeue(kp_event *event) {
    pthread_mutex_lock(&kp_lock);
    bool has_event = kprof_state.queued > 0;
    if (has_event) {
        *event = ring[first];
        /* An empty queue starts again at index 0, so that little of the ring is ever touched. */
        first = --kprof_state.queued ? (first + 1) % CAPACITY : 0;
    }
    pthread_mutex_unlock(&kp_lock);
    return has_event;
}

uint64_t kprof_take_missed(void) {
    pthread_mutex_lock(&kp_lock);
    uint64_t count = missed;
    missed = 0;
    pthread_mutex_unlock(&kp_lock);
    return count;
}

void kp_queue_after_fork(void) { missed = first = kprof_state.queued = 0; }

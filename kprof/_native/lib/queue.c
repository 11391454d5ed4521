/* Events that wait for Python listeners. Native code must never take the GIL to deliver one: its
 * launcher may hold the GIL while it waits for the workers. */
#include "internal.h"

#include <stdlib.h>

/* The last part is kept for ends, so that a begin which got in is not left without its own. */
enum { CAPACITY = 1 << 18, KEPT_FOR_ENDS = 1 << 15 };

static kp_event *ring;
static uint32_t first;
static uint64_t missed;

bool kprof_enqueue(const kp_event *event) {
    uint32_t room = event->kind == KP_END ? CAPACITY : CAPACITY - KEPT_FOR_ENDS;
    if (event->kind == KP_DEALLOCATE || event->kind == KP_SECTION_STOP ||
        event->kind == KP_SECTION_DESTROY)
        room += KEPT_FOR_ENDS / 2;
    pthread_mutex_lock(&kp_lock);
    if (!ring) ring = malloc(CAPACITY * sizeof *ring);
    bool fits = ring && kprof_state.queued < room;
    if (fits) ring[(first + kprof_state.queued++) % CAPACITY] = *event;
    else if (!event->name) missed += event->kind == KP_BEGIN || event->kind == KP_ALLOCATE ? 2 : 1;
    pthread_mutex_unlock(&kp_lock);
    return fits;
}

bool kprof_dequeue(kp_event *event) {
    pthread_mutex_lock(&kp_lock);
    bool any = kprof_state.queued > 0;
    if (any) {
        *event = ring[first];
        first = --kprof_state.queued ? (first + 1) % CAPACITY : 0;
    }
    pthread_mutex_unlock(&kp_lock);
    return any;
}

uint64_t kprof_take_missed(void) {
    pthread_mutex_lock(&kp_lock);
    uint64_t count = missed;
    missed = 0;
    pthread_mutex_unlock(&kp_lock);
    return count;
}

void kp_queue_after_fork(void) { missed = first = kprof_state.queued = 0; }

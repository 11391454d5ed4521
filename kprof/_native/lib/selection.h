/* Choosing the names that a sink records: `--only` and `--exclude`. */
#ifndef KPROF_SELECTION_H
#define KPROF_SELECTION_H

#include "kprof.h"

/* By label id: a bit for each sink that is known to leave the label out. A sink decides when it is
 * first given a record with the label. */
extern _Atomic uint8_t kp_excluding_sinks[2 * KP_MAX_LABELS + 1];
/* A bit for each sink that has any patterns, or has been paused from outside at any time. */
extern _Atomic uint32_t kp_filtering_sinks;

/* Gives a sink its patterns, before it is published. Each list has a pattern on each line, and may
 * be NULL. Returns false if memory ran out. The caller holds kp_lock, as for the next function. */
bool kp_selection_open(int index, const char *only, const char *exclude);
void kp_selection_close(int index);

/* The slow path of kp_sink_takes. */
bool kp_passes_filters(kp_thread *thread, int index, const kp_record *record);

/* Whether a sink takes a record: it does not exclude its name, and was not paused in its epoch. */
static inline bool kp_sink_takes(kp_thread *thread, int index, const kp_record *record) {
    uint32_t filtering = atomic_load_explicit(&kp_filtering_sinks, memory_order_acquire);
    return !KP_UNLIKELY(filtering >> index & 1) || kp_passes_filters(thread, index, record);
}

/* Whether a sink got the begin of an open span, which has this label and epoch. */
bool kp_sink_has_span(int index, uint32_t label, uint32_t epoch);

static inline unsigned kp_sinks_excluding(uint32_t label) {
    return atomic_load_explicit(&kp_excluding_sinks[label], memory_order_relaxed);
}

/* Whether every sink leaves the label out, and there is no listener either. */
static inline bool kp_nobody_wants(uint32_t label) {
    unsigned excluding = kp_sinks_excluding(label);
    return KP_UNLIKELY(excluding) && !(kp_watchers() & ~excluding);
}

#endif

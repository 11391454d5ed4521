/* Reading the counters that `COUNTERS` in kprof/tracefile/layout.py lists. A span reads each at its
 * begin and its end, and its end record carries the difference. kprof/core/pyengine/counters.py
 * does the same for the Python engine. */
#ifndef KPROF_COUNTERS_H
#define KPROF_COUNTERS_H

#include "internal.h"

/* Returns the calling thread's value of the counter with this tag, or -1 if it is not in use. */
static inline int64_t kp_read_counter(uint32_t tag) {
    switch (tag) {
    default: return -1;
    }
}

#if KP_COUNTER_COUNT
static const uint32_t kp_counter_tags[] = {KP_COUNTER_TAGS};

static inline void kp_counters_begin(kp_frame *frame) {
    for (int i = 0; i < KP_COUNTER_COUNT; i++) frame->counters[i] = kp_read_counter(kp_counter_tags[i]);
}

/* Adds to an end record the amounts counted since the frame's begin. */
static inline void kp_counters_end(kp_thread *thread, const kp_frame *frame, kp_record *record) {
    record->fields = thread->counter_fields;
    for (int i = 0; i < KP_COUNTER_COUNT; i++) {
        int64_t amount = kp_read_counter(kp_counter_tags[i]) - frame->counters[i];
        if (frame->counters[i] >= 0 && amount >= 0)
            thread->counter_fields[record->field_count++] = (kp_field){kp_counter_tags[i], (uint64_t)amount};
    }
}
#endif

#endif

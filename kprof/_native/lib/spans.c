/* Tracks, with their stacks of open spans, and the exported functions that begin and end spans. */
#include "hot.h"

#include <stdlib.h>

enum { IDS_PER_RANGE = 1024 };

/* Each thread reserves event ids in ranges. So threads seldom touch the shared counter, and a trace
 * need not store each id: the reader counts up from the start of the range. */
uint64_t kp_reserve_event_ids(kp_thread *thread) {
    static _Atomic uint64_t next_range = 1;
    thread->next_id = atomic_fetch_add(&next_range, IDS_PER_RANGE);
    thread->id_limit = thread->next_id + IDS_PER_RANGE;
    return thread->next_id++;
}

void kprof_track_init(kp_track *track) {
    static _Atomic uint32_t last_id;
    *track = (kp_track){.id = ++last_id};
}

void kprof_track_finish(kp_thread *thread, kp_track *track) {
    kp_record record;
    while (thread && track->depth) kprof_end(thread, track, KP_END_ABANDONED, &record);
    free(track->frames);
    *track = (kp_track){0};
}

/* Doubles the stack's capacity. Returns false at the depth limit, or if memory ran out. */
static bool grow_stack(kp_track *track) {
    uint32_t capacity = track->capacity ? track->capacity * 2 : 8;
    if (capacity > KP_MAX_DEPTH) return false;
    kp_frame *frames = realloc(track->frames, capacity * sizeof *frames);
    if (!frames) return false;
    track->frames = frames;
    track->capacity = capacity;
    return true;
}

bool kp_grow_stack_or_drop(kp_track *track, uint64_t owner) {
    if (grow_stack(track)) return true;
    if (owner) track->too_deep_spans++;
    else track->unrecorded_pushes++;
    /* Two events are lost: the begin and the end. */
    for (int index = 0; index < KP_MAX_SINKS && kp_live_epoch(); index++)
        if (kp_sink_since[index]) kp_sink_drop(index, kp_sink_since[index], 2, KP_LOSS_TOO_DEEP);
    return false;
}

bool kprof_begin(kp_thread *thread, kp_track *track, const kp_frame *frame, kp_record *record) {
    return kp_begin(thread, track, frame, record);
}

void kprof_end(kp_thread *thread, kp_track *track, uint8_t flags, kp_record *record) {
    kp_end(thread, track, flags, record);
}

void kprof_begin_plain(kp_thread *thread, kp_track *track, uint64_t owner, uint64_t callable_id,
                       uint32_t label, unsigned category_and_origin) {
    kp_frame frame = {.owner = owner, .callable_id = callable_id, .label = label};
    frame.category = (uint8_t)category_and_origin;
    frame.origin = (uint8_t)(category_and_origin >> 8);
    kp_begin(thread, track, &frame, &(kp_record){0});
}

void kprof_end_plain(kp_thread *thread, kp_track *track) {
    kp_record record;
    kp_end(thread, track, 0, &record);
}

void kprof_emit(kp_thread *thread, kp_track *track, kp_record *record) {
    record->time_ns = kp_clock_now(&thread->clock);
    if (record->label) kp_write(thread, track, record);
}

void kprof_set_paused(kp_thread *thread, bool paused) {
    if (atomic_exchange(&kprof_state.paused, paused) == paused) return;
    pthread_mutex_lock(&kp_lock);
    kp_pause_update();
    pthread_mutex_unlock(&kp_lock);
    kp_record record = {.kind = paused ? KP_PAUSE : KP_RESUME, .upto = UINT32_MAX};
    record.time_ns = kp_clock_now(&thread->clock);
    kp_write(thread, &thread->track, &record);
}

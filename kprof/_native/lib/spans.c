/* Each track's stack of open spans. */
#include "internal.h"

#include <stdlib.h>

enum { ID_BLOCK = 1024 };

/* Ids come in blocks, so threads share no counter and a reader can count them off. */
static inline uint64_t next_event_id(kp_thread *thread) {
    static _Atomic uint64_t next_block = 1;
    if (KP_UNLIKELY(thread->next_id == thread->id_limit)) {
        thread->next_id = atomic_fetch_add(&next_block, ID_BLOCK);
        thread->id_limit = thread->next_id + ID_BLOCK;
    }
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

static bool deepen(kp_track *track) {
    uint32_t capacity = track->capacity ? track->capacity * 2 : 8;
    if (capacity > KP_MAX_DEPTH) return false;
    kp_frame *frames = realloc(track->frames, capacity * sizeof *frames);
    if (!frames) return false;
    track->frames = frames;
    track->capacity = capacity;
    return true;
}

static void drop_span(kp_track *track, const kp_frame *frame) {
    if (frame->owner) track->overflow++;
    else track->silent++;
    for (int index = 0; index < KP_MAX_SINKS && kp_live_epoch(); index++)
        if (kp_sink_since[index]) kp_sink_drop(index, kp_sink_since[index], 2, KP_LOSS_TOO_DEEP);
}

bool kprof_begin(kp_thread *thread, kp_track *track, const kp_frame *frame, kp_record *record) {
    if (KP_UNLIKELY(track->depth == track->capacity) && !deepen(track)) {
        drop_span(track, frame);
        return false;
    }
    bool numbered = frame->category >= KP_FOR && frame->category <= KP_FENCE;
    kp_frame *top = &track->frames[track->depth++];
    /* Field by field: a wide copy of what was just stored in narrow pieces stalls the processor. */
    top->owner = frame->owner;
    top->subject = frame->subject;
    top->label = frame->label;
    top->category = frame->category;
    top->origin = frame->origin;
    top->heard = frame->heard;
    top->silent_below = track->silent;
    track->silent = 0;
    record->upto = top->epoch = kp_live_epoch();
    record->event_id = top->event_id = numbered ? next_event_id(thread) : 0;
    record->kind = KP_BEGIN;
    record->flags = frame->origin | (frame->owner ? 0 : KP_BEGIN_PUSHED) |
                    (numbered ? KP_BEGIN_NUMBERED : 0);
    record->label = frame->label;
    record->after = 0;
    record->time_ns = kp_clock_now(&thread->clock);
    if (frame->label) kp_write(thread, track, record);
    return true;
}

void kprof_end(kp_thread *thread, kp_track *track, uint8_t flags, kp_record *record) {
    const kp_frame *top = &track->frames[--track->depth];
    track->silent = top->silent_below;
    *record = (kp_record){
        .kind = KP_END,
        .flags = flags,
        .label = top->label,
        .upto = top->epoch,
        .time_ns = kp_clock_now(&thread->clock),
        .event_id = top->event_id,
    };
    if (top->label) kp_write(thread, track, record);
}

void kprof_emit(kp_thread *thread, kp_track *track, kp_record *record) {
    record->time_ns = kp_clock_now(&thread->clock);
    if (record->label) kp_write(thread, track, record);
}

void kprof_set_paused(kp_thread *thread, bool paused) {
    if (atomic_exchange(&kprof_state.paused, paused) == paused) return;
    kp_record record = {.kind = paused ? KP_PAUSE : KP_RESUME, .upto = UINT32_MAX};
    record.time_ns = kp_clock_now(&thread->clock);
    kp_write(thread, &thread->track, &record);
}

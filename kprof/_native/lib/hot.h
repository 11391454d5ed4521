/* The path of an ordinary span, inline, so that its record stays in registers. */
#ifndef KPROF_HOT_H
#define KPROF_HOT_H

#include "internal.h"

#define KP_INLINE static inline __attribute__((always_inline))

/* The rare paths. The first returns false if a span is too deep for a frame. */
bool kp_deepen_or_drop(kp_track *track, uint64_t owner);
uint64_t kp_take_id_block(kp_thread *thread);

static inline uint64_t kp_head(unsigned kind, unsigned flags, size_t length, uint32_t ref) {
    return kind | (uint64_t)flags << KP_FLAGS_SHIFT | (uint64_t)length << KP_LENGTH_SHIFT |
           (uint64_t)ref << KP_REF_SHIFT;
}

static inline void kp_put(kp_stream *stream, uint64_t head, uint64_t value) {
    stream->hash = ((stream->hash + head) * KP_HASH_FACTOR + value) * KP_HASH_FACTOR;
    *stream->next++ = (kp_slot){head, value};
}

/* One store publishes a record: a reader, or a kill, finds all of it or none. */
static inline void kp_commit(kp_stream *stream) {
    uint64_t count = (uint64_t)(stream->next - (kp_slot *)(stream->chunk + 1));
    uint64_t word = (stream->hash & ~(uint64_t)KP_COUNT_MASK) | count;
    __atomic_store_n(&stream->chunk->commit, word, __ATOMIC_RELEASE);
}

static inline bool kp_is_defined(const kp_stream *stream, uint32_t label) {
    return label / 8 < stream->defined_size && stream->defined[label / 8] >> label % 8 & 1;
}

static inline uint64_t kp_context(const kp_thread *thread, const kp_track *track) {
    return track->id | (uint64_t)thread->track.id << 32;
}

/* What `kp_write` does, when there is one sink and its stream needs nothing but this slot. */
KP_INLINE void kp_write_span(kp_thread *thread, const kp_track *track, const kp_record *record) {
    kp_stream *stream = &thread->streams[0];
    uint32_t since = atomic_load_explicit(&kp_sink_since[0], memory_order_acquire);
    uint32_t parent = track == &thread->loop_track ? thread->parents[0] : 0;
    bool numbered = record->kind == KP_BEGIN && record->flags & KP_BEGIN_NUMBERED;
    if (KP_UNLIKELY((kp_watchers() & KP_WATCH_SINKS) != 1 || record->field_count ||
                    stream->since != since || since > record->upto ||
                    stream->next == stream->end || stream->parent != parent ||
                    stream->context != kp_context(thread, track) ||
                    !kp_is_defined(stream, record->label) ||
                    (numbered && stream->next_id != record->event_id))) {
        kp_record copy = *record; /* so that only this path needs it in memory */
        kp_write(thread, track, &copy);
        return;
    }
    thread->records++;
    stream->next_id += numbered;
    kp_put(stream, kp_head(record->kind, record->flags, 1, record->label), (uint64_t)record->time_ns);
    kp_commit(stream);
}

KP_INLINE bool kp_begin(kp_thread *thread, kp_track *track, const kp_frame *frame,
                        kp_record *record) {
    if (KP_UNLIKELY(track->depth == track->capacity) && !kp_deepen_or_drop(track, frame->owner))
        return false;
    bool numbered = frame->category >= KP_FOR && frame->category <= KP_FENCE;
    uint64_t event_id = 0;
    if (numbered)
        event_id = thread->next_id == thread->id_limit ? kp_take_id_block(thread) : thread->next_id++;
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
    record->event_id = top->event_id = event_id;
    record->kind = KP_BEGIN;
    record->flags = frame->origin | (frame->owner ? 0 : KP_BEGIN_PUSHED) |
                    (numbered ? KP_BEGIN_NUMBERED : 0);
    record->label = frame->label;
    record->after = 0;
    record->time_ns = kp_clock_now(&thread->clock);
    if (frame->label) kp_write_span(thread, track, record);
    return true;
}

KP_INLINE void kp_end(kp_thread *thread, kp_track *track, uint8_t flags, kp_record *record) {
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
    if (top->label) kp_write_span(thread, track, record);
}

/* Queues a native event for listeners. Returns whether it got in. */
KP_INLINE bool kp_tell(const kp_track *track, const kp_record *record, uint8_t category) {
    kp_event event = kp_event_of(record, track, category);
    return record->upto && kprof_enqueue(&event);
}

KP_INLINE bool kp_native_begin(kp_thread *thread, kp_track *track, kp_frame *frame,
                               kp_record *record) {
    frame->origin = KP_BEGIN_NATIVE;
    if (!frame->label || !kp_begin(thread, track, frame, record)) return false;
    if (kp_listeners_can_hear(thread))
        track->frames[track->depth - 1].heard = kp_tell(track, record, frame->category);
    return true;
}

#endif

/* The hot path: beginning and ending a span. It is inline, so that the record stays in
 * registers. */
#ifndef KPROF_HOT_H
#define KPROF_HOT_H

#include "internal.h"

#include "counters.h"
#include "pause.h"
#include "selection.h"

#define KP_INLINE static inline __attribute__((always_inline))

/* Makes room in a full stack of frames. If it cannot, it counts the span as dropped, and returns
 * false. */
bool kp_grow_stack_or_drop(kp_track *track, uint64_t owner);
/* Reserves a new range of event ids for the thread, and returns the first. */
uint64_t kp_reserve_event_ids(kp_thread *thread);

/* Returns a slot's first word. `length` is the record's, in slots. `ref` is usually a label. */
static inline uint64_t kp_slot_head(unsigned kind, unsigned flags, size_t length, uint32_t ref) {
    return kind | (uint64_t)flags << KP_FLAGS_SHIFT | (uint64_t)length << KP_LENGTH_SHIFT |
           (uint64_t)ref << KP_REF_SHIFT;
}

/* Appends a slot, and adds it to the chunk's hash. The caller has made room for it. */
static inline void kp_append_slot(kp_stream *stream, uint64_t head, uint64_t value) {
    stream->hash = ((stream->hash + head) * KP_HASH_FACTOR + value) * KP_HASH_FACTOR;
    *stream->next++ = (kp_slot){head, value};
}

/* Publishes the slots that have been appended. It is a single store, so a reader sees each record
 * whole or not at all, even if the process is killed. */
static inline void kp_commit(kp_stream *stream) {
    uint64_t count = (uint64_t)(stream->next - (kp_slot *)(stream->chunk + 1));
    uint64_t word = (stream->hash & ~(uint64_t)KP_COUNT_MASK) | count;
    __atomic_store_n(&stream->chunk->commit, word, __ATOMIC_RELEASE);
}

/* Whether the stream has written this label's definition. */
static inline bool kp_is_defined(const kp_stream *stream, uint32_t label) {
    return label / 8 < stream->defined_size && stream->defined[label / 8] >> label % 8 & 1;
}

/* Returns the value of the CONTEXT record for a track that runs on this thread. */
static inline uint64_t kp_context(const kp_thread *thread, const kp_track *track) {
    return track->id | (uint64_t)thread->track.id << 32;
}

/* Writes a span's begin or end. It handles the usual case itself: only sink 0 is open, and the
 * record needs one slot and nothing before it. Every other case goes to `kp_write`. */
KP_INLINE void kp_write_span(kp_thread *thread, const kp_track *track, const kp_record *record) {
    kp_stream *stream = &thread->streams[0];
    uint32_t since = atomic_load_explicit(&kp_sink_since[0], memory_order_acquire);
    uint32_t only_since = atomic_load_explicit(&kp_only_sink_since, memory_order_acquire);
    uint32_t parent = track == &thread->loop_track ? thread->parents[0] : 0;
    bool numbered = record->kind == KP_BEGIN && record->flags & KP_BEGIN_NUMBERED;
    if (KP_UNLIKELY(only_since > record->upto || record->field_count || stream->since != since ||
                    stream->next == stream->end || stream->parent != parent ||
                    stream->context != kp_context(thread, track) ||
                    !kp_is_defined(stream, record->label) ||
                    (numbered && stream->next_id != record->event_id))) {
        kp_record copy = *record; /* a copy, so that only this path keeps a record in memory */
        kp_write(thread, track, &copy);
        return;
    }
    thread->record_count++;
    stream->next_id += numbered; /* 1 if the span used an event id, and without a branch */
    kp_append_slot(stream, kp_slot_head(record->kind, record->flags, 1, record->label),
                   (uint64_t)record->time_ns);
    kp_commit(stream);
}

/* The body of kprof_begin. */
KP_INLINE bool kp_begin(kp_thread *thread, kp_track *track, const kp_frame *frame,
                        kp_record *record) {
    if (KP_UNLIKELY(track->depth == track->capacity) && !kp_grow_stack_or_drop(track, frame->owner))
        return false;
    bool numbered = frame->category >= KP_FOR && frame->category <= KP_FENCE;
    uint64_t event_id = 0;
    if (numbered) {
        bool out_of_ids = thread->next_id == thread->id_limit;
        event_id = out_of_ids ? kp_reserve_event_ids(thread) : thread->next_id++;
    }
    kp_frame *top = &track->frames[track->depth];
    /* Copied member by member: the caller has just stored these separately, and one wide load of
     * them would stall the processor. */
    top->owner = frame->owner;
    top->callable_id = frame->callable_id;
    top->label = frame->label;
    top->category = frame->category;
    top->origin = frame->origin;
    top->delivered = frame->delivered;
    top->unrecorded_pushes_below = track->unrecorded_pushes;
    track->unrecorded_pushes = 0;
    record->event_id = top->event_id = event_id;
    if (kp_nobody_wants(frame->label)) { /* it needs only a frame, for its end to find */
        record->upto = top->epoch = 0;
        atomic_signal_fence(memory_order_release);
        track->depth++;
        return true;
    }
    record->upto = top->epoch = kp_live_epoch();
    atomic_signal_fence(memory_order_release); /* the sampler must not see a half-filled frame */
    track->depth++;
    record->kind = KP_BEGIN;
    record->flags = frame->origin | (frame->owner ? 0 : KP_BEGIN_PUSHED) |
                    (numbered ? KP_BEGIN_NUMBERED : 0);
    record->label = frame->label;
    record->after = 0;
    record->time_ns = kp_clock_now(&thread->clock);
    if (frame->label) kp_write_span(thread, track, record);
#if KP_COUNTER_COUNT
    kp_counters_begin(top);
#endif
    return true;
}

/* The body of kprof_end. */
KP_INLINE void kp_end(kp_thread *thread, kp_track *track, uint8_t flags, kp_record *record) {
    const kp_frame *top = &track->frames[--track->depth];
    track->unrecorded_pushes = top->unrecorded_pushes_below;
    if (KP_UNLIKELY(!top->epoch)) { /* nobody got its begin */
        *record = (kp_record){.kind = KP_END};
        return;
    }
    *record = (kp_record){
        .kind = KP_END,
        .flags = flags,
        .label = top->label,
        .upto = top->epoch,
        .time_ns = kp_clock_now(&thread->clock),
        .event_id = top->event_id,
    };
#if KP_COUNTER_COUNT
    /* An abandoned span may be ended by another thread, whose counters are unrelated. */
    if (!(flags & KP_END_ABANDONED)) kp_counters_end(thread, top, record);
#endif
    if (top->label) kp_write_span(thread, track, record);
}

/* Queues a record's event for listeners. Returns false during a pause, or if the queue is full. */
KP_INLINE bool kp_queue_event(const kp_track *track, const kp_record *record, uint8_t category) {
    kp_event event = kp_event_of(record, track, category);
    return record->upto && kprof_enqueue(&event);
}

/* Begins a span for native code, and queues its event for listeners. Returns false if the span got
 * no frame, because it has no label or the stack is full. */
KP_INLINE bool kp_native_begin(kp_thread *thread, kp_track *track, kp_frame *frame,
                               kp_record *record) {
    frame->origin = KP_BEGIN_NATIVE;
    if (!frame->label || !kp_begin(thread, track, frame, record)) return false;
    if (kp_should_deliver(thread))
        track->frames[track->depth - 1].delivered = kp_queue_event(track, record, frame->category);
    return true;
}

#endif

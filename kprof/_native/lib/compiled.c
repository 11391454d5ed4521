/* Spans and marks from compiled code, which the Kokkos tool also uses. None of it needs the GIL. */
#include "hot.h"

#include "compiled.h"

enum { MAX_RUNTIME_NAME = 1024 }; /* code points in a name that is computed at run time */

/* Interns a site's label. The id is cached in the site, unless the name is computed at run time. */
static __attribute__((noinline)) uint32_t intern_site(KP_SITE_ARGUMENTS) {
    char buffer[4 * MAX_RUNTIME_NAME];
    kp_text name = {site->text, site->name_size};
    kp_text file = {site->text + name.size, site->file_size};
    if (width) name = (kp_text){buffer, 0};
    for (int64_t i = 0; width && i < length && i < MAX_RUNTIME_NAME; i++) {
        uint32_t code_point = width == 1   ? ((const uint8_t *)chars)[i]
                         : width == 2 ? ((const uint16_t *)chars)[i]
                                      : ((const uint32_t *)chars)[i];
        name.size += kprof_put_utf8(buffer + name.size, code_point);
    }
    uint32_t label = kprof_label((uint8_t)site->category, site->dev_id, name, file, site->line);
    if (!width) atomic_store_explicit(&site->label, label, memory_order_release);
    return label;
}

static inline uint32_t label_of(KP_SITE_ARGUMENTS) {
    uint32_t label = atomic_load_explicit(&site->label, memory_order_acquire);
    return KP_UNLIKELY(!label) ? intern_site(site, chars, length, width) : label;
}

void kp_native_end(kp_thread *thread, kp_track *track, uint8_t flags) {
    const kp_frame *top = &track->frames[track->depth - 1];
    kp_record record;
    kp_end(thread, track, flags, &record);
    if (top->delivered && kp_should_deliver(thread)) kp_queue_event(track, &record, top->category);
}

/* Returns the owner for a new span. The top bit keeps it distinct from those of Python's spans. */
static inline uint64_t next_token(kp_thread *thread) {
    return ++thread->last_token | UINT64_C(1) << 63;
}

/* kprof_v1_begin, for every case but the usual one. */
static __attribute__((noinline)) uint64_t begin_any(KP_SITE_ARGUMENTS, int64_t bytes,
                                                    int64_t flops) {
    kp_thread *thread = kp_current_thread();
    if (!thread) return 0;
    kp_field fields[2];
    kp_record record = {.fields = fields};
    if (bytes >= 0) fields[record.field_count++] = (kp_field){KP_FIELD_BYTES, (uint64_t)bytes};
    if (flops >= 0) fields[record.field_count++] = (kp_field){KP_FIELD_FLOPS, (uint64_t)flops};
    kp_frame frame = {.owner = next_token(thread)};
    frame.category = (uint8_t)site->category;
    frame.label = label_of(site, chars, length, width);
    kp_track *track = kp_native_track(thread);
    if (kp_native_begin(thread, track, &frame, &record)) return frame.owner;
    /* The stack was full. The token 0 is never ended, so the span need not be counted. */
    if (frame.label) track->too_deep_spans--;
    return 0;
}

/* Usually a span has no fields, no task and no listener, and then its record stays in registers. */
uint64_t kprof_v1_begin(KP_SITE_ARGUMENTS, int64_t bytes, int64_t flops) {
    kp_thread *thread = kp_current;
    uint32_t label = atomic_load_explicit(&site->label, memory_order_acquire);
    if (KP_UNLIKELY(!thread || !label || bytes >= 0 || flops >= 0 || thread->task_track ||
                    kp_watchers() & KP_WATCH_LISTENERS))
        return begin_any(site, chars, length, width, bytes, flops);
    kp_track *track = kp_native_track(thread);
    if (KP_UNLIKELY(track->depth == track->capacity))
        return begin_any(site, chars, length, width, bytes, flops);
    kp_frame frame = {
        .owner = next_token(thread), .label = label, .category = (uint8_t)site->category,
        .origin = KP_BEGIN_NATIVE,
    };
    kp_begin(thread, track, &frame, &(kp_record){0});
    return frame.owner;
}

/* Ends the track's innermost span with this token, after forcing the end of any spans inside it.
 * Returns false if the track has no such span. */
static inline bool close_on_track(kp_thread *thread, kp_track *track, uint64_t token) {
    uint32_t depth = track->depth;
    while (depth && track->frames[depth - 1].owner != token) depth--;
    while (depth && track->depth >= depth)
        kp_native_end(thread, track, track->depth > depth ? KP_END_FORCED : 0);
    return depth;
}

void kp_native_close(kp_thread *thread, uint64_t token) {
    /* The span may have begun on the thread's track although it runs in a task: the task
     * becomes known only when Python code, such as an objmode block, emits an event. */
    if (!close_on_track(thread, kp_native_track(thread), token))
        close_on_track(thread, &thread->track, token);
}

void kprof_v1_end(uint64_t token) {
    kp_thread *thread = kp_current;
    kp_track *track = thread && !thread->task_track ? kp_native_track(thread) : NULL;
    const kp_frame *top = track && track->depth ? &track->frames[track->depth - 1] : NULL;
    if (KP_UNLIKELY(!top || top->owner != token || top->delivered))
        kp_native_close(kp_current_thread(), token);
    else
        kp_end(thread, track, 0, &(kp_record){0});
}

uint64_t kprof_v1_push(KP_SITE_ARGUMENTS) {
    kp_thread *thread = kp_current_thread();
    if (!thread) return 0;
    kp_track *track = kp_native_track(thread);
    kp_frame frame = {.category = KP_REGION};
    kp_record record = {0};
    if (kp_watchers()) frame.label = label_of(site, chars, length, width);
    if (!frame.label) track->unrecorded_pushes++;
    return kp_native_begin(thread, track, &frame, &record) ? track->depth : 0;
}

void kprof_v1_unwind(uint64_t token) {
    kp_thread *thread = kp_current_thread();
    kp_track *track = kp_native_track(thread);
    while (track->depth >= token && track->frames[track->depth - 1].origin == KP_BEGIN_NATIVE)
        kp_native_end(thread, track, 0);
}

void kprof_v1_pop(KP_SITE_ARGUMENTS) {
    kp_thread *thread = kp_current_thread();
    if (!thread) return;
    kp_track *track = kp_native_track(thread);
    if (track->unrecorded_pushes) {
        track->unrecorded_pushes--;
    } else if (track->depth && !track->frames[track->depth - 1].owner) {
        kp_native_end(thread, track, 0);
    } else if (!kprof_pop_below_nvtx(thread, track) && kp_watchers()) {
        kp_record record = {.kind = KP_STRAY_POP, .label = label_of(site, chars, length, width)};
        record.upto = kp_live_epoch();
        kprof_emit(thread, track, &record);
    }
}

void kp_native_emit(kp_thread *thread, kp_record *record, uint8_t category) {
    kp_track *track = kp_native_track(thread);
    kprof_emit(thread, track, record);
    if (record->label && kp_should_deliver(thread)) kp_queue_event(track, record, category);
}

void kp_native_mark(kp_thread *thread, uint32_t label) {
    kp_record record = {.kind = KP_MARK, .flags = KP_BEGIN_NATIVE, .label = label};
    record.upto = kp_live_epoch();
    kp_native_emit(thread, &record, KP_INSTANT);
}

void kprof_v1_mark(KP_SITE_ARGUMENTS) {
    kp_thread *thread = kp_current_thread();
    if (thread) kp_native_mark(thread, label_of(site, chars, length, width));
}

/* Annotations in compiled code. Nothing here needs the GIL. */
#include "hot.h"

#include "compiled.h"

enum { LONGEST_RUNTIME_NAME = 1024 };

static size_t put_utf8(char *out, uint32_t point) {
    static const uint8_t leads[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t size = point < 0x80 ? 1 : point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i > 0; i--, point >>= 6) out[i] = (char)(0x80 | (point & 0x3F));
    out[0] = (char)(leads[size] | point);
    return size;
}

static __attribute__((noinline)) uint32_t find_label(KP_SITE_ARGUMENTS) {
    char buffer[4 * LONGEST_RUNTIME_NAME];
    kp_text name = {site->text, site->name_size}, file = {site->text + name.size, site->file_size};
    if (width) name = (kp_text){buffer, 0};
    for (int64_t i = 0; width && i < length && i < LONGEST_RUNTIME_NAME; i++) {
        uint32_t point = width == 1   ? ((const uint8_t *)chars)[i]
                         : width == 2 ? ((const uint16_t *)chars)[i]
                                      : ((const uint32_t *)chars)[i];
        name.size += put_utf8(buffer + name.size, point);
    }
    uint32_t label = kprof_label((uint8_t)site->category, site->dev_id, name, file, site->line);
    if (!width) atomic_store_explicit(&site->label, label, memory_order_release);
    return label;
}

static inline uint32_t label_of(KP_SITE_ARGUMENTS) {
    uint32_t label = atomic_load_explicit(&site->label, memory_order_acquire);
    return KP_UNLIKELY(!label) ? find_label(site, chars, length, width) : label;
}

void kp_native_end(kp_thread *thread, kp_track *track, uint8_t flags) {
    const kp_frame *top = &track->frames[track->depth - 1];
    kp_record record;
    kp_end(thread, track, flags, &record);
    if (top->heard && kp_listeners_can_hear(thread)) kp_tell(track, &record, top->category);
}

uint64_t kprof_v1_begin(KP_SITE_ARGUMENTS, int64_t bytes, int64_t flops) {
    kp_thread *thread = kp_current_thread();
    if (!thread) return 0;
    kp_field fields[2];
    kp_record record = {.fields = fields};
    if (bytes >= 0) fields[record.field_count++] = (kp_field){KP_FIELD_BYTES, (uint64_t)bytes};
    if (flops >= 0) fields[record.field_count++] = (kp_field){KP_FIELD_FLOPS, (uint64_t)flops};
    /* The top bit keeps these owners apart from Python's. */
    kp_frame frame = {.owner = ++thread->last_token | UINT64_C(1) << 63};
    frame.category = (uint8_t)site->category;
    frame.label = label_of(site, chars, length, width);
    kp_track *track = kp_native_track(thread);
    if (kp_native_begin(thread, track, &frame, &record)) return frame.owner;
    if (frame.label) track->overflow--; /* a token of 0 already says that there is no frame */
    return 0;
}

static inline bool end_on(kp_thread *thread, kp_track *track, uint64_t token) {
    uint32_t depth = track->depth;
    while (depth && track->frames[depth - 1].owner != token) depth--;
    while (depth && track->depth >= depth)
        kp_native_end(thread, track, track->depth > depth ? KP_END_FORCED : 0);
    return depth;
}

void kp_native_close(kp_thread *thread, uint64_t token) {
    /* An objmode block inside the span may have revealed that it runs in a task. */
    if (!end_on(thread, kp_native_track(thread), token)) end_on(thread, &thread->track, token);
}

void kprof_v1_end(uint64_t token) { kp_native_close(kp_current_thread(), token); }

uint64_t kprof_v1_push(KP_SITE_ARGUMENTS) {
    kp_thread *thread = kp_current_thread();
    if (!thread) return 0;
    kp_track *track = kp_native_track(thread);
    kp_frame frame = {.category = KP_REGION};
    kp_record record = {0};
    if (kp_watchers()) frame.label = label_of(site, chars, length, width);
    if (!frame.label) track->silent++;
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
    if (track->silent) {
        track->silent--;
    } else if (track->depth && !track->frames[track->depth - 1].owner) {
        kp_native_end(thread, track, 0);
    } else if (kp_watchers()) {
        kp_record record = {.kind = KP_STRAY_POP, .label = label_of(site, chars, length, width)};
        record.upto = kp_live_epoch();
        kprof_emit(thread, track, &record);
    }
}

void kp_native_emit(kp_thread *thread, kp_record *record, uint8_t category) {
    kp_track *track = kp_native_track(thread);
    kprof_emit(thread, track, record);
    if (record->label && kp_listeners_can_hear(thread)) kp_tell(track, record, category);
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

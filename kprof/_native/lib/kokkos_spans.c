/* Kokkos's kernels, fences, regions and marks. The next tool's time stays outside each span. */
#include "kokkos.h"

enum { RECENT_BITS = 12 };

/* Labels never change or move, so all threads can share these. Each name has two places. */
static const kp_label *_Atomic recent[1 << RECENT_BITS];

static inline uint64_t word_at(const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Of every byte, as templates' names may differ anywhere; and with no multiplication in the loop. */
KP_INLINE uint64_t quick_hash(kp_text text) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    uint64_t hash = text.size;
    if (text.size < 8) {
        for (size_t i = 0; i < text.size; i++) hash = hash << 8 | bytes[i];
        return hash;
    }
    for (size_t at = 0; at + 8 < text.size; at += 8)
        hash = (hash << 7 | hash >> 57) + word_at(text.bytes + at);
    return (hash << 7 | hash >> 57) + word_at(text.bytes + text.size - 8);
}

static inline bool same(kp_text a, kp_text b) {
    return a.size == b.size && (!a.size || memcmp(a.bytes, b.bytes, a.size) == 0);
}

static __attribute__((noinline)) uint32_t remember(size_t place, uint8_t category, uint32_t dev_id,
                                                   kp_text name, kp_text file) {
    uint32_t id = kprof_label(category, dev_id, name, file, 0);
    if (id) recent[place ^ 1] = atomic_exchange(&recent[place], kprof_label_get(id));
    return id;
}

KP_INLINE uint32_t label_of(uint8_t category, uint32_t dev_id, kp_text name, kp_text file) {
    uint64_t hash = quick_hash(name) + quick_hash(file) + ((uint64_t)dev_id << 8 | category);
    size_t place = (hash ^ hash >> 32) * KP_HASH_FACTOR >> (64 - RECENT_BITS);
    for (size_t way = 0; way < 2; way++) {
        const kp_label *label = atomic_load_explicit(&recent[place ^ way], memory_order_acquire);
        if (label && label->category == category && label->dev_id == dev_id &&
            same(name, label->name) && same(file, label->file))
            return label->id;
    }
    return remember(place, category, dev_id, name, file);
}

uint32_t kp_recent_label(uint8_t category, uint32_t dev_id, kp_text name, kp_text file) {
    return label_of(category, dev_id, name, file);
}

/* Kokkos keeps one id for a kernel. If the next tool has set it, the span is found again by that. */
static void begin(const char *name, uint32_t dev_id, uint64_t *id, uint8_t category, bool has_id) {
    if (!has_id) *id = 0;
    kp_thread *thread = kp_watched_thread();
    if (!thread) return;
    kp_frame frame = {.owner = kp_kokkos_owner(category, 0), .category = category};
    frame.label = label_of(category, dev_id, kp_text_of(name), KP_NO_TEXT);
    kp_track *track = kp_native_track(thread);
    kp_record record = {0};
    if (KP_UNLIKELY(!kp_native_begin(thread, track, &frame, &record))) {
        if (frame.label) track->overflow--; /* its end will find no frame, which is enough */
        return;
    }
    if (!has_id) *id = record.event_id;
    track->frames[track->depth - 1].owner = kp_kokkos_owner(category, *id);
}

static void end(uint64_t id, uint8_t category) {
    if (kp_current && !kp_in_next_tool) kp_native_close(kp_current, kp_kokkos_owner(category, id));
}

#define KERNEL(pattern, category)                                                   \
    void kokkosp_begin_##pattern(const char *name, uint32_t dev_id, uint64_t *id) { \
        KP_PASS_ON(begin_##pattern, (name, dev_id, id));                            \
        begin(name, dev_id, id, category, kp_next_tool.begin_##pattern);            \
    }                                                                               \
    void kokkosp_end_##pattern(uint64_t id) {                                       \
        end(id, category);                                                          \
        KP_PASS_ON(end_##pattern, (id));                                            \
    }

KERNEL(parallel_for, KP_FOR)
KERNEL(parallel_reduce, KP_REDUCE)
KERNEL(parallel_scan, KP_SCAN)
KERNEL(fence, KP_FENCE)

void kokkosp_push_profile_region(const char *name) {
    KP_PASS_ON(push_profile_region, (name));
    kp_thread *thread = kp_in_next_tool ? NULL : kp_current_thread();
    if (!thread) return;
    kp_track *track = kp_native_track(thread);
    kp_frame frame = {.category = KP_REGION};
    kp_record record = {0};
    if (kp_watchers()) frame.label = label_of(KP_REGION, 0, kp_text_of(name), KP_NO_TEXT);
    if (!frame.label) track->silent++;
    kp_native_begin(thread, track, &frame, &record);
}

void kokkosp_pop_profile_region(void) {
    static kp_site nowhere;
    if (!kp_in_next_tool) kprof_v1_pop(&nowhere, NULL, 0, 0);
    KP_PASS_ON(pop_profile_region, ());
}

/* Two marks steer the recording, for programs that cannot call kprof.pause(). */
void kokkosp_profile_event(const char *name) {
    KP_PASS_ON(profile_event, (name));
    kp_thread *thread = kp_watched_thread();
    if (!thread) return;
    kp_text text = kp_text_of(name);
    bool pause = same(text, kp_text_of("kprof.pause"));
    if (pause || same(text, kp_text_of("kprof.resume"))) kprof_set_paused(thread, pause);
    else kp_native_mark(thread, kp_recent_label(KP_INSTANT, 0, text, KP_NO_TEXT));
}

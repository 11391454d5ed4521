/* Kokkos's kernels, fences, regions and marks. The next tool is called before a span begins and
 * after it ends, so that its time is not counted in the span. */
#include "kokkos.h"

/* Returns a span's label, or 0 if memory ran out. Programs repeat the same sequence of kernels, so
 * the last few labels predict the next one. Checking a prediction reads a long name once, while a
 * lookup reads it three times. */
KP_INLINE uint32_t span_label(kp_thread *thread, uint8_t category, uint32_t dev_id,
                              const char *name) {
    uint32_t index = thread->label_history * 0x9E3779B1u >> (32 - KP_PREDICTION_BITS);
    const kp_label **prediction = &thread->predicted_labels[index];
    const kp_label *label = *prediction;
    if (KP_UNLIKELY(!label || label->category != category || label->dev_id != dev_id || !name ||
                    strcmp(name, label->name.bytes)))
        label = *prediction = kp_cached_label(category, dev_id, kp_text_of(name), KP_NO_TEXT);
    if (KP_UNLIKELY(!label)) return 0;
    /* Each shift moves the oldest of four labels out of the history. */
    thread->label_history = (thread->label_history << 8) + label->id;
    return label->id;
}

/* Begins a kernel or a fence. Kokkos stores a single id for it, and passes that to the end. If the
 * next tool has set `*id` (`has_id`), that id identifies our span too. Otherwise this sets it. */
static void begin(const char *name, uint32_t dev_id, uint64_t *id, uint8_t category, bool has_id) {
    if (!has_id) *id = 0;
    kp_thread *thread = kp_recording_thread();
    if (!thread) return;
    kp_frame frame = {.owner = kp_kokkos_owner(category, 0), .category = category};
    frame.label = span_label(thread, category, dev_id, name);
    kp_track *track = kp_native_track(thread);
    kp_record record = {0};
    if (KP_UNLIKELY(!kp_native_begin(thread, track, &frame, &record))) {
        /* Undo the count: this span's end finds no frame, and is ignored. */
        if (frame.label) track->too_deep_spans--;
        return;
    }
    if (!has_id) *id = record.event_id;
    track->frames[track->depth - 1].owner = kp_kokkos_owner(category, *id);
}

static void end(uint64_t id, uint8_t category) {
    if (kp_current && !kp_in_next_tool) kp_native_close(kp_current, kp_kokkos_owner(category, id));
}

/* Defines the begin and end entry points for one kind of kernel. */
#define KERNEL(pattern, category)                                                   \
    void kokkosp_begin_##pattern(const char *name, uint32_t dev_id, uint64_t *id) { \
        KP_FORWARD(begin_##pattern, (name, dev_id, id));                            \
        begin(name, dev_id, id, category, kp_next_tool.begin_##pattern);            \
    }                                                                               \
    void kokkosp_end_##pattern(uint64_t id) {                                       \
        end(id, category);                                                          \
        KP_FORWARD(end_##pattern, (id));                                            \
    }

KERNEL(parallel_for, KP_FOR)
KERNEL(parallel_reduce, KP_REDUCE)
KERNEL(parallel_scan, KP_SCAN)
KERNEL(fence, KP_FENCE)

void kokkosp_push_profile_region(const char *name) {
    KP_FORWARD(push_profile_region, (name));
    kp_thread *thread = kp_in_next_tool ? NULL : kp_current_thread();
    if (!thread) return;
    kp_track *track = kp_native_track(thread);
    kp_frame frame = {.category = KP_REGION};
    kp_record record = {0};
    if (kp_watchers()) frame.label = span_label(thread, KP_REGION, 0, name);
    if (!frame.label) track->unrecorded_pushes++;
    kp_native_begin(thread, track, &frame, &record);
}

/* Kokkos never ends a kernel, fence or copy that throws an exception. This ends any that are still
 * open when the region around them is popped. */
static void end_abandoned(kp_thread *thread) {
    kp_track *track = kp_native_track(thread);
    uint32_t depth = track->depth;
    while (depth && kp_is_kokkos_owner(track->frames[depth - 1].owner)) depth--;
    if (track->unrecorded_pushes || !depth || track->frames[depth - 1].owner) return;
    while (track->depth > depth) kp_native_end(thread, track, KP_END_FORCED);
}

void kokkosp_pop_profile_region(void) {
    static kp_site no_site;
    if (kp_current && !kp_in_next_tool) end_abandoned(kp_current);
    if (!kp_in_next_tool) kprof_v1_pop(&no_site, NULL, 0, 0);
    KP_FORWARD(pop_profile_region, ());
}

/* Two special marks pause and resume the recording, for programs that cannot call kprof.pause(). */
void kokkosp_profile_event(const char *name) {
    KP_FORWARD(profile_event, (name));
    kp_thread *thread = kp_recording_thread();
    if (!thread) return;
    if (name && strcmp(name, "kprof.pause") == 0) kprof_set_paused(thread, true);
    else if (name && strcmp(name, "kprof.resume") == 0) kprof_set_paused(thread, false);
    else kp_native_mark(thread, kp_cached_label_id(KP_INSTANT, 0, kp_text_of(name), KP_NO_TEXT));
}

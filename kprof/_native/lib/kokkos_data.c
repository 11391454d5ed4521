/* Kokkos's allocations, copies and DualViews.
 *
 * Addresses are kept as Kokkos gives them. A View's allocation starts at a header, and its copies
 * at the data after it. That header has 128 bytes, or 256 in a build for AMD's GPUs, and a raw
 * allocation has none. So nothing here ties a copy to a block by its address. */
#include "kokkos.h"

static kp_text name_of(const kp_space *space) {
    return (kp_text){space->name, strnlen(space->name, sizeof space->name)};
}

static uint32_t block_label(const char *name, kp_text space) {
    return kp_recent_label(KP_MEMORY, 0, kp_text_of(name), space);
}

/* Two spaces may use one address. */
static uintptr_t key_of(kp_text space, const void *address) {
    uint64_t salt = 1;
    for (size_t i = 0; i < space.size; i++) salt = (salt + (uint8_t)space.bytes[i]) * KP_HASH_FACTOR;
    return (uintptr_t)address ^ (uintptr_t)salt;
}

/* Returns whether listeners were told. */
static bool emit_block(kp_thread *thread, uint8_t kind, const kp_block *block, const void *address,
                       int64_t time_ns) {
    kp_field fields[] = {{KP_FIELD_ADDRESS, (uintptr_t)address}, {KP_FIELD_BYTES, block->size}};
    kp_record record = {
        .kind = kind, .label = block->label, .upto = block->epoch, .time_ns = time_ns,
        .event_id = (uintptr_t)address, .fields = fields, .field_count = 2,
    };
    kp_track *track = kp_native_track(thread);
    kp_write(thread, track, &record);
    kp_event event = kp_event_of(&record, track, KP_MEMORY);
    event.size = block->size;
    return block->heard && kprof_state.blocks_wanted && kprof_enqueue(&event);
}

void kokkosp_allocate_data(kp_space space, const char *name, const void *address, uint64_t size) {
    KP_PASS_ON(allocate_data, (space, name, address, size));
    kp_thread *thread = kp_watched_thread();
    uint32_t epoch = kp_live_epoch();
    if (!thread || !epoch) return;
    kp_block block = {.address = key_of(name_of(&space), address), .size = size, .epoch = epoch};
    block.label = block_label(name, name_of(&space));
    if (!block.label) return;
    block.heard = !thread->muted;
    block.time_ns = kp_clock_now(&thread->clock);
    block.heard = emit_block(thread, KP_ALLOCATE, &block, address, block.time_ns);
    kp_alive_put(KP_KOKKOS_BLOCKS, &block, &(kp_block){0});
}

/* Only those who saw a block's allocation hear of its end, and they do even during a pause. */
void kokkosp_deallocate_data(kp_space space, const char *name, const void *address, uint64_t size) {
    kp_block block;
    kp_thread *thread = kp_in_next_tool ? NULL : kp_current_thread();
    if (thread && kp_alive_take(KP_KOKKOS_BLOCKS, key_of(name_of(&space), address), &block))
        emit_block(thread, KP_DEALLOCATE, &block, address, kp_time_after(thread, &block));
    KP_PASS_ON(deallocate_data, (space, name, address, size));
}

/* Kokkos does not say where a copy runs. This is the device that owns a memory space, or 0. */
static uint32_t device_of(kp_text space) {
    static const char *const owners[] = {
        [2] = "Cuda", [3] = "HIP", [4] = "OpenMPTarget", [7] = "SYCL", [8] = "OpenACC",
    };
    for (uint32_t type = 0; type < sizeof owners / sizeof *owners; type++) {
        kp_text owner = kp_text_of(owners[type]);
        if (owner.size && owner.size <= space.size && !memcmp(space.bytes, owner.bytes, owner.size))
            return type;
    }
    return 0;
}

static uint32_t copy_label(const char *dst, const char *src, uint32_t device) {
    enum { LONGEST = 1024 };
    char name[2 * LONGEST + 4];
    const char *parts[] = {src, " -> ", dst};
    size_t size = 0;
    for (int i = 0; i < 3; i++) {
        kp_text part = kp_text_clip(kp_text_of(parts[i]), LONGEST);
        if (!part.size) part = kp_text_of("(unmanaged)");
        memcpy(name + size, part.bytes, part.size);
        size += part.size;
    }
    return kp_recent_label(KP_COPY, device << 24 | 1, (kp_text){name, size}, KP_NO_TEXT);
}

void kokkosp_begin_deep_copy(kp_space dst_space, const char *dst_name, const void *dst,
                             kp_space src_space, const char *src_name, const void *src,
                             uint64_t size) {
    KP_PASS_ON(begin_deep_copy, (dst_space, dst_name, dst, src_space, src_name, src, size));
    kp_thread *thread = kp_watched_thread();
    if (!thread) return;
    kp_text to = name_of(&dst_space), from = name_of(&src_space);
    if (src_name && strcmp(src_name, "Scalar") == 0) from = to; /* a fill crosses no bus */
    uint32_t dst_label = block_label(dst_name, to), src_label = block_label(src_name, from);
    kp_frame frame = {.owner = kp_kokkos_owner(KP_COPY, 0), .category = KP_COPY};
    frame.origin = KP_BEGIN_NATIVE;
    frame.label = copy_label(dst_name, src_name, device_of(device_of(to) ? to : from));
    if (!dst_label || !src_label || !frame.label) return;
    kp_field fields[] = {
        {KP_FIELD_BYTES, size}, {KP_FIELD_DST, dst_label}, {KP_FIELD_SRC, src_label},
        {KP_FIELD_ADDRESS, (uintptr_t)dst}, {KP_FIELD_SRC_ADDRESS, (uintptr_t)src},
    };
    kp_record record = {.fields = fields, .field_count = sizeof fields / sizeof *fields};
    kp_track *track = kp_native_track(thread);
    if (!kprof_begin(thread, track, &frame, &record)) {
        track->overflow--;
    } else if (record.upto && kp_listeners_can_hear(thread)) {
        kp_event event = kp_event_of(&record, track, KP_COPY);
        event.label = dst_label, event.event_id = (uintptr_t)dst, event.size = size;
        event.src_label = src_label, event.src_address = (uintptr_t)src;
        track->frames[track->depth - 1].heard = kprof_enqueue(&event);
    }
}

void kokkosp_end_deep_copy(void) {
    if (kp_current && !kp_in_next_tool) kp_native_close(kp_current, kp_kokkos_owner(KP_COPY, 0));
    KP_PASS_ON(end_deep_copy, ());
}

static void dual_view(uint8_t kind, const char *name, const void *address, bool on_device) {
    kp_thread *thread = kp_watched_thread();
    if (!thread) return;
    kp_field field = {KP_FIELD_ADDRESS, (uintptr_t)address};
    kp_record record = {
        .kind = kind, .flags = on_device ? KP_DUAL_VIEW_ON_DEVICE : 0,
        .label = block_label(name, KP_NO_TEXT), .upto = kp_live_epoch(),
        .event_id = (uintptr_t)address, .fields = &field, .field_count = 1,
    };
    kp_native_emit(thread, &record, KP_MEMORY);
}

void kokkosp_dual_view_modify(const char *name, const void *address, bool on_device) {
    KP_PASS_ON(dual_view_modify, (name, address, on_device));
    dual_view(KP_DUAL_VIEW_MODIFY, name, address, on_device);
}

void kokkosp_dual_view_sync(const char *name, const void *address, bool on_device) {
    KP_PASS_ON(dual_view_sync, (name, address, on_device));
    dual_view(KP_DUAL_VIEW_SYNC, name, address, on_device);
}

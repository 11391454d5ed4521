/* Kokkos's allocations, deep copies and DualView events.
 *
 * Addresses are recorded as Kokkos gives them. A View's allocation has the address of a header,
 * while its copies have the address of the data after the header. The header has 128 bytes, or 256
 * in a build for AMD GPUs, and a raw allocation has none. So nothing here matches a copy to a block
 * by address. */
#include "kokkos.h"

static kp_text space_name(const kp_space *space) {
    return (kp_text){space->name, strnlen(space->name, sizeof space->name)};
}

static uint32_t block_label(const char *name, kp_text space) {
    return kp_cached_label_id(KP_MEMORY, 0, kp_text_of(name), space);
}

/* Returns a block's key in the table of live blocks. It depends on the memory space too, since two
 * spaces may use the same address. */
static uintptr_t block_key(kp_text space, const void *address) {
    uint64_t salt = 1;
    for (size_t i = 0; i < space.size; i++)
        salt = (salt + (uint8_t)space.bytes[i]) * KP_HASH_FACTOR;
    return (uintptr_t)address ^ (uintptr_t)salt;
}

/* Writes an allocation or deallocation. Returns whether its event was queued for listeners. */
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
    return block->delivered && kprof_state.blocks_wanted && kprof_enqueue(&event);
}

void kokkosp_allocate_data(kp_space space, const char *name, const void *address, uint64_t size) {
    KP_FORWARD(allocate_data, (space, name, address, size));
    kp_thread *thread = kp_recording_thread();
    uint32_t epoch = kp_live_epoch();
    if (!thread || !epoch) return;
    uintptr_t key = block_key(space_name(&space), address);
    kp_block block = {.address = key, .size = size, .epoch = epoch};
    block.label = block_label(name, space_name(&space));
    if (!block.label) return;
    block.delivered = !thread->muted;
    block.time_ns = kp_clock_now(&thread->clock);
    block.delivered = emit_block(thread, KP_ALLOCATE, &block, address, block.time_ns);
    kp_blocks_add(KP_KOKKOS_BLOCKS, &block, &(kp_block){0});
}

/* A deallocation goes only to the watchers that got the allocation, even during a pause. */
void kokkosp_deallocate_data(kp_space space, const char *name, const void *address, uint64_t size) {
    kp_block block;
    kp_thread *thread = kp_in_next_tool ? NULL : kp_current_thread();
    if (thread &&
        kp_blocks_remove(KP_KOKKOS_BLOCKS, block_key(space_name(&space), address), &block))
        emit_block(thread, KP_DEALLOCATE, &block, address, kp_time_after(thread, &block));
    KP_FORWARD(deallocate_data, (space, name, address, size));
}

/* Returns the index in `SPACES` (common/devices.py) of the execution space that owns a memory
 * space, or 0 (Serial) for the host's memory. Kokkos does not say where a copy runs, so this stands
 * in for it. */
static uint32_t device_of(kp_text space) {
    static const char *const prefixes[] = {
        [2] = "Cuda", [3] = "HIP", [4] = "OpenMPTarget", [7] = "SYCL", [8] = "OpenACC",
    };
    for (uint32_t type = 0; type < sizeof prefixes / sizeof *prefixes; type++) {
        kp_text prefix = kp_text_of(prefixes[type]);
        if (prefix.size && prefix.size <= space.size &&
            !memcmp(space.bytes, prefix.bytes, prefix.size))
            return type;
    }
    return 0;
}

/* Returns the label "SRC -> DST" for a copy on the execution space with index `device`. */
static uint32_t copy_label(const char *dst, const char *src, uint32_t device) {
    enum { MAX_PART = 1024 };
    char name[2 * MAX_PART + 4];
    const char *parts[] = {src, " -> ", dst};
    size_t size = 0;
    for (int i = 0; i < 3; i++) {
        kp_text part = kp_text_clip(kp_text_of(parts[i]), MAX_PART);
        if (!part.size) part = kp_text_of("(unmanaged)");
        memcpy(name + size, part.bytes, part.size);
        size += part.size;
    }
    return kp_cached_label_id(KP_COPY, device << 24 | 1, (kp_text){name, size}, KP_NO_TEXT);
}

void kokkosp_begin_deep_copy(kp_space dst_space, const char *dst_name, const void *dst,
                             kp_space src_space, const char *src_name, const void *src,
                             uint64_t size) {
    KP_FORWARD(begin_deep_copy, (dst_space, dst_name, dst, src_space, src_name, src, size));
    kp_thread *thread = kp_recording_thread();
    if (!thread) return;
    kp_text dst_memory = space_name(&dst_space);
    kp_text src_memory = space_name(&src_space);
    /* Kokkos calls the source of a fill "Scalar". No data moves between spaces. */
    if (src_name && strcmp(src_name, "Scalar") == 0) src_memory = dst_memory;
    uint32_t dst_label = block_label(dst_name, dst_memory);
    uint32_t src_label = block_label(src_name, src_memory);
    kp_frame frame = {.owner = kp_kokkos_owner(KP_COPY, 0), .category = KP_COPY};
    frame.origin = KP_BEGIN_NATIVE;
    frame.label =
        copy_label(dst_name, src_name, device_of(device_of(dst_memory) ? dst_memory : src_memory));
    if (!dst_label || !src_label || !frame.label) return;
    kp_field fields[] = {
        {KP_FIELD_BYTES, size}, {KP_FIELD_DST, dst_label}, {KP_FIELD_SRC, src_label},
        {KP_FIELD_ADDRESS, (uintptr_t)dst}, {KP_FIELD_SRC_ADDRESS, (uintptr_t)src},
    };
    kp_record record = {.fields = fields, .field_count = sizeof fields / sizeof *fields};
    kp_track *track = kp_native_track(thread);
    if (!kprof_begin(thread, track, &frame, &record)) {
        track->too_deep_spans--; /* undo the count: the copy's end finds no frame, and is ignored */
    } else if (record.upto && kp_should_deliver(thread)) {
        kp_event event = kp_event_of(&record, track, KP_COPY);
        event.copy_label = frame.label;
        event.label = dst_label;
        event.event_id = (uintptr_t)dst;
        event.size = size;
        event.src_label = src_label;
        event.src_address = (uintptr_t)src;
        track->frames[track->depth - 1].delivered = kprof_enqueue(&event);
    }
}

void kokkosp_end_deep_copy(void) {
    if (kp_current && !kp_in_next_tool) kp_native_close(kp_current, kp_kokkos_owner(KP_COPY, 0));
    KP_FORWARD(end_deep_copy, ());
}

static void emit_dual_view(uint8_t kind, const char *name, const void *address, bool on_device) {
    kp_thread *thread = kp_recording_thread();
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
    KP_FORWARD(dual_view_modify, (name, address, on_device));
    emit_dual_view(KP_DUAL_VIEW_MODIFY, name, address, on_device);
}

void kokkosp_dual_view_sync(const char *name, const void *address, bool on_device) {
    KP_FORWARD(dual_view_sync, (name, address, on_device));
    emit_dual_view(KP_DUAL_VIEW_SYNC, name, address, on_device);
}

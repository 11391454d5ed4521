/* Turning what allocators do into records and events. Nothing here needs the GIL. */
#include "internal.h"

#include "blocks.h"

static kp_block_namer *_Atomic namer;

void kprof_set_block_namer(kp_block_namer *function) { namer = function; }

void kprof_sink_watch_blocks(int index, bool watch) {
    uint32_t bit = 1u << index;
    if (watch) atomic_fetch_or(&kprof_state.memory_sinks, bit);
    else if (atomic_fetch_and(&kprof_state.memory_sinks, ~bit) == bit) kp_alive_clear();
}

static uint32_t label_named(kp_text name) { return kprof_label(KP_MEMORY, 0, name, KP_HOST, 0); }

static uint32_t unknown_place(bool compiled) {
    static const kp_text names[] = {{"(NumPy)", 7}, {"(numba)", 7}};
    static _Atomic uint32_t labels[2];
    uint32_t label = atomic_load_explicit(&labels[compiled], memory_order_acquire);
    return label ? label : (labels[compiled] = label_named(names[compiled]));
}

/* Only those who saw a block's allocation hear of it again, and they do even during a pause. */
static void emit(kp_thread *thread, uint8_t kind, const kp_block *block, int64_t time_ns) {
    kp_field fields[] = {{KP_FIELD_ADDRESS, block->address}, {KP_FIELD_BYTES, block->size}};
    kp_record record = {
        .kind = kind, .flags = KP_BEGIN_NATIVE,
        .label = block->label, .upto = block->epoch, .time_ns = time_ns,
        .left_out = (uint8_t)~kprof_state.memory_sinks, .event_id = block->address,
        .fields = fields, .field_count = kind == KP_RENAME ? 1 : 2,
    };
    kp_track *track = kp_native_track(thread);
    uint64_t records = thread->records;
    kp_write(thread, track, &record);
    thread->records = records; /* a loop that allocates is not thereby an annotated one */
    if (!block->heard || kind == KP_RENAME || !kprof_state.blocks_wanted) return;
    kp_event event = kp_event_of(&record, track, KP_MEMORY);
    event.size = block->size;
    kp_block unheard;
    if (!kprof_enqueue(&event) && kind == KP_ALLOCATE &&
        kp_alive_take(KP_ARRAY_BLOCKS, block->address, &unheard)) {
        unheard.heard = false;
        kp_alive_put(KP_ARRAY_BLOCKS, &unheard, &(kp_block){0});
    }
}

/* Threads' clocks differ by a hair, and a reader must not meet a block's end before its start. */
int64_t kp_time_after(kp_thread *thread, const kp_block *block) {
    int64_t now_ns = kp_clock_now(&thread->clock);
    if (KP_UNLIKELY(now_ns <= block->time_ns) && block->time_ns - now_ns < 100000 && kp_held_ns < 0)
        now_ns = thread->clock.last_ns = block->time_ns + 1;
    return now_ns;
}

void kprof_block_allocated(uintptr_t address, uint64_t size, bool compiled) {
    uint32_t epoch = kp_watching_blocks() && address ? kp_live_epoch() : 0;
    kp_thread *thread = epoch ? kp_current_thread() : NULL;
    if (!thread) return;
    kp_block block = {.address = address, .size = size, .epoch = epoch}, replaced;
    block.label = unknown_place(compiled);
    kp_block_namer *name = namer;
    /* One worker of a loop may have Python's frames below it, but all should be named alike. */
    if (name && !thread->in_loop) block.label = name(block.label);
    block.heard = kprof_state.blocks_wanted && !thread->muted;
    block.time_ns = kp_clock_now(&thread->clock);
    if (!block.label || !kp_alive_put(KP_ARRAY_BLOCKS, &block, &replaced)) return;
    /* NumPy 1 reports no release when it resizes a block in place. */
    if (replaced.address) emit(thread, KP_DEALLOCATE, &replaced, block.time_ns);
    emit(thread, KP_ALLOCATE, &block, block.time_ns);
}

void kprof_block_freed(uintptr_t address) {
    kp_block block;
    if (!kp_watching_blocks() || !address || !kp_alive_take(KP_ARRAY_BLOCKS, address, &block)) return;
    kp_thread *thread = kp_current_thread();
    if (thread) emit(thread, KP_DEALLOCATE, &block, kp_time_after(thread, &block));
}

void kprof_block_rename(uintptr_t address, kp_text name) {
    kp_block block;
    kp_thread *thread = kp_watching_blocks() && address ? kp_current_thread() : NULL;
    uint32_t label = thread ? label_named(name) : 0;
    if (label && kp_alive_rename(address, label, &block))
        emit(thread, KP_RENAME, &block, kp_time_after(thread, &block));
}

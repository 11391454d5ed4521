/* Recording the allocation and release of NumPy's and numba's arrays. None of it needs the GIL. */
#include "hot.h"

#include "arrays.h"

/* The largest difference between two threads' clocks that is corrected. */
enum { MAX_CLOCK_SKEW_NS = 100000 };

static kp_block_namer *_Atomic namer;

void kprof_set_block_namer(kp_block_namer *function) { namer = function; }

void kprof_sink_watch_blocks(int index, bool watch) {
    uint32_t bit = 1u << index;
    if (watch) atomic_fetch_or(&kprof_state.memory_sinks, bit);
    else if (atomic_fetch_and(&kprof_state.memory_sinks, ~bit) == bit) /* it was the last */
        kp_blocks_clear_arrays();
}

static uint32_t host_label(kp_text name) { return kprof_label(KP_MEMORY, 0, name, KP_HOST, 0); }

/* Returns the label for an array whose allocating line is unknown. */
static uint32_t fallback_label(bool compiled) {
    static const kp_text names[] = {{"(NumPy)", 7}, {"(numba)", 7}};
    static _Atomic uint32_t labels[2];
    uint32_t label = atomic_load_explicit(&labels[compiled], memory_order_acquire);
    if (!label) {
        label = host_label(names[compiled]);
        labels[compiled] = label;
    }
    return label;
}

/* Writes a block's KP_ALLOCATE, KP_DEALLOCATE or KP_RENAME record, and queues its event. The record
 * has the epoch of the allocation, so it goes only to the watchers that got the allocation, and it
 * does so even during a pause. `callers` is the stack of an allocation in compiled code, or 0. */
static void emit(kp_thread *thread, const kp_track *track, uint8_t kind, const kp_block *block,
                 int64_t time_ns, uint32_t callers) {
    kp_field fields[] = {
        {KP_FIELD_ADDRESS, block->address},
        {KP_FIELD_BYTES, block->size},
        {KP_FIELD_NATIVE_STACK, callers},
    };
    kp_record record = {
        .kind = kind, .flags = KP_BEGIN_NATIVE,
        .label = block->label, .upto = block->epoch, .time_ns = time_ns,
        .excluded_sinks = (uint8_t)~kprof_state.memory_sinks, .event_id = block->address,
        .fields = fields, .field_count = kind == KP_RENAME ? 1 : callers ? 3 : 2,
    };
    uint64_t record_count = thread->record_count;
    kp_write(thread, track, &record);
    /* Allocating must not make a parallel loop count as annotated. */
    thread->record_count = record_count;
    if (!block->delivered || kind == KP_RENAME || !kprof_state.blocks_wanted) return;
    kp_event event = kp_event_of(&record, track, KP_MEMORY);
    event.size = block->size;
    /* If the queue has no room for an allocation, listeners must not get its deallocation. */
    kp_block undelivered;
    if (!kprof_enqueue(&event) && kind == KP_ALLOCATE &&
        kp_blocks_remove(KP_ARRAY_BLOCKS, block->address, &undelivered)) {
        undelivered.delivered = false;
        kp_blocks_add(KP_ARRAY_BLOCKS, &undelivered, &(kp_block){0});
    }
}

/* Threads' clocks differ slightly, but a block's release must not appear before its allocation. */
int64_t kp_time_after(kp_thread *thread, const kp_block *block) {
    int64_t now_ns = kp_clock_now(&thread->clock);
    if (KP_UNLIKELY(now_ns <= block->time_ns) && block->time_ns - now_ns < MAX_CLOCK_SKEW_NS &&
        kp_manual_ns < 0) {
        now_ns = block->time_ns + 1;
        thread->clock.last_ns = now_ns;
    }
    return now_ns;
}

/* `frame` is the frame address of the allocator that compiled code has called, or NULL. */
static void record_allocation(uintptr_t address, uint64_t size, bool compiled, const void *frame) {
    uint32_t epoch = kp_watching_blocks() && address ? kp_live_epoch() : 0;
    kp_thread *thread = epoch ? kp_current_thread() : NULL;
    if (!thread) return;
    kp_block block = {.address = address, .size = size, .epoch = epoch};
    kp_block replaced;
    block.label = fallback_label(compiled);
    kp_block_namer *name_block = namer;
    /* The launching thread of a parallel loop has Python frames and the other workers do not.
     * Ignore them, so that all the loop's arrays get the same name. */
    uint32_t task_id = 0;
    if (name_block && !thread->in_loop) block.label = name_block(block.label, &task_id);
    const kp_track *track = task_id ? &(kp_track){.id = task_id} : kp_native_track(thread);
    uint32_t callers = frame && block.label ? kp_compiled_callers(thread, frame) : 0;
    block.delivered = kprof_state.blocks_wanted && !thread->muted;
    block.time_ns = kp_clock_now(&thread->clock);
    if (!block.label || !kp_blocks_add(KP_ARRAY_BLOCKS, &block, &replaced)) return;
    /* NumPy 1 reports no release when it resizes a block in place. */
    if (replaced.address) emit(thread, track, KP_DEALLOCATE, &replaced, block.time_ns, 0);
    emit(thread, track, KP_ALLOCATE, &block, block.time_ns, callers);
}

void kprof_block_allocated(uintptr_t address, uint64_t size, bool compiled) {
    record_allocation(address, size, compiled, NULL);
}

void kprof_block_freed(uintptr_t address) {
    kp_block block;
    if (!kp_watching_blocks() || !address || !kp_blocks_remove(KP_ARRAY_BLOCKS, address, &block))
        return;
    kp_thread *thread = kp_current_thread();
    if (!thread) return;
    emit(thread, kp_native_track(thread), KP_DEALLOCATE, &block, kp_time_after(thread, &block), 0);
}

void kprof_block_rename(uintptr_t address, kp_text name) {
    kp_block block;
    kp_thread *thread = kp_watching_blocks() && address ? kp_current_thread() : NULL;
    uint32_t label = thread ? host_label(name) : 0;
    if (label && kp_blocks_rename_array(address, label, &block))
        emit(thread, kp_native_track(thread), KP_RENAME, &block, kp_time_after(thread, &block), 0);
}

/* The rest of this file wraps the allocators that numba's runtime (NRT) uses for arrays. Its
 * strings and containers come from other functions, and so are not recorded. */
typedef void destructor(void *data, size_t size, void *info);

/* The first members of numba's MemInfo. numba's compiled code relies on this layout too. */
typedef struct {
    size_t references;
    destructor *destroy;
    void *info, *data;
    size_t size;
} meminfo;

/* numba's two allocators, indexed by `checking`. */
static kp_nrt_allocator *originals[2];
/* numba's destructor under NUMBA_DEBUG_NRT, which overwrites the freed memory. */
static destructor *_Atomic checking_destructor;

static void destroy_plain(void *data, size_t size, void *info) {
    (void)size;
    (void)info;
    kprof_block_freed((uintptr_t)data);
}

static void destroy_checking(void *data, size_t size, void *info) {
    kprof_block_freed((uintptr_t)data);
    checking_destructor(data, size, info);
}

/* Allocates with numba's allocator, records the block, and installs a destructor that records its
 * release. A block is left alone unless it looks as expected: it has the size that was asked for,
 * and has a destructor only if `checking`. This must be inlined, so that its frame is the one that
 * compiled code called. */
KP_INLINE void *allocate(bool checking, size_t size, unsigned align) {
    meminfo *block = originals[checking](size, align);
    if (!kp_watching_blocks() || !block || block->size != size) return block;
    bool has_destructor = block->destroy != NULL;
    if (has_destructor != checking) return block;
    if (checking) checking_destructor = block->destroy;
    block->destroy = checking ? destroy_checking : destroy_plain;
    record_allocation((uintptr_t)block->data, size, true, __builtin_frame_address(0));
    return block;
}

static void *allocate_plain(size_t size, unsigned align) { return allocate(false, size, align); }

static void *allocate_checking(size_t size, unsigned align) { return allocate(true, size, align); }

kp_nrt_allocator *kprof_watch_nrt(kp_nrt_allocator *original, bool checking) {
    /* On a later call, `original` is our wrapper, or another tool's wrapper that calls ours. */
    if (originals[checking]) return original;
    originals[checking] = original;
    return checking ? allocate_checking : allocate_plain;
}

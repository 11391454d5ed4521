/* Recording the arrays that NumPy and numba allocate. kprof only observes the allocators: it never
 * owns or moves the memory. */
#ifndef KPROF_ARRAYS_H
#define KPROF_ARRAYS_H

#include "kprof.h"

#define KP_HOST ((kp_text){"Host", 4})

/* Returns the label for a block that this thread is allocating, or 0 to leave the block out. It is
 * called inside an allocator, with or without the GIL. `fallback` is the label to return if the
 * allocating line is unknown. If the thread has switched to a task that libkprof does not know of
 * yet, this also stores the id of the task's track. */
typedef uint32_t kp_block_namer(uint32_t fallback, uint32_t *track_id);

/* Whether any sink records arrays. */
static inline bool kp_watching_blocks(void) {
    return atomic_load_explicit(&kprof_state.memory_sinks, memory_order_relaxed);
}

/* Sets whether a sink records arrays. Closing the sink turns this off. */
KP_API void kprof_sink_watch_blocks(int index, bool watch);
KP_API void kprof_set_block_namer(kp_block_namer *namer);

/* Records an allocation. `compiled` is true for numba's allocator, and false for NumPy's. */
KP_API void kprof_block_allocated(uintptr_t address, uint64_t size, bool compiled);
/* Records a deallocation. Call it before the memory can be reused. This and kprof_block_rename
 * ignore a block whose allocation was not recorded. */
KP_API void kprof_block_freed(uintptr_t address);
KP_API void kprof_block_rename(uintptr_t address, kp_text name);

/* Returns a wrapper that records the arrays from numba's NRT_MemInfo_alloc_aligned or, if
 * `checking`, from its variant for NUMBA_DEBUG_NRT. Each is wrapped only once: a later call returns
 * `original` unchanged. */
typedef void *kp_nrt_allocator(size_t size, unsigned align);
KP_API kp_nrt_allocator *kprof_watch_nrt(kp_nrt_allocator *original, bool checking);

#endif

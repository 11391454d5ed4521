/* Arrays that NumPy and numba allocate. kprof only watches: it never owns or moves their memory. */
#ifndef KPROF_BLOCKS_H
#define KPROF_BLOCKS_H

#include "kprof.h"

#define KP_HOST ((kp_text){"Host", 4})

/* Returns the label for a block that this thread is allocating, or 0 to leave it out. It runs
 * inside an allocator, with or without the GIL. `place` is the label for code of unknown place. */
typedef uint32_t kp_block_namer(uint32_t place);

static inline bool kp_watching_blocks(void) {
    return atomic_load_explicit(&kprof_state.memory_sinks, memory_order_relaxed);
}

/* Says whether a sink gets blocks. Closing it says no. */
KP_API void kprof_sink_watch_blocks(int index, bool watch);
KP_API void kprof_set_block_namer(kp_block_namer *namer);

KP_API void kprof_block_allocated(uintptr_t address, uint64_t size, bool compiled);
/* Call it before the memory can be reused. These two ignore a block that was never seen. */
KP_API void kprof_block_freed(uintptr_t address);
KP_API void kprof_block_rename(uintptr_t address, kp_text name);

/* Returns a stand-in for numba's NRT_MemInfo_alloc_aligned, or for its checking twin, once. */
typedef void *kp_nrt_allocator(size_t size, unsigned align);
KP_API kp_nrt_allocator *kprof_watch_nrt(kp_nrt_allocator *original, bool checking);

#endif

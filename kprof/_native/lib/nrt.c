/* Watching the arrays of numba's runtime. Its strings and containers come from other functions. */
#include "internal.h"

#include "blocks.h"

typedef void destructor(void *data, size_t size, void *info);

/* The start of numba's MemInfo, which its compiled code relies on too. */
typedef struct {
    size_t references;
    destructor *destroy;
    void *info, *data;
    size_t size;
} meminfo;

static kp_nrt_allocator *originals[2];
static destructor *_Atomic checker; /* under NUMBA_DEBUG_NRT, it overwrites what is freed */

static void destroy_plain(void *data, size_t size, void *info) {
    (void)size, (void)info;
    kprof_block_freed((uintptr_t)data);
}

static void destroy_checking(void *data, size_t size, void *info) {
    kprof_block_freed((uintptr_t)data);
    checker(data, size, info);
}

static inline void *allocate(bool checking, size_t size, unsigned align) {
    meminfo *block = originals[checking](size, align);
    if (!kp_watching_blocks() || !block || block->size != size || !block->destroy == checking)
        return block;
    if (checking) checker = block->destroy;
    block->destroy = checking ? destroy_checking : destroy_plain;
    kprof_block_allocated((uintptr_t)block->data, size, true);
    return block;
}

static void *allocate_plain(size_t size, unsigned align) { return allocate(false, size, align); }

static void *allocate_checking(size_t size, unsigned align) { return allocate(true, size, align); }

kp_nrt_allocator *kprof_watch_nrt(kp_nrt_allocator *original, bool checking) {
    if (originals[checking]) return original; /* ours, or another tool's that calls ours */
    originals[checking] = original;
    return checking ? allocate_checking : allocate_plain;
}

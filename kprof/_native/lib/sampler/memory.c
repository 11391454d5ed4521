/* Reading memory that may not be mapped. A signal can interrupt the interpreter halfway through
 * changing a frame, and unwinding tables can be wrong, so no address from either is trusted. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { NO_PAGE = 1 }; /* no page starts at this address */

void kprof_memory_reset(kp_memory *memory, pid_t thread_id) {
    memory->thread_id = thread_id;
    memory->oldest = 0;
    for (unsigned i = 0; i < KP_CACHED_PAGES; i++) {
        memory->addresses[i] = NO_PAGE;
        memory->was_used[i] = false;
    }
}

/* Copies pages into the cache, from its oldest entry on, and stops at one that cannot be read.
 * They must fit before the end of the cache. Returns whether it copied any. */
static bool copy_pages(kp_memory *memory, const struct iovec *pages, size_t count) {
    struct iovec copy = {memory->pages + memory->oldest, count * KP_PAGE_SIZE};
    /* By thread id, since the process id stops working once the main thread has ended. */
    long size = syscall(SYS_process_vm_readv, memory->thread_id, &copy, 1L, pages, count, 0L);
    for (long i = 0; i < size / KP_PAGE_SIZE; i++) {
        memory->addresses[memory->oldest] = (uintptr_t)pages[i].iov_base;
        memory->oldest = (memory->oldest + 1) % KP_CACHED_PAGES;
    }
    return size >= KP_PAGE_SIZE;
}

void kprof_memory_prefetch(kp_memory *memory, pid_t thread_id) {
    struct iovec pages[KP_CACHED_PAGES];
    size_t count = 0;
    for (unsigned i = 0; i < KP_CACHED_PAGES; i++)
        if (memory->was_used[i])
            pages[count++] = (struct iovec){(void *)memory->addresses[i], KP_PAGE_SIZE};
    kprof_memory_reset(memory, thread_id);
    if (count) copy_pages(memory, pages, count);
}

/* Returns a copy of the page that starts at `address`, or NULL if it cannot be read. */
static const uint8_t *page_at(kp_memory *memory, uintptr_t address) {
    unsigned index = 0;
    while (index < KP_CACHED_PAGES && memory->addresses[index] != address) index++;
    if (index == KP_CACHED_PAGES) {
        index = memory->oldest;
        if (!copy_pages(memory, &(struct iovec){(void *)address, KP_PAGE_SIZE}, 1)) return NULL;
    }
    memory->was_used[index] = true;
    return memory->pages[index];
}

bool kprof_memory_read(kp_memory *memory, uintptr_t address, void *out, size_t size) {
    for (size_t done = 0; done < size;) {
        size_t offset = (address + done) % KP_PAGE_SIZE;
        const uint8_t *page = page_at(memory, address + done - offset);
        if (!page) return false;
        size_t count = size - done < KP_PAGE_SIZE - offset ? size - done : KP_PAGE_SIZE - offset;
        memcpy((char *)out + done, page + offset, count);
        done += count;
    }
    return true;
}

#endif

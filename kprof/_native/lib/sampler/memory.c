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
    for (unsigned i = 0; i < KP_CACHED_PAGES; i++) memory->addresses[i] = NO_PAGE;
}

/* Returns a copy of the page that starts at `address`, or NULL if it cannot be read. */
static const uint8_t *page_at(kp_memory *memory, uintptr_t address) {
    for (unsigned i = 0; i < KP_CACHED_PAGES; i++)
        if (memory->addresses[i] == address) return memory->pages[i];
    unsigned index = memory->oldest;
    struct iovec copy = {memory->pages[index], KP_PAGE_SIZE};
    struct iovec original = {(void *)address, KP_PAGE_SIZE};
    /* By thread id, since the process id stops working once the main thread has ended. */
    if (syscall(SYS_process_vm_readv, memory->thread_id, &copy, 1L, &original, 1L, 0L) < 0)
        return NULL;
    memory->addresses[index] = address;
    memory->oldest = (index + 1) % KP_CACHED_PAGES;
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

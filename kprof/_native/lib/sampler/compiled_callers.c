/* Finding the calls in compiled code that led to an allocation, so that the analysis can charge the
 * array to its line. The return address alone is not enough: numba does not inline functions such
 * as np.sort into the program's own.
 *
 * This runs for every array, so it reads the stack directly, and each thread caches both the
 * unwinding rule of each call and the label of each stack. Direct reads are safe here, unlike in a
 * signal handler: every frame is stopped at a call, and its tables come from LLVM. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <stdlib.h>
#include <string.h>

enum {
    MAX_CALLERS = 8,
    CACHE_BITS = 10,
    CACHE_SIZE = 1 << CACHE_BITS,
    MAX_CACHED = CACHE_SIZE / 2,
    MAX_STACKS = KP_MAX_LABELS / 64, /* the program's own names need room in the table of labels */
};

/* A call instruction, and how to find the caller of the function that it is in. */
typedef struct {
    uintptr_t return_address; /* 0 in an empty entry */
    kp_native_frame frame;    /* its module is 0 unless the call is in a compiled object */
    int32_t cfa_offset, rbp_offset;
    int8_t cfa_register; /* KP_DWARF_RSP, KP_DWARF_RBP, or -1 if the caller cannot be found */
    uint8_t rbp_location;
} call_site;

typedef struct {
    uint64_t hash; /* of the return addresses; 0 in an empty entry */
    uint32_t label;
} known_stack;

/* One thread's two hash tables, which use linear probing. */
struct kp_caller_cache {
    uint32_t saving_epoch; /* for which the objects of its stacks have been saved */
    unsigned site_count, stack_count;
    call_site sites[CACHE_SIZE];
    known_stack stacks[CACHE_SIZE];
};

static _Atomic uint32_t newest_stack, stack_count;

static size_t first_index(uint64_t key) { return key * KP_HASH_FACTOR >> (64 - CACHE_BITS); }

/* Returns the thread's cache, with room for one more stack, or NULL if memory ran out. */
static struct kp_caller_cache *cache_of(kp_thread *thread) {
    if (KP_UNLIKELY(!thread->callers)) thread->callers = calloc(1, sizeof *thread->callers);
    struct kp_caller_cache *cache = thread->callers;
    uint32_t epoch = kp_saving_epoch;
    if (cache && KP_UNLIKELY(cache->saving_epoch != epoch || cache->site_count > MAX_CACHED ||
                             cache->stack_count > MAX_CACHED)) {
        memset(cache, 0, sizeof *cache);
        cache->saving_epoch = epoch;
    }
    return cache;
}

/* Looks up a call in the compiled objects and their unwinding tables. */
static call_site describe_call(uintptr_t return_address) {
    call_site site = {.return_address = return_address, .cfa_register = -1};
    uintptr_t address = return_address - 1; /* inside the call, and so on its line */
    uint32_t number = kp_module_number(address);
    if (!number || kp_module_at(number)->path) return site;
    site.frame = (kp_native_frame){number, (uint32_t)(address - kp_module_at(number)->base)};

    kp_memory *memory = malloc(sizeof *memory); /* too large for a thread with a small stack */
    if (!memory) return site;
    kprof_memory_reset(memory, kp_thread_id());
    kp_unwind_rule rule;
    if (kp_dwarf_rule(memory, number, address, &rule) && !rule.cfa_is_indirect &&
        !rule.is_outermost && rule.rbp_location != KP_RBP_AT_RBP &&
        (rule.cfa_register == KP_DWARF_RSP || rule.cfa_register == KP_DWARF_RBP)) {
        site.cfa_register = rule.cfa_register;
        site.cfa_offset = rule.cfa_offset;
        site.rbp_location = rule.rbp_location;
        site.rbp_offset = rule.rbp_offset;
    }
    free(memory);
    return site;
}

static const call_site *find_call(struct kp_caller_cache *cache, uintptr_t return_address) {
    for (size_t index = first_index(return_address);; index = (index + 1) % CACHE_SIZE) {
        call_site *site = &cache->sites[index];
        if (site->return_address == return_address) return site;
        if (site->return_address) continue;
        *site = describe_call(return_address);
        cache->site_count++;
        return site;
    }
}

/* Returns the label of a call's frame, or 0, and saves its object unless the sinks have that. The
 * labels are the same as those that records.c gives to samples. */
static uint32_t frame_label(kp_thread *thread, kp_native_frame frame) {
    uint32_t module_label = kprof_label(KP_MODULE, 0, KP_NO_TEXT, KP_NO_TEXT, frame.module);
    if (!module_label) return 0;
    kp_module *module = kp_module_at(frame.module);
    uint32_t epoch = kp_saving_epoch;
    if (atomic_exchange(&module->saved_epoch, epoch) != epoch)
        kp_attach(thread, kp_sample_sinks, KP_ATTACHMENT_OBJECT, module_label, KP_NO_TEXT,
                  module->object, kprof_now(thread));
    return kprof_label(KP_NATIVE_FRAME, module_label, KP_NO_TEXT, KP_NO_TEXT, frame.offset);
}

/* Returns the label of a stack of calls, given innermost first, or 0 if there is no room for it. */
static uint32_t stack_label(kp_thread *thread, const call_site *const *calls, unsigned count) {
    if (stack_count >= MAX_STACKS) return 0;
    uint32_t stack = 0;
    while (count--) {
        uint32_t frame = frame_label(thread, calls[count]->frame);
        stack = frame ? kprof_label(KP_STACK, stack, KP_NO_TEXT, KP_NO_TEXT, frame) : 0;
        if (!stack) return 0;
    }
    if (stack > newest_stack) { /* a race here only makes the count approximate */
        newest_stack = stack;
        stack_count++;
    }
    return stack;
}

static uintptr_t stack_word(uintptr_t address) { return *(const uintptr_t *)address; }

uint32_t kp_compiled_callers(kp_thread *thread, const void *frame) {
    enum { WORD = sizeof(uintptr_t) };
    struct kp_caller_cache *cache = kp_sample_sinks ? cache_of(thread) : NULL;
    if (!cache) return 0;

    /* A frame address points at the caller's rbp. The return address follows that. */
    uintptr_t bp = stack_word((uintptr_t)frame), sp = (uintptr_t)frame + 2 * WORD;
    const call_site *calls[MAX_CALLERS];
    unsigned count = 0;
    uint64_t hash = 0;
    while (count < MAX_CALLERS) {
        const call_site *call = find_call(cache, stack_word(sp - WORD));
        if (!call->frame.module) break;
        calls[count++] = call;
        hash = ((hash ^ hash >> 32) + call->return_address) * KP_HASH_FACTOR;
        if (call->cfa_register < 0) break;
        uintptr_t base = call->cfa_register == KP_DWARF_RSP ? sp : bp;
        uintptr_t cfa = base + (uintptr_t)call->cfa_offset;
        if (cfa <= sp) break;
        if (call->rbp_location == KP_RBP_AT_CFA) bp = stack_word(cfa + (uintptr_t)call->rbp_offset);
        sp = cfa;
    }
    if (!count) return 0;

    for (size_t index = first_index(hash);; index = (index + 1) % CACHE_SIZE) {
        known_stack *stack = &cache->stacks[index];
        if (stack->hash == hash) return stack->label;
        if (stack->hash) continue;
        *stack = (known_stack){hash, stack_label(thread, calls, count)};
        cache->stack_count++;
        return stack->label;
    }
}

#else

uint32_t kp_compiled_callers(kp_thread *thread, const void *frame) {
    (void)thread, (void)frame;
    return 0;
}

#endif

/* Walking the native stack of a thread that a signal has interrupted. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <string.h>

enum {
    WORD = sizeof(uintptr_t),
    MAX_SEARCH_WORDS = 64,   /* how far up the stack to look for a return address */
    MAX_SEARCH_ATTEMPTS = 24, /* bounds the time in the handler */
    MAX_FRAME_SIZE = 1 << 21,
    RULE_RANGE_BITS = 7, /* addresses this close together share an entry in the cache of rules */
};

/* The index in `ucontext_t` of each DWARF register. */
static const int context_index[] = {
    REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP,
    REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
};

typedef struct {
    uintptr_t pc, sp, bp;
} registers;

/* The state of one walk. */
typedef struct {
    kp_unwinder *unwinder;
    kp_memory *memory;
    const greg_t *interrupted; /* all of the innermost frame's registers */
    uintptr_t stack_limit;
    kp_native_frame *frames;
    unsigned count, attempts;
    registers last; /* those of the last frame stored */
} walk;

static bool read_word(walk *state, uintptr_t address, uintptr_t *word) {
    return kprof_memory_read(state->memory, address, word, sizeof *word);
}

static bool covers(const kp_unwind_rule *rule, uintptr_t address) {
    return address >= rule->start && address < rule->end;
}

/* Returns the rule for an address, or NULL if no module has code there. */
static const kp_unwind_rule *rule_for(walk *state, uintptr_t address) {
    kp_unwinder *unwinder = state->unwinder;
    kp_unwind_rule *rule = &unwinder->rules[(address >> RULE_RANGE_BITS) % KP_CACHED_RULES];
    if (covers(rule, address)) return rule;
    /* One rule of a long function, such as a BLAS kernel, belongs in hundreds of entries. */
    for (unsigned i = 0; i < KP_RECENT_RULES; i++) {
        if (!covers(&unwinder->recent[i], address)) continue;
        *rule = unwinder->recent[i];
        return rule;
    }
    uint32_t number = kp_module_number(address);
    if (!number) return NULL;
    if (!kp_dwarf_rule(state->memory, number, address, rule)) {
        kp_native_frame frame = {number, (uint32_t)(address - kp_module_at(number)->base)};
        *rule = (kp_unwind_rule){address, address + 1, frame, .cfa_register = -1};
    }
    unwinder->recent[unwinder->read_count++ % KP_RECENT_RULES] = *rule;
    return rule;
}

static kp_native_frame frame_of(const kp_unwind_rule *rule, uintptr_t address) {
    const kp_module *module = kp_module_at(rule->function.module);
    if (module->path && !rule->is_gap) return rule->function;
    return (kp_native_frame){rule->function.module, (uint32_t)(address - module->base)};
}

/* Computes the canonical frame address of the frame with these registers. */
static bool find_cfa(walk *state, const kp_unwind_rule *rule, registers frame, uintptr_t *cfa) {
    bool is_innermost = state->count == 0;
    if (rule->cfa_register == KP_DWARF_RSP) *cfa = frame.sp;
    else if (rule->cfa_register == KP_DWARF_RBP) *cfa = frame.bp;
    else if (rule->cfa_register < 0 || !is_innermost) return false;
    else *cfa = (uintptr_t)state->interrupted[context_index[rule->cfa_register]];
    *cfa += (uintptr_t)rule->cfa_offset;
    if (rule->cfa_is_indirect && !read_word(state, *cfa, cfa)) return false;
    return *cfa > frame.sp && *cfa - frame.sp < 32ul * MAX_FRAME_SIZE;
}

/* Stores frames, starting with the one that has these registers. Returns whether it reached the
 * interpreter or the start of the thread, which shows that the frames are real. */
static bool follow_tables(walk *state, registers frame) {
    while (state->count < KP_MAX_NATIVE_FRAMES) {
        /* A return address is just after its call, and may be in the next function or line. */
        uintptr_t address = state->count ? frame.pc - 1 : frame.pc, cfa = 0;
        const kp_unwind_rule *rule = rule_for(state, address);
        if (!rule) return false;
        bool has_cfa = find_cfa(state, rule, frame, &cfa);
        if (has_cfa && state->stack_limit && cfa > state->stack_limit) return true;
        state->frames[state->count++] = frame_of(rule, address);
        state->last = frame;
        if (rule->is_outermost) return true;
        if (!has_cfa || !read_word(state, cfa - WORD, &frame.pc)) return false;
        if (rule->rbp_location != KP_RBP_UNCHANGED) {
            uintptr_t base = rule->rbp_location == KP_RBP_AT_CFA ? cfa : frame.bp;
            if (!read_word(state, base + (uintptr_t)rule->rbp_offset, &frame.bp)) return false;
        }
        frame.sp = cfa;
    }
    return true;
}

/* Returns whether `address` is in known code, just after what looks like a call instruction. */
static bool is_return_address(walk *state, uintptr_t address) {
    enum { DIRECT_CALL = 0xE8, INDIRECT_GROUP = 0xFF, OPERATION_BITS = 0x38, CALL = 0x10 };
    uint8_t code[7]; /* the longest indirect call, without prefixes */
    if (!kp_module_number(address)) return false;
    if (!kprof_memory_read(state->memory, address - sizeof code, code, sizeof code)) return false;
    for (size_t i = 0; i + 1 < sizeof code; i++)
        if (code[i] == INDIRECT_GROUP && (code[i + 1] & OPERATION_BITS) == CALL) return true;
    return code[sizeof code - 5] == DIRECT_CALL;
}

static bool is_above_on_stack(uintptr_t address, uintptr_t sp) {
    return address > sp && address - sp < MAX_FRAME_SIZE && address % WORD == 0;
}

/* Follows the tables from a guess at a caller's registers. Keeps the frames only if it succeeds. */
static bool try_caller(walk *state, registers caller) {
    unsigned count = state->count;
    if (state->attempts++ >= MAX_SEARCH_ATTEMPTS) return false;
    if (follow_tables(state, caller)) return true;
    state->count = count;
    return false;
}

/* Looks above `start` on the stack for the return address of a function whose tables are missing or
 * wrong. The stack also holds return addresses from finished calls, so a candidate counts only if
 * the tables lead from it to the end. */
static bool search_for_caller(walk *state, uintptr_t start, uintptr_t bp) {
    for (uintptr_t slot = start; slot < start + MAX_SEARCH_WORDS * WORD; slot += WORD) {
        registers caller = {.sp = slot + WORD, .bp = bp};
        if (state->stack_limit && slot >= state->stack_limit) return false;
        if (!read_word(state, slot, &caller.pc)) return false;
        if (!is_return_address(state, caller.pc)) continue;
        if (try_caller(state, caller)) return true;
        /* The function may have saved its caller's rbp, and used the register for other data. */
        for (uintptr_t saved = start; saved < slot; saved += WORD)
            if (read_word(state, saved, &caller.bp) && is_above_on_stack(caller.bp, slot) &&
                try_caller(state, caller))
                return true;
    }
    return false;
}

/* Returns whether the walk ended at a call in compiled code that has no tables. numba makes none
 * for a function that cannot throw, unless it has line tables. */
static bool ended_in_compiled_caller(walk *state) {
    if (state->count < 2 || !is_return_address(state, state->last.pc)) return false;
    const kp_unwind_rule *rule = rule_for(state, state->last.pc - 1);
    return rule && rule->cfa_register < 0 && !kp_module_at(rule->function.module)->path;
}

/* Continues a walk as if the innermost function had no frame, as a linker's stub has none. */
static void follow_from_leaf(walk *state, registers innermost) {
    registers caller = {.sp = innermost.sp + WORD, .bp = innermost.bp};
    state->count = 1;
    if (read_word(state, innermost.sp, &caller.pc) && is_return_address(state, caller.pc))
        follow_tables(state, caller);
}

/* Completes a walk that the tables alone could not. If that fails too, keeps the first frames. */
static void recover(walk *state, registers innermost) {
    const kp_unwind_rule *rule = rule_for(state, innermost.pc);
    bool claims_no_frame = !rule || rule->cfa_register < 0 ||
                           (rule->cfa_register == KP_DWARF_RSP && rule->cfa_offset == WORD);
    /* Otherwise the search would pass over a stub's compiled caller, if that has no tables. */
    if (rule && rule->cfa_register < 0 && kp_module_at(rule->function.module)->path)
        follow_from_leaf(state, innermost);
    if (!claims_no_frame || ended_in_compiled_caller(state)) { /* an outer frame is at fault */
        search_for_caller(state, state->last.sp, state->last.bp);
        return;
    }
    /* OpenBLAS's assembly kernels move the stack pointer, and no table says so. They keep its
     * earlier value in rbx. */
    uintptr_t rbx = (uintptr_t)state->interrupted[REG_RBX];
    if (!rule) state->frames[0] = (kp_native_frame){0};
    state->count = 1;
    if (search_for_caller(state, innermost.sp, innermost.bp)) return;
    state->attempts = 0;
    if (is_above_on_stack(rbx, innermost.sp) && search_for_caller(state, rbx, innermost.bp)) return;

    follow_from_leaf(state, innermost); /* it may have been called by code without tables */
}

unsigned kp_unwind(kp_unwinder *unwinder, kp_memory *memory, const ucontext_t *context,
                   uintptr_t stack_limit, kp_native_frame *frames) {
    uint32_t version = kp_modules_version;
    if (unwinder->modules_version != version) {
        memset(unwinder, 0, sizeof *unwinder);
        unwinder->modules_version = version;
    }
    const greg_t *interrupted = context->uc_mcontext.gregs;
    registers innermost = {
        (uintptr_t)interrupted[REG_RIP],
        (uintptr_t)interrupted[REG_RSP],
        (uintptr_t)interrupted[REG_RBP],
    };
    /* A limit below the stack pointer is on another stack, as in a coroutine or signal handler. */
    if (stack_limit < innermost.sp) stack_limit = 0;
    walk state = {unwinder, memory, interrupted, stack_limit, frames, .last = innermost};
    if (!follow_tables(&state, innermost)) recover(&state, innermost);
    return state.count;
}

#endif

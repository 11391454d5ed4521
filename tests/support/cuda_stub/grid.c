/* Runs the grid of a kernel that kernels.py has compiled for the CPU.
 *
 * Blocks run one at a time, in a shuffled order. Each thread of a block is a fiber, which runs from
 * one barrier to the next without interruption. The threads' order is shuffled too, so a kernel
 * that lacks a barrier reads shared memory too early or too late, and gets a wrong result.
 */
#undef _FORTIFY_SOURCE /* its longjmp refuses to change stacks */
#include <setjmp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { MAX_THREADS = 1024, STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10, FINISHED = -1 };

typedef struct {
    unsigned x, y, z;
} dim3;

typedef struct {
    void (*entry)(void **parameters);
    void **parameters;
    dim3 grid, block;
    int has_barriers, poison;
    unsigned seed, shared_count;
    char **shared; /* the address and the size of each shared array */
    size_t *shared_bytes;
} launch_t;

typedef struct {
    dim3 index;
    int barrier; /* the number of the barrier at which it waits, or FINISHED */
    jmp_buf resume;
} thread_t;

static launch_t *launch;
static dim3 block_index;
static thread_t threads[MAX_THREADS], *current;
static unsigned fiber_count;
static jmp_buf scheduler;

#define SPECIAL_REGISTER(name, value) \
    unsigned stub_##name##_x(void) { return (value).x; } \
    unsigned stub_##name##_y(void) { return (value).y; } \
    unsigned stub_##name##_z(void) { return (value).z; }
SPECIAL_REGISTER(tid, current->index)
SPECIAL_REGISTER(ctaid, block_index)
SPECIAL_REGISTER(ntid, launch->block)
SPECIAL_REGISTER(nctaid, launch->grid)

/* Only one thread runs at a time, so these are atomic. */
#define ATOMIC_ADD(name, type) \
    type stub_atomic_add_##name(type *target, type value) { \
        type old = *target; \
        *target = old + value; \
        return old; \
    }
ATOMIC_ADD(f32, float)
ATOMIC_ADD(f64, double)

/* swapcontext would make a system call at each switch, and _longjmp makes none. */
void stub_barrier(int number) {
    current->barrier = number;
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

static void resume(thread_t *thread) {
    current = thread;
    if (!_setjmp(scheduler)) _longjmp(thread->resume, 1);
}

/* A fiber serves every block of every launch. */
static void fiber_main(void) {
    for (;;) {
        stub_barrier(FINISHED);
        launch->entry(launch->parameters);
    }
}

static void add_fiber(void) {
    char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ucontext_t context;
    if (stack == MAP_FAILED || mprotect(stack, GUARD_BYTES, PROT_NONE) || getcontext(&context)) abort();
    context.uc_stack.ss_sp = stack;
    /* Stacks that all began at the same offset in a page would evict each other from the cache. */
    context.uc_stack.ss_size = STACK_BYTES - fiber_count % 64 * 320;
    makecontext(&context, fiber_main, 0);
    current = &threads[fiber_count++];
    if (!_setjmp(scheduler)) setcontext(&context);
}

static unsigned volume(dim3 shape) { return shape.x * shape.y * shape.z; }

static dim3 position(unsigned number, dim3 shape) {
    return (dim3){number % shape.x, number / shape.x % shape.y, number / shape.x / shape.y};
}

/* Returns a new array of the numbers below `count`, in a random order. */
static unsigned *shuffled(unsigned count) {
    unsigned *order = calloc(count, sizeof *order);
    if (!order) abort();
    for (unsigned i = 0; i < count; i++) {
        unsigned other = rand_r(&launch->seed) % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

/* Runs one block. Returns whether its threads always stopped at the same barrier. */
static bool run_with_barriers(const unsigned *order, unsigned count) {
    bool uniform = true, waiting = true;
    for (bool first = true; waiting; first = false) {
        bool backwards = rand_r(&launch->seed) & 1;
        waiting = false;
        for (unsigned i = 0; i < count; i++) {
            thread_t *thread = &threads[order[backwards ? count - 1 - i : i]];
            if (first || thread->barrier != FINISHED) resume(thread);
            waiting |= thread->barrier != FINISHED;
        }
        for (unsigned i = 1; i < count; i++) uniform &= threads[i].barrier == threads[0].barrier;
    }
    return uniform;
}

/* Returns the number of blocks in which some threads reached a barrier and others did not. */
unsigned stub_run_grid(launch_t *given) {
    launch = given;
    unsigned blocks = volume(launch->grid), count = volume(launch->block), divergent = 0;
    while (launch->has_barriers && fiber_count < count) add_fiber();
    for (unsigned i = 0; i < count; i++) threads[i].index = position(i, launch->block);
    unsigned *block_order = shuffled(blocks);
    for (unsigned b = 0; b < blocks; b++) {
        block_index = position(block_order[b], launch->grid);
        for (unsigned i = 0; i < launch->shared_count; i++)
            memset(launch->shared[i], launch->poison, launch->shared_bytes[i]);
        unsigned *order = shuffled(count);
        if (launch->has_barriers) {
            divergent += !run_with_barriers(order, count);
        } else {
            for (unsigned i = 0; i < count; i++) {
                current = &threads[order[i]];
                launch->entry(launch->parameters);
            }
        }
        free(order);
    }
    free(block_order);
    return divergent;
}

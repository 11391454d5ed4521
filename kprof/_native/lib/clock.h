/* Time in CLOCK_MONOTONIC nanoseconds, computed from the CPU's cycle counter.
 *
 * An anchor is a reading of the system clock paired with one of the counter. A thread extrapolates
 * from its latest anchor for about a millisecond, and then takes a new one. So no calibration run
 * is needed, and errors do not accumulate. */
#ifndef KPROF_CLOCK_H
#define KPROF_CLOCK_H

#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

/* One thread's clock. */
typedef struct {
    uint64_t anchor_ticks;
    uint64_t window; /* the ticks for which the anchor is valid; 0 while the rate is unconfirmed */
    uint64_t rate;   /* nanoseconds per tick, times 2^32 */
    int64_t anchor_ns;
    int64_t last_ns; /* the latest time returned, which keeps the clock from going backwards */
} kp_clock;

/* The time that a test has set with kprof_set_time, or -1 while the clock runs. */
extern _Atomic int64_t kp_manual_ns;

/* Decides whether the cycle counter can be used. It is called once, as the library loads. */
void kp_clock_detect(void);
/* Returns the system clock's time, and takes a new anchor if the last one has expired. */
int64_t kp_clock_anchor(kp_clock *clock);
int64_t kp_system_ns(clockid_t id);
/* Returns the time, for callers that have no thread state. */
int64_t kp_now_without_thread(void);

/* Returns the cycle counter, or 0 on a processor that has none that we can read. */
static inline uint64_t kp_ticks(void) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#else
    return 0;
#endif
}

static inline int64_t kp_clock_now(kp_clock *clock) {
    int64_t ns = atomic_load_explicit(&kp_manual_ns, memory_order_relaxed);
    if (ns >= 0) return ns;
    uint64_t elapsed;
    if (clock->window && (elapsed = kp_ticks() - clock->anchor_ticks) < clock->window)
        ns = clock->anchor_ns + (int64_t)(elapsed * clock->rate >> 32);
    else
        ns = kp_clock_anchor(clock);
    /* A new anchor can be a few nanoseconds earlier than the last extrapolated time. */
    if (ns < clock->last_ns) ns = clock->last_ns;
    return clock->last_ns = ns;
}

#endif

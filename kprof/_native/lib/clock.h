/* Time in CLOCK_MONOTONIC nanoseconds, read from the cycle counter.
 *
 * A thread extrapolates from its last reading of the real clock for about a millisecond, then
 * reads it again. So no calibration run is needed, and nothing drifts. */
#ifndef KPROF_CLOCK_H
#define KPROF_CLOCK_H

#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

typedef struct {
    uint64_t anchor_ticks;
    uint64_t window; /* ticks for which the anchor holds; 0 while the rate is in doubt */
    uint64_t rate;   /* nanoseconds a tick, times 2^32 */
    int64_t anchor_ns, last_ns;
} kp_clock;

extern _Atomic int64_t kp_held_ns;

void kp_clock_detect(void);
int64_t kp_clock_anchor(kp_clock *clock);
int64_t kp_system_ns(clockid_t id);
/* The time, for callers that have no thread state. */
int64_t kp_plain_now(void);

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
    int64_t ns = atomic_load_explicit(&kp_held_ns, memory_order_relaxed);
    if (ns >= 0) return ns;
    uint64_t elapsed;
    if (clock->window && (elapsed = kp_ticks() - clock->anchor_ticks) < clock->window)
        ns = clock->anchor_ns + (int64_t)(elapsed * clock->rate >> 32);
    else
        ns = kp_clock_anchor(clock);
    /* A new anchor can fall a few nanoseconds behind the last extrapolation. */
    if (ns < clock->last_ns) ns = clock->last_ns;
    return clock->last_ns = ns;
}

#endif

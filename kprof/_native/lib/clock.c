/* Choosing the clock, and keeping the cycle counter in step with the system clock. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Atomic int64_t kp_manual_ns = -1;

/* How long an anchor is valid, about 1 ms. It is 0 if the cycle counter is not reliable. */
static uint64_t window_ticks;

/* Whether the kernel's clock source has this name. Linux uses the cycle counter as its clock source
 * only while the counter is steady and equal on all cores. */
static bool kernel_clock_is(const char *expected) {
    char name[32] = "";
    FILE *file = fopen("/sys/devices/system/clocksource/clocksource0/current_clocksource", "re");
    if (!file) return false;
    bool same = fgets(name, sizeof name, file) && strcmp(name, expected) == 0;
    fclose(file);
    return same;
}

void kp_clock_detect(void) {
    const char *choice = getenv("KPROF_CLOCK");
    if (choice && strcmp(choice, "monotonic") == 0) return;
#if defined(__aarch64__)
    uint64_t hertz;
    __asm__ volatile("mrs %0, cntfrq_el0" : "=r"(hertz));
    if (kernel_clock_is("arch_sys_counter\n")) window_ticks = hertz / 1000;
#else
    if (kernel_clock_is("tsc\n") && kp_ticks()) window_ticks = 1 << 21;
#endif
}

int64_t kp_system_ns(clockid_t id) {
    struct timespec now;
    clock_gettime(id, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t kp_now_without_thread(void) {
    int64_t manual_ns = atomic_load(&kp_manual_ns);
    return manual_ns >= 0 ? manual_ns : kp_system_ns(CLOCK_MONOTONIC);
}

int64_t kp_clock_anchor(kp_clock *clock) {
    if (!window_ticks) return kp_system_ns(CLOCK_MONOTONIC);
    uint64_t before = kp_ticks();
    int64_t ns = kp_system_ns(CLOCK_MONOTONIC);
    if (before - clock->anchor_ticks < window_ticks) return ns;

    clock->window = 0;
    uint64_t read_ticks = kp_ticks() - before;
    /* If the thread was interrupted between the two readings, they do not make a good anchor. */
    if (read_ticks > window_ticks / 1024) return ns;

    uint64_t ticks = before + read_ticks / 2;
    double ns_per_tick = (double)(ns - clock->anchor_ns) / (double)(ticks - clock->anchor_ticks);
    uint64_t rate = ns_per_tick > 0 && ns_per_tick < 1e4 ? (uint64_t)(ns_per_tick * 0x1p32) : 0;
    /* Trust the rate only if two in a row agree: a suspend or a migration gives one wrong rate. */
    uint64_t change = rate > clock->rate ? rate - clock->rate : clock->rate - rate;
    if (change < rate / 1024) clock->window = window_ticks;
    clock->rate = rate;
    clock->anchor_ticks = ticks;
    clock->anchor_ns = ns;
    return ns;
}

int64_t kprof_now(kp_thread *thread) { return kp_clock_now(&thread->clock); }

void kprof_set_time(int64_t ns) { atomic_store(&kp_manual_ns, ns); }

const char *kprof_clock_name(void) {
    if (atomic_load(&kp_manual_ns) >= 0) return "manual";
    return window_ticks ? "cycle counter" : "monotonic";
}

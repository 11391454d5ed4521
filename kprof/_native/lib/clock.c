/* Choosing the clock, and tying the cycle counter to it. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Atomic int64_t kp_held_ns = -1;

static uint64_t window_ticks; /* 0 if the counter is not to be trusted */

/* Linux keeps the counter as its own clock only while it is steady and equal on all cores. */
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

int64_t kp_plain_now(void) {
    int64_t held = atomic_load(&kp_held_ns);
    return held >= 0 ? held : kp_system_ns(CLOCK_MONOTONIC);
}

int64_t kp_clock_anchor(kp_clock *clock) {
    if (!window_ticks) return kp_system_ns(CLOCK_MONOTONIC);
    uint64_t before = kp_ticks();
    int64_t ns = kp_system_ns(CLOCK_MONOTONIC);
    if (before - clock->anchor_ticks < window_ticks) return ns;

    clock->window = 0;
    uint64_t took = kp_ticks() - before;
    if (took > window_ticks / 1024) return ns; /* interrupted: the pair is no good */

    uint64_t ticks = before + took / 2;
    double per_tick = (double)(ns - clock->anchor_ns) / (double)(ticks - clock->anchor_ticks);
    uint64_t rate = per_tick > 0 && per_tick < 1e4 ? (uint64_t)(per_tick * 0x1p32) : 0;
    /* Two rates in a row must agree: a suspend or a migration spoils one of them. */
    uint64_t change = rate > clock->rate ? rate - clock->rate : clock->rate - rate;
    if (change < rate / 1024) clock->window = window_ticks;
    clock->rate = rate;
    clock->anchor_ticks = ticks;
    clock->anchor_ns = ns;
    return ns;
}

int64_t kprof_now(kp_thread *thread) { return kp_clock_now(&thread->clock); }

void kprof_set_time(int64_t ns) { atomic_store(&kp_held_ns, ns); }

const char *kprof_clock_name(void) {
    if (atomic_load(&kp_held_ns) >= 0) return "manual";
    return window_ticks ? "cycle counter" : "monotonic";
}

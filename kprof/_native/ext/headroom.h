/* Room above the recursion limit for the Python code that kprof runs on the program's stack.
 * Without it, a program that is near its limit would get a RecursionError from kprof, or lose
 * events. */
#ifndef KPROF_HEADROOM_H
#define KPROF_HEADROOM_H

#include "engine.h"

enum { HEADROOM_FRAMES = 50 }; /* as many as Python allows itself for handling an error */

/* If the calling thread is near its recursion limit, lets it go HEADROOM_FRAMES deeper. Pass the
 * result to `end_headroom`. */
static inline int *begin_headroom(void) {
#if PY_VERSION_HEX < 0x030C0000
    int *remaining = &PyThreadState_Get()->recursion_remaining;
#else
    int *remaining = &PyThreadState_Get()->py_recursion_remaining;
#endif
    if (*remaining >= HEADROOM_FRAMES) return NULL;
    *remaining += HEADROOM_FRAMES;
    return remaining;
}

static inline void end_headroom(int *remaining) {
    if (KP_UNLIKELY(remaining != NULL)) *remaining -= HEADROOM_FRAMES;
}

#endif

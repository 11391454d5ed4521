/* The sampler's way to a task's track. engine.h declares the rest of task_index.c. */
#ifndef KPROF_TASK_INDEX_H
#define KPROF_TASK_INDEX_H

#include "sampler.h"

/* The `task_track` of `kp_interpreter`. */
uintptr_t read_indexed_track(kp_memory *memory, uintptr_t state);

#endif

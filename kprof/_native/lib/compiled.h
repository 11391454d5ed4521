/* The functions that code compiled by numba calls. numba's cache keeps that code across kprof
 * upgrades, so the kprof_v1_* names, their arguments and kp_site must never change. Add a new
 * version beside them instead. */
#ifndef KPROF_COMPILED_H
#define KPROF_COMPILED_H

#include "kprof.h"

/* One annotation in the source, stored in the compiled code. It holds text and not a label id,
 * since ids differ between processes. */
typedef struct {
    _Atomic uint32_t label; /* 0 until the text is interned, at first use */
    uint32_t category, dev_id, line, name_size, file_size;
    char text[]; /* the name, then the file */
} kp_site;

/* If `width` is 0, the name is the site's. If it is 1, 2 or 4, the name was computed at run time,
 * and is the `length` code points, of `width` bytes each, at `chars`. */
#define KP_SITE_ARGUMENTS kp_site *site, const void *chars, int64_t length, int32_t width

/* Begins a span. Returns a token for `kprof_v1_end`, or 0 if there is nothing to end. A negative
 * `bytes` or `flops` means that it was not declared. */
KP_API uint64_t kprof_v1_begin(KP_SITE_ARGUMENTS, int64_t bytes, int64_t flops);
KP_API void kprof_v1_end(uint64_t token);
/* Pushes a region. Returns a token with which `kprof_v1_unwind` ends this region and those that
 * were pushed after it, or 0. */
KP_API uint64_t kprof_v1_push(KP_SITE_ARGUMENTS);
KP_API void kprof_v1_unwind(uint64_t token);
KP_API void kprof_v1_pop(KP_SITE_ARGUMENTS);
KP_API void kprof_v1_mark(KP_SITE_ARGUMENTS);

/* The types of a loop's body, and of the `parallel_for` and `get_thread_id` functions that all of
 * numba's threading layers have. */
typedef void kp_loop_body(char **args, size_t *dimensions, size_t *steps, void *data);
typedef void kp_parallel_for(kp_loop_body *body, char **args, size_t *dimensions, size_t *steps,
                             void *data, size_t inner_ndim, size_t array_count, int threads);
typedef int kp_thread_number(void);

/* Returns a wrapper for `original` that times a loop's workers, and nests their spans under the
 * launching span. `exclusive` is the layer's get_thread_id if the layer can run only one loop at a
 * time, and otherwise NULL. */
KP_API kp_parallel_for *kprof_watch_parallel_for(kp_parallel_for *original,
                                                 kp_thread_number *exclusive);
/* Sets the label of the loop whose body is at this address. */
KP_API void kprof_name_loop(uintptr_t body, uint32_t label);
/* Sets whether loops with no annotation inside them are recorded. */
KP_API void kprof_record_all_loops(bool all);

#endif

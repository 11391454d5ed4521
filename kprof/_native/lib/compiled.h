/* What compiled code calls. Cached code outlives a release, so these names, their arguments and
 * kp_site never change: a new form gets a new version beside this one. */
#ifndef KPROF_COMPILED_H
#define KPROF_COMPILED_H

#include "kprof.h"

/* One annotation in the source. It holds the name's bytes; the id is found in each process. */
typedef struct {
    _Atomic uint32_t label;
    uint32_t category, dev_id, line, name_size, file_size;
    char text[]; /* the name, then the file */
} kp_site;

/* With a `width` of 1, 2 or 4, the name is the `length` code points at `chars`, not the site's. */
#define KP_SITE_ARGUMENTS kp_site *site, const void *chars, int64_t length, int32_t width

/* Returns a token for `kprof_v1_end`, or 0. Negative `bytes` and `flops` are not declared. */
KP_API uint64_t kprof_v1_begin(KP_SITE_ARGUMENTS, int64_t bytes, int64_t flops);
KP_API void kprof_v1_end(uint64_t token);
/* Returns a token with which `kprof_v1_unwind` ends this region and later ones, or 0. */
KP_API uint64_t kprof_v1_push(KP_SITE_ARGUMENTS);
KP_API void kprof_v1_unwind(uint64_t token);
KP_API void kprof_v1_pop(KP_SITE_ARGUMENTS);
KP_API void kprof_v1_mark(KP_SITE_ARGUMENTS);

/* numba's threading layers all have this entry point. */
typedef void kp_loop_body(char **args, size_t *dimensions, size_t *steps, void *data);
typedef void kp_parallel_for(kp_loop_body *body, char **args, size_t *dimensions, size_t *steps,
                             void *data, size_t inner_ndim, size_t array_count, int threads);
typedef int kp_thread_number(void);

/* Returns a stand-in for `original` that times its workers, and links their spans to its caller.
 * `exclusive` is the layer's get_thread_id if it takes one loop at a time, and else NULL. */
KP_API kp_parallel_for *kprof_watch_parallel_for(kp_parallel_for *original,
                                                 kp_thread_number *exclusive);
KP_API void kprof_name_loop(uintptr_t body, uint32_t label);
/* Whether loops with no annotation inside them are recorded. */
KP_API void kprof_record_all_loops(bool all);

#endif

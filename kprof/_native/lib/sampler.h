/* The line sampler's interface. sampler/sampling.h describes how it works.
 *
 * The sampler knows nothing of Python. The Python module gives it a `kp_interpreter`, and a
 * program without Python gets native stacks only. */
#ifndef KPROF_SAMPLER_H
#define KPROF_SAMPLER_H

#include <sys/types.h>

#include "kprof.h"

/* The unwinder understands only x86-64, and the timers need Linux. */
#if defined(__linux__) && defined(__x86_64__) && defined(__GLIBC__)
#define KP_HAS_SAMPLER 1
#else
#define KP_HAS_SAMPLER 0
#endif

enum { KP_DEFAULT_RATE = 250, KP_MAX_RATE = 10000 }; /* samples for each second of CPU time */
enum { KP_PAGE_SIZE = 4096, KP_CACHED_PAGES = 12 };

/* Reads this process's memory through the kernel, so that a bad address gives an error instead of
 * a crash. It keeps the last few pages that it copied. It is safe in a signal handler. */
typedef struct {
    pid_t thread_id; /* of the thread that uses it */
    unsigned oldest; /* the page to replace next */
    uintptr_t addresses[KP_CACHED_PAGES];
    bool was_used[KP_CACHED_PAGES]; /* since the page was copied */
    uint8_t pages[KP_CACHED_PAGES][KP_PAGE_SIZE];
} kp_memory;

/* Discards the cached pages. */
KP_API void kprof_memory_reset(kp_memory *memory, pid_t thread_id);
/* Reloads the cached pages that were used, in one system call, and discards the others. A sample
 * mostly needs the same pages as the one before, and one call per page takes twice as long. */
KP_API void kprof_memory_prefetch(kp_memory *memory, pid_t thread_id);
/* Copies `size` bytes from `address`. Returns false if any of them cannot be read. */
KP_API bool kprof_memory_read(kp_memory *memory, uintptr_t address, void *out, size_t size);

/* A frame of the interpreter, as two addresses that may no longer be valid. Only the functions of
 * `kp_interpreter` look inside them, and may keep more in their unused bits. */
typedef struct {
    uintptr_t code, instruction;
} kp_python_frame;

/* Receives a thread's id in the operating system, and its state in the interpreter. */
typedef void kp_thread_visitor(pid_t thread_id, uintptr_t state);

/* How the sampler reads an interpreter. None of these functions may take the GIL. */
typedef struct {
    /* Returns the calling thread's state, or 0. It runs in a signal handler. */
    uintptr_t (*current_state)(void);
    /* Stores a thread's frames, innermost first, and returns how many. `stack_limit` receives an
     * address in the native frame of the interpreter loop that runs the innermost one, or 0.
     * It runs in a signal handler. */
    unsigned (*read_stack)(kp_memory *memory, uintptr_t state, kp_python_frame *frames,
                           unsigned capacity, uintptr_t *stack_limit);
    /* Calls `visit` for each thread that is running Python code. */
    void (*list_threads)(kp_memory *memory, kp_thread_visitor *visit);
    /* Returns the label of a frame's function and stores its line, or returns 0. */
    uint32_t (*describe)(kp_memory *memory, kp_python_frame frame, uint32_t *line);
    /* Returns the address of the `kp_track` of the task that a thread is running, or 0 if it knows
     * of none. It runs in a signal handler. */
    uintptr_t (*task_track)(kp_memory *memory, uintptr_t state);
} kp_interpreter;

/* One function of a compiled object: where it is, and where its unwinding instructions are. */
typedef struct {
    uint32_t start, size; /* within the object's code */
    uint32_t fde, cie;    /* the offsets of these DWARF entries within the object file */
} kp_unwind_entry;

KP_API void kprof_sampler_set_interpreter(const kp_interpreter *interpreter);

/* Starts writing samples to a sink. The first sink sets the rate. Returns NULL, or the reason why
 * this process cannot be sampled. */
KP_API const char *kprof_sampler_start(int sink, unsigned rate);
/* Writes the samples that are waiting, and writes no more to this sink. */
KP_API void kprof_sampler_stop(int sink);
/* Returns whether the sampler writes to any sink. */
KP_API bool kprof_sampler_is_on(void);

/* End and restart the sampler's own thread, so that a fork does not see it. The next sample covers
 * the CPU time in between. A forked child must call the second to be sampled. */
KP_API void kprof_sampler_suspend(void);
KP_API void kprof_sampler_resume(void);
/* Leaves one thread of kprof's own out of the samples, or none if `id` is 0. `id` is the operating
 * system's, and the thread must block all signals, so that it has no timer. */
KP_API void kprof_sampler_ignore_thread(int id);

/* Registers machine code that was compiled at run time. `object` is its ELF file, which is copied,
 * and `entries` are sorted by their start. Returns false if there is no room. */
KP_API bool kprof_sampler_add_object(kp_text object, uintptr_t address, size_t size,
                                     const kp_unwind_entry *entries, size_t entry_count);
/* Saves a source file's text in each sink that gets samples. */
KP_API void kprof_sampler_save_source(kp_thread *thread, kp_text path, kp_text text);

#endif

/* Declarations that the sampler's files share. Include it first.
 *
 * Each thread of the program has a timer on its own CPU clock (timers.c). The timer's signal
 * handler copies the thread's Python frames, native frames and open spans into a queue
 * (capture.c, unwind.c). The handler takes no lock, allocates nothing, and reads all memory that
 * could be invalid through the kernel (memory.c).
 *
 * One background thread, the collector, wakes about every 10 ms (collector.c). It turns the queued
 * samples into records (records.c), finds new threads and libraries (modules.c), and samples the
 * threads that are blocked, which no CPU timer would reach (observer.c, procfs.c). */
#ifndef KPROF_SAMPLING_H
#define KPROF_SAMPLING_H

#include "internal.h"

#include <signal.h>
#include <ucontext.h>

#include "sampler.h"

/* By default this signal is ignored. So it cannot kill a program that resets its signal handlers
 * or calls exec, and SIGPROF stays free for the program's own use. */
#define KP_SAMPLE_SIGNAL SIGURG

enum {
    KP_MAX_PYTHON_FRAMES = 256, /* a deeper stack keeps its innermost frames */
    KP_MAX_NATIVE_FRAMES = 64,
    KP_MAX_BORROWED_FRAMES = 8, /* compiled frames that a pool's worker takes from its launcher */
    KP_MAX_SPANS = 256, /* deeper spans are left out, as they are for a parallel loop's workers */
    KP_QUEUE_LENGTH = 32,
    KP_CACHED_RULES = 512,
    KP_RECENT_RULES = 16,
    KP_LOCKSTEP_BUCKETS = 32,
};

typedef struct kp_sampled_thread kp_sampled_thread;

/* A shared library, the executable, or an object that was compiled at run time. */
typedef struct {
    uintptr_t start, end; /* of its machine code */
    uintptr_t base;       /* an address less this is the address within its file */
    _Atomic bool loaded;
    /* The thread that was last sampled in this module with Python frames below it. If the module
     * has a thread pool, the pool is probably working for that thread. */
    kp_sampled_thread *_Atomic last_caller;
    /* That thread's Python instruction then, and the compiled frames that led to this module,
     * innermost first. Each is a `kp_native_frame` as `module << 32 | offset`; 0 ends them. */
    _Atomic uintptr_t caller_instruction;
    _Atomic uint64_t caller_frames[KP_MAX_BORROWED_FRAMES];

    /* For a library or the executable: */
    uintptr_t eh_frame_header;
    char *path;
    uint64_t name_hash; /* of the name under which it was loaded */
    char build_id[65]; /* in hexadecimal; empty if it has none */
    /* For a compiled object: */
    kp_text object;
    kp_unwind_entry *entries;
    size_t entry_count;

    _Atomic uint32_t saved_epoch; /* the `kp_saving_epoch` at which it was last saved */

    /* Only the collector uses these. */
    bool listed;    /* whether the latest listing of libraries had it */
    uint32_t label; /* 0 until a sample needs it */
} kp_module;

/* A frame of machine code. `module` is an index plus 1, or 0 for unknown code. `offset` is that of
 * the instruction in a compiled object, and of the function's start in a library whose tables give
 * that. */
typedef struct {
    uint32_t module, offset;
} kp_native_frame;

/* One sample, before it is turned into a record. */
typedef struct {
    int64_t time_ns, weight_ns;
    uint32_t epoch;
    uint8_t flags;     /* KP_SAMPLE_* */
    bool is_compiling; /* whether the innermost of `spans`, if there are any, is a compilation */
    unsigned python_count, native_count, span_count;
    uint32_t parents[KP_MAX_SINKS]; /* for a loop's worker, the launching span's call path */
    struct {
        uint32_t label, epoch;
    } spans[KP_MAX_SPANS];                        /* outermost first */
    kp_native_frame native[KP_MAX_NATIVE_FRAMES]; /* innermost first */
    kp_python_frame python[KP_MAX_PYTHON_FRAMES]; /* innermost first */
} kp_sample;

/* How to find a frame's caller, for the addresses from `start` up to `end`. The canonical frame
 * address (CFA) is the stack pointer's value before the call. */
typedef struct {
    uintptr_t start, end;
    kp_native_frame function;
    int32_t cfa_offset, rbp_offset;
    int8_t cfa_register; /* a DWARF register number, or -1 if kprof cannot compute the CFA */
    bool cfa_is_indirect;
    uint8_t rbp_location;
    bool is_outermost;
    bool is_gap; /* the tables skip these addresses, so `function` has only the module */
} kp_unwind_rule;

/* One thread's unwinding state. */
typedef struct {
    uint32_t modules_version; /* for which the rules hold */
    kp_unwind_rule rules[KP_CACHED_RULES];  /* by address */
    kp_unwind_rule recent[KP_RECENT_RULES]; /* the latest that were read from the tables */
    unsigned read_count;
} kp_unwinder;

/* The sampler's state for one thread of the program. It is reused, and never freed. */
struct kp_sampled_thread {
    kp_sampled_thread *next;
    _Atomic pid_t id; /* in the operating system; 0 while this is unused */
    _Atomic int64_t sampled_cpu_ns; /* the reading of its CPU clock up to which it has samples */
    _Atomic uintptr_t python_state;
    kp_thread *_Atomic recorder; /* its state in the recorder, if it has emitted events */

    /* The handler adds to the queue, and the collector takes from it. */
    _Atomic uint32_t added, taken;

    /* Only the collector uses these. */
    bool listed;    /* whether the latest listing of threads had it */
    bool has_ended; /* the main thread stays in the listing after it has ended */
    int timer, perf_event; /* -1 if there is none */
    bool blocks_signal;
    int64_t observed_ns, observed_cpu_ns; /* the clocks at the latest observation */
    bool is_waiting;
    bool is_pool_worker; /* whether a sample of this round had to borrow its Python frames */
    int64_t waited_ns, unwritten_wait_ns; /* of the current wait */
    int64_t charged_until_ns; /* see `uncharged_wait_ns` in observer.c */
    kp_sample waiting_sample;
    struct { /* how often the timer and the collector saw each line; see observer.c */
        uint32_t timer[KP_LOCKSTEP_BUCKETS], probed[KP_LOCKSTEP_BUCKETS], probes;
        uint32_t latest_label; /* of the timer's latest sample in this round, or 0 */
    } lockstep;

    /* Only the handler uses these. */
    int64_t resting_until_ns; /* it takes no sample before this time */
    kp_memory memory;
    kp_unwinder unwinder;
    kp_sample queue[KP_QUEUE_LENGTH];
};

/* collector.c */
extern const kp_interpreter *kp_python;  /* NULL in a program without Python */
extern _Atomic uint32_t kp_sample_sinks; /* a bit for each sink that gets samples */

/* Returns a hash of a text that is never 0. */
static inline uint64_t kp_hash_text(const char *bytes, size_t size) {
    uint64_t hash = 1;
    for (size_t i = 0; i < size; i++) hash = (hash + (uint8_t)bytes[i]) * KP_HASH_FACTOR;
    return hash | 1;
}

/* modules.c */
extern _Atomic uint32_t kp_modules_version; /* changes when a library is unloaded */
/* Lists the loaded libraries again, if any has been loaded or unloaded. */
void kp_modules_refresh(void);
/* Returns the index plus 1 of the module that has code at `address`, or 0. */
uint32_t kp_module_number(uintptr_t address);
kp_module *kp_module_at(uint32_t number);

/* dwarf.c */
enum { KP_DWARF_RBP = 6, KP_DWARF_RSP = 7, KP_DWARF_RETURN_ADDRESS = 16 };
/* Where the caller's rbp is: unchanged, or saved at `rbp_offset` from the CFA or from rbp. */
enum { KP_RBP_UNCHANGED, KP_RBP_AT_CFA, KP_RBP_AT_RBP };
/* Reads the rule for `address` from its module's tables. Returns false if they have none, unless
 * they show the gap that it is in. */
bool kp_dwarf_rule(kp_memory *memory, uint32_t module_number, uintptr_t address,
                   kp_unwind_rule *rule);

/* unwind.c */
/* Stores the native frames of an interrupted thread, up to the one that contains `stack_limit` if
 * that is not 0. Returns how many. */
unsigned kp_unwind(kp_unwinder *unwinder, kp_memory *memory, const ucontext_t *context,
                   uintptr_t stack_limit, kp_native_frame *frames);

/* timers.c */
extern kp_sampled_thread *_Atomic kp_sampled_threads; /* a list that only grows, at its head */
kp_sampled_thread *kp_sampled_thread_with_id(pid_t id);
/* Returns a thread's CPU time, or -1 if it has ended. */
int64_t kp_cpu_ns(pid_t id);
/* Chooses between CPU timers and perf events. Returns the rate that they can reach. */
unsigned kp_timers_open(unsigned rate, bool can_use_perf);
/* Starts timers for new threads, and forgets those that have ended. With `from_now`, no thread's
 * earlier time is sampled. Returns the number of threads that are alive. */
unsigned kp_timers_refresh(bool from_now);
void kp_timer_stop(kp_sampled_thread *thread);
void kp_timers_stop_all(void);
/* Forgets every thread, in a forked child. */
void kp_timers_forget_threads(void);

/* procfs.c */
/* Returns the scheduler's letter for a thread's state: R if it runs or waits for a core. */
char kp_scheduler_state(pid_t id);
/* Returns whether a thread blocks the sampler's signal, or may be waiting for it. */
bool kp_blocks_signal(pid_t id);
/* Returns how long a thread has waited for a core, or 0 if the kernel does not say. */
int64_t kp_run_queue_ns(pid_t id);
/* Returns how many threads the process has, or 0 if that is unknown. */
unsigned kp_thread_count(void);

/* capture.c */
/* Installs the signal handler, unless the program has its own. Returns whether it is installed.
 * `was_missing` receives whether it had to be installed. */
bool kp_handler_install(bool *was_missing);
/* Gives the signal its default action again, unless the program has set another. */
void kp_handler_remove(void);
/* Discards the signal wherever it is pending. Stop all timers first: on older kernels, one whose
 * signal is discarded never fires again. */
void kp_discard_pending_signals(void);
/* Fills in a sample with the Python frames and open spans of a thread other than the caller. */
void kp_capture_other_thread(kp_memory *memory, kp_sampled_thread *thread, kp_sample *sample);

/* observer.c */
/* Samples the threads that the timers cannot: those that are blocked, or that block the signal.
 * Returns how many threads are running or waiting for a core. */
unsigned kp_observe_threads(kp_memory *memory);
/* Writes a thread's time waiting that has not been written yet. */
void kp_flush_waiting(kp_memory *memory, kp_sampled_thread *thread);

/* records.c */
/* Rises for each new sink, which needs its own copy of each source file and compiled object. */
extern _Atomic uint32_t kp_saving_epoch;
/* Writes the queued samples of all threads, in time order. */
void kp_write_queued_samples(kp_memory *memory);
void kp_write_sample(kp_memory *memory, kp_sampled_thread *thread, const kp_sample *sample);
/* Returns the label of a Python frame's function and line, or 0. */
uint32_t kp_python_frame_label(kp_memory *memory, kp_python_frame frame);
/* Writes metadata from the collector, in the sinks that get samples. */
void kp_write_sampler_meta(const char *key, const char *value);
/* Makes the next samples save their sources and objects again, since a sink is new. `is_only`
 * says that no other sink gets samples. */
void kp_records_begin_sink(bool is_only);
/* Unmaps the collector's chunk of a sink. */
void kp_records_end_sink(int sink);

#endif

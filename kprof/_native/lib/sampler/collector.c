/* Starting and stopping the sampler, and the loop of its background thread, the collector. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "pause.h"
#include "usage.h"

/* The mean time between rounds: usually, and while the program keeps all its cores busy. */
enum { MEAN_ROUND_NS = 10000000, MEAN_BUSY_ROUND_NS = 32000000 };
enum { COLLECTOR_STACK_BYTES = 512 << 10 };
/* These are missing from older headers. */
enum { SYSCALL_CLOSE_RANGE = 436, CLOSE_RANGE_UNSHARE_FLAG = 2 };
/* The values of `collector_state`. */
enum { STARTING, RUNNING, STOPPING };
/* The values of `loader_state`. */
enum { OUTSIDE_LOADER, INSIDE_LOADER, ABANDONED };
enum { PATIENCE_SECONDS = 1 }; /* how long the program waits for a collector that may be stuck */

const kp_interpreter *kp_python;
_Atomic uint32_t kp_sample_sinks;

/* Guards the variables below, and orders starting, stopping and suspending. */
static pthread_mutex_t control_lock = PTHREAD_MUTEX_INITIALIZER;
/* Held during each round, so that a fork never copies a lock that the collector holds. */
static pthread_mutex_t round_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t collector;
static bool has_collector;
static _Atomic pid_t collector_id;
static _Atomic int collector_state, loader_state;
static unsigned wanted_rate, suspensions;
static bool is_first_round; /* since the sampler started, or the process forked */

static void wake_waiter(void) { syscall(SYS_futex, &collector_state, FUTEX_WAKE_PRIVATE, 1); }

/* Sleeps while the collector's state is `state`, for at most `timeout`. */
static void wait_while(int state, const struct timespec *timeout) {
    syscall(SYS_futex, &collector_state, FUTEX_WAIT_PRIVATE, state, timeout);
}

/* Returns the time at which the program stops waiting for the collector. */
static struct timespec deadline(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time.tv_sec += PATIENCE_SECONDS;
    return time;
}

/* Lists the libraries, which takes a lock of the dynamic loader's. That lock may never be free: a
 * fork can copy it while another thread holds it, or its holder can be waiting for the thread that
 * waits for the collector. The program then abandons the collector, and this returns false. */
static bool refresh_modules(void) {
    loader_state = INSIDE_LOADER;
    kp_modules_refresh();
    return atomic_compare_exchange_strong(&loader_state, &(int){INSIDE_LOADER}, OUTSIDE_LOADER);
}

/* The program may have reset its signal handlers, or set its own. Returns false if it set one. */
static bool keep_handler(void) {
    bool was_missing, is_installed = kp_handler_install(&was_missing);
    if (was_missing || !is_installed) kp_timers_stop_all(); /* see kp_discard_pending_signals */
    if (!is_installed)
        kp_write_sampler_meta(KP_META_SAMPLER_PROBLEM, "the program set a handler for SIGURG");
    return is_installed;
}

/* Gives the calling thread an empty table of file descriptors. The program then cannot close the
 * collector's files, and gets the same descriptor numbers as it would without kprof. */
static bool separate_descriptors(void) {
#ifdef __SANITIZE_THREAD__
    return false; /* the sanitizer would take two files with the same number for one */
#endif
    if (syscall(SYSCALL_CLOSE_RANGE, 0, ~0u, CLOSE_RANGE_UNSHARE_FLAG) == 0) return true;
    if (unshare(CLONE_FILES) != 0) return false; /* before Linux 5.9 */
    long limit = sysconf(_SC_OPEN_MAX);
    for (int file = 0; file < limit && file < 1 << 16; file++) close(file);
    return true;
}

/* Returns whether this many threads fill the cores that the program may use. Their CPU time would
 * not show that, where other processes or a hypervisor take a share of those cores. */
static bool fill_all_cores(unsigned threads) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 && (int)threads >= CPU_COUNT(&cores);
}

/* Returns the time until the next round. It is random, so that no paced loop can keep in step.
 * With no core free, a round stops one of the program's threads, and in a parallel loop the others
 * then wait for that one. So rounds are rarer then. */
static struct timespec next_round(unsigned rate, unsigned running_threads) {
    static uint64_t random = 1;
    long queue_ns = 1000000000L / rate * KP_QUEUE_LENGTH / 4;
    long mean_ns = fill_all_cores(running_threads) ? MEAN_BUSY_ROUND_NS : MEAN_ROUND_NS;
    if (mean_ns > queue_ns) mean_ns = queue_ns;
    random = random * KP_HASH_FACTOR + 1;
    return (struct timespec){.tv_nsec = mean_ns / 2 + (long)(random >> 32) % mean_ns};
}

/* Does one round's work. Returns false if the collector should end by itself. */
static bool run_round(kp_memory *memory, unsigned *running_threads) {
    if (!refresh_modules()) return false;
    kp_follow_pause_requests(); /* the program may have no event that would */
    kp_write_queued_samples(memory);
    *running_threads = kp_observe_threads(memory);
    kprof_usage_update(false);
    /* A process ends with its last thread, so the collector must not outlive the others. */
    return keep_handler() && kp_timers_refresh(false) > 0;
}

static void write_rate(unsigned rate) {
    char text[32];
    snprintf(text, sizeof text, "%u %u", rate, wanted_rate);
    kp_write_sampler_meta(KP_META_SAMPLER_RATE, text);
}

/* Stops the timers, and writes the samples that are left. */
static void finish(kp_memory *memory) {
    kp_timers_stop_all();
    kp_discard_pending_signals();
    if (!refresh_modules()) return;
    kp_write_queued_samples(memory);
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next) {
        if (thread->id) kp_flush_waiting(memory, thread);
        thread->blocks_signal = false; /* the next collector looks again */
    }
}

static void *collect(void *unused) {
    static kp_memory memory;
    pthread_setname_np(pthread_self(), "kprof sampler");
    kp_has_own_descriptors = separate_descriptors();
    collector_id = kp_thread_id();
    kprof_memory_reset(&memory, collector_id);

    pthread_mutex_lock(&round_lock);
    unsigned rate = kp_timers_open(wanted_rate, kp_has_own_descriptors);
    bool continues = refresh_modules() && keep_handler();
    if (continues) {
        kp_timers_refresh(is_first_round);
        is_first_round = false;
        if (wanted_rate > KP_DEFAULT_RATE && rate < wanted_rate) write_rate(rate);
    }
    atomic_compare_exchange_strong(&collector_state, &(int){STARTING}, RUNNING);
    wake_waiter();

    unsigned running_threads = 0;
    while (continues && collector_state == RUNNING) {
        struct timespec timeout = next_round(rate, running_threads);
        pthread_mutex_unlock(&round_lock);
        wait_while(RUNNING, &timeout);
        pthread_mutex_lock(&round_lock);
        if (collector_state == RUNNING) continues = run_round(&memory, &running_threads);
    }
    if (loader_state != ABANDONED) finish(&memory);
    pthread_mutex_unlock(&round_lock);
    return unused;
}

/* Starts the collector, and waits until every thread has a timer. */
static bool start_collector(void) {
    pthread_attr_t attributes;
    sigset_t all_signals, signals;
    if (loader_state == ABANDONED) return false;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, COLLECTOR_STACK_BYTES);
    pthread_mutex_lock(&round_lock); /* it must not look at this thread's mask just yet */
    /* It inherits this mask, so that it never takes a signal that is meant for the program. */
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &signals);
    collector_state = STARTING;
    int error = pthread_create(&collector, &attributes, collect, NULL);
    /* Large thread-local variables count against the stack's size. */
    if (error == EINVAL) error = pthread_create(&collector, NULL, collect, NULL);
    pthread_sigmask(SIG_SETMASK, &signals, NULL);
    pthread_mutex_unlock(&round_lock);
    pthread_attr_destroy(&attributes);
    has_collector = !error;
    int64_t until_ns = kp_system_ns(CLOCK_MONOTONIC) + PATIENCE_SECONDS * 1000000000L;
    while (!error && collector_state == STARTING && kp_system_ns(CLOCK_MONOTONIC) < until_ns)
        wait_while(STARTING, &(struct timespec){.tv_sec = PATIENCE_SECONDS});
    return !error;
}

/* Waits for the collector to end. Returns false if it had to be abandoned; see refresh_modules. */
static bool join_collector(void) {
    for (;;) {
        struct timespec until = deadline();
        if (pthread_timedjoin_np(collector, NULL, &until) != ETIMEDOUT) return true;
        /* One that only lacks a core, or is stopped with the whole process, is not asleep. */
        if (kp_scheduler_state(collector_id) == 'S' &&
            atomic_compare_exchange_strong(&loader_state, &(int){INSIDE_LOADER}, ABANDONED))
            break;
    }
    pthread_detach(collector);
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next)
        thread->perf_event = -1; /* that is the collector's descriptor, and not this thread's */
    kp_timers_stop_all();
    kp_thread *thread = kprof_thread();
    static const char key[] = KP_META_SAMPLER_PROBLEM, why[] = "the dynamic loader stayed locked";
    if (thread) kprof_meta(thread, (kp_text){key, sizeof key - 1}, (kp_text){why, sizeof why - 1});
    return false;
}

static void end_collector(void) {
    if (!has_collector) return;
    has_collector = false;
    collector_state = STOPPING;
    wake_waiter();
    if (!join_collector()) return;
    /* The kernel counts the thread for a moment longer, and Python would warn of it at a fork. */
    for (int i = 0; i < 1000 && syscall(SYS_tgkill, getpid(), collector_id, 0) == 0; i++)
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
}

/* Whether the calling thread's fork got each lock. */
static _Thread_local bool fork_has_control_lock, fork_has_round_lock;

/* Takes a lock, unless the collector is stuck in the loader. Returns whether it did. */
static bool lock_for_fork(pthread_mutex_t *lock) {
    while (loader_state != ABANDONED) {
        struct timespec until = deadline();
        if (pthread_mutex_timedlock(lock, &until) == 0) return true;
        if (loader_state == INSIDE_LOADER && kp_scheduler_state(collector_id) == 'S') break;
    }
    return false;
}

static void before_fork(void) {
    fork_has_control_lock = lock_for_fork(&control_lock);
    fork_has_round_lock = lock_for_fork(&round_lock);
}

static void after_fork_in_parent(void) {
    if (fork_has_round_lock) pthread_mutex_unlock(&round_lock);
    if (fork_has_control_lock) pthread_mutex_unlock(&control_lock);
}

/* The child has no timers and no collector, and its sinks will have new files. */
static void after_fork_in_child(void) {
    has_collector = false;
    suspensions = 1;
    is_first_round = true;
    kp_timers_forget_threads();
    kp_records_begin_sink(true);
    after_fork_in_parent();
    if (!fork_has_control_lock) pthread_mutex_init(&control_lock, NULL);
    if (!fork_has_round_lock) loader_state = ABANDONED; /* the loader's lock is held here too */
}

/* This comes after the recorder's own, so that `round_lock` is taken before `kp_lock`. */
static void register_fork_handlers(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static const char *check_system(void) {
    static kp_memory memory;
    unsigned copy;
    bool was_missing;
    if (loader_state == ABANDONED) return "the dynamic loader stayed locked";
    kprof_memory_reset(&memory, kp_thread_id());
    if (!kprof_memory_read(&memory, (uintptr_t)&wanted_rate, &copy, sizeof copy))
        return "this system forbids process_vm_readv";
    /* In a process-id namespace without its own /proc, the ids in /proc would be another's. */
    char path[48];
    snprintf(path, sizeof path, "/proc/self/task/%d", (int)memory.thread_id);
    if (access(path, F_OK) != 0) return "/proc does not list this process's threads";
    return kp_handler_install(&was_missing) ? NULL : "the program has a handler for SIGURG";
}

void kprof_sampler_set_interpreter(const kp_interpreter *interpreter) { kp_python = interpreter; }

bool kprof_sampler_is_on(void) { return kp_sample_sinks; }

const char *kprof_sampler_start(int sink, unsigned rate) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handlers);
    pthread_mutex_lock(&control_lock);
    const char *problem = check_system();
    if (!problem) {
        end_collector();
        if (!kp_sample_sinks) {
            wanted_rate = rate < 1 ? 1 : rate > KP_MAX_RATE ? KP_MAX_RATE : rate;
            is_first_round = true;
            suspensions = 0;
        }
        kp_records_begin_sink(!kp_sample_sinks);
        kp_sample_sinks |= 1u << sink;
        if (!suspensions && !start_collector()) {
            problem = "no thread could be started";
            kp_sample_sinks &= ~(1u << sink);
        }
    }
    pthread_mutex_unlock(&control_lock);
    return problem;
}

void kprof_sampler_stop(int sink) {
    pthread_mutex_lock(&control_lock);
    if (kp_sample_sinks >> sink & 1) {
        end_collector();
        kp_sample_sinks &= ~(1u << sink);
        kp_records_end_sink(sink);
        if (kp_sample_sinks && !suspensions) start_collector();
        if (!kp_sample_sinks) kp_handler_remove();
    }
    pthread_mutex_unlock(&control_lock);
}

void kprof_sampler_suspend(void) {
    pthread_mutex_lock(&control_lock);
    suspensions++;
    end_collector();
    pthread_mutex_unlock(&control_lock);
}

void kprof_sampler_resume(void) {
    pthread_mutex_lock(&control_lock);
    if (suspensions) suspensions--;
    if (kp_sample_sinks && !suspensions && !has_collector) start_collector();
    pthread_mutex_unlock(&control_lock);
}

#else

void kprof_sampler_set_interpreter(const kp_interpreter *interpreter) { (void)interpreter; }

const char *kprof_sampler_start(int sink, unsigned rate) {
    (void)sink, (void)rate;
    return "the sampler needs Linux on x86-64, with glibc";
}

void kprof_sampler_stop(int sink) { (void)sink; }

bool kprof_sampler_is_on(void) { return false; }

#endif

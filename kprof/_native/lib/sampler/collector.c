/* Starting and stopping the sampler, and the loop of its background thread, the collector. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MEAN_ROUND_NS = 10000000, COLLECTOR_STACK_BYTES = 512 << 10 };
/* These are missing from older headers. */
enum { SYSCALL_CLOSE_RANGE = 436, CLOSE_RANGE_UNSHARE_FLAG = 2 };
/* The values of `collector_state`. */
enum { STARTING, RUNNING, STOPPING };

const kp_interpreter *kp_python;
_Atomic uint32_t kp_sample_sinks;

/* Guards the variables below, and orders starting, stopping and suspending. */
static pthread_mutex_t control_lock = PTHREAD_MUTEX_INITIALIZER;
/* Held during each round, so that a fork never copies a lock that the collector holds. */
static pthread_mutex_t round_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t collector;
static pid_t collector_id; /* 0 if there is no such thread */
static _Atomic int collector_state;
static unsigned wanted_rate, suspensions;
static bool is_first_round; /* since the sampler started, or the process forked */

static void set_state(int state) {
    collector_state = state;
    syscall(SYS_futex, &collector_state, FUTEX_WAKE_PRIVATE, 1);
}

/* Sleeps while the collector's state is `state`, for at most `timeout` if that is not NULL. */
static void wait_while(int state, const struct timespec *timeout) {
    syscall(SYS_futex, &collector_state, FUTEX_WAIT_PRIVATE, state, timeout);
}

static bool handler_is_ours(void) {
    struct sigaction action;
    sigaction(KP_SAMPLE_SIGNAL, NULL, &action);
    return action.sa_sigaction == kp_on_sample_signal;
}

/* Installs the handler, unless the program has its own. Returns whether it is installed. */
static bool install_handler(void) {
    struct sigaction action;
    sigaction(KP_SAMPLE_SIGNAL, NULL, &action);
    if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) return handler_is_ours();
    action.sa_sigaction = kp_on_sample_signal;
    action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
    sigemptyset(&action.sa_mask);
    return sigaction(KP_SAMPLE_SIGNAL, &action, NULL) == 0;
}

/* Gives the calling thread an empty table of file descriptors. The program then cannot close the
 * collector's files, and gets the same descriptor numbers as it would without kprof. */
static bool separate_descriptors(void) {
    if (syscall(SYSCALL_CLOSE_RANGE, 0, ~0u, CLOSE_RANGE_UNSHARE_FLAG) == 0) return true;
    if (unshare(CLONE_FILES) != 0) return false; /* before Linux 5.9 */
    long limit = sysconf(_SC_OPEN_MAX);
    for (int file = 0; file < limit && file < 1 << 16; file++) close(file);
    return true;
}

/* Returns the time until the next round. It is random, so that no paced loop can keep in step. */
static struct timespec next_round(unsigned rate) {
    static uint64_t random = 1;
    long queue_ns = 1000000000L / rate * KP_QUEUE_LENGTH / 4;
    long mean_ns = queue_ns < MEAN_ROUND_NS ? queue_ns : MEAN_ROUND_NS;
    random = random * KP_HASH_FACTOR + 1;
    return (struct timespec){.tv_nsec = mean_ns / 2 + (long)(random >> 32) % mean_ns};
}

/* Does one round's work. Returns false if the collector should end by itself. */
static bool run_round(kp_memory *memory) {
    kp_modules_refresh();
    kp_write_queued_samples(memory);
    kp_observe_threads(memory);
    if (!install_handler()) { /* the program may have reset its handlers, or set its own */
        kp_write_sampler_meta(KP_META_SAMPLER_PROBLEM, "the program set a handler for SIGURG");
        return false;
    }
    /* A process ends with its last thread, so the collector must not outlive the others. */
    return kp_timers_refresh(false) > 0;
}

static void write_rate(unsigned rate) {
    char text[32];
    snprintf(text, sizeof text, "%u %u", rate, wanted_rate);
    kp_write_sampler_meta(KP_META_SAMPLER_RATE, text);
}

static void *collect(void *unused) {
    static kp_memory memory;
    pthread_setname_np(pthread_self(), "kprof sampler");
    kp_has_own_descriptors = separate_descriptors();
    collector_id = kp_thread_id();
    kp_memory_reset(&memory, collector_id);

    pthread_mutex_lock(&round_lock);
    unsigned rate = kp_timers_open(wanted_rate, kp_has_own_descriptors);
    kp_modules_refresh();
    kp_timers_refresh(is_first_round);
    is_first_round = false;
    set_state(RUNNING);
    if (wanted_rate > KP_DEFAULT_RATE && rate < wanted_rate) write_rate(rate);

    for (bool continues = true; continues && collector_state == RUNNING;) {
        struct timespec timeout = next_round(rate);
        pthread_mutex_unlock(&round_lock);
        wait_while(RUNNING, &timeout);
        pthread_mutex_lock(&round_lock);
        if (collector_state == RUNNING) continues = run_round(&memory);
    }
    kp_timers_close();
    kp_modules_refresh();
    kp_write_queued_samples(&memory);
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next)
        if (thread->id) kp_flush_waiting(&memory, thread);
    pthread_mutex_unlock(&round_lock);
    return unused;
}

/* Starts the collector, and waits until every thread has a timer. */
static bool start_collector(void) {
    pthread_attr_t attributes;
    sigset_t all_signals, signals;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, COLLECTOR_STACK_BYTES);
    /* It inherits this mask, so that it never takes a signal that is meant for the program. */
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &signals);
    collector_state = STARTING;
    int error = pthread_create(&collector, &attributes, collect, NULL);
    /* Large thread-local variables count against the stack's size. */
    if (error == EINVAL) error = pthread_create(&collector, NULL, collect, NULL);
    pthread_sigmask(SIG_SETMASK, &signals, NULL);
    pthread_attr_destroy(&attributes);
    while (!error && collector_state == STARTING) wait_while(STARTING, NULL);
    return !error;
}

static void end_collector(void) {
    if (!collector_id) return;
    set_state(STOPPING);
    pthread_join(collector, NULL);
    /* The kernel counts the thread for a moment longer, and Python would warn of it at a fork. */
    for (int i = 0; i < 1000 && syscall(SYS_tgkill, getpid(), collector_id, 0) == 0; i++)
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
    collector_id = 0;
}

static void before_fork(void) {
    pthread_mutex_lock(&control_lock);
    pthread_mutex_lock(&round_lock);
}

static void after_fork_in_parent(void) {
    pthread_mutex_unlock(&round_lock);
    pthread_mutex_unlock(&control_lock);
}

/* The child has no timers and no collector, and its sinks will have new files. */
static void after_fork_in_child(void) {
    collector_id = 0;
    suspensions = 1;
    is_first_round = true;
    kp_timers_forget_threads();
    kp_records_begin_sink();
    after_fork_in_parent();
}

/* This comes after the recorder's own, so that `round_lock` is taken before `kp_lock`. */
static void register_fork_handlers(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static const char *check_system(void) {
    static kp_memory memory;
    unsigned copy;
    kp_memory_reset(&memory, kp_thread_id());
    if (!kprof_memory_read(&memory, (uintptr_t)&wanted_rate, &copy, sizeof copy))
        return "this system forbids process_vm_readv";
    /* In a process-id namespace without its own /proc, the ids in /proc would be another's. */
    char path[48];
    snprintf(path, sizeof path, "/proc/self/task/%d", (int)memory.thread_id);
    if (access(path, F_OK) != 0) return "/proc does not list this process's threads";
    return install_handler() ? NULL : "the program has a handler for SIGURG";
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
            kp_timers_forget_threads();
        }
        kp_records_begin_sink();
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
        if (!kp_sample_sinks && handler_is_ours()) signal(KP_SAMPLE_SIGNAL, SIG_DFL);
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
    if (kp_sample_sinks && !suspensions && !collector_id) start_collector();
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

/* Finding the program's threads, and giving each a timer that signals it as it uses the CPU.
 *
 * A timer on the wall clock would interrupt system calls, and so change the program. A CPU timer
 * does not, but it fires only on the kernel's tick. Higher rates use a perf event, which cannot
 * fire while the thread is in the kernel, and which some systems forbid. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <dirent.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NS_PER_SECOND = 1000000000, CACHED_IDS = 1 << 13, SPARE_DESCRIPTORS = 16 };

kp_sampled_thread *_Atomic kp_sampled_threads;
/* The latest thread for each remainder of an id. It saves searching the list. */
static kp_sampled_thread *_Atomic threads_by_id[CACHED_IDS];
static long period_ns;
static bool uses_perf;

kp_sampled_thread *kp_sampled_thread_with_id(pid_t id) {
    kp_sampled_thread *thread = threads_by_id[(unsigned)id % CACHED_IDS];
    if (id && !thread) return NULL;
    if (!thread || thread->id != id) thread = kp_sampled_threads;
    while (thread && thread->id != id) thread = thread->next;
    return thread;
}

/* Returns the id of a thread's CPU clock, in the kernel's encoding (see pthread_getcpuclockid). */
static clockid_t cpu_clock(pid_t id) {
    enum { SCHEDULER_CLOCK = 2, PER_THREAD = 4 };
    return (clockid_t)(~(unsigned)id << 3 | PER_THREAD | SCHEDULER_CLOCK);
}

int64_t kp_cpu_ns(pid_t id) {
    struct timespec time;
    if (clock_gettime(cpu_clock(id), &time) != 0) return -1;
    return (int64_t)time.tv_sec * NS_PER_SECOND + time.tv_nsec;
}

static int open_perf_event(pid_t id) {
    struct perf_event_attr settings = {
        .size = sizeof settings,
        .type = PERF_TYPE_SOFTWARE,
        .config = PERF_COUNT_SW_TASK_CLOCK,
        .sample_period = (uint64_t)period_ns,
        .exclude_kernel = 1,
        .exclude_hv = 1,
    };
    return (int)syscall(SYS_perf_event_open, &settings, id, -1, -1, PERF_FLAG_FD_CLOEXEC);
}

static void start_perf_event(kp_sampled_thread *thread) {
    struct rlimit limit;
    int event = open_perf_event(thread->id);
    if (event < 0) return;
    /* The collector must still be able to open the trace. */
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
        (rlim_t)event + SPARE_DESCRIPTORS > limit.rlim_cur) {
        close(event);
        return;
    }
    thread->perf_event = event;
    fcntl(event, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, thread->id});
    fcntl(event, F_SETSIG, KP_SAMPLE_SIGNAL);
    fcntl(event, F_SETFL, O_ASYNC);
}

/* These are system calls, since before glibc 2.34 the functions were in another library. */
static void start_cpu_timer(kp_sampled_thread *thread) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = KP_SAMPLE_SIGNAL};
    event._sigev_un._tid = thread->id;
    /* Count the time since the last sample, or a program that forks often would get none. */
    int64_t first_ns = period_ns - (kp_cpu_ns(thread->id) - thread->sampled_cpu_ns);
    if (first_ns < 1 || first_ns > period_ns) first_ns = 1;
    struct itimerspec times = {
        .it_interval = {period_ns / NS_PER_SECOND, period_ns % NS_PER_SECOND},
        .it_value = {first_ns / NS_PER_SECOND, first_ns % NS_PER_SECOND},
    };
    if (syscall(SYS_timer_create, cpu_clock(thread->id), &event, &thread->timer) == 0)
        syscall(SYS_timer_settime, thread->timer, 0, &times, NULL);
    else
        thread->timer = -1;
}

/* Starts a thread's timer, unless it has one or blocks the signal. */
static void start_timer(kp_sampled_thread *thread) {
    if (thread->timer >= 0 || thread->perf_event >= 0 || thread->blocks_signal) return;
    thread->blocks_signal = kp_blocks_signal(thread->id);
    if (thread->blocks_signal) return;
    if (uses_perf) start_perf_event(thread);
    if (thread->perf_event < 0) start_cpu_timer(thread);
}

void kp_timer_stop(kp_sampled_thread *thread) {
    if (thread->timer >= 0) syscall(SYS_timer_delete, thread->timer);
    if (thread->perf_event >= 0) close(thread->perf_event);
    thread->timer = thread->perf_event = -1;
}

unsigned kp_timers_open(unsigned rate, bool can_use_perf) {
    struct timespec tick;
    clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
    unsigned tick_rate = (unsigned)(NS_PER_SECOND / tick.tv_nsec);
    period_ns = NS_PER_SECOND / rate;
    uses_perf = false;
    if (can_use_perf && rate > KP_DEFAULT_RATE) {
        int trial = open_perf_event(kp_thread_id());
        uses_perf = trial >= 0;
        if (uses_perf) close(trial);
    }
    return uses_perf || rate < tick_rate ? rate : tick_rate;
}

void kp_timers_stop_all(void) {
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next)
        kp_timer_stop(thread);
}

void kp_timers_forget_threads(void) {
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next) {
        thread->id = 0;
        thread->timer = thread->perf_event = -1;
    }
}

/* Returns an unused state, or NULL. Most of its pages are never touched, and so cost nothing. */
static kp_sampled_thread *unused_state(void) {
    kp_sampled_thread *thread = kp_sampled_thread_with_id(0);
    if (thread) return thread;
    thread = mmap(NULL, sizeof *thread, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (thread == MAP_FAILED) return NULL;
    thread->next = kp_sampled_threads;
    kp_sampled_threads = thread;
    return thread;
}

/* Discards what is known of a thread. With `from_now`, its earlier CPU time is not sampled. */
static void reset_thread(kp_sampled_thread *thread, pid_t id, bool from_now) {
    thread->observed_ns = kp_system_ns(CLOCK_MONOTONIC);
    thread->observed_cpu_ns = kp_cpu_ns(id);
    thread->sampled_cpu_ns = from_now ? thread->observed_cpu_ns : 0;
    thread->charged_until_ns = thread->observed_ns - thread->observed_cpu_ns - kp_run_queue_ns(id);
    thread->python_state = 0;
    thread->recorder = NULL;
    thread->taken = thread->added;
    thread->timer = thread->perf_event = -1;
    thread->has_ended = thread->blocks_signal = thread->is_waiting = thread->is_pool_worker = false;
    thread->waited_ns = thread->unwritten_wait_ns = 0;
    memset(&thread->lockstep, 0, sizeof thread->lockstep);
    thread->id = id;
    threads_by_id[(unsigned)id % CACHED_IDS] = thread;
}

/* Marks the threads that /proc lists, and adds those that are new. A thread keeps its state from
 * one recording to the next, since its handler may still be running. */
static void list_threads(bool from_now) {
    pid_t collector_id = kp_thread_id();
    DIR *folder = opendir("/proc/self/task");
    if (!folder) return;
    for (struct dirent *entry; (entry = readdir(folder));) {
        pid_t id = atoi(entry->d_name);
        if (!id || id == collector_id) continue;
        kp_sampled_thread *known = kp_sampled_thread_with_id(id);
        kp_sampled_thread *thread = known ? known : unused_state();
        if (!thread) continue;
        if (!known || from_now) reset_thread(thread, id, from_now);
        thread->listed = true;
    }
    closedir(folder);
}

/* Returns whether a thread may have started or ended. This is cheaper than listing them. */
static bool threads_have_changed(void) {
    unsigned count = 1; /* the collector */
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next) {
        if (thread->id && thread->observed_cpu_ns < 0) return true;
        count += thread->id != 0;
    }
    return count != kp_thread_count();
}

unsigned kp_timers_refresh(bool from_now) {
    bool has_listing = from_now || threads_have_changed();
    if (has_listing) list_threads(from_now);
    unsigned alive = 0;
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next) {
        if (!thread->id) continue;
        /* A listing can miss a thread while others are ending, so ask its clock too. */
        if (!has_listing || thread->listed || kp_cpu_ns(thread->id) >= 0) {
            if (!thread->has_ended) start_timer(thread);
            alive += !thread->has_ended;
        } else if (from_now || (thread->taken == thread->added && !thread->unwritten_wait_ns)) {
            kp_timer_stop(thread);
            thread->id = 0;
        }
        thread->listed = false;
    }
    return alive;
}

#endif

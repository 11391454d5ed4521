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
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NS_PER_SECOND = 1000000000 };

kp_sampled_thread *_Atomic kp_sampled_threads;
static DIR *task_folder;
static long period_ns;
static bool uses_perf;

kp_sampled_thread *kp_sampled_thread_with_id(pid_t id) {
    kp_sampled_thread *thread = kp_sampled_threads;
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

bool kp_read_thread_file(pid_t id, const char *name, char *text, size_t capacity) {
    char path[32];
    snprintf(path, sizeof path, "%d/%s", (int)id, name);
    int file = task_folder ? openat(dirfd(task_folder), path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0) return false;
    ssize_t size = read(file, text, capacity - 1);
    close(file);
    if (size > 0) text[size] = '\0';
    return size > 0;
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
    int event = thread->perf_event = open_perf_event(thread->id);
    if (event < 0) return;
    fcntl(event, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, thread->id});
    fcntl(event, F_SETSIG, KP_SAMPLE_SIGNAL);
    fcntl(event, F_SETFL, O_ASYNC);
}

/* These are system calls, since before glibc 2.34 the functions were in another library. */
static void start_cpu_timer(kp_sampled_thread *thread) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = KP_SAMPLE_SIGNAL};
    event._sigev_un._tid = thread->id;
    struct timespec period = {period_ns / NS_PER_SECOND, period_ns % NS_PER_SECOND};
    struct itimerspec times = {.it_interval = period, .it_value = period};
    if (syscall(SYS_timer_create, cpu_clock(thread->id), &event, &thread->timer) == 0)
        syscall(SYS_timer_settime, thread->timer, 0, &times, NULL);
    else
        thread->timer = -1;
}

void kp_timer_start(kp_sampled_thread *thread) {
    if (thread->timer >= 0 || thread->perf_event >= 0) return;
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
    task_folder = opendir("/proc/self/task");
    period_ns = NS_PER_SECOND / rate;
    uses_perf = false;
    if (can_use_perf && rate > KP_DEFAULT_RATE) {
        int trial = open_perf_event(kp_thread_id());
        uses_perf = trial >= 0;
        if (uses_perf) close(trial);
    }
    return uses_perf || rate < tick_rate ? rate : tick_rate;
}

void kp_timers_close(void) {
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next)
        kp_timer_stop(thread);
    if (task_folder) closedir(task_folder);
    task_folder = NULL;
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

static kp_sampled_thread *add_thread(pid_t id, bool from_now) {
    kp_sampled_thread *thread = unused_state();
    if (!thread) return NULL;
    thread->observed_ns = kp_system_ns(CLOCK_MONOTONIC);
    thread->observed_cpu_ns = kp_cpu_ns(id);
    thread->sampled_cpu_ns = from_now ? thread->observed_cpu_ns : 0;
    thread->python_state = 0;
    thread->recorder = NULL;
    thread->taken = thread->added;
    thread->timer = thread->perf_event = -1;
    thread->has_ended = thread->blocks_signal = thread->is_waiting = false;
    thread->waited_ns = thread->unwritten_wait_ns = 0;
    memset(&thread->lockstep, 0, sizeof thread->lockstep);
    thread->id = id;
    return thread;
}

unsigned kp_timers_refresh(bool from_now) {
    if (!task_folder) return 0;
    pid_t collector_id = kp_thread_id();
    rewinddir(task_folder);
    for (struct dirent *entry; (entry = readdir(task_folder));) {
        pid_t id = atoi(entry->d_name);
        if (!id || id == collector_id) continue;
        kp_sampled_thread *thread = kp_sampled_thread_with_id(id);
        if (!thread) thread = add_thread(id, from_now);
        if (thread) thread->listed = true;
    }
    unsigned alive = 0;
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next) {
        /* A listing can miss a thread while others are ending, so ask its clock too. */
        if (thread->id && (thread->listed || kp_cpu_ns(thread->id) >= 0)) {
            if (!thread->blocks_signal && !thread->has_ended) kp_timer_start(thread);
            alive += !thread->has_ended;
        } else if (thread->id && thread->taken == thread->added && !thread->unwritten_wait_ns) {
            kp_timer_stop(thread);
            thread->id = 0;
        }
        thread->listed = false;
    }
    return alive;
}

#endif

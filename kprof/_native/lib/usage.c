/* Measuring the process's resource usage: its CPU time, its threads' wait for a core, and its peak
 * resident memory. Each sink's share goes in its file's header. This is the C version of
 * kprof/core/pyengine/usage.py, which explains the method. */
#include "internal.h"

#include "usage.h"

#ifdef __linux__

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MS = 1000000 };
enum { MIN_INTERVAL_NS = 10 * MS, MAX_INTERVAL_NS = 200 * MS, INTERVALS_PER_RUN = 20 };
enum { MIN_INTERVAL_PER_COST = 200 };
enum { MIN_ENDING_THREAD_NS = MS / 4, LONG_ENDING_THREAD_NS = 5 * MS };
enum { UNSEEN_SLACK_NS = 20 * MS };
enum { PATH_SIZE = 1024 };

/* One thread's times in the scheduler. */
typedef struct {
    pid_t id;
    bool is_kprofs; /* it is one of kprof's own threads, whose waiting delays nothing */
    bool is_alive;  /* the measurement in progress has found it */
    int64_t run_ns, wait_ns;         /* at its latest reading */
    int64_t new_run_ns, new_wait_ns; /* the parts of those that are not yet in the totals */
} thread_times;

/* The process's running totals. A sink's figures are differences of two of these. */
typedef struct {
    int64_t cpu_ns, seen_run_ns, wait_ns, delay_ns, throttled_ns;
    double weighted_threads; /* the sum of each interval's wait times its busy threads */
    int64_t peak_rss_bytes;
} totals;

typedef struct {
    bool is_measured;
    totals start;
    int64_t max_seen_rss_bytes;
} sink_usage;

/* Guards everything below. It is taken before kp_lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static thread_times *threads;
static size_t thread_count, thread_capacity;
static totals latest;
static sink_usage sinks[KP_MAX_SINKS];
static bool has_schedstat;
static int64_t rss_bytes, opened_ns;
static cpu_set_t affinity;
static _Atomic int64_t due_ns = INT64_MAX; /* of the next measurement; never, if no sink is open */

/* The tightest CPU quota among the process's control groups. */
static struct {
    bool is_known;
    int64_t millicores; /* 0 if there is none */
    char folder[PATH_SIZE];
    int64_t throttled_ns; /* the group's total at the latest reading, or -1 */
} quota;

/* Reads the start of a file as a string, which is empty if the file cannot be read. */
static char *read_text(const char *folder, const char *name, char *text, size_t capacity) {
    char path[PATH_SIZE + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = file < 0 ? 0 : read(file, text, capacity - 1);
    if (file >= 0) close(file);
    text[size > 0 ? size : 0] = '\0';
    return text;
}

/* Returns the number that follows `key` in `text`, or 0. */
static int64_t number_after(const char *text, const char *key) {
    const char *found = strstr(text, key);
    return found ? strtoll(found + strlen(key), NULL, 10) : 0;
}

/* Looks for a quota in the control group `group` and in its ancestors. `root` is their mount. */
static void find_quota_under(const char *root, const char *group, bool is_version_2) {
    char folder[PATH_SIZE], text[64];
    snprintf(folder, sizeof folder, "%s%s", root, strcmp(group, "/") ? group : "");
    for (;;) {
        const char *name = is_version_2 ? "cpu.max" : "cpu.cfs_quota_us";
        int64_t allowed = atoll(read_text(folder, name, text, sizeof text)), period = 0;
        if (allowed > 0 && is_version_2) period = number_after(text, " ");
        else if (allowed > 0)
            period = atoll(read_text(folder, "cpu.cfs_period_us", text, sizeof text));
        int64_t millicores = period > 0 ? allowed * 1000 / period : 0;
        if (millicores && (!quota.millicores || millicores < quota.millicores)) {
            quota.millicores = millicores;
            strcpy(quota.folder, folder);
        }
        char *slash = strrchr(folder + strlen(root), '/');
        if (!slash) return;
        *slash = '\0';
    }
}

static void find_quota(void) {
    char text[4096], *rest;
    quota.is_known = true;
    quota.throttled_ns = -1;
    read_text("/proc/self", "cgroup", text, sizeof text);
    /* Each line is "NUMBER:CONTROLLERS:GROUP". Version 2 lists no controllers. */
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group) continue;
        if (group == controllers + 1) find_quota_under("/sys/fs/cgroup", group + 1, true);
        *controllers = *group = ',';
        const char *cpu = strstr(controllers, ",cpu,");
        if (cpu && cpu < group) find_quota_under("/sys/fs/cgroup/cpu", group + 1, false);
    }
}

static void measure_throttling(void) {
    char text[1024];
    if (!quota.is_known) find_quota();
    if (!quota.millicores) return;
    read_text(quota.folder, "cpu.stat", text, sizeof text);
    int64_t total_ns =
        number_after(text, "\nthrottled_usec") * 1000 + number_after(text, "\nthrottled_time");
    if (quota.throttled_ns >= 0 && total_ns > quota.throttled_ns)
        latest.throttled_ns += total_ns - quota.throttled_ns;
    quota.throttled_ns = total_ns;
}

/* Returns a thread's entry, which is added if it is new. Returns NULL if memory ran out. */
static thread_times *find_thread(pid_t id, const char *folder) {
    static size_t next; /* threads are listed in the same order each time */
    for (size_t tried = 0; tried < thread_count; tried++) {
        thread_times *thread = &threads[next++ % thread_count];
        if (thread->id == id) return thread;
    }
    if (thread_count == thread_capacity) {
        thread_times *grown = realloc(threads, (2 * thread_capacity + 8) * sizeof *threads);
        if (!grown) return NULL;
        threads = grown;
        thread_capacity = 2 * thread_capacity + 8;
    }
    char name[32];
    bool is_kprofs = strncmp(read_text(folder, "comm", name, sizeof name), "kprof ", 6) == 0;
    threads[thread_count] = (thread_times){.id = id, .is_kprofs = is_kprofs};
    return &threads[thread_count++];
}

/* Reads a thread's times. Returns its entry, or NULL if they are not available. */
static thread_times *read_thread(pid_t id) {
    char folder[48], text[96];
    long long run_ns, wait_ns, slices;
    snprintf(folder, sizeof folder, "/proc/self/task/%d", (int)id);
    read_text(folder, "schedstat", text, sizeof text);
    if (sscanf(text, "%lld %lld %lld", &run_ns, &wait_ns, &slices) != 3 || !slices) return NULL;
    has_schedstat = true;
    thread_times *thread = find_thread(id, folder);
    if (!thread) return NULL;
    if (run_ns < thread->run_ns || wait_ns < thread->wait_ns) /* a new thread has its id */
        thread->run_ns = thread->wait_ns = 0;
    thread->new_run_ns += run_ns - thread->run_ns;
    if (!thread->is_kprofs) thread->new_wait_ns += wait_ns - thread->wait_ns;
    thread->run_ns = run_ns;
    thread->wait_ns = wait_ns;
    return thread;
}

/* Reads the times and the affinity mask of every thread that is alive. */
static void read_threads(void) {
    DIR *listing = opendir("/proc/self/task");
    if (!listing) return;
    for (size_t i = 0; i < thread_count; i++) threads[i].is_alive = false;
    CPU_ZERO(&affinity);
    for (struct dirent *entry; (entry = readdir(listing));) {
        pid_t id = atoi(entry->d_name);
        thread_times *thread = id ? read_thread(id) : NULL;
        cpu_set_t cores;
        if (thread) thread->is_alive = true;
        if (thread && !thread->is_kprofs && sched_getaffinity(id, sizeof cores, &cores) == 0)
            CPU_OR(&affinity, &affinity, &cores);
    }
    closedir(listing);
}

/* Adds the threads' new times to the totals, and forgets the threads that have ended. */
static void add_up_threads(void) {
    int64_t max_demand_ns = 0, max_wait_ns = 0, wait_ns = 0;
    for (size_t i = 0; i < thread_count; i++) {
        int64_t demand_ns = threads[i].new_run_ns + threads[i].new_wait_ns;
        if (demand_ns > max_demand_ns) max_demand_ns = demand_ns;
        if (threads[i].new_wait_ns > max_wait_ns) max_wait_ns = threads[i].new_wait_ns;
    }
    size_t busy = 0, kept = 0;
    for (size_t i = 0; i < thread_count; i++) {
        thread_times thread = threads[i];
        busy += !thread.is_kprofs && 4 * (thread.new_run_ns + thread.new_wait_ns) >= max_demand_ns;
        latest.seen_run_ns += thread.new_run_ns;
        wait_ns += thread.new_wait_ns;
        thread.new_run_ns = thread.new_wait_ns = 0;
        if (thread.is_alive) threads[kept++] = thread;
    }
    thread_count = kept;
    latest.wait_ns += wait_ns;
    latest.delay_ns += max_wait_ns;
    latest.weighted_threads += (double)wait_ns * (double)busy;
}

static void measure(void) {
    char text[4096];
    read_threads();
    add_up_threads();
    measure_throttling();
    latest.cpu_ns = kp_system_ns(CLOCK_PROCESS_CPUTIME_ID);
    if (!*read_text("/proc/self", "status", text, sizeof text)) return;
    latest.peak_rss_bytes = number_after(text, "\nVmHWM:") * 1024;
    rss_bytes = number_after(text, "\nVmRSS:") * 1024;
}

/* Returns what a sink's header should say, from the latest measurement. */
static kp_usage share_of(sink_usage *sink, int64_t time_ns) {
    static long machine_cores;
    if (!machine_cores) machine_cores = sysconf(_SC_NPROCESSORS_ONLN);
    const totals *start = &sink->start;
    int64_t cpu_ns = latest.cpu_ns - start->cpu_ns, wait_ns = latest.wait_ns - start->wait_ns;
    int64_t unseen_ns = cpu_ns - (latest.seen_run_ns - start->seen_run_ns);
    bool knows_wait = has_schedstat && unseen_ns <= cpu_ns / 5 + UNSEEN_SLACK_NS;
    double weighted_threads = latest.weighted_threads - start->weighted_threads;
    if (rss_bytes > sink->max_seen_rss_bytes) sink->max_seen_rss_bytes = rss_bytes;
    bool has_new_peak = latest.peak_rss_bytes > start->peak_rss_bytes;
    kp_usage usage = {
        .time_ns = time_ns,
        .cpu_ns = cpu_ns,
        .wait_ns = knows_wait ? wait_ns : -1,
        .delay_ns = latest.delay_ns - start->delay_ns,
        .busy_threads = wait_ns ? (int64_t)(weighted_threads / (double)wait_ns + 0.5) : 1,
        .max_rss_bytes = has_new_peak ? latest.peak_rss_bytes : sink->max_seen_rss_bytes,
        .max_rss_bound_bytes = latest.peak_rss_bytes,
        .machine_cores = machine_cores,
        .quota_millicores = quota.millicores,
        .throttled_ns = latest.throttled_ns - start->throttled_ns,
    };
    _Static_assert(sizeof affinity == sizeof usage.affinity, "the size of an affinity mask");
    memcpy(usage.affinity, &affinity, sizeof affinity);
    return usage;
}

static bool takes_usage(int index) { return sinks[index].is_measured && kp_sink_is_running(index); }

/* Measures, and writes the result in each file that exists. The caller holds `lock`. */
static void update_locked(void) {
    if (due_ns == INT64_MAX) return;
    int64_t start_cpu_ns = kp_system_ns(CLOCK_THREAD_CPUTIME_ID);
    measure();
    int64_t now_ns = kp_system_ns(CLOCK_MONOTONIC);
    for (int index = 0; index < KP_MAX_SINKS; index++)
        if (takes_usage(index))
            kp_sink_write_usage(index, share_of(&sinks[index], now_ns));
    int64_t cost_ns = kp_system_ns(CLOCK_THREAD_CPUTIME_ID) - start_cpu_ns;
    int64_t interval_ns = (now_ns - opened_ns) / INTERVALS_PER_RUN;
    int64_t affordable_ns = cost_ns * MIN_INTERVAL_PER_COST;
    if (affordable_ns > (now_ns - opened_ns) / 4) affordable_ns = (now_ns - opened_ns) / 4;
    if (interval_ns < MIN_INTERVAL_NS) interval_ns = MIN_INTERVAL_NS;
    if (interval_ns > MAX_INTERVAL_NS) interval_ns = MAX_INTERVAL_NS;
    if (interval_ns < affordable_ns) interval_ns = affordable_ns;
    due_ns = now_ns + interval_ns;
}

static bool is_due(void) { return kp_system_ns(CLOCK_MONOTONIC) >= due_ns; }

void kprof_usage_update(bool even_if_recent) {
    if (!even_if_recent && !is_due()) return;
    int saved_errno = errno;
    if (even_if_recent ? pthread_mutex_lock(&lock) : pthread_mutex_trylock(&lock)) return;
    /* A worker's measurement stays due until it has a file. */
    bool has_file = false;
    for (int index = 0; index < KP_MAX_SINKS; index++) has_file |= takes_usage(index);
    if (has_file) update_locked();
    pthread_mutex_unlock(&lock);
    errno = saved_errno;
}

void kprof_usage_end_thread(void) {
    static _Thread_local bool is_counted; /* both Python and the C library report the end */
    if (due_ns == INT64_MAX || is_counted) return;
    is_counted = true;
    int64_t cpu_ns = kp_system_ns(CLOCK_THREAD_CPUTIME_ID);
    if (cpu_ns < MIN_ENDING_THREAD_NS) return;
    pthread_mutex_lock(&lock);
    if (cpu_ns >= LONG_ENDING_THREAD_NS || is_due()) update_locked();
    else read_thread(kp_thread_id());
    pthread_mutex_unlock(&lock);
}

void kp_usage_start(int index) {
    pthread_mutex_lock(&lock);
    sinks[index] = (sink_usage){.is_measured = kp_manual_ns < 0};
    if (sinks[index].is_measured) {
        measure();
        sinks[index].start = latest;
        sinks[index].max_seen_rss_bytes = rss_bytes;
        due_ns = opened_ns = kp_system_ns(CLOCK_MONOTONIC);
    }
    pthread_mutex_unlock(&lock);
}

void kp_usage_stop(int index) {
    pthread_mutex_lock(&lock);
    sinks[index].is_measured = false;
    bool is_recording = false;
    for (int other = 0; other < KP_MAX_SINKS; other++) is_recording |= sinks[other].is_measured;
    if (!is_recording) due_ns = INT64_MAX;
    pthread_mutex_unlock(&lock);
}

/* The kernel starts all of a child's counters at zero. Another thread of the parent may have been
 * changing the table of threads, so it is abandoned and not freed. */
void kp_usage_after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    threads = NULL;
    thread_count = thread_capacity = 0;
    latest = (totals){0};
    quota.throttled_ns = -1;
    for (int index = 0; index < KP_MAX_SINKS; index++)
        sinks[index] = (sink_usage){.is_measured = sinks[index].is_measured};
    if (due_ns != INT64_MAX) due_ns = opened_ns = kp_system_ns(CLOCK_MONOTONIC);
}

kp_scheduler_reading kp_read_scheduler(int64_t time_ns) {
    struct rusage usage;
    if (kp_manual_ns >= 0 || getrusage(RUSAGE_THREAD, &usage) != 0)
        return (kp_scheduler_reading){.time_ns = time_ns};
    return (kp_scheduler_reading){time_ns, kp_system_ns(CLOCK_THREAD_CPUTIME_ID),
                                  (int32_t)usage.ru_nivcsw, (int32_t)usage.ru_nvcsw};
}

#else

kp_scheduler_reading kp_read_scheduler(int64_t time_ns) {
    return (kp_scheduler_reading){.time_ns = time_ns};
}

void kp_usage_stop(int index) { (void)index; }

void kprof_usage_update(bool even_if_recent) { (void)even_if_recent; }

void kprof_usage_end_thread(void) {}

void kp_usage_start(int index) { (void)index; }

void kp_usage_after_fork(void) {}

#endif

int64_t kp_preempted_ns(kp_scheduler_reading before, kp_scheduler_reading after) {
    int64_t preemptions = (int64_t)after.preemptions - before.preemptions;
    int64_t off_cpu_ns = after.time_ns - before.time_ns - (after.cpu_ns - before.cpu_ns);
    if (preemptions <= 0 || preemptions < (int64_t)after.sleeps - before.sleeps) return 0;
    return off_cpu_ns > 0 ? off_cpu_ns : 0;
}
